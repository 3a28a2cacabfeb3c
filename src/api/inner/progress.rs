//! One turn of progress: polls the worker, and acts on what the engine gives back.

use std::time::{Duration, Instant};

use super::buffer::{Buffer, Incoming, Outgoing};
use super::operation::Action;
use super::state::State;
use super::wire::{self, AnswerCode};
use crate::api::error::Error;
use crate::engine::{Envelope, Outcome};

/// A longer time between two ticks was spent outside the library.
const LONGEST_TICK: Duration = Duration::from_millis(250);

/// A network gives no way to ask for all that is here, and a flood must not hold the caller.
const MOST_NETWORK_POLLS: usize = 4096;

/// The effort says who takes a turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    /// A caller that will poll again at once.
    Quick,
    /// One that may not.
    Full,
    /// The progress thread, whose turns do not show that the program is polling.
    Background,
}

impl State {
    /// Does all that needs no handler. Returns whether anything moved.
    #[inline(always)]
    pub fn turn(&mut self, effort: Effort) -> bool {
        !self.is_closed && {
            let has_moved = self.begin_turn(effort);
            self.end_turn(has_moved)
        }
    }

    /// Polls the worker, which must be open.
    #[inline(always)]
    pub fn begin_turn(&mut self, effort: Effort) -> bool {
        self.polling.has_polled |= effort != Effort::Background;
        match effort {
            Effort::Quick => self.worker.progress(),
            Effort::Full | Effort::Background => self.worker.progress_fully(),
        }
    }

    #[inline(always)]
    pub fn end_turn(&mut self, mut has_moved: bool) -> bool {
        if self.worker.take_tick() {
            self.tick();
        }
        let ended = self.ended;
        self.settle();
        has_moved |= self.serve();
        if !self.held.is_empty() {
            self.release_held();
        }
        has_moved |= self.ended != ended;
        if has_moved {
            self.moves += 1;
            // Another thread may be asleep in a wait that this has ended.
            self.worker.wake_waiters();
        }
        has_moved
    }

    /// Takes in all that peers have written so far, without serving it.
    pub fn take_arrivals(&mut self) {
        if !self.is_closed {
            self.worker.take_local_arrivals();
            (0..MOST_NETWORK_POLLS).all(|_| self.worker.progress_fully());
            self.settle();
        }
    }

    #[cold]
    fn tick(&mut self) {
        let (polling, now) = (&mut self.polling, Instant::now());
        let elapsed = now - std::mem::replace(&mut polling.last_tick, now);
        if std::mem::take(&mut polling.has_polled) {
            polling.time += elapsed.min(LONGEST_TICK);
        }
        self.operations.shrink();
        self.service.tick();
        self.watch_deferred();
        self.fail_thwarted();
        self.refuse_unwanted();
        self.discard_orphans();
        self.worker.flush_notes();
    }

    /// Whether work waits for the worker's next tick, which no peer will ring for.
    pub fn needs_ticks(&self) -> bool {
        self.may_have_orphans() || self.service.has_postponed || self.service.in_transit > 0
    }

    /// Acts on all that the engine has given back, and on all that follows from that.
    #[inline(always)]
    pub fn settle(&mut self) {
        if !self.is_closed {
            self.worker.flush();
        }
        if self.worker.has_losses() || !self.worker.client().is_empty() {
            self.take_events();
        }
    }

    #[inline(never)]
    fn take_events(&mut self) {
        loop {
            // Losses come first, as they explain the failures.
            if self.worker.has_losses() {
                self.notice_losses();
            }
            while let Some((outgoing, outcome)) = self.worker.client_mut().sent.pop_front() {
                self.on_sent(outgoing, outcome);
            }
            while let Some((incoming, outcome)) = self.worker.client_mut().received.pop_front() {
                self.on_received(incoming, outcome);
            }
            while let Some((from, note)) = self.worker.client_mut().notes.pop() {
                wire::decode_dropped(&note).for_each(|run| self.notice_dropped(from, run));
            }
            if !self.is_closed {
                self.worker.flush();
            }
            if !self.worker.has_losses() && self.worker.client().is_empty() {
                return;
            }
        }
    }

    fn on_sent(&mut self, outgoing: Outgoing, outcome: Outcome) {
        let operation = &mut self.operations[outgoing.operation];
        if !matches!(operation.action, Action::Get(_)) {
            operation.buffer.fill(outgoing.buffer);
        }
        self.end_half(outgoing.operation, outcome);
    }

    fn on_received(&mut self, incoming: Box<Incoming>, outcome: Outcome) {
        let (id, message, is_done) = (
            incoming.operation,
            incoming.message,
            outcome == Outcome::Done,
        );
        let operation = &mut self.operations[id];
        let room = operation.reclaim(incoming);
        match (operation.action, message) {
            (Action::Receive { .. }, Some(message)) if is_done => {
                return self.on_tagged(id, message, room);
            }
            (Action::Receive { .. }, _) => {
                operation.buffer.fill(Buffer::Whole(room));
                if !self.on_tagged_failure(id, message.is_some()) {
                    return;
                }
            }
            (Action::Serve { cost }, Some(message)) => {
                self.on_request(message, cost, is_done.then_some(room));
            }
            (Action::Put(_) | Action::Get(_), _) => {
                if let Some(answer) = message.filter(|_| is_done && operation.error.is_none()) {
                    operation.error = refusal(answer.envelope, room.len()).map(Box::new);
                }
                if let Action::Get(_) = operation.action {
                    operation.buffer.fill(Buffer::Whole(room));
                }
            }
            _ => {}
        }
        self.end_half(id, outcome);
    }

    fn end_half(&mut self, id: usize, outcome: Outcome) {
        if outcome != Outcome::Done {
            self.on_failure(id, outcome);
        }
        let operation = &mut self.operations[id];
        operation.halves -= 1;
        match (operation.halves, &operation.error) {
            (0, None) => self.finish(id),
            (0, Some(_)) => self.end_failed(id),
            _ => {}
        }
    }

    #[cold]
    fn on_failure(&mut self, id: usize, outcome: Outcome) {
        let operation = &self.operations[id];
        let is_asked = outcome == Outcome::Cancelled || operation.peer.is_none();
        let error = match &operation.withdrawal {
            Some(error) if is_asked => Error::clone(error),
            _ => self.cause_of_failure(operation.peer),
        };
        // The other half of a put or a get would wait for ever.
        self.withdraw(id, error.clone());
        self.operations[id].error.get_or_insert(Box::new(error));
    }
}

/// What the answer to a put or a get holds against it.
fn refusal(answer: Envelope, expected_len: usize) -> Option<Error> {
    match AnswerCode::of(answer.key.tag) {
        Some(AnswerCode::Done) if answer.len == expected_len => None,
        Some(AnswerCode::StaleKey) => Some(Error::StaleKey),
        Some(AnswerCode::OutOfRange) => Some(Error::OutOfRange),
        Some(AnswerCode::NoEndpoint) => Some(Error::PeerClosed),
        Some(AnswerCode::NoRoom) => Some(Error::PeerOutOfMemory),
        Some(AnswerCode::Done) | None => Some(Error::PeerFailed {
            cause: "its answer made no sense; use the same tagmq everywhere".into(),
        }),
    }
}

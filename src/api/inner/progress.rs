//! One turn of progress: polls the worker, and acts on what the engine gives back.

use super::buffer::{Buffer, Event, Incoming};
use super::operation::Action;
use super::state::State;
use super::wire::AnswerCode;
use crate::api::error::Error;
use crate::api::values::Status;
use crate::engine::{Envelope, Outcome};
use crate::matching::Key;

/// Messages taken in before the caller, and the handlers, get a turn.
const BATCH: usize = 64;

#[derive(Clone, Copy)]
pub enum Effort {
    /// For a caller that will poll again at once.
    Quick,
    Full,
}

impl State {
    /// Does all that needs no handler. Returns whether anything moved.
    pub fn turn(&mut self, effort: Effort) -> bool {
        if self.is_closed {
            return false;
        }
        let has_found = match effort {
            Effort::Quick => self.worker.progress(),
            Effort::Full => self.worker.progress_fully(),
        };
        if std::mem::take(&mut self.worker.has_ticked) {
            self.watch_named_peers();
            self.discard_orphans();
            self.service.postponed.clear();
        }
        self.settle();
        let has_moved = self.serve() | has_found;
        if has_moved {
            // Another thread may be asleep in a wait that this has ended.
            self.worker.wake_waiters();
        }
        has_moved
    }

    /// Acts on all that the engine has given back, and on all that follows from that.
    pub fn settle(&mut self) {
        loop {
            if !self.is_closed {
                self.worker.flush();
            }
            if !self.worker.engine.has_losses() && self.worker.engine.client.0.is_empty() {
                return;
            }
            // Losses come first, as they explain the failures.
            if self.worker.engine.has_losses() {
                self.notice_losses();
            }
            while let Some(event) = self.worker.engine.client.0.pop_front() {
                self.on_event(event);
            }
        }
    }

    /// Whether work waits for the worker's next tick, which no peer will ring for.
    pub fn needs_ticks(&self) -> bool {
        self.may_have_orphans() || !self.service.postponed.is_empty()
    }

    /// Returns whether it found anything.
    fn serve(&mut self) -> bool {
        for taken in 0..BATCH {
            let Some(envelope) = self.next_request() else {
                return taken > 0;
            };
            self.take_in(envelope);
            self.settle();
        }
        true
    }

    fn on_event(&mut self, event: Event) {
        let (id, outcome) = match event {
            Event::Sent(outgoing, outcome) => {
                let operation = &mut self.operations[outgoing.operation];
                if !matches!(operation.action, Action::Get(_)) {
                    operation.buffer = outgoing.buffer;
                }
                (outgoing.operation, outcome)
            }
            Event::Received(incoming, envelope, outcome) => {
                let id = incoming.operation;
                self.on_received(incoming, envelope, outcome);
                (id, outcome)
            }
        };
        if outcome != Outcome::Done {
            let operation = &self.operations[id];
            let asked = operation.withdrawal.clone();
            let error = asked.filter(|_| outcome == Outcome::Cancelled);
            let error = error.unwrap_or_else(|| self.cause_of_failure(operation.peer));
            // The other half of a put or a get would wait for ever.
            self.withdraw(id, error.clone());
            self.operations[id].error.get_or_insert(error);
        }
        self.operations[id].halves -= 1;
        if self.operations[id].halves == 0 {
            self.finish(id);
        }
    }

    fn on_received(&mut self, incoming: Incoming, envelope: Envelope, outcome: Outcome) {
        let Incoming {
            operation: id,
            room,
        } = incoming;
        let (status, is_done) = (self.status(envelope), outcome == Outcome::Done);
        let operation = &mut self.operations[id];
        let error = match operation.action {
            Action::Serve(key) => return self.on_request(key, is_done.then_some(status.len), room),
            Action::Receive { .. } if envelope.key != Key::default() => {
                (operation.peer, operation.tag) = (Some(status.peer), status.tag);
                operation.len = status.len;
                (status.len > room.len()).then_some(Error::Truncated { status })
            }
            Action::Put(_) | Action::Get(_) => refusal(status, room.len()),
            _ => None,
        };
        if is_done && operation.error.is_none() {
            operation.error = error;
        }
        if !matches!(operation.action, Action::Put(_)) {
            operation.buffer = Buffer::Whole(room);
        }
    }
}

/// What the answer to a put or a get holds against it.
fn refusal(answer: Status, expected_len: usize) -> Option<Error> {
    match AnswerCode::of(answer.tag) {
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

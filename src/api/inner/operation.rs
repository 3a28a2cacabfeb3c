//! An operation's life: submitted, perhaps deferred, launched, over, and taken.
//!
//! A put or a get is a send and a receive for its answer, and is over when both are.

use std::sync::Arc;

use super::buffer::{Buffer, Event, Incoming, Outgoing};
use super::state::State;
use super::tally::{Place, Tally};
use super::wire::{self, Access, Channel, Errand, Name, Verdict};
use crate::api::{Error, Peer, Status};
use crate::engine::{Client, Envelope, Mode, Outcome, Started};
use crate::matching::{Handle, Key, Pattern};

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Send {
        tag: u64,
    },
    Receive {
        tag: u64,
        mask: u64,
    },
    Active {
        handler: u32,
    },
    Put(Access),
    Get(Access),
    /// The rest are the library's own, and have no request.
    Answer {
        tag: u64,
    },
    Farewell,
    /// Takes in the waiting message with this key, to serve it.
    Serve(Key),
    /// Takes it in, to be rid of it.
    Discard(Key),
}

pub struct Operation {
    pub endpoint: u32,
    /// `None` for a receive from anyone, until it has matched.
    pub peer: Option<Peer>,
    pub action: Action,
    pub counter: Option<Arc<Tally>>,
    /// Set while it is deferred.
    pub place: Option<Place>,
    pub is_over: bool,
    /// Empty while the engine has it.
    buffer: Buffer,
    tag: u64,
    len: usize,
    error: Option<Error>,
    /// The error that it ends with if the engine lets it be cancelled.
    withdrawal: Option<Error>,
    send: Option<Handle>,
    receive: Option<Handle>,
    /// How many of those two the engine has yet to give back.
    halves: u8,
    is_detached: bool,
}

impl Operation {
    pub fn new(endpoint: u32, peer: Option<Peer>, action: Action, buffer: Buffer) -> Self {
        Self {
            endpoint,
            peer,
            action,
            counter: None,
            place: None,
            is_over: false,
            tag: 0,
            len: buffer.len(),
            buffer,
            error: None,
            withdrawal: None,
            send: None,
            receive: None,
            halves: 0,
            is_detached: false,
        }
    }
}

impl State {
    pub fn submit(&mut self, operation: Operation, trigger: Option<(Arc<Tally>, u64)>) -> usize {
        let ours = self.id();
        let is_foreign = operation.peer.is_some_and(|peer| peer.domain != ours)
            || (operation.counter.as_ref()).is_some_and(|tally| tally.domain != ours)
            || (trigger.as_ref()).is_some_and(|(tally, _)| tally.domain != ours);
        let id = self.operations.insert(operation);
        match trigger {
            _ if is_foreign => self.fail(id, Error::OtherDomain),
            Some((tally, threshold)) if tally.value() < threshold && !self.is_closed => {
                self.operations[id].place = Some(self.deferred.add(id, tally, threshold));
            }
            _ => self.launch(id),
        }
        id
    }

    /// Starts one of the library's own operations.
    pub fn submit_own(&mut self, endpoint: u32, peer: Name, action: Action, bytes: Vec<u8>) {
        let peer = Some(self.peer(peer));
        let mut operation = Operation::new(endpoint, peer, action, Buffer::Whole(bytes));
        operation.is_detached = true;
        self.submit(operation, None);
    }

    pub fn launch(&mut self, id: usize) {
        let operation = &self.operations[id];
        let (action, us, len) = (operation.action, operation.endpoint, operation.len);
        let name = operation.peer.map(|peer| peer.name);
        let departure = name.and_then(|name| self.departure_of(name));
        match (action, name, departure) {
            _ if self.is_closed => self.fail(id, Error::Closed),
            (Action::Receive { tag, mask }, _, departure) => {
                let room = self.operations[id].buffer.take().into_whole();
                self.post(id, Channel::Tagged.pattern(name, us, tag, mask), room);
                // What the peer sent before it left is still to be had.
                if let Some(error) = departure {
                    self.withdraw(id, error);
                }
            }
            (Action::Serve(key) | Action::Discard(key), ..) => {
                let room = self.operations[id].buffer.take().into_whole();
                self.post(id, wire::exactly(key), room);
            }
            // An answer is awaited even if the endpoint that asked has been dropped.
            (Action::Answer { tag }, Some(to), _) => self.send_all(id, to, Channel::Answer, tag),
            (_, None, _) => unreachable!("only a receive has no peer"),
            (.., Some(error)) => self.fail(id, error),
            (Action::Send { tag }, Some(to), None) => {
                self.operations[id].tag = tag;
                self.send_all(id, to, Channel::Tagged, tag);
            }
            (Action::Active { handler }, Some(to), None) => {
                self.send_all(id, to, Channel::Service, Errand::Active { handler }.tag());
            }
            (Action::Farewell, Some(to), None) => {
                self.send_all(id, to, Channel::Service, Errand::Farewell.tag());
            }
            (Action::Put(access), Some(to), None) => {
                let data = self.operations[id].buffer.take().into_whole();
                let ticket = self.await_answer(id, to, Vec::new());
                let message = Buffer::Parts(vec![access.encode(len), data]);
                let tag = Errand::Put { ticket }.tag();
                self.send(id, to, Channel::Service, tag, message);
            }
            (Action::Get(access), Some(to), None) => {
                let room = self.operations[id].buffer.take().into_whole();
                let ticket = self.await_answer(id, to, room);
                let message = Buffer::Whole(access.encode(len));
                let tag = Errand::Get { ticket }.tag();
                self.send(id, to, Channel::Service, tag, message);
            }
        }
    }

    fn await_answer(&mut self, id: usize, from: Name, room: Vec<u8>) -> u64 {
        self.tickets += 1;
        let (us, tag) = (
            self.operations[id].endpoint,
            Verdict::Done.tag(self.tickets),
        );
        let pattern = Channel::Answer.pattern(Some(from), us, tag, Verdict::TICKET_MASK);
        self.post(id, pattern, room);
        self.tickets
    }

    fn post(&mut self, id: usize, pattern: Pattern, room: Vec<u8>) {
        let operation = &mut self.operations[id];
        operation.halves += 1;
        let incoming = Incoming {
            operation: id,
            room,
        };
        operation.receive = self.worker.engine.receive(pattern, incoming);
    }

    fn send_all(&mut self, id: usize, to: Name, channel: Channel, tag: u64) {
        let message = self.operations[id].buffer.take();
        self.send(id, to, channel, tag, message);
    }

    fn send(&mut self, id: usize, to: Name, channel: Channel, tag: u64, message: Buffer) {
        let operation = &mut self.operations[id];
        operation.halves += 1;
        let key = channel.key(operation.endpoint, to.endpoint, tag);
        let outgoing = Outgoing::new(id, message);
        match self.worker.send(to.worker, key, Mode::Standard, outgoing) {
            Started::Finished(outgoing) => self.worker.engine.client.sent(outgoing, Outcome::Done),
            Started::Pending(handle) => operation.send = Some(handle),
        }
    }

    pub fn on_event(&mut self, event: Event) {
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
            Action::Serve(key) => return self.on_errand(key, is_done.then_some(status.len), room),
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

    /// Ends an operation that the engine does not have.
    pub fn fail(&mut self, id: usize, error: Error) {
        self.undefer(id);
        self.operations[id].error = Some(error);
        self.finish(id);
    }

    fn finish(&mut self, id: usize) {
        let operation = &mut self.operations[id];
        operation.is_over = true;
        let (counter, has_failed) = (operation.counter.take(), operation.error.is_some());
        if operation.is_detached {
            self.operations.remove(id);
        }
        match counter {
            Some(tally) if has_failed => tally.count_failure(),
            Some(tally) => self.count(&tally, 1),
            None => {}
        }
    }

    /// Ends the operation with `error`, unless it has gone too far.
    pub fn withdraw(&mut self, id: usize, error: Error) {
        let operation = &mut self.operations[id];
        if operation.place.is_some() {
            return self.fail(id, error);
        }
        operation.withdrawal.get_or_insert(error);
        let engine = &mut self.worker.engine;
        if let Some(handle) = operation.receive.take() {
            engine.cancel_receive(handle, |incoming| incoming.operation == id);
        }
        if let Some(handle) = operation.send.take() {
            engine.cancel_send(handle, |outgoing| outgoing.operation == id);
        }
    }

    pub fn cancel(&mut self, id: usize) {
        let operation = &self.operations[id];
        // Without its answer, we could not tell whether a put had landed.
        let is_access = matches!(operation.action, Action::Put(_) | Action::Get(_));
        if !operation.is_over && (operation.place.is_some() || !is_access) {
            self.withdraw(id, Error::Cancelled);
        }
    }

    pub fn detach(&mut self, id: usize) {
        let operation = &mut self.operations[id];
        operation.is_detached = true;
        if operation.is_over {
            self.operations.remove(id);
        } else if let Action::Receive { .. } = operation.action {
            self.cancel(id);
        }
    }

    pub fn is_over(&self, id: usize) -> bool {
        self.operations[id].is_over
    }

    pub fn take(&mut self, id: usize) -> Option<(Result<Status, Error>, Buffer)> {
        let operation = self.is_over(id).then(|| self.operations.remove(id))?;
        let (tag, len) = (operation.tag, operation.len);
        let result = match (operation.error, operation.peer) {
            (None, Some(peer)) => Ok(Status { peer, tag, len }),
            (error, _) => Err(error.unwrap_or(Error::Closed)),
        };
        Some((result, operation.buffer))
    }
}

/// What the answer to a put or a get holds against it.
fn refusal(answer: Status, expected_len: usize) -> Option<Error> {
    match Verdict::of(answer.tag) {
        Some(Verdict::Done) if answer.len == expected_len => None,
        Some(Verdict::StaleKey) => Some(Error::StaleKey),
        Some(Verdict::OutOfRange) => Some(Error::OutOfRange),
        Some(Verdict::NoEndpoint) => Some(Error::PeerClosed),
        Some(Verdict::NoRoom) => Some(Error::PeerOutOfMemory),
        Some(Verdict::Done) | None => Some(Error::PeerFailed {
            cause: "its answer made no sense; use the same tagmq everywhere".into(),
        }),
    }
}

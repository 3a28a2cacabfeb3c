//! An operation's life: submitted, perhaps deferred, launched, over, and taken.
//!
//! A put or a get is a send and a receive for its answer, and is over when both are.

use std::sync::Arc;

use super::buffer::{Buffer, Incoming, Outgoing};
use super::count::Count;
use super::operation::{Action, Operation};
use super::state::State;
use super::wire::{self, AnswerCode, Class, Opcode};
use crate::api::error::Error;
use crate::api::values::{EndpointId, Status};
use crate::engine::{Client, Mode, Outcome, Started};
use crate::matching::Pattern;

impl State {
    pub fn submit(&mut self, operation: Operation, trigger: Option<(Arc<Count>, u64)>) -> usize {
        let ours = self.id();
        let is_foreign = operation.peer.is_some_and(|peer| peer.domain != ours)
            || (operation.counter.as_ref()).is_some_and(|count| count.domain != ours)
            || (trigger.as_ref()).is_some_and(|(count, _)| count.domain != ours);
        let id = self.operations.insert(operation);
        match trigger {
            _ if is_foreign => self.fail(id, Error::OtherDomain),
            Some((count, threshold)) if count.value() < threshold && !self.is_closed => {
                self.operations[id].place = Some(self.deferred.add(id, count, threshold));
            }
            _ => self.launch(id),
        }
        id
    }

    /// Starts one of the library's own operations.
    pub fn submit_own(&mut self, endpoint: u32, peer: EndpointId, action: Action, bytes: Vec<u8>) {
        let peer = Some(self.peer(peer));
        let mut operation = Operation::new(endpoint, peer, action, Buffer::Whole(bytes));
        operation.is_detached = true;
        self.submit(operation, None);
    }

    pub fn launch(&mut self, id: usize) {
        let operation = &self.operations[id];
        let (action, us, len) = (operation.action, operation.endpoint, operation.len);
        let name = operation.peer.map(|peer| peer.name);
        let is_forgotten = operation.peer.is_some_and(|peer| self.is_forgotten(peer));
        let departure = name.and_then(|name| self.departure_of(name));
        match (action, name, departure) {
            _ if self.is_closed => self.fail(id, Error::Closed),
            _ if is_forgotten => self.fail(id, Error::PeerClosed),
            (Action::Receive { tag, mask }, _, departure) => {
                let room = self.operations[id].buffer.take().into_whole();
                self.post(id, Class::Tagged.pattern(name, us, tag, mask), room);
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
            (Action::Answer { tag }, Some(to), _) => self.send_all(id, to, Class::Answer, tag),
            (_, None, _) => unreachable!("only a receive has no peer"),
            (.., Some(error)) => self.fail(id, error),
            (Action::Send { tag }, Some(to), None) => {
                self.operations[id].tag = tag;
                self.send_all(id, to, Class::Tagged, tag);
            }
            (Action::Active { handler }, Some(to), None) => {
                self.send_all(id, to, Class::Service, Opcode::Active { handler }.tag());
            }
            (Action::EndpointDropped, Some(to), None) => {
                self.send_all(id, to, Class::Service, Opcode::EndpointDropped.tag());
            }
            (Action::Put(access), Some(to), None) => {
                let data = self.operations[id].buffer.take().into_whole();
                let ticket = self.await_answer(id, to, Vec::new());
                let message = Buffer::Parts(vec![access.encode(len), data]);
                let tag = Opcode::Put { ticket }.tag();
                self.send(id, to, Class::Service, tag, message);
            }
            (Action::Get(access), Some(to), None) => {
                let room = self.operations[id].buffer.take().into_whole();
                let ticket = self.await_answer(id, to, room);
                let message = Buffer::Whole(access.encode(len));
                let tag = Opcode::Get { ticket }.tag();
                self.send(id, to, Class::Service, tag, message);
            }
        }
    }

    fn await_answer(&mut self, id: usize, from: EndpointId, room: Vec<u8>) -> u64 {
        self.tickets += 1;
        let (us, tag) = (
            self.operations[id].endpoint,
            AnswerCode::Done.tag(self.tickets),
        );
        let pattern = Class::Answer.pattern(Some(from), us, tag, AnswerCode::TICKET_MASK);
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

    fn send_all(&mut self, id: usize, to: EndpointId, class: Class, tag: u64) {
        let message = self.operations[id].buffer.take();
        self.send(id, to, class, tag, message);
    }

    fn send(&mut self, id: usize, to: EndpointId, class: Class, tag: u64, message: Buffer) {
        let operation = &mut self.operations[id];
        operation.halves += 1;
        let key = class.key(operation.endpoint, to.endpoint, tag);
        let outgoing = Outgoing::new(id, message);
        match self.worker.send(to.worker, key, Mode::Standard, outgoing) {
            Started::Finished(outgoing) => self.worker.engine.client.sent(outgoing, Outcome::Done),
            Started::Pending(handle) => operation.send = Some(handle),
        }
    }

    /// Ends an operation that the engine does not have.
    pub fn fail(&mut self, id: usize, error: Error) {
        self.undefer(id);
        self.operations[id].error = Some(error);
        self.finish(id);
    }

    pub fn finish(&mut self, id: usize) {
        let operation = &mut self.operations[id];
        operation.is_over = true;
        let (counter, has_failed) = (operation.counter.take(), operation.error.is_some());
        if operation.is_detached {
            self.operations.remove(id);
        }
        match counter {
            Some(count) if has_failed => count.count_failure(),
            Some(count) => self.count(&count, 1),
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

    /// A launch only queues its successes for `settle`, so a long chain does not recurse.
    pub fn count(&mut self, count: &Arc<Count>, amount: u64) {
        count.add(amount);
        while let Some(id) = self.deferred.first_due(count) {
            self.undefer(id);
            self.launch(id);
        }
    }

    /// Returns whether the operation was deferred.
    pub fn undefer(&mut self, id: usize) -> bool {
        let place = self.operations[id].place.take();
        place.map(|place| self.deferred.remove(place)).is_some()
    }
}

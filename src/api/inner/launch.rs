//! An operation's life: submitted, perhaps deferred, launched, over, and taken.
//!
//! A put or a get is a send and a receive for its answer, and is over when both are.

use std::sync::Arc;
use std::task::Waker;

use super::buffer::{Buffer, Outgoing};
use super::count::Count;
use super::operation::{Action, Stage};
use super::state::{Leftover, State};
use super::wire::{self, AnswerCode, Class, Opcode};
use crate::api::error::Error;
use crate::api::values::{EndpointId, Peer, Status};
use crate::engine::{Client, Mode, Outcome, Started};
use crate::matching::Pattern;

/// This is what the program adds to an operation: the counter, and the count to wait for.
#[derive(Default)]
pub struct Counting {
    pub counter: Option<Arc<Count>>,
    pub trigger: Option<(Arc<Count>, u64)>,
}

impl State {
    /// Sends a short message within the call. If that cannot be done, nothing has happened.
    #[inline(always)]
    pub fn inject(&mut self, from: u32, to: Peer, tag: u64, bytes: &[u8]) -> bool {
        let key = Class::Tagged.key(from, to.name.endpoint, tag);
        to.domain == self.id()
            && !self.is_closed
            && self.is_there(to)
            && self.worker.inject(to.name.worker, key, bytes).is_sent()
    }

    /// Records such a send, for its request.
    #[inline(always)]
    pub fn add_injected(&mut self, from: u32, to: Peer, tag: u64, buffer: Buffer) -> usize {
        let id = self.operations.add(from, Some(to), Action::Send { tag });
        self.ended += 1;
        let operation = &mut self.operations[id];
        (operation.len, operation.stage) = (buffer.len(), Stage::Over(self.ended));
        operation.buffer.fill(buffer);
        id
    }

    pub fn submit(
        &mut self,
        (endpoint, peer): (u32, Option<Peer>),
        action: Action,
        buffer: Buffer,
        Counting { counter, trigger }: Counting,
    ) -> usize {
        let ours = self.id();
        let is_ours = |count: &Arc<Count>| count.domain == Some(ours);
        let is_foreign = peer.is_some_and(|peer| peer.domain != ours)
            || !counter.as_ref().is_none_or(is_ours)
            || !trigger.as_ref().is_none_or(|(count, _)| is_ours(count));
        let id = self.operations.add(endpoint, peer, action);
        let operation = &mut self.operations[id];
        (operation.len, operation.counter) = (buffer.len(), counter);
        operation.buffer.fill(buffer);
        operation.is_apart = self.service.is_in_handler();
        match trigger {
            _ if is_foreign => self.fail(id, Error::OtherDomain),
            Some((count, threshold)) if count.value() < threshold && !self.is_closed => {
                let place = self.deferred.add(id, count, threshold);
                self.operations[id].stage = Stage::Deferred(place);
                self.fail_if_hopeless(id);
            }
            _ => self.launch(id),
        }
        id
    }

    /// Starts one of the library's own sends.
    pub fn send_own(&mut self, endpoint: u32, peer: EndpointId, action: Action, bytes: Vec<u8>) {
        let id = self.add_own(endpoint, peer, action, bytes);
        self.launch(id);
    }

    /// Starts one of its own receives, of the waiting message that `pattern` finds.
    pub fn receive_own(
        &mut self,
        pattern: Pattern,
        from: EndpointId,
        action: Action,
        room: Vec<u8>,
    ) {
        let id = self.add_own(0, from, action, room);
        self.operations[id].stage = Stage::Launched;
        self.post(id, pattern);
    }

    fn add_own(
        &mut self,
        endpoint: u32,
        peer: EndpointId,
        action: Action,
        bytes: Vec<u8>,
    ) -> usize {
        let id = self.operations.add(endpoint, Some(self.peer(peer)), action);
        let operation = &mut self.operations[id];
        operation.buffer.fill(Buffer::Whole(bytes));
        operation.is_detached = true;
        id
    }

    #[inline]
    fn launch(&mut self, id: usize) {
        let operation = &mut self.operations[id];
        operation.stage = Stage::Launched;
        if let Some(count) = &operation.counter {
            count.note_start();
        }
        match (operation.action, operation.peer) {
            _ if self.is_closed => self.fail(id, Error::Closed),
            (Action::Receive { .. }, _) | (_, None) => self.start_receive(id),
            (action, Some(peer)) => self.start_send(id, action, peer),
        }
    }

    fn start_send(&mut self, id: usize, action: Action, peer: Peer) {
        // An answer is awaited even if the endpoint that asked has been dropped.
        let is_answer = matches!(action, Action::Answer { .. });
        if let Some(error) = self.departure_of(peer).filter(|_| !is_answer) {
            return self.fail(id, error);
        }
        let operation = &mut self.operations[id];
        let (to, len) = (peer.name, operation.len);
        let flags = if operation.is_apart { wire::APART } else { 0 };
        let request = |opcode: Opcode| (Class::Service, opcode.tag() | flags);
        let mut message = operation.buffer.take();
        let (class, tag) = match action {
            Action::Send { tag } => (Class::Tagged, tag),
            Action::Answer { tag, .. } => (Class::Answer, tag),
            Action::Active { handler } => request(Opcode::Active { handler }),
            Action::Notice(opcode) => request(opcode),
            Action::Put(access) => {
                message = Buffer::Parts(vec![access.encode(len), message.into_whole()]);
                let ticket = self.await_answer(id, to);
                request(Opcode::Put { ticket })
            }
            Action::Get(access) => {
                operation.buffer = message;
                message = Buffer::Whole(access.encode(len));
                let ticket = self.await_answer(id, to);
                let (class, tag) = request(Opcode::Get { ticket });
                let is_long = len > wire::SHORT;
                (class, tag | if is_long { wire::LONG_ANSWER } else { 0 })
            }
            Action::Receive { .. } | Action::Serve { .. } | Action::Discard => {
                unreachable!("these send nothing")
            }
        };
        let operation = &mut self.operations[id];
        operation.halves += 1;
        let key = class.key(operation.endpoint, to.endpoint, tag);
        let outgoing = Outgoing::new(id, message);
        match self.worker.send(to.worker, key, Mode::Standard, outgoing) {
            Started::Finished(outgoing) => self.worker.client_mut().sent(outgoing, Outcome::Done),
            Started::Pending(handle) => operation.send = Some(handle),
        }
    }

    fn await_answer(&mut self, id: usize, from: EndpointId) -> u64 {
        self.tickets += 1;
        let tag = AnswerCode::Done.tag(self.tickets);
        let us = self.operations[id].endpoint;
        let pattern = Class::Answer.pattern(Some(from), us, tag, AnswerCode::TICKET_MASK);
        self.post(id, pattern);
        self.tickets
    }

    /// Gives the operation's buffer to the engine, to receive into.
    #[inline]
    pub fn post(&mut self, id: usize, pattern: Pattern) {
        let operation = &mut self.operations[id];
        let room = operation.buffer.take().into_whole();
        let incoming = operation.incoming(id, room);
        operation.receive = self.worker.receive(pattern, incoming);
    }

    /// Fails a deferred operation whose peer has gone, unless it is a receive that has a message.
    pub fn fail_if_hopeless(&mut self, id: usize) {
        let peer = self.operations[id].peer;
        if let Some(error) = peer.and_then(|peer| self.departure_of(peer))
            && (self.pattern_of(id)).is_none_or(|pattern| self.find_message(pattern).is_none())
        {
            self.fail(id, error);
        }
    }

    /// Ends an operation that the engine does not have.
    #[cold]
    pub fn fail(&mut self, id: usize, error: Error) {
        self.operations[id].error = Some(Box::new(error));
        self.end_failed(id);
    }

    /// A program that hears of a peer's going must be able to rely on its handlers' having run.
    #[cold]
    pub fn end_failed(&mut self, id: usize) {
        self.undefer(id);
        let operation = &self.operations[id];
        let is_departure = matches!(
            operation.error.as_deref(),
            Some(Error::PeerClosed | Error::PeerFailed { .. })
        );
        let may_wait = is_departure && operation.is_receive() && !operation.is_detached;
        let peer = operation.peer.filter(|_| may_wait);
        if !peer.is_some_and(|peer| self.has_left_requests(peer)) {
            return self.finish(id);
        }
        let operation = &mut self.operations[id];
        if let (Stage::New, Some(count)) = (&operation.stage, &operation.counter) {
            count.note_start();
        }
        operation.stage = Stage::Held;
        self.held.push(id);
    }

    /// Ends the held receives whose peers' requests have all been served. Returns whether any.
    #[cold]
    pub fn release_held(&mut self) -> bool {
        let ended = self.ended;
        for id in std::mem::take(&mut self.held) {
            match (self.operations[id].peer).is_some_and(|peer| self.has_left_requests(peer)) {
                true => self.held.push(id),
                false => self.finish(id),
            }
        }
        self.ended != ended
    }

    #[cold]
    fn release_now(&mut self, id: usize) {
        self.held.retain(|&other| other != id);
        self.finish(id);
    }

    #[inline(always)]
    pub fn finish(&mut self, id: usize) {
        self.ended += 1;
        let operation = &mut self.operations[id];
        let stage = std::mem::replace(&mut operation.stage, Stage::Over(self.ended));
        if operation.is_detached || operation.counter.is_some() || operation.waker.is_some() {
            self.announce_end(id, !matches!(stage, Stage::New));
        }
    }

    #[inline(never)]
    fn announce_end(&mut self, id: usize, has_started: bool) {
        let operation = &mut self.operations[id];
        if let Some(waker) = operation.waker.take() {
            self.awaited -= 1;
            self.leftovers.push(Leftover::ToWake(waker));
        }
        let counter = operation.counter.take();
        operation.is_reported |= counter.is_some();
        let failure = (operation.error.as_deref()).map(|error| *error == Error::Cancelled);
        if let (Action::Answer { cost, .. }, Some(peer)) = (operation.action, operation.peer) {
            self.service.release(peer.name.worker, cost);
        }
        if operation.is_detached {
            self.remove(id);
        }
        let Some(count) = counter else {
            return;
        };
        if has_started {
            count.note_end(self.polling.time);
        }
        match failure {
            Some(was_asked_for) => count.count_failure(was_asked_for),
            None => self.count(&count, 1),
        }
    }

    fn remove(&mut self, id: usize) {
        let (buffer, _) = self.operations.remove(id);
        if let Buffer::Shared(_) = buffer {
            self.leftovers.push(Leftover::Buffer(buffer));
        }
    }

    /// Ends the operation with `error`, unless it has gone too far.
    pub fn withdraw(&mut self, id: usize, error: Error) {
        let operation = &mut self.operations[id];
        match operation.stage {
            Stage::New | Stage::Deferred(_) => return self.fail(id, error),
            Stage::Held => return self.release_now(id),
            Stage::Inheriting => return self.disinherit(id, error),
            Stage::Vacant | Stage::Over(_) => return,
            Stage::Launched => {}
        }
        operation.withdrawal.get_or_insert(Box::new(error));
        if let Some(handle) = operation.receive.take() {
            (self.worker).cancel_receive(handle, |incoming| incoming.operation == id);
        }
        if let Some(handle) = operation.send.take() {
            (self.worker).cancel_send(handle, |outgoing| outgoing.operation == id);
        }
    }

    pub fn cancel(&mut self, id: usize) {
        let operation = &mut self.operations[id];
        if operation.stage == Stage::Held {
            operation.error = Some(Box::new(Error::Cancelled));
        }
        // Without its answer, we could not tell whether a put had landed.
        if operation.is_deferred() || !operation.is_access() {
            self.withdraw(id, Error::Cancelled);
        }
    }

    /// Lets an operation go on without its request, or withdraws it if it is a receive.
    pub fn detach(&mut self, id: usize) {
        self.set_waker(id, None);
        let operation = &mut self.operations[id];
        operation.is_detached = true;
        match (operation.is_over(), operation.is_receive()) {
            (true, true) => {
                self.return_received(id);
                self.remove(id);
            }
            (true, false) => self.remove(id),
            (false, true) => {
                self.return_arriving(id);
                self.cancel(id);
            }
            (false, false) => {}
        }
    }

    /// Has `waker` woken when the operation ends, in place of any other.
    pub fn set_waker(&mut self, id: usize, waker: Option<Waker>) {
        self.awaited += usize::from(waker.is_some());
        if let Some(displaced) = std::mem::replace(&mut self.operations[id].waker, waker) {
            self.awaited -= 1;
            self.leftovers.push(Leftover::Waker(displaced));
        }
    }

    /// The operation's place among those that have ended, if it has.
    #[inline(always)]
    pub fn end_of(&mut self, id: usize) -> Option<u64> {
        match self.operations[id].stage {
            Stage::Over(place) => Some(place),
            // It would wait for the very handler that waits for it.
            Stage::Held if self.service.is_in_handler() => {
                self.release_now(id);
                Some(self.ended)
            }
            _ => None,
        }
    }

    /// Whether the operation is over, for a caller that will tell the program.
    pub fn report(&mut self, id: usize) -> bool {
        let is_over = self.end_of(id).is_some();
        self.operations[id].is_reported |= is_over;
        is_over
    }

    /// Removes an operation that is over, and says how it ended.
    #[inline(always)]
    pub fn take(&mut self, id: usize) -> (Result<Status, Box<Error>>, Buffer) {
        let operation = &self.operations[id];
        let tag = match (&operation.message, operation.action) {
            (Some(message), _) => message.envelope.key.tag,
            (None, Action::Send { tag }) => tag,
            _ => 0,
        };
        let (peer, len) = (operation.peer, operation.len);
        let (buffer, error) = self.operations.remove(id);
        match (error, peer) {
            (None, Some(peer)) => (Ok(Status { peer, tag, len }), buffer),
            (error, _) => (Err(error.expect("a success has its peer")), buffer),
        }
    }

    /// A launch only queues its successes for `settle`, so a long chain does not recurse.
    pub fn count(&mut self, count: &Arc<Count>, amount: u64) {
        count.add(amount, self.polling.time);
        while let Some(id) = self.deferred.first_due(count) {
            count.forgive();
            self.undefer(id);
            self.launch(id);
        }
    }

    /// Fails the deferred operations that failures keep from starting.
    pub fn fail_thwarted(&mut self) {
        let waiting = self.deferred.iter();
        let waiting = waiting.filter(|(_, count, _)| count.failures() > 0);
        let waiting = waiting.map(|(id, count, threshold)| (id, Arc::clone(count), threshold));
        for (id, count, threshold) in waiting.collect::<Vec<_>>() {
            if count.is_thwarted(threshold, self.polling.time) {
                self.fail(id, Error::TriggerFailed);
            }
        }
    }

    fn undefer(&mut self, id: usize) {
        let operation = &mut self.operations[id];
        if let Stage::Deferred(place) = operation.stage {
            self.deferred.remove(place);
            operation.stage = Stage::New;
        }
    }
}

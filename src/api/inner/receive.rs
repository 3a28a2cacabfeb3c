//! Tagged receives and probes, and the messages that dropped receives give back.
//!
//! The engine cannot undo a match. So such a message waits here, and every receive and probe looks
//! here first. No posted receive accepts one that waits.

use super::buffer::{Buffer, Length, Message};
use super::operation::{Action, Operation, Stage};
use super::state::{Payload, Returned, State};
use super::wire::{self, Class};
use crate::api::error::Error;
use crate::api::values::{Peer, Status};
use crate::engine::{Envelope, Outcome};
use crate::matching::Pattern;

/// Where a receive finds its message.
enum Source {
    Engine(Pattern),
    Returned(usize),
}

impl State {
    /// What a receive accepts. There is none for a peer that has been forgotten.
    #[inline]
    pub fn pattern_of(&self, id: usize) -> Option<Pattern> {
        let operation = &self.operations[id];
        let Action::Receive { tag, mask, .. } = operation.action else {
            return None;
        };
        self.pattern(operation.endpoint, operation.peer, tag, mask)
    }

    #[inline]
    fn pattern(&self, endpoint: u32, from: Option<Peer>, tag: u64, mask: u64) -> Option<Pattern> {
        let name = match from {
            Some(peer) => Some(self.name_of(peer)?),
            None => None,
        };
        Some(Class::Tagged.pattern(name, endpoint, tag, mask))
    }

    /// Whether a receive that nothing counts or defers needs only `post_plain`.
    #[inline(always)]
    pub fn may_post_plain(&self, from: Option<Peer>) -> bool {
        let is_usable = |peer: Peer| peer.domain == self.id() && self.is_there(peer);
        !self.is_closed && self.returned.is_empty() && from.is_none_or(is_usable)
    }

    #[inline(always)]
    pub fn post_plain(
        &mut self,
        (endpoint, from): (u32, Option<Peer>),
        (tag, mask): (u64, u64),
        room: Vec<u8>,
    ) -> usize {
        let (name, length) = (from.map(|peer| peer.name), Length::Given);
        let id = (self.operations).add(endpoint, from, Action::Receive { tag, mask, length });
        let operation = &mut self.operations[id];
        let incoming = operation.incoming(id, room);
        let pattern = Class::Tagged.pattern(name, endpoint, tag, mask);
        operation.stage = Stage::Launched;
        operation.receive = self.worker.receive(pattern, incoming);
        id
    }

    /// Whether the last poll has ended this receive well, and has left nothing else to do. Then
    /// `take_caught` stands for the rest of the turn and for `take`.
    #[inline(always)]
    pub fn has_caught(&mut self, id: usize) -> bool {
        let (events, operation) = (self.worker.client(), &self.operations[id]);
        let Some((incoming, Outcome::Done)) = events.received.front() else {
            return false;
        };
        (incoming.operation == id)
            & (events.received.len() == 1)
            & events.sent.is_empty()
            & events.notes.is_empty()
            & (incoming.message).is_some_and(|it| it.envelope.len <= incoming.room.len())
            & operation.is_receive()
            & operation.counter.is_none()
            & operation.waker.is_none()
            & operation.withdrawal.is_none()
            & !self.worker.needs_attention()
            & self.service.arrivals.is_empty()
            && self.worker.probe(Class::Service.all()).is_none()
    }

    #[inline(always)]
    pub fn take_caught(&mut self, id: usize) -> (Status, Vec<u8>) {
        let received = self.worker.client_mut().received.pop_front();
        let (incoming, _) = received.expect("it has been caught");
        let status = self.status(incoming.message.expect("it has matched").envelope);
        (status, self.operations.vacate(id).reclaim(incoming))
    }

    pub fn start_receive(&mut self, id: usize) {
        let Some(mut pattern) = self.pattern_of(id) else {
            return self.fail(id, Error::PeerClosed);
        };
        if !self.returned.is_empty() {
            match self.source_for(pattern) {
                Source::Engine(narrowed) => pattern = narrowed,
                Source::Returned(index) => return self.inherit(id, index),
            }
        }
        self.post(id, pattern);
        // What the peer sent before it left is still to be had.
        if let Some(error) = (self.operations[id].peer).and_then(|peer| self.departure_of(peer)) {
            self.withdraw(id, error);
        }
    }

    pub fn probe(
        &mut self,
        endpoint: u32,
        from: Option<Peer>,
        tag: u64,
        mask: u64,
    ) -> Result<Option<Status>, Error> {
        self.admit(from.map(|peer| peer.domain))?;
        let pattern = (self.pattern(endpoint, from, tag, mask)).ok_or(Error::PeerClosed)?;
        let found = self.find_message(pattern);
        let (None, Some(peer)) = (found, from) else {
            return Ok(found.map(|envelope| self.status(envelope)));
        };
        let Some(error) = self.departure_of(peer) else {
            self.worker.watch(peer.name.worker);
            return Ok(None);
        };
        match self.service.is_in_handler() || !self.has_left_requests(peer) {
            true => Err(error),
            false => Ok(None),
        }
    }

    /// The message that a receive would get now.
    pub fn find_message(&mut self, pattern: Pattern) -> Option<Envelope> {
        match self.source_for(pattern) {
            Source::Engine(pattern) => self.worker.probe(pattern),
            Source::Returned(index) => Some(self.returned[index].message.envelope),
        }
    }

    fn source_for(&mut self, pattern: Pattern) -> Source {
        let is_free = |it: &Returned| !matches!(it.payload, Payload::Coming { heir: Some(_), .. });
        let fits = |it: &Returned| is_free(it) && pattern.accepts(it.message.envelope.key);
        let Some(index) = self.returned.iter().position(fits) else {
            return Source::Engine(pattern);
        };
        // The dropped receive may have been choosier, and have passed over older messages.
        let Message { envelope, number } = self.returned[index].message;
        let narrowed = wire::from_endpoint(pattern, wire::sender(envelope.key));
        match self.worker.probe_number(narrowed) {
            Some(other) if other < number => Source::Engine(narrowed),
            _ => Source::Returned(index),
        }
    }

    /// Ends a tagged receive that has got its message.
    #[inline(always)]
    pub fn on_tagged(&mut self, id: usize, message: Message, room: Vec<u8>) {
        self.record(id, message, room.len());
        let operation = &mut self.operations[id];
        operation.buffer.fill(Buffer::Whole(room));
        if operation.is_detached {
            self.on_dropped_receive(id);
        }
        self.finish(id);
    }

    /// Acts on one that has not. Returns false if it has been posted again.
    #[cold]
    pub fn on_tagged_failure(&mut self, id: usize, has_matched: bool) -> bool {
        let operation = &mut self.operations[id];
        // One sender's failure is no reason to fail a receive from anyone.
        if has_matched
            && operation.peer.is_none()
            && operation.withdrawal.is_none()
            && !self.is_closed
        {
            operation.halves -= 1;
            self.start_receive(id);
            return false;
        }
        if operation.is_detached {
            self.on_dropped_receive(id);
        }
        true
    }

    /// Notes that the receive has got this message, of which at most `room` bytes were stored.
    #[inline(always)]
    fn record(&mut self, id: usize, message: Message, room: usize) {
        let status = self.status(message.envelope);
        let operation = &mut self.operations[id];
        (operation.peer, operation.message) = (Some(status.peer), Some(message));
        operation.len = status.len.min(room);
        if status.len > room {
            operation.error = Some(Box::new(Error::Truncated { status }));
        }
    }

    /// Gives back the message of a receive that was over when it was dropped.
    pub fn return_received(&mut self, id: usize) {
        let operation = &self.operations[id];
        let Some(message) = operation.message else {
            return;
        };
        // With no payload to take, hearing of it is all that a program can want.
        let is_used_up = operation.len == 0 && (operation.is_reported || message.envelope.len > 0);
        if !is_used_up && self.is_receiving(operation.endpoint) {
            let payload = Payload::Here(take_payload(&mut self.operations[id]));
            self.add_returned(Returned { message, payload });
        }
    }

    /// The same for one whose message is still on its way, if it has matched.
    pub fn return_arriving(&mut self, id: usize) {
        let found = (self.worker.engine().matched_receives()).find(|it| it.operation == id);
        let has_room = found.is_some_and(|incoming| !incoming.room.is_empty());
        let message = found.and_then(|incoming| incoming.message);
        let message = message.filter(|message| has_room || message.envelope.len == 0);
        if let Some(message) = message
            && self.is_receiving(self.operations[id].endpoint)
        {
            let (dropped, heir) = (id, None);
            let payload = Payload::Coming { dropped, heir };
            self.add_returned(Returned { message, payload });
        }
    }

    fn is_receiving(&self, endpoint: u32) -> bool {
        !self.is_closed && self.endpoints.contains(&endpoint)
    }

    fn add_returned(&mut self, returned: Returned) {
        let place_of = |it: &Returned| {
            (
                wire::sender(it.message.envelope.key).worker,
                it.message.number,
            )
        };
        let (worker, number) = place_of(&returned);
        let others = self.returned.iter().map(place_of).enumerate().rev();
        let later = others.filter(|(_, other)| other.0 == worker);
        let later = later.take_while(|(_, other)| other.1 > number);
        let index = later.last().map_or(self.returned.len(), |(index, _)| index);
        self.returned.insert(index, returned);
        self.offer(index);
    }

    /// Gives a returned message to the oldest posted receive that accepts it.
    fn offer(&mut self, index: usize) {
        let key = self.returned[index].message.envelope.key;
        let mut posted = self.worker.engine().posted_receives().into_iter();
        let found = posted.find(|(pattern, _)| pattern.accepts(key));
        let Some(id) = found.map(|(_, incoming)| incoming.operation) else {
            return;
        };
        (self.worker).fail_receives(|_, incoming| incoming.operation == id);
        if let Some((incoming, _)) = self.worker.client_mut().received.pop_back() {
            let operation = &mut self.operations[id];
            (operation.buffer, operation.receive) =
                (Buffer::Whole(operation.reclaim(incoming)), None);
            operation.halves -= 1;
            self.inherit(id, index);
        }
    }

    /// Matches a receive that has its buffer with a returned message.
    fn inherit(&mut self, id: usize, index: usize) {
        let Returned { message, payload } = &mut self.returned[index];
        let operation = &mut self.operations[id];
        let bytes = match payload {
            Payload::Here(bytes) => std::mem::take(bytes),
            Payload::Coming { heir, .. } => {
                (*heir, operation.stage) = (Some(id), Stage::Inheriting);
                return;
            }
        };
        let (message, mut stored) = (*message, bytes.len());
        self.returned.remove(index);
        match (operation.action, &mut operation.buffer) {
            (
                Action::Receive {
                    length: Length::Given,
                    ..
                },
                Buffer::Whole(room),
            ) => {
                stored = stored.min(room.len());
                room[..stored].copy_from_slice(&bytes[..stored]);
            }
            (_, buffer) => *buffer = Buffer::Whole(bytes),
        }
        self.record(id, message, stored);
        self.finish(id);
    }

    /// Ends a receive that waits for a returned message, which passes to the next.
    pub fn disinherit(&mut self, id: usize, error: Error) {
        let is_ours =
            |it: &Returned| matches!(it.payload, Payload::Coming { heir, .. } if heir == Some(id));
        if let Some(index) = self.returned.iter().position(is_ours)
            && let Payload::Coming { heir, .. } = &mut self.returned[index].payload
        {
            *heir = None;
            self.offer(index);
        }
        self.fail(id, error);
    }

    /// The transfer of a dropped receive has ended, well or badly.
    #[cold]
    fn on_dropped_receive(&mut self, id: usize) {
        let heir_of = |(index, it): (usize, &Returned)| match it.payload {
            Payload::Coming { dropped, heir } if dropped == id => Some((index, heir)),
            _ => None,
        };
        let Some((index, heir)) = self.returned.iter().enumerate().find_map(heir_of) else {
            return;
        };
        let operation = &mut self.operations[id];
        let has_come = operation.message.is_some();
        match has_come {
            true => self.returned[index].payload = Payload::Here(take_payload(operation)),
            false => _ = self.returned.remove(index),
        }
        let Some(heir) = heir else {
            return;
        };
        self.operations[heir].stage = Stage::Launched;
        match has_come {
            true => self.inherit(heir, index),
            false if self.is_closed => self.fail(heir, Error::Closed),
            false => self.start_receive(heir),
        }
    }
}

fn take_payload(operation: &mut Operation) -> Vec<u8> {
    let mut bytes = operation.buffer.take().into_whole();
    bytes.truncate(operation.len);
    bytes.shrink_to_fit();
    bytes
}

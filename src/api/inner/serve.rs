//! Serves peers' requests: active messages, puts and gets.
//!
//! They wait in the engine's unexpected queue, under its credit, and are taken in one at a time
//! from each domain. That keeps them in order, and a stalled peer holds up no other. A put or a get
//! also waits for the handlers of the messages before it.
//!
//! Two handlers that each wait for the other's domain would then wait for ever. So while a handler
//! waits, the requests that peers' handlers have started pass those that are held up.

use std::any::Any;
use std::sync::{Arc, Weak};

use super::buffer::{self, Message};
use super::operation::{Action, Operation};
use super::service::{Area, Arrival, Handler, Handlers};
use super::state::State;
use super::wire::{self, Access, AnswerCode, Class, Opcode};
use crate::api::error::Error;
use crate::api::values::EndpointId;
use crate::engine::{Envelope, PeerId};
use crate::matching::{Key, Pattern};

/// Requests taken in before the caller, and the handlers, get a turn.
const BATCH: usize = 64;

/// One domain's unsent answers may take this part of `unexpected_limit`, and one answer more.
const SHARES: usize = 16;

impl State {
    pub fn register(&mut self, area: Arc<Area>) -> Result<u64, Error> {
        self.admit(area.counter.as_ref().and_then(|count| count.domain))?;
        self.service.areas_made += 1;
        // An odd step never repeats, and makes a damaged key, or another domain's, a stale one.
        let step = self.service.areas_made.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let key = self.id().0.wrapping_add(step);
        self.service.areas.insert(key, area);
        Ok(key)
    }

    /// Returns the handler that is left over.
    pub fn set_handler(
        &mut self,
        (endpoint, keeper): (u32, Weak<dyn Any + Send + Sync>),
        id: u32,
        handler: Handler,
    ) -> Option<Handler> {
        if self.is_closed {
            return Some(handler);
        }
        let by_id = Default::default();
        let handlers = self.service.handlers.entry(endpoint);
        let handlers = handlers.or_insert(Handlers { keeper, by_id });
        let displaced = handlers.by_id.insert(id, handler);
        if displaced.is_none() {
            self.unpark(endpoint, id);
        }
        displaced
    }

    pub fn remove_handler(&mut self, endpoint: u32, id: u32) -> Option<Handler> {
        self.service.handlers.get_mut(&endpoint)?.by_id.remove(&id)
    }

    /// Puts the messages that have waited for this handler ahead of all other requests.
    fn unpark(&mut self, endpoint: u32, handler: u32) {
        let is_its = |it: &mut Arrival| (it.endpoint, it.handler) == (endpoint, handler);
        let set_aside = Vec::from_iter(self.service.set_aside.extract_if(.., is_its));
        for arrival in set_aside.into_iter().rev() {
            self.service.queue(arrival, true);
        }
        let tag = Opcode::Active { handler }.tag();
        let parked = Class::Parked.pattern(None, endpoint, tag, !wire::APART);
        if self.worker.probe(parked).is_none() {
            return;
        }
        // The engine's queue grows only at its end, so the others leave it and come back.
        let mut relabel = |pattern, class: Class, flag| {
            self.worker.rekey(pattern, |key| {
                let tag = key.tag & !wire::MAKING_WAY | flag;
                class.adopt(Key { tag, ..key })
            });
        };
        relabel(Class::Service.all(), Class::Parked, wire::MAKING_WAY);
        relabel(parked, Class::Service, 0);
        relabel(Class::Parked.all_with(wire::MAKING_WAY), Class::Service, 0);
    }

    /// Takes in some of the requests that are ready. Returns whether there were any.
    #[inline]
    pub fn serve(&mut self) -> bool {
        self.worker.probe(Class::Service.all()).is_some() && self.serve_batch()
    }

    #[inline(never)]
    fn serve_batch(&mut self) -> bool {
        for taken in 0..BATCH {
            let Some((pattern, envelope)) = self.next_request() else {
                return taken > 0;
            };
            self.take_in(pattern, envelope);
            self.settle();
        }
        true
    }

    /// The oldest request if it is ready, or else any that is, with a pattern that finds it.
    fn next_request(&mut self) -> Option<(Pattern, Envelope)> {
        let all = Class::Service.all();
        let oldest = self.worker.probe(all)?;
        if self.is_ready(oldest, false) {
            return Some((all, oldest));
        }
        let apart = (self.service.is_in_handler()).then(|| Class::Service.all_with(wire::APART));
        let lanes = self.worker.engine().remote_peers().count() as u32 + 1;
        for step in 0..lanes {
            let worker = PeerId((self.service.next_lane + step) % lanes);
            for (pattern, is_passing) in [(Some(all), false), (apart, true)] {
                let Some(pattern) = pattern.map(|it| wire::from_domain(it, worker)) else {
                    break;
                };
                let Some(envelope) = self.worker.probe(pattern) else {
                    break;
                };
                if self.is_ready(envelope, is_passing) {
                    self.service.next_lane = worker.0 + 1;
                    return Some((pattern, envelope));
                }
            }
        }
        None
    }

    fn is_ready(&mut self, Envelope { key, len }: Envelope, is_passing: bool) -> bool {
        let limit = self.worker.settings().unexpected_limit;
        let is_long = len > wire::SHORT || key.tag & wire::LONG_ANSWER != 0;
        let has_room = !is_long || self.service.in_transit <= limit;
        let may_queue = is_passing || self.service.arrived_bytes <= limit;
        let lane = self.service.lane(wire::sender(key).worker);
        match Opcode::of(key.tag) {
            _ if lane.taking_in.is_some() || lane.is_postponed => false,
            Some(Opcode::Active { .. }) => has_room && may_queue,
            Some(Opcode::Put { .. } | Opcode::Get { .. }) => {
                let is_due = is_passing || lane.handlers_due == 0;
                is_due && has_room && lane.in_transit <= limit / SHARES
            }
            _ => true,
        }
    }

    fn take_in(&mut self, pattern: Pattern, Envelope { key, len }: Envelope) {
        let (from, to) = (wire::sender(key), wire::receiver(key));
        let is_broken = self.service.lane(from.worker).is_broken;
        let opcode = match Opcode::of(key.tag) {
            Some(Opcode::Active { handler }) if self.service.handler(to, handler).is_none() => {
                self.service.served += 1;
                (self.worker).rekey_oldest(pattern, |key| Class::Parked.adopt(key));
                return;
            }
            Some(opcode) if !is_broken || opcode.is_notice() => opcode,
            opcode => {
                self.service.served += 1;
                self.losses.discarded += usize::from(self.is_closed && opcode.is_some());
                return self.receive_own(pattern, from, Action::Discard, Vec::new());
            }
        };
        let room = match (buffer::zeroes(len), opcode) {
            (Some(room), _) => room,
            // Its sender may have been told of success, and gets no answer that could say otherwise.
            (None, Opcode::Active { .. }) => return self.postpone(from.worker, len),
            (None, _) => Vec::new(),
        };
        let cost = room.len();
        self.service.lane(from.worker).taking_in = Some(from.endpoint);
        self.service.charge(from.worker, cost);
        self.receive_own(pattern, from, Action::Serve { cost }, room);
    }

    fn postpone(&mut self, sender: PeerId, len: usize) {
        self.service.lane(sender).is_postponed = true;
        self.service.has_postponed = true;
        if !std::mem::replace(&mut self.service.has_lacked_memory, true) {
            tracing::warn!("an active message of {len} bytes waits for memory; check ulimit -v");
        }
    }

    /// Acts on a request that has been taken in, or has failed to arrive.
    pub fn on_request(&mut self, message: Message, cost: usize, data: Option<Vec<u8>>) {
        let Envelope { key, len } = message.envelope;
        let (from, endpoint) = (wire::sender(key), wire::receiver(key));
        self.service.lane(from.worker).taking_in = None;
        self.service.release(from.worker, cost);
        match (Opcode::of(key.tag), data) {
            (Some(Opcode::Active { handler }), Some(data)) => {
                let peer = self.peer(from);
                let arrival = Arrival {
                    endpoint,
                    handler,
                    peer,
                    data,
                };
                return self.service.queue(arrival, false);
            }
            (Some(Opcode::Put { .. }), None) => self.service.lane(from.worker).is_broken = true,
            (None, _) | (_, None) => {}
            (Some(Opcode::Put { ticket } | Opcode::Get { ticket }), Some(data))
                if len > data.len() =>
            {
                self.answer(endpoint, from, ticket, Err(AnswerCode::NoRoom));
            }
            (Some(Opcode::Put { ticket }), Some(data)) => {
                let result = self.serve_put(endpoint, &data);
                self.answer(endpoint, from, ticket, result.map(|()| Vec::new()));
            }
            (Some(Opcode::Get { ticket }), Some(data)) => {
                let result = self.serve_get(endpoint, &data);
                self.answer(endpoint, from, ticket, result);
            }
            (Some(Opcode::EndpointDropped), _) => {
                self.notice_dropped(from.worker, from.endpoint..=from.endpoint);
            }
            (Some(Opcode::DomainDropped), _) => {
                let waiting = &mut self.departures.waiting;
                waiting.insert(from.worker, (usize::MAX, self.polling.time));
            }
        }
        self.service.served += 1;
    }

    fn serve_put(&mut self, endpoint: u32, message: &[u8]) -> Result<(), AnswerCode> {
        let (access, len, data) = Access::decode(message)
            .filter(|(_, len, data)| *len == data.len() as u64)
            .ok_or(AnswerCode::OutOfRange)?;
        let area = self.area(endpoint, access)?;
        area.with(access.offset, len, |span| span.copy_from_slice(data))
            .ok_or(AnswerCode::OutOfRange)?;
        if let Some(count) = area.counter.clone() {
            self.count(&count, 1);
        }
        Ok(())
    }

    /// The answer is a copy, so that the owner may write while it travels.
    fn serve_get(&self, endpoint: u32, message: &[u8]) -> Result<Vec<u8>, AnswerCode> {
        let (access, len, _) = Access::decode(message).ok_or(AnswerCode::OutOfRange)?;
        let copy = |span: &mut [u8]| {
            let mut copy = buffer::reserve(span.len()).ok_or(AnswerCode::NoRoom)?;
            copy.extend_from_slice(span);
            Ok(copy)
        };
        let copied = self.area(endpoint, access)?.with(access.offset, len, copy);
        copied.ok_or(AnswerCode::OutOfRange)?
    }

    fn area(&self, endpoint: u32, access: Access) -> Result<&Area, AnswerCode> {
        match self.service.areas.get(&access.key) {
            Some(area) if area.endpoint == endpoint => Ok(area),
            _ if self.endpoints.contains(&endpoint) => Err(AnswerCode::StaleKey),
            _ => Err(AnswerCode::NoEndpoint),
        }
    }

    fn answer(
        &mut self,
        from: u32,
        to: EndpointId,
        ticket: u64,
        result: Result<Vec<u8>, AnswerCode>,
    ) {
        let code = result.as_ref().err().unwrap_or(&AnswerCode::Done);
        let (tag, bytes) = (code.tag(ticket), result.unwrap_or_default());
        // The engine's record of a send is about as large as ours.
        let cost = bytes.len() + 2 * size_of::<Operation>();
        self.service.charge(to.worker, cost);
        self.send_own(from, to, Action::Answer { tag, cost }, bytes);
    }

    /// Whether requests wait, or are being taken in, for one endpoint or for any.
    pub fn has_requests(&mut self, endpoint: Option<u32>) -> bool {
        let all = Class::Service.all();
        let pattern = endpoint.map_or(all, |to| wire::to_endpoint(all, to));
        let is_meant = |to| endpoint.is_none_or(|endpoint| endpoint == to);
        self.service.arrivals.iter().any(|it| is_meant(it.endpoint))
            || self.worker.probe(pattern).is_some()
            || (self.worker.engine().matched_receives())
                .filter_map(|it| it.message)
                .any(|it| pattern.accepts(it.envelope.key))
    }

    /// How many requests there are, counting only those waiting ones that `is_meant` picks.
    pub fn count_requests(&self, is_meant: impl Fn(Key) -> bool) -> usize {
        let waiting = self.worker.engine().unmatched_messages();
        let keys = waiting.map(|message| message.envelope.key);
        let waiting = keys.filter(|&key| Class::of(key) == Class::Service && is_meant(key));
        waiting.count() + self.service.requests_being_taken_in() + self.service.arrivals.len()
    }
}

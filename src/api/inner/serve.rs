//! Serves peers' active messages, puts and gets.
//!
//! They wait in the engine's unexpected queue, under its credit, and are taken in one at a time
//! from each domain. That keeps them in order, and a stalled peer holds up no other.

use std::sync::Arc;

use super::operation::Action;
use super::service::{Area, Arrival, Handler};
use super::state::State;
use super::wire::{self, Access, AnswerCode, Class, Opcode};
use crate::api::error::Error;
use crate::api::values::EndpointId;
use crate::engine::{Envelope, PeerId};
use crate::matching::Key;

impl State {
    pub fn register(&mut self, area: Arc<Area>) -> Result<u64, Error> {
        self.admit(area.counter.as_ref().map(|count| count.domain))?;
        self.service.areas_made += 1;
        // An odd step never repeats, and makes a damaged key, or another domain's, a stale one.
        let step = self.service.areas_made.wrapping_mul(0x9E37_79B9_7F4A_7C15);
        let key = self.id().0.wrapping_add(step);
        self.service.areas.insert(key, area);
        Ok(key)
    }

    /// Returns the handler that is left over.
    pub fn set_handler(&mut self, endpoint: u32, id: u32, handler: Handler) -> Option<Handler> {
        if self.is_closed {
            return Some(handler);
        }
        let handlers = self.handlers.entry(endpoint).or_default();
        let displaced = handlers.insert(id, handler);
        if displaced.is_none() {
            // Newer messages go behind the parked ones first, to keep their order.
            self.move_active(endpoint, id, Class::Service, Class::Parked);
            self.move_active(endpoint, id, Class::Parked, Class::Service);
        }
        displaced
    }

    fn move_active(&mut self, endpoint: u32, handler: u32, from: Class, to: Class) {
        let pattern = from.pattern(None, endpoint, Opcode::Active { handler }.tag(), u64::MAX);
        self.worker.engine.rekey(pattern, |key| to.adopt(key));
    }

    fn handler(&self, endpoint: u32, id: u32) -> Option<&Handler> {
        self.handlers.get(&endpoint)?.get(&id)
    }

    /// The oldest active message that still has its handler.
    pub fn next_arrival(&mut self) -> Option<(Handler, Arrival)> {
        loop {
            let arrival = self.service.arrivals.pop_front()?;
            self.service.arrived_bytes -= arrival.size();
            if let Some(handler) = self.handler(arrival.endpoint, arrival.handler) {
                return Some((handler.clone(), arrival));
            }
        }
    }

    /// Starts to take in the message that `next_request` has found.
    pub fn take_in(&mut self, Envelope { key, len }: Envelope) {
        let (from, to) = (wire::sender(key), wire::receiver(key));
        let opcode = match Opcode::of(key.tag) {
            Some(Opcode::Active { handler }) if self.handler(to, handler).is_none() => {
                return self.move_active(to, handler, Class::Service, Class::Parked);
            }
            Some(opcode) => opcode,
            None => return self.submit_own(to, from, Action::Discard(key), Vec::new()),
        };
        let room = match (reserve(len), opcode) {
            (Some(mut room), _) => {
                room.resize(len, 0);
                room
            }
            // Its sender may have been told of success, and gets no answer that could say otherwise.
            (None, Opcode::Active { .. }) => return self.postpone(from.worker, len),
            (None, _) => Vec::new(),
        };
        self.service.busy.push(from.worker);
        self.submit_own(to, from, Action::Serve(key), room);
    }

    fn postpone(&mut self, sender: PeerId, len: usize) {
        self.service.postponed.push(sender);
        if !std::mem::replace(&mut self.service.has_lacked_memory, true) {
            tracing::warn!("an active message of {len} bytes waits for memory; check ulimit -v");
        }
    }

    /// The oldest request from a domain that is ready for its next.
    pub fn next_request(&mut self) -> Option<Envelope> {
        let limit = self.worker.settings().unexpected_limit;
        let (engine, service) = (&mut self.worker.engine, &self.service);
        let oldest = engine.probe(Class::Service.everything(None))?;
        if service.arrived_bytes > limit {
            return None;
        }
        let is_ready =
            |worker: &PeerId| !service.busy.contains(worker) && !service.postponed.contains(worker);
        if is_ready(&wire::sender(oldest.key).worker) {
            return Some(oldest);
        }
        let workers = [PeerId::SELF].into_iter().chain(engine.remote_peers());
        workers
            .filter(is_ready)
            .find_map(|worker| engine.probe(Class::Service.everything(Some(worker))))
    }

    /// `len` is what was sent, or `None` if it did not all arrive.
    pub fn on_request(&mut self, key: Key, len: Option<usize>, data: Vec<u8>) {
        let (from, endpoint) = (wire::sender(key), wire::receiver(key));
        self.service.busy.retain(|&worker| worker != from.worker);
        let (Some(len), Some(opcode), false) = (len, Opcode::of(key.tag), self.is_closed) else {
            return;
        };
        match opcode {
            Opcode::Put { ticket } | Opcode::Get { ticket } if len > data.len() => {
                self.answer(endpoint, from, ticket, Err(AnswerCode::NoRoom));
            }
            Opcode::Put { ticket } => {
                let result = self.serve_put(endpoint, &data);
                self.answer(endpoint, from, ticket, result.map(|()| Vec::new()));
            }
            Opcode::Get { ticket } => {
                let result = self.serve_get(endpoint, &data);
                self.answer(endpoint, from, ticket, result);
            }
            Opcode::Active { handler } => {
                let arrival = Arrival {
                    endpoint,
                    handler,
                    peer: self.peer(from),
                    data,
                };
                self.service.arrived_bytes += arrival.size();
                self.service.arrivals.push_back(arrival);
            }
            Opcode::EndpointDropped => self.notice_dropped(from),
        }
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
            let mut copy = reserve(span.len()).ok_or(AnswerCode::NoRoom)?;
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
        let tag = result
            .as_ref()
            .err()
            .unwrap_or(&AnswerCode::Done)
            .tag(ticket);
        self.submit_own(from, to, Action::Answer { tag }, result.unwrap_or_default());
    }
}

/// A peer chooses the length, so running out of memory must not abort.
fn reserve(len: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).ok().map(|()| bytes)
}

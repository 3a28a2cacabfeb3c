//! Serves peers' active messages, puts and gets.
//!
//! They wait in the engine's unexpected queue, under its credit, and are taken in one at a time
//! from each domain. That keeps them in order, and a stalled peer holds up no other.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError, Weak};

use super::operation::Action;
use super::state::State;
use super::tally::Tally;
use super::wire::{self, Access, Channel, Errand, Name, Verdict};
use crate::api::endpoint::Identity;
use crate::api::{ActiveMessage, Endpoint, Error, Peer};
use crate::engine::{Envelope, PeerId};
use crate::matching::Key;

/// Messages taken in before the caller, and the handlers, get a turn.
const BATCH: usize = 64;

#[derive(Default)]
pub struct Service {
    pub areas: HashMap<u64, Arc<Area>>,
    areas_made: u64,
    /// The domains from which a message is being taken in.
    busy: Vec<PeerId>,
    /// Active messages whose handlers have yet to run, and the memory that they take.
    pub arrivals: VecDeque<Arrival>,
    arrived_bytes: usize,
    pub is_dispatching: bool,
}

pub struct Area {
    pub endpoint: u32,
    counter: Option<Arc<Tally>>,
    bytes: Mutex<Vec<u8>>,
}

#[derive(Clone)]
pub struct Handler {
    pub identity: Weak<Identity>,
    pub call: Arc<Mutex<dyn FnMut(ActiveMessage) + Send>>,
}

pub struct Arrival {
    endpoint: u32,
    handler: u32,
    peer: Peer,
    data: Vec<u8>,
}

impl Area {
    pub fn new(endpoint: u32, bytes: Vec<u8>, counter: Option<Arc<Tally>>) -> Self {
        Self {
            endpoint,
            counter,
            bytes: Mutex::new(bytes),
        }
    }

    /// `None` if the span is out of range.
    pub fn with<T>(&self, offset: u64, len: u64, work: impl FnOnce(&mut [u8]) -> T) -> Option<T> {
        let mut bytes = self.bytes.lock().unwrap_or_else(PoisonError::into_inner);
        let rest = bytes.get_mut(usize::try_from(offset).ok()?..)?;
        rest.get_mut(..usize::try_from(len).ok()?).map(work)
    }

    pub fn take(&self) -> Vec<u8> {
        std::mem::take(&mut self.bytes.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Handler {
    pub fn run(self, Arrival { peer, data, .. }: Arrival) {
        if let Some(endpoint) = self.identity.upgrade().map(Endpoint::plain) {
            self.call.lock().unwrap_or_else(PoisonError::into_inner)(ActiveMessage {
                endpoint,
                peer,
                data,
            });
        }
    }
}

impl Arrival {
    fn size(&self) -> usize {
        size_of::<Self>() + self.data.len()
    }
}

impl State {
    pub fn register(&mut self, area: Arc<Area>) -> Result<u64, Error> {
        self.admit(area.counter.as_ref().map(|tally| tally.domain))?;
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
            self.move_active(endpoint, id, Channel::Service, Channel::Parked);
            self.move_active(endpoint, id, Channel::Parked, Channel::Service);
        }
        displaced
    }

    fn move_active(&mut self, endpoint: u32, handler: u32, from: Channel, to: Channel) {
        let pattern = from.pattern(None, endpoint, Errand::Active { handler }.tag(), u64::MAX);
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

    /// Returns whether it found anything.
    pub fn serve(&mut self) -> bool {
        for taken in 0..BATCH {
            let Some(Envelope { key, len }) = self.next_errand() else {
                return taken > 0;
            };
            let (from, to) = (wire::sender(key), wire::receiver(key));
            match Errand::of(key.tag) {
                Some(Errand::Active { handler }) if self.handler(to, handler).is_none() => {
                    self.move_active(to, handler, Channel::Service, Channel::Parked);
                }
                Some(_) => {
                    self.service.busy.push(from.worker);
                    let mut room = reserve(len).unwrap_or_default();
                    room.resize(len.min(room.capacity()), 0);
                    self.submit_own(to, from, Action::Serve(key), room);
                }
                None => self.submit_own(to, from, Action::Discard(key), Vec::new()),
            }
            self.settle();
        }
        true
    }

    fn next_errand(&mut self) -> Option<Envelope> {
        let limit = self.worker.settings().unexpected_limit;
        let (engine, service) = (&mut self.worker.engine, &self.service);
        let oldest = engine.probe(Channel::Service.everything(None))?;
        if service.arrived_bytes > limit {
            return None;
        }
        if !service.busy.contains(&wire::sender(oldest.key).worker) {
            return Some(oldest);
        }
        let workers = [PeerId::SELF].into_iter().chain(engine.remote_peers());
        workers
            .filter(|worker| !service.busy.contains(worker))
            .find_map(|worker| engine.probe(Channel::Service.everything(Some(worker))))
    }

    /// `len` is what was sent, or `None` if it did not all arrive.
    pub fn on_errand(&mut self, key: Key, len: Option<usize>, data: Vec<u8>) {
        let (from, endpoint) = (wire::sender(key), wire::receiver(key));
        self.service.busy.retain(|&worker| worker != from.worker);
        let (Some(len), Some(errand), false) = (len, Errand::of(key.tag), self.is_closed) else {
            return;
        };
        match errand {
            Errand::Put { ticket } | Errand::Get { ticket } if len > data.len() => {
                self.answer(endpoint, from, ticket, Err(Verdict::NoRoom));
            }
            Errand::Put { ticket } => {
                let result = self.serve_put(endpoint, &data);
                self.answer(endpoint, from, ticket, result.map(|()| Vec::new()));
            }
            Errand::Get { ticket } => {
                let result = self.serve_get(endpoint, &data);
                self.answer(endpoint, from, ticket, result);
            }
            Errand::Active { .. } if len > data.len() => {
                tracing::error!("dropped an active message of {len} bytes, for lack of memory");
            }
            Errand::Active { handler } => {
                let arrival = Arrival {
                    endpoint,
                    handler,
                    peer: self.peer(from),
                    data,
                };
                self.service.arrived_bytes += arrival.size();
                self.service.arrivals.push_back(arrival);
            }
            Errand::Farewell => self.notice_dropped(from),
        }
    }

    fn serve_put(&mut self, endpoint: u32, message: &[u8]) -> Result<(), Verdict> {
        let (access, len, data) = Access::decode(message)
            .filter(|(_, len, data)| *len == data.len() as u64)
            .ok_or(Verdict::OutOfRange)?;
        let area = self.area(endpoint, access)?;
        area.with(access.offset, len, |span| span.copy_from_slice(data))
            .ok_or(Verdict::OutOfRange)?;
        if let Some(tally) = area.counter.clone() {
            self.count(&tally, 1);
        }
        Ok(())
    }

    /// The answer is a copy, so that the owner may write while it travels.
    fn serve_get(&self, endpoint: u32, message: &[u8]) -> Result<Vec<u8>, Verdict> {
        let (access, len, _) = Access::decode(message).ok_or(Verdict::OutOfRange)?;
        let copy = |span: &mut [u8]| {
            let mut copy = reserve(span.len()).ok_or(Verdict::NoRoom)?;
            copy.extend_from_slice(span);
            Ok(copy)
        };
        let copied = self.area(endpoint, access)?.with(access.offset, len, copy);
        copied.ok_or(Verdict::OutOfRange)?
    }

    fn area(&self, endpoint: u32, access: Access) -> Result<&Area, Verdict> {
        match self.service.areas.get(&access.key) {
            Some(area) if area.endpoint == endpoint => Ok(area),
            _ if self.endpoints.contains(&endpoint) => Err(Verdict::StaleKey),
            _ => Err(Verdict::NoEndpoint),
        }
    }

    fn answer(&mut self, from: u32, to: Name, ticket: u64, result: Result<Vec<u8>, Verdict>) {
        let tag = result.as_ref().err().unwrap_or(&Verdict::Done).tag(ticket);
        self.submit_own(from, to, Action::Answer { tag }, result.unwrap_or_default());
    }
}

/// A peer chooses the length, so running out of memory must not abort.
fn reserve(len: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).ok().map(|()| bytes)
}

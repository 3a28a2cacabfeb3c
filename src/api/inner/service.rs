//! What a domain keeps in order to serve its peers: registered memory, handlers, and each peer's
//! standing.

use std::any::Any;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::count::Count;
use super::lock::ThreadKey;
use crate::api::values::{EndpointId, Peer};
use crate::engine::PeerId;

/// After this many ticks without progress, a peer's bytes in transit hold up no other peer.
const TICKS_TO_STALL: u8 = 10;

/// What keeps an endpoint open.
pub type Keeper = Arc<dyn Any + Send + Sync>;

/// The service is the target's side of active messages, puts and gets.
#[derive(Default)]
pub struct Service {
    pub areas: HashMap<u64, Arc<Area>>,
    pub areas_made: u64,
    /// By endpoint.
    pub handlers: BTreeMap<u32, Handlers>,
    lanes: Vec<Lane>,
    /// The lane at which the search starts when the oldest request has to wait.
    pub next_lane: u32,
    /// The bytes in transit on all lanes that are moving.
    pub in_transit: usize,
    pub has_postponed: bool,
    pub has_lacked_memory: bool,
    /// Active messages whose handlers have yet to run, and the memory that they take.
    pub arrivals: VecDeque<Arrival>,
    pub arrived_bytes: usize,
    /// Those that had been taken in when their handler was removed.
    pub set_aside: Vec<Arrival>,
    /// The thread that is running handlers, and the sender of the message that it has.
    pub dispatcher: Option<ThreadKey>,
    pub dispatched: Option<EndpointId>,
    /// A thread of ours that holds endpoints open for their handlers.
    pub borrower: Option<ThreadKey>,
    /// Endpoints that a handler has dropped while active messages waited for them.
    pub retiring: Vec<Keeper>,
    /// How many requests have been dealt with, in any way.
    pub served: u64,
}

/// A lane is the standing of one domain's requests, which are taken in one at a time.
#[derive(Clone, Default)]
pub struct Lane {
    /// The sender of the request that is being taken in.
    pub taking_in: Option<u32>,
    /// Its next active message found no memory, and is tried again at the next tick.
    pub is_postponed: bool,
    /// A put of its never arrived, so nothing that was to follow that put may happen.
    pub is_broken: bool,
    /// Its active messages whose handlers have not finished.
    pub handlers_due: usize,
    /// The room for the request that is being taken in, and the answers that have not left.
    pub in_transit: usize,
    /// The part of that which the service no longer counts.
    stalled: usize,
    idle_ticks: u8,
}

/// An area is registered memory.
pub struct Area {
    pub endpoint: u32,
    pub counter: Option<Arc<Count>>,
    pub len: usize,
    bytes: Mutex<Vec<u8>>,
}

/// These are one endpoint's handlers.
pub struct Handlers {
    /// A strong reference would keep the endpoint open for as long as it has a handler.
    pub keeper: Weak<dyn Any + Send + Sync>,
    pub by_id: BTreeMap<u32, Handler>,
}

/// A handler is the program's code for an active message.
#[derive(Clone)]
pub struct Handler(Arc<Mutex<Call>>);

type Call = dyn FnMut(Keeper, Peer, Vec<u8>) + Send;

/// An arrival is an active message that has been taken in.
pub struct Arrival {
    pub endpoint: u32,
    pub handler: u32,
    pub peer: Peer,
    pub data: Vec<u8>,
}

impl Service {
    /// Whether the caller is one of this domain's handlers.
    #[inline]
    pub fn is_in_handler(&self) -> bool {
        self.dispatcher.is_some_and(|it| it == ThreadKey::current())
    }

    /// Whether the caller should run handlers.
    #[inline]
    pub fn needs_dispatcher(&self) -> bool {
        !self.arrivals.is_empty() && self.dispatcher.is_none()
    }

    pub fn handler(&self, endpoint: u32, id: u32) -> Option<&Handler> {
        self.handlers.get(&endpoint)?.by_id.get(&id)
    }

    pub fn lane(&mut self, worker: PeerId) -> &mut Lane {
        if self.lanes.len() <= worker.index() {
            self.lanes.resize(worker.index() + 1, Lane::default());
        }
        &mut self.lanes[worker.index()]
    }

    pub fn requests_being_taken_in(&self) -> usize {
        let lanes = self.lanes.iter();
        lanes.filter(|lane| lane.taking_in.is_some()).count()
    }

    pub fn charge(&mut self, worker: PeerId, bytes: usize) {
        self.lane(worker).in_transit += bytes;
        self.in_transit += bytes;
    }

    pub fn release(&mut self, worker: PeerId, bytes: usize) {
        let lane = self.lane(worker);
        let stalled = lane.stalled.min(bytes);
        lane.in_transit -= bytes;
        lane.stalled -= stalled;
        lane.idle_ticks = 0;
        self.in_transit -= bytes - stalled;
    }

    pub fn tick(&mut self) {
        if !std::mem::take(&mut self.has_postponed) && self.in_transit == 0 {
            return;
        }
        for lane in &mut self.lanes {
            lane.is_postponed = false;
            lane.idle_ticks = (lane.idle_ticks).saturating_add((lane.in_transit > 0).into());
            if lane.idle_ticks >= TICKS_TO_STALL {
                self.in_transit -= lane.in_transit - lane.stalled;
                lane.stalled = lane.in_transit;
            }
        }
    }

    /// Queues an active message, ahead of the others if it has waited for its handler.
    pub fn queue(&mut self, arrival: Arrival, is_first: bool) {
        self.arrived_bytes += arrival.size();
        self.lane(arrival.peer.name.worker).handlers_due += 1;
        match is_first {
            true => self.arrivals.push_front(arrival),
            false => self.arrivals.push_back(arrival),
        }
    }

    /// The oldest active message that has a handler. Call `end_handler` when that has run.
    pub fn begin_handler(&mut self) -> Option<(Keeper, Handler, Arrival)> {
        loop {
            let next = self.arrivals.front()?;
            let handlers = self.handlers.get(&next.endpoint);
            let found = match handlers.and_then(|it| Some((it, it.by_id.get(&next.handler)?))) {
                // With no keeper, another thread is dropping the endpoint and will see to this.
                Some((handlers, handler)) => Some((handlers.keeper.upgrade()?, handler.clone())),
                None => None,
            };
            let is_open = handlers.is_some();
            let arrival = self.arrivals.pop_front()?;
            self.arrived_bytes -= arrival.size();
            self.dispatched = Some(arrival.peer.name);
            if let Some((keeper, handler)) = found {
                return Some((keeper, handler, arrival));
            }
            self.end_handler();
            if is_open {
                self.set_aside.push(arrival);
            }
        }
    }

    /// Drops all that waits to be served, and the memory. A handler may still be running.
    pub fn discard_requests(&mut self) {
        for arrival in std::mem::take(&mut self.arrivals) {
            self.lane(arrival.peer.name.worker).handlers_due -= 1;
        }
        (self.areas, self.set_aside, self.arrived_bytes) = Default::default();
    }

    pub fn end_handler(&mut self) {
        if let Some(sender) = self.dispatched.take() {
            self.lane(sender.worker).handlers_due -= 1;
            self.served += 1;
        }
    }
}

impl Area {
    pub fn new(endpoint: u32, bytes: Vec<u8>, counter: Option<Arc<Count>>) -> Self {
        Self {
            endpoint,
            counter,
            len: bytes.len(),
            bytes: Mutex::new(bytes),
        }
    }

    /// `None` if the span is out of range.
    pub fn with<T>(&self, offset: u64, len: u64, work: impl FnOnce(&mut [u8]) -> T) -> Option<T> {
        let mut bytes = lock(&self.bytes);
        let rest = bytes.get_mut(usize::try_from(offset).ok()?..)?;
        rest.get_mut(..usize::try_from(len).ok()?).map(work)
    }

    pub fn take(&self) -> Vec<u8> {
        std::mem::take(&mut lock(&self.bytes))
    }
}

impl Handler {
    pub fn new(call: impl FnMut(Keeper, Peer, Vec<u8>) + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(call)))
    }

    pub fn run(self, keeper: Keeper, Arrival { peer, data, .. }: Arrival) {
        lock(&self.0)(keeper, peer, data);
    }
}

impl Arrival {
    fn size(&self) -> usize {
        size_of::<Self>() + self.data.len()
    }
}

fn lock<T: ?Sized>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

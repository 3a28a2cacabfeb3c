//! All that a domain holds, and how it names its peers.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::ops::RangeInclusive;
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use super::buffer::{Buffer, Events, Message};
use super::count::Deferred;
use super::job::{self, LocalRankLock};
use super::operation::Operations;
use super::service::Service;
use super::wire::{self, Class, LAST_ENDPOINT};
use crate::Settings;
use crate::api::error::Error;
use crate::api::values::{EndpointId, Peer, Status};
use crate::engine::{Envelope, PeerId};
use crate::sys::Thread;
use crate::transport::WorkerId;
use crate::worker::{Helper, Worker};

/// The state is what a domain's lock guards.
pub struct State {
    pub worker: Worker<Events>,
    pub operations: Operations,
    /// How many operations have ended.
    pub ended: u64,
    /// How many turns have moved anything, or run a handler.
    pub moves: u64,
    pub deferred: Deferred,
    /// The receives at `Stage::Held`.
    pub held: Vec<usize>,
    /// In the order that each domain sent them.
    pub returned: VecDeque<Returned>,
    pub service: Service,
    pub departures: Departures,
    /// The endpoints that are open, and the number made.
    pub endpoints: BTreeSet<u32>,
    pub endpoints_made: u32,
    /// The number of puts and gets launched, which tells their answers apart.
    pub tickets: u64,
    pub polling: Polling,
    /// What is to be woken or dropped once the lock is free.
    pub leftovers: Vec<Leftover>,
    /// How many operations have a waker.
    pub awaited: usize,
    pub helper: Option<Helper>,
    /// The thread that makes progress for futures, and its handle while it is parked.
    pub driver: Option<Thread>,
    pub parked_driver: Option<thread::Thread>,
    pub is_closed: bool,
    pub losses: CloseLosses,
    pub local_rank_lock: LocalRankLock,
}

/// This is a message that a dropped receive had matched, and that the next receive gets.
pub struct Returned {
    pub message: Message,
    pub payload: Payload,
}

/// The payload of a returned message is here, or is still on its way.
pub enum Payload {
    /// As much as the dropped receive had room for.
    Here(Vec<u8>),
    /// `heir` is the receive that has matched it since.
    Coming { dropped: usize, heir: Option<usize> },
}

/// These peers have gone.
#[derive(Default)]
pub struct Departures {
    pub domains: HashMap<PeerId, Error>,
    /// Those domains, oldest first, and how many could not be forgotten when we last tried.
    pub order: Vec<PeerId>,
    pub kept: usize,
    /// By number: how many domains that had it have been forgotten.
    pub generations: Vec<u32>,
    /// Runs of dropped endpoints: the first of each, and the number of the last.
    pub endpoints: BTreeMap<EndpointId, u32>,
    /// The domains that the last tick told of a dropped endpoint of ours.
    pub told: HashSet<(PeerId, u32)>,
    /// Dropped domains that wait for us: how many messages of theirs were unmatched, and since when.
    pub waiting: HashMap<PeerId, (usize, Duration)>,
}

/// This clock runs only while the program makes progress, or awaits a request.
pub struct Polling {
    pub time: Duration,
    pub has_polled: bool,
    pub last_tick: Instant,
}

/// A leftover can run the program's code, which must not happen under the lock.
pub enum Leftover {
    ToWake(Waker),
    Waker(#[expect(dead_code, reason = "it is only dropped")] Waker),
    Buffer(#[expect(dead_code, reason = "it is only dropped")] Buffer),
}

/// These record what closing has given up.
#[derive(Default)]
pub struct CloseLosses {
    pub is_forced: bool,
    /// Our transfers, and peers' requests.
    pub discarded: usize,
    /// Our sends that peers refused after a long wait.
    pub refused: usize,
}

impl State {
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        let (job, local_rank_lock) = job::invent(settings);
        let worker = Worker::open(Events::default(), settings, job)
            .map_err(|error| Error::open(error.to_string(), error.fault))?;
        Ok(Self {
            worker,
            operations: Operations::default(),
            ended: 0,
            moves: 0,
            deferred: Deferred::default(),
            held: Vec::new(),
            returned: VecDeque::new(),
            service: Service::default(),
            departures: Departures::default(),
            endpoints: BTreeSet::new(),
            endpoints_made: 0,
            tickets: 0,
            polling: Polling {
                time: Duration::ZERO,
                has_polled: false,
                last_tick: Instant::now(),
            },
            leftovers: Vec::new(),
            awaited: 0,
            helper: None,
            driver: None,
            parked_driver: None,
            is_closed: false,
            losses: CloseLosses::default(),
            local_rank_lock,
        })
    }

    #[inline]
    pub fn id(&self) -> WorkerId {
        self.worker.address().worker
    }

    #[inline]
    pub fn peer(&self, name: EndpointId) -> Peer {
        let (domain, generation) = (self.id(), self.generation(name.worker));
        Peer {
            domain,
            name,
            generation,
        }
    }

    #[inline]
    fn generation(&self, worker: PeerId) -> u32 {
        let generations = &self.departures.generations;
        generations.get(worker.index()).copied().unwrap_or(0)
    }

    /// Whether the peer went so long ago that its number may now be another's.
    #[inline]
    fn is_forgotten(&self, peer: Peer) -> bool {
        peer.generation != self.generation(peer.name.worker)
    }

    /// The peer's name, unless that may now be another's.
    #[inline]
    pub fn name_of(&self, peer: Peer) -> Option<EndpointId> {
        (!self.is_forgotten(peer)).then_some(peer.name)
    }

    #[inline]
    pub fn status(&self, Envelope { key, len }: Envelope) -> Status {
        let (peer, tag) = (self.peer(wire::sender(key)), key.tag);
        Status { peer, tag, len }
    }

    /// Fails if we have closed, or if `user` is something of another domain's.
    pub fn admit(&self, user: Option<WorkerId>) -> Result<(), Error> {
        match user {
            Some(domain) if domain != self.id() => Err(Error::OtherDomain),
            _ if self.is_closed => Err(Error::Closed),
            _ => Ok(()),
        }
    }

    pub fn add_endpoint(&mut self) -> Result<u32, Error> {
        self.admit(None)?;
        if self.endpoints_made == LAST_ENDPOINT {
            return Err(Error::Exhausted);
        }
        self.endpoints_made += 1;
        self.endpoints.insert(self.endpoints_made);
        Ok(self.endpoints_made)
    }

    /// Whether the peer can still send and receive.
    #[inline]
    pub fn is_there(&self, peer: Peer) -> bool {
        !self.is_forgotten(peer)
            && self.worker.engine().is_open(peer.name.worker)
            && !self.departures.is_dropped(peer.name)
    }

    /// Why nothing more can come from this peer, if that is so.
    #[inline]
    pub fn departure_of(&self, peer: Peer) -> Option<Error> {
        (!self.is_there(peer)).then(|| self.cause_of_departure(peer))
    }

    #[cold]
    fn cause_of_departure(&self, peer: Peer) -> Error {
        let name = self.name_of(peer);
        let name = name.filter(|&name| !self.departures.is_dropped(name));
        let known = name.and_then(|name| self.departures.domains.get(&name.worker));
        known.cloned().unwrap_or(Error::PeerClosed)
    }

    /// Why the engine failed an operation with this peer.
    pub fn cause_of_failure(&self, peer: Option<Peer>) -> Error {
        match peer.and_then(|peer| self.departure_of(peer)) {
            _ if self.is_closed => Error::Closed,
            Some(error) => error,
            None => Error::PeerFailed {
                cause: "a transfer broke off; check that the peer is running".into(),
            },
        }
    }

    /// Whether a peer that has gone has left requests that are still to be served.
    pub fn has_left_requests(&mut self, peer: Peer) -> bool {
        let Some(name) = self.name_of(peer).filter(|_| !self.is_closed) else {
            return false;
        };
        let lane = self.service.lane(name.worker).clone();
        if !self.worker.engine().is_open(name.worker) {
            let requests = wire::from_domain(Class::Service.all(), name.worker);
            return lane.taking_in.is_some()
                || lane.handlers_due > 0
                || self.worker.probe(requests).is_some();
        }
        // The domain's other endpoints may go on sending for ever.
        let requests = wire::from_endpoint(Class::Service.all(), name);
        lane.taking_in == Some(name.endpoint)
            || self.service.dispatched == Some(name)
            || lane.handlers_due > 0 && self.service.arrivals.iter().any(|it| it.peer == peer)
            || self.worker.probe(requests).is_some()
    }
}

impl Departures {
    #[inline]
    pub fn is_dropped(&self, name: EndpointId) -> bool {
        !self.endpoints.is_empty() && self.is_in_a_run(name)
    }

    #[inline(never)]
    fn is_in_a_run(&self, name: EndpointId) -> bool {
        (self.run_before(name)).is_some_and(|(_, last)| name.endpoint <= last)
    }

    /// The last run of that domain that starts at or before this endpoint.
    fn run_before(&self, name: EndpointId) -> Option<(EndpointId, u32)> {
        let (&first, &last) = self.endpoints.range(..=name).next_back()?;
        (first.worker == name.worker).then_some((first, last))
    }

    /// The first cause that is known stands.
    pub fn add_domain(&mut self, worker: PeerId, cause: Error) {
        if let Entry::Vacant(entry) = self.domains.entry(worker) {
            entry.insert(cause);
            self.order.push(worker);
        }
    }

    pub fn add_dropped(&mut self, worker: PeerId, run: RangeInclusive<u32>) {
        let name = |endpoint| EndpointId { worker, endpoint };
        let (mut first, mut last) = run.into_inner();
        while let Some((other, its_last)) = self.run_before(name(last.saturating_add(1)))
            && its_last.saturating_add(1) >= first
        {
            self.endpoints.remove(&other);
            (first, last) = (first.min(other.endpoint), last.max(its_last));
        }
        self.endpoints.insert(name(first), last);
    }

    /// The runs of one domain.
    pub fn dropped(&self, worker: PeerId) -> impl Iterator<Item = RangeInclusive<u32>> {
        let name = |endpoint| EndpointId { worker, endpoint };
        let runs = self.endpoints.range(name(0)..=name(u32::MAX));
        runs.map(|(first, &last)| first.endpoint..=last)
    }
}

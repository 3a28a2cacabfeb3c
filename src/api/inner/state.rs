//! All that a domain holds.

use std::collections::{HashMap, HashSet};

use slab::Slab;

use super::buffer::Events;
use super::count::Deferred;
use super::job::{self, LocalRankLock};
use super::operation::Operation;
use super::service::{Handler, Service};
use super::wire::{self, Class, LAST_ENDPOINT, LAST_PEER};
use crate::Settings;
use crate::api::error::Error;
use crate::api::values::{EndpointId, Peer, Status};
use crate::engine::{Envelope, PeerId};
use crate::transport::WorkerId;
use crate::worker::{Helper, Worker, WorkerAddress};

/// At least this many departed domains are remembered, with why they went.
const REMEMBERED: usize = 128;

pub struct State {
    pub worker: Worker<Events>,
    pub operations: Slab<Operation>,
    pub deferred: Deferred,
    pub service: Service,
    pub departures: Departures,
    /// The endpoints that are open, and the number made.
    pub endpoints: HashSet<u32>,
    pub endpoints_made: u32,
    /// By endpoint, then by id.
    pub handlers: HashMap<u32, HashMap<u32, Handler>>,
    /// The number of puts and gets launched, which tells their answers apart.
    pub tickets: u64,
    pub helper: Option<Helper>,
    pub is_closed: bool,
    pub local_rank_lock: LocalRankLock,
}

/// The peers that have gone.
#[derive(Default)]
pub struct Departures {
    pub domains: HashMap<PeerId, Error>,
    /// Those domains, oldest first, and how many could not be forgotten when we last tried.
    pub order: Vec<PeerId>,
    kept: usize,
    /// By number: how many domains that had it have been forgotten.
    generations: Vec<u32>,
    pub endpoints: HashSet<EndpointId>,
    /// The domains that the last tick told of a dropped endpoint of ours.
    pub told: HashSet<(PeerId, u32)>,
}

impl State {
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        let (job, local_rank_lock) = job::invent(settings);
        let worker =
            Worker::open(Events::default(), settings, job).map_err(|error| Error::Open {
                cause: error.to_string(),
            })?;
        Ok(Self {
            worker,
            operations: Slab::new(),
            deferred: Deferred::default(),
            service: Service::default(),
            departures: Departures::default(),
            endpoints: HashSet::new(),
            endpoints_made: 0,
            handlers: HashMap::new(),
            tickets: 0,
            helper: None,
            is_closed: false,
            local_rank_lock,
        })
    }

    pub fn id(&self) -> WorkerId {
        self.worker.address().worker
    }

    pub fn peer(&self, name: EndpointId) -> Peer {
        let (domain, generation) = (self.id(), self.generation(name.worker));
        Peer {
            domain,
            name,
            generation,
        }
    }

    fn generation(&self, worker: PeerId) -> u32 {
        let generations = &self.departures.generations;
        generations.get(worker.index()).copied().unwrap_or(0)
    }

    /// Whether the peer went so long ago that its number may now be another's.
    #[inline]
    pub fn is_forgotten(&self, peer: Peer) -> bool {
        peer.generation != self.generation(peer.name.worker)
    }

    /// Forgets the older half of the departed domains, once there are many.
    fn forget_departed(&mut self) {
        let departures = &mut self.departures;
        if departures.order.len() < departures.kept + 2 * REMEMBERED {
            return;
        }
        let oldest = departures.order[..departures.order.len() - REMEMBERED].to_vec();
        for worker in self.worker.forget(oldest) {
            departures.domains.remove(&worker);
            let len = departures.generations.len().max(worker.index() + 1);
            departures.generations.resize(len, 0);
            let generation = &mut departures.generations[worker.index()];
            *generation = generation.wrapping_add(1);
        }
        let engine = &self.worker.engine;
        let is_known =
            |worker: &PeerId| !engine.is_gone(*worker) || departures.domains.contains_key(worker);
        departures.order.retain(is_known);
        departures.endpoints.retain(|name| is_known(&name.worker));
        departures.told.retain(|(worker, _)| is_known(worker));
        departures.kept = departures.order.len() - REMEMBERED;
    }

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

    pub fn connect(&mut self, address: WorkerAddress, endpoint: u32) -> Result<Peer, Error> {
        self.admit(None)?;
        self.forget_departed();
        if self.worker.engine.next_peer().0 > LAST_PEER {
            return Err(Error::Exhausted);
        }
        // No peer is a sibling: each domain closes in its own time.
        let connected = self.worker.connect(&[address], |_| false);
        let worker = connected.map_err(|error| Error::Unreachable {
            cause: error.fault.to_string(),
        })?[0];
        Ok(self.peer(EndpointId { worker, endpoint }))
    }

    pub fn probe(
        &mut self,
        endpoint: u32,
        from: Option<Peer>,
        tag: u64,
        mask: u64,
    ) -> Result<Option<Status>, Error> {
        self.admit(from.map(|peer| peer.domain))?;
        if from.is_some_and(|peer| self.is_forgotten(peer)) {
            return Err(Error::PeerClosed);
        }
        let from = from.map(|peer| peer.name);
        let pattern = Class::Tagged.pattern(from, endpoint, tag, mask);
        match self.worker.engine.probe(pattern) {
            Some(envelope) => Ok(Some(self.status(envelope))),
            None => (from.and_then(|name| self.departure_of(name))).map_or(Ok(None), Err),
        }
    }

    /// Why nothing more can come from this peer, if that is so.
    #[inline]
    pub fn departure_of(&self, name: EndpointId) -> Option<Error> {
        if !self.worker.engine.is_open(name.worker) {
            let known = self.departures.domains.get(&name.worker);
            return Some(known.cloned().unwrap_or(Error::PeerClosed));
        }
        let is_dropped = self.departures.endpoints.contains(&name);
        is_dropped.then_some(Error::PeerClosed)
    }

    /// Why the engine failed an operation with this peer.
    pub fn cause_of_failure(&self, peer: Option<Peer>) -> Error {
        match peer.map(|peer| self.departure_of(peer.name)) {
            _ if self.is_closed => Error::Closed,
            Some(Some(error)) => error,
            _ => Error::PeerFailed {
                cause: "a transfer broke off; check that the peer is running".into(),
            },
        }
    }
}

//! All that a domain holds, and one turn of progress.

use std::collections::{HashMap, HashSet};

use slab::Slab;

use super::Effort;
use super::buffer::Events;
use super::departure::Departures;
use super::job::{self, Seat};
use super::operation::Operation;
use super::service::{Handler, Service};
use super::tally::Deferred;
use super::wire::{self, Channel, LAST_ENDPOINT, LAST_PEER, Name};
use crate::Settings;
use crate::api::{Error, Peer, Status};
use crate::endpoint::{Helper, Worker, WorkerAddress};
use crate::engine::Envelope;
use crate::transport::WorkerId;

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
    /// Whether the program has made progress since the thread last looked.
    pub is_polled: bool,
    pub is_closed: bool,
    pub seat: Seat,
}

impl State {
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        let (job, seat) = job::invent(settings);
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
            is_polled: false,
            is_closed: false,
            seat,
        })
    }

    pub fn id(&self) -> WorkerId {
        self.worker.address().worker
    }

    pub fn peer(&self, name: Name) -> Peer {
        let domain = self.id();
        Peer { domain, name }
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
        if self.worker.engine.next_peer().0 > LAST_PEER {
            return Err(Error::Exhausted);
        }
        // No peer is a sibling: each domain closes in its own time.
        let connected = self.worker.connect(&[address], |_| false);
        let worker = connected.map_err(|error| Error::Unreachable {
            cause: error.fault.to_string(),
        })?[0];
        Ok(self.peer(Name { worker, endpoint }))
    }

    pub fn probe(
        &mut self,
        endpoint: u32,
        from: Option<Peer>,
        tag: u64,
        mask: u64,
    ) -> Result<Option<Status>, Error> {
        self.admit(from.map(|peer| peer.domain))?;
        let from = from.map(|peer| peer.name);
        let pattern = Channel::Tagged.pattern(from, endpoint, tag, mask);
        match self.worker.engine.probe(pattern) {
            Some(envelope) => Ok(Some(self.status(envelope))),
            None => (from.and_then(|name| self.departure_of(name))).map_or(Ok(None), Err),
        }
    }

    /// Does all that needs no handler. Returns whether anything moved.
    pub fn turn(&mut self, effort: Effort) -> bool {
        if self.is_closed {
            return false;
        }
        let fragments = self.worker.engine.counters().fragments_sent;
        let has_found = match effort {
            Effort::Quick => self.worker.progress(),
            Effort::Full => self.worker.progress_fully(),
        };
        if std::mem::take(&mut self.worker.has_ticked) {
            self.turn_away_strays();
        }
        self.settle();
        self.serve() | has_found | (self.worker.engine.counters().fragments_sent != fragments)
    }

    /// Acts on all that the engine has given back, and on all that follows from that.
    pub fn settle(&mut self) {
        loop {
            if !self.is_closed {
                self.worker.flush();
            }
            if !self.worker.engine.has_losses() && self.worker.engine.client.0.is_empty() {
                return;
            }
            // Losses come first, as they explain the failures.
            if self.worker.engine.has_losses() {
                self.notice_losses();
            }
            while let Some(event) = self.worker.engine.client.0.pop_front() {
                self.on_event(event);
            }
        }
    }
}

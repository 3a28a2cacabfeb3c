//! Joins an engine to its transports: opening, addresses, routes, progress and closing.

mod address;
mod close;
mod counters;
mod forget;
mod peers;
mod place;
mod progress;
mod requests;
mod router;
pub mod wait;

use std::collections::HashMap;
use std::sync::Arc;

pub use address::{AddressError, WorkerAddress};
pub use close::Closing;
pub use counters::{Counter, counters};
pub use wait::{Helper, Linger, Pause, Turn, WaitKind, Waiter};

use self::address::NetworkAddress;
use self::peers::PeerInfo;
use self::place::Place;
use self::router::{Choice, OpenNetwork, Route, Router};
use self::wait::{Cores, Crowding, Pace};
use crate::engine::{Client, Engine, Listener, Loss, PeerId, Traffic};
use crate::settings::Settings;
use crate::sys::sync::{Presence, PresenceHandle};
use crate::sys::{EventThread, Task, Wake};
use crate::transport::network::{self, Contact};
use crate::transport::shm::Shm;
use crate::transport::{Fault, Kind, Opening, WorkerId};

pub struct Worker<C: Client> {
    pub engine: Engine<C>,
    router: Router,
    pace: Pace,
    pub crowding: Crowding,
    /// What `has_moved_bulk` last saw, and the polls in which a network found something.
    odometer: u64,
    network_moves: u64,
    has_network_peers: bool,
    has_local_peers: bool,
    /// Whether a new receive's source may be lost.
    has_lost_sources: bool,
    /// Set a few times a second, for the owner to clear.
    pub has_ticked: bool,
    address: WorkerAddress,
    by_worker: HashMap<WorkerId, PeerId>,
    peers: Vec<PeerInfo>,
    /// That of the local peers that have been forgotten.
    forgotten_traffic: Traffic,
    /// Why each network that was left out could not open.
    absent: Vec<OpenError>,
    settings: Settings,
    /// Rings the doorbell when a network has something, as a thread cannot sleep on a futex and
    /// on descriptors at once.
    network_bell: Task,
    /// `None` once closed.
    events: Option<EventThread>,
    gives_up_strangers: bool,
    _enrolment: close::Enrolment,
}

/// What the launcher knows.
#[derive(Clone, Copy, Debug)]
pub struct Job {
    pub key: [u8; 16],
    pub ranks: u32,
    pub local_rank: u32,
    pub local_ranks: u32,
    /// Whether those are known to outnumber the host's cores.
    pub is_oversubscribed: bool,
    /// Whether `transports=auto` should open the networks.
    pub spans_hosts: bool,
}

impl Job {
    fn cores(&self) -> Cores {
        let is_short = |cores| cores < self.local_ranks as usize;
        Cores {
            is_oversubscribed: self.is_oversubscribed,
            is_throttled: self.local_ranks > 1 && crate::sys::cpu_quota().is_some_and(is_short),
        }
    }
}

/// Why a transport that the settings require could not open.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the transport {kind} cannot be used: {fault}")]
pub struct OpenError {
    pub kind: Kind,
    pub fault: Fault,
}

#[derive(Clone, Debug)]
pub struct Unreachable {
    /// Its place among the addresses given.
    pub index: usize,
    pub fault: Fault,
}

impl<C: Client> Worker<C> {
    pub fn open(client: C, settings: &Settings, job: Job) -> Result<Self, OpenError> {
        let worker = WorkerId::random();
        let opening = Opening {
            settings,
            worker,
            job_key: job.key,
            ranks: job.ranks,
            local_rank: job.local_rank,
            local_ranks: job.local_ranks,
            is_oversubscribed: job.is_oversubscribed,
        };
        let mut router = Router {
            shm: None,
            presence: PresenceHandle::new(Arc::new(Presence::default())),
            networks: Vec::new(),
            routes: vec![Route::None],
            has_used_network: false,
        };
        let mut absent = Vec::new();
        let kinds = settings.transports.candidates(job.spans_hosts);
        let events = EventThread::start().map_err(|error| OpenError {
            kind: kinds.first().copied().unwrap_or(Kind::Shm),
            fault: no_thread(&error),
        })?;
        if kinds.contains(&Kind::Shm) {
            let kind = Kind::Shm;
            router.shm = Some(Shm::open(&opening).map_err(|fault| OpenError { kind, fault })?);
            tracing::debug!("opened {kind}");
        }
        for (kind, opened) in network::open_best(&kinds, &opening) {
            let open = |network| OpenNetwork {
                kind,
                network,
                has_peers: false,
            };
            let opened = opened.map(|it| router.networks.extend(it.into_iter().map(open)));
            match opened.map_err(|fault| OpenError { kind, fault }) {
                Ok(()) => tracing::debug!("opened {kind}"),
                Err(error) if settings.transports.requires(kind) => {
                    return Err(error);
                }
                Err(error) => {
                    tracing::info!("{error}");
                    absent.push(error);
                }
            }
        }
        crate::sys::heap::note_unexpected_limit(settings.unexpected_limit);
        if let Some(shm) = &mut router.shm {
            shm.serve_on(&events);
            router.presence = shm.presence();
        }
        let presence = router.presence.clone();
        let network_bell = events.add(Wake::OnRequest, move || {
            presence.waiters.ring();
            Wake::OnRequest
        });
        let engine = Engine::new(client, settings.unexpected_limit, job.ranks as usize);
        let networks = router
            .networks
            .iter()
            .map(|OpenNetwork { network, .. }| NetworkAddress {
                fabric: network.fabric().into(),
                priority: network.priority(),
                address: network.address(),
            });
        let address = WorkerAddress {
            worker,
            job_key: job.key,
            place: Place::here(),
            credit: engine.first_credit() as u64,
            shm: router.shm.as_ref().map(Shm::address),
            networks: networks.collect(),
        };
        Ok(Self {
            engine,
            router,
            pace: Pace::new(),
            crowding: Crowding::new(job.cores(), settings),
            odometer: 0,
            network_moves: 0,
            has_network_peers: false,
            has_local_peers: false,
            has_lost_sources: false,
            has_ticked: false,
            by_worker: HashMap::from([(worker, PeerId::SELF)]),
            peers: vec![PeerInfo::new(&address, true)],
            address,
            forgotten_traffic: Traffic::default(),
            absent,
            settings: settings.clone(),
            network_bell,
            events: Some(events),
            gives_up_strangers: false,
            _enrolment: close::Enrolment::new(worker),
        })
    }

    pub fn address(&self) -> &WorkerAddress {
        &self.address
    }

    /// The thread that waits on descriptors for this worker, until it has closed.
    pub fn events(&self) -> Option<&EventThread> {
        self.events.as_ref()
    }

    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Numbers the peers, new or known. `is_sibling` says of each whether it closes when we do.
    pub fn connect(
        &mut self,
        addresses: &[WorkerAddress],
        is_sibling: impl Fn(usize) -> bool,
    ) -> Result<Vec<PeerId>, Unreachable> {
        self.router.forget_departed_links();
        let mut contacts = vec![Vec::new(); self.router.networks.len()];
        let (mut ids, mut result) = (Vec::new(), Ok(()));
        for (index, address) in addresses.iter().enumerate() {
            match self.add_peer(address, is_sibling(index), &mut contacts) {
                Ok(id) => ids.push(id),
                Err(fault) => {
                    result = Err(Unreachable { index, fault });
                    break;
                }
            }
        }
        for (open, contacts) in self.router.networks.iter_mut().zip(contacts) {
            if contacts.is_empty() {
                continue;
            }
            (open.has_peers, self.has_network_peers) = (true, true);
            if let Err((peer, fault)) = open.network.connect(&contacts) {
                for contact in contacts {
                    self.by_worker.remove(&contact.worker);
                    self.engine
                        .lost(contact.peer, Loss::Failed(fault.to_string()));
                }
                let index = ids.iter().position(|&id| id == peer).unwrap_or(0);
                result = Err(Unreachable { index, fault });
            }
        }
        if self.has_network_peers {
            // It starts to tick once it has seen them.
            self.presence().helper.ring();
        }
        result.map(|()| ids)
    }

    fn add_peer<'a>(
        &mut self,
        address: &'a WorkerAddress,
        is_sibling: bool,
        contacts: &mut [Vec<Contact<'a>>],
    ) -> Result<PeerId, Fault> {
        if let Some(&id) = self.by_worker.get(&address.worker) {
            return Ok(id);
        }
        let (peer, worker) = (self.engine.next_peer(), address.worker);
        let (route, limits) = match (
            router::choose(&self.address, address),
            &mut self.router.shm,
            address.shm,
        ) {
            (Some(Choice::Shm), Some(shm), Some(address)) => {
                self.has_local_peers = true;
                (
                    Route::Shm(shm.connect(peer, worker, address)?),
                    shm.limits(),
                )
            }
            (Some(Choice::Network(ours, theirs)), ..) => {
                contacts[ours].push(Contact {
                    peer,
                    worker,
                    address: &address.networks[theirs].address,
                });
                let open = &self.router.networks[ours];
                (Route::Network(ours as u8, open.kind), open.network.limits())
            }
            _ => return Err(self.no_route(address)),
        };
        self.engine.add_peer(limits, address.credit as usize);
        let about = PeerInfo::new(address, is_sibling);
        if peer.index() < self.peers.len() {
            (self.router.routes[peer.index()], self.peers[peer.index()]) = (route, about);
        } else {
            self.router.routes.push(route);
            self.peers.push(about);
        }
        self.by_worker.insert(worker, peer);
        let by = match route {
            Route::Network(index, _) => self.address.networks[usize::from(index)].fabric.as_str(),
            _ => Kind::Shm.name(),
        };
        tracing::info!(peer = peer.0, "reached by {by} on {}", address.place.host);
        Ok(peer)
    }

    fn no_route(&self, theirs: &WorkerAddress) -> Fault {
        let mut cause = format!(
            "no transport joins them (this side has {}; that side has {})",
            self.address.offers(),
            theirs.offers()
        );
        if theirs.place.host == self.address.place.host
            && theirs.shm.is_some()
            && self.address.shm.is_some()
        {
            cause += ", as they share neither a PID nor a network namespace";
        }
        if self.address.networks.is_empty() {
            cause.extend(
                self.absent
                    .iter()
                    .map(|error| format!("; {}: {}", error.kind, error.fault.cause)),
            );
        }
        let remedy = "install libfabric or UCX on both hosts, and name it on both sides in the \
                      setting transports (for instance shm,ofi)";
        Fault::new(cause, remedy)
    }
}

fn no_thread(error: &std::io::Error) -> Fault {
    let remedy = match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => "raise the limit on open files (ulimit -n)",
        _ => "raise the limits on processes and memory (ulimit -u, ulimit -v)",
    };
    Fault::new(format!("a thread could not be started: {error}"), remedy)
}

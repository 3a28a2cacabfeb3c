//! Joins an engine to its transports: opening, addresses, routes, progress and closing.

mod address;
mod close;
mod connect;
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
pub use connect::Unreachable;
pub use counters::{Counter, counters};
pub use wait::{Helper, Pause, PollLoop, Turn, WaitKind, Waiter};

use self::connect::Caller;
use self::peers::PeerInfo;
use self::place::Place;
use self::router::{OpenNetwork, Route, Router};
use self::wait::{Cores, Crowding, HostInterval, Pace};
use crate::engine::{Client, Engine, PeerId, Traffic};
use crate::settings::Settings;
use crate::sys::sync::{Presence, PresenceHandle};
use crate::sys::{EventThread, Task, Wake};
use crate::transport::network;
use crate::transport::shm::Shm;
use crate::transport::{Fault, Kind, Opening, WorkerId};

/// One engine with its transports. Its owner starts requests, calls `flush` after them and
/// `progress` until they end, and takes the losses and ticks whenever it `needs_attention`.
pub struct Worker<C: Client> {
    engine: Engine<C>,
    router: Router,
    pace: Pace,
    crowding: Crowding,
    host_interval: HostInterval,
    polls_at_host_run: u32,
    /// What `has_moved_bulk` last saw, and the polls in which a network found something.
    bulk_steps: u64,
    network_moves: u64,
    has_network_peers: bool,
    has_local_peers: bool,
    /// Whether a new receive's source may be lost.
    has_lost_sources: bool,
    /// Whether a tick has passed since `take_tick`.
    has_ticked: bool,
    address: WorkerAddress,
    by_worker: HashMap<WorkerId, PeerId>,
    peers: Vec<PeerInfo>,
    /// That of the local peers that have been forgotten.
    forgotten_traffic: Traffic,
    /// Why each network that was left out could not open.
    absent: Vec<OpenError>,
    /// The networks that the settings allow, and that have not been needed yet.
    spare: Vec<Kind>,
    callers: HashMap<PeerId, Caller>,
    job: Job,
    settings: Settings,
    /// Rings the doorbell when a network has something, as a thread cannot sleep on a futex and
    /// on descriptors at once.
    network_bell: Task,
    /// `None` once closed.
    events: Option<EventThread>,
    gives_up_strangers: bool,
    _listing: close::OpenWorker,
}

/// What the launcher knows of the job.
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
    fn opening<'a>(&self, settings: &'a Settings, worker: WorkerId) -> Opening<'a> {
        Opening {
            settings,
            worker,
            job_key: self.key,
            ranks: self.ranks,
            local_rank: self.local_rank,
            local_ranks: self.local_ranks,
            is_oversubscribed: self.is_oversubscribed,
        }
    }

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

impl<C: Client> Worker<C> {
    pub fn open(client: C, settings: &Settings, job: Job) -> Result<Self, OpenError> {
        let worker = WorkerId::random();
        let opening = job.opening(settings, worker);
        let mut router = Router {
            shm: None,
            presence: PresenceHandle::new(Arc::new(Presence::default())),
            networks: Vec::new(),
            routes: vec![Route::None],
            has_used_network: false,
            is_in_wait: false,
            may_need_helper: false,
        };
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
        let address = WorkerAddress {
            worker,
            job_key: job.key,
            place: Place::here(),
            credit: engine.first_credit() as u64,
            shm: router.shm.as_ref().map(Shm::address),
            networks: Vec::new(),
            spare: Vec::new(),
        };
        let mut spare = settings.transports.candidates(true);
        spare.retain(|&kind| kind != Kind::Shm);
        let mut opened = Self {
            engine,
            router,
            pace: Pace::new(),
            crowding: Crowding::new(job.cores(), settings),
            host_interval: HostInterval::default(),
            polls_at_host_run: 0,
            bulk_steps: 0,
            network_moves: 0,
            has_network_peers: false,
            has_local_peers: false,
            has_lost_sources: false,
            has_ticked: false,
            by_worker: HashMap::from([(worker, PeerId::SELF)]),
            peers: vec![PeerInfo::new(worker, &address, true)],
            address,
            forgotten_traffic: Traffic::default(),
            absent: Vec::new(),
            spare,
            callers: HashMap::new(),
            job,
            settings: settings.clone(),
            network_bell,
            events: Some(events),
            gives_up_strangers: false,
            _listing: close::OpenWorker::new(worker),
        };
        opened.open_networks(&kinds)?;
        let networks = opened.router.networks.iter().map(OpenNetwork::address);
        (opened.address.networks, opened.address.spare) =
            (networks.collect(), opened.spare.clone());
        Ok(opened)
    }

    /// Opens the best of `kinds`. Those that it has tried are no longer spare.
    fn open_networks(&mut self, kinds: &[Kind]) -> Result<(), OpenError> {
        let opening = self.job.opening(&self.settings, self.address.worker);
        for (kind, opened) in network::open_best(kinds, &opening) {
            self.spare.retain(|&spare| spare != kind);
            let open = |network| OpenNetwork {
                kind,
                network,
                has_peers: false,
            };
            let opened = opened.map(|it| self.router.networks.extend(it.into_iter().map(open)));
            match opened.map_err(|fault| OpenError { kind, fault }) {
                Ok(()) => tracing::debug!("opened {kind}"),
                Err(error) if self.settings.transports.requires(kind) => {
                    return Err(error);
                }
                Err(error) => {
                    tracing::info!("{error}");
                    self.absent.push(error);
                }
            }
        }
        Ok(())
    }

    /// What this worker publishes. It never changes.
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
}

fn no_thread(error: &std::io::Error) -> Fault {
    let remedy = match error.raw_os_error() {
        Some(libc::EMFILE | libc::ENFILE) => "raise the limit on open files (ulimit -n)",
        _ => "raise the limits on processes and memory (ulimit -u, ulimit -v)",
    };
    Fault::new(format!("a thread could not be started: {error}"), remedy)
}

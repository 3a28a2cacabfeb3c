//! An endpoint: one hardware context, and its connections.

use std::num::NonZeroUsize;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{env, mem, ptr};

use super::calls::{Calls, Handle, OK, Opener, SendPools, Trouble};
use super::files::ShmFiles;
use super::generation::{Devices, Generation};
use super::process::{Error, Library};
use super::{complaint, units};
use crate::sys::{Stack, Thread, Variables, start_library};
use crate::transport::Fault;

/// The device node is known to exist, so this only bounds a wait for the driver.
const OPEN_TIMEOUT: Duration = Duration::from_secs(1);
/// The shortest close that PSM2 allows.
const FORCED_TIMEOUT: Duration = Duration::from_secs(1);
/// How long the library may overrun the timeout that it was given.
const OVERRUN: Duration = Duration::from_millis(750);
/// Places for spawned ranks in the one file that PSM's shm device shares among a host's ranks.
const SPAWN_ROOM: u32 = 32;

/// What a rank says of itself and its job when it opens an endpoint.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub pools: SendPools,
    pub job_key: [u8; 16],
    /// `None` leaves the choice to the library.
    pub unit: Option<u32>,
    pub port: Option<u32>,
    pub local_rank: u32,
    pub local_ranks: u32,
}

/// An open endpoint, which closes by force if it is dropped.
pub struct Endpoint<C: Calls> {
    pub(super) library: Arc<Library<C>>,
    /// Null once closed.
    pub(super) handle: Handle,
    id: u64,
    devices: Devices,
    files: Option<ShmFiles>,
    connecting: Option<mpsc::Receiver<Connected<Remote>>>,
}

/// One for each peer, or the place of a peer that has not answered.
pub type Connected<T> = Result<Vec<T>, (usize, Error)>;

// SAFETY: the library ties no handle to a thread, and every call through one needs `&mut self`.
unsafe impl<C: Calls> Send for Endpoint<C> {}

/// A connected peer of one endpoint.
#[derive(Clone, Copy, Debug)]
pub struct Remote(NonZeroUsize);

impl Remote {
    #[inline(always)]
    pub(super) fn handle(self) -> Handle {
        ptr::with_exposed_provenance_mut(self.0.get())
    }
}

/// How an endpoint closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Closing {
    Graceful,
    /// It is closed, but some peer may not have agreed.
    Forced,
    /// The library would not let go, and keeps the endpoint for now.
    Abandoned,
}

impl<C: Calls> Endpoint<C> {
    pub fn open(library: Arc<Library<C>>, options: Options) -> Result<Self, Fault> {
        let generation = C::GENERATION;
        let mut endpoints = library.endpoints();
        if library.is_stuck.load(Ordering::Acquire) {
            return Err(Fault::new(
                "an earlier endpoint of this process is still waiting for its peers to close",
                "close the peers too, or choose another transport",
            ));
        }
        if *endpoints > 0 && !generation.counts_endpoints {
            let error = Error::ours(Trouble::SecondEndpoint, "one is open already");
            return Err(explain::<C>(&error));
        }
        let list = generation.device_list();
        let devices = generation.devices(&list);
        if !devices.adapter && !devices.shm {
            let (variable, adapter) = (generation.devices_variable, generation.adapter_device);
            return Err(Fault::new(
                format!("{variable} is {list:?}, which reaches no other process"),
                format!("unset it, or add {adapter}"),
            ));
        }
        let is_down = |unit| {
            let adapter = format!("{}{unit}", generation.sysfs_prefix);
            devices.adapter && units::is_down(adapter.as_ref())
        };
        units::check(options.unit, library.units()?, is_down)?;
        let variables = local_ranks(&options, devices)
            .unless_set(generation.devices_variable, &list)
            .unless_set(generation.no_affinity_variable, 1);
        let how = Opener {
            pools: options.pools,
            unit: options.unit,
            port: options.port,
            timeout_ns: nanoseconds(OPEN_TIMEOUT),
        };
        // SAFETY: the library has started.
        let open = || unsafe { library.calls.ep_open(&options.job_key, how) };
        let (handle, id) = start_library(variables, open)
            .map_err(|code| explain::<C>(&Error::new(&library.calls, code)))?;
        // Such news would be of an earlier endpoint that had this address.
        complaint::take_adapter_failure(handle.addr());
        *endpoints += 1;
        drop(endpoints);
        Ok(Self {
            library,
            handle,
            id,
            devices,
            files: ShmFiles::find(generation.shm_naming, options.job_key, id),
            connecting: None,
        })
    }

    /// What peers connect to.
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn devices(&self) -> Devices {
        self.devices
    }

    /// `None` without the shm device.
    pub fn files(&self) -> Option<ShmFiles> {
        self.files
    }

    /// A quick test, which is also true while another endpoint's failure has not been taken.
    #[inline(always)]
    pub fn may_have_failed(&self) -> bool {
        complaint::has_adapter_failures()
    }

    /// Said once, if the library has found its adapter dead or its link down for good.
    pub fn take_failure(&mut self) -> Option<Fault> {
        let text = complaint::take_adapter_failure(self.handle.addr())?;
        let Generation {
            hardware, driver, ..
        } = C::GENERATION;
        Some(Fault::new(
            format!("this host's {hardware} adapter has failed ({text})"),
            format!(
                "check its cable, the fabric's manager and what {driver} says in dmesg, \
                 or set transports to shm,ofi to run without it"
            ),
        ))
    }

    /// Whether the library reaches `id` through its shm device.
    pub fn shares_memory(&mut self, id: u64) -> bool {
        // SAFETY: the endpoint is open.
        self.devices.shm && unsafe { self.library.calls.share_memory(self.handle, id) }
    }

    /// Connects on a thread, which holds the library's lock until each peer's library has answered.
    /// So until `finish_connecting` has the outcome, any call of the queue would spin.
    pub fn start_connecting(&mut self, ids: Vec<u64>, timeout: Duration) {
        let (report, outcome) = mpsc::channel();
        self.connecting = Some(outcome);
        let refuse = |place, text| _ = report.send(Err((place, Error::ours(Trouble::Other, text))));
        // PSM2 crashes on connecting to a local peer that has gone.
        if let Some(files) = self.files
            && let Some(place) = ids
                .iter()
                .position(|&id| self.shares_memory(id) && files.has_gone(id))
        {
            return refuse(place, "it has closed");
        }
        let (library, handle) = (Arc::clone(&self.library), self.handle.expose_provenance());
        let report = report.clone();
        let connect = move || {
            let (calls, handle) = (&library.calls, ptr::with_exposed_provenance_mut(handle));
            // SAFETY: the endpoint is open, and is closed only after this thread has reported.
            let (code, each) = unsafe { calls.ep_connect(handle, &ids, nanoseconds(timeout)) };
            let remote = |&(code, remote): &(_, Handle)| {
                NonZeroUsize::new(remote.expose_provenance())
                    .filter(|_| code == OK)
                    .map(Remote)
            };
            let remotes = Vec::from_iter(each.iter().map(remote));
            let outcome = match remotes.iter().position(Option::is_none) {
                None if code == OK => Ok(remotes.into_iter().flatten().collect()),
                place => Err((place.unwrap_or(0), Error::new(calls, code))),
            };
            drop(library);
            // The owner may have stopped waiting.
            let _ = report.send(outcome);
        };
        match Thread::start("tagmq-psm-open", Stack::Default, connect) {
            Ok(thread) => thread.detach(),
            Err(_) => refuse(0, "no thread could be started"),
        }
    }

    /// `None` unless a connection was under way, and has ended within `wait`.
    pub fn finish_connecting(&mut self, wait: Duration) -> Option<Connected<Remote>> {
        let outcome = self.connecting.as_ref()?.recv_timeout(wait).ok()?;
        self.connecting = None;
        Some(outcome)
    }

    /// Whether the library can be called by `deadline`.
    pub(super) fn is_free_by(&mut self, deadline: Instant) -> bool {
        self.finish_connecting(deadline.saturating_duration_since(Instant::now()));
        self.connecting.is_none()
    }

    /// Closes gracefully until `deadline`, or by force if that has passed. `held` is whatever the
    /// library may touch until it has closed.
    ///
    /// The library's call waits for every peer, in PSM for at least a minute, and cannot be made
    /// twice. So it runs on a thread that can be left behind.
    pub(super) fn close(&mut self, deadline: Instant, held: impl Send + 'static) -> Closing {
        let start = Instant::now();
        let left = deadline.saturating_duration_since(start);
        // The shm device reports success even when it has timed out.
        let in_time = left.min(C::GENERATION.longest_close.unwrap_or(left)) * 9 / 10;
        let (force, timeout) = (left.is_zero(), left.max(FORCED_TIMEOUT));
        let handle = mem::replace(&mut self.handle, ptr::null_mut()).expose_provenance();
        // Nothing is released unless the call returns.
        let kept = mem::ManuallyDrop::new((Arc::clone(&self.library), held));
        let (report, outcome) = mpsc::channel();
        let close = move || {
            let (library, held) = mem::ManuallyDrop::into_inner(kept);
            let handle = ptr::with_exposed_provenance_mut(handle);
            // SAFETY: the endpoint is open, and its owner has given up the handle.
            let code = unsafe { library.calls.ep_close(handle, force, nanoseconds(timeout)) };
            *library.endpoints() -= 1;
            library.is_stuck.store(false, Ordering::Release);
            drop((held, library));
            // The owner may have stopped waiting.
            let _ = report.send(code);
        };
        self.library.is_stuck.store(true, Ordering::Release);
        let closer = Thread::start("tagmq-psm-close", Stack::Default, close);
        match (outcome.recv_timeout(timeout + OVERRUN), closer) {
            (Ok(code), Ok(closer)) => match closer.join() {
                Some(()) if code == OK && start.elapsed() < in_time => Closing::Graceful,
                _ => Closing::Forced,
            },
            (_, closer) => {
                let _ = closer.map(Thread::detach);
                self.abandon()
            }
        }
    }

    /// Never calls into the endpoint again. The kernel takes back its context when the process ends.
    pub(super) fn abandon(&mut self) -> Closing {
        self.handle = ptr::null_mut();
        mem::forget(Arc::clone(&self.library));
        if let Some(files) = self.files {
            files.remove(self.id);
        }
        Closing::Abandoned
    }
}

impl<C: Calls> Drop for Endpoint<C> {
    fn drop(&mut self) {
        if self.handle.is_null() {
            return;
        }
        match self.is_free_by(Instant::now()) {
            true => self.close(Instant::now(), ()),
            false => self.abandon(),
        };
    }
}

/// Ranks share hardware contexts by these numbers. Without an adapter PSM makes the rank its
/// address, so it must differ from a spawned job's too, as Open MPI's rank on the node does.
fn local_ranks(options: &Options, devices: Devices) -> Variables {
    let (mut rank, mut ranks) = (options.local_rank, options.local_ranks);
    if !devices.adapter {
        let on_node = env::var("OMPI_COMM_WORLD_NODE_RANK").unwrap_or_default();
        rank = on_node.parse().unwrap_or(rank);
        ranks += SPAWN_ROOM;
    }
    Variables::default()
        .unless_set("MPI_LOCALRANKID", rank)
        .unless_set("MPI_LOCALNRANKS", ranks)
}

fn explain<C: Calls>(error: &Error) -> Fault {
    let (cause, remedy) = match error.trouble {
        Trouble::SecondEndpoint => (
            "the library allows this process no further endpoint",
            C::GENERATION.second_endpoint_remedy,
        ),
        Trouble::NoContext => (
            "the adapter gave this rank no hardware context",
            "if none is free, run fewer ranks on this host or end other jobs that use the adapter; \
             otherwise check that its port is active and its device node open to you",
        ),
        Trouble::NoLink | Trouble::Timeout => (
            "the adapter is not ready",
            "check that its port is active and that the fabric's manager is running",
        ),
        Trouble::SameAdapter | Trouble::Other => (
            "the endpoint did not open",
            "check the settings psm_unit and psm_port, and the library's own variables",
        ),
    };
    Fault::new(format!("{cause} ({error})"), remedy)
}

/// Never 0, which the libraries take for no limit.
fn nanoseconds(timeout: Duration) -> i64 {
    timeout.as_nanos().clamp(1, i64::MAX as u128 / 8) as i64
}

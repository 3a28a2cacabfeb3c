//! This rank's running account of its time and its messages.

use std::cell::Cell;
use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use crate::diagnose::report::{Activity, Recorder};
use crate::engine::PeerId;
use crate::openmpi::objects::comm;

/// Open MPI's blocking collectives have the tags from -10 downwards, in this order.
const COLLECTIVES: [&str; 17] = [
    "MPI_Allgather",
    "MPI_Allgatherv",
    "MPI_Allreduce",
    "MPI_Alltoall",
    "MPI_Alltoallv",
    "MPI_Alltoallw",
    "MPI_Barrier",
    "MPI_Bcast",
    "MPI_Exscan",
    "MPI_Gather",
    "MPI_Gatherv",
    "MPI_Reduce",
    "MPI_Reduce_scatter",
    "MPI_Reduce_scatter_block",
    "MPI_Scan",
    "MPI_Scatter",
    "MPI_Scatterv",
];
pub const NONBLOCKING: Activity = Activity::Collective("nonblocking and neighbourhood collectives");

pub struct Account {
    pub recorder: Recorder,
    /// The peers of our own job.
    pub world_ranks: HashMap<PeerId, u32>,
    pub start: Instant,
}

static ACCOUNT: Mutex<Option<Account>> = Mutex::new(None);
static IS_OPEN: AtomicBool = AtomicBool::new(false);

thread_local! {
    /// Calls are made from inside others, and only the outermost counts.
    static IS_TIMING: Cell<bool> = const { Cell::new(false) };
}

pub fn replace(account: Option<Account>) -> Option<Account> {
    IS_OPEN.store(account.is_some(), Ordering::Relaxed);
    let mut current = ACCOUNT.lock().unwrap_or_else(PoisonError::into_inner);
    std::mem::replace(&mut current, account)
}

pub fn is_open() -> bool {
    IS_OPEN.load(Ordering::Relaxed)
}

fn record(entry: impl FnOnce(&mut Account)) {
    if let Some(account) = &mut *ACCOUNT.lock().unwrap_or_else(PoisonError::into_inner) {
        entry(account);
    }
}

pub fn activity(tag: c_int) -> Activity {
    match tag {
        -1.. => Activity::PointToPoint,
        _ if comm::is_nonblocking_collective(tag) => NONBLOCKING,
        _ => {
            let name = usize::try_from(-10 - tag)
                .ok()
                .and_then(|at| COLLECTIVES.get(at));
            Activity::Collective(name.unwrap_or(&"making communicators"))
        }
    }
}

/// Counts the time until it is dropped.
pub struct Timer {
    pub activity: Activity,
    start: Option<Instant>,
}

impl Timer {
    #[inline(always)]
    pub fn start(activity: Activity) -> Self {
        let start = IS_OPEN
            .load(Ordering::Relaxed)
            .then(Self::outermost)
            .flatten();
        Self { activity, start }
    }

    #[cold]
    fn outermost() -> Option<Instant> {
        (!IS_TIMING.replace(true)).then(Instant::now)
    }

    #[cold]
    fn stop(activity: Activity, start: Instant) {
        IS_TIMING.set(false);
        record(|account| account.recorder.spent(activity, start.elapsed()));
    }
}

impl Drop for Timer {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(start) = self.start {
            Self::stop(self.activity, start);
        }
    }
}

/// Runs a wait, and puts its time down to a peer.
#[inline(always)]
pub fn waiting_for<T>(peer: PeerId, wait: impl FnOnce() -> T) -> T {
    let start = IS_OPEN.load(Ordering::Relaxed).then(Instant::now);
    let result = wait();
    if let Some(start) = start {
        waited(Some(peer), start);
    }
    result
}

#[cold]
pub fn waited(peer: Option<PeerId>, since: Instant) {
    record(|account| {
        let peer = peer.filter(|&peer| peer != PeerId::SELF);
        if let Some(&rank) = peer.and_then(|peer| account.world_ranks.get(&peer)) {
            account.recorder.waited(rank, since.elapsed());
        }
    });
}

pub fn sent(peer: PeerId, bytes: usize) {
    record(|account| {
        if let Some(&rank) = account.world_ranks.get(&peer) {
            account.recorder.sent(rank, bytes as u64);
        }
    });
}

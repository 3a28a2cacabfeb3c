//! From Open MPI's processes to the worker's peers.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::ffi::{self, ompi_communicator_t, ompi_proc_t};
use super::lock::lock;
use super::names::ProcessName;
use super::{launcher, log, report};
use crate::endpoint::WorkerAddress;
use crate::engine::PeerId;

/// Our slot in a process: null, or its peer's number plus one.
///
/// # Safety
/// The process must outlive the result.
#[inline(always)]
unsafe fn slot<'a>(process: *mut ompi_proc_t) -> &'a AtomicPtr<std::ffi::c_void> {
    // SAFETY: the caller vouches for it, and nobody else uses this slot.
    unsafe {
        AtomicPtr::from_ptr(
            &raw mut (*process).proc_endpoints[ffi::OMPI_PROC_ENDPOINT_TAG_MTL as usize],
        )
    }
}

/// # Safety
/// The process must be alive.
#[inline(always)]
unsafe fn peer_of(process: *mut ompi_proc_t) -> Option<PeerId> {
    // SAFETY: the caller vouches for it.
    let number = unsafe { slot(process) }
        .load(Ordering::Acquire)
        .addr()
        .checked_sub(1)?;
    Some(PeerId(number as u32))
}

/// The peer at `rank` of the remote group, connected if need be. Call it holding no guard.
///
/// # Safety
/// The communicator must be alive, and have that rank.
#[inline(always)]
pub unsafe fn resolve(comm: *mut ompi_communicator_t, rank: c_int) -> Option<PeerId> {
    // SAFETY: the caller vouches for both.
    unsafe { connected(comm, rank).or_else(|| resolve_slowly(comm, rank)) }
}

/// The same, if that takes no call into Open MPI.
///
/// # Safety
/// As for `resolve`.
#[inline(always)]
pub unsafe fn connected(comm: *mut ompi_communicator_t, rank: c_int) -> Option<PeerId> {
    if ffi::OMPI_GROUP_SPARSE != 0 {
        return None;
    }
    // SAFETY: the caller vouches for both. A dense group has a slot for each rank.
    unsafe {
        let process = *(*(*comm).c_remote_group)
            .grp_proc_pointers
            .add(rank as usize);
        // An odd value is a name that stands in for a process not yet made.
        if process.addr() & 1 == 0 {
            peer_of(process)
        } else {
            None
        }
    }
}

#[cold]
unsafe fn resolve_slowly(comm: *mut ompi_communicator_t, rank: c_int) -> Option<PeerId> {
    // SAFETY: as for `resolve`. The communicator keeps the process alive.
    unsafe {
        let process = ffi::tagmq_peer_lookup(comm, rank);
        connect(&[process])?;
        peer_of(process)
    }
}

/// # Safety
/// As for `resolve`.
pub unsafe fn known(comm: *mut ompi_communicator_t, rank: c_int) -> Option<PeerId> {
    // SAFETY: the caller vouches for both.
    unsafe { peer_of(ffi::tagmq_peer_lookup(comm, rank)) }
}

/// Connects those of the remote group that are new. On failure it has told the user why.
///
/// # Safety
/// The communicator must be alive.
pub unsafe fn connect_members(comm: *mut ompi_communicator_t) -> Option<()> {
    // SAFETY: the caller vouches for it, and it keeps its processes alive.
    unsafe {
        let new: Vec<_> = (0..(*(*comm).c_remote_group).grp_proc_count)
            .filter(|&rank| connected(comm, rank).is_none())
            .map(|rank| ffi::tagmq_peer_lookup(comm, rank))
            .collect();
        connect(&new)
    }
}

/// Connects those that are new. On failure it has told the user why.
///
/// # Safety
/// The processes must be alive.
pub unsafe fn connect(processes: &[*mut ompi_proc_t]) -> Option<()> {
    // SAFETY: the caller vouches for them, here and below.
    let new: Vec<_> = processes
        .iter()
        .copied()
        .filter(|&process| unsafe { peer_of(process) }.is_none())
        .collect();
    if new.is_empty() {
        return Some(());
    }
    let (mut names, mut addresses) = (Vec::new(), Vec::new());
    for &process in &new {
        // SAFETY: as above.
        let name = unsafe { (*process).super_.proc_name };
        let name = ProcessName {
            job: name.jobid,
            rank: name.vpid,
        };
        let ours = Some(lock())
            .filter(|plugin| plugin.names.us == name)
            .map(|plugin| plugin.worker.address().clone());
        // SAFETY: as above. A fetch may block, so it is made holding no guard.
        let address = ours.map_or_else(|| unsafe { fetch(process) }, Ok);
        addresses.push(
            address
                .map_err(|cause| report::unreachable(&lock(), name, None, &cause))
                .ok()?,
        );
        names.push(name);
    }
    let mut plugin = lock();
    let others = names.iter().filter(|&&name| name != plugin.names.us);
    let others = others.map(|&name| plugin.names.process(name));
    log::name_peers(plugin.worker.engine.next_peer(), others);
    let our_job = plugin.names.us.job;
    let connected = plugin
        .worker
        .connect(&addresses, |index| names[index].job == our_job);
    let peers = connected.map_err(|error| {
        let host = addresses[error.index].place.host.as_str();
        report::unreachable(
            &plugin,
            names[error.index],
            Some(host),
            &error.fault.to_string(),
        );
    });
    for ((peer, name), process) in peers.ok()?.into_iter().zip(names).zip(new) {
        plugin.names.add_peer(peer, name);
        // SAFETY: as above.
        unsafe { slot(process) }.store(
            ptr::without_provenance_mut(peer.index() + 1),
            Ordering::Release,
        );
    }
    Some(())
}

/// # Safety
/// The process must be alive.
pub unsafe fn forget(process: *mut ompi_proc_t) {
    // SAFETY: the caller vouches for it.
    unsafe { slot(process) }.store(ptr::null_mut(), Ordering::Relaxed);
}

unsafe fn fetch(process: *mut ompi_proc_t) -> Result<WorkerAddress, String> {
    // SAFETY: our caller vouches for it.
    let address = unsafe { launcher::fetch(process) }.ok_or(
        "it has published no address, so it is not running tagmq; start every part \
         of the job with `tagmq run`, and check that its host can read the plugin",
    )?;
    WorkerAddress::decode(&address).map_err(|error| error.to_string())
}

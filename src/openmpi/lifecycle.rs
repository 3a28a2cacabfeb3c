//! The entry points that start, widen and end a job.

use std::ffi::c_int;

use super::client::Requests;
use super::comm::{self, Comm, ORPHANED};
use super::ffi::{self, mca_mtl_base_module_t as Module, ompi_communicator_t, ompi_proc_t};
use super::lock::{LOCK, lock, lock_from_any_thread};
use super::modex::{self, ProcessName};
use super::names::Names;
use super::plugin::Plugin;
use super::{
    SUCCESS, coll, memory, object, pml, profile, report, series, variables, wait, wait_calls,
    why_strict,
};
use crate::engine::PeerId;
use crate::matching::Key;
use crate::openmpi::log;
use crate::transport::Kind;
use crate::worker::{Helper, Turn, Worker};

/// A process could not be connected, and the user has been told why.
struct Unreachable;

pub fn start(is_multiple: bool) -> Result<(), String> {
    let settings = variables::settings().map_err(|error| error.to_string())?;
    let us = ProcessName::ours();
    log::start(settings.verbose, us.rank);
    crate::sys::heap::note_rank(us.rank);
    let failed = |error: &dyn std::fmt::Display| {
        let system = rustix::system::uname();
        format!(
            "rank {} on {}: {error}",
            us.rank,
            system.nodename().to_string_lossy()
        )
    };
    let worker = Worker::open(Requests::default(), &settings, modex::job());
    let worker = worker.map_err(|error| failed(&error))?;
    let wants_coll = settings.collectives && worker.address().shm.is_some();
    // SAFETY: only the MTL's `init` calls this function.
    let has_coll = wants_coll && unsafe { coll::offer() };
    if !modex::publish(worker.address(), has_coll) {
        return Err(failed(
            &"the launcher would not take our address; see its own messages",
        ));
    }
    // Ours come first, as a library may allow a process only one endpoint.
    if !series::start_btls(is_multiple) {
        return Err(failed(
            &"Open MPI's own transports, which windows need, did not start; add --mca btl self",
        ));
    }
    object::set_threaded(is_multiple);
    memory::survey();
    let presence = worker.presence().clone();
    let mut state = lock_from_any_thread();
    state.pool.methods = pml::METHODS;
    state.plugin = Some(Plugin::new(worker, Names::new(us)));
    drop(state);
    if let Some(file) = &settings.report {
        profile::prepare(file).map_err(|error| failed(&error))?;
    }
    if settings.helper || settings.progress_thread {
        let prepare = || LOCK.enable_bias(|| !object::is_threaded());
        let helper = Helper::start(presence, settings.progress_thread, prepare, help);
        lock().helper = Some(helper.map_err(|error| {
            failed(&format!(
                "the helper thread could not start: {error}; raise ulimit -u, or set helper=0"
            ))
        })?);
    } else {
        LOCK.enable_bias(|| !object::is_threaded());
    }
    // SAFETY: `finalize` removes it.
    unsafe { ffi::opal_progress_register(Some(wait::progress)) };
    Ok(())
}

/// One turn of the helper, which only queues the requests that end.
fn help() -> Turn {
    LOCK.give_way();
    let mut state = lock_from_any_thread();
    let Some(Plugin {
        worker, names, why, ..
    }) = &mut state.plugin
    else {
        return Turn::Idle;
    };
    worker.engine.client.must_queue = true;
    let turn = worker.helper_turn(|| LOCK.is_wanted());
    why.serve(worker, names, None);
    worker.engine.client.must_queue = false;
    match turn {
        Turn::Listening | Turn::Idle if why.is_busy() => Turn::Unfinished,
        _ => turn,
    }
}

pub unsafe extern "C" fn add_procs(
    _: *mut Module,
    count: usize,
    processes: *mut *mut ompi_proc_t,
) -> c_int {
    // SAFETY: the caller has that many, all alive.
    let name = |index| unsafe { ProcessName::of(*processes.add(index)) };
    let connected = connect(&Vec::from_iter((0..count).map(name)));
    let mut plugin = lock();
    let is_first = !std::mem::replace(&mut plugin.has_added_procs, true);
    let wants_shortcut = plugin.worker.settings().shortcut;
    let is_strict = plugin.worker.settings().strict;
    let Plugin {
        worker, names, why, ..
    } = &mut *plugin;
    why.start(worker, names, modex::job().ranks);
    drop(plugin);
    if is_first {
        // SAFETY: the first of these calls comes from MPI's start, once the PML is enabled.
        unsafe {
            wait_calls::install(wants_shortcut && pml::install());
            if is_strict {
                why_strict::install();
            }
        }
    }
    connected.map_or(ffi::OPAL_ERR_UNREACH, |_| SUCCESS)
}

/// The peers that these processes are, connecting those that are new.
fn connect(processes: &[ProcessName]) -> Result<Box<[PeerId]>, Unreachable> {
    let plugin = lock();
    let is_new = |name: &ProcessName| plugin.names.peer_named(*name).is_none();
    let new = Vec::from_iter(processes.iter().copied().filter(is_new));
    drop(plugin);
    if !new.is_empty() {
        connect_new(&new)?;
    }
    let plugin = lock();
    let peer = |&name| plugin.names.peer_named(name).ok_or(Unreachable);
    processes.iter().map(peer).collect()
}

fn connect_new(processes: &[ProcessName]) -> Result<(), Unreachable> {
    // A fetch may block, so it is made with the lock free.
    let fetch = |&name| {
        modex::fetch(name).map_err(|cause| {
            let plugin = lock();
            report::unreachable(&plugin.worker, &plugin.names, name, None, &cause);
            Unreachable
        })
    };
    let (addresses, have_coll): (Vec<_>, Vec<_>) =
        processes.iter().map(fetch).collect::<Result<_, _>>()?;
    let mut guard = lock();
    let plugin = &mut *guard;
    let (worker, names) = (&mut plugin.worker, &mut plugin.names);
    log::name_peers(
        worker.engine.next_peer(),
        processes.iter().map(|&name| names.process(name)),
    );
    let connected = worker.connect(&addresses, |index| processes[index].job == names.us.job);
    let peers = connected.map_err(|error| {
        let (name, host) = (
            processes[error.index],
            addresses[error.index].place.host.as_str(),
        );
        report::unreachable(worker, names, name, Some(host), &error.fault.to_string());
        Unreachable
    })?;
    let here = &worker.address().place;
    for (index, peer) in peers.into_iter().enumerate() {
        names.add_peer(peer, processes[index]);
        let there = &addresses[index].place;
        if have_coll[index] && (&there.host, &there.boot) == (&here.host, &here.boot) {
            plugin.has_coll_here.insert(peer);
        }
        plugin.has_remote_peers |= worker.transport_to(peer) != Some(Kind::Shm);
    }
    Ok(())
}

/// Comes once, at finalize, when the communicators have already been freed.
pub extern "C" fn del_procs(_: *mut Module, _: usize, _: *mut *mut ompi_proc_t) -> c_int {
    mute();
    SUCCESS
}

fn mute() {
    let mut plugin = lock();
    let requests = &mut plugin.worker.engine.client;
    requests.is_muted = true;
    requests.finished.clear();
    requests.mishaps.clear();
}

pub unsafe extern "C" fn add_comm(_: *mut Module, comm: *mut ompi_communicator_t) -> c_int {
    if object::is_threaded() {
        // A later session may have brought threads, and it needs a communicator to use them.
        LOCK.disable_bias();
    }
    // SAFETY: it lives until `del_comm`, which makes the names forget it.
    let comm = unsafe { Comm::new(comm) };
    // Open MPI 5.0.7 gives `add_procs` none of the processes of a spawn or connect, and we take
    // no message from a process that is not connected.
    let Ok(peers) = connect(&comm.members()) else {
        return ffi::OPAL_ERR_UNREACH;
    };
    comm.set_peers(Some(peers));
    lock().names.add_comm(comm.context(), comm);
    SUCCESS
}

pub unsafe extern "C" fn del_comm(_: *mut Module, comm: *mut ompi_communicator_t) -> c_int {
    // SAFETY: its destructor calls this before it frees anything that we read.
    let comm = unsafe { Comm::new(comm) };
    comm.set_peers(None);
    let (mut plugin, context) = (lock(), comm.context());
    if plugin.is_open() {
        // A barrier in shared memory does not bring in the messages that were sent before it.
        plugin.worker.take_local_arrivals();
        plugin.note_event();
        plugin.names.remove_comm(context);
        let orphan = |key: Key| Key::new(context | ORPHANED, key.source(), key.tag);
        plugin
            .worker
            .engine
            .rekey(comm::whole_context(context), orphan);
    }
    SUCCESS
}

pub extern "C" fn finalize(_: *mut Module) -> c_int {
    // SAFETY: MPI is ending, and `start` registered the callback.
    unsafe {
        ffi::opal_progress_unregister(Some(wait::progress));
        why_strict::remove();
        pml::remove();
        wait_calls::remove();
    }
    mute();
    // The thread needs the lock to finish its turn, so it is joined outside.
    let helper = lock().helper.take();
    drop(helper);
    LOCK.disable_bias();
    let plugin = lock_from_any_thread().plugin.take();
    if let Some(Plugin {
        mut worker,
        mut names,
        ..
    }) = plugin
    {
        names.forget_comms();
        let closing = worker.close(|worker, peers| report::long_close(worker, &names, peers));
        report::closing(&worker, &names, &closing);
        if worker.settings().warn_unreceived {
            report::unreceived(&worker, &names);
        }
        if worker.settings().stats {
            report::stats(&worker, &names);
        }
    }
    series::stop_btls();
    SUCCESS
}

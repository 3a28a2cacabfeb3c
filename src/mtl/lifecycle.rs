//! The entry points that start, widen and end a job.

use std::ffi::c_int;
use std::{env, slice};

use super::envelope::{self, ORPHANED};
use super::ffi::{self, mca_mtl_base_module_t as Module, ompi_communicator_t, ompi_proc_t};
use super::lock::{self, lock};
use super::names::{Names, ProcessName};
use super::plugin::Plugin;
use super::requests::Requests;
use super::{SUCCESS, entries, launcher, log, peers, report, shortcut, turns, variables};
use crate::endpoint::{Helper, Job, Turn, Worker};
use crate::matching::Key;

pub fn start(is_multiple: bool) -> Result<(), String> {
    let settings = variables::settings().map_err(|error| error.to_string())?;
    // SAFETY: the launcher's details are in place before any component's init.
    let launched = unsafe { ffi::tagmq_job() };
    log::start(settings.verbose, launched.rank);
    // SAFETY: it only reads a figure. Our own affinity would not do, as ranks are often bound.
    let cores = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
    let job = Job {
        key: launcher::job_key(launched.id),
        ranks: launched.ranks,
        local_rank: launched.local_rank,
        local_ranks: launched.local_ranks,
        is_oversubscribed: u32::try_from(cores).is_ok_and(|cores| launched.local_ranks > cores),
        spans_hosts: launched.local_ranks < launched.ranks || is_spawned(),
    };
    let host = || {
        rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned()
    };
    let failed =
        |error: &dyn std::fmt::Display| format!("rank {} on {}: {error}", launched.rank, host());
    let worker =
        Worker::open(Requests::default(), &settings, job).map_err(|error| failed(&error))?;
    if !launcher::publish(&worker.address().encode()) {
        return Err(failed(
            &"the launcher would not take our address; see its own messages",
        ));
    }
    // Open MPI 5 leaves this to ob1, though its windows need them under any layer. Ours come
    // first, as a library may allow a process only one endpoint.
    #[cfg(ompi5)]
    // SAFETY: their framework is open, and they are in time to publish their addresses.
    if unsafe { ffi::tagmq_start_btls(is_multiple) } != SUCCESS {
        return Err(failed(
            &"Open MPI's own transports, which windows need, did not start; add --mca btl self",
        ));
    }
    let presence = worker.presence().clone();
    let names = Names::new(ProcessName {
        job: launched.id,
        rank: launched.rank,
    });
    lock::replace(
        Some(Plugin::new(worker, names)),
        is_multiple || settings.progress_thread,
    );
    if settings.progress_thread {
        let turn =
            || lock::try_lock().map_or(Turn::Interrupted, |mut it| it.worker.helper_turn(|| true));
        let helper = Helper::start(presence, true, || (), turn).map_err(|error| {
            failed(&format!(
                "the progress thread could not start: {error}; raise ulimit -u, or turn it off"
            ))
        })?;
        lock().helper = Some(helper);
    }
    // SAFETY: `finalize` removes it.
    unsafe { ffi::opal_progress_register(Some(entries::progress)) };
    Ok(())
}

/// A spawned job may fit on one host while its parents are on another. The launcher's count of
/// hosts does not tell, as it covers this job alone.
fn is_spawned() -> bool {
    env::var_os("OMPI_PARENT_PORT").is_some()
}

pub unsafe extern "C" fn add_procs(
    _: *mut Module,
    count: usize,
    processes: *mut *mut ompi_proc_t,
) -> c_int {
    // SAFETY: Open MPI vouches for them.
    let is_connected =
        count == 0 || unsafe { peers::connect(slice::from_raw_parts(processes, count)) }.is_some();
    let mut plugin = lock();
    let is_first = !std::mem::replace(&mut plugin.has_added_procs, true);
    let wants_shortcut = plugin.worker.settings().shortcut;
    drop(plugin);
    if is_first {
        // SAFETY: the first of these calls comes from MPI's start, once the PML is enabled.
        unsafe {
            turns::learn_functions();
            if wants_shortcut {
                shortcut::install();
            }
        }
    }
    if is_connected {
        SUCCESS
    } else {
        ffi::OPAL_ERR_UNREACH
    }
}

/// Comes once, at finalize, when the communicators have already been freed.
pub unsafe extern "C" fn del_procs(
    _: *mut Module,
    count: usize,
    processes: *mut *mut ompi_proc_t,
) -> c_int {
    mute();
    for index in 0..count {
        // SAFETY: Open MPI vouches for them.
        unsafe { peers::forget(*processes.add(index)) };
    }
    SUCCESS
}

fn mute() {
    let requests = &mut lock().worker.engine.client;
    requests.is_muted = true;
    requests.finished.clear();
    requests.mishaps.clear();
}

pub unsafe extern "C" fn add_comm(_: *mut Module, comm: *mut ompi_communicator_t) -> c_int {
    // Open MPI 5.0.7 gives `add_procs` none of the processes of a spawn or connect, and we take
    // no message from a process that is not connected.
    // SAFETY: Open MPI vouches for it.
    if unsafe { peers::connect_members(comm) }.is_none() {
        return ffi::OPAL_ERR_UNREACH;
    }
    // SAFETY: Open MPI vouches for it until `del_comm`.
    unsafe { lock().names.add_comm(envelope::context(&*comm), comm) };
    SUCCESS
}

pub unsafe extern "C" fn del_comm(_: *mut Module, comm: *mut ompi_communicator_t) -> c_int {
    if lock::is_open() {
        // SAFETY: Open MPI vouches for it.
        let context = envelope::context(unsafe { &*comm });
        let mut plugin = lock();
        plugin.names.remove_comm(context);
        let orphan = |key: Key| Key::new(context | ORPHANED, key.source(), key.tag);
        plugin
            .worker
            .engine
            .rekey(envelope::whole_context(context), orphan);
    }
    SUCCESS
}

pub extern "C" fn finalize(_: *mut Module) -> c_int {
    // SAFETY: `start` registered it.
    unsafe { ffi::opal_progress_unregister(Some(entries::progress)) };
    // SAFETY: MPI is ending.
    unsafe { shortcut::remove() };
    mute();
    // The thread needs the lock to finish its turn, so it is joined outside.
    let helper = lock().helper.take();
    drop(helper);
    if let Some(mut plugin) = lock::replace(None, false) {
        plugin.names.forget_comms();
        let closing = plugin
            .worker
            .close(|worker, peers| report::long_close(worker, &plugin.names, peers));
        report::closing(&plugin, &closing);
        report::unreceived(&plugin);
        if plugin.worker.settings().stats {
            report::stats(&plugin);
        }
    }
    #[cfg(ompi5)]
    // SAFETY: all windows are gone, as they are when ob1 does this.
    unsafe {
        ffi::tagmq_stop_btls()
    };
    SUCCESS
}

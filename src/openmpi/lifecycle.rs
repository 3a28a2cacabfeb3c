//! The entry points that start, widen and end a job.

use std::ffi::c_int;

use super::abi::ffi::{self, mca_mtl_base_module_t as Module, ompi_communicator_t, ompi_proc_t};
use super::abi::{self, ProcessName, SUCCESS, abi};
use super::connect::connect;
use super::lock::{self, LOCK, State, lock, lock_from_any_thread};
use super::objects::comm::{self, ORPHANED, RawComm};
use super::objects::{memory, process};
use super::observe::calls::Observed;
use super::observe::why::Rank;
use super::observe::{account, report, watch};
use super::output::names::Names;
use super::output::{log, say};
use super::p2p::client::{self, Completions};
use super::p2p::progress;
use super::plugin::Plugin;
use super::{check, coll, modex, tables, variables, windows};
use crate::matching::Key;
use crate::worker::{Helper, Turn, Worker};

/// # Safety
/// Call it only from the MTL's `init`.
pub unsafe fn start(is_multiple: bool) -> Result<(), String> {
    let settings = variables::settings().map_err(|error| error.to_string())?;
    let us = ProcessName::ours();
    log::start(settings.verbose, us.rank);
    crate::sys::heap::note_rank(us.rank);
    crate::transport::network::end_job_with(comm::abort_job);
    let failed = |error: &dyn std::fmt::Display| {
        let system = rustix::system::uname();
        format!(
            "rank {} on {}: {error}",
            us.rank,
            system.nodename().to_string_lossy()
        )
    };
    let worker = Worker::open(Completions::default(), &settings, modex::job());
    let worker = worker.map_err(|error| failed(&error))?;
    // SAFETY: this is the MTL's `init`.
    let has_coll = settings.collectives && unsafe { coll::offer() };
    // Ours come first, as a library may allow a process only one endpoint.
    if !(abi().start_btls)(is_multiple) {
        return Err(failed(
            &"Open MPI's own transports, which windows need, did not start; check its parameter btl",
        ));
    }
    // SAFETY: this is the MTL's `init`, and the BTLs have been started.
    unsafe { windows::guard() };
    lock::set_threaded(is_multiple);
    memory::survey();
    check::start(settings.check);
    if !modex::publish(worker.address(), has_coll, worker.may_be_connected_later()) {
        return Err(failed(
            &"the launcher would not take our address; see its own messages",
        ));
    }
    let presence = worker.presence().clone();
    lock_from_any_thread().plugin = Some(Plugin::new(worker, Names::new(us)));
    if let Some(file) = &settings.report {
        report::prepare(file).map_err(|error| failed(&error))?;
    }
    if settings.helper || settings.progress_thread {
        let helper = Helper::start(presence, settings.progress_thread, lock::bias, help);
        lock().helper = Some(helper.map_err(|error| {
            failed(&format!(
                "the helper thread could not start: {error}; raise ulimit -u, or set helper=0"
            ))
        })?);
    } else {
        lock::bias();
    }
    progress::register();
    Ok(())
}

/// One turn of the helper, which only queues the requests that end.
fn help() -> Turn {
    LOCK.give_way();
    let mut state = lock_from_any_thread();
    let State {
        plugin: Some(plugin),
        pool,
    } = &mut *state
    else {
        return Turn::Idle;
    };
    let Plugin {
        worker,
        names,
        why,
        coll,
        losses,
        ..
    } = plugin;
    let turn = client::deferred(worker, |worker| {
        let turn = worker.helper_turn(|| LOCK.is_wanted());
        let turn = coll.help(worker, losses, turn, || LOCK.is_wanted());
        why.serve(
            &mut Rank {
                worker,
                names,
                losses,
                coll,
            },
            None,
        );
        turn
    });
    if let Some(is_observed) = why.take_switch() {
        watch::install(is_observed, pool);
    }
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
    if !std::mem::replace(&mut lock().has_added_procs, true) {
        let settings = lock().worker.settings().clone();
        // SAFETY: the first of these calls comes from MPI's start, once the PML is enabled.
        unsafe { tables::take(settings.shortcut) };
        Observed::set_strict(settings.is_strict());
        watch::install(settings.observes_calls(), lock().pool());
    }
    let plugin = &mut *lock();
    (plugin.why).start(&plugin.worker, &plugin.names, process::world_size());
    connected.map_or(ffi::OPAL_ERR_UNREACH, |_| SUCCESS)
}

/// Comes once, at finalize, when the communicators have already been freed.
pub extern "C" fn del_procs(_: *mut Module, _: usize, _: *mut *mut ompi_proc_t) -> c_int {
    lock().worker.client_mut().mute();
    SUCCESS
}

pub unsafe extern "C" fn add_comm(_: *mut Module, comm: *mut ompi_communicator_t) -> c_int {
    lock::notice_threads();
    // SAFETY: it lives until `del_comm`, which makes the names forget it.
    let comm = unsafe { RawComm::new(comm) };
    if !comm.is_plausible() {
        log::exit(&abi::unlike(&abi::running_version()));
    }
    // Open MPI 5.0.7 gives `add_procs` none of the processes of a spawn or connect, and we take
    // no message from a process that is not connected.
    let Ok(peers) = connect(&comm.members()) else {
        return ffi::OPAL_ERR_UNREACH;
    };
    let comm = comm.add(peers);
    let plugin = &mut *lock();
    plugin.names.add_comm(comm.context(), comm);
    plugin.coll.make_way(&mut plugin.worker, comm);
    plugin.note_event();
    SUCCESS
}

pub unsafe extern "C" fn del_comm(_: *mut Module, comm: *mut ompi_communicator_t) -> c_int {
    // SAFETY: its destructor calls this before it frees anything that we read.
    let Some(comm) = unsafe { RawComm::new(comm) }.added() else {
        return SUCCESS;
    };
    if let Some(mut plugin) = lock::lock_if_open() {
        // The next communicator to get this context must not get its messages too.
        plugin.worker.take_local_arrivals();
        plugin.note_event();
        let context = comm.context();
        plugin.names.remove_comm(context);
        let orphan = |key: Key| Key::new(context | ORPHANED, key.source(), key.tag);
        plugin.worker.rekey(comm::whole_context(context), orphan);
    }
    // SAFETY: this is its destructor, so no request holds it, and the names have forgotten it.
    unsafe { comm.remove() };
    SUCCESS
}

pub extern "C" fn finalize(_: *mut Module) -> c_int {
    progress::unregister();
    tables::give_back();
    lock().worker.client_mut().mute();
    // The thread needs the lock to finish its turn, so it is joined outside.
    let helper = lock().helper.take();
    drop(helper);
    account::close();
    LOCK.disable_bias();
    let plugin = lock_from_any_thread().plugin.take();
    if let Some(Plugin {
        mut worker,
        mut names,
        has_added_procs,
        ..
    }) = plugin
    {
        names.forget_comms();
        // Another PML may have been preferred after our MTL started.
        if has_added_procs {
            check::before_close(&mut worker, &names);
        }
        let closing = worker.close(|worker, peers| say::long_close(worker, &names, peers));
        say::closing(&worker, &names, &closing);
        check::after_close(&mut worker, &names);
        if worker.settings().warn_unreceived && !worker.settings().check {
            say::unreceived(&worker, &names);
        }
        if worker.settings().stats {
            say::stats(&worker, &names);
        }
    }
    (abi().stop_btls)();
    SUCCESS
}

//! Reporting the requests that the engine has queued, and letting go of them.
//!
//! A report may call back into the plugin, so it is made by one of the program's own threads,
//! with the lock free.

use std::cell::Cell;
use std::time::Duration;

use super::request::{Kind, Owner, Request};
use super::{attached, trail};
use crate::openmpi::abi::{SUCCESS, ffi};
use crate::openmpi::coll;
use crate::openmpi::lock::{self, Guard};
use crate::openmpi::objects::any_request::AnyRequest;
use crate::openmpi::observe::watch;

/// Callbacks may start requests that end at once. Past this depth those stay in the queue, for
/// the outer calls to report.
const DEEPEST: u32 = 8;

/// Lets the launcher see a rank's crash first, so that it reports that and not our error.
const HEAD_START: Duration = Duration::from_millis(500);

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

/// Ends a call that has started or cancelled something: sends what that left to send, and reports
/// what it finished.
#[inline(always)]
pub fn settle(mut plugin: Guard) -> Guard {
    plugin.worker.flush();
    plugin.note_event();
    if plugin.has_news() && plugin.worker.client().may_report_in_a_start() {
        return report_unless_deep(plugin);
    }
    plugin
}

#[inline(never)]
pub fn report_unless_deep(plugin: Guard) -> Guard {
    match DEPTH.get() < DEEPEST {
        true => report(plugin),
        false => plugin,
    }
}

/// Requests leave the queue one at a time, as the callback of one may wait for the next.
#[inline(never)]
pub fn report(mut plugin: Guard) -> Guard {
    loop {
        if plugin.attend() {
            plugin = watch::follow_up(plugin);
        }
        if plugin.worker.client_mut().take_head_start() {
            plugin = plugin.unlocked(|| std::thread::sleep(HEAD_START));
            continue;
        }
        let Some(request) = plugin.worker.client_mut().next() else {
            if !plugin.coll.has_news() {
                return plugin;
            }
            plugin = nested(|| coll::requests::report_one(plugin));
            continue;
        };
        if !request.try_complete() {
            request.deactivate();
            if request.owner() == Owner::Detached && request.span.get().len > 0 {
                // Under the lock, so that a buffered send that finds the queue empty finds this room.
                // SAFETY: the span came from the attached buffer, and the engine is done with it.
                unsafe { attached::free(request.comm(), request.span.get()) };
            }
            let is_abandoned = request.is_abandoned();
            plugin = plugin.unlocked(|| nested(|| finish(request, is_abandoned)));
            plugin = let_go(plugin, request);
        }
        plugin.note_event();
    }
}

/// Does nothing to a request that has matched, or is not active.
pub fn cancel(mut plugin: Guard, request: &'static Request) {
    let (worker, handle) = (&mut plugin.worker, request.handle.get());
    let is_meant = |held: &&Request| std::ptr::eq(*held, request);
    match request.operation.get().kind {
        Kind::Receive => worker.cancel_receive(handle, is_meant),
        // The program has been told that it is complete.
        Kind::BufferedSend => {}
        _ => {
            (request.operation.get().peer().filter(|_| trail::is_kept()))
                .inspect(|&peer| trail::warn_of_cancel(worker, peer));
            worker.cancel_send(handle, is_meant);
        }
    }
    settle(plugin);
}

/// Ends one hold on a request.
#[inline(always)]
pub fn let_go(mut plugin: Guard, request: &'static Request) -> Guard {
    match plugin.pool().let_go(request) {
        Some(references) => plugin.unlocked(|| references.release()),
        None => plugin,
    }
}

/// Ends the program's hold. Open MPI may do that even after the MTL has closed.
#[inline(always)]
pub fn free(request: &'static Request) {
    let references = lock::lock_state().pool.let_go(request);
    if let Some(references) = references {
        references.release();
    }
}

/// Takes in all that has been sent to this rank so far, and reports what that ends. It is for calls
/// that tell a rank of the others' progress by some other way than messages, as a barrier does.
pub fn take_arrivals(mut plugin: Guard) -> Guard {
    plugin.worker.take_local_arrivals();
    plugin.note_event();
    match plugin.has_news() {
        true => report_unless_deep(plugin),
        false => plugin,
    }
}

/// Ends one hold, at the end of a call.
#[inline(always)]
pub fn let_go_and_leave(mut plugin: Guard, request: &'static Request) {
    if let Some(references) = plugin.pool().let_go(request) {
        drop(plugin);
        references.release();
    }
}

fn nested<T>(work: impl FnOnce() -> T) -> T {
    DEPTH.set(DEPTH.get() + 1);
    let result = work();
    DEPTH.set(DEPTH.get() - 1);
    result
}

fn finish(request: &Request, is_abandoned: bool) {
    if request.operation.get().kind == Kind::Receive {
        request.unstage();
    }
    let status = request.view().status();
    match request.owner() {
        Owner::Program if !is_abandoned => request.view().complete(),
        Owner::Program | Owner::StandIn(_) | Owner::Collective => {}
        Owner::Pml(theirs) => call_pml(theirs, status),
        Owner::Detached if status.MPI_ERROR == SUCCESS => {}
        Owner::Detached => request.comm().raise(status.MPI_ERROR, c"MPI_Bsend"),
    }
}

/// Ends a request that pml/cm has passed to the MTL.
fn call_pml(theirs: *mut ffi::mca_mtl_request_t, status: ffi::ompi_status_public_t) {
    // SAFETY: pml/cm keeps its request until this one call. That of `MPI_Recv` has only a status.
    unsafe {
        AnyRequest::new((*theirs).ompi_req).set_status(status);
        ((*theirs).completion_callback).expect("pml/cm sets it")(theirs);
    }
}

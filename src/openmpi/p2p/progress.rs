//! Open MPI's progress engine: our callback in it, and running it for the sake of the others.
//!
//! Under ob1 every message arrives through that engine, so nonblocking collectives, windows and
//! file I/O count on its being run whenever a rank receives.

use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::sync::atomic::{AtomicU32, Ordering};

use super::completion;
use crate::openmpi::abi::symbols;
use crate::openmpi::lock::{self, Guard, LOCK, lock};
use crate::openmpi::objects::handles::HandleTable;
use crate::openmpi::objects::threads;
use crate::worker::PollLoop;

/// Threads may lose each other's counts, which only shifts the next run.
static CALLS_LEFT: AtomicU32 = AtomicU32::new(0);
/// Its value during a run, so that the calls which Open MPI makes from there do not start another.
const CALLS_WITHIN_A_RUN: u32 = 1024;

/// Begins each call that may end without running Open MPI's progress. The lock must be free.
#[inline(always)]
pub fn count_call() {
    match CALLS_LEFT.load(Ordering::Relaxed) {
        0 => run_between_calls(),
        left => CALLS_LEFT.store(left - 1, Ordering::Relaxed),
    }
}

#[inline(never)]
fn run_between_calls() {
    CALLS_LEFT.store(CALLS_WITHIN_A_RUN, Ordering::Relaxed);
    let mut plugin = lock();
    // Calls whose messages are all here already never poll, and a collective's would not arrive.
    // Where they do, another poll would only turn more messages into unexpected ones.
    if !plugin.worker.has_polled_since_host_run() {
        plugin.poll();
        if plugin.has_news() {
            plugin = completion::report_unless_deep(plugin);
        }
    }
    let calls = (plugin.worker).note_host_run(HandleTable::windows().has_objects());
    plugin.has_just_polled = true;
    drop(plugin);
    run_open_mpi();
    CALLS_LEFT.store(calls - 1, Ordering::Relaxed);
}

/// The lock must be free.
pub fn run_open_mpi() {
    // SAFETY: it may be called whenever MPI runs, and calls our callback, which takes the lock. A
    // result that some series give is left in its register.
    unsafe { transmute::<*mut c_void, unsafe extern "C" fn()>(symbols().opal_progress)() };
}

pub fn register() {
    // SAFETY: the plugin is never unloaded.
    unsafe { (symbols().opal_progress_register)(Some(callback)) };
}

pub fn unregister() {
    // SAFETY: it has no conditions.
    unsafe { (symbols().opal_progress_unregister)(Some(callback)) };
}

/// It serves the test calls, and never sleeps. Reporting an event keeps Open MPI from yielding.
pub extern "C" fn callback() -> c_int {
    lock::notice_threads();
    if threads::is_threaded() && LOCK.is_locked() {
        return 0;
    }
    (lock::lock_if_open().and_then(poll)).map_or(0, c_int::from)
}

/// Returns whether anything moved, or `None` if the plugin has closed.
#[inline(always)]
fn poll(mut plugin: Guard) -> Option<bool> {
    if std::mem::take(&mut plugin.has_just_polled) {
        return Some(true);
    }
    let (events, mut polls) = (plugin.events, PollLoop::default());
    loop {
        let has_moved = plugin.poll();
        if !polls.next(&mut plugin.worker, has_moved) {
            break;
        }
        plugin = plugin.try_unlocked(|| ())?;
    }
    if plugin.has_news() {
        plugin = completion::report_unless_deep(plugin);
    }
    let has_moved = plugin.events != events;
    if plugin.worker.count_test(has_moved) {
        give_way(plugin);
    }
    Some(has_moved)
}

#[cold]
fn give_way(mut plugin: Guard) {
    let began = plugin.worker.begin_yield();
    if let Some(mut plugin) = plugin.try_unlocked(std::thread::yield_now) {
        plugin.worker.end_yield(began);
    }
}

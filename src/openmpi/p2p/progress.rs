//! Open MPI's progress engine: our callback in it, and running it for the sake of the others.
//!
//! Under ob1 every message arrives through that engine, so nonblocking collectives, windows and
//! file I/O count on its being run whenever a rank receives.

use std::ffi::{c_int, c_void};
use std::mem::transmute;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use super::completion;
use crate::openmpi::abi::symbols;
use crate::openmpi::lock::{self, Guard, LOCK, lock};
use crate::openmpi::objects::handles::HandleTable;
use crate::openmpi::objects::threads;
use crate::worker::Linger;

/// Open MPI's own loops yield only when it knows of oversubscription. They do after this long too.
const POLLS_BEFORE_YIELDING: u32 = 8192;
const POLLS_PER_YIELD: u32 = 1024;
/// In place of both, once a yield has shown that the core is shared.
const POLLS_ON_A_SHARED_CORE: u32 = 8;

/// Calls that need not wait run Open MPI's progress about this often, which costs them a thousandth.
const INTERVAL: Duration = Duration::from_micros(50);
/// Bounds the delay when the program's calls suddenly grow rare.
const MOST_CALLS: u32 = 64;
/// Other ranks' one-sided calls wait for each run.
const MOST_CALLS_WITH_A_WINDOW: u32 = 8;

/// Threads may lose each other's counts, which only shifts the next run.
static CALLS_LEFT: AtomicU32 = AtomicU32::new(0);
/// When `count_call` last ran Open MPI's progress, and how many calls it then allowed.
static LAST_RUN: Mutex<Option<(Instant, u32)>> = Mutex::new(None);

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
    let Ok(mut last) = LAST_RUN.try_lock() else {
        return;
    };
    let now = Instant::now();
    let most = match HandleTable::windows().has_objects() {
        true => MOST_CALLS_WITH_A_WINDOW,
        false => MOST_CALLS,
    };
    let calls = last.map_or(1, |(at, calls)| {
        calls_per_interval(calls, now - at).min(most)
    });
    *last = Some((now, calls));
    CALLS_LEFT.store(calls - 1, Ordering::Relaxed);
    // The caller polls for itself. What Open MPI calls from here finds `last` held, and goes on.
    lock().has_just_polled = true;
    run_open_mpi();
}

/// Given that so many calls took so long.
pub(super) fn calls_per_interval(calls: u32, took: Duration) -> u32 {
    let fitting = u64::from(calls) * INTERVAL.as_nanos() as u64 / (took.as_nanos() as u64).max(1);
    fitting.clamp(1, MOST_CALLS.into()) as u32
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
    let (events, mut linger) = (plugin.events, Linger::default());
    loop {
        let has_moved = plugin.poll();
        if !linger.next(&mut plugin.worker, has_moved) {
            break;
        }
        plugin = plugin.try_unlocked(|| ())?;
    }
    if plugin.has_news() {
        plugin = completion::report_unless_deep(plugin);
    }
    if plugin.events != events {
        plugin.empty_polls = 0;
        return Some(true);
    }
    plugin.empty_polls += 1;
    let patience = match plugin.worker.crowding.is_core_shared() {
        true => POLLS_ON_A_SHARED_CORE,
        false => POLLS_BEFORE_YIELDING,
    };
    if plugin.empty_polls >= patience {
        plugin.empty_polls = patience.saturating_sub(POLLS_PER_YIELD);
        yield_and_learn(plugin);
    }
    Some(false)
}

#[cold]
fn yield_and_learn(mut plugin: Guard) {
    let start = Instant::now();
    if !plugin.worker.crowding.is_core_shared() {
        plugin.worker.crowding.begin_probe(start);
    }
    if let Some(mut plugin) = plugin.try_unlocked(std::thread::yield_now) {
        let now = Instant::now();
        plugin.worker.crowding.note_yield(now - start, now);
    }
}

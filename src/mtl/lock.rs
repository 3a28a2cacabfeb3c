//! The process's one plugin, behind a lock that is taken only if threads were asked for.

use std::cell::{Cell, UnsafeCell};
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};

use super::live::Live;
use super::plugin::Plugin;
use crate::engine::Outcome;

/// Spins before each yield. The holder may be waiting for this very core.
const SPINS: u32 = 64;

/// Callbacks may start requests that end at once. Past this depth, those wait for a poll.
const DEEPEST_CALLBACK: u32 = 16;

#[repr(C, align(64))]
struct Global {
    is_shared: AtomicBool,
    is_locked: AtomicBool,
    /// Serves while only one thread calls in, and is cheaper than a thread-local.
    depth: AtomicU32,
    plugin: UnsafeCell<Option<Plugin>>,
}

// SAFETY: the plugin is reached only through a guard. Guards exclude each other by the lock, or,
// where that is not taken, by MPI's rule that such a program calls from one thread at a time.
unsafe impl Sync for Global {}

static GLOBAL: Global = Global {
    is_shared: AtomicBool::new(false),
    is_locked: AtomicBool::new(false),
    depth: AtomicU32::new(0),
    plugin: UnsafeCell::new(None),
};

thread_local! {
    static DEPTH: Cell<u32> = const { Cell::new(0) };
}

/// Never call Open MPI's progress or a callback, or take another guard, while holding one.
pub struct Guard {
    plugin: &'static mut Plugin,
}

/// Only init and finalize may call this, when no other thread is inside.
pub fn replace(plugin: Option<Plugin>, is_shared: bool) -> Option<Plugin> {
    GLOBAL.is_shared.store(is_shared, Ordering::Relaxed);
    // SAFETY: no guard exists at those times.
    unsafe { std::mem::replace(&mut *GLOBAL.plugin.get(), plugin) }
}

pub fn is_open() -> bool {
    // SAFETY: only `replace` changes which variant this is.
    unsafe { (*GLOBAL.plugin.get()).is_some() }
}

#[inline(always)]
pub fn is_shared() -> bool {
    // Under MPI Sessions, threads can be switched on after our init.
    #[cfg(ompi5)]
    // SAFETY: it changes only before the threads that it announces make any call.
    if unsafe { super::ffi::opal_uses_threads } {
        return true;
    }
    GLOBAL.is_shared.load(Ordering::Relaxed)
}

#[inline(always)]
pub fn lock() -> Guard {
    if is_shared() && GLOBAL.is_locked.swap(true, Ordering::Acquire) {
        wait_for_lock();
    }
    guard()
}

#[inline(always)]
pub fn try_lock() -> Option<Guard> {
    let is_taken = || {
        GLOBAL.is_locked.load(Ordering::Relaxed) || GLOBAL.is_locked.swap(true, Ordering::Acquire)
    };
    (!is_shared() || !is_taken()).then(guard)
}

#[cold]
fn wait_for_lock() {
    loop {
        for _ in 0..SPINS {
            if !GLOBAL.is_locked.load(Ordering::Relaxed)
                && !GLOBAL.is_locked.swap(true, Ordering::Acquire)
            {
                return;
            }
            std::hint::spin_loop();
        }
        std::thread::yield_now();
    }
}

#[inline(always)]
fn guard() -> Guard {
    // SAFETY: our callers have just excluded every other guard.
    let plugin = unsafe { &mut *GLOBAL.plugin.get() };
    Guard {
        plugin: plugin
            .as_mut()
            .expect("Open MPI called tagmq before init or after finalize"),
    }
}

impl Drop for Guard {
    #[inline(always)]
    fn drop(&mut self) {
        GLOBAL.is_locked.store(false, Ordering::Release);
    }
}

impl Deref for Guard {
    type Target = Plugin;

    #[inline(always)]
    fn deref(&self) -> &Plugin {
        self.plugin
    }
}

impl DerefMut for Guard {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Plugin {
        self.plugin
    }
}

impl Guard {
    /// Lets go, and runs the callbacks of all that has finished. They are taken one at a time,
    /// as one of them may wait for the next.
    #[inline(always)]
    pub fn run_callbacks(mut self) {
        while let Some(request) = self.worker.engine.client.finished.pop_front() {
            let is_last = self.worker.engine.client.finished.is_empty();
            drop(self);
            // SAFETY: it has just left the queue, which it entered once, and the lock is free.
            unsafe { request.call_back() };
            if is_last {
                return;
            }
            self = lock();
            self.attend_if_needed();
        }
    }

    /// The way out of an entry point that a callback may have called.
    #[inline(always)]
    pub fn leave(self) {
        let engine = &self.worker.engine;
        if engine.has_work() | !engine.client.finished.is_empty() | self.needs_attention() {
            self.leave_with_work();
        }
    }

    #[inline(never)]
    fn leave_with_work(mut self) {
        self.worker.flush();
        self.attend_if_needed();
        if !self.worker.engine.client.finished.is_empty() {
            nested(|| self.run_callbacks());
        }
    }

    /// The way out for a request that ended within its own call, and had nothing else to do.
    #[inline(always)]
    pub fn leave_with(self, request: Live, outcome: Outcome) {
        drop(self);
        request.set_outcome(outcome);
        // SAFETY: it was never queued, and the lock is free.
        if nested(|| unsafe { request.call_back() }).is_none() {
            lock().worker.engine.client.finished.push_back(request);
        }
    }
}

#[inline(always)]
fn nested(call: impl FnOnce()) -> Option<()> {
    let is_shared = is_shared();
    let set = |depth| {
        if is_shared {
            DEPTH.set(depth)
        } else {
            GLOBAL.depth.store(depth, Ordering::Relaxed)
        }
    };
    let depth = if is_shared {
        DEPTH.get()
    } else {
        GLOBAL.depth.load(Ordering::Relaxed)
    };
    if depth >= DEEPEST_CALLBACK {
        return None;
    }
    set(depth + 1);
    call();
    set(depth);
    Some(())
}

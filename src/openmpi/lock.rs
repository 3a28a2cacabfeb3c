//! The process's one plugin, behind a lock that favours the program's thread.

use std::ops::{Deref, DerefMut};

use super::plugin::Plugin;
use super::request::Pool;
use super::series;
use crate::sys::sync::{self, BiasedLock};

pub struct State {
    /// `None` except between the MTL's init and its finalize.
    pub plugin: Option<Plugin>,
    /// It outlasts the plugin, as Open MPI may free requests later still.
    pub pool: Pool,
}

// SAFETY: its pointers are to Open MPI's objects and the program's buffers, and none of those
// belongs to a thread. The transports' libraries allow calls from one thread at a time.
unsafe impl Send for State {}

pub static LOCK: BiasedLock<State> = BiasedLock::new(State {
    plugin: None,
    pool: Pool::new(),
});

/// While holding one, never call Open MPI's progress, a callback or a destructor, and never sleep.
pub struct Guard(sync::Guard<'static, State>);

/// For a thread that is inside an MPI call.
#[inline(always)]
pub fn lock() -> Guard {
    match series::has_gained_threads() {
        true => Guard(LOCK.lock_shared()),
        // SAFETY: it is biased only if MPI started below `MPI_THREAD_MULTIPLE`, and is still so.
        // Only one thread is then inside MPI at a time.
        false => Guard(unsafe { LOCK.lock() }),
    }
}

/// For the helper, and for tools, which have threads of their own.
pub fn lock_from_any_thread() -> sync::Guard<'static, State> {
    LOCK.lock_shared()
}

impl Guard {
    #[inline(always)]
    pub fn pool(&mut self) -> &mut Pool {
        &mut self.0.pool
    }

    pub fn is_open(&self) -> bool {
        self.0.plugin.is_some()
    }

    /// Runs something with the lock free, letting in any thread that waits for it.
    #[inline(always)]
    pub fn unlocked(self, work: impl FnOnce()) -> Self {
        drop(self);
        work();
        LOCK.give_way();
        lock()
    }
}

impl Deref for Guard {
    type Target = Plugin;

    #[inline(always)]
    fn deref(&self) -> &Plugin {
        debug_assert!(self.is_open());
        // SAFETY: Open MPI calls the MTL, and our tables are installed, only between init and
        // finalize. The two callers that can come later use only the pool, or ask `is_open`.
        unsafe { self.0.plugin.as_ref().unwrap_unchecked() }
    }
}

impl DerefMut for Guard {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Plugin {
        debug_assert!(self.is_open());
        // SAFETY: as for `deref`.
        unsafe { self.0.plugin.as_mut().unwrap_unchecked() }
    }
}

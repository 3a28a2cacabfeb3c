//! The process's one plugin, behind a lock that favours the program's thread.

use std::ops::{Deref, DerefMut};

use super::object;
use super::plugin::Plugin;
use super::request::Pool;
use crate::sync::{self, BiasedLock};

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
    match object::is_threaded() {
        true => Guard(LOCK.lock_shared()),
        // SAFETY: below `MPI_THREAD_MULTIPLE`, only one thread is inside MPI at a time.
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

const CLOSED: &str = "Open MPI called tagmq before init or after finalize";

impl Deref for Guard {
    type Target = Plugin;

    #[inline(always)]
    fn deref(&self) -> &Plugin {
        self.0.plugin.as_ref().expect(CLOSED)
    }
}

impl DerefMut for Guard {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Plugin {
        self.0.plugin.as_mut().expect(CLOSED)
    }
}

//! The process's one plugin, behind a lock that favours the program's thread.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, PoisonError};

use super::objects::threads;
use super::p2p::pool::Pool;
use super::plugin::Plugin;
use crate::sys::sync::{self, BiasedLock};

/// The lock guards this.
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

/// Keeps the helper from biasing the lock just after another thread has found that it must not.
static BIAS_DECISION: Mutex<()> = Mutex::new(());
static HAS_NOTICED_THREADS: AtomicBool = AtomicBool::new(false);

/// A guard holds the lock while the plugin is open. While holding one, never call Open MPI's
/// progress, a callback or a destructor, and never sleep.
pub struct Guard(sync::Guard<'static, State>);

/// For a thread that is inside an MPI call, between the MTL's init and its finalize.
#[inline(always)]
pub fn lock() -> Guard {
    lock_if_open().expect("MPI is running")
}

/// For a thread that is inside an MPI call which may come before or after those.
#[inline(always)]
pub fn lock_if_open() -> Option<Guard> {
    let state = lock_state();
    state.plugin.is_some().then_some(Guard(state))
}

/// For a thread that is inside an MPI call.
#[inline(always)]
pub fn lock_state() -> sync::Guard<'static, State> {
    // SAFETY: it is biased only while one thread at a time is inside MPI. A session's threads pass
    // through `notice_threads` before they get here.
    unsafe { LOCK.lock() }
}

/// For the helper, and for tools, which have threads of their own.
pub fn lock_from_any_thread() -> sync::Guard<'static, State> {
    LOCK.lock_shared()
}

/// Lets the program's thread take the lock with plain stores, if it is the only one.
pub fn bias() {
    let mut decision = None;
    LOCK.enable_bias(|| {
        decision = Some(BIAS_DECISION.lock().unwrap_or_else(PoisonError::into_inner));
        !threads::is_threaded()
    });
}

/// A later session may bring threads. They can reach the plugin only by adding a communicator or
/// by running Open MPI's progress, and both begin with this.
#[inline(always)]
pub fn notice_threads() {
    if threads::has_threaded_session() && !HAS_NOTICED_THREADS.load(Ordering::Acquire) {
        admit_threads();
    }
}

#[cold]
fn admit_threads() {
    let _decision = BIAS_DECISION.lock().unwrap_or_else(PoisonError::into_inner);
    threads::set_threaded(true);
    LOCK.disable_bias();
    HAS_NOTICED_THREADS.store(true, Ordering::Release);
}

/// Call as the MTL starts, which it may do again after the last session has ended.
pub fn set_threaded(is_multiple: bool) {
    threads::set_threaded(is_multiple);
    HAS_NOTICED_THREADS.store(false, Ordering::Relaxed);
    notice_threads();
}

impl Guard {
    #[inline(always)]
    pub fn pool(&mut self) -> &mut Pool {
        &mut self.0.pool
    }

    /// Runs something with the lock free, letting in any thread that waits for it.
    #[inline(always)]
    pub fn unlocked(self, work: impl FnOnce()) -> Self {
        self.try_unlocked(work).expect("MPI is running")
    }

    /// The same, for Open MPI's progress: another thread may end the last session meanwhile.
    #[inline(always)]
    pub fn try_unlocked(self, work: impl FnOnce()) -> Option<Self> {
        drop(self);
        work();
        LOCK.give_way();
        lock_if_open()
    }
}

impl Deref for Guard {
    type Target = Plugin;

    #[inline(always)]
    fn deref(&self) -> &Plugin {
        // SAFETY: a guard is made only while there is a plugin, and gives no way to take it out.
        unsafe { self.0.plugin.as_ref().unwrap_unchecked() }
    }
}

impl DerefMut for Guard {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Plugin {
        // SAFETY: as for `deref`.
        unsafe { self.0.plugin.as_mut().unwrap_unchecked() }
    }
}

//! The lock around a domain's state.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};

use super::state::{Leftover, State};
use crate::Settings;
use crate::api::error::Error;
use crate::api::values::Closing;
use crate::sys::SignalMask;

/// A thread that polls leaves the lock free for this many spins when another wants it.
const SPINS_TO_GIVE_WAY: u32 = 128;

/// All the handles of a domain share this.
pub struct Shared {
    state: Mutex<State>,
    /// How many threads wait for the lock.
    wanting: AtomicU32,
    pub(super) closing: OnceLock<Closing>,
    /// That of the thread which opened the domain. Handlers have it on our own threads.
    pub(super) signal_mask: SignalMask,
}

/// A guard holds the lock. It deals with the state's leftovers once it has let go.
pub struct Guard<'a>(Option<MutexGuard<'a, State>>);

impl Shared {
    pub fn open(settings: &Settings) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            state: Mutex::new(State::open(settings)?),
            wanting: AtomicU32::new(0),
            closing: OnceLock::new(),
            signal_mask: SignalMask::current(),
        }))
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_> {
        Guard(Some(match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => self.wait_for_lock(),
        }))
    }

    #[cold]
    fn wait_for_lock(&self) -> MutexGuard<'_, State> {
        self.wanting.fetch_add(1, Ordering::Relaxed);
        let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        self.wanting.fetch_sub(1, Ordering::Relaxed);
        state
    }

    #[inline]
    pub(super) fn is_wanted(&self) -> bool {
        self.wanting.load(Ordering::Relaxed) > 0
    }

    /// Call between two holds in a polling loop, since the lock is not fair.
    pub(super) fn give_way(&self) {
        let spins = (0..SPINS_TO_GIVE_WAY).take_while(|_| self.is_wanted());
        spins.for_each(|_| std::hint::spin_loop());
    }

    /// For any change that may start or end an operation.
    #[inline]
    pub fn act<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        state.settle();
        state.worker.wake_waiters();
        result
    }
}

impl Guard<'_> {
    #[cold]
    fn leave_with_leftovers(&mut self) {
        let leftovers = std::mem::take(&mut self.leftovers);
        self.0 = None;
        for leftover in leftovers {
            if let Leftover::ToWake(waker) = leftover {
                waker.wake();
            }
        }
    }
}

impl Drop for Guard<'_> {
    #[inline]
    fn drop(&mut self) {
        if !self.leftovers.is_empty() {
            self.leave_with_leftovers();
        }
    }
}

impl Deref for Guard<'_> {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        self.0.as_ref().expect("only a drop lets go")
    }
}

impl DerefMut for Guard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        self.0.as_mut().expect("only a drop lets go")
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Shared");
        fields.field("closing", &self.closing.get()).finish()
    }
}

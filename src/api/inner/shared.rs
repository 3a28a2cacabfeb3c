//! The lock around a domain's state.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::panic::RefUnwindSafe;
use std::sync::{Arc, OnceLock};

use super::lock::AdaptiveLock;
use super::state::{Leftover, State};
use crate::Settings;
use crate::api::error::Error;
use crate::api::values::Closing;
use crate::sys::{SignalMask, sync};

/// A domain keeps this many spare references to itself, at most.
const MOST_SPARES: usize = 256;

/// All the handles of a domain share this.
pub struct Shared {
    pub(super) lock: AdaptiveLock<Guarded>,
    pub(super) closing: OnceLock<Closing>,
    /// That of the thread which opened the domain. Handlers have it on our own threads.
    pub(super) signal_mask: SignalMask,
}

/// No code of the program's runs under the lock, so its panics leave nothing half done.
impl RefUnwindSafe for Shared {}

pub(super) struct Guarded {
    state: State,
    /// Those that handles have given back. Closing drops them, which breaks the cycle.
    spares: Vec<Arc<Shared>>,
}

/// A guard holds the lock. It deals with the state's leftovers once it has let go.
pub struct Guard<'a>(Option<sync::Guard<'a, Guarded>>);

/// A handle is a request's reference to its domain. Counting one takes as long as the rest of a
/// short send does, so handles are used again.
pub struct Handle(ManuallyDrop<Arc<Shared>>);

impl Shared {
    pub fn open(settings: &Settings) -> Result<Arc<Self>, Error> {
        let (state, spares) = (State::open(settings)?, Vec::new());
        Ok(Arc::new(Self {
            lock: AdaptiveLock::new(Guarded { state, spares }),
            closing: OnceLock::new(),
            signal_mask: SignalMask::current(),
        }))
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_> {
        Guard(Some(self.lock.lock()))
    }

    /// The helper's way in.
    pub(super) fn visit(&self) -> Guard<'_> {
        Guard(Some(self.lock.visit()))
    }

    /// For any change that may start or end an operation.
    #[inline(always)]
    pub fn act<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut guard = self.lock();
        let state = &mut *guard;
        let result = change(state);
        state.settle();
        state.worker.wake_waiters();
        guard.release();
        result
    }
}

impl Guard<'_> {
    #[inline(always)]
    fn guarded(&mut self) -> &mut Guarded {
        self.0.as_mut().expect("only a drop lets go")
    }

    /// Ends a change that has made a request, as `act` would. The lock is that of `shared`.
    #[inline(always)]
    pub fn into_handle(mut self, shared: &Arc<Shared>) -> Handle {
        let Guarded { state, spares } = self.guarded();
        state.settle();
        state.worker.wake_waiters();
        let spare = spares.pop();
        self.release();
        Handle(ManuallyDrop::new(
            spare.unwrap_or_else(|| Arc::clone(shared)),
        ))
    }

    /// Call once the domain has closed. The caller must have a reference of its own.
    pub(super) fn drop_spares(&mut self) {
        self.guarded().spares = Vec::new();
    }

    /// The same as a drop, but inlined, for the fast path.
    #[inline(always)]
    pub fn release(mut self) {
        if self.leftovers.is_empty() {
            drop(self.0.take());
            std::mem::forget(self);
        }
    }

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
        &self.0.as_ref().expect("only a drop lets go").state
    }
}

impl DerefMut for Guard<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State {
        &mut self.guarded().state
    }
}

impl Deref for Handle {
    type Target = Arc<Shared>;

    #[inline(always)]
    fn deref(&self) -> &Arc<Shared> {
        &self.0
    }
}

impl Drop for Handle {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the field is never used again.
        give_back(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

fn give_back(reference: Arc<Shared>) {
    // SAFETY: `reference` keeps it alive, first here and then among the spares. Nobody can drop
    // those until we let go of the lock, which is our last use of it.
    let shared = unsafe { &*Arc::as_ptr(&reference) };
    // Any other thread's way in costs more than counting does.
    if let Some(mut guarded) = shared.lock.lock_if_favoured()
        && !guarded.state.is_closed
        && guarded.spares.len() < MOST_SPARES
    {
        guarded.spares.push(reference);
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Shared");
        fields.field("closing", &self.closing.get()).finish()
    }
}

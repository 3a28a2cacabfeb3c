//! The lock, and all that happens outside it: waiting, handlers and the helper.

use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use super::progress::Effort;
use super::state::State;
use crate::Settings;
use crate::api::error::Error;
use crate::api::values::Closing;
use crate::worker::{Helper, Linger, Turn, Waiter};

pub struct Shared {
    state: Mutex<State>,
    /// Asks the helper to end its turn.
    is_wanted: AtomicBool,
    closing: OnceLock<Closing>,
}

impl Shared {
    pub fn open(settings: &Settings) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            state: Mutex::new(State::open(settings)?),
            is_wanted: AtomicBool::new(false),
            closing: OnceLock::new(),
        }))
    }

    /// The thread keeps this alive until `close`.
    pub fn start_helper(self: &Arc<Self>, is_progress_thread: bool) -> Result<(), Error> {
        let (shared, presence) = (Arc::clone(self), self.lock().worker.presence().clone());
        // A handler's panic has been printed by now, and nobody is here to be given it.
        let turn = move || {
            let turn = AssertUnwindSafe(|| shared.turn_in_background(is_progress_thread));
            panic::catch_unwind(turn).unwrap_or(Turn::Again)
        };
        let helper = Helper::start(presence, is_progress_thread, || (), turn);
        self.lock().helper = Some(helper.map_err(|error| Error::Open {
            cause: format!("a thread could not start: {error}; raise ulimit -u"),
        })?);
        Ok(())
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        match self.state.try_lock() {
            Ok(state) => state,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => {
                self.is_wanted.store(true, Ordering::Relaxed);
                let state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
                self.is_wanted.store(false, Ordering::Relaxed);
                state
            }
        }
    }

    /// For any change that may start or end an operation.
    pub fn act<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        state.settle();
        state.worker.wake_waiters();
        result
    }

    /// Returns whether anything moved.
    pub fn poll(&self, effort: Effort) -> bool {
        let (mut linger, mut has_moved) = (Linger::default(), false);
        loop {
            let mut state = self.lock();
            let has_moved_now = state.turn(effort);
            let goes_on = linger.next(&mut state.worker, has_moved_now);
            has_moved |= has_moved_now | self.run_handlers(state);
            if !goes_on {
                return has_moved;
            }
        }
    }

    /// Returns whether any ran. Those that arrive meanwhile wait for the next poll.
    fn run_handlers(&self, mut state: MutexGuard<'_, State>) -> bool {
        struct Dispatching<'a>(&'a Shared);
        impl Drop for Dispatching<'_> {
            fn drop(&mut self) {
                self.0.act(|state| state.service.is_dispatching = false);
            }
        }
        let count = state.service.arrivals.len();
        if count == 0 || mem::replace(&mut state.service.is_dispatching, true) {
            return false;
        }
        drop(state);
        let _dispatching = Dispatching(self);
        let next = || self.lock().next_arrival();
        for (handler, arrival) in std::iter::from_fn(next).take(count) {
            handler.run(arrival);
        }
        true
    }

    pub fn wait<T>(&self, check: impl FnMut(&mut State) -> Option<T>) -> T {
        self.wait_with(check, || Duration::MAX)
    }

    fn wait_with<T>(
        &self,
        mut check: impl FnMut(&mut State) -> Option<T>,
        time_left: impl Fn() -> Duration,
    ) -> T {
        let mut waiter = Waiter::default();
        loop {
            let mut state = self.lock();
            if let Some(result) = check(&mut state) {
                return result;
            }
            let has_moved = state.turn(Effort::Quick);
            // The check may take a result, which a handler's panic must not then lose.
            if state.service.arrivals.is_empty()
                && let Some(result) = check(&mut state)
            {
                return result;
            }
            let has_handlers = !state.service.arrivals.is_empty() && !state.service.is_dispatching;
            let pause = waiter.next(&mut state.worker, has_moved || has_handlers, true);
            self.run_handlers(state);
            match pause.is_sleep() {
                true => pause.at_most(time_left()).take(),
                false => pause.take(),
            }
        }
    }

    /// Makes progress at least once, unless `is_ready` holds already.
    pub fn wait_timeout(&self, timeout: Duration, is_ready: impl Fn(&State) -> bool) -> bool {
        if is_ready(&self.lock()) {
            return true;
        }
        let start = Instant::now();
        self.poll(Effort::Full);
        let check = |state: &mut State| match is_ready(state) {
            true => Some(true),
            false => (start.elapsed() >= timeout).then_some(false),
        };
        self.wait_with(check, || timeout.saturating_sub(start.elapsed()))
    }

    /// Only a progress thread serves puts and gets, and runs handlers.
    fn turn_in_background(&self, is_progress_thread: bool) -> Turn {
        let mut state = self.lock();
        if state.is_closed {
            return Turn::Idle;
        }
        let turn = (state.worker).helper_turn(|| self.is_wanted.load(Ordering::Relaxed));
        if !is_progress_thread {
            state.settle();
            return turn;
        }
        let (has_moved, needs_ticks) = (state.turn(Effort::Full), state.needs_ticks());
        match (has_moved | self.run_handlers(state), turn) {
            (_, Turn::Interrupted) => turn,
            (true, _) => Turn::Again,
            (false, Turn::Idle) if needs_ticks => Turn::Listening,
            (false, _) => turn,
        }
    }

    pub fn is_closed(&self) -> bool {
        self.closing.get().is_some()
    }

    pub fn close(&self) -> Closing {
        let closing = *self.closing.get_or_init(|| self.lock().close());
        let mut state = self.lock();
        state.worker.wake_waiters();
        let leftovers = (state.helper.take(), mem::take(&mut state.handlers));
        // The thread needs the lock to finish its turn, and a handler may own anything.
        drop(state);
        drop(leftovers);
        closing
    }
}

impl fmt::Debug for Shared {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Shared");
        fields.field("closing", &self.closing.get()).finish()
    }
}

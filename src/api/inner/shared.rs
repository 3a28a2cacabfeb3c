//! The lock, and all that happens outside it: waiting, handlers and the progress thread.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, mem, thread};

use super::progress::Effort;
use super::state::State;
use crate::Settings;
use crate::api::error::Error;
use crate::api::values::Closing;
use crate::endpoint::{Helper, Pause};

/// A waiter polls this many times between offers of its core to others.
const POLLS_PER_YIELD: u32 = 128;
/// After this long with nothing moving it naps instead, for an eighth of the time so far.
const SPIN: Duration = Duration::from_millis(2);
const LONGEST_NAP: Duration = Duration::from_millis(1);

pub struct Shared {
    state: Mutex<State>,
    closing: OnceLock<Closing>,
}

impl Shared {
    pub fn open(settings: &Settings) -> Result<Arc<Self>, Error> {
        Ok(Arc::new(Self {
            state: Mutex::new(State::open(settings)?),
            closing: OnceLock::new(),
        }))
    }

    /// The thread keeps this alive until `close`.
    pub fn start_thread(self: &Arc<Self>) -> Result<(), Error> {
        let (shared, doorbell) = (Arc::clone(self), self.lock().worker.doorbell());
        // A handler's panic has been printed by now, and nobody is here to be given it.
        let turn = move || {
            panic::catch_unwind(AssertUnwindSafe(|| shared.turn_in_background()))
                .unwrap_or(Pause::None)
        };
        let helper = Helper::start(doorbell, turn).map_err(|error| Error::Open {
            cause: format!(
                "the progress thread could not start: {error}; raise ulimit -u, or turn it off"
            ),
        })?;
        self.lock().helper = Some(helper);
        Ok(())
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// For any change that may start or end an operation.
    pub fn act<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.lock();
        let result = change(&mut state);
        state.settle();
        if let Some(helper) = &state.helper {
            helper.wake();
        }
        result
    }

    /// Returns whether anything moved.
    pub fn poll(&self, effort: Effort) -> bool {
        let mut state = self.lock();
        state.is_polled = true;
        state.turn(effort) | self.run_handlers(state)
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

    pub fn wait<T>(&self, mut check: impl FnMut(&mut State) -> Option<T>) -> T {
        let mut patience = Patience::default();
        loop {
            let mut state = self.lock();
            if let Some(result) = check(&mut state) {
                return result;
            }
            state.is_polled = true;
            let has_moved = state.turn(patience.effort());
            // The check may take a result, which a handler's panic must not then lose.
            if state.service.arrivals.is_empty()
                && let Some(result) = check(&mut state)
            {
                return result;
            }
            patience.pause(has_moved | self.run_handlers(state));
        }
    }

    /// Makes progress at least once, unless `is_ready` holds already.
    pub fn wait_timeout(&self, timeout: Duration, is_ready: impl Fn(&State) -> bool) -> bool {
        if is_ready(&self.lock()) {
            return true;
        }
        let start = Instant::now();
        self.poll(Effort::Full);
        self.wait(|state| match is_ready(state) {
            true => Some(true),
            false => (start.elapsed() >= timeout).then_some(false),
        })
    }

    fn turn_in_background(&self) -> Pause {
        let mut state = self.lock();
        if mem::take(&mut state.is_polled) {
            return Pause::StandAside;
        }
        let has_moved = state.turn(Effort::Full);
        let needs_polling = state.worker.needs_polling() || state.needs_ticks();
        match has_moved | self.run_handlers(state) {
            true => Pause::None,
            false if needs_polling => Pause::Nap,
            false => Pause::UntilRung,
        }
    }

    pub fn is_closed(&self) -> bool {
        self.closing.get().is_some()
    }

    pub fn close(&self) -> Closing {
        let closing = *self.closing.get_or_init(|| self.lock().close());
        let mut state = self.lock();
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

/// Spins while an answer is likely, and then gives up the core.
#[derive(Default)]
struct Patience {
    polls: u32,
    idle_since: Option<Instant>,
    has_napped: bool,
}

impl Patience {
    fn effort(&mut self) -> Effort {
        match mem::take(&mut self.has_napped) {
            true => Effort::Full,
            false => Effort::Quick,
        }
    }

    fn pause(&mut self, has_moved: bool) {
        if has_moved {
            self.idle_since = None;
        }
        self.polls = self.polls.wrapping_add(1);
        if !self.polls.is_multiple_of(POLLS_PER_YIELD) {
            return std::hint::spin_loop();
        }
        let idle = self.idle_since.get_or_insert_with(Instant::now).elapsed();
        self.has_napped = idle >= SPIN;
        match self.has_napped {
            true => thread::sleep((idle / 8).min(LONGEST_NAP)),
            false => thread::yield_now(),
        }
    }
}

//! The threads that make progress while the program does not: the helper, and the driver of futures.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::task::Waker;
use std::thread;
use std::time::Duration;

use super::progress::Effort;
use super::shared::Shared;
use super::state::State;
use super::waiting::Caller;
use crate::api::error::Error;
use crate::sys::{self, Stack, Thread};
use crate::worker::{Helper, Turn};

/// How long a future that a handler polls makes progress itself, before its executor gets a turn.
const HANDLERS_SLICE: Duration = Duration::from_millis(20);

impl Shared {
    /// The thread keeps this alive until the domain closes.
    pub fn start_helper(self: &Arc<Self>, is_progress_thread: bool) -> Result<(), Error> {
        let (shared, presence) = (Arc::clone(self), self.lock().worker.presence().clone());
        // A waker's panic must not end the thread.
        let turn = move || {
            let turn = AssertUnwindSafe(|| shared.turn_in_background(is_progress_thread));
            panic::catch_unwind(turn).unwrap_or(Turn::Again)
        };
        // The lock's bias needs this, and the first asking can take milliseconds.
        let prepare = || _ = sys::sync::primitives::register_heavy_fence();
        let helper = Helper::start(presence, is_progress_thread, prepare, turn);
        self.lock().helper = Some(helper.map_err(Error::no_thread)?);
        Ok(())
    }

    /// Only a progress thread serves puts and gets, and runs handlers.
    fn turn_in_background(&self, is_progress_thread: bool) -> Turn {
        let mut state = if is_progress_thread {
            self.lock()
        } else {
            self.visit()
        };
        if state.is_closed {
            return Turn::Idle;
        }
        let turn = state.worker.helper_turn(|| self.lock.is_wanted());
        if !is_progress_thread {
            state.settle();
            return turn;
        }
        let (has_moved, needs_ticks) = (state.turn(Effort::Background), state.needs_ticks());
        match (
            has_moved | self.run_handlers(state, Caller::Background),
            turn,
        ) {
            (_, Turn::Interrupted) => turn,
            (true, _) => Turn::Again,
            (false, Turn::Idle) if needs_ticks => Turn::Listening,
            (false, _) => turn,
        }
    }

    /// Says whether the operation is over. If not, `waker` will be woken when it may be.
    ///
    /// It runs no handler, since one could hold up the caller's executor.
    pub fn poll_operation(self: &Arc<Self>, id: usize, waker: &Waker) -> bool {
        let mut kept = Some(waker.clone());
        let mut state = self.lock();
        if state.service.is_in_handler() {
            // This may be the driver's own thread, and only a handler's turns let requests pass.
            drop(state);
            let end = self.wait_timeout(HANDLERS_SLICE, |state| state.end_of(id));
            return end.ok_or_else(|| waker.wake_by_ref()).is_ok();
        }
        let is_over = state.end_of(id).is_some() || {
            state.turn(Effort::Quick);
            state.end_of(id).is_some()
        };
        if !is_over {
            state.set_waker(id, kept.take());
        }
        let has_driver = !state.needs_driver() || self.rouse_driver(&mut state);
        drop(state);
        if !is_over && !has_driver {
            waker.wake_by_ref();
        }
        is_over
    }

    /// Returns false if there is no driver, and none can be started.
    fn rouse_driver(self: &Arc<Self>, state: &mut State) -> bool {
        if let Some(parked) = state.parked_driver.take() {
            parked.unpark();
        }
        if state.driver.is_none() {
            let shared = Arc::clone(self);
            let started = Thread::start("tagmq-driver", Stack::Default, move || shared.drive());
            let warn = |error| tracing::warn!("futures must spin, as {}", Error::no_thread(error));
            state.driver = started.map_err(warn).ok();
        }
        state.driver.is_some()
    }

    /// Waits on behalf of all futures, until the domain closes.
    fn drive(&self) {
        sys::unblock_faults();
        loop {
            let wait = || {
                let is_idle = |state: &mut State| !state.needs_driver();
                let mut state = self.wait_until(Caller::Background, || Duration::MAX, is_idle);
                state.parked_driver = Some(thread::current());
                state.is_closed
            };
            match panic::catch_unwind(AssertUnwindSafe(wait)) {
                Ok(true) => return,
                Ok(false) => thread::park(),
                // A waker's panic must not end the thread.
                Err(_) => {}
            }
        }
    }
}

impl State {
    fn needs_driver(&self) -> bool {
        !self.is_closed && (self.awaited > 0 || self.service.needs_dispatcher())
    }
}

//! Making progress on a caller's thread: polling, waiting, and running handlers.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::launch::Ending;
use super::progress::Effort;
use super::service::{Keeper, ThreadKey};
use super::shared::{Guard, Shared};
use super::state::State;
use crate::worker::{Linger, WaitKind, Waiter};

/// The caller is the program, or a thread of ours that blocks its signals.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    Program,
    Background,
}

impl Shared {
    /// Returns whether anything moved.
    pub fn poll(&self) -> bool {
        let (mut linger, mut has_moved) = (Linger::default(), false);
        loop {
            let mut state = self.lock();
            let has_moved_now = state.turn(Effort::Full);
            let goes_on = linger.next(&mut state.worker, has_moved_now);
            has_moved |= has_moved_now | self.run_handlers(state, Caller::Program);
            if !goes_on {
                return has_moved;
            }
        }
    }

    /// Returns whether any ran. Those that arrive meanwhile wait for the next poll.
    #[inline]
    pub(super) fn run_handlers(&self, state: Guard<'_>, caller: Caller) -> bool {
        match caller {
            _ if !state.service.needs_dispatcher() => false,
            Caller::Program => self.dispatch(state),
            Caller::Background => self.signal_mask.during(|| self.dispatch(state)),
        }
    }

    #[inline(never)]
    fn dispatch<'a>(&'a self, mut state: Guard<'a>) -> bool {
        state.service.dispatcher = Some(ThreadKey::current());
        // Dropping an endpoint runs its handlers, so that must wait until we have finished.
        let (mut last, mut earlier) = (None::<Keeper>, Vec::new());
        let mut outcome = Ok(());
        for _ in 0..state.service.arrivals.len() {
            let Some((keeper, handler, arrival)) = state.service.begin_handler() else {
                break;
            };
            if !last.as_ref().is_some_and(|last| Arc::ptr_eq(last, &keeper)) {
                earlier.extend(last.replace(Arc::clone(&keeper)));
            }
            drop(state);
            outcome = panic::catch_unwind(AssertUnwindSafe(|| handler.run(keeper, arrival)));
            state = self.lock();
            state.service.end_handler();
            if outcome.is_err() {
                break;
            }
        }
        state.service.dispatcher = None;
        state.moves += 1;
        earlier.append(&mut state.service.retiring);
        state.release_held();
        state.settle();
        state.worker.wake_waiters();
        drop(state);
        drop((last, earlier));
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload));
        true
    }

    /// Makes progress until the operation is over.
    pub fn wait(&self, id: usize) -> Ending {
        self.wait_until(Caller::Program, || Duration::MAX, |state| state.take(id))
    }

    /// Makes progress at least once, unless `check` finds something already.
    pub fn wait_timeout<T>(
        &self,
        timeout: Duration,
        mut check: impl FnMut(&mut State) -> Option<T>,
    ) -> Option<T> {
        if let Some(found) = check(&mut self.lock()) {
            return Some(found);
        }
        let start = Instant::now();
        self.poll();
        let time_left = || timeout.saturating_sub(start.elapsed());
        self.wait_until(Caller::Program, time_left, |state| match check(state) {
            None => time_left().is_zero().then_some(None),
            found => Some(found),
        })
    }

    /// Makes progress until something has moved, here or on another thread.
    pub fn wait_for_activity(&self, timeout: Duration) -> bool {
        let before = self.lock().moves;
        let check = |state: &mut State| match state.moves != before {
            true => Some(true),
            false => state.is_closed.then_some(false),
        };
        self.wait_timeout(timeout, check).unwrap_or(false)
    }

    #[inline]
    pub(super) fn wait_until<T>(
        &self,
        caller: Caller,
        time_left: impl Fn() -> Duration,
        mut check: impl FnMut(&mut State) -> Option<T>,
    ) -> T {
        let mut state = self.lock();
        if let Some(found) = check(&mut state) {
            return found;
        }
        let mut waiter = match caller {
            Caller::Program => Waiter::default(),
            Caller::Background => Waiter::new(WaitKind::Background),
        };
        loop {
            let has_moved = state.turn(Effort::Quick);
            let has_handlers = state.service.needs_dispatcher();
            // The check may take a result, which a handler's panic must not then lose.
            if !has_handlers && let Some(found) = check(&mut state) {
                return found;
            }
            let pause = waiter.next(&mut state.worker, has_moved || has_handlers, true);
            if pause.is_none() && !has_handlers && state.leftovers.is_empty() && !self.is_wanted() {
                continue;
            }
            self.run_handlers(state, caller);
            match pause.is_sleep() {
                true => pause.at_most(time_left()).take(),
                false => pause.take(),
            }
            self.give_way();
            state = self.lock();
            if let Some(found) = check(&mut state) {
                return found;
            }
        }
    }
}

//! Making progress on a caller's thread: polling, waiting, and running handlers.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::lock::ThreadKey;
use super::progress::Effort;
use super::service::Keeper;
use super::shared::{Guard, Shared};
use super::state::State;
use crate::worker::{PollLoop, WaitKind, Waiter};

/// The caller is the program, or a thread of ours that blocks its signals.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    Program,
    Background,
}

impl Shared {
    /// Returns whether anything moved.
    pub fn poll(&self) -> bool {
        let (mut polls, mut has_moved) = (PollLoop::default(), false);
        loop {
            let mut state = self.lock();
            let has_moved_now = state.turn(Effort::Full);
            let goes_on = polls.next(&mut state.worker, has_moved_now);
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
            Caller::Background => self.dispatch_in_background(state),
        }
    }

    /// A handler's panic has been printed, and nobody is here to be given it.
    fn dispatch_in_background(&self, mut state: Guard<'_>) -> bool {
        let us = ThreadKey::current();
        state.service.borrower = Some(us);
        let dispatch = AssertUnwindSafe(|| self.signal_mask.during(|| self.dispatch(state)));
        _ = panic::catch_unwind(dispatch);
        self.lock().service.borrower.take_if(|it| *it == us);
        true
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

    /// Makes progress until the operation is over, and returns with the lock. If it also returns
    /// true, the caller must `take_caught`.
    pub fn wait(&self, id: usize) -> (Guard<'_>, bool) {
        let mut is_caught = false;
        let state = self.wait_or_catch(
            Caller::Program,
            || Duration::MAX,
            #[inline(always)]
            |state| state.end_of(id).is_some(),
            #[inline(always)]
            |state| {
                is_caught = state.has_caught(id);
                is_caught
            },
        );
        (state, is_caught)
    }

    /// Lets an operation go on without its request.
    pub fn detach(&self, id: usize) {
        self.act(|state| state.detach(id));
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
        let mut found = None;
        self.wait_until(Caller::Program, time_left, |state| {
            found = check(state);
            found.is_some() || time_left().is_zero()
        });
        found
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

    pub(super) fn wait_until(
        &self,
        caller: Caller,
        time_left: impl Fn() -> Duration,
        is_over: impl FnMut(&mut State) -> bool,
    ) -> Guard<'_> {
        self.wait_or_catch(caller, time_left, is_over, |_| false)
    }

    /// `has_caught` may end the wait in the middle of a turn.
    #[inline(always)]
    fn wait_or_catch(
        &self,
        caller: Caller,
        time_left: impl Fn() -> Duration,
        mut is_over: impl FnMut(&mut State) -> bool,
        mut has_caught: impl FnMut(&mut State) -> bool,
    ) -> Guard<'_> {
        let mut waiter = match caller {
            Caller::Program => Waiter::default(),
            Caller::Background => Waiter::new(WaitKind::Background),
        };
        loop {
            let mut guard = self.lock();
            let state = &mut *guard;
            if is_over(state) {
                return guard;
            }
            // Every wait is over once the domain has closed.
            let has_moved = state.begin_turn(Effort::Quick);
            if has_moved && has_caught(state) {
                return guard;
            }
            let has_moved = state.end_turn(has_moved);
            let has_handlers = state.service.needs_dispatcher();
            if !has_handlers && is_over(state) {
                return guard;
            }
            let pause = waiter.next(&mut state.worker, has_moved || has_handlers, true);
            match has_handlers {
                true => _ = self.run_handlers(guard, caller),
                false => guard.release(),
            }
            match pause.is_sleep() {
                true => pause.at_most(time_left()).take(),
                false => pause.take(),
            }
            self.lock.give_way();
        }
    }
}

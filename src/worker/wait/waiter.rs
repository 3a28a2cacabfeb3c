//! Carries out the waiting policy on a worker, with the real clock and doorbell.

use std::thread;
use std::time::{Duration, Instant};

use super::host::HostRounds;
use super::limits::WaitKind;
use super::policy::{Observation, PollBudget, Step, WaitPolicy};
use crate::engine::Client;
use crate::sys;
use crate::sys::sync::{PresenceHandle, Ticket};
use crate::worker::Worker;

/// One wait that may sleep. After each poll that did not end it, ask what is next.
#[derive(Default)]
pub struct Waiter {
    policy: WaitPolicy,
    ticket: Option<Ticket>,
}

/// What to do before the next poll, once the worker's lock has been let go.
#[must_use]
pub struct Pause(Option<Rest>);

struct Rest {
    presence: PresenceHandle,
    /// `None` only yields.
    sleep: Option<(Ticket, Duration)>,
}

/// One call that must not block, but stays with a large transfer while that moves.
pub struct PollLoop(PollBudget);

impl Waiter {
    #[inline(always)]
    pub fn new(kind: WaitKind) -> Self {
        Self {
            policy: WaitPolicy::new(kind),
            ticket: None,
        }
    }

    /// The caller must poll, and check its condition, between any two calls. `may_sleep` is false
    /// if that condition can come true without the doorbell's being rung.
    #[inline(always)]
    pub fn next<C: Client>(
        &mut self,
        worker: &mut Worker<C>,
        has_moved: bool,
        may_sleep: bool,
    ) -> Pause {
        match self.policy.count_poll(has_moved, &worker.crowding) {
            true => self.decide(worker, may_sleep, false),
            false => Pause(None),
        }
    }

    /// The same for a call that also runs a host's progress, when `rounds` says so.
    #[inline(always)]
    pub fn next_in_host<C: Client>(
        &mut self,
        worker: &mut Worker<C>,
        has_moved: bool,
        rounds: &mut HostRounds,
    ) -> Pause {
        match (self.policy).count_poll(rounds.count_poll(has_moved), &worker.crowding) {
            true => self.decide(worker, rounds.may_sleep(), rounds.is_polled()),
            false => Pause(None),
        }
    }

    /// Whether this call has slept yet.
    pub fn has_slept(&self) -> bool {
        self.policy.has_slept()
    }

    #[inline(never)]
    fn decide<C: Client>(
        &mut self,
        worker: &mut Worker<C>,
        may_sleep: bool,
        is_polled: bool,
    ) -> Pause {
        let now = Instant::now();
        let is_about_to_sleep = may_sleep && self.policy.is_about_to_sleep(now);
        let seen = Observation {
            may_sleep,
            has_rung: (self.ticket).is_some_and(|it| worker.presence().waiters.has_rung(it)),
            unannounced: is_about_to_sleep
                .then(|| worker.prepare_to_sleep(is_polled))
                .flatten(),
            preemptions: sys::preemptions,
        };
        let sleep = match self.policy.next(now, seen, &mut worker.crowding) {
            Step::Spin => return Pause(None),
            Step::Arm => {
                self.ticket = Some(worker.presence().waiters.arm());
                return Pause(None);
            }
            Step::Yield => None,
            Step::Sleep(longest) => self.ticket.map(|ticket| (ticket, longest)),
        };
        let presence = worker.presence().clone();
        Pause(Some(Rest { presence, sleep }))
    }
}

impl Pause {
    pub fn is_sleep(&self) -> bool {
        self.0.as_ref().is_some_and(|rest| rest.sleep.is_some())
    }

    /// For a caller with a deadline of its own.
    pub fn at_most(mut self, time: Duration) -> Self {
        if let Some((_, longest)) = self.0.as_mut().and_then(|rest| rest.sleep.as_mut()) {
            *longest = time.min(*longest);
        }
        self
    }

    #[inline(always)]
    pub fn take(self) {
        if let Some(rest) = self.0 {
            rest.take();
        }
    }
}

impl Rest {
    #[inline(never)]
    fn take(self) {
        self.presence.engaged_in(|| match self.sleep {
            Some((ticket, longest)) => self.presence.waiters.sleep(ticket, Some(longest)),
            None => thread::yield_now(),
        });
    }
}

impl Default for PollLoop {
    #[inline(always)]
    fn default() -> Self {
        Self::new(WaitKind::Test)
    }
}

impl PollLoop {
    #[inline(always)]
    pub fn new(kind: WaitKind) -> Self {
        Self(PollBudget::new(kind))
    }

    /// Whether to poll again, after a poll that did not end the call.
    #[inline(always)]
    pub fn next<C: Client>(&mut self, worker: &mut Worker<C>, has_moved: bool) -> bool {
        (has_moved || self.0.is_started()) && self.decide(worker)
    }

    #[inline(never)]
    fn decide<C: Client>(&mut self, worker: &mut Worker<C>) -> bool {
        worker.has_transfers()
            && (self.0).allows_another(Instant::now(), worker.has_moved_bulk(), &worker.crowding)
    }
}

impl<C: Client> Worker<C> {
    /// Call after each test call. If it returns true, yield between `begin_yield` and `end_yield`.
    #[inline(always)]
    pub fn count_test(&mut self, has_moved: bool) -> bool {
        self.crowding.count_test(has_moved)
    }

    /// Call when the host's progress runs between calls. Returns how many may begin before the next.
    pub fn note_host_run(&mut self, serves_others: bool) -> u32 {
        self.polls_at_host_run = self.presence().heartbeat();
        self.host_interval.next(Instant::now(), serves_others)
    }

    pub fn has_polled_since_host_run(&self) -> bool {
        self.polls_at_host_run != self.presence().heartbeat()
    }

    pub fn begin_yield(&mut self) -> Instant {
        let now = Instant::now();
        if !self.crowding.is_core_shared() {
            self.crowding.begin_probe(now, sys::preemptions);
        }
        now
    }

    pub fn end_yield(&mut self, began: Instant) {
        let now = Instant::now();
        self.crowding.end_yield(now - began, now, sys::preemptions);
    }
}

//! Decides when a blocking call spins, yields or sleeps.

use std::thread;
use std::time::{Duration, Instant};

use super::crowding::Habit;
use crate::engine::Client;
use crate::settings::Wait;
use crate::sys::sync::{PresenceHandle, Ticket};
use crate::worker::Worker;

/// Empty polls between looks at the clock, on a core that is ours alone.
const POLLS_PER_CLOCK: u32 = 64;
/// After this long a wait yields once, to learn whether its core is shared, and then ever less often.
const FIRST_PROBE: Duration = Duration::from_micros(30);
const LONGEST_PROBE_GAP: Duration = Duration::from_micros(500);
/// A wait that has slept already is a long one, and spins no more than this before its next sleep.
const SECOND_SPIN: Duration = Duration::from_micros(200);
/// Longer than any store takes to leave its core. See `Doorbell::ring_unfenced`.
const SETTLING: Duration = Duration::from_micros(5);
const SHORTEST_NAP: Duration = Duration::from_micros(50);
/// Bounds the cost of a missed ring, and the time to notice a dead peer.
const LONGEST_NAP: Duration = Duration::from_millis(100);

/// The state of one blocking call. After each poll that did not end the call, ask it what is next.
#[derive(Default)]
pub struct Waiter {
    empty_polls: u32,
    /// `None` until the wait has lasted long enough to read the clock.
    lull: Option<Lull>,
    has_slept: bool,
}

/// A time in which nothing has moved.
struct Lull {
    start: Instant,
    next_probe: Duration,
    stage: Stage,
}

#[derive(Clone, Copy)]
enum Stage {
    Polling,
    Yielded(Instant),
    Armed(Ticket, Instant),
    Slept(Ticket),
}

/// What to do before the next poll, once the worker's lock has been let go.
#[must_use]
pub struct Pause(Option<Rest>);

struct Rest {
    presence: PresenceHandle,
    /// `None` only yields.
    sleep: Option<(Ticket, Duration)>,
}

impl Waiter {
    /// The caller must poll, and check its condition, between any two calls. `may_sleep` is false
    /// if that condition can come true without the doorbell's being rung.
    #[inline(always)]
    pub fn next<C: Client>(
        &mut self,
        worker: &mut Worker<C>,
        has_moved: bool,
        may_sleep: bool,
    ) -> Pause {
        if has_moved {
            (self.empty_polls, self.lull) = (0, None);
            return Pause(None);
        }
        self.empty_polls = self.empty_polls.wrapping_add(1);
        if worker.crowding.may_spin() && !self.empty_polls.is_multiple_of(POLLS_PER_CLOCK) {
            return Pause(None);
        }
        self.decide(worker, may_sleep)
    }

    /// Whether this call has slept yet.
    pub fn has_slept(&self) -> bool {
        self.has_slept
    }

    #[inline(never)]
    fn decide<C: Client>(&mut self, worker: &mut Worker<C>, may_sleep: bool) -> Pause {
        let now = Instant::now();
        let lull = self.lull.get_or_insert(Lull {
            start: now,
            next_probe: FIRST_PROBE,
            stage: Stage::Polling,
        });
        let idle = now - lull.start;
        let wait = worker.settings().wait;
        let may_sleep = may_sleep && wait != Wait::Spin;
        let stage = std::mem::replace(&mut lull.stage, Stage::Polling);
        match stage {
            Stage::Yielded(at) => worker.crowding.note_yield(now - at, now),
            Stage::Armed(ticket, at) if may_sleep && now - at < SETTLING => {
                lull.stage = Stage::Armed(ticket, at);
                return self.poll_once();
            }
            Stage::Armed(ticket, _) if may_sleep => {
                if let Some(longest) = worker.prepare_to_sleep(idle) {
                    (lull.stage, self.has_slept) = (Stage::Slept(ticket), true);
                    let longest = longest.clamp(SHORTEST_NAP, LONGEST_NAP);
                    return self.rest(worker, Some((ticket, longest)));
                }
            }
            // Whoever rang may have something for another of the caller's sources of progress.
            Stage::Slept(ticket) if worker.presence().waiters.has_rung(ticket) => {
                self.lull = None;
                return Pause(None);
            }
            _ => {}
        }
        let Habit { spin, yields } = worker.crowding.habit(now, may_sleep);
        let spin = match (wait, self.has_slept) {
            (Wait::Sleep, _) => Duration::ZERO,
            (_, true) => spin.min(SECOND_SPIN),
            _ => spin,
        };
        if may_sleep && idle >= spin && !matches!(stage, Stage::Armed(..)) {
            lull.stage = Stage::Armed(worker.presence().waiters.arm(), now);
            return self.poll_once();
        }
        if !yields && idle < lull.next_probe {
            return Pause(None);
        }
        if !yields {
            lull.next_probe = idle + idle.min(LONGEST_PROBE_GAP);
            worker.crowding.begin_probe(now);
        }
        lull.stage = Stage::Yielded(now);
        self.rest(worker, None)
    }

    /// Has `decide` called again after the very next poll.
    fn poll_once(&mut self) -> Pause {
        self.empty_polls = POLLS_PER_CLOCK - 1;
        Pause(None)
    }

    fn rest<C: Client>(&mut self, worker: &Worker<C>, sleep: Option<(Ticket, Duration)>) -> Pause {
        self.empty_polls = POLLS_PER_CLOCK - 1;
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

//! Decides when a wait spins, yields or sleeps, from the time and an observation.

use std::time::{Duration, Instant};

use super::crowding::{Crowding, Habit};
use super::limits::WaitKind;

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
/// The longest sleep while something must be polled to find anything.
const POLLED_NAP: Duration = Duration::from_millis(1);

/// What a wait does before its next poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Spin,
    Yield,
    /// Arm the doorbell, and poll on.
    Arm,
    /// Sleep for at most this long, unless the doorbell has rung since it was armed.
    Sleep(Duration),
}

/// What a wait sees after a poll that found nothing.
pub struct Observation<F> {
    /// False if the wait can end without the doorbell's being rung.
    pub may_sleep: bool,
    /// Whether the doorbell has rung since it was last armed.
    pub has_rung: bool,
    /// Needed only when [`WaitPolicy::is_about_to_sleep`]. `None` then means that work is at hand.
    pub unannounced: Option<Unannounced>,
    /// Counts the times that this thread has lost its core, which takes a system call.
    pub preemptions: F,
}

/// What may need a poll without the doorbell's being rung.
#[derive(Clone, Copy, Debug, Default)]
pub struct Unannounced {
    /// The time until a peer that holds us up must be woken again.
    pub next_wake: Option<Duration>,
    /// A matched message is on its way, or a send is waiting to leave.
    pub has_transfers: bool,
    /// Something has no wait object, or has work that only polling moves.
    pub is_polled: bool,
}

/// The state of one wait that may sleep.
#[derive(Default)]
pub struct WaitPolicy {
    kind: WaitKind,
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
    Armed(Instant),
    Slept,
}

impl WaitPolicy {
    #[inline(always)]
    pub fn new(kind: WaitKind) -> Self {
        Self {
            kind,
            ..Self::default()
        }
    }

    /// Call after each poll that did not end the wait. Returns whether to call `next`, which needs
    /// the clock. Otherwise the step is to spin.
    #[inline(always)]
    pub fn count_poll(&mut self, has_moved: bool, crowding: &Crowding) -> bool {
        if has_moved {
            (self.empty_polls, self.lull) = (0, None);
            return false;
        }
        self.empty_polls = self.empty_polls.wrapping_add(1);
        !crowding.may_spin() || self.empty_polls.is_multiple_of(POLLS_PER_CLOCK)
    }

    pub fn has_slept(&self) -> bool {
        self.has_slept
    }

    /// Whether it has polled for long enough since arming to have seen any sender that missed that.
    pub fn is_about_to_sleep(&self, now: Instant) -> bool {
        let stage = self.lull.as_ref().map(|lull| lull.stage);
        matches!(stage, Some(Stage::Armed(at)) if now - at >= SETTLING)
    }

    pub fn next(
        &mut self,
        now: Instant,
        seen: Observation<impl FnOnce() -> u64 + Copy>,
        crowding: &mut Crowding,
    ) -> Step {
        let lull = self.lull.get_or_insert(Lull {
            start: now,
            next_probe: FIRST_PROBE,
            stage: Stage::Polling,
        });
        let (idle, limits) = (now - lull.start, self.kind.limits());
        let may_sleep = seen.may_sleep && (self.kind != WaitKind::Blocking || crowding.may_sleep());
        let stage = std::mem::replace(&mut lull.stage, Stage::Polling);
        match (stage, seen.unannounced) {
            (Stage::Yielded(at), _) => crowding.end_yield(now - at, now, seen.preemptions),
            (Stage::Armed(at), _) if may_sleep && now - at < SETTLING => {
                lull.stage = stage;
                return self.then_decide(Step::Spin);
            }
            (Stage::Armed(_), Some(work)) if may_sleep => {
                (lull.stage, self.has_slept) = (Stage::Slept, true);
                let nap = work.longest_nap(idle).clamp(SHORTEST_NAP, limits.nap);
                return self.then_decide(Step::Sleep(nap));
            }
            // Whoever rang may have something for another of the caller's sources of progress.
            (Stage::Slept, _) if seen.has_rung => {
                self.lull = None;
                return Step::Spin;
            }
            _ => {}
        }
        let Habit { spin, yields } = crowding.habit(now, may_sleep);
        let spin = spin.min(limits.spin);
        let spin = if self.has_slept {
            spin.min(SECOND_SPIN)
        } else {
            spin
        };
        if may_sleep && idle >= spin && !matches!(stage, Stage::Armed(_)) {
            lull.stage = Stage::Armed(now);
            return self.then_decide(Step::Arm);
        }
        if !yields && idle < lull.next_probe {
            return Step::Spin;
        }
        if !yields {
            lull.next_probe = idle + idle.min(LONGEST_PROBE_GAP);
            crowding.begin_probe(now, seen.preemptions);
        }
        lull.stage = Stage::Yielded(now);
        self.then_decide(Step::Yield)
    }

    /// Has `next` called again after the very next poll.
    fn then_decide(&mut self, step: Step) -> Step {
        self.empty_polls = POLLS_PER_CLOCK - 1;
        step
    }
}

impl Unannounced {
    /// Naps grow with the time for which nothing has moved, so they add only a share to any wait.
    fn longest_nap(self, idle: Duration) -> Duration {
        let transfers = self.has_transfers.then_some(idle);
        let polled = self.is_polled.then(|| (idle / 8).min(POLLED_NAP));
        let all = [self.next_wake, transfers, polled].into_iter().flatten();
        all.min().unwrap_or(Duration::MAX)
    }
}

/// The state of one call that returns rather than sleep.
pub struct PollBudget {
    kind: WaitKind,
    /// When it first found a transfer, and when payload last moved.
    times: Option<(Instant, Instant)>,
}

impl PollBudget {
    #[inline(always)]
    pub fn new(kind: WaitKind) -> Self {
        Self { kind, times: None }
    }

    /// Whether `allows_another` has been asked yet.
    #[inline(always)]
    pub fn is_started(&self) -> bool {
        self.times.is_some()
    }

    /// Whether to poll again, while a transfer is unfinished.
    pub fn allows_another(
        &mut self,
        now: Instant,
        has_moved_bulk: bool,
        crowding: &Crowding,
    ) -> bool {
        let limits = self.kind.limits();
        let (start, last_moved) = self.times.get_or_insert((now, now));
        if has_moved_bulk {
            *last_moved = now;
        }
        // A short pause is taken for a gap within one transfer.
        let is_gap = crowding.may_spin() && now - *last_moved < limits.spin;
        (has_moved_bulk || is_gap) && now - *start < limits.call
    }
}

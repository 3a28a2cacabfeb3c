//! When a wait has lasted long enough to look for a deadlock, or to count as a stall.

use std::time::Duration;

use super::host::Policy;
use super::note::Reason;

/// A blocked rank first checks after between one and two times this, and then ever less often.
const FIRST_CHASE: Duration = Duration::from_millis(1500);
const RAREST_CHASE: Duration = Duration::from_secs(600);
/// Time spent outside MPI, or stopped, is not waiting.
const LONGEST_GAP: Duration = Duration::from_millis(500);
/// Near the end of an allocation, a wait this long counts as a stall.
const LAST_STALL: Duration = Duration::from_secs(10);
/// An alarm that has had no result by then is raised again.
const ALARM_PATIENCE: Duration = Duration::from_secs(10);

/// A `Quiet` is a stretch of waiting in which the rank's stamp has not changed.
#[derive(Default)]
pub struct Quiet {
    stamp: Option<u64>,
    last_turn: Duration,
    length: Duration,
    /// The length at which to chase next.
    next_chase: Duration,
    /// When this rank, or one that it waits for, was last known to be able to act.
    pub life: Duration,
    is_stall_known: bool,
    /// The length at which to ask again whether the whole job has stalled.
    next_stall: Duration,
}

impl Quiet {
    /// `share` is from 0 to 1, and puts off the first chase.
    pub fn new(now: Duration, stamp: u64, share: f64) -> Self {
        Self {
            stamp: Some(stamp),
            last_turn: now,
            next_chase: FIRST_CHASE.mul_f64(1.0 + share),
            life: now,
            ..Self::default()
        }
    }

    pub fn is_for(&self, stamp: u64) -> bool {
        self.stamp == Some(stamp)
    }

    /// Returns the new length.
    pub fn extend(&mut self, now: Duration) -> Duration {
        self.length += (now - std::mem::replace(&mut self.last_turn, now)).min(LONGEST_GAP);
        self.length
    }

    /// Whether a chase is due, which the caller must then start.
    pub fn take_chase(&mut self) -> bool {
        let is_due = self.length >= self.next_chase;
        if is_due {
            self.next_chase = self.length + self.length.min(RAREST_CHASE);
        }
        is_due
    }

    pub fn hasten_chase(&mut self) {
        self.next_chase = self.next_chase.min(FIRST_CHASE);
    }

    /// Why to raise an alarm now, if at all. `is_told` says that a deadlock has been reported.
    pub fn stall(&mut self, now: Duration, policy: &Policy, is_told: bool) -> Option<Reason> {
        let is_past_limit = policy.stall_limit.is_some_and(|it| self.length >= it);
        let is_last = policy.last_minute.contains(&now) && self.length >= LAST_STALL;
        let reason = if (is_past_limit || is_last) && !self.is_stall_known && !is_told {
            Reason::Stall
        } else if is_past_limit && policy.aborts_stall && self.length >= self.next_stall {
            Reason::LongStall
        } else {
            return None;
        };
        self.put_off_stall(ALARM_PATIENCE);
        Some(reason)
    }

    /// This stall has been dealt with, and can end the job no sooner than after `rest`.
    pub fn put_off_stall(&mut self, rest: Duration) {
        (self.is_stall_known, self.next_stall) = (true, self.length + rest);
    }
}

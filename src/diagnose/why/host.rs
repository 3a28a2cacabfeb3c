//! What a rank gives its agent: a view of itself, and the user's wishes.

use std::ops::Range;
use std::time::Duration;

use super::analysis::{Finding, Verdict};
use super::note::{Reason, WaitsFor};
use super::ranks::Rank;
use super::state::RankState;
use super::survey::{Absence, Survey};

/// A `Host` is what an agent needs from its rank.
pub trait Host {
    fn state(&mut self) -> RankState;

    /// The same as the state's.
    fn stamp(&self) -> u64;

    /// The same as `WaitsFor::from(&state)`, which a host may find more cheaply.
    fn waits_for(&mut self) -> WaitsFor {
        WaitsFor::from(&self.state())
    }

    /// Notes to one rank arrive in order, or not at all.
    fn send(&mut self, to: Rank, note: Vec<u8>);

    /// What to say of a rank if it does not answer.
    fn absence(&self, rank: Rank) -> (Absence, String);

    /// Tells the user, unasked.
    fn report(&mut self, survey: &Survey, finding: &Finding, sequel: Sequel);
}

/// A `Policy` says when an agent speaks unasked, and when it ends the job.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub seeks_deadlock: bool,
    pub aborts_deadlock: bool,
    pub stall_limit: Option<Duration>,
    /// Once no rank at all has moved for the limit.
    pub aborts_stall: bool,
    /// The time around the end of the job's allocation.
    pub last_minute: Range<Duration>,
}

/// A `Sequel` is what follows a report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sequel {
    Nothing,
    AbortDeadlock,
    AbortStall,
    /// The scheduler is about to end the job.
    TimeLimit,
}

/// `Idle` says how the program's thread is waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Idle {
    Blocked,
    /// It is blocked in a loop of Open MPI's own, and tells us only ten times a second.
    Spinning,
    Polling,
    Finalizing,
}

impl Policy {
    /// `None` if there is nothing to tell the user. `stillness` is how long no rank has moved, and
    /// `is_told` whether a deadlock has been reported already.
    pub(super) fn sequel(
        &self,
        now: Duration,
        verdict: Verdict,
        reason: Reason,
        stillness: Duration,
        is_told: bool,
    ) -> Option<Sequel> {
        let fatal_limit = self.stall_limit.filter(|_| self.aborts_stall);
        let is_last_minute = self.last_minute.contains(&now);
        match verdict {
            Verdict::Deadlock if self.aborts_deadlock && !is_told => Some(Sequel::AbortDeadlock),
            _ if fatal_limit.is_some_and(|limit| stillness >= limit) => Some(Sequel::AbortStall),
            _ if is_told => None,
            Verdict::Deadlock => Some(Sequel::Nothing),
            Verdict::Waiting if reason != Reason::Stall => None,
            Verdict::Waiting if is_last_minute => Some(Sequel::TimeLimit),
            // The job is about to be ended, with the same words.
            _ if fatal_limit.is_some_and(|limit| stillness >= limit / 2) => None,
            Verdict::Waiting => Some(Sequel::Nothing),
            Verdict::Running => None,
        }
    }
}

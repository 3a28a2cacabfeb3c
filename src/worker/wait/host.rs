//! Decides when to run the progress of a host library, such as Open MPI, whose own operations move
//! only then. It runs at a bounded interval whether we are busy, waiting or asleep.

use std::time::{Duration, Instant};

/// Our own poll is much shorter than the host's progress, which runs once in this many.
const POLLS_PER_ROUND: u32 = 16;
/// A nonblocking collective takes one round to see that a step is over, and may need another to
/// start the next. It yields, and any wait sleeps, only after this many in which nothing moved.
const QUIET_ROUNDS: u32 = 2;
/// More steps than `MPI_Comm_idup` takes without a message.
const LONGEST_SCHEDULE: u32 = 64;

/// Calls that need not wait run the host's progress about this often.
const INTERVAL: Duration = Duration::from_micros(200);
/// Bounds the delay when the program's calls suddenly grow rare.
const MOST_CALLS: u32 = 64;
/// Other ranks' one-sided calls wait for each run.
const MOST_CALLS_WHILE_SERVING: u32 = 8;

/// What ends a wait. Each kind needs more of the host's progress than the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WaitSource {
    /// Our own poll, or a ring of the doorbell.
    Engine,
    /// The host's progress, which is driven by our messages if there are any.
    Collective,
    /// The same, but it also takes steps without any message.
    Schedule,
    /// The host's progress, at any time.
    Foreign,
}

/// What the host has under way, beside what is awaited.
pub struct HostWork<F> {
    /// Other ranks may need this one to poll, as for a window, and cannot ring it.
    pub serves_others: bool,
    /// Something, such as file I/O, moves on only in its progress, and nothing rings when it could.
    pub has_background_work: bool,
    /// Whether it has a request with our engine. A collective without one uses another library.
    pub has_operations: F,
}

/// The host's share of one blocking call. A round is one run of its progress.
#[derive(Default)]
pub struct HostRounds {
    /// Finding it is put off, as many waits end first.
    source: Option<WaitSource>,
    /// Before the next round.
    polls_left: u32,
    quiet_rounds: u32,
    may_sleep: bool,
    is_polled: bool,
}

impl HostRounds {
    /// Call after each poll. Returns whether the wait must behave as if something had moved.
    #[inline(always)]
    pub fn count_poll(&mut self, has_moved: bool) -> bool {
        if has_moved {
            (self.quiet_rounds, self.may_sleep) = (0, false);
        }
        match self.source {
            None => true,
            Some(WaitSource::Collective | WaitSource::Schedule) => self.quiet_rounds < QUIET_ROUNDS,
            Some(_) => has_moved,
        }
    }

    #[inline(always)]
    pub fn may_sleep(&self) -> bool {
        self.may_sleep
    }

    /// Whether the host has work that nothing rings for, so that naps must be brief.
    #[inline(always)]
    pub fn is_polled(&self) -> bool {
        self.is_polled
    }

    /// Call after each spin, yield or sleep. Returns whether to call `begin_round`.
    #[inline(always)]
    pub fn is_round_due(&mut self, has_slept: bool) -> bool {
        let is_due = self.polls_left == 0 || has_slept;
        self.polls_left = self.polls_left.wrapping_sub(1);
        is_due
    }

    /// Returns whether to run the host's progress now.
    #[inline(always)]
    pub fn begin_round(
        &mut self,
        source: impl FnOnce() -> WaitSource,
        work: HostWork<impl Fn() -> bool>,
    ) -> bool {
        let is_first = self.source.is_none();
        let source = *self.source.get_or_insert_with(source);
        let must_poll = source == WaitSource::Foreign || work.serves_others;
        let is_urgent = must_poll || source != WaitSource::Engine;
        self.polls_left = if is_urgent { 0 } else { POLLS_PER_ROUND };
        if is_first && !is_urgent {
            return false;
        }
        self.quiet_rounds = self.quiet_rounds.saturating_add(1);
        self.may_sleep = self.quiet_rounds >= QUIET_ROUNDS
            && !must_poll
            && (source != WaitSource::Collective || (work.has_operations)());
        self.is_polled = work.has_background_work
            || source == WaitSource::Schedule
                && (self.quiet_rounds < LONGEST_SCHEDULE || !(work.has_operations)());
        true
    }
}

/// The spacing of the host's progress among calls that end without waiting, and so would never
/// run it. It counts calls, since reading the clock would cost each of them too much.
#[derive(Default)]
pub struct HostInterval {
    /// When it last ran, and how many calls were then allowed.
    last: Option<(Instant, u32)>,
}

impl HostInterval {
    /// Call at each run. Returns how many calls may begin before the next, this one included.
    pub fn next(&mut self, now: Instant, serves_others: bool) -> u32 {
        let most = if serves_others {
            MOST_CALLS_WHILE_SERVING
        } else {
            MOST_CALLS
        };
        let fitting = self.last.map_or(1, |(at, calls)| {
            u64::from(calls) * INTERVAL.as_nanos() as u64 / ((now - at).as_nanos() as u64).max(1)
        });
        let calls = fitting.clamp(1, most.into()) as u32;
        self.last = Some((now, calls));
        calls
    }
}

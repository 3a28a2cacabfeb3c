//! When to do what is too dear for every poll: reading the clock, and polling an idle network.

use std::time::Duration;

/// Few enough that a program which polls rarely still notices a dead peer in good time.
const POLLS_PER_CLOCK: u32 = 4;
const UPKEEP_INTERVAL: Duration = Duration::from_millis(100);

/// A network that has done nothing for this many of its polls is idle.
const WARM_POLLS: u32 = 256;
/// After this many empty polls, the program is not in a quick exchange with a local peer.
const LOCAL_PAUSE: u32 = 1024;

pub struct Pace {
    countdown: u32,
    now: Duration,
    next_upkeep: Duration,
    warmth: u32,
    empty_polls: u32,
    has_clock_moved: bool,
}

impl Pace {
    pub fn new() -> Self {
        Self {
            countdown: POLLS_PER_CLOCK,
            now: coarse_now(),
            next_upkeep: Duration::ZERO,
            warmth: WARM_POLLS,
            empty_polls: 0,
            has_clock_moved: false,
        }
    }

    /// Counts a poll, and says whether `is_upkeep_due` should be asked.
    #[inline(always)]
    pub fn count_poll(&mut self) -> bool {
        self.countdown = self.countdown.wrapping_sub(1);
        self.countdown.is_multiple_of(POLLS_PER_CLOCK)
    }

    /// As of the last `is_upkeep_due`.
    pub fn now(&self) -> Duration {
        self.now
    }

    pub fn is_upkeep_due(&mut self) -> bool {
        let now = coarse_now();
        self.has_clock_moved |= now != self.now;
        self.now = now;
        let is_due = now >= self.next_upkeep;
        if is_due {
            self.next_upkeep = now + UPKEEP_INTERVAL;
        }
        is_due
    }

    /// A network's poll may be a system call, several times the cost of a local message. An idle
    /// one waits for a pause in local traffic, or for the clock's next step, some milliseconds on.
    #[inline]
    pub fn is_network_due(&mut self, was_local_busy: bool, was_used: bool) -> bool {
        self.empty_polls = if was_local_busy {
            0
        } else {
            self.empty_polls.saturating_add(1)
        };
        if was_used {
            self.warmth = WARM_POLLS;
        }
        self.warmth > 0 || self.empty_polls > LOCAL_PAUSE || self.has_clock_moved
    }

    #[inline]
    pub fn note_network_poll(&mut self, was_active: bool) {
        self.has_clock_moved = false;
        self.warmth = if was_active {
            WARM_POLLS
        } else {
            self.warmth.saturating_sub(1)
        };
    }
}

/// Several times cheaper than `Instant::now`.
fn coarse_now() -> Duration {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse);
    Duration::new(now.tv_sec as u64, now.tv_nsec as u32)
}

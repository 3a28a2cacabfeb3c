//! When to do what is too dear for every poll: reading the clock, and polling an idle network.

use std::time::Duration;

use rustix::time::Timespec;

/// Few enough that a program which polls rarely still notices a dead peer in good time.
const POLLS_PER_CLOCK: u32 = 4;
const UPKEEP_INTERVAL: Duration = Duration::from_millis(100);

/// A network that has done nothing for this many of its polls is idle.
const WARM_POLLS: u32 = 256;
/// After this many empty polls, the program is not in a quick exchange with a local peer.
const LOCAL_PAUSE: u32 = 1024;

/// After this many empty polls we look for local peers that hold us up, and then ever less often.
const FIRST_LOOK: u32 = 128;
const RAREST_LOOK: u32 = 4096;

/// The duties whose time has come.
pub struct Due {
    pub wakes_peers: bool,
    pub upkeep: bool,
}

/// What a worker's polls remember of the time, and of which transports are busy.
pub struct Pace {
    /// The count of polls when something last moved.
    moved_at: u32,
    now: Timespec,
    next_upkeep: Duration,
    warmth: u32,
    empty_polls: u32,
    has_clock_moved: bool,
}

impl Pace {
    pub fn new() -> Self {
        Self {
            moved_at: 0,
            now: Timespec::default(),
            next_upkeep: Duration::ZERO,
            warmth: WARM_POLLS,
            empty_polls: 0,
            has_clock_moved: false,
        }
    }

    /// Given the count of polls, says whether to call `on_clock`.
    #[inline(always)]
    pub fn is_clock_due(&mut self, polls: u32, has_moved: bool) -> bool {
        if has_moved {
            self.moved_at = polls;
        }
        polls.is_multiple_of(POLLS_PER_CLOCK)
    }

    /// `now` comes from a clock that moves in steps of some milliseconds.
    #[inline]
    pub fn on_clock(&mut self, now: Timespec, polls: u32) -> Due {
        if now == self.now {
            let idle = polls.wrapping_sub(self.moved_at) / POLLS_PER_CLOCK * POLLS_PER_CLOCK;
            let is_lull = || idle.is_power_of_two() || idle.is_multiple_of(RAREST_LOOK);
            let wakes_peers = idle >= FIRST_LOOK && is_lull();
            return Due {
                wakes_peers,
                upkeep: false,
            };
        }
        (self.now, self.has_clock_moved) = (now, true);
        let upkeep = self.now() >= self.next_upkeep;
        if upkeep {
            self.next_upkeep = self.now() + UPKEEP_INTERVAL;
        }
        // This serves a program that polls rarely, or is always busy with other peers.
        Due {
            wakes_peers: true,
            upkeep,
        }
    }

    /// The time since boot, as of the last `on_clock`.
    pub fn now(&self) -> Duration {
        Duration::new(self.now.tv_sec as u64, self.now.tv_nsec as u32)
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

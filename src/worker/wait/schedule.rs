//! Decides when the helper takes a turn, and how long it sleeps in between.

use std::time::{Duration, Instant};

use super::limits::WaitKind;

const SHORTEST_NAP: Duration = Duration::from_micros(20);
/// The longest nap while a network needs polling.
const BUSY_NAP: Duration = Duration::from_millis(2);
/// The nap after a turn that moved something. It doubles from there.
const FIRST_NAP: Duration = Duration::from_millis(1);

/// How one of the helper's turns ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// Something moved, and more is likely to.
    Again,
    /// The program wanted the lock.
    Interrupted,
    /// Something needs polling that no peer will ring for.
    Unfinished,
    /// There are network peers, whose messages come unannounced.
    Listening,
    Idle,
}

/// What the helper sees when it wakes.
#[derive(Clone, Copy, Debug)]
pub struct Awakening {
    /// Whether its doorbell has rung.
    pub was_rung: bool,
    /// Whether the program has polled meanwhile, or is about to.
    pub is_program_polling: bool,
}

/// The state of the helper's waiting.
pub struct HelperSchedule {
    /// Whether every record wakes it, rather than only a peer that waits.
    is_progress_thread: bool,
    last: Turn,
    back_off: Duration,
    moved_at: Instant,
}

impl Awakening {
    pub fn needs_turn(self) -> bool {
        self.was_rung || !self.is_program_polling
    }
}

impl HelperSchedule {
    pub fn new(now: Instant, is_progress_thread: bool) -> Self {
        Self {
            is_progress_thread,
            last: Turn::Idle,
            back_off: FIRST_NAP,
            moved_at: now,
        }
    }

    /// Returns the longest nap, or `None` to sleep until rung. `turn` is that of this awakening,
    /// if it needed one.
    pub fn next(&mut self, now: Instant, seen: Awakening, turn: Option<Turn>) -> Option<Duration> {
        let (is_alone, longest) = (!seen.is_program_polling, WaitKind::Helper.limits().nap);
        self.last = turn.unwrap_or(self.last);
        if seen.was_rung || is_alone && matches!(self.last, Turn::Again | Turn::Interrupted) {
            (self.back_off, self.moved_at) = (FIRST_NAP, now);
        }
        let nap = match self.last {
            Turn::Again if seen.needs_turn() => Some(Duration::ZERO),
            Turn::Unfinished | Turn::Interrupted if is_alone => {
                Some(((now - self.moved_at) / 4).clamp(SHORTEST_NAP, BUSY_NAP))
            }
            // Its bound covers a sender that did not see the doorbell armed.
            Turn::Idle if self.is_progress_thread && is_alone => Some(longest),
            _ if self.is_progress_thread => Some(FIRST_NAP),
            Turn::Idle => None,
            _ => Some(self.back_off),
        };
        self.back_off = (2 * self.back_off).min(longest);
        nap
    }
}

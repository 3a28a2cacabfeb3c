//! Decides how long a call that must not block stays with a transfer that is moving.

use std::time::{Duration, Instant};

use crate::engine::Client;
use crate::worker::Worker;

/// A test call ends after this long, however much is still moving.
const LONGEST_TEST: Duration = Duration::from_millis(20);

/// The state of one test call. A program may test rarely, so a call that finds a large transfer
/// moving stays with it rather than take one bufferful.
pub struct Linger {
    /// A shorter pause is taken for a gap within one transfer.
    gap: Duration,
    /// When it began to linger, and when payload last moved.
    times: Option<(Instant, Instant)>,
}

impl Default for Linger {
    #[inline(always)]
    fn default() -> Self {
        let gap = Duration::from_micros(100);
        Self { gap, times: None }
    }
}

impl Linger {
    /// The helper takes its time from a program that computes.
    pub fn for_helper() -> Self {
        let gap = Duration::from_micros(20);
        Self { gap, times: None }
    }

    /// Whether to poll again, after a poll that did not end the call.
    #[inline(always)]
    pub fn next<C: Client>(&mut self, worker: &mut Worker<C>, has_moved: bool) -> bool {
        (has_moved || self.times.is_some()) && self.decide(worker)
    }

    #[inline(never)]
    fn decide<C: Client>(&mut self, worker: &mut Worker<C>) -> bool {
        if !worker.has_transfers() {
            return false;
        }
        let (now, has_moved) = (Instant::now(), worker.has_moved_bulk());
        let (start, last_moved) = self.times.get_or_insert((now, now));
        if has_moved {
            *last_moved = now;
        }
        let is_gap = worker.crowding.may_spin() && now - *last_moved < self.gap;
        (has_moved || is_gap) && now - *start < LONGEST_TEST
    }
}

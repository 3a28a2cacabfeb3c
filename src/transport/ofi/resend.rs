//! Keeps the helper polling after an inject that the provider may have to send again.
//!
//! `efa` and others resend from the sender's progress when the receiver was not ready, and report
//! nothing. So for a while an inject counts as unfinished work.

use rustix::time::{ClockId, clock_gettime};

/// How long after the last inject a resend is looked for, in milliseconds.
const VIGIL: u64 = 20;

/// The time of the latest inject that the helper was told of, on a clock that ticks every few
/// milliseconds.
#[derive(Default)]
pub struct Resends {
    told_at: Option<u64>,
}

impl Resends {
    /// The short cut past the request tells the helper nothing, so the first inject of each tick
    /// must go the long way.
    #[inline]
    pub fn is_helper_told(&self, now: u64) -> bool {
        self.told_at == Some(now)
    }

    #[inline]
    pub fn note_inject(&mut self, now: u64) {
        self.told_at = Some(now);
    }

    pub fn are_possible(&self, now: u64) -> bool {
        self.told_at.is_some_and(|at| now < at + VIGIL)
    }
}

#[inline]
pub fn now() -> u64 {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

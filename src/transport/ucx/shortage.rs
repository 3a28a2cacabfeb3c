//! Notices when UCX has run short of something. It fails no call for that, and would wait for ever.

use std::time::{Duration, Instant};

use super::log::Shortage;
use super::tuning::RAISE_LOCKED;
use crate::transport::Fault;

/// A pool that cannot grow may have enough already, so only a standstill this long is fatal.
const STANDSTILL: Duration = Duration::from_secs(5);

/// The shortages that UCX has logged so far, and how long traffic has stood since.
pub struct Shortages {
    descriptors: usize,
    buffers: usize,
    short_since: Option<Instant>,
}

impl Shortages {
    pub fn new() -> Self {
        Self {
            descriptors: Shortage::Descriptors.count(),
            buffers: Shortage::Buffers.count(),
            short_since: None,
        }
    }

    /// Call after each poll, saying whether traffic moved and whether any is waiting.
    #[inline]
    pub fn check(&mut self, has_moved: bool, is_waiting: bool) -> Result<(), Fault> {
        let is_unchanged = self.descriptors == Shortage::Descriptors.count()
            && self.buffers == Shortage::Buffers.count();
        match is_unchanged && self.short_since.is_none() {
            true => Ok(()),
            false => self.judge(has_moved, is_waiting),
        }
    }

    #[cold]
    fn judge(&mut self, has_moved: bool, is_waiting: bool) -> Result<(), Fault> {
        let before = std::mem::replace(self, Self::new());
        if self.descriptors != before.descriptors {
            return Err(Fault::new(
                "this rank has no file descriptor left for a UCX connection",
                "raise ulimit -n, or close files",
            ));
        }
        let is_short =
            self.buffers != before.buffers || (is_waiting && before.short_since.is_some());
        if !is_short || has_moved {
            return Ok(());
        }
        let since = before.short_since.unwrap_or_else(Instant::now);
        if since.elapsed() < STANDSTILL {
            self.short_since = Some(since);
            return Ok(());
        }
        Err(Fault::new(
            "UCX cannot allocate or lock the memory for its buffers on this rank",
            RAISE_LOCKED,
        ))
    }
}

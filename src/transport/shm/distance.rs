//! Tells whether a peer's core shares our last-level cache, by timing one cache miss now and then.
//!
//! Nothing else can: ranks may be unbound, and a virtual machine neither shows its real topology
//! nor keeps it. Between two dies of an EPYC, payload moves twice as fast through memory as from
//! cache to cache. Within one die it is the other way round.

use std::time::{Duration, Instant};

/// A line that the peer has just written took about 30 ns within a die, and 130 ns between two.
const FAR: Duration = Duration::from_nanos(80);

/// Delays only ever add, so it takes a run of slow samples to prove distance.
const PROOF: u8 = 4;

/// The recent timings of cache misses to one peer.
pub struct Distance {
    is_measured: bool,
    last_seen: u64,
    slow_samples: u8,
}

impl Distance {
    pub fn new(is_measured: bool) -> Self {
        Self {
            is_measured,
            last_seen: 0,
            slow_samples: 0,
        }
    }

    #[inline(always)]
    pub fn is_far(&self) -> bool {
        self.slow_samples >= PROOF
    }

    /// `read` loads a counter that the peer writes. Only if that has changed was the load a miss.
    pub fn sample(&mut self, read: impl FnOnce() -> u64) -> u64 {
        if !self.is_measured {
            return read();
        }
        let (first, second) = (Instant::now(), Instant::now());
        let value = read();
        let miss = second.elapsed().saturating_sub(second - first);
        if std::mem::replace(&mut self.last_seen, value) != value {
            self.record(miss);
        }
        value
    }

    fn record(&mut self, miss: Duration) {
        self.slow_samples = match miss >= FAR {
            true => (self.slow_samples + 1).min(2 * PROOF),
            false => self.slow_samples / 2,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_odd_sample_changes_nothing_and_a_run_does() {
        let mut distance = Distance::new(true);
        let mut after = |samples: &[u64]| {
            samples
                .iter()
                .for_each(|&nanos| distance.record(Duration::from_nanos(nanos)));
            distance.is_far()
        };
        assert!(!after(&[30, 5000, 30, 200, 200, 30]));
        assert!(after(&[130; 8]));
        assert!(after(&[10]));
        assert!(!after(&[30]));
    }

    #[test]
    fn a_value_that_was_already_loaded_is_no_sample() {
        let mut distance = Distance {
            is_measured: true,
            last_seen: 7,
            slow_samples: PROOF,
        };
        distance.sample(|| 7);
        assert_eq!(distance.slow_samples, PROOF);
    }
}

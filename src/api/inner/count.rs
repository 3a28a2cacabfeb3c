//! Counting, and the operations that wait for a count.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use crate::transport::WorkerId;

/// How long the program gets to make up for a failure, while it makes progress.
const TIME_TO_RETRY: Duration = Duration::from_secs(5);

/// A count is written only under its domain's lock, but read without it.
#[derive(Debug, Default)]
pub struct Count {
    pub domain: Option<WorkerId>,
    value: AtomicU64,
    failures: AtomicU64,
    /// The failures that the program did not ask for, since a threshold was last reached.
    shortfall: AtomicU64,
    under_way: AtomicU64,
    /// The domain's time of polling, in milliseconds, when the count was last touched.
    touched_at: AtomicU64,
}

/// A deferred operation's place in the queue: its count's address, its threshold and its turn.
pub type Place = (usize, u64, u64);

/// These operations wait for their counts.
#[derive(Default)]
pub struct Deferred {
    /// Each entry keeps its count alive, so that no other can have that address.
    waiting: BTreeMap<Place, (usize, Arc<Count>)>,
    turns: u64,
}

impl Count {
    pub fn new(domain: WorkerId) -> Self {
        Self {
            domain: Some(domain),
            ..Self::default()
        }
    }

    pub fn value(&self) -> u64 {
        self.value.load(Acquire)
    }

    pub fn failures(&self) -> u64 {
        self.failures.load(Acquire)
    }

    pub fn add(&self, amount: u64, polled: Duration) {
        (self.value).store(self.value().saturating_add(amount), Release);
        self.touched_at.store(polled.as_millis() as u64, Relaxed);
    }

    pub fn count_failure(&self, was_asked_for: bool) {
        self.failures.fetch_add(1, Release);
        change(&self.shortfall, (!was_asked_for).into());
    }

    pub fn note_start(&self) {
        change(&self.under_way, 1);
    }

    pub fn note_end(&self, polled: Duration) {
        change(&self.under_way, -1);
        self.add(0, polled);
    }

    /// Says that a threshold was reached, so that earlier failures have been made up for.
    pub fn forgive(&self) {
        self.shortfall.store(0, Relaxed);
    }

    /// Whether failures keep the value from `threshold`, and the program has done nothing about it.
    pub fn is_thwarted(&self, threshold: u64, polled: Duration) -> bool {
        let (value, shortfall) = (self.value(), self.shortfall.load(Relaxed));
        let touched_at = Duration::from_millis(self.touched_at.load(Relaxed));
        (1..=shortfall).contains(&threshold.saturating_sub(value))
            && self.under_way.load(Relaxed) == 0
            && polled >= touched_at + TIME_TO_RETRY
    }
}

fn change(number: &AtomicU64, by: i64) {
    number.store(number.load(Relaxed).wrapping_add_signed(by), Relaxed);
}

impl Deferred {
    pub fn add(&mut self, operation: usize, count: Arc<Count>, threshold: u64) -> Place {
        self.turns += 1;
        let place = (Arc::as_ptr(&count).addr(), threshold, self.turns);
        self.waiting.insert(place, (operation, count));
        place
    }

    pub fn remove(&mut self, place: Place) {
        self.waiting.remove(&place);
    }

    pub fn first_due(&self, count: &Arc<Count>) -> Option<usize> {
        let address = Arc::as_ptr(count).addr();
        let due = (address, 0, 0)..=(address, count.value(), u64::MAX);
        let first = self.waiting.range(due).next();
        first.map(|(_, (operation, _))| *operation)
    }

    /// Each operation, with its count and its threshold. A count's lower thresholds come first.
    pub fn iter(&self) -> impl Iterator<Item = (usize, &Arc<Count>, u64)> {
        let entries = self.waiting.iter();
        entries.map(|(&(_, threshold, _), (operation, count))| (*operation, count, threshold))
    }
}

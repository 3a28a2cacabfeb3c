//! Counting, and the operations that wait for a count.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::transport::WorkerId;

/// Written only under its domain's lock, but read without it.
#[derive(Debug)]
pub struct Count {
    pub domain: WorkerId,
    value: AtomicU64,
    failures: AtomicU64,
}

/// A deferred operation's place in the queue: its count's address, its threshold and its turn.
pub type Place = (usize, u64, u64);

#[derive(Default)]
pub struct Deferred {
    /// Each entry keeps its count alive, so that no other can have that address.
    waiting: BTreeMap<Place, (usize, Arc<Count>)>,
    turns: u64,
}

impl Count {
    pub fn new(domain: WorkerId) -> Self {
        Self {
            domain,
            value: AtomicU64::new(0),
            failures: AtomicU64::new(0),
        }
    }

    pub fn value(&self) -> u64 {
        self.value.load(Ordering::Acquire)
    }

    pub fn failures(&self) -> u64 {
        self.failures.load(Ordering::Acquire)
    }

    pub fn add(&self, amount: u64) {
        let value = self.value().saturating_add(amount);
        self.value.store(value, Ordering::Release);
    }

    pub fn count_failure(&self) {
        self.failures.fetch_add(1, Ordering::Release);
    }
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
}

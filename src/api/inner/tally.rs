//! Counting, and the operations that wait for a count.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::state::State;
use crate::transport::WorkerId;

/// Written only under its domain's lock, but read without it.
#[derive(Debug)]
pub struct Tally {
    pub domain: WorkerId,
    value: AtomicU64,
    failures: AtomicU64,
}

/// A deferred operation's place in the queue: its tally's address, its threshold and its turn.
pub type Place = (usize, u64, u64);

#[derive(Default)]
pub struct Deferred {
    /// Each entry keeps its tally alive, so that no other can have that address.
    waiting: BTreeMap<Place, (usize, Arc<Tally>)>,
    turns: u64,
}

impl Tally {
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

    pub fn count_failure(&self) {
        self.failures.fetch_add(1, Ordering::Release);
    }
}

impl Deferred {
    pub fn add(&mut self, operation: usize, tally: Arc<Tally>, threshold: u64) -> Place {
        self.turns += 1;
        let place = (Arc::as_ptr(&tally).addr(), threshold, self.turns);
        self.waiting.insert(place, (operation, tally));
        place
    }

    pub fn remove(&mut self, place: Place) {
        self.waiting.remove(&place);
    }

    fn first_due(&self, tally: &Arc<Tally>) -> Option<usize> {
        let address = Arc::as_ptr(tally).addr();
        let due = (address, 0, 0)..=(address, tally.value(), u64::MAX);
        let first = self.waiting.range(due).next();
        first.map(|(_, (operation, _))| *operation)
    }
}

impl State {
    /// A launch only queues its successes for `settle`, so a long chain does not recurse.
    pub fn count(&mut self, tally: &Arc<Tally>, amount: u64) {
        let value = tally.value().saturating_add(amount);
        tally.value.store(value, Ordering::Release);
        while let Some(id) = self.deferred.first_due(tally) {
            self.undefer(id);
            self.launch(id);
        }
    }

    /// Returns whether the operation was deferred.
    pub fn undefer(&mut self, id: usize) -> bool {
        let place = self.operations[id].place.take();
        place.map(|place| self.deferred.remove(place)).is_some()
    }
}

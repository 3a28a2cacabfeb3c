//! Checks the memory ordering of the real rings, claims, lock and doorbell, built from loom's types.

#![allow(
    dead_code,
    reason = "each model uses part of the code that it includes"
)]

#[path = "../../src/transport/shm/attention.rs"]
mod attention;
#[path = "../../src/transport/shm/ring.rs"]
mod ring;
#[path = "../../src/transport/shm/slot.rs"]
mod slot;
mod sync;

mod sys {
    pub(crate) use crate::sync;
}

mod claims;
mod rings;
mod waking;

/// `LOOM_MAX_PREEMPTIONS` widens the search, which then takes minutes.
fn model(test: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(test);
}

fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(result) => return result,
            None => loom::thread::yield_now(),
        }
    }
}

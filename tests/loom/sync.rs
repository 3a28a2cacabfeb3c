//! The crate's `sync` module over loom's types.

#[path = "../../src/sys/sync/bias.rs"]
pub mod bias;
#[path = "../../src/sys/sync/doorbell.rs"]
pub mod doorbell;

pub mod primitives {
    use std::time::Duration;

    pub use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, fence};
    use loom::sync::{Condvar, Mutex};

    loom::lazy_static! {
        static ref FUTEX: (Mutex<()>, Condvar) = Default::default();
    }

    /// Between the two sides, `membarrier` acts as a fence on each.
    pub fn light_fence() {
        fence(Ordering::SeqCst);
    }

    pub fn heavy_fence() -> bool {
        fence(Ordering::SeqCst);
        true
    }

    pub fn back_off(_: u32) {
        loom::thread::yield_now();
    }

    /// Never times out, so loom reports a lost wake-up as a deadlock.
    pub fn wait(word: &AtomicU32, value: u32, _: Option<Duration>) {
        let queue = FUTEX.0.lock().unwrap();
        if word.load(Ordering::Relaxed) == value {
            drop(FUTEX.1.wait(queue));
        }
    }

    pub fn wake(_: &AtomicU32) {
        let _queue = FUTEX.0.lock().unwrap();
        FUTEX.1.notify_all();
    }
}

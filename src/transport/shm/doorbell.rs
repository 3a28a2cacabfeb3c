//! Lets a progress thread sleep until a peer has something for it.

use std::sync::atomic::{AtomicU32, Ordering, fence};
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};

const AWAKE: u32 = 0;
const ASLEEP: u32 = 1;

#[derive(Default)]
#[repr(C, align(128))]
pub struct Doorbell(AtomicU32);

impl Doorbell {
    /// Call after publishing what the helper should see.
    #[inline(never)]
    pub fn ring(&self) {
        // With the fence in `arm`: either we see it asleep, or it sees what we published.
        fence(Ordering::SeqCst);
        if self.0.load(Ordering::Relaxed) == ASLEEP
            && self.0.swap(AWAKE, Ordering::Relaxed) == ASLEEP
        {
            let _ = futex::wake(&self.0, Flags::empty(), 1);
        }
    }

    /// Call before the last look for work.
    pub fn arm(&self) {
        self.0.store(ASLEEP, Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    pub fn disarm(&self) {
        self.0.store(AWAKE, Ordering::Relaxed);
    }

    /// Returns at once if the doorbell has rung since `arm`.
    pub fn sleep(&self, longest: Option<Duration>) {
        let timeout = longest.and_then(|longest| Timespec::try_from(longest).ok());
        let _ = futex::wait(&self.0, Flags::empty(), ASLEEP, timeout.as_ref());
    }
}

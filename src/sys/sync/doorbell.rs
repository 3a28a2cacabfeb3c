//! Lets threads sleep until another thread or process has something for them.

use std::time::Duration;

use super::primitives::{self, AtomicU32, Ordering, fence};

const ARMED: u32 = 1;

/// A futex that counts arming and ringing in turn, so it is odd while somebody may be asleep. It is
/// valid when zeroed.
#[derive(Default)]
#[repr(transparent)]
pub struct Doorbell(AtomicU32);

/// The name of one arming, which the next ring ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(u32);

impl Doorbell {
    /// Call after publishing what the sleepers should see.
    pub fn ring(&self) {
        // With the fence in `arm`: either we see it armed, or the sleeper sees what we published.
        fence(Ordering::SeqCst);
        self.ring_unfenced();
    }

    /// The same for the fast path. It misses a sleeper that arms while our last store is still
    /// on its way, so a sleeper polls on for some microseconds after arming, and bounds its sleep.
    #[inline(always)]
    pub fn ring_unfenced(&self) {
        if self.is_armed() {
            self.wake();
        }
    }

    #[inline(always)]
    pub fn is_armed(&self) -> bool {
        self.0.load(Ordering::Relaxed) & ARMED != 0
    }

    #[cold]
    fn wake(&self) {
        let ring = |word: u32| (word & ARMED != 0).then(|| word.wrapping_add(1));
        // Pairs with the loads in `arm` and `has_rung`.
        if (self.0)
            .fetch_update(Ordering::Release, Ordering::Relaxed, ring)
            .is_ok()
        {
            primitives::wake(&self.0);
        }
    }

    /// Call before the last look for work. Nobody disarms, as other threads may be asleep too.
    pub fn arm(&self) -> Ticket {
        let word = self.0.fetch_or(ARMED, Ordering::Acquire) | ARMED;
        fence(Ordering::SeqCst);
        Ticket(word)
    }

    pub fn has_rung(&self, ticket: Ticket) -> bool {
        self.0.load(Ordering::Acquire) != ticket.0
    }

    /// Returns at once if it has rung since the ticket was taken.
    pub fn sleep(&self, ticket: Ticket, longest: Option<Duration>) {
        primitives::wait(&self.0, ticket.0, longest);
    }
}

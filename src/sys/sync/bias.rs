//! Mutual exclusion in which one side pays for both: Dekker's flags with an asymmetric fence.

use super::primitives::{AtomicBool, Ordering, back_off, heavy_fence, light_fence};

/// Mutual exclusion that costs one favoured thread no fence. Entering returns the flag that the
/// caller must clear, with a release store, in order to leave.
#[derive(Default)]
pub struct Bias {
    /// The owner is inside, without having taken `is_locked`.
    pub is_owner_inside: AtomicBool,
    /// An ordinary spin lock, for everybody else. It also turns the owner away.
    pub is_locked: AtomicBool,
    /// Changes only under `is_locked`.
    pub is_biased: AtomicBool,
    /// Somebody is waiting for `is_locked`.
    pub is_wanted: AtomicBool,
}

impl Bias {
    /// While the lock is biased, no two threads may use this way in at once.
    #[inline(always)]
    pub fn enter_as_owner(&self) -> &AtomicBool {
        self.is_owner_inside.store(true, Ordering::Relaxed);
        // With the fence in `exclude_owner`: either it sees us inside, or we see its flags.
        light_fence();
        if self.is_biased.load(Ordering::Acquire) && !self.is_locked.load(Ordering::Acquire) {
            return &self.is_owner_inside;
        }
        self.is_owner_inside.store(false, Ordering::Release);
        self.take();
        &self.is_locked
    }

    pub fn enter(&self) -> &AtomicBool {
        self.take();
        if self.is_biased.load(Ordering::Relaxed) {
            self.exclude_owner();
        }
        &self.is_locked
    }

    pub fn set_biased(&self, is_biased: bool) {
        self.take();
        if self.is_biased.swap(is_biased, Ordering::Release) {
            self.exclude_owner();
        }
        self.is_locked.store(false, Ordering::Release);
    }

    fn exclude_owner(&self) {
        if !heavy_fence() {
            self.is_biased.store(false, Ordering::Relaxed);
            heavy_fence();
        }
        let mut attempts = 0u32;
        while self.is_owner_inside.load(Ordering::Acquire) {
            back_off(attempts);
            attempts = attempts.saturating_add(1);
        }
    }

    #[inline(always)]
    fn take(&self) {
        if !self.try_take() {
            self.wait_and_take();
        }
    }

    #[inline(always)]
    fn try_take(&self) -> bool {
        let order = (Ordering::Acquire, Ordering::Relaxed);
        (self
            .is_locked
            .compare_exchange(false, true, order.0, order.1))
        .is_ok()
    }

    #[cold]
    fn wait_and_take(&self) {
        let mut attempts = 0u32;
        while self.is_locked.load(Ordering::Relaxed) || !self.try_take() {
            if !self.is_wanted.load(Ordering::Relaxed) {
                self.is_wanted.store(true, Ordering::Relaxed);
            }
            back_off(attempts);
            attempts = attempts.saturating_add(1);
        }
        self.is_wanted.store(false, Ordering::Relaxed);
    }
}

//! A lock that costs the program's thread two plain stores, and the helper a system call.

use std::cell::UnsafeCell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};

use super::bias::Bias;
use super::primitives::{back_off, register_heavy_fence};

/// An ordinary spin lock until [`enable_bias`](Self::enable_bias). It is not reentrant.
#[repr(C)]
pub struct BiasedLock<T> {
    bias: Bias,
    value: UnsafeCell<T>,
}

// SAFETY: the value is reached only through guards, which `Bias` keeps apart.
unsafe impl<T: Send> Sync for BiasedLock<T> {}

/// The hold on a lock, which ends when this is dropped.
pub struct Guard<'a, T> {
    value: &'a UnsafeCell<T>,
    flag: &'a AtomicBool,
}

impl<T> BiasedLock<T> {
    pub const fn new(value: T) -> Self {
        Self {
            bias: Bias {
                is_owner_inside: AtomicBool::new(false),
                is_locked: AtomicBool::new(false),
                is_biased: AtomicBool::new(false),
                is_wanted: AtomicBool::new(false),
            },
            value: UnsafeCell::new(value),
        }
    }

    /// The owner's way in.
    ///
    /// # Safety
    /// While the lock is biased, no other guard from this method may exist or be on its way.
    #[inline(always)]
    pub unsafe fn lock(&self) -> Guard<'_, T> {
        self.guard(self.bias.enter_as_owner())
    }

    /// Any thread's way in. While the lock is biased it interrupts the owner for microseconds.
    pub fn lock_shared(&self) -> Guard<'_, T> {
        self.guard(self.bias.enter())
    }

    #[inline(always)]
    fn guard<'a>(&'a self, flag: &'a AtomicBool) -> Guard<'a, T> {
        let value = &self.value;
        Guard { value, flag }
    }

    /// Whether a thread waits that has asked the holder to leave soon.
    #[inline(always)]
    pub fn is_wanted(&self) -> bool {
        self.bias.is_wanted.load(Ordering::Relaxed)
    }

    /// Whether some thread holds it, other than an owner with the bias.
    #[inline(always)]
    pub fn is_locked(&self) -> bool {
        self.bias.is_locked.load(Ordering::Relaxed)
    }

    /// Whether the owner holds it with the bias. Only the owner gets a sure answer.
    #[inline(always)]
    pub fn is_owner_inside(&self) -> bool {
        self.bias.is_owner_inside.load(Ordering::Relaxed)
    }

    /// Call between two holds in a polling loop, which would otherwise starve a waiting thread.
    #[inline(always)]
    pub fn give_way(&self) {
        if self.is_wanted() {
            self.wait_until_taken();
        }
    }

    #[cold]
    fn wait_until_taken(&self) {
        (0..128)
            .take_while(|_| self.is_wanted() && !self.is_locked())
            .for_each(back_off);
    }

    /// Does nothing where the kernel refuses `membarrier`. It can take milliseconds, so it is
    /// work for the helper. `is_allowed` is asked after that, and is to tell whether the program
    /// still calls from one thread at a time.
    pub fn enable_bias(&self, is_allowed: impl FnOnce() -> bool) {
        if register_heavy_fence() && is_allowed() {
            self.bias.set_biased(true);
        }
    }

    pub fn disable_bias(&self) {
        self.bias.set_biased(false);
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.flag.store(false, Ordering::Release);
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this is the only guard.
        unsafe { &*self.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this is the only guard.
        unsafe { &mut *self.value.get() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The model check cannot run the kernel's own fence.
    #[test]
    fn no_increment_is_lost_between_the_owner_and_a_visitor() {
        let (lock, is_over) = (BiasedLock::new(0u64), AtomicBool::new(false));
        let add = |mut count: Guard<'_, u64>| *count = std::hint::black_box(*count) + 1;
        let mut by_owner = 0;
        std::thread::scope(|scope| {
            scope.spawn(|| {
                lock.enable_bias(|| true);
                (0..300).for_each(|_| add(lock.lock_shared()));
                lock.disable_bias();
                is_over.store(true, Ordering::Relaxed);
            });
            while !is_over.load(Ordering::Relaxed) {
                // SAFETY: only this thread takes the owner's way.
                add(unsafe { lock.lock() });
                lock.give_way();
                by_owner += 1;
            }
        });
        assert_eq!(*lock.lock_shared(), by_owner + 300);
    }
}

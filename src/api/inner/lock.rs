//! A lock that any thread may take, and that becomes free of cost for a thread that has it alone.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use crate::sys::sync::{BiasedLock, Guard};

/// A thread that takes the lock this many times in a row gets the bias. Taking that away costs
/// microseconds, so each time doubles the number.
const FIRST_STREAK: u32 = 1 << 12;
const LONGEST_STREAK: u32 = 1 << 22;

const NOBODY: usize = 0;

/// A key tells living threads apart, more cheaply than a `ThreadId`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ThreadKey(usize);

/// This chooses the owner of a biased lock by watching who takes it.
pub struct AdaptiveLock<T> {
    lock: BiasedLock<T>,
    /// The first thread to get the bias. No other ever does, as this one may be on its way in.
    owner: AtomicUsize,
    /// The owner while it has the bias.
    favoured: AtomicUsize,
    /// These are only hints, so threads may race for them.
    last: AtomicUsize,
    streak: AtomicU32,
    needed: AtomicU32,
}

impl ThreadKey {
    #[inline(always)]
    pub fn current() -> Self {
        thread_local!(static PLACE: u8 = const { 0 });
        PLACE.with(|place| Self(std::ptr::from_ref(place).addr()))
    }
}

impl<T> AdaptiveLock<T> {
    pub fn new(value: T) -> Self {
        Self {
            lock: BiasedLock::new(value),
            owner: NOBODY.into(),
            favoured: NOBODY.into(),
            last: NOBODY.into(),
            streak: 0.into(),
            needed: FIRST_STREAK.into(),
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.lock_if_favoured()
            .unwrap_or_else(|| self.lock_unfavoured())
    }

    #[inline(always)]
    pub fn lock_if_favoured(&self) -> Option<Guard<'_, T>> {
        let is_favoured = self.favoured.load(Relaxed) == ThreadKey::current().0;
        // SAFETY: only the owner is ever favoured, so no other thread comes this way. It holds no
        // such guard already, as it might if a subscriber or an allocator had called back.
        (is_favoured && !self.lock.is_owner_inside()).then(|| unsafe { self.lock.lock() })
    }

    #[inline(never)]
    fn lock_unfavoured(&self) -> Guard<'_, T> {
        let ThreadKey(us) = ThreadKey::current();
        if self.favoured.load(Relaxed) != NOBODY {
            self.favoured.store(NOBODY, Relaxed);
            self.lock.disable_bias();
            (self.needed).store(LONGEST_STREAK.min(2 * self.needed.load(Relaxed)), Relaxed);
        }
        let is_again = self.last.load(Relaxed) == us;
        let streak = if is_again {
            self.streak.load(Relaxed) + 1
        } else {
            0
        };
        self.last.store(us, Relaxed);
        self.streak
            .store(streak % self.needed.load(Relaxed), Relaxed);
        if streak >= self.needed.load(Relaxed) {
            let claimed = self.owner.compare_exchange(NOBODY, us, Relaxed, Relaxed);
            if claimed.is_ok() || claimed == Err(us) {
                self.lock.enable_bias(|| true);
                self.favoured.store(us, Relaxed);
            }
        }
        self.lock.lock_shared()
    }

    /// For a thread that comes seldom, and so leaves the bias as it is.
    pub fn visit(&self) -> Guard<'_, T> {
        self.lock.lock_shared()
    }

    #[inline(always)]
    pub fn is_wanted(&self) -> bool {
        self.lock.is_wanted()
    }

    /// Call between two holds in a polling loop, since the lock is not fair.
    #[inline(always)]
    pub fn give_way(&self) {
        self.lock.give_way();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_increment_is_lost_as_the_bias_comes_and_goes() {
        let lock = AdaptiveLock::new(0_u64);
        let add = |mut count: Guard<'_, u64>| *count = std::hint::black_box(*count) + 1;
        let mut by_owner = 0;
        std::thread::scope(|scope| {
            for _ in 0..5 {
                while lock.lock_if_favoured().is_none() {
                    add(lock.lock());
                    by_owner += 1;
                }
                let other = scope.spawn(|| {
                    (0..50).for_each(|_| add(lock.visit()));
                    (0..50).for_each(|_| add(lock.lock()));
                });
                while !other.is_finished() {
                    add(lock.lock());
                    lock.give_way();
                    by_owner += 1;
                }
            }
        });
        assert_eq!(*lock.visit(), by_owner + 500);
    }
}

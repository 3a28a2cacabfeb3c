//! What a process shows of itself to its helper and its local peers: whether it is polling, and
//! how to wake it if not.

use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::time::{Duration, Instant};

use super::doorbell::Doorbell;

/// A process's doorbells and count of polls, valid when zeroed. Each part has cache lines of its
/// own, as they change at different rates.
#[derive(Default)]
#[repr(C)]
pub struct Presence {
    /// Threads in blocking calls sleep here, and so does a progress thread. Every sender reads it.
    pub waiters: Padded<Doorbell>,
    pub helper: Padded<Doorbell>,
    has_backlog: Padded<AtomicBool>,
    activity: Padded<Activity>,
}

/// A value with a pair of cache lines to itself.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Padded<T>(T);

#[derive(Default)]
#[repr(C)]
struct Activity {
    heartbeat: AtomicU32,
    is_engaged: AtomicBool,
    is_helper_dozing: AtomicBool,
}

impl Presence {
    /// Counts one of the program's polls, and returns the count. Call under the worker's lock.
    #[inline(always)]
    pub fn beat(&self) -> u32 {
        let count = self.heartbeat().wrapping_add(1);
        self.activity.heartbeat.store(count, Ordering::Relaxed);
        count
    }

    #[inline(always)]
    pub fn heartbeat(&self) -> u32 {
        self.activity.heartbeat.load(Ordering::Relaxed)
    }

    /// Runs something that stills the heartbeat, though the program will poll straight after it.
    pub fn engaged_in<R>(&self, pause: impl FnOnce() -> R) -> R {
        self.set_engaged(true);
        let result = pause();
        self.set_engaged(false);
        result
    }

    #[inline(always)]
    pub fn set_engaged(&self, is_engaged: bool) {
        self.activity
            .is_engaged
            .store(is_engaged, Ordering::Relaxed);
    }

    pub fn is_engaged(&self) -> bool {
        self.activity.is_engaged.load(Ordering::Relaxed)
    }

    /// Says whether this process holds something that it could not send yet.
    #[inline]
    pub fn set_backlog(&self, has_backlog: bool) {
        if self.has_backlog() != has_backlog {
            self.has_backlog.store(has_backlog, Ordering::Relaxed);
        }
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.has_backlog.load(Ordering::Relaxed)
    }

    /// Makes the process take a turn, whether its program is asleep in a call or outside.
    pub fn wake(&self) {
        self.waiters.ring();
        self.helper.ring_unfenced();
    }

    /// Says whether the helper's next tick is far off.
    pub fn set_helper_dozing(&self, is_dozing: bool) {
        (self.activity.is_helper_dozing).store(is_dozing, Ordering::Relaxed);
    }

    /// Makes sure that the helper ticks soon, for work that no peer can ring for.
    #[inline]
    pub fn rouse_helper(&self) {
        if self.activity.is_helper_dozing.load(Ordering::Relaxed) {
            self.set_helper_dozing(false);
            self.helper.ring();
        }
    }
}

/// What an observer has seen of another process's count of polls.
#[derive(Default)]
pub struct PeerActivity(Option<(u32, Instant)>);

impl PeerActivity {
    /// For how long the count has stood still. `None` at first, and when it has just changed.
    pub fn still_for(&mut self, now: Instant, heartbeat: u32) -> Option<Duration> {
        match self.0 {
            Some((seen, since)) if seen == heartbeat => return Some(now - since),
            _ => self.0 = Some((heartbeat, now)),
        }
        None
    }
}

impl AsRef<Presence> for Presence {
    fn as_ref(&self) -> &Presence {
        self
    }
}

impl<T> Deref for Padded<T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// A handle that keeps a presence in place, in shared memory or on the heap, for a thread that
/// sleeps on it.
#[derive(Clone)]
pub struct PresenceHandle {
    presence: NonNull<Presence>,
    _owner: Arc<dyn Send + Sync>,
}

// SAFETY: it stands for a shared reference to atomics, whose owner is `Send` and `Sync`.
unsafe impl Send for PresenceHandle {}
// SAFETY: as above.
unsafe impl Sync for PresenceHandle {}

impl PresenceHandle {
    pub fn new(owner: Arc<impl AsRef<Presence> + Send + Sync + 'static>) -> Self {
        Self {
            presence: (*owner).as_ref().into(),
            _owner: owner,
        }
    }
}

impl Deref for PresenceHandle {
    type Target = Presence;

    #[inline(always)]
    fn deref(&self) -> &Presence {
        // SAFETY: it was borrowed from the owner, which the `Arc` keeps alive and in place.
        unsafe { self.presence.as_ref() }
    }
}

//! What the lock, the doorbell and the rings are made of. Their model check replaces this file.

pub use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering, fence};
use std::time::Duration;

use rustix::thread::futex::{self, Flags, Timespec};
use rustix::thread::{MembarrierCommand, membarrier};

/// The standard cell behind loom's interface.
#[derive(Default)]
#[repr(transparent)]
pub struct UnsafeCell<T>(std::cell::UnsafeCell<T>);

impl<T> UnsafeCell<T> {
    #[inline(always)]
    pub fn with<R>(&self, read: impl FnOnce(*const T) -> R) -> R {
        read(self.0.get())
    }

    #[inline(always)]
    pub fn with_mut<R>(&self, write: impl FnOnce(*mut T) -> R) -> R {
        write(self.0.get())
    }
}

/// Acts as a full fence only towards a thread of this process that calls [`heavy_fence`].
#[inline(always)]
pub fn light_fence() {
    std::sync::atomic::compiler_fence(Ordering::SeqCst);
}

/// Returns whether the kernel offers [`heavy_fence`]. Asking can take milliseconds.
pub fn register_heavy_fence() -> bool {
    membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
}

/// Runs a fence on every thread of this process. Returns false if that took the slow way.
pub fn heavy_fence() -> bool {
    let is_allowed = membarrier(MembarrierCommand::PrivateExpedited).is_ok();
    if !is_allowed {
        // A seccomp filter came after the registration. No store stays buffered for this long.
        fence(Ordering::SeqCst);
        std::thread::sleep(Duration::from_millis(20));
    }
    is_allowed
}

/// Waits a little for another thread, which may need this very core.
pub fn back_off(attempts: u32) {
    match attempts {
        0..64 => std::hint::spin_loop(),
        64..256 => std::thread::yield_now(),
        _ => std::thread::sleep(Duration::from_micros(20)),
    }
}

/// Sleeps if `word` holds `value`. It may return early.
pub fn wait(word: &AtomicU32, value: u32, longest: Option<Duration>) {
    let timeout = longest.and_then(|longest| Timespec::try_from(longest).ok());
    let _ = futex::wait(word, Flags::empty(), value, timeout.as_ref());
}

/// Wakes all who sleep on `word`, in any process.
pub fn wake(word: &AtomicU32) {
    let _ = futex::wake(word, Flags::empty(), i32::MAX as u32);
}

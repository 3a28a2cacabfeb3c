//! Keeps the program's signals away from threads that are not its own.

use std::mem::MaybeUninit;
use std::ptr;

/// The signals that a thread blocks.
#[derive(Clone, Copy)]
pub struct SignalMask(libc::sigset_t);

impl SignalMask {
    /// The calling thread's.
    pub fn current() -> Self {
        let mut mask = MaybeUninit::zeroed();
        // SAFETY: all zeroes are a valid set, and the call only writes to the set given.
        unsafe {
            libc::pthread_sigmask(libc::SIG_SETMASK, ptr::null(), mask.as_mut_ptr());
            Self(mask.assume_init())
        }
    }

    /// Gives the calling thread this mask until `work` ends. What it starts inherits the mask.
    pub fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        struct Restore(libc::sigset_t);
        impl Drop for Restore {
            fn drop(&mut self) {
                // SAFETY: the set was filled in by the call that replaced it.
                unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
            }
        }
        let mut before = MaybeUninit::zeroed();
        // SAFETY: all zeroes are a valid set, and the call only uses the sets given.
        let _restore = unsafe {
            libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, before.as_mut_ptr());
            Restore(before.assume_init())
        };
        work()
    }
}

/// Threads started by `start` inherit a full mask, so the program's signals never go to them.
pub fn with_signals_blocked<T>(start: impl FnOnce() -> T) -> T {
    let mut all = MaybeUninit::zeroed();
    // SAFETY: all zeroes are a valid set, and the call only writes to the set given.
    let all = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        all.assume_init()
    };
    SignalMask(all).during(start)
}

/// Lets this thread's own faults reach the program's handlers. Blocked, they would kill it.
pub fn unblock_faults() {
    let mut faults = MaybeUninit::zeroed();
    // SAFETY: all zeroes are a valid set, and each call only uses the set given.
    unsafe {
        libc::sigemptyset(faults.as_mut_ptr());
        for signal in [
            libc::SIGSEGV,
            libc::SIGBUS,
            libc::SIGFPE,
            libc::SIGILL,
            libc::SIGSYS,
        ] {
            libc::sigaddset(faults.as_mut_ptr(), signal);
        }
        libc::pthread_sigmask(libc::SIG_UNBLOCK, faults.as_ptr(), ptr::null_mut());
    }
}

//! Leaves the process as it was found, whatever a library does when it loads or opens.

use std::mem::MaybeUninit;
use std::ptr;

/// Restores the signal handlers and this thread's CPU affinity when dropped.
#[must_use]
pub struct SavedProcess {
    handlers: Vec<(libc::c_int, libc::sigaction)>,
    cpus: Option<libc::cpu_set_t>,
}

impl SavedProcess {
    pub fn save() -> Self {
        let handler = |signal: libc::c_int| {
            let mut action = MaybeUninit::zeroed();
            // SAFETY: all zeroes are a valid `sigaction`, and the call only fills it in.
            unsafe {
                let found = libc::sigaction(signal, ptr::null(), action.as_mut_ptr()) == 0;
                found.then(|| (signal, action.assume_init()))
            }
        };
        let mut cpus = MaybeUninit::<libc::cpu_set_t>::zeroed();
        // SAFETY: all zeroes are a valid set, and the size given is the set's own.
        let cpus = unsafe {
            let found = libc::sched_getaffinity(0, size_of_val(&cpus), cpus.as_mut_ptr()) == 0;
            found.then(|| cpus.assume_init())
        };
        Self {
            handlers: (1..=libc::SIGRTMAX()).filter_map(handler).collect(),
            cpus,
        }
    }
}

impl Drop for SavedProcess {
    fn drop(&mut self) {
        for (signal, action) in &self.handlers {
            // SAFETY: this is the action that the kernel reported for this signal.
            unsafe { libc::sigaction(*signal, action, ptr::null_mut()) };
        }
        if let Some(cpus) = &self.cpus {
            // SAFETY: the size given is the set's own.
            unsafe { libc::sched_setaffinity(0, size_of_val(cpus), cpus) };
        }
    }
}

/// Threads started by `start` inherit a full mask, so the program's signals never go to them.
pub fn with_signals_blocked<T>(start: impl FnOnce() -> T) -> T {
    struct Restore(libc::sigset_t);
    impl Drop for Restore {
        fn drop(&mut self) {
            // SAFETY: the set was filled in by the call that replaced it.
            unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &self.0, ptr::null_mut()) };
        }
    }
    let (mut all, mut before) = (MaybeUninit::zeroed(), MaybeUninit::zeroed());
    // SAFETY: all zeroes are a valid set, and both calls only use the sets given.
    let _restore = unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        Restore(before.assume_init())
    };
    start()
}

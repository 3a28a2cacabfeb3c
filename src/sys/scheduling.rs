//! What the kernel's scheduler can tell us, and be told.

use std::mem::MaybeUninit;
use std::thread;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::thread::{Stack, Thread};

/// How often this thread has lost its core while it could run. A yield that gave way counts.
pub fn preemptions() -> u64 {
    let mut usage = MaybeUninit::<libc::rusage>::zeroed();
    // SAFETY: all zeroes are a valid `rusage`, and the call writes only that.
    unsafe {
        libc::getrusage(libc::RUSAGE_THREAD, usage.as_mut_ptr());
        usage.assume_init().ru_nivcsw as u64
    }
}

/// The processors' worth of time that a container's quota allows, if it has fewer than it sees.
pub fn cpu_quota() -> Option<usize> {
    // The standard library gives the lesser of the quota and the caller's affinity, so it is
    // asked from a thread that has shed the rank's binding.
    let ask = || {
        let mut all = CpuSet::new();
        (0..CpuSet::MAX_CPU).for_each(|cpu| all.set(cpu));
        sched_setaffinity(None, &all).ok()?;
        let seen = sched_getaffinity(None).ok()?.count() as usize;
        let allowed = thread::available_parallelism().ok()?.get();
        (allowed < seen).then_some(allowed)
    };
    Thread::start("tagmq-quota", Stack::Small, ask)
        .ok()?
        .join()?
}

/// Has this thread woken promptly on a core where another computes. Older kernels ignore it.
pub fn ask_for_short_slices() {
    // SAFETY: all zeroes are a valid `sched_attr`.
    let mut attributes: libc::sched_attr = unsafe { std::mem::zeroed() };
    let size = size_of_val(&attributes) as u32;
    // SAFETY: the call writes at most `size` bytes.
    let status = unsafe { libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) };
    if status == 0 && attributes.sched_policy == libc::SCHED_OTHER as u32 {
        (attributes.size, attributes.sched_runtime) = (size, 100_000);
        // SAFETY: the call only reads the attributes.
        unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
    }
}

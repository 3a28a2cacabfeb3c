//! Whether several of the program's threads may be inside MPI at once.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::openmpi::abi::{abi, symbols};

static IS_MULTIPLE: AtomicBool = AtomicBool::new(false);

pub fn set_threaded(is_multiple: bool) {
    IS_MULTIPLE.store(is_multiple, Ordering::Relaxed);
}

/// It follows a later session's request for threads once `lock::notice_threads` has seen that.
#[inline(always)]
pub fn is_threaded() -> bool {
    IS_MULTIPLE.load(Ordering::Relaxed)
}

/// Whether Open MPI locks, and counts atomically. In 4.1 it does so at any level above single.
#[inline(always)]
pub fn open_mpi_locks() -> bool {
    // SAFETY: it changes only before the threads that it announces make any call.
    unsafe { *symbols().opal_uses_threads }
}

/// Any session may ask for threads, at any time.
#[inline(always)]
pub fn has_threaded_session() -> bool {
    open_mpi_locks() && abi().has_sessions
}

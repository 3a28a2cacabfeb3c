//! How much memory this process may pin for an adapter.

use std::ptr;

use rustix::mm::{self, MapFlags, MlockFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

/// `ulimit -l` in bytes, or `None` if it is unlimited or does not bind this process.
pub fn locked_memory_limit() -> Option<usize> {
    let limit = usize::try_from(getrlimit(Resource::Memlock).current?).ok()?;
    (!may_lock(limit.checked_add(1)?)).then_some(limit)
}

/// Only the kernel knows who is exempt: in a container, root usually is not. No page is touched.
fn may_lock(len: usize) -> bool {
    let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
    // SAFETY: the mapping is new, nothing refers to it, and unmapping it also unlocks it.
    unsafe {
        let Ok(span) = mm::mmap_anonymous(ptr::null_mut(), len, ProtFlags::READ, flags) else {
            return false;
        };
        let is_locked = mm::mlock_with(span, len, MlockFlags::ONFAULT).is_ok();
        let _ = mm::munmap(span, len);
        is_locked
    }
}

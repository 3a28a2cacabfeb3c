//! Gives libfabric's registration cache a memory monitor that is fed by the process's one set of
//! hooks, in place of the one that would install hooks of its own.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, PoisonError};
use std::{env, ptr};

use super::sys::{self, fid_mem_monitor};
use crate::sys::memory_hooks::{self, Hooks};

/// Importing came with 1.13, but deadlocks there.
const FIRST_VERSION: u32 = 1 << 16 | 14;

static MONITOR: AtomicPtr<fid_mem_monitor> = AtomicPtr::new(ptr::null_mut());
static HOOKS: Mutex<Option<Hooks>> = Mutex::new(None);

/// What watches the memory in libfabric's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Monitor {
    /// The user chose one that needs no hooks, or turned the cache off.
    Users,
    Imported,
    /// There is nothing to import, so there must be no cache.
    Missing,
}

impl Monitor {
    pub fn choose(library_version: u32) -> Self {
        match env::var("FI_MR_CACHE_MONITOR").as_deref() {
            Ok("userfaultfd" | "kdreg2" | "disabled") => Self::Users,
            _ if memory_hooks::HAS_OWNER && library_version >= FIRST_VERSION => Self::Imported,
            _ => Self::Missing,
        }
    }
}

/// Makes ours the default monitor, for good. It is refused only if another is at work already,
/// which in an MPI job is Open MPI's own, on the same hooks.
pub fn import(library: &sys::Fabric) {
    let operations = Box::leak(Box::new(sys::fi_ops_mem_monitor {
        size: size_of::<sys::fi_ops_mem_monitor>(),
        start: Some(start),
        stop: Some(stop),
        subscribe: Some(subscribe),
        unsubscribe: Some(unsubscribe),
        valid: Some(valid),
    }));
    let mut monitor = fid_mem_monitor::default();
    monitor.fid.fclass = sys::FI_CLASS_MEM_MONITOR as usize;
    monitor.export_ops = operations;
    let monitor = Box::into_raw(Box::new(monitor));
    let (name, none, mut cache) = (c"mr_cache".as_ptr(), ptr::null_mut(), ptr::null_mut());
    // SAFETY: the library has `fi_open`, by its version. Binding is what `fi_import_fid` does, and
    // the monitor, which begins with its `fid`, is never freed.
    let status = unsafe {
        match library.fi_open(FIRST_VERSION, name, none, 0, 0, &mut cache, none) {
            0 => (*(*cache).ops)
                .bind
                .map(|bind| bind(cache, monitor.cast(), 0)),
            error => Some(error),
        }
    };
    if status == Some(0) {
        MONITOR.store(monitor, Ordering::Release);
        memory_hooks::feed_libfabric(notify);
    } else {
        tracing::debug!(?status, "libfabric keeps the memory monitor that it has");
    }
}

unsafe extern "C" fn notify(start: *mut c_void, len: usize) {
    let monitor = MONITOR.load(Ordering::Acquire);
    // SAFETY: this is fed only after the import, which filled in the table.
    unsafe {
        if let Some(notify) = (*(*monitor).import_ops).notify {
            notify(monitor, start, len);
        }
    }
}

/// Comes when a provider makes the first cache. Refused, it goes without.
extern "C" fn start(_: *mut fid_mem_monitor) -> c_int {
    let hooks = Hooks::start();
    *HOOKS.lock().unwrap_or_else(PoisonError::into_inner) = hooks;
    hooks.map_or(-libc::ENOSYS, |_| 0)
}

/// Asked about each entry that is about to be used again.
extern "C" fn valid(_: *mut fid_mem_monitor, _: *const c_void, _: usize) -> bool {
    let hooks = HOOKS.lock().unwrap_or_else(PoisonError::into_inner);
    hooks.as_ref().is_some_and(Hooks::are_intact)
}

// The hooks stay, and report all memory. libfabric calls these without looking for null.
extern "C" fn stop(_: *mut fid_mem_monitor) {}
extern "C" fn unsubscribe(_: *mut fid_mem_monitor, _: *const c_void, _: usize) {}
extern "C" fn subscribe(_: *mut fid_mem_monitor, _: *const c_void, _: usize) -> c_int {
    0
}

//! Loads libucp without letting it change the process.

use std::ffi::{CStr, c_char};
use std::{env, ptr};

use once_cell::sync::OnceCell;

use crate::transport::Fault;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod sys {
    include!(concat!(env!("CARGO_MANIFEST_DIR"), "/bindings/ucx.rs"));
}

/// The oldest release that has been tried.
const OLDEST: (u32, u32) = (1, 13);

/// Unless these are set as it loads, libucs takes five signals and may patch the mapping calls.
/// Each gives way to any of the user's variables beside it.
const WHILE_LOADING: [(&CStr, &[&str]); 3] = [
    (
        c"UCX_HANDLE_ERRORS=none",
        &["UCX_HANDLE_ERRORS", "UCX_ERROR_SIGNALS"],
    ),
    (c"UCX_DEBUG_SIGNO=0", &["UCX_DEBUG_SIGNO"]),
    (c"UCX_MEM_EVENTS=n", &["UCX_MEM_EVENTS"]),
];

/// The library's functions. It is never unloaded, since its threads may outlive a worker.
#[derive(Clone, Copy)]
pub struct Ucx(&'static Table);

struct Table(sys::Ucp);

// SAFETY: the table holds only addresses within a library that stays loaded.
unsafe impl Send for Table {}
// SAFETY: as above, and the table never changes.
unsafe impl Sync for Table {}

impl Ucx {
    pub fn load() -> Result<Self, Fault> {
        static TABLE: OnceCell<Table> = OnceCell::new();
        let table = TABLE.get_or_try_init(|| {
            let unset = WHILE_LOADING
                .iter()
                .filter(|(_, by)| !by.iter().copied().any(is_set));
            // SAFETY: this is the library that the bindings describe.
            let load = || unsafe { sys::Ucp::new("libucp.so.0") };
            let table = with_variables(unset.map(|(variable, _)| *variable), load);
            table.map(Table).map_err(|error| {
                let cause = format!("libucp cannot be loaded ({error})");
                Fault::new(
                    cause,
                    "install libucx0, or add its folder to LD_LIBRARY_PATH",
                )
            })
        })?;
        let ucx = Self(table);
        ucx.check_version()?;
        Ok(ucx)
    }

    /// Runs `start` with UCX forbidden to patch the allocator and the mapping calls, which
    /// Open MPI patches too. This matters where someone else loaded it. Calls must not overlap.
    pub fn without_memory_hooks<T>(self, start: impl FnOnce() -> T) -> T {
        let options = match self.ucm_global_opts {
            Ok(options) if !is_set("UCX_MEM_EVENTS") => options,
            _ => return start(),
        };
        // SAFETY: the variable lives as long as the library, which reads it only when a cache is
        // being made.
        unsafe {
            let before = ptr::replace(&raw mut (*options).enable_events, 0);
            let started = start();
            (*options).enable_events = before;
            started
        }
    }

    pub fn describe(self, status: sys::ucs_status_t) -> String {
        // SAFETY: every status gives a string that lives as long as the library.
        let text = unsafe { CStr::from_ptr(self.ucs_status_string(status)) };
        text.to_string_lossy().to_lowercase()
    }

    fn check_version(self) -> Result<(), Fault> {
        let (mut major, mut minor, mut release) = (0, 0, 0);
        // SAFETY: the call only fills in the three numbers.
        unsafe { self.ucp_get_version(&mut major, &mut minor, &mut release) };
        if (major, minor) >= OLDEST {
            return Ok(());
        }
        Err(Fault::new(
            format!("UCX {major}.{minor}.{release} is too old"),
            format!("install UCX {}.{} or later", OLDEST.0, OLDEST.1),
        ))
    }
}

impl std::ops::Deref for Ucx {
    type Target = sys::Ucp;

    fn deref(&self) -> &sys::Ucp {
        &self.0.0
    }
}

pub fn is_set(variable: &str) -> bool {
    env::var_os(variable).is_some()
}

/// Runs `load` with a longer environment. `setenv` would not do, as it frees the list that
/// another thread's `getenv` may be reading.
fn with_variables<T>(added: impl Iterator<Item = &'static CStr>, load: impl FnOnce() -> T) -> T {
    unsafe extern "C" {
        static mut environ: *const *const c_char;
    }
    let mut longer: Vec<_> = added.map(CStr::as_ptr).collect();
    // SAFETY: a list that is not null ends in a null, and ours is never freed.
    unsafe {
        let before = environ;
        let mut entry = before;
        while !entry.is_null() && !(*entry).is_null() {
            longer.push(*entry);
            entry = entry.add(1);
        }
        longer.push(ptr::null());
        environ = longer.leak().as_ptr();
        let (ours, loaded) = (environ, load());
        // A `setenv` meanwhile has made a list of its own, and may have freed the first.
        if ptr::eq(environ, ours) {
            environ = before;
        }
        loaded
    }
}

//! Loads libucp without letting it change the process.

use std::ffi::CStr;
use std::{env, ptr};

use once_cell::sync::OnceCell;

use crate::sys::memory_hooks::Hooks;
use crate::sys::{Variables, start_library};
use crate::transport::Fault;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod sys {
    include!(concat!(env!("CARGO_MANIFEST_DIR"), "/bindings/ucx.rs"));
}

/// The oldest release that has been tried.
const OLDEST: (u32, u32) = (1, 13);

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
            // SAFETY: this is the library that the bindings describe.
            let load = || unsafe { sys::Ucp::new("libucp.so.0") };
            let table = start_library(while_loading(), load);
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

    /// Runs `start`, in which UCX makes a registration cache only if there are `hooks` to feed it.
    /// It never installs hooks of its own. Calls must not overlap.
    pub fn with_cache<T>(self, hooks: Option<Hooks>, start: impl FnOnce() -> T) -> T {
        let Ok(options) = self.ucm_global_opts else {
            return start();
        };
        // SAFETY: the variable lives as long as the library, which reads it only when a cache is
        // being made.
        unsafe {
            let before = ptr::replace(&raw mut (*options).enable_events, hooks.is_some().into());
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

/// Left alone, UCX takes five signals and patches the mapping calls as it loads.
fn while_loading() -> Variables {
    let variables = Variables::default()
        .forced("UCX_MEM_EVENTS", "n")
        .unless_set("UCX_DEBUG_SIGNO", 0);
    match is_set("UCX_ERROR_SIGNALS") {
        true => variables,
        false => variables.unless_set("UCX_HANDLE_ERRORS", "none"),
    }
}

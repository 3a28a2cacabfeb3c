//! The library, started once per process.
//!
//! Neither generation can start again after it has been finalized. So the process keeps a count
//! of its own until it exits, and the library is finalized when that and every endpoint's are gone.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::calls::{Calls, Code, OK, Trouble};
use super::complaint;
use super::tables::{psm, psm2};
use crate::sys::{Variables, start_library};
use crate::transport::Fault;

/// A library that has started. It is finalized when this is dropped.
pub struct Library<C: Calls> {
    pub(super) calls: C,
    /// How many are open. Opening holds the lock.
    endpoints: Mutex<usize>,
    /// Set while a close that was given up on may still hold the library's lock.
    pub(super) is_stuck: AtomicBool,
}

/// A failed call, in the library's words.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{text}")]
pub struct Error {
    pub trouble: Trouble,
    text: String,
}

/// The outcome of a process's one attempt to start a library.
pub struct Slot<C: Calls> {
    outcome: Mutex<Option<Result<Arc<Library<C>>, Fault>>>,
    process: AtomicU32,
}

/// A table of functions whose library the whole process shares.
pub trait Shared: Calls {
    fn slot() -> &'static Slot<Self>;
}

impl Shared for psm2::Table {
    fn slot() -> &'static Slot<Self> {
        static SLOT: Slot<psm2::Table> = Slot::new();
        &SLOT
    }
}

impl Shared for psm::Table {
    fn slot() -> &'static Slot<Self> {
        static SLOT: Slot<psm::Table> = Slot::new();
        &SLOT
    }
}

impl<C: Shared> Library<C> {
    /// The process's library. Without an adapter it is not even loaded.
    pub fn shared() -> Result<Arc<Self>, Fault> {
        extern "C" fn at_exit<C: Shared>() {
            C::slot().release();
        }
        if !C::GENERATION.has_adapter() {
            return Err(no_adapter::<C>());
        }
        C::slot().get_or_start(|| {
            // SAFETY: the handler is a plain function that does not unwind.
            unsafe { libc::atexit(at_exit::<C>) };
            C::load()
        })
    }
}

impl<C: Calls> Library<C> {
    fn start(load: impl FnOnce() -> Result<C, String>) -> Result<Self, Fault> {
        let generation = C::GENERATION;
        let (file, package) = (generation.file, generation.package);
        let (mut major, mut minor) = C::VERSION;
        let devices = generation.device_list();
        let variables = Variables::for_loading().unless_set(generation.devices_variable, devices);
        let started = start_library(variables, || {
            // SAFETY: this is the first call, and the slot sees that it is made once.
            load().map(|calls| (unsafe { calls.init(&mut major, &mut minor) }, calls))
        });
        let (code, calls) = started.map_err(|error| {
            Fault::new(
                format!("the library {file} could not be loaded ({error})"),
                format!("install {package}, or add its folder to LD_LIBRARY_PATH"),
            )
        })?;
        if code != OK {
            // PSM2 counts even a failed start, and crashes if it is then finalized.
            return Err(Fault::new(
                format!("{file} did not start ({})", Error::new(&calls, code)),
                format!("check that the {} driver is loaded", generation.driver),
            ));
        }
        let library = Self {
            calls,
            endpoints: Mutex::new(0),
            is_stuck: AtomicBool::new(false),
        };
        if major != C::VERSION.0 {
            return Err(Fault::new(
                format!("{file} has version {major}.{minor} of the interface, so it is a stand-in"),
                format!("use the transport psm2 on Omni-Path, or install {package}"),
            ));
        }
        // SAFETY: the library has started.
        unsafe { library.calls.register_handler() };
        tracing::debug!(file, major, minor, "started");
        Ok(library)
    }

    pub(super) fn endpoints(&self) -> MutexGuard<'_, usize> {
        self.endpoints
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// How many adapters the host has: at least one.
    pub(super) fn units(&self) -> Result<u32, Fault> {
        let mut units = 0;
        // SAFETY: the library has started.
        let code = unsafe { self.calls.num_devunits(&mut units) };
        let found = code == OK && units > 0;
        found.then_some(units).ok_or_else(no_adapter::<C>)
    }
}

impl<C: Calls> Drop for Library<C> {
    fn drop(&mut self) {
        // SAFETY: the library has started, and each open endpoint holds a count.
        unsafe { self.calls.finalize() };
    }
}

impl<C: Calls> Slot<C> {
    pub(super) const fn new() -> Self {
        Self {
            outcome: Mutex::new(None),
            process: AtomicU32::new(0),
        }
    }

    pub(super) fn get_or_start(
        &self,
        load: impl FnOnce() -> Result<C, String>,
    ) -> Result<Arc<Library<C>>, Fault> {
        let mut outcome = self.outcome.lock().unwrap_or_else(PoisonError::into_inner);
        let start = || {
            self.process.store(std::process::id(), Ordering::Relaxed);
            Library::start(load).map(Arc::new)
        };
        outcome.get_or_insert_with(start).clone()
    }

    /// Gives up the process's own count. A forked child has none to give.
    pub(super) fn release(&self) {
        if self.process.load(Ordering::Relaxed) == std::process::id()
            && let Ok(mut outcome) = self.outcome.try_lock()
        {
            let fault = Fault::new("the process is exiting", "open the transport earlier");
            *outcome = Some(Err(fault));
        }
    }
}

impl Error {
    pub(super) fn ours(trouble: Trouble, text: &str) -> Self {
        Self {
            trouble,
            text: text.into(),
        }
    }

    #[cold]
    pub(super) fn new<C: Calls>(calls: &C, code: Code) -> Self {
        let noted = complaint::take();
        Self {
            trouble: C::trouble(code),
            text: match noted.is_empty() {
                true => calls.describe(code),
                false => noted,
            },
        }
    }
}

fn no_adapter<C: Calls>() -> Fault {
    let generation = C::GENERATION;
    Fault::new(
        format!("no adapter was found for {}", generation.hardware),
        format!(
            "check that the {} driver is loaded and {} exists, or choose another transport",
            generation.driver,
            generation.device_node.to_string_lossy(),
        ),
    )
}

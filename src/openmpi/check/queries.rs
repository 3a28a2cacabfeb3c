//! Sees `MPI_Request_get_status`, after which a program may use a buffer though it has not waited.
//!
//! Open MPI answers it without entering the plugin, so the program's calls take a detour.

use std::ffi::c_int;
use std::mem::transmute;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use super::checker;
use crate::diagnose::stack::{Detour, Imports};
use crate::openmpi::abi::SUCCESS;
use crate::openmpi::lock::lock_if_open;

const NAMES: [&str; 4] = [
    "Request_get_status",
    "Request_get_status_any",
    "Request_get_status_all",
    "Request_get_status_some",
];
static REAL: [AtomicUsize; 4] = [const { AtomicUsize::new(0) }; 4];
static IMPORTS: Mutex<Option<Imports>> = Mutex::new(None);
static IS_BLIND: AtomicBool = AtomicBool::new(false);

/// Each has at most five arguments, which travel in registers.
type Function = unsafe extern "C" fn(usize, *mut c_int, usize, usize, usize) -> c_int;

/// Deals with the files that have been loaded since the last call.
pub fn watch() {
    let wrappers: [Function; 4] = [query::<0>, query::<1>, query::<2>, query::<3>];
    let detours = (0..NAMES.len()).map(|index| Detour {
        name: NAMES[index],
        wrapper: wrappers[index] as usize,
        real: &REAL[index],
    });
    let mut imports = IMPORTS.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: each wrapper passes on its function's arguments, and the plugin is never unloaded.
    (imports.get_or_insert_with(|| unsafe { Imports::new(detours) })).redirect();
}

/// Whether the program has asked about several requests at once, so that any might be over.
pub fn is_blind() -> bool {
    IS_BLIND.load(Ordering::Relaxed)
}

unsafe extern "C" fn query<const INDEX: usize>(
    handle: usize,
    is_over: *mut c_int,
    third: usize,
    fourth: usize,
    fifth: usize,
) -> c_int {
    // SAFETY: `Imports` has stored the function, and the arguments are its caller's. The first
    // function has set its flag if it has succeeded.
    let (result, is_over) = unsafe {
        let real = transmute::<usize, Function>(REAL[INDEX].load(Ordering::Acquire));
        let result = real(handle, is_over, third, fourth, fifth);
        (result, INDEX == 0 && result == SUCCESS && *is_over != 0)
    };
    if INDEX > 0 {
        IS_BLIND.store(true, Ordering::Relaxed);
    } else if is_over && let Some(mut plugin) = lock_if_open() {
        let plugin = &mut *plugin;
        checker::with(&mut plugin.worker, &plugin.names, |checker, _| {
            checker.operations.settle(handle);
            (checker.operations.get(handle)).map(|operation| operation.checksum = None)
        });
    }
    result
}

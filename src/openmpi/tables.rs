//! Takes Open MPI's tables of point-to-point calls and of waits, and gives them back.
//!
//! No other file writes to them.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::abi::ffi::ompi_request_fns_t;
use super::abi::{abi, symbols};
use super::p2p::observer::Observer;
use super::p2p::pml::{self, Entries};
use super::p2p::pool::Pool;
use super::p2p::wait_calls;

static TAKEN: Mutex<Taken> = Mutex::new(Taken {
    pml: None,
    waits: None,
    takes_all: false,
});

/// Each table is `None` if some other layer has replaced it, and expects to see every call.
struct Taken {
    pml: Option<Table<Entries>>,
    waits: Option<Table<ompi_request_fns_t>>,
    takes_all: bool,
}

/// One of Open MPI's arrays of functions, with what it held before.
#[derive(Clone, Copy)]
struct Table<T> {
    place: NonNull<T>,
    original: T,
}

// SAFETY: it is a static variable of Open MPI's.
unsafe impl<T> Send for Table<T> {}

/// Finds the tables. With `shortcut` off, pml/cm keeps the entries that it gets right.
///
/// # Safety
/// MPI must be starting, and have chosen its PML.
pub unsafe fn take(shortcut: bool) {
    let function = |name| symbols::address::<c_void>(name).map(|it| it.addr().get());
    // Monitoring puts pml/cm's table aside, and calls whatever it holds.
    let candidates = [
        NonNull::new(symbols().mca_pml),
        symbols::address(c"pml_selected_module"),
    ];
    // SAFETY: each is a PML's table, which begins with `add_procs`, and nothing else uses it yet.
    unsafe {
        let is_cms = |table: &NonNull<c_void>| {
            Some(table.cast().read()) == function(c"mca_pml_cm_add_procs")
        };
        let pml = candidates.into_iter().flatten().find(is_cms);
        let waits = NonNull::new(symbols().ompi_request_functions).map(|it| Table::new(it));
        let stock = function(c"ompi_request_default_wait_any");
        *TAKEN.lock().expect("no holder panics") = Taken {
            pml: pml.map(|table| Table::new(table.byte_add(abi().pml_entries).cast())),
            waits: waits.filter(|it| it.original.req_wait_any.map(|it| it as usize) == stock),
            takes_all: shortcut,
        };
    }
}

/// Fills the tables with the entries for one kind of observer. It may be done again, from any
/// thread, while the job runs: a call that has begun ends as it began.
pub fn install<O: Observer>(pool: &mut Pool) {
    let taken = TAKEN.lock().expect("no holder panics");
    pool.set_methods(pml::methods::<O>());
    if let Some(table) = taken.pml {
        let (ours, cm) = (pml::entries::<O>(), table.original);
        // pml/cm's sends resend old data, leak and lose errors, and its blocking calls never sleep.
        let mended = Entries {
            irecv_init: cm.irecv_init,
            irecv: cm.irecv,
            iprobe: cm.iprobe,
            improbe: cm.improbe,
            imrecv: cm.imrecv,
            ..ours
        };
        table.fill(if taken.takes_all || O::SEES_ALL {
            ours
        } else {
            mended
        });
    }
    if let Some(table) = taken.waits {
        table.fill(wait_calls::entries::<O>(table.original));
    }
}

pub fn give_back() {
    let mut taken = TAKEN.lock().expect("no holder panics");
    (taken.pml.take()).inspect(|table| table.fill(table.original));
    (taken.waits.take()).inspect(|table| table.fill(table.original));
}

impl<T: Copy> Table<T> {
    /// # Safety
    /// It must be a lasting structure of nothing but pointers to functions.
    unsafe fn new(place: NonNull<T>) -> Self {
        // SAFETY: the caller vouches for it.
        let original = unsafe { place.read() };
        Self { place, original }
    }

    /// A word at a time, as other threads may be calling through it.
    fn fill(self, entries: T) {
        let (from, into) = (
            (&raw const entries).cast::<usize>(),
            self.place.cast::<usize>(),
        );
        for index in 0..size_of::<T>() / size_of::<usize>() {
            // SAFETY: both are made of so many words.
            unsafe {
                let word = AtomicUsize::from_ptr(into.add(index).as_ptr());
                word.store(from.add(index).read(), Ordering::Release);
            }
        }
    }
}

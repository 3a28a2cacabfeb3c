//! Makes threads take turns at a request of pml/cm's, which has no locks of its own.
//!
//! Its callback wakes the request's owner, and only then records that it has run. The owner,
//! freeing or restarting the request meanwhile, would recycle it twice or have its convertor
//! rewound in mid-send. So those three are wrapped, for any request that another thread may finish.

use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::ffi::{self, mca_mtl_request_t, ompi_request_t};
use super::live::Live;
use super::lock;

/// The requests in use, by address, each with its thread. It is kept apart from them, as a
/// request may be recycled before its turn ends.
static TURNS: Mutex<Vec<(usize, libc::pthread_t)>> = Mutex::new(Vec::new());

static mut FREE_SEND: ffi::ompi_request_free_fn_t = None;
static mut FREE_RECEIVE: ffi::ompi_request_free_fn_t = None;
static START: Mutex<ffi::ompi_request_start_fn_t> = Mutex::new(None);

/// # Safety
/// pml/cm must be enabled, and no other thread inside MPI.
pub unsafe fn learn_functions() {
    // SAFETY: the caller vouches for both.
    unsafe {
        FREE_SEND = ffi::tagmq_free_function(true);
        FREE_RECEIVE = ffi::tagmq_free_function(false);
    }
}

/// # Safety
/// pml/cm must have just passed the request to us.
#[inline(always)]
pub unsafe fn adopt_send(request: Live, is_buffered: bool) {
    if !lock::is_shared() {
        return;
    }
    // SAFETY: no other thread knows of the request yet.
    unsafe {
        let owner = &mut *request.owner();
        owner.req_free = Some(free_send);
        let is_ours = |theirs| std::ptr::fn_addr_eq(theirs, start as Start);
        if owner.req_persistent && !owner.req_start.is_some_and(is_ours) {
            *unpoisoned(&START) = owner.req_start.replace(start);
        }
        // pml/cm would do this once we return, when the callback may be doing it too.
        if is_buffered {
            request.complete_early();
        }
        request.wrap_callback(call_back);
    }
}

/// # Safety
/// As for `adopt_send`.
#[inline(always)]
pub unsafe fn adopt_receive(request: Live) {
    if lock::is_shared() {
        // SAFETY: no other thread knows of the request yet. MPI_Recv's is never freed, but has
        // room for the field.
        unsafe {
            (*request.owner()).req_free = Some(free_receive);
            request.wrap_callback(call_back);
        }
    }
}

unsafe extern "C" fn call_back(request: *mut mca_mtl_request_t) {
    // SAFETY: `wrap_callback` put us in the place of this request's own callback.
    unsafe {
        let request = Live::new(request);
        in_turn(request.owner(), || request.call_wrapped());
    }
}

unsafe extern "C" fn free_send(handle: *mut *mut ompi_request_t) -> c_int {
    // SAFETY: Open MPI vouches for the handle, and `learn_functions` came before any request.
    unsafe { in_turn(*handle, || FREE_SEND.unwrap_unchecked()(handle)) }
}

unsafe extern "C" fn free_receive(handle: *mut *mut ompi_request_t) -> c_int {
    // SAFETY: as above.
    unsafe { in_turn(*handle, || FREE_RECEIVE.unwrap_unchecked()(handle)) }
}

type Start = unsafe extern "C" fn(usize, *mut *mut ompi_request_t) -> c_int;

/// Only waits for callbacks that have begun. Keeping the turn could deadlock, as starting a
/// request runs the callbacks of others.
unsafe extern "C" fn start(count: usize, requests: *mut *mut ompi_request_t) -> c_int {
    let start = *unpoisoned(&START);
    // SAFETY: Open MPI vouches for them, and `adopt_send` saved the function that we replaced.
    unsafe {
        (0..count).for_each(|index| in_turn(*requests.add(index), || ()));
        start.unwrap_unchecked()(count, requests)
    }
}

/// A thread may nest turns, as a callback may free its own request.
fn in_turn<T>(request: *mut ompi_request_t, work: impl FnOnce() -> T) -> T {
    // SAFETY: it has no conditions.
    let turn = (request.addr(), unsafe { libc::pthread_self() });
    loop {
        let mut turns = unpoisoned(&TURNS);
        if !(turns.iter()).any(|other| other.0 == turn.0 && other.1 != turn.1) {
            break turns.push(turn);
        }
        drop(turns);
        std::thread::yield_now();
    }
    let result = work();
    let mut turns = unpoisoned(&TURNS);
    if let Some(at) = turns.iter().position(|&other| other == turn) {
        turns.swap_remove(at);
    }
    result
}

fn unpoisoned<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

//! Open MPI's table of wait and test calls, which the stock collectives use too.
//!
//! Ours wait in `wait::until`, so that they can sleep, and then leave most of the handing back to
//! Open MPI's. They also mend its treatment of persistent requests that have failed.

use std::ffi::c_int;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{ptr, slice};

use super::any_request::AnyRequest;
use super::client::has_any_failed;
use super::comm::Comm;
use super::ffi::{self, ompi_request_fns_t, ompi_request_t, ompi_status_public_t as Status};
use super::lock::lock;
use super::request::{Kind, Operation, Owner, Request};
use super::wait::{self, Awaited};
use super::{SUCCESS, completion};
use crate::openmpi::symbols;

type Handle = *mut ompi_request_t;

const IN_STATUS: c_int = ffi::MPI_ERR_IN_STATUS as c_int;
const EMPTY: Status = Status {
    MPI_SOURCE: ffi::MPI_ANY_SOURCE,
    MPI_TAG: ffi::MPI_ANY_TAG,
    MPI_ERROR: SUCCESS,
    _cancelled: 0,
    _ucount: 0,
};

static ORIGINAL: OnceLock<ompi_request_fns_t> = OnceLock::new();
/// Whether every request of the type `OMPI_REQUEST_PML` is ours, rather than pml/cm's.
static OWNS_REQUESTS: AtomicBool = AtomicBool::new(false);

/// Does nothing if something else, such as message logging, has replaced the calls.
///
/// # Safety
/// MPI must be starting.
pub unsafe fn install(owns_requests: bool) {
    OWNS_REQUESTS.store(owns_requests, Ordering::Relaxed);
    // SAFETY: nothing uses the table yet.
    let found = unsafe { ffi::ompi_request_functions };
    let default = symbols::address::<u8>(c"ompi_request_default_wait_any");
    if found.req_wait_any.map(|call| call as usize) != default.map(|call| call.addr().get()) {
        return;
    }
    ORIGINAL.get_or_init(|| found);
    let ours = ompi_request_fns_t {
        req_wait: Some(wait),
        req_wait_any: Some(wait_any),
        req_wait_all: Some(wait_all),
        req_wait_some: Some(wait_some),
        req_test: Some(test),
        req_test_any: Some(test_any),
        req_test_all: Some(test_all),
        req_test_some: Some(test_some),
    };
    // SAFETY: as above.
    unsafe { ffi::ompi_request_functions = ours };
}

/// # Safety
/// MPI must be ending.
pub unsafe fn remove() {
    if let Some(&original) = ORIGINAL.get() {
        // SAFETY: nothing uses the table any more.
        unsafe { ffi::ompi_request_functions = original };
    }
}

/// The caller's array of handles.
#[derive(Clone, Copy)]
struct Handles(*mut Handle, usize);

impl Handles {
    /// Not to be kept across anything that frees a request.
    #[inline(always)]
    fn requests<'a>(self) -> &'a [AnyRequest] {
        match self.1 {
            0 => &[],
            // SAFETY: only Open MPI's callers supply an array, and all their handles are alive.
            count => unsafe { slice::from_raw_parts(self.0.cast(), count) },
        }
    }

    #[inline(always)]
    fn replace(self, index: usize, request: Handle) {
        assert!(index < self.1);
        // SAFETY: it is in the array, which is ours until the call returns.
        unsafe { self.0.add(index).write(request) };
    }

    /// Returns once one is complete, or none is active.
    #[inline(always)]
    fn await_any(self) {
        let requests = self.requests();
        let is_over = || {
            let mut active = requests
                .iter()
                .filter(|request| !request.is_inactive())
                .peekable();
            active.peek().is_none() || active.any(|request| request.is_complete())
        };
        if !is_over() {
            let needs_all = false;
            wait::until(
                lock(),
                Awaited::Requests {
                    requests,
                    needs_all,
                },
                |_| is_over(),
            );
        }
    }

    /// Returns once all are complete, or one has failed, as the others might then never end.
    #[inline(always)]
    fn await_all(self) {
        let (requests, mut done) = (self.requests(), 0);
        let has_failed = |request: &AnyRequest| {
            !request.is_inactive() && request.is_complete() && request.status().MPI_ERROR != SUCCESS
        };
        let mut is_over = || {
            while let Some(request) = requests.get(done) {
                if !request.is_complete() && !request.is_inactive() {
                    return has_any_failed() && requests.iter().any(has_failed);
                }
                done += 1;
            }
            true
        };
        if !is_over() {
            let needs_all = true;
            wait::until(
                lock(),
                Awaited::Requests {
                    requests,
                    needs_all,
                },
                |_| is_over(),
            );
        }
    }

    /// Runs one of Open MPI's own calls, and mends its result.
    #[inline(always)]
    fn hand_back(self, call: impl FnOnce(&ompi_request_fns_t) -> Option<c_int>) -> c_int {
        let is_missed =
            |&request: &AnyRequest| request.is_inactive() && is_failed_persistent(request);
        match call_original(call) {
            // Some of them end a persistent request without a look at its error.
            SUCCESS if has_any_failed() && self.requests().iter().any(is_missed) => {
                self.shield_persistent(IN_STATUS)
            }
            SUCCESS => SUCCESS,
            error => self.shield_persistent(error),
        }
    }

    /// After an error, MPI's bindings free every request that has one, and before 5.0.10 even
    /// those that are persistent. So each of these is replaced by a stand-in, and freeing that
    /// puts it back.
    #[cold]
    fn shield_persistent(self, error: c_int) -> c_int {
        for index in 0..self.1 {
            let original = self.requests()[index];
            if !is_failed_persistent(original) {
                continue;
            }
            let status = original.status();
            if original.is_inactive() {
                original.set_status(EMPTY);
            }
            // SAFETY: a request of this type has a communicator, and holds it.
            let comm = unsafe { Comm::new((*original.raw()).req_mpi_object.comm) };
            let operation = Operation {
                kind: Kind::Receive,
                peer: None,
                rank: status.MPI_SOURCE,
                tag: status.MPI_TAG,
            };
            let stand_in = lock().pool().take(comm, operation);
            stand_in.set_owner(Owner::StandIn(original.raw()));
            stand_in.view().set_status(status);
            self.replace(index, stand_in.raw());
        }
        error
    }
}

#[inline(always)]
fn call_original(call: impl FnOnce(&ompi_request_fns_t) -> Option<c_int>) -> c_int {
    let call = || {
        ORIGINAL
            .get()
            .and_then(call)
            .expect("`install` saved a full table")
    };
    match OWNS_REQUESTS.load(Ordering::Relaxed) {
        true => call(),
        false => completion::in_turn(call),
    }
}

fn is_failed_persistent(request: AnyRequest) -> bool {
    request.class() == (ffi::OMPI_REQUEST_PML, true)
        && request.is_complete()
        && request.status().MPI_ERROR != SUCCESS
}

unsafe extern "C" fn wait(handle: *mut Handle, status: *mut Status) -> c_int {
    let handles = Handles(handle, 1);
    let (requests, needs_all) = (handles.requests(), true);
    let request = requests[0];
    if !request.is_complete() {
        wait::until(
            lock(),
            Awaited::Requests {
                requests,
                needs_all,
            },
            |_| request.is_complete(),
        );
    }
    // SAFETY: the arguments are the caller's.
    handles.hand_back(|calls| Some(unsafe { calls.req_wait?(handle, status) }))
}

unsafe extern "C" fn wait_any(
    count: usize,
    array: *mut Handle,
    index: *mut c_int,
    status: *mut Status,
) -> c_int {
    let handles = Handles(array, count);
    handles.await_any();
    // SAFETY: the arguments are the caller's.
    handles.hand_back(|calls| Some(unsafe { calls.req_wait_any?(count, array, index, status) }))
}

unsafe extern "C" fn wait_some(
    count: usize,
    array: *mut Handle,
    found: *mut c_int,
    indices: *mut c_int,
    statuses: *mut Status,
) -> c_int {
    let handles = Handles(array, count);
    handles.await_any();
    handles.hand_back(|calls| {
        // SAFETY: the arguments are the caller's.
        Some(unsafe { calls.req_wait_some?(count, array, found, indices, statuses) })
    })
}

/// Open MPI's own misses a persistent request that has already failed, and with threads it can
/// hang on any that has.
unsafe extern "C" fn wait_all(count: usize, array: *mut Handle, statuses: *mut Status) -> c_int {
    let handles = Handles(array, count);
    handles.await_all();
    let (owns_requests, mut has_errors) = (OWNS_REQUESTS.load(Ordering::Relaxed), false);
    // One hold of the lock serves a run of our own requests.
    let mut held = None;
    for index in 0..count {
        let request = handles.requests()[index];
        let mut status = EMPTY;
        if request.is_inactive() {
        } else if !request.is_complete() {
            status.MPI_ERROR = ffi::MPI_ERR_PENDING as c_int;
        } else if ptr::eq(request.raw(), &raw const ffi::ompi_request_empty) {
            status = request.status();
            handles.replace(index, (&raw mut ffi::ompi_request_null).cast());
        } else if owns_requests && request.class().0 == ffi::OMPI_REQUEST_PML {
            status = request.status();
            if request.class().1 {
                request.deactivate();
            } else if status.MPI_ERROR == SUCCESS {
                // SAFETY: every request of this type is ours.
                let request = unsafe { Request::from_raw(request.raw()) };
                handles.replace(index, (&raw mut ffi::ompi_request_null).cast());
                held = Some(completion::let_go(held.unwrap_or_else(lock), request));
            }
        } else {
            held = None;
            status.MPI_ERROR = call_original(|calls| {
                // SAFETY: the handle is in the caller's array.
                Some(unsafe { calls.req_wait?(array.add(index), &mut status) })
            });
        }
        has_errors |= status.MPI_ERROR != SUCCESS;
        if !statuses.is_null() {
            // SAFETY: the caller has a status for each request.
            unsafe { statuses.add(index).write(status) };
        }
    }
    drop(held);
    match has_errors {
        true => handles.shield_persistent(IN_STATUS),
        false => SUCCESS,
    }
}

unsafe extern "C" fn test(handle: *mut Handle, is_over: *mut c_int, status: *mut Status) -> c_int {
    // SAFETY: the arguments are the caller's.
    Handles(handle, 1).hand_back(|calls| Some(unsafe { calls.req_test?(handle, is_over, status) }))
}

unsafe extern "C" fn test_any(
    count: usize,
    array: *mut Handle,
    index: *mut c_int,
    is_over: *mut c_int,
    status: *mut Status,
) -> c_int {
    Handles(array, count).hand_back(|calls| {
        // SAFETY: the arguments are the caller's.
        Some(unsafe { calls.req_test_any?(count, array, index, is_over, status) })
    })
}

unsafe extern "C" fn test_all(
    count: usize,
    array: *mut Handle,
    is_over: *mut c_int,
    statuses: *mut Status,
) -> c_int {
    Handles(array, count).hand_back(|calls| {
        // SAFETY: the arguments are the caller's.
        Some(unsafe { calls.req_test_all?(count, array, is_over, statuses) })
    })
}

unsafe extern "C" fn test_some(
    count: usize,
    array: *mut Handle,
    found: *mut c_int,
    indices: *mut c_int,
    statuses: *mut Status,
) -> c_int {
    Handles(array, count).hand_back(|calls| {
        // SAFETY: the arguments are the caller's.
        Some(unsafe { calls.req_test_some?(count, array, found, indices, statuses) })
    })
}

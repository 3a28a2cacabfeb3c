//! Open MPI's table of wait and test calls, which the stock collectives use too.
//!
//! Ours wait in `wait::until`, so that they can sleep, and then leave most of the handing back to
//! Open MPI's. They also mend its treatment of persistent requests that have failed.

use std::ffi::c_int;
use std::sync::OnceLock;

use super::client::has_any_failed;
use super::observer::Observer;
use super::request::{Kind, Operation, Owner};
use super::wait::{self, Awaited};
use super::{completion, pml, progress};
use crate::openmpi::abi::ffi::{
    self, ompi_request_fns_t, ompi_request_t, ompi_status_public_t as Status,
};
use crate::openmpi::abi::{SUCCESS, symbols};
use crate::openmpi::lock::lock;
use crate::openmpi::objects::any_request::AnyRequest;
use crate::openmpi::objects::comm::Comm;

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

/// Ours, which leave some of their work to Open MPI's own.
pub fn entries<O: Observer>(original: ompi_request_fns_t) -> ompi_request_fns_t {
    ORIGINAL.get_or_init(|| original);
    ompi_request_fns_t {
        req_wait: Some(wait::<O>),
        req_wait_any: Some(wait_any::<O>),
        req_wait_all: Some(wait_all::<O>),
        req_wait_some: Some(wait_some::<O>),
        req_test: Some(test::<O>),
        req_test_any: Some(test_any::<O>),
        req_test_all: Some(test_all::<O>),
        req_test_some: Some(test_some::<O>),
    }
}

/// The caller's array of handles.
#[derive(Clone, Copy)]
struct Handles(*mut Handle, usize);

impl Handles {
    /// Begins a call.
    #[inline(always)]
    fn observe<O: Observer>(self) -> O {
        let observer = O::of_requests(self.requests());
        progress::count_call();
        observer
    }

    /// Not to be kept across anything that frees a request.
    #[inline(always)]
    fn requests<'a>(self) -> &'a [AnyRequest] {
        // SAFETY: only Open MPI's callers supply an array, and all their handles are alive.
        unsafe { AnyRequest::array(self.0, self.1) }
    }

    #[inline(always)]
    fn replace(self, index: usize, request: Handle) {
        assert!(index < self.1);
        // SAFETY: it is in the array, which is ours until the call returns.
        unsafe { self.0.add(index).write(request) };
    }

    /// The handle at one place, as an array of its own.
    #[inline(always)]
    fn one(self, index: usize) -> Self {
        assert!(index < self.1);
        Self(self.0.wrapping_add(index), 1)
    }

    #[inline(always)]
    fn await_until(self, needs_all: bool, mut is_over: impl FnMut() -> bool) {
        if !is_over() {
            let requests = self.requests();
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

    /// Returns the place of one that is complete, or `None` if none is active.
    #[inline(always)]
    fn await_any(self, observer: &mut impl Observer) -> Option<usize> {
        let (requests, mut ended) = (self.requests(), None);
        if requests.iter().all(|request| request.is_inactive()) {
            return None;
        }
        self.await_until(false, || {
            ended = requests.iter().position(|request| request.has_ended());
            ended.is_some()
        });
        ended.inspect(|&index| observer.saw_end(requests[index]))
    }

    /// Returns once all are complete, or one has failed, as the others might then never end.
    #[inline(always)]
    fn await_all(self, observer: &mut impl Observer) {
        let (requests, mut done) = (self.requests(), 0);
        let has_failed = |it: &AnyRequest| it.has_ended() && it.status().MPI_ERROR != SUCCESS;
        self.await_until(true, || {
            while let Some(&request) = requests.get(done) {
                if !request.is_complete() && !request.is_inactive() {
                    return has_any_failed() && requests.iter().any(has_failed);
                }
                observer.saw_end(request);
                done += 1;
            }
            true
        });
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
            let comm = unsafe { Comm::new(original.comm()) };
            let operation = Operation::new(Kind::Receive, None, status.MPI_SOURCE, status.MPI_TAG);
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
    (ORIGINAL.get().and_then(call)).expect("`entries` saved a full table")
}

fn is_failed_persistent(request: AnyRequest) -> bool {
    request.class() == (ffi::OMPI_REQUEST_PML, true)
        && request.is_complete()
        && request.status().MPI_ERROR != SUCCESS
}

unsafe extern "C" fn wait<O: Observer>(handle: *mut Handle, status: *mut Status) -> c_int {
    let handles = Handles(handle, 1);
    let (mut observer, request) = (handles.observe::<O>(), handles.requests()[0]);
    handles.await_until(true, || request.is_complete());
    observer.saw_end(request);
    // SAFETY: the arguments are the caller's.
    handles.hand_back(|calls| Some(unsafe { calls.req_wait?(handle, status) }))
}

/// From 5.0 on, Open MPI's own leaves the status unfilled when a peer has died.
unsafe extern "C" fn wait_any<O: Observer>(
    count: usize,
    array: *mut Handle,
    index: *mut c_int,
    status: *mut Status,
) -> c_int {
    let handles = Handles(array, count);
    let mut observer = handles.observe::<O>();
    let ended = handles.await_any(&mut observer);
    // SAFETY: the arguments are the caller's.
    handles.hand_back(|calls| unsafe {
        let Some(ended) = ended else {
            return Some(calls.req_wait_any?(count, array, index, status));
        };
        *index = ended as c_int;
        Some(calls.req_wait?(handles.one(ended).0, status))
    })
}

unsafe extern "C" fn wait_some<O: Observer>(
    count: usize,
    array: *mut Handle,
    found: *mut c_int,
    indices: *mut c_int,
    statuses: *mut Status,
) -> c_int {
    let handles = Handles(array, count);
    let mut observer = handles.observe::<O>();
    handles.await_any(&mut observer);
    handles.hand_back(|calls| {
        // SAFETY: the arguments are the caller's.
        Some(unsafe { calls.req_wait_some?(count, array, found, indices, statuses) })
    })
}

/// Open MPI's own misses a persistent request that has already failed, and with threads it can
/// hang on any that has.
unsafe extern "C" fn wait_all<O: Observer>(
    count: usize,
    array: *mut Handle,
    statuses: *mut Status,
) -> c_int {
    let handles = Handles(array, count);
    let mut observer = handles.observe::<O>();
    handles.await_all(&mut observer);
    let (empty, null) = (symbols().ompi_request_empty, symbols().ompi_request_null);
    let mut has_errors = false;
    // One hold of the lock serves a run of our own requests.
    let mut held = None;
    for index in 0..count {
        let request = handles.requests()[index];
        let mut status = EMPTY;
        if request.is_inactive() {
        } else if !request.is_complete() {
            status.MPI_ERROR = ffi::MPI_ERR_PENDING as c_int;
        } else if request.raw() == empty {
            status = request.status();
            handles.replace(index, null);
        } else if let Some(ours) = pml::ours(request) {
            status = request.status();
            if request.class().1 {
                request.deactivate();
            } else if status.MPI_ERROR == SUCCESS {
                handles.replace(index, null);
                held = Some(completion::let_go(held.unwrap_or_else(lock), ours));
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

unsafe extern "C" fn test<O: Observer>(
    handle: *mut Handle,
    is_over: *mut c_int,
    status: *mut Status,
) -> c_int {
    let handles = Handles(handle, 1);
    let _observer = handles.observe::<O>();
    // SAFETY: the arguments are the caller's.
    handles.hand_back(|calls| Some(unsafe { calls.req_test?(handle, is_over, status) }))
}

unsafe extern "C" fn test_any<O: Observer>(
    count: usize,
    array: *mut Handle,
    index: *mut c_int,
    is_over: *mut c_int,
    status: *mut Status,
) -> c_int {
    let handles = Handles(array, count);
    let _observer = handles.observe::<O>();
    handles.hand_back(|calls| {
        // SAFETY: the arguments are the caller's.
        Some(unsafe { calls.req_test_any?(count, array, index, is_over, status) })
    })
}

unsafe extern "C" fn test_all<O: Observer>(
    count: usize,
    array: *mut Handle,
    is_over: *mut c_int,
    statuses: *mut Status,
) -> c_int {
    let handles = Handles(array, count);
    let _observer = handles.observe::<O>();
    handles.hand_back(|calls| {
        // SAFETY: the arguments are the caller's.
        Some(unsafe { calls.req_test_all?(count, array, is_over, statuses) })
    })
}

unsafe extern "C" fn test_some<O: Observer>(
    count: usize,
    array: *mut Handle,
    found: *mut c_int,
    indices: *mut c_int,
    statuses: *mut Status,
) -> c_int {
    let handles = Handles(array, count);
    let _observer = handles.observe::<O>();
    handles.hand_back(|calls| {
        // SAFETY: the arguments are the caller's.
        Some(unsafe { calls.req_test_some?(count, array, found, indices, statuses) })
    })
}

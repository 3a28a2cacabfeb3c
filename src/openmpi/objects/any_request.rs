//! The fields that every request of Open MPI's has, and the inline functions that complete one.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, Ordering};

use super::{comm, threads};
use crate::matching::Key;
use crate::openmpi::abi::SUCCESS;
use crate::openmpi::abi::ffi::{self, ompi_request_t, ompi_status_public_t, ompi_wait_sync_t};

/// The values of `req_complete`, unless it points to a thread that waits in Open MPI's own way.
pub const PENDING: *mut c_void = ptr::null_mut();
pub const COMPLETED: *mut c_void = ptr::without_provenance_mut(1);

/// This is Open MPI's part of a living request, which need not be ours.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct AnyRequest(*mut ompi_request_t);

/// Reads a field. Each is written only by the thread that starts, ends or waits on the request.
macro_rules! field {
    ($request:ident.$($field:ident).+) => {{
        // SAFETY: it is alive, and its holder does not race with those threads.
        unsafe { (*$request.0).$($field).+ }
    }};
}

impl AnyRequest {
    /// # Safety
    /// It must stay alive while the result is used.
    #[inline(always)]
    pub unsafe fn new(request: *mut ompi_request_t) -> Self {
        Self(request)
    }

    /// # Safety
    /// The array must have that many handles, and none may be freed while the result is used.
    #[inline(always)]
    pub unsafe fn array<'a>(array: *const *mut ompi_request_t, count: usize) -> &'a [Self] {
        match count {
            0 => &[],
            // SAFETY: the caller vouches for it.
            _ => unsafe { std::slice::from_raw_parts(array.cast(), count) },
        }
    }

    #[inline(always)]
    pub fn raw(self) -> *mut ompi_request_t {
        self.0
    }

    #[inline(always)]
    fn completion(&self) -> &AtomicPtr<c_void> {
        // SAFETY: it is alive, and Open MPI too treats this field as an atomic.
        unsafe { AtomicPtr::from_ptr(&raw mut (*self.0).req_complete) }
    }

    #[inline(always)]
    pub fn is_complete(self) -> bool {
        self.completion().load(Ordering::Acquire) == COMPLETED
    }

    /// Null requests are inactive too.
    #[inline(always)]
    pub fn is_inactive(self) -> bool {
        field!(self.req_state) == ffi::OMPI_REQUEST_INACTIVE
    }

    /// Whether it has started, and has yet to be waited for.
    #[inline(always)]
    pub fn has_ended(self) -> bool {
        !self.is_inactive() && self.is_complete()
    }

    #[inline(always)]
    pub fn is_pending(self) -> bool {
        !self.is_inactive() && !self.is_complete()
    }

    /// Not every kind of request sets it.
    #[inline(always)]
    pub fn comm(self) -> *mut ffi::ompi_communicator_t {
        field!(self.req_mpi_object.comm)
    }

    #[inline(always)]
    pub fn start_method(self) -> ffi::ompi_request_start_fn_t {
        field!(self.req_start)
    }

    #[inline(always)]
    pub fn cancel_method(self) -> ffi::ompi_request_cancel_fn_t {
        field!(self.req_cancel)
    }

    #[cfg(test)]
    pub fn free_method(self) -> ffi::ompi_request_free_fn_t {
        field!(self.req_free)
    }

    /// Ends the wait for a persistent request.
    #[inline(always)]
    pub fn deactivate(self) {
        // SAFETY: it is alive, and only the thread that starts or waits on it uses this.
        unsafe { (*self.0).req_state = ffi::OMPI_REQUEST_INACTIVE };
    }

    /// Its type, and whether it is persistent.
    #[inline(always)]
    pub fn class(self) -> (ffi::ompi_request_type_t, bool) {
        (field!(self.req_type), field!(self.req_persistent))
    }

    /// Only of a request that is not pending, or in the thread that is ending its operation.
    #[inline(always)]
    pub fn status(self) -> ompi_status_public_t {
        field!(self.req_status)
    }

    /// Only in the thread that is ending its operation, or that owns it.
    #[inline(always)]
    pub fn set_status(self, status: ompi_status_public_t) {
        // SAFETY: it is alive, and nobody else uses its status at those times.
        unsafe { (*self.0).req_status = status };
    }

    #[inline(always)]
    pub fn has_callback(self) -> bool {
        field!(self.req_complete_cb).is_some()
    }

    /// `ompi_request_complete`. The lock must be free, as a callback may call the plugin.
    pub fn complete(self) {
        // SAFETY: it is alive, and a callback expects to be called once, with its own request.
        let verdict = unsafe { (*self.0).req_complete_cb.take().map(|call| call(self.0)) };
        // A callback that returns anything else has freed or restarted the request.
        if verdict.unwrap_or(0) == 0 {
            self.mark_complete();
        }
    }

    #[inline(always)]
    pub fn mark_complete(self) {
        let completion = self.completion();
        let waiter = if threads::is_threaded() {
            completion.swap(COMPLETED, Ordering::AcqRel)
        } else {
            let waiter = completion.load(Ordering::Relaxed);
            completion.store(COMPLETED, Ordering::Release);
            waiter
        };
        if waiter != PENDING && waiter != COMPLETED {
            self.wake(waiter.cast());
        }
    }

    /// `wait_sync_update`.
    #[cold]
    fn wake(self, waiter: *mut ompi_wait_sync_t) {
        // SAFETY: the waiter stays until its count is 0 and, with threads, `signaling` is cleared.
        // Its mutex and condition exist whenever Open MPI has threads.
        unsafe {
            let count = AtomicI32::from_ptr(&raw mut (*waiter).count);
            if self.status().MPI_ERROR != SUCCESS {
                (*waiter).status = ffi::OPAL_ERROR;
                count.store(0, Ordering::Release);
            } else if count.fetch_sub(1, Ordering::AcqRel) != 1 {
                return;
            }
            if threads::open_mpi_locks() {
                libc::pthread_mutex_lock(&raw mut (*waiter).lock);
                libc::pthread_cond_signal(&raw mut (*waiter).condition);
                libc::pthread_mutex_unlock(&raw mut (*waiter).lock);
                AtomicBool::from_ptr(&raw mut (*waiter).signaling).store(false, Ordering::Release);
            }
        }
    }
}

/// The status of a message, of which `len` bytes count.
#[inline(always)]
pub fn status(key: Key, len: usize, error: c_int) -> ompi_status_public_t {
    ompi_status_public_t {
        MPI_SOURCE: key.source() as c_int,
        MPI_TAG: comm::tag(key),
        MPI_ERROR: error,
        _cancelled: 0,
        _ucount: len,
    }
}

/// Fills in a caller's status. MPI leaves its error field to the program in most calls.
///
/// # Safety
/// `into` must be null or valid for writes.
#[inline(always)]
pub unsafe fn give_status(into: *mut ompi_status_public_t, status: ompi_status_public_t) {
    if !into.is_null() {
        // SAFETY: it is valid, and is not read.
        unsafe {
            ((*into).MPI_SOURCE, (*into).MPI_TAG) = (status.MPI_SOURCE, status.MPI_TAG);
            ((*into)._ucount, (*into)._cancelled) = (status._ucount, status._cancelled);
        }
    }
}

//! One request's memory, and the ways in which it is completed.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, Ordering};

use super::buffer::Buffer;
use super::ffi::{self, mca_mtl_request_t, ompi_communicator_t, ompi_status_public_t};
use super::lock;
use crate::engine::Outcome;
use crate::matching::Handle;

#[cfg(ompi5)]
pub const PEER_FAILED: c_int = ffi::MPI_ERR_PROC_FAILED as c_int;
#[cfg(not(ompi5))]
pub const PEER_FAILED: c_int = ffi::MPI_ERR_OTHER as c_int;

/// Open MPI's part, and the bytes that it sets aside for us, which arrive stale or uninitialised.
#[repr(C)]
pub struct Request {
    base: mca_mtl_request_t,
    pub handle: Handle,
    /// One of the three below.
    stage: AtomicU8,
    /// These two are for receives. MPI_Recv's request names no communicator of its own.
    buffer: Buffer,
    comm: *mut ompi_communicator_t,
    /// Open MPI's callback, if one of ours has taken its place.
    wrapped: Option<Callback>,
}

/// Only pml/cm's callback can complete it.
const OF_PML: u8 = 0;
/// One of our own, neither complete nor freed.
const PENDING: u8 = 1;
/// One of our own, and either complete or freed.
const HALF_OVER: u8 = 2;

type Callback = unsafe extern "C" fn(*mut mca_mtl_request_t);

/// A request that Open MPI keeps alive until we call its callback.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Live(NonNull<Request>);

pub struct Receive(pub Live);

impl Live {
    /// # Safety
    /// It must have an owner and a callback, and be used only until `call_back`.
    #[inline(always)]
    pub unsafe fn new(request: *mut mca_mtl_request_t) -> Self {
        // SAFETY: pml/cm never passes a null request.
        Self(unsafe { NonNull::new_unchecked(request.cast()) })
    }

    /// # Safety
    /// As for `new`, and it must be about to start.
    #[inline(always)]
    pub unsafe fn of_pml(request: *mut mca_mtl_request_t) -> Self {
        // SAFETY: the caller vouches for it.
        unsafe { Self::starting(request, OF_PML) }
    }

    /// # Safety
    /// As for `of_pml`. Its callback must do no more than complete its owner, unless it is freed.
    #[inline(always)]
    pub unsafe fn of_ours(request: *mut mca_mtl_request_t) -> Self {
        // SAFETY: the caller vouches for it.
        unsafe { Self::starting(request, PENDING) }
    }

    #[inline(always)]
    unsafe fn starting(request: *mut mca_mtl_request_t, stage: u8) -> Self {
        // SAFETY: our callers have these bytes to themselves.
        unsafe {
            (&raw mut (*request.cast::<Request>()).stage).write(AtomicU8::new(stage));
            Self::new(request)
        }
    }

    #[inline(always)]
    fn stage(&self) -> &AtomicU8 {
        // SAFETY: the request is live, and `starting` wrote this.
        unsafe { &(*self.0.as_ptr()).stage }
    }

    #[inline(always)]
    pub fn is_half_over(self) -> bool {
        self.stage().load(Ordering::Acquire) == HALF_OVER
    }

    /// Completing and freeing come in either order. Returns whether this was the second.
    #[inline(always)]
    pub fn end_half(self) -> bool {
        if self.is_half_over() {
            return true;
        }
        if lock::is_shared() {
            return self.stage().swap(HALF_OVER, Ordering::AcqRel) == HALF_OVER;
        }
        self.stage().store(HALF_OVER, Ordering::Relaxed);
        false
    }

    /// Stands in for the callback, if that would neither call back in nor meet another thread.
    #[inline(always)]
    pub fn try_complete(self) -> bool {
        let owner = self.owner();
        // SAFETY: one of our own has these fields, and only this thread is inside MPI.
        unsafe {
            if self.stage().load(Ordering::Relaxed) != PENDING
                || lock::is_shared()
                || (*owner).req_complete_cb.is_some()
            {
                return false;
            }
            self.stage().store(HALF_OVER, Ordering::Relaxed);
            match (*owner).req_complete.is_null() {
                // Nobody is waiting, so it need only look like the request that is always complete.
                true => (*owner).req_complete = ffi::ompi_request_empty.req_complete,
                false => ffi::tagmq_request_complete(self.0.as_ptr().cast()),
            }
        }
        true
    }

    #[inline(always)]
    pub fn into_receive(self, comm: *mut ompi_communicator_t, buffer: Buffer) -> Receive {
        // SAFETY: these bytes are ours, as `mtl_request_size` asked.
        unsafe { ((*self.0.as_ptr()).comm, (*self.0.as_ptr()).buffer) = (comm, buffer) };
        Receive(self)
    }

    #[inline(always)]
    pub fn set_handle(self, handle: Handle) {
        // SAFETY: as above.
        unsafe { (*self.0.as_ptr()).handle = handle };
    }

    /// Any number at all, if the request is persistent and was never started.
    pub fn handle(self) -> Handle {
        // SAFETY: as above. The read is volatile because C may never have written these bytes.
        unsafe { (&raw const (*self.0.as_ptr()).handle).read_volatile() }
    }

    #[inline(always)]
    pub fn owner(self) -> *mut ffi::ompi_request_t {
        // SAFETY: the request is live.
        unsafe { (*self.0.as_ptr()).base.ompi_req }
    }

    /// The only part of MPI_Recv's owner that is initialised.
    #[inline(always)]
    pub fn status(self) -> *mut ompi_status_public_t {
        // SAFETY: the owner lives as long as the request.
        unsafe { &raw mut (*self.owner()).req_status }
    }

    /// Requests are recycled, so even success must be written.
    #[inline(always)]
    pub fn set_outcome(self, outcome: Outcome) {
        let status = self.status();
        // SAFETY: the status is ours to write until the callback.
        unsafe {
            (*status).MPI_ERROR = error_class(outcome);
            (*status)._cancelled = (outcome == Outcome::Cancelled).into();
        }
    }

    /// # Safety
    /// Once only, with no lock held. The request may be gone afterwards.
    #[inline(always)]
    pub unsafe fn call_back(self) {
        let base = self.0.as_ptr().cast::<mca_mtl_request_t>();
        // SAFETY: the request is live, and pml/cm always sets the callback.
        unsafe { (*base).completion_callback.unwrap_unchecked()(base) };
    }

    /// Lets the program go on, ahead of the callback.
    ///
    /// # Safety
    /// The owner must be pending, and unknown to other threads.
    pub unsafe fn complete_early(self) {
        self.set_outcome(Outcome::Done);
        // SAFETY: the caller vouches for it.
        unsafe { ffi::tagmq_request_complete(self.0.as_ptr().cast()) };
    }

    /// A restarted persistent request is wrapped already.
    ///
    /// # Safety
    /// `wrapper` must call `call_wrapped`, and no other thread know of the request.
    pub unsafe fn wrap_callback(self, wrapper: Callback) {
        // SAFETY: the request is live and ours alone, and always has a callback.
        unsafe {
            let request = self.0.as_ptr();
            let theirs = (*request).base.completion_callback.replace(wrapper);
            if !std::ptr::fn_addr_eq(theirs.unwrap_unchecked(), wrapper) {
                (*request).wrapped = theirs;
            }
        }
    }

    /// # Safety
    /// As for `call_back`, and `wrap_callback` must have come first.
    pub unsafe fn call_wrapped(self) {
        // SAFETY: the caller vouches for it.
        unsafe { (*self.0.as_ptr()).wrapped.unwrap_unchecked()(self.0.as_ptr().cast()) };
    }
}

#[inline(always)]
pub fn error_class(outcome: Outcome) -> c_int {
    if outcome == Outcome::Failed {
        PEER_FAILED
    } else {
        ffi::MPI_SUCCESS as c_int
    }
}

impl Receive {
    #[inline(always)]
    pub fn buffer(&self) -> Buffer {
        // SAFETY: the request is live, and `into_receive` wrote this.
        unsafe { (*self.0.0.as_ptr()).buffer }
    }

    pub fn comm(&self) -> *mut ompi_communicator_t {
        // SAFETY: as above.
        unsafe { (*self.0.0.as_ptr()).comm }
    }
}

//! Open MPI's requests as the engine holds them, and what is written to them when they end.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicI32, AtomicU8, Ordering};

use super::buffer::Buffer;
use super::ffi::{self, mca_mtl_request_t, ompi_communicator_t, ompi_status_public_t};
use super::{envelope, lock};
use crate::copy::{copy, copy_past_cache};
use crate::engine::{Envelope, Host, Outcome, PeerId, Sink, Source};
use crate::matching::Handle;
use crate::region::Region;

#[cfg(ompi5)]
pub const PEER_FAILED: c_int = ffi::MPI_ERR_PROC_FAILED as c_int;
#[cfg(not(ompi5))]
pub const PEER_FAILED: c_int = ffi::MPI_ERR_OTHER as c_int;

/// A blocking send's result until it has one.
pub const UNFINISHED: c_int = -1;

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

pub struct Send {
    pub buffer: Buffer,
    pub waiter: Waiter,
    pub peer: PeerId,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Waiter {
    Request(Live),
    /// The program has been told that it is complete, so it is too late to cancel.
    Buffered(Live),
    /// On the stack of a thread that waits for it to change.
    Blocking(*const AtomicI32),
}

#[derive(Default)]
pub struct Requests {
    /// Their callbacks may call back in, so they run once the engine is left.
    pub finished: VecDeque<Live>,
    /// What the user may need to be told before those callbacks run.
    pub mishaps: Vec<Mishap>,
    /// Set once the communicators have been freed, when a callback would write to freed memory.
    pub is_muted: bool,
}

pub enum Mishap {
    Truncated {
        comm: *mut ompi_communicator_t,
        envelope: Envelope,
        room: usize,
    },
    SendFailed(PeerId),
    ReceiveFailed,
}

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
    fn try_complete(self) -> bool {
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
    fn status(self) -> *mut ompi_status_public_t {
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
fn error_class(outcome: Outcome) -> c_int {
    if outcome == Outcome::Failed {
        PEER_FAILED
    } else {
        ffi::MPI_SUCCESS as c_int
    }
}

impl Receive {
    #[inline(always)]
    fn buffer(&self) -> Buffer {
        // SAFETY: the request is live, and `into_receive` wrote this.
        unsafe { (*self.0.0.as_ptr()).buffer }
    }

    pub fn comm(&self) -> *mut ompi_communicator_t {
        // SAFETY: as above.
        unsafe { (*self.0.0.as_ptr()).comm }
    }
}

impl Host for Requests {
    type Send = Send;
    type Receive = Receive;

    #[inline]
    fn sent(&mut self, send: Send, outcome: Outcome) {
        if self.is_muted {
            return;
        }
        if outcome == Outcome::Failed {
            self.mishaps.push(Mishap::SendFailed(send.peer));
        }
        match send.waiter {
            Waiter::Request(request) | Waiter::Buffered(request) => {
                request.set_outcome(outcome);
                // A failure has to be explained first.
                if outcome == Outcome::Failed || !request.try_complete() {
                    self.finished.push_back(request);
                }
            }
            // SAFETY: its thread stays in the call until this store.
            Waiter::Blocking(result) => unsafe {
                (*result).store(error_class(outcome), Ordering::Release)
            },
        }
    }

    #[inline(always)]
    fn received(&mut self, receive: Receive, envelope: Envelope, outcome: Outcome) {
        if outcome != Outcome::Done || envelope.len > receive.capacity() || self.is_muted {
            return self.received_badly(receive, envelope, outcome);
        }
        let status = receive.0.status();
        // SAFETY: the status is ours to write until the callback.
        unsafe {
            envelope::describe(status, envelope.key, envelope.len);
            (*status).MPI_ERROR = error_class(Outcome::Done);
        }
        if !receive.0.try_complete() {
            self.finished.push_back(receive.0);
        }
    }
}

impl Requests {
    #[cold]
    fn received_badly(&mut self, receive: Receive, envelope: Envelope, outcome: Outcome) {
        if self.is_muted {
            return;
        }
        let (status, room) = (receive.0.status(), receive.capacity());
        // SAFETY: the status is ours to write until the callback.
        unsafe {
            envelope::describe(
                status,
                envelope.key,
                if outcome == Outcome::Done { room } else { 0 },
            )
        };
        receive.0.set_outcome(outcome);
        match outcome {
            Outcome::Done => {
                // SAFETY: as above.
                unsafe { (*status).MPI_ERROR = ffi::MPI_ERR_TRUNCATE as c_int };
                self.mishaps.push(Mishap::Truncated {
                    comm: receive.comm(),
                    envelope,
                    room,
                });
            }
            Outcome::Failed => self.mishaps.push(Mishap::ReceiveFailed),
            Outcome::Cancelled => {}
        }
        self.finished.push_back(receive.0);
    }
}

impl Source for Send {
    #[inline(always)]
    fn size(&self) -> usize {
        self.buffer.len
    }

    #[inline(always)]
    fn read(&mut self, offset: usize, into: &mut [u8]) -> usize {
        self.buffer.read(offset, into)
    }

    fn bytes(&self) -> Option<&[u8]> {
        self.buffer.bytes()
    }

    fn region(&self) -> Option<Region> {
        self.buffer.region()
    }
}

impl Sink for Receive {
    #[inline(always)]
    fn capacity(&self) -> usize {
        self.buffer().len
    }

    #[inline(always)]
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.buffer().write(offset, bytes, copy);
    }

    fn write_in_flood(&mut self, offset: usize, bytes: &[u8]) {
        self.buffer().write(offset, bytes, copy_past_cache);
    }

    fn region(&mut self) -> Option<Region> {
        self.buffer().region()
    }
}

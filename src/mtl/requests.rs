//! Open MPI's requests as the engine holds them, and what is written to them when they end.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicI32, Ordering};

use super::buffer::Buffer;
use super::envelope;
use super::ffi::{self, mca_mtl_request_t, ompi_communicator_t, ompi_status_public_t};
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
    /// Open MPI's callback, if one of ours has taken its place.
    wrapped: Option<Callback>,
    /// These two are for receives. MPI_Recv's request names no communicator of its own.
    buffer: Buffer,
    comm: *mut ompi_communicator_t,
}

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
        // SAFETY: the status is ours to write until the callback.
        unsafe {
            (*self.status()).MPI_ERROR = error_class(outcome);
            (*self.status())._cancelled = (outcome == Outcome::Cancelled).into();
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
                self.finished.push_back(request);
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
        // SAFETY: the status is ours to write until the callback.
        unsafe { envelope::describe(receive.0.status(), envelope.key, envelope.len) };
        receive.0.set_outcome(Outcome::Done);
        self.finished.push_back(receive.0);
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

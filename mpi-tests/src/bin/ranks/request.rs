//! Requests that own their buffers, and how they ended.

use std::ffi::c_int;
use std::mem::{self, ManuallyDrop};

use mpi::traits::{AsRaw, Equivalence};
use mpi::{Rank, Tag, ffi};

use crate::payload::{Arguments, Payload};

/// Dropping one that is unfinished frees it, as MPI_Request_free does, and leaks its buffer.
pub struct Request {
    raw: ffi::MPI_Request,
    pub payload: ManuallyDrop<Payload>,
}

impl Request {
    pub fn new(
        mut payload: Payload,
        call: impl FnOnce(Arguments, &mut ffi::MPI_Request) -> c_int,
    ) -> Self {
        let mut raw = null_request();
        assert_eq!(call(payload.arguments(), &mut raw), 0);
        let payload = ManuallyDrop::new(payload);
        Self { raw, payload }
    }

    /// Starts a persistent request.
    pub fn start(&mut self) {
        // SAFETY: the handle is valid.
        assert_eq!(unsafe { ffi::MPI_Start(&mut self.raw) }, 0);
    }

    pub fn cancel(&mut self) {
        // SAFETY: the handle is valid.
        assert_eq!(unsafe { ffi::MPI_Cancel(&mut self.raw) }, 0);
    }

    /// Polls, and leaves the request to be waited for.
    pub fn is_complete(&self) -> bool {
        let mut done = 0;
        // SAFETY: the handle is valid, and the rest is writable.
        Status::of(|status| unsafe { ffi::MPI_Request_get_status(self.raw, &mut done, status) });
        done != 0
    }

    /// Whether one call of MPI_Testsome finishes the request.
    pub fn test_some(&mut self) -> bool {
        let (mut finished, mut index) = (0, 0);
        // SAFETY: each array has one element.
        Status::of(|status| unsafe {
            ffi::MPI_Testsome(1, &mut self.raw, &mut finished, &mut index, status)
        });
        finished == 1
    }

    #[must_use]
    pub fn wait(&mut self) -> Status {
        // SAFETY: the handle is valid, and the status is writable.
        Status::of(|status| unsafe { ffi::MPI_Wait(&mut self.raw, status) })
    }

    /// Waits for a send that should succeed.
    #[track_caller]
    pub fn finish(&mut self) {
        let status = self.wait();
        assert!(status.error == 0 && !status.cancelled, "{status:?}");
    }

    /// Waits for a receive, and checks what it brought.
    #[track_caller]
    pub fn expect(&mut self, bytes: usize, seed: u64) -> Status {
        let status = self.wait();
        status.assert_delivered(&self.payload, bytes, seed);
        status
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if self.raw == null_request() {
            // SAFETY: MPI has finished with the buffer, and nothing uses it after this.
            unsafe { ManuallyDrop::drop(&mut self.payload) }
        } else {
            // SAFETY: the handle is valid, and its buffer stays allocated.
            unsafe { ffi::MPI_Request_free(&mut self.raw) };
        }
    }
}

pub fn null_request() -> ffi::MPI_Request {
    // SAFETY: it is a constant.
    unsafe { ffi::RSMPI_REQUEST_NULL }
}

#[derive(Clone, Copy, Debug)]
pub struct Status {
    /// What the call returned.
    pub error: c_int,
    pub source: Rank,
    pub tag: Tag,
    pub bytes: usize,
    pub cancelled: bool,
}

impl Status {
    pub fn of(call: impl FnOnce(&mut ffi::MPI_Status) -> c_int) -> Self {
        // SAFETY: a status is all integers.
        let mut raw = unsafe { mem::zeroed() };
        let error = call(&mut raw);
        let (mut bytes, mut cancelled) = (0, 0);
        // SAFETY: the status is initialised, and the results are writable.
        unsafe {
            ffi::MPI_Get_elements_x(&raw, u8::equivalent_datatype().as_raw(), &mut bytes);
            ffi::MPI_Test_cancelled(&raw, &mut cancelled);
        }
        Self {
            error,
            source: raw.MPI_SOURCE,
            tag: raw.MPI_TAG,
            bytes: bytes as usize,
            cancelled: cancelled != 0,
        }
    }

    #[track_caller]
    pub fn assert_delivered(&self, payload: &Payload, bytes: usize, seed: u64) {
        assert_eq!((self.error, self.cancelled, self.bytes), (0, false, bytes));
        payload.assert_holds(bytes, seed);
    }
}

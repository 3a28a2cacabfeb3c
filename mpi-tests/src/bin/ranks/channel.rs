//! Point-to-point calls with what the `mpi` crate leaves out: error codes, persistent requests,
//! the result of a cancel, and requests that own their buffers.

use std::ffi::{c_int, c_void};
use std::mem::{self, ManuallyDrop};

use mpi::traits::{AsRaw, Communicator, Equivalence};
use mpi::{Rank, Tag, ffi};

use crate::payload::{Arguments, Layout, Payload};
use crate::session::world;

pub const ANY_SOURCE: Rank = ffi::MPI_ANY_SOURCE;
pub const ANY_TAG: Tag = ffi::MPI_ANY_TAG;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Standard,
    Synchronous,
    Buffered,
    Ready,
}

/// A communicator, a peer and a tag. The communicator must outlive it.
#[derive(Clone, Copy)]
pub struct Channel {
    comm: ffi::MPI_Comm,
    peer: Rank,
    tag: Tag,
}

/// A channel of MPI_COMM_WORLD.
pub fn channel(peer: Rank, tag: Tag) -> Channel {
    Channel::on(&world(), peer, tag)
}

impl Channel {
    pub fn on(comm: &impl Communicator, peer: Rank, tag: Tag) -> Self {
        let comm = comm.as_raw();
        Self { comm, peer, tag }
    }

    /// Sends a plain pattern.
    #[track_caller]
    pub fn send(self, bytes: usize, seed: u64) {
        let payload = Payload::filled(Layout::Plain, bytes, seed);
        assert_eq!(self.send_as(Mode::Standard, payload), 0);
    }

    /// Starts to send a plain pattern.
    pub fn start(self, bytes: usize, seed: u64) -> Request {
        self.start_as(Mode::Standard, Payload::filled(Layout::Plain, bytes, seed))
    }

    /// Receives a pattern and checks it.
    #[track_caller]
    pub fn expect(self, bytes: usize, seed: u64) -> Status {
        let mut payload = Payload::blank(Layout::Plain, bytes);
        let status = self.receive_into(&mut payload);
        status.assert_delivered(&payload, bytes, seed);
        status
    }

    /// Posts a plain receive.
    pub fn post(self, bytes: usize) -> Request {
        self.post_into(Payload::blank(Layout::Plain, bytes))
    }

    /// Returns MPI's error code.
    #[must_use]
    pub fn send_as(self, mode: Mode, mut payload: Payload) -> c_int {
        let call = match mode {
            Mode::Standard => ffi::MPI_Send,
            Mode::Synchronous => ffi::MPI_Ssend,
            Mode::Buffered => ffi::MPI_Bsend,
            Mode::Ready => ffi::MPI_Rsend,
        };
        let (start, count, datatype) = payload.arguments();
        // SAFETY: the arguments describe the payload's memory.
        unsafe { call(start, count, datatype, self.peer, self.tag, self.comm) }
    }

    pub fn start_as(self, mode: Mode, payload: Payload) -> Request {
        let call = match mode {
            Mode::Standard => ffi::MPI_Isend,
            Mode::Synchronous => ffi::MPI_Issend,
            Mode::Buffered => ffi::MPI_Ibsend,
            Mode::Ready => ffi::MPI_Irsend,
        };
        self.send_request(call, payload)
    }

    pub fn persistent_send(self, mode: Mode, payload: Payload) -> Request {
        let call = match mode {
            Mode::Standard => ffi::MPI_Send_init,
            Mode::Synchronous => ffi::MPI_Ssend_init,
            Mode::Buffered => ffi::MPI_Bsend_init,
            Mode::Ready => ffi::MPI_Rsend_init,
        };
        self.send_request(call, payload)
    }

    fn send_request(self, call: MakeRequest<*const c_void>, payload: Payload) -> Request {
        let Self { comm, peer, tag } = self;
        // SAFETY: the request keeps the memory that the arguments describe.
        Request::new(payload, |(start, count, datatype), raw| unsafe {
            call(start, count, datatype, peer, tag, comm, raw)
        })
    }

    pub fn receive_into(self, payload: &mut Payload) -> Status {
        let Self { comm, peer, tag } = self;
        let (start, count, datatype) = payload.arguments();
        // SAFETY: the arguments describe the payload's memory.
        Status::of(|status| unsafe {
            ffi::MPI_Recv(start, count, datatype, peer, tag, comm, status)
        })
    }

    pub fn post_into(self, payload: Payload) -> Request {
        self.receive_request(ffi::MPI_Irecv, payload)
    }

    pub fn persistent_receive(self, payload: Payload) -> Request {
        self.receive_request(ffi::MPI_Recv_init, payload)
    }

    fn receive_request(self, call: MakeRequest<*mut c_void>, into: Payload) -> Request {
        let Self { comm, peer, tag } = self;
        // SAFETY: the request keeps the memory that the arguments describe.
        Request::new(into, |(start, count, datatype), raw| unsafe {
            call(start, count, datatype, peer, tag, comm, raw)
        })
    }

    /// Waits for a message, and leaves it where it is.
    pub fn probe(self) -> Status {
        // SAFETY: the status is writable.
        Status::of(|status| unsafe { ffi::MPI_Probe(self.peer, self.tag, self.comm, status) })
    }

    pub fn has_message(self) -> bool {
        let mut found = 0;
        // SAFETY: the flag and the status are writable.
        Status::of(|status| unsafe {
            ffi::MPI_Iprobe(self.peer, self.tag, self.comm, &mut found, status)
        });
        found != 0
    }

    /// Waits for a message, and takes it out of matching. The closure receives it.
    pub fn claim(self) -> (Status, impl FnOnce(Payload) -> Request) {
        // SAFETY: a null handle is a valid place for MPI to write to.
        let mut message = unsafe { ffi::RSMPI_MESSAGE_NULL };
        // SAFETY: the handle and the status are writable.
        let status = Status::of(|status| unsafe {
            ffi::MPI_Mprobe(self.peer, self.tag, self.comm, &mut message, status)
        });
        let receive = move |payload| {
            // SAFETY: the message is received once, into memory that the request keeps.
            Request::new(payload, |(start, count, datatype), raw| unsafe {
                ffi::MPI_Imrecv(start, count, datatype, &mut message, raw)
            })
        };
        (status, receive)
    }
}

type MakeRequest<Start> = unsafe extern "C" fn(
    Start,
    c_int,
    ffi::MPI_Datatype,
    Rank,
    Tag,
    ffi::MPI_Comm,
    *mut ffi::MPI_Request,
) -> c_int;

/// Dropping one that is unfinished frees it, as MPI_Request_free does, and leaks its buffer.
pub struct Request {
    raw: ffi::MPI_Request,
    pub payload: ManuallyDrop<Payload>,
}

impl Request {
    fn new(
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
    fn of(call: impl FnOnce(&mut ffi::MPI_Status) -> c_int) -> Self {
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

/// Makes errors on `comm` the program's to handle, until the result is dropped.
#[must_use]
pub fn errors_return(comm: &impl Communicator) -> ErrorsReturn {
    // SAFETY: both handles are valid.
    unsafe { ffi::MPI_Comm_set_errhandler(comm.as_raw(), ffi::RSMPI_ERRORS_RETURN) };
    ErrorsReturn(comm.as_raw())
}

pub struct ErrorsReturn(ffi::MPI_Comm);

impl Drop for ErrorsReturn {
    fn drop(&mut self) {
        // SAFETY: both handles are valid.
        unsafe { ffi::MPI_Comm_set_errhandler(self.0, ffi::RSMPI_ERRORS_ARE_FATAL) };
    }
}

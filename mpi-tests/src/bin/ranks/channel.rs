//! Point-to-point calls with what the `mpi` crate leaves out: error codes and persistent requests.

use std::ffi::{c_int, c_void};

use mpi::traits::Communicator;
use mpi::{Rank, Tag, ffi};

use crate::payload::{Layout, Payload};
use crate::request::{Request, Status};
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

// SAFETY: handles belong to no thread, and cases with threads ask for MPI_THREAD_MULTIPLE.
unsafe impl Send for Channel {}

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

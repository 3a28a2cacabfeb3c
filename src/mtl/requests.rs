//! Open MPI's requests as the engine holds them, and what is written to them when they end.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, Ordering};

use super::buffer::Buffer;
use super::envelope;
use super::ffi::{self, ompi_communicator_t};
use super::live::{Live, Receive, error_class};
use crate::copy::{copy, copy_past_cache};
use crate::engine::{Client, Envelope, Outcome, PeerId, Sink, Source};
use crate::region::Region;

/// A blocking send's result until it has one.
pub const UNFINISHED: c_int = -1;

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

impl Client for Requests {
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

//! Requests as the engine sees them: where their bytes are, and what is written when they end.
//!
//! All of this may run on the helper, so it calls nothing of Open MPI's.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};

use super::any_request::status;
use super::request::Request;
use super::{SUCCESS, ffi, series};
use crate::engine::{Client, Envelope, Outcome, PeerId, Sink, Source};
use crate::matching::Key;
use crate::sys::copy::{copy, copy_past_cache};
use crate::sys::region::Region;

static HAS_ANY_FAILED: AtomicBool = AtomicBool::new(false);

/// Until a request has failed, the wait and test calls need not look for one that has.
#[inline(always)]
pub fn has_any_failed() -> bool {
    HAS_ANY_FAILED.load(Ordering::Relaxed)
}

#[derive(Default)]
pub struct Requests {
    /// Over, and waiting to be reported by one of the program's threads, outside the lock.
    pub finished: VecDeque<&'static Request>,
    /// What the user may need to be told before that.
    pub mishaps: Vec<Mishap>,
    /// From other ranks, for explaining the job.
    pub notes: Vec<(PeerId, Vec<u8>)>,
    /// Set while no request may be reported at once, as during the helper's turns.
    pub must_queue: bool,
    /// Set once the communicators have been freed, when a report would write to freed memory.
    pub is_muted: bool,
}

pub enum Mishap {
    Truncated(&'static Request, Envelope),
    Failed(&'static Request),
}

impl Client for Requests {
    type Send = &'static Request;
    type Receive = &'static Request;

    /// Its status was filled in when it started.
    #[inline(always)]
    fn sent(&mut self, request: &'static Request, outcome: Outcome) {
        match outcome {
            Outcome::Done => self.complete(request),
            _ => self.end_badly(request, Envelope::default(), outcome),
        }
    }

    #[inline(always)]
    fn received(&mut self, request: &'static Request, envelope: Envelope, outcome: Outcome) {
        if outcome != Outcome::Done || envelope.len > request.capacity() {
            return self.end_badly(request, envelope, outcome);
        }
        (request.view()).set_status(status(envelope.key, envelope.len, SUCCESS));
        self.complete(request);
    }

    fn note(&mut self, from: PeerId, note: Vec<u8>) {
        self.notes.push((from, note));
    }
}

impl Requests {
    #[inline(always)]
    fn complete(&mut self, request: &'static Request) {
        if self.must_queue | self.is_muted || !request.try_complete() {
            self.queue(request);
        }
    }

    #[inline(never)]
    fn queue(&mut self, request: &'static Request) {
        if !self.is_muted {
            self.finished.push_back(request);
        }
    }

    #[cold]
    fn end_badly(&mut self, request: &'static Request, envelope: Envelope, outcome: Outcome) {
        let (len, mishap, error) = match outcome {
            Outcome::Done => (
                request.capacity(),
                Some(Mishap::Truncated(request, envelope)),
                ffi::MPI_ERR_TRUNCATE as c_int,
            ),
            Outcome::Failed => (0, Some(Mishap::Failed(request)), series::PEER_FAILED),
            Outcome::Cancelled => (0, None, SUCCESS),
        };
        self.end_with(request, envelope.key, len, error);
        if outcome == Outcome::Cancelled {
            let mut status = request.view().status();
            status._cancelled = 1;
            request.view().set_status(status);
        }
        self.mishaps.extend(mishap.filter(|_| !self.is_muted));
    }

    /// Queues it, so that a failure is explained before the program hears of it.
    pub fn end_with(&mut self, request: &'static Request, key: Key, len: usize, error: c_int) {
        if error != SUCCESS {
            HAS_ANY_FAILED.store(true, Ordering::Relaxed);
        }
        request.view().set_status(status(key, len, error));
        self.queue(request);
    }
}

impl Source for &'static Request {
    #[inline(always)]
    fn size(&self) -> usize {
        self.span.get().len
    }

    #[inline(always)]
    fn read(&mut self, offset: usize, into: &mut [u8]) -> usize {
        match self.bytes() {
            Some(bytes) => copy(into, &bytes[offset..][..into.len()]),
            None => pack(self, offset, into),
        }
        into.len()
    }

    #[inline(always)]
    fn bytes(&self) -> Option<&[u8]> {
        (!self.is_walked.get()).then(|| self.span.get().bytes())
    }

    fn region(&self) -> Option<Region> {
        (!self.is_walked.get()).then(|| self.span.get().region())
    }
}

impl Sink for &'static Request {
    #[inline(always)]
    fn capacity(&self) -> usize {
        self.span.get().len
    }

    #[inline(always)]
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        match self.is_walked.get() {
            false => copy(&mut self.span.get().room()[offset..][..bytes.len()], bytes),
            true => unpack(self, offset, bytes),
        }
    }

    fn write_past_cache(&mut self, offset: usize, bytes: &[u8]) {
        match self.is_walked.get() {
            false => copy_past_cache(&mut self.span.get().room()[offset..][..bytes.len()], bytes),
            true => unpack(self, offset, bytes),
        }
    }

    fn region(&mut self) -> Option<Region> {
        Source::region(self)
    }
}

#[inline(never)]
fn pack(request: &Request, offset: usize, into: &mut [u8]) {
    let mut cursor = request.cursor.borrow_mut();
    (cursor.as_mut().expect("a walked request has a cursor")).pack(offset, into);
}

#[inline(never)]
fn unpack(request: &Request, offset: usize, bytes: &[u8]) {
    let mut cursor = request.cursor.borrow_mut();
    (cursor.as_mut().expect("a walked request has a cursor")).unpack(offset, bytes);
}

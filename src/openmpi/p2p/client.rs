//! Requests as the engine sees them: where their bytes are, and what is written when they end.
//!
//! All of this may run on the helper, so it calls nothing of Open MPI's.

use std::collections::VecDeque;
use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};

use super::request::{Owner, Request};
use super::trail::{self, Event};
use crate::diagnose::check::Note;
use crate::engine::{Client, Envelope, Outcome, PeerId, Sink, Source};
use crate::matching::Key;
use crate::openmpi::abi::{SUCCESS, abi, ffi};
use crate::openmpi::objects::any_request::status;
use crate::sys::copy::{copy, copy_past_cache, copy_warm};
use crate::sys::region::Region;
use crate::worker::Worker;

static HAS_ANY_FAILED: AtomicBool = AtomicBool::new(false);

/// Until a request has failed, the wait and test calls need not look for one that has.
#[inline(always)]
pub fn has_any_failed() -> bool {
    HAS_ANY_FAILED.load(Ordering::Relaxed)
}

pub fn note_failure() {
    HAS_ANY_FAILED.store(true, Ordering::Relaxed);
}

/// coll/adapt starts its next operation from the callback of the last, and Open MPI calls that
/// from inside the start if the request is already complete. So only this many operations of
/// nonblocking collectives may end within their own calls between two polls.
const INSTANT_ENDS: u32 = 32;

/// Reasons not to mark a request complete at once.
const DEFERRED: u8 = 1;
const MUTED: u8 = 2;

/// This decides when a request that the engine has ended is reported. The rule:
///
/// - One that needs only to be marked complete is marked at once, under the lock, except inside
///   [`deferred`].
/// - Any other waits in the queue until one of the program's threads reports it, with the lock
///   free, after telling the user of any mishap. See `completion.rs`.
/// - Once muted, none is reported at all.
#[derive(Default)]
pub struct Completions {
    queue: VecDeque<&'static Request>,
    mishaps: Vec<Mishap>,
    /// From other ranks, for explaining the job.
    pub notes: Vec<(PeerId, Vec<u8>)>,
    holds: u8,
    /// Operations of nonblocking collectives that have started since the last poll.
    collective_starts: u32,
    owes_head_start: bool,
}

/// Runs some work in which every request that ends is only queued.
#[inline(always)]
pub fn deferred<T>(
    worker: &mut Worker<Completions>,
    work: impl FnOnce(&mut Worker<Completions>) -> T,
) -> T {
    deferred_unless(false, worker, work)
}

#[inline(always)]
pub fn deferred_unless<T>(
    may_end: bool,
    worker: &mut Worker<Completions>,
    work: impl FnOnce(&mut Worker<Completions>) -> T,
) -> T {
    let before = worker.client().holds;
    worker.client_mut().holds |= if may_end { 0 } else { DEFERRED };
    let result = work(worker);
    worker.client_mut().holds = before;
    result
}

/// A mishap is something that the user may need to be told before a request is reported.
pub enum Mishap {
    Truncated(&'static Request, Envelope),
    Failed(&'static Request),
}

impl Client for Completions {
    type Send = &'static Request;
    type Receive = &'static Request;

    const CLOSE_FAILS_RECEIVES: bool = false;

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
        match Note::is_one(&note) {
            true => trail::push(Event::Note(from, note)),
            false => self.notes.push((from, note)),
        }
    }
}

impl Completions {
    #[inline(always)]
    pub fn has_queued(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn next(&mut self) -> Option<&'static Request> {
        self.queue.pop_front()
    }

    #[inline(always)]
    pub fn has_mishaps(&self) -> bool {
        !self.mishaps.is_empty()
    }

    pub fn take_mishaps(&mut self) -> Vec<Mishap> {
        std::mem::take(&mut self.mishaps)
    }

    /// For when the communicators have been freed, and a report would write to freed memory.
    pub fn mute(&mut self) {
        self.holds |= MUTED;
        self.queue.clear();
        self.mishaps.clear();
    }

    pub fn is_muted(&self) -> bool {
        self.holds & MUTED != 0
    }

    #[inline(always)]
    pub fn note_poll(&mut self) {
        self.collective_starts = 0;
    }

    /// Returns whether this one may end within its own call.
    #[inline(always)]
    pub fn count_collective_start(&mut self) -> bool {
        self.collective_starts = self.collective_starts.saturating_add(1);
        self.may_report_in_a_start()
    }

    #[inline(always)]
    pub fn may_report_in_a_start(&self) -> bool {
        self.collective_starts < INSTANT_ENDS
    }

    /// Puts off the next report, so that the launcher sees a rank's crash before our error.
    pub fn owe_head_start(&mut self) {
        self.owes_head_start = true;
    }

    pub fn take_head_start(&mut self) -> bool {
        std::mem::take(&mut self.owes_head_start)
    }

    #[inline(always)]
    fn complete(&mut self, request: &'static Request) {
        if self.holds != 0 || !request.try_complete() {
            self.queue(request);
        }
    }

    #[inline(never)]
    fn queue(&mut self, request: &'static Request) {
        if request.owner() == Owner::Collective {
            request.deactivate();
        } else if !self.is_muted() {
            self.queue.push_back(request);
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
            Outcome::Failed => (0, Some(Mishap::Failed(request)), abi().peer_failed),
            Outcome::Cancelled => (0, None, SUCCESS),
        };
        self.end_with(request, envelope.key, len, error);
        if outcome == Outcome::Cancelled {
            let mut status = request.view().status();
            status._cancelled = 1;
            request.view().set_status(status);
        }
        if !self.is_muted() && request.owner() != Owner::Collective {
            self.mishaps.extend(mishap);
        }
    }

    /// Queues it, so that a failure is explained before the program hears of it.
    pub fn end_with(&mut self, request: &'static Request, key: Key, len: usize, error: c_int) {
        if error != SUCCESS {
            note_failure();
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
    /// `write` makes the same test next, so a small message pays for only one.
    #[inline(always)]
    fn matched(&mut self, Envelope { key, len }: Envelope, number: impl FnOnce() -> u64) {
        if self.is_walked.get() {
            note_match(self, key, len, number());
        }
    }

    #[inline(always)]
    fn capacity(&self) -> usize {
        self.span.get().len
    }

    #[inline(always)]
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        match self.is_walked.get() {
            false => self.span.get().write(offset, bytes),
            true => unpack(self, offset, bytes),
        }
    }

    #[inline(always)]
    fn write_warm(&mut self, bytes: &[u8]) {
        match self.is_walked.get() {
            false => self.span.get().fill(
                #[inline(always)]
                |room| copy_warm(&mut room[..bytes.len()], bytes),
            ),
            true => unpack(self, 0, bytes),
        }
    }

    fn write_past_cache(&mut self, offset: usize, bytes: &[u8]) {
        match self.is_walked.get() {
            false => (self.span.get())
                .fill(|room| copy_past_cache(&mut room[offset..][..bytes.len()], bytes)),
            true => unpack(self, offset, bytes),
        }
    }

    fn region(&mut self) -> Option<Region> {
        Source::region(self)
    }

    fn source(&self) -> Option<PeerId> {
        self.operation.get().peer()
    }
}

#[cold]
#[inline(never)]
fn note_match(request: &Request, key: Key, len: usize, number: u64) {
    if request.is_followed() {
        request.disarm();
        trail::push(Event::Matched(
            request.raw().addr(),
            Envelope { key, len },
            number,
        ));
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

//! What the engine sees on behalf of the checker, kept in order until that looks.
//!
//! The engine may be on any thread, and can call nothing back. So this has a lock of its own.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::diagnose::check::Note;
use crate::engine::{Client, Envelope, PeerId};
use crate::worker::Worker;

static IS_KEPT: AtomicBool = AtomicBool::new(false);
static HAS_EVENTS: AtomicBool = AtomicBool::new(false);
static EVENTS: Mutex<Vec<Event>> = Mutex::new(Vec::new());

/// An event is one thing that the checker must hear of.
pub enum Event {
    Note(PeerId, Vec<u8>),
    /// A followed receive, by its handle, has met the message with this number.
    Matched(usize, Envelope, u64),
    /// A send to this peer may have been cancelled in the queue.
    Cancelling(PeerId),
}

pub fn keep(is_kept: bool) {
    IS_KEPT.store(is_kept, Ordering::Relaxed);
    take();
}

/// Whether the job is being checked.
#[inline(always)]
pub fn is_kept() -> bool {
    IS_KEPT.load(Ordering::Relaxed)
}

#[cold]
pub fn push(event: Event) {
    if is_kept() {
        let mut events = events();
        events.push(event);
        HAS_EVENTS.store(true, Ordering::Relaxed);
    }
}

/// A send that is cancelled in the queue takes no number, so those behind it have wrong labels.
pub fn warn_of_cancel(worker: &mut Worker<impl Client>, to: PeerId) {
    if worker.engine().next_number(to).1 {
        worker.post_note(to, Note::Renumbered.encode());
        push(Event::Cancelling(to));
    }
}

pub fn has_events() -> bool {
    HAS_EVENTS.load(Ordering::Relaxed)
}

pub fn take() -> Vec<Event> {
    let mut events = events();
    HAS_EVENTS.store(false, Ordering::Relaxed);
    std::mem::take(&mut events)
}

fn events() -> MutexGuard<'static, Vec<Event>> {
    EVENTS.lock().unwrap_or_else(PoisonError::into_inner)
}

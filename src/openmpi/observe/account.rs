//! Times the calls of a rank that records.
//!
//! A thread keeps its call to itself, and takes the ledger's mutex as the call ends. The stack is
//! walked then too, or as soon as the call has to wait, so that no message is held up for that.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};

use super::ledger::{self, Ledger, now};
use crate::diagnose::report::{Activity, Entry, Span};
use crate::diagnose::stack::{CallId, Imports};
use crate::engine::PeerId;

/// In nanoseconds. A call that waits for less is waiting for the message, not for its sender.
const SHORTEST_WAIT: u64 = 10_000;

/// Since when calls are being timed, or 0.
static OPENED: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// Calls are made from inside others, and only the outermost counts.
    static CURRENT: RefCell<Option<Current>> = const { RefCell::new(None) };
}

/// `Current` is the call that a thread is in.
struct Current {
    span: Span,
    /// Once the ledger knows of it.
    call: Option<CallId>,
    /// The start of the time that no peer has been blamed for, and whether it has waited since.
    unblamed: (u64, bool),
    /// When its wait last found that nothing could move, and the count of events then.
    quiet: Option<(u64, u32)>,
    /// The latest bytes sent and time waited, which the ledger has yet to be told of.
    sent: Option<(PeerId, u64)>,
    waited: Option<(PeerId, u64)>,
}

/// `peers` are those of the world's ranks, in order.
pub fn open(peers: &[PeerId], imports: Imports) {
    OPENED.store(ledger::open(peers, imports), Ordering::Relaxed);
}

pub fn close() {
    OPENED.store(0, Ordering::Relaxed);
    ledger::close();
}

/// No more calls are timed, but the ledger stays.
pub fn enter_finalize() {
    OPENED.store(0, Ordering::Relaxed);
    ledger::with(Ledger::enter_finalize);
}

/// Whether calls are being timed.
#[inline(always)]
pub fn is_open() -> bool {
    OPENED.load(Ordering::Relaxed) != 0
}

#[inline(always)]
fn with_current(work: impl FnOnce(&mut Current)) {
    CURRENT.with_borrow_mut(|current| current.as_mut().map(work));
}

/// A `Timer` counts the time until it is dropped, on the thread that started it. It holds the time
/// of its start, or 0 if it does not run.
#[derive(Default)]
pub struct Timer(u64);

impl Timer {
    /// `bytes` is the size of the data that the call names.
    #[inline(always)]
    pub fn start(activity: Activity, bytes: impl FnOnce() -> usize) -> Self {
        Self(if is_open() {
            Self::begin(activity, bytes())
        } else {
            0
        })
    }

    /// For an MPI function that is not on the stack yet, and may take long without any wait of ours.
    pub fn before(activity: Activity, name: &'static str) -> Self {
        let timer = Self::start(activity, || 0);
        if timer.is_running() {
            with_current(|it| it.make_known(Some(name), false));
        }
        timer
    }

    /// Whether it is the outermost, in a rank that records.
    pub fn is_running(&self) -> bool {
        self.0 != 0
    }

    /// Corrects what the call is, or adds to its size.
    #[inline(always)]
    pub fn amend(&self, change: impl FnOnce(&mut Span)) {
        if self.is_running() {
            with_current(|it| change(&mut it.span));
        }
    }

    #[inline(never)]
    fn begin(activity: Activity, bytes: usize) -> u64 {
        CURRENT.with_borrow_mut(|current| {
            // A long wait may outlast the ledger that it began under.
            if (current.as_ref()).is_some_and(|it| it.span.start >= OPENED.load(Ordering::Relaxed))
            {
                return 0;
            }
            let (start, entry, bytes) = (now(), Entry::Other, bytes as u64);
            *current = Some(Current {
                span: Span {
                    call: 0,
                    activity,
                    entry,
                    bytes,
                    start,
                    end: start,
                    waiting: 0,
                },
                call: None,
                unblamed: (start, false),
                quiet: None,
                sent: None,
                waited: None,
            });
            start
        })
    }

    #[inline(never)]
    fn end(start: u64) {
        let current = CURRENT.with_borrow_mut(|it| it.take_if(|it| it.span.start == start));
        let Some(mut current) = current else { return };
        current.span.end = now();
        if current.span.waiting < SHORTEST_WAIT {
            current.span.waiting = 0;
        }
        ledger::with(|ledger| {
            current.tell(ledger);
            ledger.end(current.span, current.call);
        });
    }
}

impl Drop for Timer {
    #[inline(always)]
    fn drop(&mut self) {
        if self.is_running() {
            Self::end(self.0);
        }
    }
}

impl Current {
    fn make_known(&mut self, name: Option<&'static str>, is_waiting: bool) {
        self.call = ledger::with(|it| it.begin(self.span, name, is_waiting)).flatten();
    }

    fn tell(&mut self, ledger: &mut Ledger) {
        (self.sent.take()).inspect(|&(peer, bytes)| ledger.sent(peer, bytes));
        (self.waited.take()).inspect(|&(peer, time)| ledger.waited(peer, time));
    }
}

/// A wait calls this as it begins, and after each pause. The time since the last was waiting, if
/// nothing was on its way then and nothing has happened since.
#[inline(never)]
pub fn paused(events: u32, is_moving: bool) {
    with_current(|current| {
        let now = now();
        let before = std::mem::replace(&mut current.quiet, (!is_moving).then_some((now, events)));
        let quiet = before.filter(|&(_, earlier)| earlier == events);
        current.span.waiting += quiet.map_or(0, |(since, _)| now - since);
        current.unblamed.1 = true;
        if current.call.is_none() {
            current.make_known(None, true);
        }
    });
}

/// Runs a wait, and puts the call's time so far down to a peer.
#[inline(always)]
pub fn waiting_for<T>(peer: PeerId, wait: impl FnOnce() -> T) -> T {
    let result = wait();
    if is_open() {
        blame(peer);
    }
    result
}

/// Puts the call's time down to a peer, apart from what has been put down to others. One for which
/// it never had to wait is not blamed.
#[inline(never)]
pub fn blame(peer: PeerId) {
    with_current(|current| {
        if let (since, true) = current.unblamed {
            if current.waited.is_some() {
                ledger::with(|ledger| current.tell(ledger));
            }
            current.unblamed = (now(), false);
            current.waited = (peer != PeerId::SELF).then_some((peer, current.unblamed.0 - since));
        }
    });
}

pub fn sent(peer: PeerId, bytes: usize) {
    with_current(|current| {
        if current.sent.is_some() {
            ledger::with(|ledger| current.tell(ledger));
        }
        current.sent = Some((peer, bytes as u64));
    });
}

//! This rank's running account of its time and its messages.
//!
//! Its mutex is taken after the plugin's lock, or alone.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use crate::diagnose::report::{Account, Activity, Entry, Profile, Recorder, Span, Usage};
use crate::diagnose::stack::{CallId, Imports, Tracer};
use crate::engine::PeerId;

/// In nanoseconds. A call that waits for less is waiting for the message, not for its sender.
const SHORTEST_WAIT: u64 = 10_000;
/// Tests from one place that follow each other this closely are a loop that only waits.
const TEST_GAP: u64 = 5_000;

static LEDGER: Mutex<Option<Ledger>> = Mutex::new(None);
static IS_OPEN: AtomicBool = AtomicBool::new(false);
/// Numbers the timers, from 1. It is changed only under the mutex.
static NEXT_TIMER: AtomicU64 = AtomicU64::new(1);

thread_local! {
    /// The thread's running timer, or 0. Calls are made from inside others, and the outermost counts.
    static TIMER: Cell<u64> = const { Cell::new(0) };
}

/// The `Ledger` exists while the rank records. Its times are nanoseconds from its start.
struct Ledger {
    recorder: Recorder,
    tracer: Tracer,
    imports: Imports,
    /// By peer, for those of our own job.
    world_ranks: Vec<Option<u32>>,
    start: Instant,
    usage: Usage,
    /// Earlier ones were started under another ledger.
    first_timer: u64,
    running: Vec<Running>,
    /// The last call that ended, and when.
    last: Option<(CallId, u64)>,
    /// When the rank entered `MPI_Finalize`.
    finalized: Option<u64>,
}

/// `Running` is a call that has not returned.
struct Running {
    timer: u64,
    span: Span,
    /// The start of the time that no peer has been blamed for.
    unblamed: u64,
    /// When its wait last found that nothing could move, and the count of events then.
    quiet: Option<(u64, u32)>,
}

/// Does nothing if it is open. `peers` are those of the world's ranks, in order.
pub fn open(peers: &[PeerId], mut imports: Imports) {
    let mut ledger = LEDGER.lock().unwrap_or_else(PoisonError::into_inner);
    ledger.get_or_insert_with(|| {
        let mut world_ranks = vec![None; peers.iter().map(|it| it.index() + 1).max().unwrap_or(0)];
        (0..)
            .zip(peers)
            .for_each(|(rank, it)| world_ranks[it.index()] = Some(rank));
        imports.redirect();
        Ledger {
            recorder: Recorder::default(),
            tracer: Tracer::default(),
            imports,
            world_ranks,
            usage: Usage::now(),
            start: Instant::now(),
            first_timer: NEXT_TIMER.load(Ordering::Relaxed),
            running: Vec::new(),
            last: None,
            finalized: None,
        }
    });
    IS_OPEN.store(true, Ordering::Relaxed);
}

pub fn close() {
    IS_OPEN.store(false, Ordering::Relaxed);
    *LEDGER.lock().unwrap_or_else(PoisonError::into_inner) = None;
}

/// All time from now on is `MPI_Finalize`'s.
pub fn enter_finalize() {
    IS_OPEN.store(false, Ordering::Relaxed);
    with_ledger(|ledger| ledger.finalized = Some(ledger.now()));
}

/// Whether calls are being timed.
#[inline(always)]
pub fn is_open() -> bool {
    IS_OPEN.load(Ordering::Relaxed)
}

/// All that has been recorded, with the calls that are still under way. `transport` names the one
/// that leads to a world rank.
pub fn snapshot(rank: u32, host: &str, transport: impl Fn(u32) -> &'static str) -> Option<Account> {
    with_ledger(|ledger| {
        ledger.imports.redirect();
        let (mut recorder, end, usage) = (ledger.recorder.clone(), ledger.now(), Usage::now());
        for running in &ledger.running {
            let quiet = running.quiet.map_or(0, |(since, _)| end - since);
            let waiting = running.span.waiting + quiet;
            let span = Span {
                end,
                waiting,
                ..running.span
            };
            recorder.spent(span, ledger.tracer.call(span.call));
        }
        let profile = Profile {
            rank,
            host: host.into(),
            seconds: end as f64 / 1e9,
            finalize_seconds: (end - ledger.finalized.unwrap_or(end)) as f64 / 1e9,
            cores: Usage::cores(),
            cpu_seconds: usage.cpu_seconds - ledger.usage.cpu_seconds,
            queued_seconds: usage.queued_seconds - ledger.usage.queued_seconds,
            ..Profile::default()
        };
        recorder.finish(profile, |id| ledger.tracer.call(id), transport)
    })
}

fn with_ledger<T>(work: impl FnOnce(&mut Ledger) -> T) -> Option<T> {
    let mut ledger = LEDGER.lock().unwrap_or_else(PoisonError::into_inner);
    ledger.as_mut().map(work)
}

/// Works on the calling thread's outermost call.
fn with_running(work: impl FnOnce(&mut Running, u64)) {
    with_ledger(|ledger| {
        let now = ledger.now();
        ledger.running().map(|running| work(running, now))
    });
}

impl Ledger {
    fn now(&self) -> u64 {
        let time = self.start.elapsed();
        time.as_secs() * 1_000_000_000 + u64::from(time.subsec_nanos())
    }

    fn running(&mut self) -> Option<&mut Running> {
        let timer = TIMER.get();
        self.running.iter_mut().find(|it| it.timer == timer)
    }

    fn world_rank(&self, peer: PeerId) -> Option<u32> {
        *self.world_ranks.get(peer.index())?
    }

    fn begin(&mut self, activity: Activity, bytes: u64, name: Option<&'static str>) -> u64 {
        if TIMER.get() >= self.first_timer {
            return 0;
        }
        let (start, call) = (self.now(), self.tracer.before(name));
        if self.tracer.has_met_new_code() {
            self.imports.redirect();
        }
        let timer = NEXT_TIMER.load(Ordering::Relaxed);
        NEXT_TIMER.store(timer + 1, Ordering::Relaxed);
        TIMER.set(timer);
        let (entry, end, waiting) = (Entry::Other, start, 0);
        self.running.push(Running {
            timer,
            span: Span {
                call,
                activity,
                entry,
                bytes,
                start,
                end,
                waiting,
            },
            unblamed: start,
            quiet: None,
        });
        timer
    }

    fn end(&mut self, timer: u64) -> Option<()> {
        let at = self.running.iter().position(|it| it.timer == timer)?;
        let mut span = self.running.swap_remove(at).span;
        span.end = self.now();
        if span.waiting < SHORTEST_WAIT {
            span.waiting = 0;
        }
        let call = self.tracer.call(span.call);
        let is_test = |name: &str| {
            name.starts_with("MPI_Test") || name.ends_with("probe") && name.starts_with("MPI_I")
        };
        if let Some((last, end)) = self.last.replace((span.call, span.end))
            && last == span.call
            && span.start.wrapping_sub(end) < TEST_GAP
            && call.name.as_deref().is_some_and(is_test)
        {
            (span.start, span.waiting) = (end, span.end - end);
        }
        self.recorder.spent(span, call);
        Some(())
    }
}

/// A `Timer` counts the time until it is dropped, on the thread that started it.
#[derive(Default)]
pub struct Timer(u64);

impl Timer {
    /// `bytes` is the size of the data that the call names.
    #[inline(always)]
    pub fn start(activity: Activity, bytes: impl FnOnce() -> usize) -> Self {
        Self(if is_open() {
            Self::begin(activity, bytes(), None)
        } else {
            0
        })
    }

    /// For an MPI function that is not on the stack yet.
    pub fn before(activity: Activity, name: &'static str) -> Self {
        Self(if is_open() {
            Self::begin(activity, 0, Some(name))
        } else {
            0
        })
    }

    /// Whether it is the outermost, in a rank that records.
    pub fn is_running(&self) -> bool {
        self.0 != 0
    }

    /// Corrects what the call is, or adds to its size.
    pub fn amend(&self, change: impl FnOnce(&mut Span)) {
        if self.is_running() {
            with_ledger(|ledger| ledger.running().map(|it| change(&mut it.span)));
        }
    }

    #[cold]
    fn begin(activity: Activity, bytes: usize, name: Option<&'static str>) -> u64 {
        with_ledger(|ledger| ledger.begin(activity, bytes as u64, name)).unwrap_or(0)
    }

    #[cold]
    fn end(timer: u64) {
        if TIMER.get() == timer {
            TIMER.set(0);
        }
        with_ledger(|ledger| ledger.end(timer));
    }
}

impl Drop for Timer {
    #[inline(always)]
    fn drop(&mut self) {
        if self.0 != 0 {
            Self::end(self.0);
        }
    }
}

/// A wait calls this after each pause. The time since the last was waiting, if nothing was on its
/// way then and nothing has happened since.
#[cold]
pub fn paused(events: u32, is_moving: bool) {
    with_running(|running, now| {
        let before = std::mem::replace(&mut running.quiet, (!is_moving).then_some((now, events)));
        let quiet = before.filter(|&(_, earlier)| earlier == events);
        running.span.waiting += quiet.map_or(0, |(since, _)| now - since);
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

/// Puts the call's time down to a peer, apart from what has been put down to others.
#[cold]
pub fn blame(peer: PeerId) {
    with_ledger(|ledger| {
        let (rank, now) = (ledger.world_rank(peer)?, ledger.now());
        let since = std::mem::replace(&mut ledger.running()?.unblamed, now);
        (peer != PeerId::SELF).then(|| ledger.recorder.waited(rank, now - since))
    });
}

pub fn sent(peer: PeerId, bytes: usize) {
    if is_open() {
        with_ledger(|it| {
            it.world_rank(peer)
                .map(|rank| it.recorder.sent(rank, bytes as u64))
        });
    }
}

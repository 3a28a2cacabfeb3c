//! All that a rank has recorded. Its mutex is taken after the plugin's lock, or alone.

use std::sync::{Mutex, PoisonError};

use crate::diagnose::report::{Account, Profile, Recorder, Span, Usage};
use crate::diagnose::stack::{CallId, Imports, Tracer};
use crate::engine::PeerId;

/// In nanoseconds. Tests from one place that follow each other this closely are a loop that only waits.
const TEST_GAP: u64 = 5_000;
const TESTS: [&str; 3] = ["MPI_Test", "MPI_Iprobe", "MPI_Improbe"];

static LEDGER: Mutex<Option<Ledger>> = Mutex::new(None);

/// The `Ledger` exists while the rank records. It is given the times of [`now`].
pub struct Ledger {
    recorder: Recorder,
    tracer: Tracer,
    imports: Imports,
    /// By peer, for those of our own job.
    world_ranks: Vec<Option<u32>>,
    start: u64,
    usage: Usage,
    /// The calls that may last, and have not returned. Each is waiting, or else not known to be.
    running: Vec<(Span, bool)>,
    /// The last call that ended, and when.
    last: Option<(CallId, u64)>,
    /// When the rank entered `MPI_Finalize`.
    finalized: Option<u64>,
}

/// In nanoseconds, and never 0.
#[inline(always)]
pub fn now() -> u64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Makes one unless there is one, and returns its start. `peers` are the world's ranks, in order.
pub fn open(peers: &[PeerId], mut imports: Imports) -> u64 {
    let mut ledger = LEDGER.lock().unwrap_or_else(PoisonError::into_inner);
    let ledger = ledger.get_or_insert_with(|| {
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
            start: now(),
            running: Vec::new(),
            last: None,
            finalized: None,
        }
    });
    ledger.start
}

pub fn close() {
    *LEDGER.lock().unwrap_or_else(PoisonError::into_inner) = None;
}

#[inline(always)]
pub fn with<T>(work: impl FnOnce(&mut Ledger) -> T) -> Option<T> {
    let mut ledger = LEDGER.lock().unwrap_or_else(PoisonError::into_inner);
    ledger.as_mut().map(work)
}

impl Ledger {
    /// Finds the calling thread's call, and has snapshots count it until `end`. `None` for a call
    /// that is older than the ledger.
    pub fn begin(
        &mut self,
        span: Span,
        name: Option<&'static str>,
        is_waiting: bool,
    ) -> Option<CallId> {
        let call = (span.start >= self.start).then(|| self.trace(name))?;
        self.running.push((Span { call, ..span }, is_waiting));
        Some(call)
    }

    /// `call` is what `begin` gave, if that was called.
    pub fn end(&mut self, mut span: Span, call: Option<CallId>) {
        if span.start < self.start {
            return;
        }
        span.call = call.unwrap_or_else(|| self.trace(None));
        let is_same = |(it, _): &(Span, _)| (Some(it.call), it.start) == (call, span.start);
        if let Some(at) = self.running.iter().position(is_same) {
            self.running.swap_remove(at);
        }
        let call = self.tracer.call(span.call);
        let is_test = |name: &str| TESTS.iter().any(|it| name.starts_with(it));
        if let Some((last, end)) = self.last
            && last == span.call
            && span.start.wrapping_sub(end) < TEST_GAP
            && call.name.as_deref().is_some_and(is_test)
        {
            (span.start, span.waiting) = (end, span.end - end);
        }
        self.last = Some((span.call, span.end));
        self.recorder.spent(since(self.start, span), call);
    }

    pub fn sent(&mut self, peer: PeerId, bytes: u64) {
        if let Some(&Some(rank)) = self.world_ranks.get(peer.index()) {
            self.recorder.sent(rank, bytes);
        }
    }

    pub fn waited(&mut self, peer: PeerId, time: u64) {
        if let Some(&Some(rank)) = self.world_ranks.get(peer.index()) {
            self.recorder.waited(rank, time);
        }
    }

    /// All time from now on is `MPI_Finalize`'s.
    pub fn enter_finalize(&mut self) {
        self.finalized = Some(now());
    }

    /// `transport` names the one that leads to a world rank.
    pub fn account(
        &mut self,
        rank: u32,
        host: &str,
        transport: impl Fn(u32) -> &'static str,
    ) -> Account {
        self.imports.redirect();
        let (mut recorder, end, usage) = (self.recorder.clone(), now(), Usage::now());
        for &(span, is_waiting) in &self.running {
            let waiting = if is_waiting { end - span.start } else { 0 };
            let span = since(
                self.start,
                Span {
                    end,
                    waiting,
                    ..span
                },
            );
            recorder.spent(span, self.tracer.call(span.call));
        }
        let profile = Profile {
            rank,
            host: host.into(),
            seconds: (end - self.start) as f64 / 1e9,
            finalize_seconds: (end - self.finalized.unwrap_or(end)) as f64 / 1e9,
            cores: Usage::cores(),
            cpu_seconds: usage.cpu_seconds - self.usage.cpu_seconds,
            queued_seconds: usage.queued_seconds - self.usage.queued_seconds,
            ..Profile::default()
        };
        recorder.finish(profile, |id| self.tracer.call(id), transport)
    }

    fn trace(&mut self, name: Option<&'static str>) -> CallId {
        let call = self.tracer.before(name);
        if self.tracer.has_met_new_code() {
            self.imports.redirect();
        }
        call
    }
}

fn since(origin: u64, span: Span) -> Span {
    Span {
        start: span.start - origin,
        end: span.end - origin,
        ..span
    }
}

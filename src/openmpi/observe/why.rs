//! The plugin's part in explaining a job: what the program's threads wait for, and when to serve
//! the station. None of it runs until a wait has lasted a tenth of a second.

use std::time::{Duration, Instant};

use super::state::{self, Blocked, Poll, Probed, Sight, Wanted};
use crate::diagnose::why::{Idle, Stack, Station, Until};
use crate::openmpi::abi::ProcessName;
use crate::openmpi::objects::threads;
use crate::openmpi::output::names::Names;
use crate::openmpi::p2p::client::Completions;
use crate::worker::Worker;

/// Longer than the two rounds of a gather lie apart.
const WATCHED_FOR: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Why {
    /// `None` until every rank of the job is connected.
    station: Option<Station>,
    /// Counts the program's ticks, which come ten times a second while it calls MPI.
    pub ticks: u32,
    /// Counts the blocking calls that had to wait, as a collective may move no message.
    pub waits: u32,
    /// A probe leaves nothing in the queues, so its latest miss is kept here.
    pub missed_probe: Option<Probed>,
    /// The long waits. Those of one thread are nested, so its last is the one that holds it.
    blocked: Vec<Blocked>,
    last_id: u64,
    poll: Option<Poll>,
    /// The plugin's count of events at the last tick.
    events: u32,
    last_note: Option<Instant>,
}

impl Why {
    /// Does nothing if it has started, or cannot yet.
    pub fn start(&mut self, worker: &Worker<Completions>, names: &Names, size: u32) {
        if self.station.is_none() {
            let ProcessName { job, rank: us } = names.us;
            let peers = (0..size).map(|rank| names.peer_named(ProcessName { job, rank }));
            let peers: Option<Vec<_>> = peers.collect();
            self.station = peers.map(|peers| Station::start(worker, job, us, peers));
        }
    }

    /// Whether `serve` must be called every few milliseconds.
    pub fn is_busy(&self) -> bool {
        self.station.as_ref().is_some_and(Station::is_busy)
    }

    /// Whether a blocked thread must stay awake, to confirm that it is still blocked.
    pub fn wants_turns(&self) -> bool {
        (self.station.as_ref()).is_some_and(|station| station.agent().wants_turns())
    }

    pub fn must_abort(&self) -> bool {
        (self.station.as_ref()).is_some_and(|station| station.agent().must_abort())
    }

    /// Makes a long wait known. `unblock` must follow, with the result.
    pub fn block(&mut self, stack: Stack) -> u64 {
        self.last_id += 1;
        self.blocked.push(Blocked {
            id: self.last_id,
            stack,
            until: Until::All,
            wanted: Vec::new(),
        });
        self.last_id
    }

    pub fn describe(&mut self, id: u64, until: Until, wanted: Vec<Wanted>) {
        if let Some(blocked) = self.blocked.iter_mut().find(|blocked| blocked.id == id) {
            (blocked.until, blocked.wanted) = (until, wanted);
        }
    }

    #[cold]
    pub fn unblock(&mut self, id: u64) {
        self.blocked.retain(|blocked| blocked.id != id);
        self.waits = self.waits.wrapping_add(1);
    }

    /// For each tick, on one of the program's threads.
    pub fn tick(&mut self, worker: &mut Worker<Completions>, names: &Names, events: u32) {
        self.ticks = self.ticks.wrapping_add(1);
        let is_finalizing = state::is_finalizing();
        let is_watched = !worker.settings().stall_report.is_zero()
            || self.last_note.is_some_and(|at| at.elapsed() < WATCHED_FOR);
        let is_still = std::mem::replace(&mut self.events, events) == events;
        let (before, probe) = (self.poll.take(), self.missed_probe.take());
        let mut idle = None;
        if self.blocked.is_empty() && (is_still || is_watched) {
            let stamp = self.stamp(worker);
            let before = before.filter(|poll| poll.stamp == stamp);
            let is_idle = before.is_some();
            // A program may well work between its tests, so this is done only on request.
            let stack = before.and_then(|poll| poll.stack);
            let stack =
                stack.or_else(|| (is_watched && (is_idle || is_finalizing)).then(Stack::capture));
            let has_requests =
                worker.engine().counters().posted_depth > 0 || worker.engine().has_unfinished();
            idle = match is_finalizing {
                true => Some(Idle::Finalizing),
                false => (has_requests || probe.is_some()).then_some(Idle::Polling),
            };
            let at = Instant::now();
            self.poll = Some(Poll {
                stamp,
                at,
                is_idle,
                stack,
                probe,
            });
        }
        self.serve(worker, names, idle);
    }

    /// Any thread may call it. Only one that waits gives `idle`.
    pub fn serve(&mut self, worker: &mut Worker<Completions>, names: &Names, idle: Option<Idle>) {
        let Some(mut station) = self.station.take() else {
            return;
        };
        let notes = std::mem::take(&mut worker.client_mut().notes).into_iter();
        let notes =
            Vec::from_iter(notes.filter_map(|(peer, note)| Some((names.rank(peer)?, note))));
        let idle = idle.map(|idle| (idle, self.stamp(worker)));
        let has_notes = !notes.is_empty();
        station.serve(worker, &mut self.sight(names), notes, idle);
        if has_notes || station.is_busy() {
            self.last_note = Some(Instant::now());
        }
        self.station = Some(station);
    }

    fn stamp(&self, worker: &Worker<Completions>) -> u64 {
        state::stamp(worker, self.waits)
    }

    fn sight<'a>(&'a self, names: &'a Names) -> Sight<'a> {
        let innermost = self.blocked.len().saturating_sub(1);
        Sight {
            names,
            waits: self.waits,
            blocked: &self.blocked[if threads::is_threaded() { 0 } else { innermost }..],
            poll: self.poll.as_ref(),
        }
    }
}

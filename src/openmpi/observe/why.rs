//! The plugin's part in explaining a job: what the program's threads wait for, and when to serve
//! the driver. None of it runs until a wait has lasted a tenth of a second.

use std::time::{Duration, Instant};

use super::account::{self, Timer};
use super::state::{self, Sight};
use super::waits::{Blocked, Poll, Probed, Wanted};
use super::{detours, ledger};
use crate::diagnose::report::{Account, Activity, Snapshot, Writer};
use crate::diagnose::stack::{Threads, Tracer};
use crate::diagnose::why::{Idle, RankState, Until, WaitsFor};
use crate::diagnose::{Driver, Subject};
use crate::engine::PeerId;
use crate::openmpi::abi::ProcessName;
use crate::openmpi::check;
use crate::openmpi::coll::Collectives;
use crate::openmpi::objects::threads;
use crate::openmpi::output::log;
use crate::openmpi::output::names::Names;
use crate::openmpi::p2p::client::Completions;
use crate::openmpi::p2p::losses::Losses;
use crate::transport::Kind;
use crate::worker::Worker;

/// Longer than the two rounds of a gather lie apart.
const WATCHED_FOR: Duration = Duration::from_secs(3);

/// `Why` is all that a rank keeps for its own diagnosis.
#[derive(Default)]
pub struct Why {
    /// `None` until every rank of the job is connected.
    driver: Option<Driver>,
    /// By world rank.
    peers: Vec<PeerId>,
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
    threads: Threads,
    /// The plugin's count of events at the last tick.
    events: u32,
    last_note: Option<Instant>,
    /// Whether it records for the `report` setting, and not only while it is watched.
    has_report: bool,
    /// Rank 0 has one under that setting.
    writer: Option<Writer>,
    /// Whether the tables must now get the observed entries, or the plain ones.
    switch: Option<bool>,
}

/// A `Rank` is the rest of the plugin, as far as diagnosis needs it.
pub struct Rank<'a> {
    pub worker: &'a mut Worker<Completions>,
    pub names: &'a Names,
    pub losses: &'a Losses,
    pub coll: &'a Collectives,
}

/// `Asked` is what the driver puts its questions to.
struct Asked<'a> {
    why: &'a mut Why,
    names: &'a Names,
    losses: &'a Losses,
    coll: &'a Collectives,
    /// Whether a setting keeps the observed entries in the tables.
    is_always_observed: bool,
}

impl Why {
    /// Does nothing if it has started, or cannot yet.
    pub fn start(&mut self, worker: &Worker<Completions>, names: &Names, size: u32) {
        let ProcessName { job, rank: us } = names.us;
        let peers = (0..size).map(|rank| names.peer_named(ProcessName { job, rank }));
        if self.driver.is_none()
            && let Some(peers) = peers.collect()
        {
            self.peers = peers;
            self.driver = Some(Driver::start(worker, job, us, self.peers.clone()));
        }
    }

    /// Records from now until `MPI_Finalize`. Given a writer, it keeps the report current.
    pub fn start_report(&mut self, worker: &Worker<Completions>, writer: Option<Writer>) {
        account::open(&self.peers, detours::imports());
        if let (Some(driver), Some(_)) = (&mut self.driver, &writer) {
            driver.keep_report(worker);
        }
        (self.has_report, self.writer) = (true, writer);
    }

    /// No partial report is written after this.
    pub fn take_writer(&mut self) -> Option<Writer> {
        self.writer.take()
    }

    pub fn account(&self, worker: &Worker<Completions>, names: &Names) -> Option<Account> {
        let transport = |rank: u32| {
            worker
                .transport_to(self.peers[rank as usize])
                .map_or("self", Kind::name)
        };
        ledger::with(|it| it.account(names.us.rank, worker.host_of(PeerId::SELF), transport))
    }

    /// Whether `serve` must be called every few milliseconds.
    pub fn is_busy(&self) -> bool {
        self.driver.as_ref().is_some_and(Driver::is_busy)
    }

    /// Whether a blocked thread must stay awake, to confirm that it is still blocked.
    pub fn wants_turns(&self) -> bool {
        (self.driver.as_ref()).is_some_and(|driver| driver.agent().wants_turns())
    }

    pub fn must_abort(&self) -> bool {
        (self.driver.as_ref()).is_some_and(|driver| driver.agent().must_abort())
    }

    pub fn is_job_ending(&self) -> bool {
        (self.driver.as_ref()).is_some_and(|driver| driver.agent().is_job_ending())
    }

    /// Whether the tables need the observed entries, if that has changed.
    pub fn take_switch(&mut self) -> Option<bool> {
        self.switch.take()
    }

    /// Makes the calling thread's long wait known. `unblock` must follow, with the result.
    pub fn block(&mut self) -> u64 {
        self.last_id += 1;
        self.blocked.push(Blocked {
            id: self.last_id,
            thread: state::this_thread(),
            ..Blocked::default()
        });
        self.last_id
    }

    /// For a long wait, on its own thread, once that has run Open MPI's progress.
    pub fn turn(&mut self, rank: &mut Rank<'_>, id: u64, until: Until, wanted: Vec<Wanted>) {
        let wants_stack = self.wants_stack();
        if let Some(blocked) = self.blocked.iter_mut().find(|blocked| blocked.id == id) {
            let is_collective = !wanted.is_empty() && wanted.iter().all(Wanted::is_collective);
            let activity = if is_collective {
                Activity::Collective
            } else {
                Activity::PointToPoint
            };
            // The wait may be older than the account.
            let timer = Timer::start(activity, || 0);
            if timer.is_running() {
                blocked.timer = timer;
            }
            (blocked.until, blocked.wanted) = (until, wanted);
            if wants_stack {
                blocked.call.get_or_insert_with(Tracer::capture);
            }
        }
        self.serve(rank, Some(Idle::Blocked));
    }

    #[cold]
    pub fn unblock(&mut self, id: u64) {
        self.blocked.retain(|blocked| blocked.id != id);
        self.waits = self.waits.wrapping_add(1);
    }

    /// For each tick, on one of the program's threads.
    pub fn tick(&mut self, rank: &mut Rank<'_>, events: u32) {
        self.ticks = self.ticks.wrapping_add(1);
        let is_watched = !rank.worker.settings().stall_report.is_zero()
            || self.last_note.is_some_and(|at| at.elapsed() < WATCHED_FOR);
        let is_still = std::mem::replace(&mut self.events, events) == events;
        let (before, probe) = (self.poll.take(), self.missed_probe.take());
        if !self.blocked.is_empty() || !is_still && !is_watched {
            return self.serve(rank, None);
        }
        let (stamp, thread) = (
            state::stamp(rank.worker, rank.coll, self.waits),
            state::this_thread(),
        );
        let before = before.filter(|poll| poll.stamp == stamp);
        let (is_idle, is_finalizing) = (before.is_some(), state::is_finalizing());
        let known = before
            .filter(|poll| poll.thread == thread)
            .and_then(|poll| poll.call);
        let is_shown = (is_idle || is_finalizing) && self.wants_stack();
        let poll = Poll {
            stamp,
            thread,
            at: Instant::now(),
            is_idle,
            call: known.or_else(|| is_shown.then(Tracer::capture)),
            probe,
        };
        let idle = match () {
            () if is_finalizing => Some(Idle::Finalizing),
            () if poll.is_spinning() => Some(Idle::Spinning),
            () => (state::has_operations(rank.worker) || rank.coll.is_active() || probe.is_some())
                .then_some(Idle::Polling),
        };
        self.poll = Some(poll);
        self.serve(rank, idle);
    }

    /// Any thread may call it. Only one that waits gives `idle`.
    pub fn serve(&mut self, rank: &mut Rank<'_>, idle: Option<Idle>) {
        check::serve(rank.worker, rank.names);
        let Some(mut driver) = self.driver.take() else {
            return;
        };
        let (names, losses, coll) = (rank.names, rank.losses, rank.coll);
        let notes = std::mem::take(&mut rank.worker.client_mut().notes).into_iter();
        let notes =
            Vec::from_iter(notes.filter_map(|(peer, note)| Some((names.rank(peer)?, note))));
        let (has_notes, settings) = (!notes.is_empty(), rank.worker.settings());
        let is_always_observed = settings.observes_calls();
        let mut asked = Asked {
            why: self,
            names,
            losses,
            coll,
            is_always_observed,
        };
        driver.serve(rank.worker, &mut asked, notes, idle);
        if has_notes || driver.is_busy() {
            self.last_note = Some(Instant::now());
        }
        self.driver = Some(driver);
    }

    fn wants_stack(&self) -> bool {
        self.driver.as_ref().is_some_and(Driver::wants_stack)
    }
}

impl Asked<'_> {
    fn sight(&mut self) -> Sight<'_> {
        let why = &mut *self.why;
        let innermost = why.blocked.len().saturating_sub(1);
        Sight {
            names: self.names,
            coll: self.coll,
            size: why.peers.len() as u32,
            waits: why.waits,
            blocked: &why.blocked[if threads::is_threaded() { 0 } else { innermost }..],
            poll: why.poll.as_ref(),
            threads: &mut why.threads,
        }
    }
}

impl Subject<Completions> for Asked<'_> {
    fn state(&mut self, worker: &Worker<Completions>) -> RankState {
        self.sight().state(worker)
    }

    fn stamp(&self, worker: &Worker<Completions>) -> u64 {
        state::stamp(worker, self.coll, self.why.waits)
    }

    fn waits_for(&mut self, worker: &Worker<Completions>) -> WaitsFor {
        self.sight().waits_for(worker)
    }

    fn cause_of_loss(&self, peer: PeerId) -> String {
        self.losses
            .cause(peer)
            .unwrap_or("its link has just failed")
            .into()
    }

    fn print(&self, text: &str) {
        log::print(text);
    }

    fn set_watched(&mut self, is_watched: bool) {
        if !self.why.has_report && is_watched != account::is_open() {
            match is_watched {
                true => account::open(&self.why.peers, detours::imports()),
                false => account::close(),
            }
            self.why.switch = (!self.is_always_observed).then_some(is_watched);
        }
    }

    fn account(&mut self, worker: &Worker<Completions>) -> Option<Account> {
        self.why.account(worker, self.names)
    }

    fn write(&mut self, snapshot: Snapshot) {
        if let Some(writer) = &mut self.why.writer {
            writer.write_partial(snapshot);
        }
    }
}

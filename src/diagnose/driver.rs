//! Joins a rank's agent and collector to its worker, its socket and the clock.

use std::env;
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::ops::Range;
use std::time::{Duration, Instant, SystemTime};

use super::report::{Account, Collector, Job, Profiled, Snapshot};
use super::socket::{Address, Listener, Request};
use super::stack::{Sources, find_interpreter};
use super::why::{
    Absence, Agent, Finding, Host, Idle, Policy, Rank, RankState, Sequel, Survey, Verdict,
    WaitsFor, text,
};
use crate::engine::{Client, PeerId};
use crate::settings::{OnDeadlock, OnStall};
use crate::sys::{Stack, Task, Thread, Wake};
use crate::worker::Worker;

/// Notes that a transport has refused for this long are for a peer that is stopped.
const NOTE_PATIENCE: Duration = Duration::from_secs(3);
/// A stall is told from this long before the allocation's end, until as long after: Slurm may be
/// late.
const LAST_MINUTE: Duration = Duration::from_secs(45);

/// A note's last byte says whom it is for.
const FOR_AGENT: u8 = 0;
const FOR_COLLECTOR: u8 = 1;

/// A `Driver` does the input, output and timekeeping for all of one rank's diagnosis.
pub struct Driver {
    agent: Agent,
    collector: Collector,
    /// `None` where sockets are refused. Other ranks can still ask this one.
    listener: Option<Listener>,
    /// Wakes the helper of a rank that writes reports, which may stay outside MPI for hours.
    alarm_clock: Option<Task>,
    /// By rank.
    peers: Vec<PeerId>,
    job: u32,
    started: Instant,
    last_sent: Duration,
    is_busy: bool,
}

/// A `Subject` is what the layer above knows of its rank, and can do for it.
pub trait Subject<C: Client> {
    fn state(&mut self, worker: &Worker<C>) -> RankState;
    fn stamp(&self, worker: &Worker<C>) -> u64;
    fn waits_for(&mut self, worker: &Worker<C>) -> WaitsFor;
    /// Why the link to a peer failed.
    fn cause_of_loss(&self, peer: PeerId) -> String;
    fn print(&self, text: &str);
    /// Starts or stops recording for one who watches the job.
    fn set_watched(&mut self, is_watched: bool);
    /// What it has recorded so far, if it records.
    fn account(&mut self, worker: &Worker<C>) -> Option<Account>;
    /// Writes a partial report, without waiting for the file system.
    fn write(&mut self, snapshot: Snapshot);
}

/// A `Port` is the rank as the agent and the collector see it.
struct Port<'a, C: Client, S> {
    worker: &'a mut Worker<C>,
    subject: &'a mut S,
    peers: &'a [PeerId],
    job: u32,
    has_sent: bool,
}

impl Driver {
    /// `peers` are the job's ranks, this one included. `job` tells it from a job that it spawned.
    pub fn start<C: Client>(worker: &Worker<C>, job: u32, us: Rank, peers: Vec<PeerId>) -> Self {
        let (settings, size) = (worker.settings(), peers.len() as Rank);
        let stall_limit = Some(settings.stall_report).filter(|limit| !limit.is_zero());
        let policy = Policy {
            seeks_deadlock: settings.on_deadlock() != OnDeadlock::Ignore,
            aborts_deadlock: settings.on_deadlock() == OnDeadlock::Abort,
            stall_limit,
            aborts_stall: stall_limit.is_some() && settings.on_stall == OnStall::Abort,
            last_minute: last_minute().unwrap_or_default(),
        };
        find_interpreter();
        let mut hasher = DefaultHasher::new();
        (worker.address().job_key, job).hash(&mut hasher);
        let address = Address {
            user: rustix::process::geteuid().as_raw(),
            job: hasher.finish() as u32,
            rank: us,
            size,
            pid: std::process::id(),
            nonce: RandomState::new().hash_one(()) as u32,
        };
        let presence = worker.presence().clone();
        let listen = |events| Listener::start(events, address, move || presence.wake());
        let refused = |error: &_| tracing::info!("tagmq why cannot reach this rank: {error}");
        Self {
            agent: Agent::new(us, size, policy),
            collector: Collector::new(us, size),
            alarm_clock: None,
            listener: (worker.events().map(listen)).and_then(|it| it.inspect_err(refused).ok()),
            peers,
            job,
            started: Instant::now(),
            last_sent: Duration::ZERO,
            is_busy: false,
        }
    }

    /// From now on this rank collects every rank's account now and then, and has it written.
    pub fn keep_report<C: Client>(&mut self, worker: &Worker<C>) {
        self.collector.keep_report(self.started.elapsed());
        let (presence, soon) = (
            worker.presence().clone(),
            Wake::After(Duration::from_secs(1)),
        );
        let ring = move || {
            presence.wake();
            soon
        };
        self.alarm_clock = worker.events().map(|events| events.add(soon, ring));
    }

    pub fn agent(&self) -> &Agent {
        &self.agent
    }

    /// See [`Agent::wants_stack`].
    pub fn wants_stack(&self) -> bool {
        self.agent.wants_stack(self.started.elapsed())
    }

    /// Whether `serve` must be called every few milliseconds.
    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    /// Handles the notes that have arrived, and whatever else is due. `idle` is how the calling
    /// thread waits, as for [`Agent::on_idle`].
    pub fn serve<C: Client>(
        &mut self,
        worker: &mut Worker<C>,
        subject: &mut impl Subject<C>,
        notes: Vec<(Rank, Vec<u8>)>,
        idle: Option<Idle>,
    ) {
        let request = self.listener.as_ref().and_then(Listener::take_request);
        let has_news = request.is_some() || !notes.is_empty() || idle.is_some();
        if !has_news && !self.is_busy && !self.collector.is_active() {
            return;
        }
        let (now, agent, collector) =
            (self.started.elapsed(), &mut self.agent, &mut self.collector);
        let mut port = Port {
            worker,
            subject,
            peers: &self.peers,
            job: self.job,
            has_sent: false,
        };
        if let Some(idle) = idle {
            agent.on_idle(now, idle, &mut port);
        }
        for (from, mut note) in notes {
            match note.pop() {
                Some(FOR_AGENT) => agent.on_note(now, from, &note, &mut port),
                Some(FOR_COLLECTOR) => collector.on_note(now, from, &note, &mut port),
                _ => {}
            }
        }
        match request {
            Some(Request::Survey) => agent.ask(now, &mut port),
            Some(Request::Snapshot(lease)) => collector.ask(now, lease, &mut port),
            None => {}
        }
        agent.advance(now, &mut port);
        collector.advance(now, &mut port);
        if let Some(listener) = &self.listener {
            agent.take_answer().inspect(|it| listener.give_survey(it));
            collector
                .take_answer()
                .inspect(|it| listener.give_snapshot(it));
        }
        if port.has_sent {
            self.last_sent = now;
        } else if now > self.last_sent + NOTE_PATIENCE && !worker.settings().check {
            // The checker's notes would go too, and it must lose none.
            worker.withdraw_notes();
        }
        let has_notes = worker.flush_notes();
        if agent.wants_turns() || agent.is_job_ending() {
            worker.wake_waiters();
        }
        let is_busy = has_notes || agent.is_busy() || collector.is_busy();
        // The program may leave MPI before the next step is due.
        if !std::mem::replace(&mut self.is_busy, is_busy) && is_busy {
            worker.presence().wake();
        }
    }
}

/// The time around the end of a Slurm allocation, counted from now.
fn last_minute() -> Option<Range<Duration>> {
    let end = Duration::from_secs(
        env::var("SLURM_JOB_END_TIME")
            .ok()?
            .parse::<u32>()
            .ok()?
            .into(),
    );
    let left = end.checked_sub(SystemTime::UNIX_EPOCH.elapsed().ok()?)?;
    Some(left.saturating_sub(LAST_MINUTE)..left + LAST_MINUTE)
}

impl<C: Client, S> Port<'_, C, S> {
    fn post(&mut self, to: Rank, mut note: Vec<u8>, addressee: u8) {
        note.push(addressee);
        self.worker.send_note(self.peers[to as usize], note);
        self.has_sent = true;
    }
}

impl<C: Client, S: Subject<C>> Host for Port<'_, C, S> {
    fn state(&mut self) -> RankState {
        self.subject.state(self.worker)
    }

    fn stamp(&self) -> u64 {
        self.subject.stamp(self.worker)
    }

    fn waits_for(&mut self) -> WaitsFor {
        self.subject.waits_for(self.worker)
    }

    fn send(&mut self, to: Rank, note: Vec<u8>) {
        self.post(to, note, FOR_AGENT);
    }

    fn absence(&self, rank: Rank) -> (Absence, String) {
        let (peer, engine) = (self.peers[rank as usize], self.worker.engine());
        let absence = match (engine.is_open(peer), engine.has_failed(peer)) {
            (true, _) => Absence::Silent,
            (false, true) if engine.has_exited(peer) => Absence::Dead,
            (false, true) => Absence::CutOff(self.subject.cause_of_loss(peer)),
            (false, false) => Absence::Closed,
        };
        (absence, self.worker.host_of(peer).into())
    }

    fn report(&mut self, survey: &Survey, finding: &Finding, sequel: Sequel) {
        // The calling thread may be the program's, on a stack far too small for debug information.
        let (theirs, found) = (survey.clone(), finding.clone());
        let name_calls = move || {
            let mut sources = Sources::default();
            sources.prepare(theirs.calls());
            text(&theirs, &found, &mut |call| sources.frames(call))
        };
        let named = Thread::start("tagmq-report", Stack::Default, name_calls)
            .ok()
            .and_then(Thread::join);
        let text = named.unwrap_or_else(|| text(survey, finding, &mut |_| Vec::new()));
        let last = match sequel {
            Sequel::AbortDeadlock => "Ending the job, as mtl_tagmq_on_deadlock is abort.\n",
            Sequel::AbortStall => "Ending the job, as mtl_tagmq_on_stall is abort.\n",
            Sequel::TimeLimit => "The job is stalled, and its allocation is about to end.\n",
            Sequel::Nothing if finding.verdict != Verdict::Deadlock => "",
            Sequel::Nothing => {
                "It cannot end by itself. With mtl_tagmq_on_deadlock=abort, tagmq ends it.\n"
            }
        };
        self.subject.print(&(text.replace("\n\n", "\n") + last));
    }
}

impl<C: Client, S: Subject<C>> Profiled for Port<'_, C, S> {
    fn set_watched(&mut self, is_watched: bool) {
        self.subject.set_watched(is_watched);
    }

    fn account(&mut self) -> Option<Account> {
        self.subject.account(self.worker)
    }

    fn job(&self) -> Job {
        Job::this(self.job, self.peers.len() as Rank)
    }

    fn send(&mut self, to: Rank, note: Vec<u8>) {
        self.post(to, note, FOR_COLLECTOR);
    }

    fn write(&mut self, snapshot: Snapshot) {
        self.subject.write(snapshot);
    }
}

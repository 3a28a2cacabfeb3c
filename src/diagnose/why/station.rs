//! Joins a rank's agent to its worker, its socket and the clock.

use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::time::{Duration, Instant};

use super::agent::{Agent, Host, Idle, Policy};
use super::analysis::{Finding, Verdict};
use super::note::Glance;
use super::ranks::Rank;
use super::socket::{Address, Listener};
use super::state::RankState;
use super::survey::{Absence, Survey};
use super::text::text;
use crate::diagnose::stack::{Sources, find_interpreter};
use crate::engine::{Client, PeerId};
use crate::settings::OnDeadlock;
use crate::worker::Worker;

/// Notes that a transport has refused for this long are for a peer that is stopped.
const NOTE_PATIENCE: Duration = Duration::from_secs(3);

pub struct Station {
    agent: Agent,
    /// `None` where sockets or threads are refused. Other ranks can still ask this one.
    listener: Option<Listener>,
    /// By rank.
    peers: Vec<PeerId>,
    started: Instant,
    last_sent: Duration,
    is_busy: bool,
}

/// What the layer above knows of its rank.
pub trait Subject<C: Client> {
    fn state(&mut self, worker: &Worker<C>) -> RankState;
    fn glance(&mut self, worker: &Worker<C>) -> Glance;
    fn print(&self, text: &str);
}

struct Port<'a, C: Client, S> {
    worker: &'a mut Worker<C>,
    subject: &'a mut S,
    peers: &'a [PeerId],
    has_sent: bool,
}

impl Station {
    /// `peers` are the job's ranks, this one included. `job` tells it from a job that it spawned.
    pub fn start<C: Client>(worker: &Worker<C>, job: u32, us: Rank, peers: Vec<PeerId>) -> Self {
        let (settings, size) = (worker.settings(), peers.len() as Rank);
        let policy = Policy {
            seeks_deadlock: settings.on_deadlock != OnDeadlock::Ignore,
            aborts: settings.on_deadlock == OnDeadlock::Abort,
            stall_limit: Some(settings.stall_report).filter(|limit| !limit.is_zero()),
        };
        find_interpreter();
        let mut hasher = DefaultHasher::new();
        (worker.address().job_key, job).hash(&mut hasher);
        let address = Address {
            job: hasher.finish() as u32,
            rank: us,
            size,
            pid: std::process::id(),
            nonce: RandomState::new().hash_one(()) as u32,
        };
        let presence = worker.presence().clone();
        let listener = Listener::start(address, move || presence.summon());
        let refused = |error: &_| tracing::info!("tagmq why cannot reach this rank: {error}");
        Self {
            agent: Agent::new(us, size, policy),
            listener: listener.inspect_err(refused).ok(),
            peers,
            started: Instant::now(),
            last_sent: Duration::ZERO,
            is_busy: false,
        }
    }

    pub fn agent(&self) -> &Agent {
        &self.agent
    }

    /// Whether `serve` must be called every few milliseconds.
    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    /// Handles the notes that have arrived, and whatever else is due. `idle` is how the calling
    /// thread waits, with the rank's stamp, as for [`Agent::on_idle`].
    pub fn serve<C: Client>(
        &mut self,
        worker: &mut Worker<C>,
        subject: &mut impl Subject<C>,
        notes: Vec<(Rank, Vec<u8>)>,
        idle: Option<(Idle, u64)>,
    ) {
        let is_asked = self.listener.as_ref().is_some_and(Listener::take_request);
        if !is_asked && !self.is_busy && notes.is_empty() && idle.is_none() {
            return;
        }
        let (now, agent) = (self.started.elapsed(), &mut self.agent);
        let mut port = Port {
            worker,
            subject,
            peers: &self.peers,
            has_sent: false,
        };
        if let Some((idle, stamp)) = idle {
            agent.on_idle(now, idle, stamp, &mut port);
        }
        for (from, note) in notes {
            agent.on_note(now, from, &note, &mut port);
        }
        if is_asked {
            agent.ask(now, &mut port);
        }
        agent.advance(now, &mut port);
        if let (Some(survey), Some(listener)) = (agent.take_answer(), &self.listener) {
            listener.answer(survey);
        }
        if port.has_sent {
            self.last_sent = now;
        } else if now > self.last_sent + NOTE_PATIENCE {
            worker.engine.withdraw_notes();
        }
        let has_notes = worker.flush_notes();
        if agent.wants_turns() || agent.must_abort() {
            worker.wake_waiters();
        }
        let was_busy = std::mem::replace(&mut self.is_busy, has_notes || agent.is_busy());
        // The program may leave MPI before the next step is due.
        if self.is_busy && !was_busy {
            worker.presence().summon();
        }
    }
}

impl<C: Client, S: Subject<C>> Host for Port<'_, C, S> {
    fn state(&mut self) -> RankState {
        self.subject.state(self.worker)
    }

    fn glance(&mut self) -> Glance {
        self.subject.glance(self.worker)
    }

    fn send(&mut self, to: Rank, note: Vec<u8>) {
        self.worker.engine.send_note(self.peers[to as usize], note);
        self.has_sent = true;
    }

    fn absence(&self, rank: Rank) -> (Absence, String) {
        let (peer, engine) = (self.peers[rank as usize], &self.worker.engine);
        let absence = match (engine.is_open(peer), engine.has_failed(peer)) {
            (true, _) => Absence::Silent,
            (false, true) => Absence::Dead,
            (false, false) => Absence::Closed,
        };
        (absence, self.worker.host_of(peer).into())
    }

    fn report(&mut self, survey: &Survey, finding: &Finding) {
        let mut sources = Sources::default();
        let mut text = text(survey, finding, &mut |call| sources.locate(call));
        if finding.verdict == Verdict::Deadlock {
            text += match self.worker.settings().on_deadlock {
                OnDeadlock::Abort => "Ending the job, as mtl_tagmq_on_deadlock is abort.\n",
                _ => "It cannot end by itself. With mtl_tagmq_on_deadlock=abort, tagmq ends it.\n",
            };
        }
        self.subject.print(&text.replace("\n\n", "\n"));
    }
}

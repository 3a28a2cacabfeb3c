//! One rank's part in explaining a job. It has no I/O and no clock of its own.
//!
//! A rank that has been blocked for a while starts a [`Chase`]. The last rank to move in a
//! deadlock finds no sign of life, and raises an alarm with rank 0, which runs a [`Gather`] and
//! reports what it proves. If rank 0 does not answer, the rank does that itself.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::analysis::{Finding, Verdict, analyse};
use super::chase::{Chase, Lead};
use super::gather::{Gather, Step};
use super::note::{Glance, Note, Question, Reason, Round};
use super::ranks::{Rank, RankSet};
use super::state::{Activity, RankState};
use super::survey::{Absence, Seen, Survey};

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// A blocked rank first checks after between one and two times this, and then ever less often.
const FIRST_CHASE: Duration = millis(1500);
const RAREST_CHASE: Duration = millis(600_000);
/// Signs of life that are closer than this count as the same one.
const SAME_TIME: Duration = millis(250);
/// Time spent outside MPI, or stopped, is not waiting.
const LONGEST_GAP: Duration = millis(500);
/// A healthy job is through `MPI_Finalize` sooner.
const LONG_FINALIZE: Duration = millis(1000);
const RANK_ZERO_PATIENCE: Duration = millis(1500);
/// Longer than a gather takes.
const REPORT_TIME: Duration = millis(5000);
const REPORT_INTERVAL: Duration = millis(1000);

/// A blocked thread makes this many turns before its second answer. A turn runs all of Open MPI's
/// progress, so that a nonblocking collective's next step or a member's flag cannot go unseen.
const CONFIRMING_TURNS: u64 = 16;
const CONFIRMING_PATIENCE: Duration = millis(1000);

/// What an agent needs from its rank.
pub trait Host {
    fn state(&mut self) -> RankState;

    /// The same as `Glance::from(&state)`, which a host may find more cheaply.
    fn glance(&mut self) -> Glance {
        Glance::from(&self.state())
    }

    /// Notes to one rank arrive in order, or not at all.
    fn send(&mut self, to: Rank, note: Vec<u8>);

    /// What to say of a rank if it does not answer.
    fn absence(&self, rank: Rank) -> (Absence, String);

    /// Tells the user, unasked.
    fn report(&mut self, survey: &Survey, finding: &Finding);
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    pub seeks_deadlock: bool,
    pub aborts: bool,
    pub stall_limit: Option<Duration>,
}

/// How the program's thread is waiting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Idle {
    Blocked,
    Polling,
    Finalizing,
}

pub struct Agent {
    us: Rank,
    size: Rank,
    policy: Policy,
    last_id: u32,
    /// Notes to this rank from itself.
    loopback: VecDeque<Note>,
    quiet: Quiet,
    turns: u64,
    /// Second questions, each with its asker, and the turn and the time by which to answer.
    unconfirmed: Vec<(Rank, Question, u64, Duration)>,
    /// The chase under way, and when its latest questions left.
    chase: Option<(Chase, Duration)>,
    /// Those whose chase ended at this rank.
    chasers: BTreeSet<Rank>,
    /// Why this rank is to gather and report, and from when.
    alarm: Option<(Reason, Duration)>,
    no_report_until: Duration,
    reporting: Option<(Gather, Reason)>,
    asking: Option<Gather>,
    answer: Option<Survey>,
    is_told: bool,
    must_abort: bool,
}

/// A stretch in which the rank's stamp has not changed.
#[derive(Default)]
struct Quiet {
    stamp: Option<u64>,
    last_turn: Duration,
    length: Duration,
    /// The length at which to chase next.
    next_chase: Duration,
    /// When this rank, or one that it waits for, was last known to be able to act.
    life: Duration,
    is_stall_known: bool,
}

impl Agent {
    pub fn new(us: Rank, size: Rank, policy: Policy) -> Self {
        Self {
            us,
            size,
            policy,
            last_id: 0,
            loopback: VecDeque::new(),
            quiet: Quiet::default(),
            turns: 0,
            unconfirmed: Vec::new(),
            chase: None,
            chasers: BTreeSet::new(),
            alarm: None,
            no_report_until: Duration::ZERO,
            reporting: None,
            asking: None,
            answer: None,
            is_told: false,
            must_abort: false,
        }
    }

    /// Whether `advance` must be called every few milliseconds.
    pub fn is_busy(&self) -> bool {
        self.asking.is_some()
            || self.reporting.is_some()
            || self.alarm.is_some()
            || self.wants_turns()
    }

    /// Whether a blocked thread should call `on_idle` again without sleeping.
    pub fn wants_turns(&self) -> bool {
        !self.unconfirmed.is_empty()
    }

    /// Whether this rank, which is blocked, is to end the job.
    pub fn must_abort(&self) -> bool {
        self.must_abort
    }

    /// Starts a gather for the user, unless one is under way. `take_answer` gives its result.
    pub fn ask(&mut self, now: Duration, host: &mut impl Host) {
        if self.asking.is_none() {
            self.asking = Some(self.start_gather(now, false, host));
        }
    }

    pub fn take_answer(&mut self) -> Option<Survey> {
        self.answer.take()
    }

    /// The waiting thread has run all of Open MPI's progress since its last call, and still waits.
    pub fn on_idle(&mut self, now: Duration, idle: Idle, stamp: u64, host: &mut impl Host) {
        self.turns += u64::from(idle == Idle::Blocked);
        if self.quiet.stamp != Some(stamp) {
            self.chase = None;
            self.quiet = Quiet {
                stamp: Some(stamp),
                last_turn: now,
                next_chase: FIRST_CHASE + self.share_of(FIRST_CHASE),
                life: now,
                ..Quiet::default()
            };
        }
        let quiet = &mut self.quiet;
        quiet.length += (now - std::mem::replace(&mut quiet.last_turn, now)).min(LONGEST_GAP);
        let length = quiet.length;
        let is_stalled = self.policy.stall_limit.is_some_and(|limit| length >= limit);
        if is_stalled && !std::mem::replace(&mut quiet.is_stall_known, true) && !self.is_told {
            self.raise_alarm(now, Reason::Stall, host);
        }
        match idle {
            Idle::Blocked if length >= self.quiet.next_chase => {
                self.quiet.next_chase = length + length.min(RAREST_CHASE);
                self.start_chase(now, host);
            }
            Idle::Finalizing if length >= LONG_FINALIZE => {
                for chaser in std::mem::take(&mut self.chasers) {
                    self.send(chaser, Note::ChaseAgain, host);
                }
            }
            _ => {}
        }
    }

    /// Ignores a note that makes no sense.
    pub fn on_note(&mut self, now: Duration, from: Rank, note: &[u8], host: &mut impl Host) {
        if let Some(note) = Note::decode(note, self.size).filter(|_| from < self.size) {
            self.handle(now, from, note, host);
        }
    }

    /// Does whatever is due. Call it after any of the calls above.
    pub fn advance(&mut self, now: Duration, host: &mut impl Host) {
        self.confirm(now, host);
        if let Some(mut gather) = self.asking.take() {
            match self.step(now, &mut gather, host) {
                true => self.answer = Some(finish(gather, host)),
                false => self.asking = Some(gather),
            }
        }
        if let Some((mut gather, reason)) = self.reporting.take() {
            match self.step(now, &mut gather, host) {
                true => self.conclude(now, gather, reason, host),
                false => self.reporting = Some((gather, reason)),
            }
        } else if let Some((reason, due)) = self.alarm
            && now >= due.max(self.no_report_until)
        {
            self.alarm = None;
            self.reporting = Some((self.start_gather(now, true, host), reason));
        }
        while let Some(note) = self.loopback.pop_front() {
            self.handle(now, self.us, note, host);
        }
    }

    fn handle(&mut self, now: Duration, from: Rank, note: Note, host: &mut impl Host) {
        match note {
            Note::Question(question) => self.on_question(now, from, question, host),
            Note::Answer {
                question,
                state,
                is_told,
            } => {
                let reporting = self.reporting.as_mut().map(|(gather, _)| gather);
                let mut gathers = self.asking.iter_mut().chain(reporting);
                if let Some(gather) = gathers.find(|gather| gather.id() == question.id) {
                    gather.is_told |= is_told;
                    gather.on_answer(from, question.round, *state);
                }
            }
            Note::Chase { id } => {
                let glance = host.glance();
                if glance == Glance::Live {
                    self.chasers.insert(from);
                }
                let lifeless = now.saturating_sub(self.quiet.life);
                let note = Note::Glance {
                    id,
                    glance,
                    lifeless,
                };
                self.send(from, note, host);
            }
            Note::Glance {
                id,
                glance,
                lifeless,
            } => self.on_glance(now, (from, id), glance, lifeless, host),
            Note::ChaseAgain => self.quiet.next_chase = self.quiet.next_chase.min(FIRST_CHASE),
            Note::Alarm(reason) => {
                self.set_alarm(reason, now);
                self.send(from, Note::Heard, host);
            }
            Note::Heard if from != self.us => self.alarm = None,
            Note::Heard => {}
            Note::Told { reason, aborter } => {
                self.quiet.is_stall_known = true;
                self.is_told |= reason == Reason::Deadlock;
                self.must_abort |= aborter == Some(self.us);
                self.alarm = self
                    .alarm
                    .filter(|(ours, _)| !self.is_told && *ours != reason);
            }
        }
    }

    fn on_question(&mut self, now: Duration, from: Rank, question: Question, host: &mut impl Host) {
        // Of two ranks that would report, the one that began first does, or else the lower.
        if question.is_for_report && from != self.us {
            self.no_report_until = now + REPORT_TIME;
            if from < self.us {
                self.reporting = None;
            }
        }
        let state = host.state();
        if question.round == Round::Second && matches!(state.activity, Activity::Blocked(_)) {
            let (turn, deadline) = (self.turns + CONFIRMING_TURNS, now + CONFIRMING_PATIENCE);
            self.unconfirmed.push((from, question, turn, deadline));
        } else {
            self.answer(from, question, state, host);
        }
    }

    fn confirm(&mut self, now: Duration, host: &mut impl Host) {
        for (asker, question, turn, deadline) in std::mem::take(&mut self.unconfirmed) {
            if self.turns < turn && now < deadline {
                self.unconfirmed.push((asker, question, turn, deadline));
                continue;
            }
            let mut state = host.state();
            state.is_moving |= self.turns < turn;
            self.answer(asker, question, state, host);
        }
    }

    fn answer(&mut self, to: Rank, question: Question, state: RankState, host: &mut impl Host) {
        let note = Note::Answer {
            question,
            state: Box::new(state),
            is_told: self.is_told,
        };
        self.send(to, note, host);
    }

    fn start_chase(&mut self, now: Duration, host: &mut impl Host) {
        if self.policy.seeks_deadlock
            && !self.is_told
            && let Glance::Blocked(awaited) = host.glance()
        {
            let chase = Chase::new(self.next_id(), self.us, &awaited);
            self.follow(now, chase, now, host);
        }
    }

    fn on_glance(
        &mut self,
        now: Duration,
        (from, id): (Rank, u32),
        glance: Glance,
        lifeless: Duration,
        host: &mut impl Host,
    ) {
        let Some((mut chase, asked)) = self.chase.take_if(|(chase, _)| chase.id == id) else {
            return;
        };
        let life = asked.saturating_sub(lifeless);
        match glance {
            Glance::Live => return self.quiet.life = asked,
            // Whoever has the latest news goes on, so a long chain is not followed by all on it.
            Glance::Blocked(_) if life > self.quiet.life + SAME_TIME => {
                return self.quiet.life = life;
            }
            Glance::Blocked(awaited) => chase.on_blocked(from, &awaited),
            Glance::Finalizing => chase.on_blocked(from, &RankSet::default()),
        }
        self.follow(now, chase, asked, host);
    }

    fn follow(&mut self, now: Duration, mut chase: Chase, asked: Duration, host: &mut impl Host) {
        match chase.lead() {
            Lead::Wait => self.chase = Some((chase, asked)),
            Lead::Ask(ranks) => {
                for rank in ranks {
                    self.send(rank, Note::Chase { id: chase.id }, host);
                }
                self.chase = Some((chase, now));
            }
            Lead::Closed if self.is_told => {}
            Lead::Closed => self.raise_alarm(now, Reason::Deadlock, host),
        }
    }

    fn raise_alarm(&mut self, now: Duration, reason: Reason, host: &mut impl Host) {
        let patience = RANK_ZERO_PATIENCE + self.share_of(RANK_ZERO_PATIENCE);
        self.set_alarm(reason, now + patience);
        self.send(0, Note::Alarm(reason), host);
    }

    fn set_alarm(&mut self, reason: Reason, due: Duration) {
        let (other, sooner) = self.alarm.unwrap_or((reason, due));
        self.alarm = Some((reason.max(other), due.min(sooner))).filter(|_| !self.is_told);
    }

    fn start_gather(&mut self, now: Duration, is_for_report: bool, host: &mut impl Host) -> Gather {
        let are_present = (0..self.size).map(|rank| host.absence(rank).0 == Absence::Silent);
        let (gather, question) = Gather::start(now, self.next_id(), is_for_report, are_present);
        self.send_to_all(&Note::Question(question), host);
        gather
    }

    /// Returns whether the gather is over.
    fn step(&mut self, now: Duration, gather: &mut Gather, host: &mut impl Host) -> bool {
        let step = gather.advance(now);
        if let Step::Ask(question) = step {
            self.send_to_all(&Note::Question(question), host);
        }
        matches!(step, Step::Done)
    }

    fn conclude(&mut self, now: Duration, gather: Gather, reason: Reason, host: &mut impl Host) {
        self.no_report_until = now + REPORT_INTERVAL;
        self.is_told |= gather.is_told;
        let survey = finish(gather, host);
        let finding = analyse(&survey);
        let reason = match (finding.verdict, reason) {
            _ if self.is_told => return,
            (Verdict::Deadlock, _) => Reason::Deadlock,
            (Verdict::Waiting, Reason::Stall) => Reason::Stall,
            _ => return,
        };
        host.report(&survey, &finding);
        let mut blocked = finding.stuck.iter().filter(|&r| survey.of(r).is_waiting());
        let aborts = self.policy.aborts && reason == Reason::Deadlock;
        let aborter = blocked.next().filter(|_| aborts);
        self.send_to_all(&Note::Told { reason, aborter }, host);
    }

    fn send(&mut self, to: Rank, note: Note, host: &mut impl Host) {
        match to == self.us {
            true => self.loopback.push_back(note),
            false => host.send(to, note.encode()),
        }
    }

    fn send_to_all(&mut self, note: &Note, host: &mut impl Host) {
        (0..self.size).for_each(|rank| self.send(rank, note.clone(), host));
    }

    fn next_id(&mut self) -> u32 {
        self.last_id = self.last_id.wrapping_add(1);
        self.last_id
    }

    /// Spreads the ranks evenly over a span, neighbours far apart, so that the first to act
    /// spares the rest.
    fn share_of(&self, span: Duration) -> Duration {
        span.mul_f64(f64::from(self.us.reverse_bits()) / f64::from(u32::MAX))
    }
}

fn finish(gather: Gather, host: &impl Host) -> Survey {
    gather.finish(|rank| {
        let (absence, host) = host.absence(rank);
        Seen::Absent {
            absence,
            host,
            pid: None,
        }
    })
}

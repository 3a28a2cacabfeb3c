//! One rank's part in explaining a job. It has no I/O and no clock of its own.
//!
//! A rank that has been blocked for a while starts a [`EdgeChase`]. The last rank to move in a
//! deadlock finds no sign of life, and raises an alarm with rank 0, which runs a [`Gather`] and
//! reports what it proves. If rank 0 does not answer, the rank does that itself.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use super::analysis::{Verdict, analyse};
use super::edge_chase::{EdgeChase, Lead};
use super::gather::{Gather, Step};
use super::host::{Host, Idle, Policy, Sequel};
use super::note::{Note, Question, Reason, Round, WaitsFor};
use super::quiet::Quiet;
use super::ranks::{Rank, RankSet};
use super::state::{Activity, RankState};
use super::survey::{Absence, Seen, Survey};

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

/// Signs of life that are closer than this count as the same one.
const SAME_TIME: Duration = millis(250);
/// A healthy job is through `MPI_Finalize` sooner.
const LONG_FINALIZE: Duration = millis(1000);
const RANK_ZERO_PATIENCE: Duration = millis(1500);
/// Longer than a gather takes.
const REPORT_TIME: Duration = millis(5000);
const REPORT_INTERVAL: Duration = millis(1000);

/// Longer than a launcher takes to end a job.
const ABORT_TIME: Duration = millis(60_000);

/// A blocked thread makes this many turns before its second answer. A turn runs all of Open MPI's
/// progress, so that a nonblocking collective's next step or a member's flag cannot go unseen.
const CONFIRMING_TURNS: u64 = 16;
const CONFIRMING_PATIENCE: Duration = millis(1000);

/// An `Agent` answers for one rank, and watches for deadlocks and stalls on its behalf.
pub struct Agent {
    us: Rank,
    size: Rank,
    policy: Policy,
    last_id: u32,
    /// Notes to this rank from itself.
    loopback: VecDeque<Note>,
    quiet: Quiet,
    /// The latest stamp that was seen, and since when.
    still: (u64, Duration),
    /// A gather is under way until then.
    asked_until: Duration,
    turns: u64,
    /// Second questions, each with its asker, and the turn and the time by which to answer.
    unconfirmed: Vec<(Rank, Question, u64, Duration)>,
    /// The chase under way, and when its latest questions left.
    chase: Option<(EdgeChase, Duration)>,
    /// Those whose chase ended at this rank.
    chasers: BTreeSet<Rank>,
    /// Why this rank is to gather and report, and from when.
    alarm: Option<(Reason, Duration)>,
    no_report_until: Duration,
    reporting: Option<(Gather, Reason)>,
    asking: Option<Gather>,
    answer: Option<Survey>,
    is_told: bool,
    /// The rank that is to end the job.
    aborter: Option<Rank>,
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
            still: (0, Duration::ZERO),
            asked_until: Duration::ZERO,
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
            aborter: None,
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

    /// Whether a waiting thread should trace its stack, because an answer is about to show it.
    pub fn wants_stack(&self, now: Duration) -> bool {
        now < self.asked_until
    }

    /// Whether this rank, which is waiting, is to end the job.
    pub fn must_abort(&self) -> bool {
        self.aborter == Some(self.us)
    }

    /// Whether some rank is about to end the job.
    pub fn is_job_ending(&self) -> bool {
        self.aborter.is_some()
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
    pub fn on_idle(&mut self, now: Duration, idle: Idle, host: &mut impl Host) {
        let stamp = self.look(now, host);
        self.turns += match idle {
            Idle::Blocked => 1,
            Idle::Spinning => CONFIRMING_TURNS / 4,
            Idle::Polling | Idle::Finalizing => 0,
        };
        if !self.quiet.is_for(stamp) {
            (self.chase, self.quiet) = (None, Quiet::new(now, stamp, self.share()));
        }
        let length = self.quiet.extend(now);
        if let Some(reason) = self.quiet.stall(now, &self.policy, self.is_told) {
            self.raise_alarm(now, reason, host);
        }
        if idle != Idle::Finalizing && self.quiet.take_chase() {
            self.start_chase(now, host);
        } else if idle == Idle::Finalizing && length >= LONG_FINALIZE {
            for chaser in std::mem::take(&mut self.chasers) {
                self.send(chaser, Note::CheckAgain, host);
            }
        }
    }

    /// Keeps track of when the rank last moved, and returns its stamp.
    fn look(&mut self, now: Duration, host: &impl Host) -> u64 {
        let stamp = host.stamp();
        if stamp != self.still.0 {
            self.still = (stamp, now);
        }
        stamp
    }

    /// Ignores a note that makes no sense.
    pub fn on_note(&mut self, now: Duration, from: Rank, note: &[u8], host: &mut impl Host) {
        if let Some(note) = Note::decode(note, self.size).filter(|_| from < self.size) {
            self.handle(now, from, note, host);
        }
    }

    /// Does whatever is due. Call it after any of the calls above.
    pub fn advance(&mut self, now: Duration, host: &mut impl Host) {
        self.look(now, host);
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
                stillness,
            } => {
                let reporting = self.reporting.as_mut().map(|(gather, _)| gather);
                let mut gathers = self.asking.iter_mut().chain(reporting);
                if let Some(gather) = gathers.find(|gather| gather.id() == question.id) {
                    gather.is_told |= is_told;
                    gather.on_answer(from, question.round, *state, stillness);
                }
            }
            Note::WhomFor { id } => {
                let waits_for = host.waits_for();
                if waits_for == WaitsFor::Nobody {
                    self.chasers.insert(from);
                }
                let lifeless = now.saturating_sub(self.quiet.life);
                let note = Note::WaitsFor {
                    id,
                    waits_for,
                    lifeless,
                };
                self.send(from, note, host);
            }
            Note::WaitsFor {
                id,
                waits_for,
                lifeless,
            } => self.on_waits_for(now, (from, id), waits_for, lifeless, host),
            Note::CheckAgain => self.quiet.hasten_chase(),
            Note::Alarm(reason) => {
                self.set_alarm(reason, now);
                self.send(from, Note::Heard, host);
            }
            Note::Heard if from != self.us => self.alarm = None,
            Note::Heard => {}
            Note::Told {
                is_deadlock,
                stillness,
                aborter,
            } => {
                let limit = self.policy.stall_limit.unwrap_or_default();
                let rest = match aborter {
                    Some(_) => ABORT_TIME,
                    None => limit.saturating_sub(stillness).max(REPORT_INTERVAL),
                };
                self.quiet.put_off_stall(rest);
                self.is_told |= is_deadlock;
                if !self.must_abort() {
                    self.aborter = aborter.or(self.aborter);
                }
                let is_open = |reason| reason == Reason::Deadlock && !self.is_told;
                self.alarm = self.alarm.filter(|&(reason, _)| is_open(reason));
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
        self.asked_until = now + REPORT_TIME;
        let state = host.state();
        if question.round == Round::Second && matches!(state.activity, Activity::Blocked(_)) {
            let (turn, deadline) = (self.turns + CONFIRMING_TURNS, now + CONFIRMING_PATIENCE);
            self.unconfirmed.push((from, question, turn, deadline));
        } else {
            self.answer(now, from, question, state, host);
        }
    }

    fn confirm(&mut self, now: Duration, host: &mut impl Host) {
        for (asker, question, turn, deadline) in std::mem::take(&mut self.unconfirmed) {
            if self.turns < turn && now < deadline {
                self.unconfirmed.push((asker, question, turn, deadline));
                continue;
            }
            let mut state = host.state();
            state.is_unconfirmed = self.turns < turn;
            self.answer(now, asker, question, state, host);
        }
    }

    fn answer(
        &mut self,
        now: Duration,
        to: Rank,
        question: Question,
        state: RankState,
        host: &mut impl Host,
    ) {
        self.look(now, host);
        let note = Note::Answer {
            question,
            state: Box::new(state),
            is_told: self.is_told,
            stillness: now - self.still.1,
        };
        self.send(to, note, host);
    }

    fn start_chase(&mut self, now: Duration, host: &mut impl Host) {
        // Its notes also make a rank that is outside MPI note how long it has stood still.
        if (self.policy.seeks_deadlock || self.policy.aborts_stall)
            && !self.is_told
            && let WaitsFor::Ranks(awaited) = host.waits_for()
        {
            let chase = EdgeChase::new(self.next_id(), self.us, &awaited);
            self.follow(now, chase, now, host);
        }
    }

    fn on_waits_for(
        &mut self,
        now: Duration,
        (from, id): (Rank, u32),
        waits_for: WaitsFor,
        lifeless: Duration,
        host: &mut impl Host,
    ) {
        let Some((mut chase, asked)) = self.chase.take_if(|(chase, _)| chase.id == id) else {
            return;
        };
        let life = asked.saturating_sub(lifeless);
        match waits_for {
            WaitsFor::Nobody => return self.quiet.life = asked,
            // Whoever has the latest news goes on, so a long chain is not followed by all on it.
            WaitsFor::Ranks(_) if life > self.quiet.life + SAME_TIME => {
                return self.quiet.life = life;
            }
            WaitsFor::Ranks(awaited) => chase.on_blocked(from, &awaited),
            WaitsFor::Finalize => chase.on_blocked(from, &RankSet::default()),
        }
        self.follow(now, chase, asked, host);
    }

    fn follow(
        &mut self,
        now: Duration,
        mut chase: EdgeChase,
        asked: Duration,
        host: &mut impl Host,
    ) {
        match chase.lead() {
            Lead::Wait => self.chase = Some((chase, asked)),
            Lead::Ask(ranks) => {
                for rank in ranks {
                    self.send(rank, Note::WhomFor { id: chase.id }, host);
                }
                self.chase = Some((chase, now));
            }
            Lead::Closed if self.is_told || !self.policy.seeks_deadlock => {}
            Lead::Closed => self.raise_alarm(now, Reason::Deadlock, host),
        }
    }

    fn raise_alarm(&mut self, now: Duration, reason: Reason, host: &mut impl Host) {
        let patience = RANK_ZERO_PATIENCE + RANK_ZERO_PATIENCE.mul_f64(self.share());
        self.set_alarm(reason, now + patience);
        self.send(0, Note::Alarm(reason), host);
    }

    fn set_alarm(&mut self, reason: Reason, due: Duration) {
        let (other, sooner) = self.alarm.unwrap_or((reason, due));
        if !self.is_told || reason == Reason::LongStall {
            self.alarm = Some((reason.max(other), due.min(sooner)));
        }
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
        let stillness = gather.stillness;
        let survey = finish(gather, host);
        let finding = analyse(&survey);
        let is_deadlock = finding.verdict == Verdict::Deadlock;
        let sequel = (self.policy).sequel(now, finding.verdict, reason, stillness, self.is_told);
        if let Some(sequel) = sequel {
            host.report(&survey, &finding, sequel);
            // Only a thread that is inside MPI can end the job.
            let ranks = finding.stuck.iter().chain(survey.ranks());
            let mut waiting = ranks.filter(|&rank| survey.of(rank).is_waiting());
            let aborts = matches!(sequel, Sequel::AbortDeadlock | Sequel::AbortStall);
            let aborter = waiting.next().or(survey.those(Seen::is_finalizing).first());
            let aborter = aborter.filter(|_| aborts);
            self.send_to_all(
                &Note::Told {
                    is_deadlock,
                    stillness,
                    aborter,
                },
                host,
            );
        } else if reason != Reason::Deadlock && self.policy.aborts_stall {
            let (is_deadlock, aborter) = (self.is_told, None);
            self.send_to_all(
                &Note::Told {
                    is_deadlock,
                    stillness,
                    aborter,
                },
                host,
            );
        }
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

    /// Spreads the ranks evenly from 0 to 1, neighbours far apart, so that the first to act
    /// spares the rest.
    fn share(&self) -> f64 {
        f64::from(self.us.reverse_bits()) / f64::from(u32::MAX)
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

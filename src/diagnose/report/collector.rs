//! Brings every rank's account to one of them while the job runs. It has no I/O and no clock.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::job::Job;
use super::profile::{Account, Snapshot};

/// For a rank that is stopped, or outside MPI with no helper.
const PATIENCE: Duration = Duration::from_secs(3);
/// Between partial reports, which come less often as a job grows older or larger.
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);
const INTERVAL_PER_RANK: Duration = Duration::from_millis(20);

/// A `Lease` keeps a job recording for a while, so that it stops even if its watcher is killed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lease {
    /// Random. A watcher's lease replaces its last one, and nobody else's.
    pub watcher: u32,
    pub milliseconds: u32,
}

/// `Profiled` is what a collector needs from its rank.
pub trait Profiled {
    fn set_watched(&mut self, is_watched: bool);
    fn account(&mut self) -> Option<Account>;
    fn job(&self) -> Job;
    fn send(&mut self, to: u32, note: Vec<u8>);
    /// Replaces the file with a partial report.
    fn write(&mut self, snapshot: Snapshot);
}

/// A `Collector` answers for one rank, and collects when that rank is asked or writes the report.
pub struct Collector {
    us: u32,
    size: u32,
    /// The watchers, each with the end of its lease.
    leases: Vec<(u32, Duration)>,
    /// When to write next, on the rank that does.
    next_report: Option<Duration>,
    last_id: u32,
    collections: Vec<Collection>,
    answer: Option<Snapshot>,
}

struct Collection {
    id: u32,
    is_for_file: bool,
    deadline: Duration,
    missing: u32,
    accounts: Vec<Account>,
}

#[derive(Serialize, Deserialize)]
enum Note {
    Question(u32, Option<Lease>),
    Answer(u32, Option<Box<Account>>),
}

impl Collector {
    pub fn new(us: u32, size: u32) -> Self {
        Self {
            us,
            size,
            leases: Vec::new(),
            next_report: None,
            last_id: 0,
            collections: Vec::new(),
            answer: None,
        }
    }

    /// From now on this rank writes partial reports.
    pub fn keep_report(&mut self, now: Duration) {
        self.next_report = Some(now + SHORTEST_INTERVAL / 2);
    }

    /// Whether `advance` must be called now and then.
    pub fn is_active(&self) -> bool {
        self.next_report.is_some() || !self.leases.is_empty()
    }

    /// Whether `advance` must be called every few milliseconds.
    pub fn is_busy(&self) -> bool {
        !self.collections.is_empty()
    }

    /// Starts to collect for a watcher. `take_answer` gives the result.
    pub fn ask(&mut self, now: Duration, lease: Lease, rank: &mut impl Profiled) {
        self.collections.retain(|it| it.is_for_file);
        self.start(now, Some(lease), rank);
    }

    pub fn take_answer(&mut self) -> Option<Snapshot> {
        self.answer.take()
    }

    /// Ignores a note that makes no sense.
    pub fn on_note(&mut self, now: Duration, from: u32, note: &[u8], rank: &mut impl Profiled) {
        match postcard::from_bytes(note) {
            Ok(Note::Question(id, lease)) => {
                let answer = Note::Answer(id, self.account(now, lease, rank).map(Box::new));
                rank.send(from, postcard::to_stdvec(&answer).unwrap_or_default());
            }
            Ok(Note::Answer(id, account)) => {
                if let Some(collection) = self.collections.iter_mut().find(|it| it.id == id) {
                    collection.missing = collection.missing.saturating_sub(1);
                    collection.accounts.extend(account.map(|it| *it));
                }
            }
            Err(_) => {}
        }
    }

    /// Does whatever is due. Call it after any of the calls above.
    pub fn advance(&mut self, now: Duration, rank: &mut impl Profiled) {
        let has_lapsed = self.leases.extract_if(.., |(_, end)| now >= *end).count() > 0;
        if has_lapsed && self.leases.is_empty() {
            rank.set_watched(false);
        }
        let is_collecting = self.collections.iter().any(|it| it.is_for_file);
        if self.next_report.is_some_and(|due| now >= due) && !is_collecting {
            let interval = (now / 10).clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL);
            self.next_report = Some(now + interval.max(INTERVAL_PER_RANK * self.size));
            self.start(now, None, rank);
        }
        let is_over = |it: &mut Collection| it.missing == 0 || now >= it.deadline;
        for collection in self.collections.extract_if(.., is_over) {
            let (job, accounts) = (rank.job(), collection.accounts);
            match collection.is_for_file {
                true => rank.write(Snapshot { job, accounts }),
                false => self.answer = Some(Snapshot { job, accounts }),
            }
        }
    }

    fn start(&mut self, now: Duration, lease: Option<Lease>, rank: &mut impl Profiled) {
        self.last_id = self.last_id.wrapping_add(1);
        let question = postcard::to_stdvec(&Note::Question(self.last_id, lease));
        let question = question.unwrap_or_default();
        let others = (0..self.size).filter(|&other| other != self.us);
        others.for_each(|other| rank.send(other, question.clone()));
        let accounts = Vec::from_iter(self.account(now, lease, rank));
        self.collections.push(Collection {
            id: self.last_id,
            is_for_file: lease.is_none(),
            deadline: now + PATIENCE,
            missing: self.size - 1,
            accounts,
        });
    }

    fn account(
        &mut self,
        now: Duration,
        lease: Option<Lease>,
        rank: &mut impl Profiled,
    ) -> Option<Account> {
        if let Some(lease) = lease {
            let end = now + Duration::from_millis(lease.milliseconds.into());
            self.leases.retain(|&(watcher, _)| watcher != lease.watcher);
            self.leases.push((lease.watcher, end));
            rank.set_watched(true);
        }
        rank.account()
    }
}

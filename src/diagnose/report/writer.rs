//! Keeps a job's report current, so that one which is killed leaves a recent one.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::destination::Destination;
use super::job::Job;
use super::merged::{Extent, Report};
use super::profile::Snapshot;
use crate::diagnose::stack::Sources;
use crate::sys::{Stack, Thread};

/// After a partial report, the writer rests for this many times its cost in processor time.
const REST: u32 = 50;
const LONGEST_REST: Duration = Duration::from_secs(60);

/// A `Writer` writes partial reports on a short-lived thread, so that no file system holds up a rank.
pub struct Writer {
    shared: Arc<Mutex<Desk>>,
    thread: Option<Thread>,
}

struct Desk {
    destination: Destination,
    sources: Sources,
    rests_until: Instant,
}

impl Writer {
    /// Replaces an earlier run's report at once.
    pub fn start(destination: Destination, job: Job) -> Result<Self, String> {
        let mut desk = Desk {
            destination,
            sources: Sources::default(),
            rests_until: Instant::now(),
        };
        let accounts = Vec::new();
        desk.write(Snapshot { job, accounts }, Extent::Partial)?;
        Ok(Self {
            shared: Arc::new(Mutex::new(desk)),
            thread: None,
        })
    }

    /// Does nothing while the last is being written. A failure is told only at the end.
    pub fn write_partial(&mut self, snapshot: Snapshot) {
        let is_free = Arc::strong_count(&self.shared) == 1;
        if is_free && (self.shared.try_lock()).is_ok_and(|it| Instant::now() >= it.rests_until) {
            let shared = Arc::clone(&self.shared);
            let write = move || {
                let mut desk = shared.lock().unwrap_or_else(PoisonError::into_inner);
                let _ = desk.write(snapshot, Extent::Partial);
                let cost = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
                desk.rests_until =
                    Instant::now() + (cost.unwrap_or_default() * REST).min(LONGEST_REST);
            };
            self.thread = Thread::start("tagmq-report", Stack::Default, write).ok();
        }
    }

    pub fn finish(mut self, snapshot: Snapshot) -> Result<(), String> {
        self.thread = None;
        let mut desk = self.shared.lock().unwrap_or_else(PoisonError::into_inner);
        desk.write(snapshot, Extent::Whole)
    }
}

impl Desk {
    fn write(&mut self, snapshot: Snapshot, extent: Extent) -> Result<(), String> {
        // What has gone into a pipe cannot be replaced.
        if extent == Extent::Partial && self.destination.is_stream() {
            return Ok(());
        }
        let report = Report::new(snapshot, extent, &mut self.sources);
        self.destination.write(&report)
    }
}

//! Looks at what is left when a rank finalizes.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use super::checker::{self, Checker};
use crate::diagnose::check::{Finding, Note, Rule};
use crate::engine::PeerId;
use crate::openmpi::abi::ProcessName;
use crate::openmpi::objects::comm::{self, ORPHANED};
use crate::openmpi::output::names::Names;
use crate::openmpi::p2p::client::Completions;
use crate::worker::Worker;

/// The ranks come here from a fence, so one that is silent for this long is not being checked.
const PATIENCE: Duration = Duration::from_secs(2);
pub const NAP: Duration = Duration::from_micros(200);

/// Rank 0 stays until each of the job's ranks has said that it has nothing more to print.
pub fn before_close(worker: &mut Worker<Completions>, names: &Names) {
    if !worker.settings().check {
        return;
    }
    worker.take_local_arrivals();
    worker.progress_fully();
    checker::with(worker, names, |checker, worker| {
        checker.find_unfinished(worker);
        checker.find_unreceived(worker);
    });
    let peer = |rank| names.peer_named(ProcessName { rank, ..names.us });
    let mut awaited = Vec::new();
    match names.us.rank {
        0 => awaited.extend((1..).map_while(peer)),
        _ => (peer(0).into_iter()).for_each(|it| worker.send_note(it, Note::Done.encode())),
    }
    let mut since = Instant::now();
    while since.elapsed() < PATIENCE || checker::is_waiting() {
        let before = awaited.len();
        checker::with(worker, names, |checker, worker| {
            awaited.retain(|&it| !checker.done.contains(&it) && worker.engine().is_open(it));
        });
        if !worker.flush_notes() && awaited.is_empty() && !checker::is_waiting() {
            break;
        }
        if awaited.len() < before {
            since = Instant::now();
        }
        if !worker.progress_fully() {
            std::thread::sleep(NAP);
        }
    }
}

/// What was still on its way has now arrived, and each rank must speak for itself.
pub fn after_close(worker: &mut Worker<Completions>, names: &Names) {
    checker::with(worker, names, Checker::find_unreceived);
    checker::with(worker, names, |checker, _| {
        checker.teller.expire(Instant::now() + 2 * PATIENCE)
    });
    checker::stop();
}

impl Checker {
    fn find_unfinished(&mut self, worker: &Worker<Completions>) {
        let posted = worker.engine().posted_receives().into_iter();
        let posted = HashSet::<_>::from_iter(posted.map(|(_, request)| request.raw().addr()));
        for (handle, operation) in self.operations.pending() {
            let rule = match posted.contains(&handle) {
                true => Rule::StillPosted,
                false => Rule::NeverCompleted,
            };
            let sides = vec![operation.side.clone()];
            self.ledger.findings.push(Finding { rule, sides });
        }
    }

    fn find_unreceived(&mut self, worker: &Worker<Completions>) {
        let left = worker.engine().unmatched_messages().map(|message| {
            let key = message.envelope.key;
            (message.peer, key.context() & !ORPHANED, comm::tag(key))
        });
        self.ledger
            .unreceived(&HashSet::<(PeerId, _, _)>::from_iter(left));
    }
}

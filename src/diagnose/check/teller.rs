//! Tells each mistake once for the whole job.
//!
//! A rank that finds one sends its text to rank 0, which prints what is new and answers. The rank
//! waits for that answer, since the mistake may be about to end the job. With none, it prints.

use std::collections::HashSet;
use std::mem::take;
use std::time::{Duration, Instant};

use super::catalog::{Catalog, Id};
use super::finding::{Finding, Naming, Wording};
use super::note::Note;
use crate::diagnose::stack::Sources;
use crate::engine::PeerId;
use crate::sys::{Stack, Thread};

const PATIENCE: Duration = Duration::from_secs(2);

/// A teller takes findings and notes, and gives notes and text.
#[derive(Default)]
pub struct Teller {
    /// Rank 0, unless that is this rank or can no longer answer.
    pub printer: Option<PeerId>,
    /// For the owner to print, and then to send.
    pub texts: Vec<String>,
    pub outbox: Vec<(PeerId, Note)>,
    /// By stacks, which is quick, and by source lines.
    seen: HashSet<Id>,
    told: HashSet<Id>,
    unanswered: Vec<(Id, String, Instant)>,
    sources: Sources,
}

impl Teller {
    pub fn find(&mut self, finding: &Finding, catalog: &Catalog, names: &dyn Naming) {
        if !self.seen.insert(finding.identity(|call| call)) {
            return;
        }
        self.read_sources(finding, catalog);
        let mut wording = Wording {
            catalog,
            names,
            sources: &mut self.sources,
        };
        let id = wording.identity(finding);
        if !self.told.insert(id) {
            return;
        }
        let text = wording.text(finding);
        match self.printer {
            None => self.texts.push(text),
            Some(printer) => {
                self.outbox.push((printer, Note::Tell(id, text.clone())));
                self.unanswered.push((id, text, Instant::now() + PATIENCE));
            }
        }
    }

    /// On a thread of its own, as the program's may be a coroutine with a small stack.
    fn read_sources(&mut self, finding: &Finding, catalog: &Catalog) {
        let calls = finding.sides.iter().filter_map(|it| catalog.call(it.call));
        let (calls, mut sources) = (Vec::from_iter(calls.cloned()), take(&mut self.sources));
        let read = move || {
            sources.prepare(&calls);
            sources
        };
        let thread = Thread::start("tagmq-report", Stack::Default, read);
        self.sources = thread.ok().and_then(Thread::join).unwrap_or_default();
    }

    pub fn take(&mut self, from: PeerId, note: Note) {
        match note {
            Note::Tell(id, text) => {
                self.texts.extend(self.told.insert(id).then_some(text));
                self.outbox.push((from, Note::Told(id)));
            }
            Note::Told(id) => self.unanswered.retain(|&(asked, ..)| asked != id),
            _ => {}
        }
    }

    pub fn is_waiting(&self) -> bool {
        !self.unanswered.is_empty()
    }

    /// Gives up on the answers that are overdue.
    pub fn expire(&mut self, now: Instant) {
        let overdue = self.unanswered.extract_if(.., |(.., due)| *due <= now);
        self.texts.extend(overdue.map(|(_, text, _)| text));
    }
}

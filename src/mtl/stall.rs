//! Notices that a rank has waited too long, and says what for.

use std::time::{Duration, Instant};

use super::client::Requests;
use super::comm::{self, ORPHANED};
use super::names::{self, Names};
use super::report::{self, LONGEST_LIST, count, list};
use crate::endpoint::Worker;
use crate::engine::{Sink, Unfinished, Unmatched, Waiting};
use crate::matching::Pattern;

/// Time spent outside MPI is not waiting, so a gap between polls counts for this much at most.
const LONGEST_GAP: Duration = Duration::from_secs(1);

/// The oldest this many receives are held against every arrival for near misses.
const RECEIVES_COMPARED: usize = 256;

pub struct StallWatch {
    limit: Duration,
    waited: Duration,
    last_check: Instant,
    fingerprint: u64,
    has_reported: bool,
    /// A probe leaves nothing in the queues, so its latest miss is kept here.
    probe: Option<Pattern>,
}

impl StallWatch {
    pub fn new(limit: Duration) -> Self {
        Self {
            limit,
            waited: Duration::ZERO,
            last_check: Instant::now(),
            fingerprint: 0,
            has_reported: false,
            probe: None,
        }
    }

    #[inline]
    pub fn note_probe(&mut self, missed: Option<Pattern>) {
        self.probe = missed;
    }

    pub fn check(&mut self, worker: &Worker<Requests>, names: &Names) {
        if self.limit.is_zero() {
            return;
        }
        let (now, fingerprint, probe) = (
            Instant::now(),
            worker.engine.fingerprint(),
            self.probe.take(),
        );
        let gap = now - std::mem::replace(&mut self.last_check, now);
        if std::mem::replace(&mut self.fingerprint, fingerprint) != fingerprint {
            (self.waited, self.has_reported) = (Duration::ZERO, false);
            return;
        }
        if probe.is_none()
            && worker.engine.counters().posted_depth == 0
            && !worker.engine.has_unfinished()
        {
            return;
        }
        self.waited += gap.min(LONGEST_GAP);
        if self.waited >= self.limit && !self.has_reported {
            self.has_reported = true;
            let stall = Stall {
                worker,
                names,
                probe,
            };
            let seconds = self.waited.as_secs_f64();
            report::say(
                names,
                &format!(
                    "stalled: no progress for {seconds:.1} s\n{}",
                    stall.describe()
                ),
            );
        }
    }
}

struct Stall<'a> {
    worker: &'a Worker<Requests>,
    names: &'a Names,
    probe: Option<Pattern>,
}

impl Stall<'_> {
    fn describe(&self) -> String {
        let (engine, names) = (&self.worker.engine, self.names);
        let posted = engine.posted_receives();
        let mut text = self
            .probe
            .map(|probe| format!("a probe {}\n", self.wanted(probe, None)))
            .unwrap_or_default();
        text += &section(
            "posted receive",
            posted.len(),
            posted
                .iter()
                .map(|(pattern, receive)| self.wanted(*pattern, Some(receive.capacity()))),
        );
        let sends = || engine.unfinished_sends().map(|(send, _)| send);
        text += &section(
            "unfinished send",
            sends().count(),
            sends().map(|send| self.send(send)),
        );
        let receives = || {
            engine
                .unfinished_receives()
                .map(|Unfinished { peer, envelope, .. }| Unmatched { peer, envelope })
        };
        text += &section(
            "half-done receive",
            receives().count(),
            receives().map(|message| report::arrival(names, message)),
        );
        let arrivals = || engine.unmatched_messages();
        text += &section(
            "unmatched arrival",
            arrivals().count(),
            arrivals().map(|message| report::arrival(names, message)),
        );
        let patterns = self
            .probe
            .into_iter()
            .chain(posted.iter().map(|(pattern, _)| *pattern));
        let near_misses = patterns
            .take(RECEIVES_COMPARED)
            .filter_map(|pattern| self.near_miss(pattern));
        text.extend(near_misses.take(LONGEST_LIST));
        text
    }

    fn wanted(&self, pattern: Pattern, room: Option<usize>) -> String {
        let source =
            comm::wanted_source(pattern).map_or("any rank".into(), |rank| format!("rank {rank}"));
        let tag = comm::wanted_tag(pattern).map_or("any tag".into(), names::tag);
        let room = room
            .map(|room| format!(" {room} bytes,"))
            .unwrap_or_default();
        format!(
            "from {source}, {tag},{room} on {}",
            self.names.comm(pattern.key.context())
        )
    }

    fn send(
        &self,
        Unfinished {
            peer,
            envelope,
            waiting,
        }: Unfinished,
    ) -> String {
        let why = match waiting {
            Waiting::Peer => "that rank has not called MPI since",
            Waiting::Match => "no receive has matched it",
            Waiting::MatchForLackOfCredit => {
                "no receive has matched it, and that rank's unexpected_limit is spent"
            }
        };
        format!(
            "to {}, {}: {why}",
            self.names.peer(peer),
            self.names.message(envelope)
        )
    }

    /// The oldest arrival that differs from `pattern` in just one respect.
    fn near_miss(&self, pattern: Pattern) -> Option<String> {
        self.worker.engine.unmatched_messages().find_map(|message| {
            let key = message.envelope.key;
            let differences = [
                (key.context() != pattern.key.context(), "communicator"),
                (comm::wanted_source(pattern).is_some_and(|rank| rank as u32 != key.source()), "source"),
                ((key.tag ^ pattern.key.tag) & pattern.mask.tag != 0, "tag"),
            ];
            let mut differing = differences.into_iter().filter(|(differs, _)| *differs);
            let ((_, respect), None) = (differing.next()?, differing.next()) else { return None };
            // A collective's message is no near miss for the program's own receive, nor the reverse.
            let is_alike = (comm::tag(key) < 0) == (comm::tag(pattern.key) < 0);
            (is_alike && key.context() & ORPHANED == 0).then(|| {
                let (arrival, wanted) = (report::arrival(self.names, message), self.wanted(pattern, None));
                format!("near miss: the arrival {arrival} differs only by its {respect} from the receive {wanted}\n")
            })
        })
    }
}

fn section(noun: &str, total: usize, lines: impl Iterator<Item = String>) -> String {
    match total {
        0 => String::new(),
        _ => format!("{}:\n{}", count(total, noun), list(lines, total)),
    }
}

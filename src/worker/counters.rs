//! The one table of counters, for `stats` and for MPI's tools.

use super::Worker;
use crate::engine::{Client, Counters, PeerId, Traffic};
use crate::transport::Kind;

/// One named figure that can be read from a worker.
pub struct Counter {
    pub name: String,
    pub meaning: String,
    source: Source,
}

#[derive(Clone, Copy)]
enum Source {
    /// Summed over the peers on one transport. `None` is this process itself.
    Traffic(Option<Kind>, ReadTraffic),
    Level(fn(&Counters) -> usize),
    Total(fn(&Counters) -> usize),
}

type ReadTraffic = fn(&Traffic) -> u64;
type Row<T> = (&'static str, &'static str, T);

const TRAFFIC: [Row<ReadTraffic>; 6] = [
    ("eager_messages", "Messages sent eagerly", |traffic| {
        traffic.eager_messages
    }),
    ("eager_bytes", "Bytes sent eagerly", |traffic| {
        traffic.eager_bytes
    }),
    (
        "rendezvous_messages",
        "Messages sent by rendezvous",
        |traffic| traffic.rendezvous_messages,
    ),
    ("rendezvous_bytes", "Bytes sent by rendezvous", |traffic| {
        traffic.rendezvous_bytes
    }),
    ("received_messages", "Messages that arrived", |traffic| {
        traffic.received_messages
    }),
    (
        "received_bytes",
        "Bytes in the messages that arrived",
        |traffic| traffic.received_bytes,
    ),
];

const QUEUES: [Row<Source>; 7] = [
    (
        "posted_depth",
        "Receives waiting for a message",
        Source::Level(|all| all.posted_depth),
    ),
    (
        "posted_peak",
        "Most receives waiting at once",
        Source::Level(|all| all.posted_peak),
    ),
    (
        "unexpected_depth",
        "Messages waiting for a receive",
        Source::Level(|all| all.unexpected_depth),
    ),
    (
        "unexpected_peak",
        "Most messages waiting at once",
        Source::Level(|all| all.unexpected_peak),
    ),
    (
        "unexpected_bytes",
        "Unmatched payload held",
        Source::Level(|all| all.held_bytes),
    ),
    (
        "unexpected_bytes_peak",
        "Most unmatched payload held at once",
        Source::Level(|all| all.held_peak),
    ),
    (
        "credit_stalls",
        "Times that a send waited for credit",
        Source::Total(|all| all.credit_stalls),
    ),
];

pub fn counters() -> Vec<Counter> {
    let mut all = Vec::new();
    for kind in [None].into_iter().chain(Kind::ALL.map(Some)) {
        let route = kind.map_or("self", Kind::name);
        all.extend(TRAFFIC.map(|(name, meaning, read)| Counter {
            name: format!("{route}_{name}"),
            meaning: format!("{meaning} ({route})"),
            source: Source::Traffic(kind, read),
        }));
    }
    all.extend(QUEUES.map(|(name, meaning, source)| Counter {
        name: name.into(),
        meaning: meaning.into(),
        source,
    }));
    all
}

impl Counter {
    /// Whether it is a present value rather than a running total.
    pub fn is_level(&self) -> bool {
        matches!(self.source, Source::Level(_))
    }

    pub fn is_traffic(&self) -> bool {
        matches!(self.source, Source::Traffic(..))
    }

    pub fn read<C: Client>(&self, worker: &Worker<C>) -> u64 {
        match self.source {
            Source::Level(read) | Source::Total(read) => read(&worker.engine.counters()) as u64,
            Source::Traffic(kind, read) => {
                let peers = [PeerId::SELF]
                    .into_iter()
                    .chain(worker.engine.remote_peers());
                let on_route = peers.filter(|&peer| worker.transport_to(peer) == kind);
                let forgotten = (kind == Some(Kind::Shm)).then(|| read(&worker.forgotten_traffic));
                on_route
                    .map(|peer| read(&worker.engine.traffic(peer)))
                    .fold(forgotten.unwrap_or(0), u64::wrapping_add)
            }
        }
    }
}

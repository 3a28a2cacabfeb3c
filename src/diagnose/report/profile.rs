//! What is known of each rank. These names are those of the JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize)]
pub struct Report {
    pub program: String,
    /// How many ranks the job had.
    pub size: u32,
    /// In order. A rank that was lost is missing.
    pub ranks: Vec<Profile>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub rank: u32,
    pub host: String,
    /// From the end of `MPI_Init` until all ranks were in `MPI_Finalize`.
    pub seconds: f64,
    pub point_to_point_seconds: f64,
    /// By the collective's name.
    pub collective_seconds: BTreeMap<String, f64>,
    pub finalize_seconds: f64,
    pub peers: Vec<Link>,
    /// How many messages were sent of each size, rounded up to a power of two.
    pub message_sizes: BTreeMap<u64, u64>,
    pub transports: BTreeMap<String, Volume>,
}

/// One rank's dealings with another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub rank: u32,
    pub waited_seconds: f64,
    pub messages: u64,
    pub bytes: u64,
}

/// What was sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    pub messages: u64,
    pub bytes: u64,
}

impl Volume {
    pub fn add(&mut self, messages: u64, bytes: u64) {
        self.messages = self.messages.saturating_add(messages);
        self.bytes = self.bytes.saturating_add(bytes);
    }
}

impl Profile {
    pub fn in_collectives(&self) -> f64 {
        self.collective_seconds
            .values()
            .fold(0.0, |sum, it| sum + it)
    }

    pub fn in_mpi(&self) -> f64 {
        self.point_to_point_seconds + self.in_collectives() + self.finalize_seconds
    }

    pub fn outside_mpi(&self) -> f64 {
        (self.seconds - self.in_mpi()).max(0.0)
    }

    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

impl Report {
    /// Takes profiles that end where their ranks called `MPI_Finalize`. There each one waits for
    /// the last.
    pub fn new(program: String, size: u32, ranks: Vec<Profile>) -> Self {
        let mut report = Self {
            program,
            size,
            ranks,
        };
        let seconds = report.seconds();
        for rank in &mut report.ranks {
            (rank.finalize_seconds, rank.seconds) = (seconds - rank.seconds, seconds);
        }
        report
    }

    pub fn seconds(&self) -> f64 {
        self.ranks.iter().map(|it| it.seconds).fold(0.0, f64::max)
    }

    pub fn mean(&self, figure: impl Fn(&Profile) -> f64) -> f64 {
        self.ranks.iter().map(figure).sum::<f64>() / self.ranks.len().max(1) as f64
    }

    /// Each kind of call with its seconds on the mean rank, the longest first.
    pub fn calls(&self) -> Vec<(&str, f64)> {
        let mut calls = BTreeMap::<&str, f64>::new();
        for rank in &self.ranks {
            let collectives = rank
                .collective_seconds
                .iter()
                .map(|(name, time)| (&**name, *time));
            let others = [
                ("point-to-point calls", rank.point_to_point_seconds),
                ("MPI_Finalize", rank.finalize_seconds),
            ];
            for (name, seconds) in collectives.chain(others).filter(|(_, it)| *it > 0.0) {
                *calls.entry(name).or_default() += seconds / self.ranks.len() as f64;
            }
        }
        let mut calls = Vec::from_iter(calls);
        calls.sort_by(|left, right| right.1.total_cmp(&left.1));
        calls
    }

    /// Each link, with the rank that it belongs to.
    pub fn links(&self) -> impl Iterator<Item = (u32, &Link)> {
        (self.ranks.iter()).flat_map(|own| own.peers.iter().map(|link| (own.rank, link)))
    }
}

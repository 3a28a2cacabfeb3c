//! What is known of each rank. These names are those of the JSON.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::job::Job;
use super::timeline::Timeline;
use crate::diagnose::stack::Call;

/// A `Snapshot` has the accounts of the ranks that answered, in any order.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub job: Job,
    pub accounts: Vec<Account>,
}

/// An `Account` is all that one rank has recorded.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Account {
    pub profile: Profile,
    pub calls: Vec<(Call, Cost)>,
}

/// A `Cost` is what the calls from one place have added up to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    pub calls: u64,
    pub bytes: u64,
    pub seconds: f64,
    pub waiting_seconds: f64,
}

/// A `Profile` says where one rank's time and messages went.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    pub rank: u32,
    pub host: String,
    /// From the end of `MPI_Init` until all ranks were in `MPI_Finalize`.
    pub seconds: f64,
    pub point_to_point_seconds: f64,
    /// By the collective's name.
    pub collective_seconds: BTreeMap<String, f64>,
    /// The part of those two in which it waited for a late rank.
    pub waiting_seconds: f64,
    pub file_seconds: f64,
    pub window_seconds: f64,
    pub finalize_seconds: f64,
    pub cores: Vec<u32>,
    pub cpu_seconds: f64,
    /// It was ready to run, but had no core.
    pub queued_seconds: f64,
    pub timeline: Timeline,
    pub peers: Vec<Link>,
    /// How many messages were sent of each size, rounded up to a power of two.
    pub message_sizes: BTreeMap<u64, u64>,
    pub transports: BTreeMap<String, Volume>,
}

/// A `Link` is one rank's dealings with another.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Link {
    pub rank: u32,
    pub waited_seconds: f64,
    pub messages: u64,
    pub bytes: u64,
}

/// A `Volume` counts what was sent.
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

    /// In point-to-point calls and collectives, apart from the waiting.
    pub fn moving_data(&self) -> f64 {
        (self.point_to_point_seconds + self.in_collectives() - self.waiting_seconds).max(0.0)
    }

    pub fn in_mpi(&self) -> f64 {
        let others = self.file_seconds + self.window_seconds + self.finalize_seconds;
        self.point_to_point_seconds + self.in_collectives() + others
    }

    pub fn outside_mpi(&self) -> f64 {
        (self.seconds - self.in_mpi()).max(0.0)
    }
}

impl Account {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }
}

impl Cost {
    pub fn add(&mut self, other: &Self) {
        self.calls = self.calls.saturating_add(other.calls);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.seconds += other.seconds;
        self.waiting_seconds += other.waiting_seconds;
    }

    /// `None` for a call that names no data, such as a wait.
    pub fn mean_bytes(&self) -> Option<f64> {
        (self.bytes > 0).then(|| self.bytes as f64 / self.calls.max(1) as f64)
    }
}

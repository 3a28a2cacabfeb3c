//! Ways of moving bytes. None of them knows about tags.

pub mod channel;
pub mod network;
mod ofi;
mod psm;
pub mod shm;
mod ucx;

pub use crate::settings::Kind;
use crate::settings::Settings;

/// The random name of one open set of transports, known only to those given its address.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize,
)]
pub struct WorkerId(pub u64);

impl WorkerId {
    /// Never 0, so that zeroed memory names nobody.
    pub fn random() -> Self {
        Self(getrandom::u64().expect("Linux gives random numbers").max(1))
    }
}

/// What a transport is told when it opens.
#[derive(Clone, Copy, Debug)]
pub struct Opening<'a> {
    pub settings: &'a Settings,
    pub worker: WorkerId,
    /// Equal on all ranks of a job.
    pub job_key: [u8; 16],
    /// How many processes the job has.
    pub ranks: u32,
    /// This process's place among the job's processes on this host, and their number.
    pub local_rank: u32,
    pub local_ranks: u32,
    /// Whether they are known to outnumber its cores.
    pub is_oversubscribed: bool,
}

/// Why a transport cannot do its work, for a user to read. Both parts are lower-case clauses.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}; {remedy}")]
pub struct Fault {
    pub cause: String,
    pub remedy: String,
}

impl Fault {
    pub fn new(cause: impl Into<String>, remedy: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            remedy: remedy.into(),
        }
    }
}

//! What agents say to each other.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ranks::{Rank, RankSet};
use super::state::{Activity, RankState};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Note {
    /// A gather asks for the rank's state.
    Question(Question),
    Answer {
        question: Question,
        state: Box<RankState>,
        /// Whether it has heard that a deadlock was reported.
        is_told: bool,
    },
    /// A chase asks whom the rank waits for.
    Chase { id: u32 },
    Glance {
        id: u32,
        glance: Glance,
        /// How long ago the rank last moved, or knew of one that it waits for that could.
        lifeless: Duration,
    },
    /// The sender was running when a chase met it, and is now in `MPI_Finalize`.
    ChaseAgain,
    /// Asks rank 0 to gather and report.
    Alarm(Reason),
    /// Rank 0 will.
    Heard,
    /// It has been reported, and nobody need do so again.
    Told {
        reason: Reason,
        /// The rank that is to end the job.
        aborter: Option<Rank>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    pub id: u32,
    pub round: Round,
    /// Whether the asker means to print what it finds.
    pub is_for_report: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Round {
    First,
    Second,
}

/// The later one covers the earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Reason {
    Deadlock,
    Stall,
}

/// As much of a rank's state as a chase needs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Glance {
    /// It could act.
    Live,
    Finalizing,
    /// It will do nothing until one of these does.
    Blocked(RankSet),
}

impl Note {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    /// `None` unless it makes sense in a job of `size` ranks.
    pub fn decode(bytes: &[u8], size: Rank) -> Option<Self> {
        postcard::from_bytes(bytes).ok().filter(|note| match note {
            Self::Answer { state, .. } => state.fits(size),
            Self::Glance {
                glance: Glance::Blocked(peers),
                ..
            } => peers.fits(size),
            _ => true,
        })
    }
}

impl From<&RankState> for Glance {
    fn from(state: &RankState) -> Self {
        match &state.activity {
            _ if state.is_moving => Self::Live,
            Activity::Finalizing(_) => Self::Finalizing,
            Activity::Blocked(wait) if !state.is_threaded && !wait.needs.is_empty() => {
                let needs = || wait.needs.iter().chain(&wait.background);
                match needs().any(|need| state.is_open(need)) {
                    true => Self::Live,
                    false => Self::Blocked(needs().flat_map(|n| state.peers_of(n)).collect()),
                }
            }
            _ => Self::Live,
        }
    }
}

//! What agents say to each other.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::ranks::{Rank, RankSet};
use super::state::{Activity, RankState};

/// A `Note` passes between two agents, beside the program's messages.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Note {
    /// A gather asks for the rank's state.
    Question(Question),
    Answer {
        question: Question,
        state: Box<RankState>,
        /// Whether it has heard that a deadlock was reported.
        is_told: bool,
        /// How long its stamp is known to have stood still.
        stillness: Duration,
    },
    /// A chase asks whom the rank waits for.
    WhomFor { id: u32 },
    WaitsFor {
        id: u32,
        waits_for: WaitsFor,
        /// How long ago the rank last moved, or knew of one that it waits for that could.
        lifeless: Duration,
    },
    /// The sender was running when a chase met it, and is now in `MPI_Finalize`.
    CheckAgain,
    /// Asks rank 0 to gather and report.
    Alarm(Reason),
    /// Rank 0 will.
    Heard,
    /// An alarm has been dealt with, and nobody need raise it again.
    Told {
        is_deadlock: bool,
        /// How long no rank at all has moved.
        stillness: Duration,
        /// The rank that is to end the job.
        aborter: Option<Rank>,
    },
}

/// A `Question` asks a rank for its state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Question {
    pub id: u32,
    pub round: Round,
    /// Whether the asker means to print what it finds.
    pub is_for_report: bool,
}

/// A `Round` is one of the two times that a gather asks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Round {
    First,
    Second,
}

/// A `Reason` says why a rank raised an alarm. A later one covers the earlier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Reason {
    Deadlock,
    /// A stall goes on, so the job may now be due to end.
    LongStall,
    Stall,
}

/// `WaitsFor` is as much of a rank's state as a chase needs.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum WaitsFor {
    /// It could act.
    Nobody,
    /// It is in `MPI_Finalize`.
    Finalize,
    /// It will do nothing until one of these does.
    Ranks(RankSet),
}

impl Note {
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).unwrap_or_default()
    }

    /// `None` unless it makes sense in a job of `size` ranks.
    pub fn decode(bytes: &[u8], size: Rank) -> Option<Self> {
        postcard::from_bytes(bytes).ok().filter(|note| match note {
            Self::Answer { state, .. } => state.fits(size),
            Self::WaitsFor {
                waits_for: WaitsFor::Ranks(peers),
                ..
            } => peers.fits(size),
            _ => true,
        })
    }
}

impl From<&RankState> for WaitsFor {
    fn from(state: &RankState) -> Self {
        let needs = match &state.activity {
            _ if state.is_moving || state.has_active_threads => return Self::Nobody,
            Activity::Outside => return Self::Nobody,
            Activity::Finalizing(_) => return Self::Finalize,
            Activity::Blocked(wait) if wait.needs.is_empty() => return Self::Nobody,
            Activity::Blocked(wait) => Vec::from_iter(wait.needs.iter().chain(&wait.background)),
            // Open MPI polls while it makes a communicator. Only a gather tells that from a test.
            Activity::Polling(wait) => wait.needs.iter().filter(|it| it.is_collective()).collect(),
        };
        match needs.is_empty() || needs.iter().any(|need| state.is_open(need)) {
            true => Self::Nobody,
            false => Self::Ranks(needs.iter().flat_map(|it| state.peers_of(it)).collect()),
        }
    }
}

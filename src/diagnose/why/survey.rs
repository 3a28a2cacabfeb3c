//! Two looks at every rank of a job.

use serde::{Deserialize, Serialize};

use super::ranks::{Rank, RankSet};
use super::state::{Activity, Need, RankState};
use crate::diagnose::stack::Call;

/// A `Survey` has what was seen of each rank, in order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Survey(pub Vec<Seen>);

/// `Seen` is what two looks have shown of one rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Seen {
    /// It was in this state from before anyone's second look until its own.
    Steady(RankState),
    /// It moved between the two looks, or answered only one.
    Changing(RankState),
    Absent {
        absence: Absence,
        host: String,
        /// Known only where it is on the host that was asked.
        pid: Option<u32>,
    },
}

/// An `Absence` says why a rank gave no answer.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Absence {
    /// It is stopped, dead without our knowing, or outside MPI with no helper.
    Silent,
    Dead,
    /// The link to it was lost, for this cause, but it may still be running.
    CutOff(String),
    /// It has returned from `MPI_Finalize`.
    Closed,
}

impl Seen {
    pub fn state(&self) -> Option<&RankState> {
        match self {
            Self::Steady(state) | Self::Changing(state) => Some(state),
            Self::Absent { .. } => None,
        }
    }

    pub fn steady(&self) -> Option<&RankState> {
        match self {
            Self::Steady(state) => Some(state),
            _ => None,
        }
    }

    pub fn host(&self) -> &str {
        match self {
            Self::Steady(state) | Self::Changing(state) => &state.host,
            Self::Absent { host, .. } => host,
        }
    }

    pub fn pid(&self) -> Option<u32> {
        match self {
            Self::Steady(state) | Self::Changing(state) => Some(state.pid),
            Self::Absent { pid, .. } => *pid,
        }
    }

    pub fn is_finalizing(&self) -> bool {
        self.state()
            .is_some_and(|state| matches!(state.activity, Activity::Finalizing(_)))
    }

    /// Whether it spent both looks waiting for something that we can name.
    pub fn is_waiting(&self) -> bool {
        self.steady().is_some_and(|state| !state.needs().is_empty())
    }
}

impl Survey {
    pub fn ranks(&self) -> impl Iterator<Item = Rank> + use<> {
        0..self.0.len() as Rank
    }

    pub fn of(&self, rank: Rank) -> &Seen {
        &self.0[rank as usize]
    }

    pub fn those(&self, keep: impl Fn(&Seen) -> bool) -> RankSet {
        self.ranks().filter(|&rank| keep(self.of(rank))).collect()
    }

    /// Those that an answer shows.
    pub fn calls(&self) -> impl Iterator<Item = &Call> {
        self.0.iter().filter_map(|seen| seen.steady()?.call())
    }

    /// The ranks that could meet one of this rank's chosen needs.
    pub fn awaited_by(&self, rank: Rank, choose: impl Fn(&Need) -> bool) -> RankSet {
        let Some(state) = self.of(rank).state() else {
            return RankSet::default();
        };
        let needs = state.needs().iter().filter(|need| choose(need));
        needs.flat_map(|need| state.peers_of(need)).collect()
    }

    /// Whether a survey that came from another process names only its own ranks.
    pub(crate) fn is_sound(&self) -> bool {
        let mut states = self.0.iter().filter_map(Seen::state);
        states.all(|state| state.fits(self.0.len() as Rank))
    }
}

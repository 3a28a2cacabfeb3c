//! Edge chasing, the check that a blocked rank makes unasked. It follows the wait-for graph, and
//! stops at the first sign of life. It proves nothing, but decides whether a gather is worth its cost.

use std::collections::{BTreeSet, HashSet};

use super::ranks::{Rank, RankSet};

/// A chain this long is quicker to gather than to follow.
const MOST_STEPS: u32 = 256;

/// An `EdgeChase` is one rank's search of those that it waits for, directly or not.
pub struct EdgeChase {
    pub id: u32,
    met: HashSet<Rank>,
    unasked: BTreeSet<Rank>,
    asked: HashSet<Rank>,
    steps: u32,
}

/// A `Lead` says what a chase does next.
pub enum Lead {
    Wait,
    Ask(Vec<Rank>),
    /// All that the rank waits for, directly or not, are blocked or in `MPI_Finalize`.
    Closed,
}

impl EdgeChase {
    pub fn new(id: u32, us: Rank, awaited: &RankSet) -> Self {
        let mut chase = Self {
            id,
            met: HashSet::from([us]),
            unasked: BTreeSet::new(),
            asked: HashSet::new(),
            steps: 0,
        };
        chase.on_blocked(us, awaited);
        chase
    }

    pub fn on_blocked(&mut self, rank: Rank, awaited: &RankSet) {
        self.asked.remove(&rank);
        let new = awaited.iter().filter(|&peer| self.met.insert(peer));
        self.unasked.extend(new);
    }

    pub fn lead(&mut self) -> Lead {
        if !self.asked.is_empty() {
            return Lead::Wait;
        }
        if self.unasked.is_empty() || self.steps == MOST_STEPS {
            return Lead::Closed;
        }
        // A wildcard names every member, but the first few are enough in a healthy job.
        let batch = (0..1_u32 << self.steps.min(10)).map_while(|_| self.unasked.pop_first());
        let batch = Vec::from_iter(batch);
        self.asked.extend(&batch);
        self.steps += 1;
        Lead::Ask(batch)
    }
}

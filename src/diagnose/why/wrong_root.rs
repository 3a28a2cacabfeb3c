//! Members that named different roots in one collective.
//!
//! Most of them have left that call by the time the job hangs, so their latest calls are compared.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use super::ranks::{Rank, RankSet};
use super::survey::Survey;

/// A `WrongRoot` is a collective on whose root the members disagree.
#[derive(Clone, Debug, PartialEq)]
pub struct WrongRoot {
    pub call: String,
    pub comm: String,
    /// The root that fewest named, and who did.
    pub odd: (u32, RankSet),
    /// The root that most named, and who did.
    pub usual: (u32, RankSet),
}

impl WrongRoot {
    /// Both sides, where neither is the smaller.
    pub fn suspects(&self) -> RankSet {
        let (odd, usual) = (&self.odd.1, &self.usual.1);
        let others = usual.iter().filter(|_| usual.len() == odd.len());
        odd.iter().chain(others).collect()
    }
}

/// The earliest, as later ones may only follow from it.
pub fn find(survey: &Survey) -> Option<WrongRoot> {
    let mut calls = HashMap::<_, (&str, BTreeMap<u32, Vec<Rank>>)>::new();
    for rank in survey.ranks() {
        for comm in survey.of(rank).state().map_or(&[][..], |it| &it.comms) {
            for call in &comm.rooted {
                // The parts of a split communicator share a context.
                let key = (call.number, comm.context, comm.members.first(), &call.name);
                let (_, roots) = calls.entry(key).or_insert((&comm.name, BTreeMap::new()));
                roots.entry(call.root).or_default().push(rank);
            }
        }
    }
    let wrong = calls.into_iter().filter(|(_, (_, roots))| roots.len() > 1);
    let ((.., call), (comm, roots)) = wrong.min_by_key(|(key, _)| *key)?;
    let sides = roots
        .into_iter()
        .map(|(root, ranks)| (root, RankSet::from_iter(ranks)));
    let mut sides = Vec::from_iter(sides);
    sides.sort_by_key(|(_, ranks)| (Reverse(ranks.len()), ranks.first()));
    Some(WrongRoot {
        call: call.clone(),
        comm: comm.into(),
        odd: sides.pop()?,
        usual: sides.swap_remove(0),
    })
}

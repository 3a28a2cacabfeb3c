//! Compares the members' descriptions of a collective.
//!
//! Each member sends the next what all must have in common, so a call costs it one note however
//! large the communicator. Where counts may differ by member, each part has a note of its own.

use std::collections::{HashMap, VecDeque};

use serde::{Deserialize, Serialize};

use super::catalog::{Amount, Catalog, Id};
use super::finding::{Route, Rule, Side};
use crate::engine::PeerId;

/// A peer that is not checked sends nothing, so no more than this many wait for it.
const MOST_WAITING: usize = 4096;

/// `Common` holds the arguments that every member must give alike.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Common {
    pub call: Id,
    pub context: u32,
    /// Which collective, and in which form.
    pub kind: u16,
    pub root: Option<u32>,
    pub operation: Option<String>,
    /// What each member gives or gets, or all together if they have a list of counts.
    pub amount: Option<Amount>,
    /// Of the lengths in that list.
    pub lengths: Option<Id>,
}

/// A share is the data that one member of a collective sends to another.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Share {
    pub call: Id,
    pub context: u32,
    pub kind: u16,
    pub root: Option<u32>,
    pub amount: Amount,
}

/// `Entered` is a collective as one member has called it.
pub struct Entered {
    pub common: Common,
    /// The members before and after this one, if it is compared with theirs.
    pub ring: Option<[PeerId; 2]>,
    /// The parts that `common` does not settle. The member itself may be among their peers.
    pub sent: Vec<(PeerId, Amount)>,
    pub expected: Vec<(PeerId, Amount)>,
}

impl Common {
    pub(super) fn fault(&self, ours: &Self, catalog: &mut Catalog) -> Option<Rule> {
        if self.kind != ours.kind {
            Some(Rule::OtherCall)
        } else if self.root != ours.root {
            Some(Rule::OtherRoot)
        } else if self.operation != ours.operation {
            Some(Rule::OtherOperation)
        } else {
            let unlike = unlike(self.amount?, ours.amount?, catalog);
            unlike.or((self.lengths != ours.lengths).then_some(Rule::OtherCounts))
        }
    }

    pub(super) fn share(&self, amount: Amount) -> Share {
        Share {
            call: self.call,
            context: self.context,
            kind: self.kind,
            root: self.root,
            amount,
        }
    }

    pub fn side(&self, rank: PeerId) -> Side {
        let (root, operation) = (self.root, self.operation.clone());
        Side {
            rank,
            call: self.call,
            amount: self.amount,
            context: self.context,
            route: Route::Collective { root, operation },
        }
    }
}

impl Share {
    /// If the calls or the roots differ, it is [`Common`] that says so.
    pub(super) fn fault(&self, expected: &Self, catalog: &mut Catalog) -> Option<Rule> {
        let is_same_call = (self.kind, self.root) == (expected.kind, expected.root);
        is_same_call.then(|| unlike(self.amount, expected.amount, catalog))?
    }

    pub(super) fn side(&self, rank: PeerId, route: Route) -> Side {
        Side {
            rank,
            call: self.call,
            amount: Some(self.amount),
            context: self.context,
            route,
        }
    }
}

fn unlike(one: Amount, other: Amount, catalog: &mut Catalog) -> Option<Rule> {
    let types = catalog.difference(one, other).map(Rule::OtherType);
    types.or((one.len != other.len).then_some(Rule::OtherLength))
}

/// `Pairing` joins each of a peer's notes to our own description, whichever comes first.
///
/// The counts run on when a context passes to a new communicator, so a note that is early or late
/// for its communicator still finds its partner.
pub struct Pairing<T>(HashMap<(PeerId, u32), Series<T>>);

struct Series<T> {
    sent: u64,
    expected: u64,
    /// With their numbers. They are all theirs, or all ours.
    waiting: VecDeque<(u64, T)>,
    are_theirs: bool,
}

impl<T> Default for Pairing<T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<T> Pairing<T> {
    fn series(&mut self, peer: PeerId, context: u32) -> &mut Series<T> {
        self.0.entry((peer, context)).or_insert_with(|| Series {
            sent: 0,
            expected: 0,
            waiting: VecDeque::new(),
            are_theirs: false,
        })
    }

    /// The number of our next note to this peer.
    pub fn number(&mut self, to: PeerId, context: u32) -> u64 {
        let series = self.series(to, context);
        series.sent += 1;
        series.sent
    }

    /// Returns theirs and ours, once both are here.
    pub fn expect(&mut self, from: PeerId, context: u32, ours: T) -> Option<[T; 2]> {
        let series = self.series(from, context);
        series.expected += 1;
        series.join(series.expected, ours, false)
    }

    /// The same.
    pub fn arrive(&mut self, from: PeerId, context: u32, number: u64, theirs: T) -> Option<[T; 2]> {
        self.series(from, context).join(number, theirs, true)
    }
}

impl<T> Series<T> {
    fn join(&mut self, number: u64, new: T, is_theirs: bool) -> Option<[T; 2]> {
        while self.are_theirs != is_theirs
            && let Some(&(first, _)) = self.waiting.front()
        {
            if first > number {
                return None;
            }
            let (_, old) = self.waiting.pop_front()?;
            if first == number {
                return Some(if is_theirs { [new, old] } else { [old, new] });
            }
        }
        self.are_theirs = is_theirs;
        if self.waiting.len() == MOST_WAITING {
            self.waiting.pop_front();
        }
        self.waiting.push_back((number, new));
        None
    }
}

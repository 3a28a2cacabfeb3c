//! What the component keeps for a communicator.

use std::cell::Cell;
use std::sync::OnceLock;

use super::names::name;
use super::neighbours::Neighbours;
use super::port::Port;
use crate::coll::{Kind, Lane, Team};

/// The blocking calls that are remembered, since the others have often left a call that went wrong.
const HISTORY: usize = 8;

/// A group is a communicator's team, with its way to the engine. Its cells belong to the lock.
pub struct Group {
    pub team: Team,
    pub port: Port,
    /// Some components hold a module for longer than its communicator lasts.
    pub context: u32,
    neighbours: OnceLock<Neighbours>,
    history: [Cell<Option<Entry>>; HISTORY],
    /// Whether the user has been told why its calls fail.
    pub has_explained: Cell<bool>,
}

/// An entry is a blocking call that a member has begun.
#[derive(Clone, Copy)]
pub struct Entry {
    /// The same in every member of a correct program.
    pub number: u32,
    pub kind: Kind,
    pub root: Option<u32>,
}

impl Entry {
    pub fn name(self) -> &'static str {
        name(self.kind, Lane::Blocking)
    }
}

impl Group {
    pub fn new(team: Team, port: Port) -> Self {
        Self {
            team,
            context: port.comm.context(),
            port,
            neighbours: OnceLock::new(),
            history: Default::default(),
            has_explained: Cell::new(false),
        }
    }

    pub fn neighbours(&self) -> &Neighbours {
        (self.neighbours).get_or_init(|| Neighbours::of(self.port.comm))
    }

    #[inline(always)]
    pub fn remember(&self, entry: Entry) {
        self.history[entry.number as usize % HISTORY].set(Some(entry));
    }

    /// The last few blocking calls, but for those among neighbours, oldest first.
    pub fn recent(&self) -> impl Iterator<Item = Entry> {
        let next = self.team.next_turn(Lane::Blocking).number as usize;
        (0..HISTORY).filter_map(move |age| self.history[(next + age) % HISTORY].get())
    }
}

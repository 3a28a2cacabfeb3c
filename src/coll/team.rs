//! What a communicator keeps between calls: its members, and how many calls it has made.

use std::cell::Cell;
use std::rc::Rc;

use super::topology::{Members, mix};

/// A kind is a collective, whatever its form.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Barrier,
    Bcast,
    Reduce,
    Allreduce,
    ReduceScatter,
    ReduceScatterBlock,
    Scan,
    Exscan,
    Gather,
    Gatherv,
    Scatter,
    Scatterv,
    Allgather,
    Allgatherv,
    Alltoall,
    Alltoallv,
    Alltoallw,
    NeighborAllgather,
    NeighborAllgatherv,
    NeighborAlltoall,
    NeighborAlltoallv,
    NeighborAlltoallw,
}

impl Kind {
    /// Whether some members wait for nobody, and so may run ahead.
    #[inline(always)]
    pub fn is_one_way(self) -> bool {
        self.has_root() || matches!(self, Self::Scan | Self::Exscan)
    }

    #[inline(always)]
    pub fn has_root(self) -> bool {
        use Kind::*;
        matches!(self, Bcast | Reduce | Gather | Gatherv | Scatter | Scatterv)
    }

    #[inline(always)]
    pub fn is_reduction(self) -> bool {
        (Self::Reduce as u8..=Self::Exscan as u8).contains(&(self as u8))
    }

    #[inline(always)]
    pub fn is_among_neighbours(self) -> bool {
        self as u8 >= Self::NeighborAllgather as u8
    }
}

/// A lane is a series of calls that every member starts in the same order.
///
/// Open MPI starts nonblocking calls of its own from inside progress, at moments that differ between
/// members. A program may start persistent ones in any order. So each lane counts its calls apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    Blocking,
    Nonblocking,
    /// Here a number is that of a request, which counts its own starts.
    Persistent,
    /// The nonblocking minimum or maximum of one `int`, by which Open MPI agrees on a context.
    Agreement,
}

/// A turn is a call's place among those of its communicator.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub lane: Lane,
    pub number: u32,
    /// How often a persistent request has been started before.
    pub starts: u32,
}

/// A failure is the way in which a call went wrong.
// A whole word, or a result that might hold one is moved through the stack in odd pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
pub enum Failure {
    /// More arrived than a block had room for. The call has otherwise run its course.
    Truncated,
    /// The members gave different lengths.
    Length,
    /// A member has gone.
    Death,
}

/// A team is a communicator, as its collectives see it.
pub struct Team {
    pub(super) members: Rc<Members>,
    pub(super) id: u64,
    calls: [Cell<u32>; 4],
    /// After one, the members may be in different calls. So every later call fails too.
    pub(super) failure: Cell<Option<Failure>>,
    /// Whether the other members have been sent word of it.
    pub(super) has_told: Cell<bool>,
}

impl Team {
    /// No member may have another team with this context.
    pub fn new(members: Rc<Members>, context: u32) -> Self {
        Self {
            id: Self::id_of(members.id(), context),
            members,
            calls: Default::default(),
            failure: Cell::new(None),
            has_told: Cell::new(false),
        }
    }

    /// What names a team, given the `id` of its members.
    pub fn id_of(members: u64, context: u32) -> u64 {
        mix(members ^ u64::from(context))
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    pub fn members(&self) -> &Members {
        &self.members
    }

    /// Every member must take a turn for each call, but for a blocking call among neighbours.
    #[inline(always)]
    pub fn take_turn(&self, lane: Lane) -> Turn {
        let turn = self.next_turn(lane);
        self.calls[lane as usize].set(turn.number.wrapping_add(1));
        turn
    }

    #[inline(always)]
    pub fn next_turn(&self, lane: Lane) -> Turn {
        Turn {
            lane,
            number: self.calls[lane as usize].get(),
            starts: 0,
        }
    }

    /// Ends the calls that wait, at their next poll.
    pub fn fail(&self, failure: Failure) {
        self.failure.set(self.failure.get().or(Some(failure)));
    }
}

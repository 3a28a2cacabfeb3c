//! What a call is asked to do.

use std::cell::Cell;

use super::buffers::{Blocks, Span};
use super::kernels::Kernel;

/// An operation combines arrays of packed elements.
#[derive(Clone, Copy)]
pub struct Operation {
    /// Without one, the call's owner is asked to do it.
    pub kernel: Option<Kernel>,
    pub element_len: usize,
    pub commutes: bool,
}

/// An edge joins a member to a neighbour, in one direction.
pub struct Edge {
    pub rank: usize,
    pub block: usize,
    /// The same at both ends, and different for each edge from the one to the other.
    pub name: u32,
    /// The blocking calls that have used it. Members with nothing to exchange skip those calls.
    pub(super) calls: Cell<u32>,
}

impl Edge {
    pub fn new(rank: usize, block: usize, name: u32) -> Self {
        Self {
            rank,
            block,
            name,
            calls: Cell::new(0),
        }
    }
}

/// A task is what a call is to do, with this member's buffers.
///
/// A reduction's input and output are the same span if it is in place. A member that gets no result
/// gives an empty output. A buffer with a block for each member is indexed by rank, and any other
/// has only block 0.
#[derive(Clone, Copy)]
pub enum Task<'a> {
    Barrier,
    Bcast {
        data: Blocks<'a>,
        root: usize,
    },
    /// For all members, if there is no root.
    Reduce {
        input: Span,
        output: Span,
        operation: Operation,
        root: Option<usize>,
    },
    /// The input's blocks are spans that lie end to end.
    ReduceScatter {
        input: Blocks<'a>,
        output: Span,
        operation: Operation,
    },
    Scan {
        input: Span,
        output: Span,
        operation: Operation,
    },
    /// With nothing `sent`, the member's block is in place already.
    Gather {
        sent: Option<Blocks<'a>>,
        received: Blocks<'a>,
        root: usize,
    },
    Scatter {
        sent: Blocks<'a>,
        received: Option<Blocks<'a>>,
        root: usize,
    },
    Allgather {
        sent: Option<Blocks<'a>>,
        received: Blocks<'a>,
    },
    /// In place, the two describe the same memory, but each has a layout of its own.
    Alltoall {
        sent: Blocks<'a>,
        received: Blocks<'a>,
        is_in_place: bool,
    },
    /// Each edge names its block.
    Neighbours {
        sent: Blocks<'a>,
        received: Blocks<'a>,
        outgoing: &'a [Edge],
        incoming: &'a [Edge],
    },
}

impl Task<'_> {
    #[inline(always)]
    pub fn root(&self) -> Option<usize> {
        match *self {
            Self::Bcast { root, .. } | Self::Gather { root, .. } | Self::Scatter { root, .. } => {
                Some(root)
            }
            Self::Reduce { root, .. } => root,
            _ => None,
        }
    }

    /// Whether only adjacent ranks may be grouped.
    #[inline(always)]
    pub(super) fn needs_order(&self) -> bool {
        match self {
            Self::Reduce { operation, .. } | Self::ReduceScatter { operation, .. } => {
                !operation.commutes
            }
            Self::Scan { .. } => true,
            _ => false,
        }
    }
}

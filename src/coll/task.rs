//! What a call is asked to do.

use std::cell::Cell;

use super::buffers::{Blocks, Span};
use super::kernels::Kernel;
use super::team::Kind;

/// An operation combines arrays of packed elements.
#[derive(Clone, Copy)]
pub struct Operation {
    /// Without one, the call's owner is asked to do it.
    pub kernel: Option<Kernel>,
    pub element_len: usize,
    pub commutes: bool,
}

impl Operation {
    /// For a call that combines nothing.
    pub const NONE: Self = Self {
        kernel: None,
        element_len: 1,
        commutes: true,
    };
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
/// A buffer with a block for each member is indexed by rank, one for neighbours by their edges, and
/// any other has only block 0. A reduction's blocks are spans that lie end to end.
#[derive(Clone, Copy)]
pub struct Task<'a> {
    pub kind: Kind,
    pub sent: Blocks<'a>,
    /// A broadcast's only buffer. It is empty in a member that gets no result from a reduction.
    pub received: Blocks<'a>,
    /// In a reduction or an all-to-all, both buffers then describe the same memory. In other calls,
    /// the member's own block need not move.
    pub is_in_place: bool,
    /// 0 in a call that has none.
    pub root: usize,
    pub operation: Operation,
    /// Outgoing, and incoming.
    pub edges: [&'a [Edge]; 2],
}

impl<'a> Task<'a> {
    /// With no root, operation or neighbours.
    #[inline(always)]
    pub fn new(kind: Kind, sent: Blocks<'a>, received: Blocks<'a>) -> Self {
        Self {
            kind,
            sent,
            received,
            is_in_place: false,
            root: 0,
            operation: Operation::NONE,
            edges: [&[]; 2],
        }
    }

    /// A reduction's input and output.
    #[inline(always)]
    pub(super) fn arrays(&self) -> (Span, Span) {
        let array = |blocks: Blocks<'_>| blocks.span(0).unwrap_or(Span::EMPTY);
        (array(self.sent), array(self.received))
    }

    /// Whether only adjacent ranks may be grouped.
    #[inline(always)]
    pub(super) fn needs_order(&self) -> bool {
        matches!(self.kind, Kind::Scan | Kind::Exscan) || !self.operation.commutes
    }
}

//! A call's arguments, made ready for the algorithms. A persistent request keeps one for good.

use super::arguments::{Arguments, Buffer, Shape};
use super::buffers::{Side, Use};
use super::group::Group;
use super::operation::{Function, Reducer};
use crate::coll::{Kind, Task};

/// A plan holds all that a call needs, so the program may free its datatypes and its operation.
/// Make it and drop it with the lock free.
pub struct Plan {
    pub kind: Kind,
    root: usize,
    sent: Side,
    received: Side,
    is_in_place: bool,
    reducer: Reducer,
}

impl Plan {
    /// # Safety
    /// The arguments must be those that MPI has passed for the group's communicator.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub unsafe fn new(arguments: &Arguments, group: &Group) -> Self {
        use Kind::*;
        let Arguments {
            kind,
            sent,
            received,
            ..
        } = arguments;
        let (rank, size) = (group.port.comm.our_rank(), group.port.comm.size());
        let is_root = arguments.root == rank;
        let is_in_place = match kind {
            Scatter | Scatterv => received.is_in_place(),
            _ => sent.is_in_place(),
        };
        let own_block;
        // A buffer that the member does not use has no blocks, and is not looked at.
        let (sent, received, blocks) = match kind {
            Barrier => (sent, received, [0, 0]),
            Bcast => (sent, received, [0, 1]),
            Reduce => (sent, received, [1, is_root.into()]),
            Allreduce | Scan => (sent, received, [1, 1]),
            Exscan => (sent, received, [1, (rank > 0).into()]),
            ReduceScatter | ReduceScatterBlock => {
                let shape = match received.shape {
                    Shape::Adjacent(counts, datatype) => {
                        // SAFETY: there is a count for each member.
                        Shape::Single(unsafe { counts.at(rank as usize) } as usize, datatype)
                    }
                    shape => shape,
                };
                own_block = Buffer { shape, ..*received };
                (sent, &own_block, [size, 1])
            }
            Gather | Gatherv => (
                sent,
                received,
                [(!is_in_place).into(), size * usize::from(is_root)],
            ),
            Scatter | Scatterv => (
                sent,
                received,
                [size * usize::from(is_root), (!is_in_place).into()],
            ),
            Allgather | Allgatherv => (sent, received, [(!is_in_place).into(), size]),
            Alltoall | Alltoallv | Alltoallw if is_in_place => (received, received, [size; 2]),
            Alltoall | Alltoallv | Alltoallw => (sent, received, [size; 2]),
            _ => {
                let neighbours = group.neighbours();
                (
                    sent,
                    received,
                    [neighbours.outgoing.blocks, neighbours.incoming.blocks],
                )
            }
        };
        let reducer = match received.shape {
            Shape::Single(_, datatype) if kind.is_reduction() => {
                // SAFETY: MPI has checked that there is an operation, and that the two go together.
                unsafe { Reducer::new(arguments.op, datatype) }
            }
            _ => Reducer::none(),
        };
        let used = if kind.is_reduction() {
            Use::Array
        } else {
            Use::Blocks
        };
        let base = if sent.is_in_place() {
            received.base
        } else {
            sent.base
        };
        // SAFETY: the buffers have that many blocks, and are the call's.
        let (sent, received) = unsafe {
            (
                Side::new(Buffer { base, ..*sent }, blocks[0], used),
                Side::new(*received, blocks[1], used),
            )
        };
        Self {
            kind: *kind,
            root: if kind.has_root() {
                arguments.root as usize
            } else {
                0
            },
            sent,
            received,
            is_in_place,
            reducer,
        }
    }

    /// Whether no member has anything to move. Open MPI passes such a call on in some members and
    /// not in others, so it must take no turn.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        use Kind::*;
        match self.kind {
            Bcast | Allgatherv => self.received.is_empty(),
            Gather | Allgather if self.is_in_place => self.received.is_empty(),
            Scatter if !self.is_in_place => self.received.is_empty(),
            Barrier | Gatherv | Scatterv | Alltoallv | Alltoallw => false,
            kind => !kind.is_among_neighbours() && self.sent.is_empty(),
        }
    }

    #[inline(always)]
    pub fn function(&self) -> Option<Function> {
        self.reducer.function
    }

    /// Whether dropping it would do anything. That would also keep it out of registers.
    #[inline(always)]
    pub fn holds_anything(&self) -> bool {
        let is_held = |side: &Side| !matches!(side, Side::Even { .. });
        is_held(&self.sent) || is_held(&self.received) || self.function().is_some()
    }

    /// The bytes that this member gives, or gets from a broadcast.
    #[inline(always)]
    pub fn sent_len(&self, group: &Group) -> usize {
        let comm = group.port.comm;
        match self.kind {
            Kind::Bcast => self.received.len(1),
            kind if kind.is_among_neighbours() => self.sent.len(group.neighbours().outgoing.blocks),
            _ => self.sent.len(comm.size()),
        }
    }

    /// Brings to the host what the algorithms cannot reach. Call it before each start.
    #[inline(always)]
    pub fn stage(&self) {
        self.sent.stage(true);
        // A block may be given in place, or be left as it is.
        if !self.kind.is_reduction() {
            self.received.stage(true);
        }
    }

    #[inline(always)]
    pub fn must_unstage(&self) -> bool {
        self.received.is_staged()
    }

    /// Call it after each end. A broadcast's root may have given memory that cannot be written.
    #[inline(always)]
    pub fn unstage(&self, group: &Group) {
        if self.must_unstage()
            && (self.kind != Kind::Bcast || self.root != group.port.comm.our_rank() as usize)
        {
            self.received.stage(false);
        }
    }

    #[inline(always)]
    pub fn task<'a>(&'a self, group: &'a Group) -> Task<'a> {
        let mut edges = [&[][..]; 2];
        if self.kind.is_among_neighbours() {
            let neighbours = group.neighbours();
            edges = [&neighbours.outgoing.edges, &neighbours.incoming.edges];
        }
        Task {
            kind: self.kind,
            sent: self.sent.blocks(),
            received: self.received.blocks(),
            is_in_place: self.is_in_place,
            root: self.root,
            operation: self.reducer.operation,
            edges,
        }
    }
}

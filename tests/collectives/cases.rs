//! One collective of any kind, whose answer each member works out for itself.

use std::cell::{Cell, RefCell};

use fastrand::Rng;
use tagmq::internals::coll::{
    Blocks, Edge, Element, Failure, Kernel, Kind, Lane, Layout, Operation, Operator, Scalar, Span,
    Task, Turn,
};

use crate::network::span;
use crate::world::Comm;

pub const KINDS: [Kind; 17] = {
    use Kind::*;
    [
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
        NeighborAlltoallv,
    ]
};

/// Of an element of `compose`, which no line holds a whole number of.
const MAP_LEN: usize = 24;

/// An operation that does not commute: each element is a map `a * x + b`, and a plain sum.
pub fn compose(left: &[u8], into: &mut [u8]) {
    assert!(left.len() == into.len() && left.len().is_multiple_of(MAP_LEN));
    for (left, into) in left.chunks(MAP_LEN).zip(into.chunks_mut(MAP_LEN)) {
        let word = |of: &[u8], at: usize| u64::from_ne_bytes(of.as_chunks().0[at]);
        let scale = word(left, 0) | 1;
        let words = [
            scale.wrapping_mul(word(into, 0) | 1),
            scale
                .wrapping_mul(word(into, 1))
                .wrapping_add(word(left, 1)),
            word(left, 2).wrapping_add(word(into, 2)),
        ];
        into.copy_from_slice(words.map(u64::to_ne_bytes).as_flattened());
    }
}

/// Blocks that lie in one buffer, of which the odd ones claim to be scattered.
struct Buffer {
    bytes: RefCell<Vec<u8>>,
    starts: Vec<usize>,
    is_scattered: bool,
}

/// A view of a buffer, which checks that fragments follow on.
struct View<'a>(&'a Buffer, Vec<Cell<usize>>, Vec<Span>);

impl Buffer {
    fn new(blocks: &[Vec<u8>], is_scattered: bool) -> Self {
        let mut starts = vec![0];
        blocks
            .iter()
            .for_each(|it| starts.push(starts[starts.len() - 1] + it.len()));
        Self {
            bytes: blocks.concat().into(),
            starts,
            is_scattered,
        }
    }

    fn whole(&self) -> Span {
        span(&mut self.bytes.borrow_mut())
    }

    fn view(&self) -> View<'_> {
        let block = |ends: &[usize]| span(&mut self.bytes.borrow_mut()[ends[0]..ends[1]]);
        let spans = Vec::from_iter(self.starts.windows(2).map(block));
        View(self, vec![Cell::new(0); self.starts.len()], spans)
    }
}

impl View<'_> {
    fn blocks(&self, is_even: bool) -> Blocks<'_> {
        match is_even && !self.0.is_scattered && self.0.starts.len() > 1 {
            true => Blocks::Even {
                first: self.span(0).unwrap(),
                stride: self.len(0),
            },
            false if !self.0.is_scattered => Blocks::Spans(&self.2),
            false => Blocks::Other(self),
        }
    }

    fn advance(&self, block: usize, offset: usize, len: usize) -> std::ops::Range<usize> {
        assert!(offset + len <= self.len(block));
        assert!([self.1[block].replace(offset + len), 0].contains(&offset));
        self.0.starts[block] + offset..self.0.starts[block] + offset + len
    }
}

impl Layout for View<'_> {
    fn len(&self, block: usize) -> usize {
        self.0.starts[block + 1] - self.0.starts[block]
    }

    fn span(&self, block: usize) -> Option<Span> {
        let range = self.0.starts[block]..self.0.starts[block + 1];
        (!self.0.is_scattered || block % 3 == 2)
            .then(|| span(&mut self.0.bytes.borrow_mut()[range]))
    }

    fn pack(&self, block: usize, offset: usize, into: &mut [u8]) {
        into.copy_from_slice(&self.0.bytes.borrow()[self.advance(block, offset, into.len())]);
    }

    fn unpack(&self, block: usize, offset: usize, from: &[u8]) {
        self.0.bytes.borrow_mut()[self.advance(block, offset, from.len())].copy_from_slice(from);
    }
}

thread_local! {
    /// Every block is a window on this.
    static NOISE: Vec<u8> = {
        let mut noise = vec![0; 6 << 20];
        Rng::with_seed(1).fill(&mut noise);
        noise
    };
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub kind: Kind,
    /// That of a block, or the longest where they differ.
    pub len: usize,
    pub root: usize,
    pub commutes: bool,
    pub is_in_place: bool,
    /// Whether members may use scattered layouts.
    pub has_layouts: bool,
    /// Costs are counted without the answers, which take far longer to work out.
    pub is_checked: bool,
    pub seed: u64,
}

/// Each member has edges to itself, to the next one twice, and to one further on.
const EDGES: [usize; 4] = [0, 1, 1, 5];

pub fn edges(rank: usize, size: usize) -> [Vec<Edge>; 2] {
    [true, false].map(|is_outgoing| {
        Vec::from_iter(EDGES.iter().enumerate().map(|(at, distance)| {
            let distance = if is_outgoing {
                *distance
            } else {
                size - distance % size
            };
            Edge::new((rank + distance) % size, at, at as u32)
        }))
    })
}

impl Case {
    pub fn new(kind: Kind, len: usize) -> Self {
        Self {
            kind,
            len,
            root: 0,
            commutes: true,
            is_in_place: false,
            has_layouts: false,
            is_checked: true,
            seed: 0,
        }
    }

    /// No member has much more than `budget` bytes to handle.
    pub fn random(rng: &mut Rng, size: usize, budget: usize) -> Self {
        let kind = KINDS[rng.usize(..KINDS.len())];
        let longest = match kind {
            Kind::Bcast => budget * 2,
            _ => budget / size,
        };
        let len = longest >> rng.u32(..=longest.ilog2());
        Self {
            root: rng.usize(..size),
            commutes: rng.u8(..3) > 0,
            is_in_place: rng.u8(..3) == 0,
            has_layouts: true,
            seed: rng.u64(..),
            ..Self::new(kind, rng.usize(len.div_ceil(2)..=len))
        }
    }

    fn rng(self, from: usize, to: usize) -> Rng {
        Rng::with_seed(self.seed ^ ((from << 32 | to) as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15))
    }

    fn is_even(self) -> bool {
        use Kind::*;
        !matches!(
            self.kind,
            ReduceScatter | Gatherv | Scatterv | Allgatherv | Alltoallv | NeighborAlltoallv
        )
    }

    /// The length of a block that those two numbers name.
    fn len_of(self, first: usize, second: usize) -> usize {
        let mut rng = self.rng(first.min(second), first.max(second) + 1);
        match rng.u8(..4) {
            _ if self.is_even() => self.len,
            0 => 0,
            1 => rng.usize(..=self.len / 16),
            _ => rng.usize(..=self.len),
        }
    }

    fn data(self, from: usize, to: usize, len: usize) -> Vec<u8> {
        let start = self.rng(from, to).usize(..1 << 20);
        NOISE.with(|noise| noise[start..start + len].to_vec())
    }

    pub fn take_turn(self, comm: &Comm<'_>, rank: usize, lane: Lane) -> Turn {
        match self.kind.is_among_neighbours() && lane == Lane::Blocking {
            true => comm.teams[rank].next_turn(lane),
            false => comm.teams[rank].take_turn(lane),
        }
    }

    /// Panics if the call ends well with a wrong answer.
    pub async fn perform(
        self,
        comm: &Comm<'_>,
        rank: usize,
        turn: Turn,
        edges: &[Vec<Edge>; 2],
    ) -> Result<(), Failure> {
        use Kind::*;
        if (Reduce as u8..=Exscan as u8).contains(&(self.kind as u8)) {
            return self.reduce(comm, rank, turn).await;
        }
        let (size, root, is_root) = (comm.teams.len(), self.root, rank == self.root);
        let block = |from, to| self.data(from, to, self.len_of(from, to));
        let each = |make: &dyn Fn(usize) -> Vec<u8>| Vec::from_iter((0..size).map(make));
        let (sent, expected) = match self.kind {
            Bcast => (vec![], vec![block(root, root)]),
            Gather | Gatherv if is_root => (vec![block(rank, root)], each(&|it| block(it, root))),
            Gather | Gatherv => (vec![block(rank, root)], vec![]),
            Scatter | Scatterv if is_root => (each(&|it| block(root, it)), vec![block(root, rank)]),
            Scatter | Scatterv => (vec![], vec![block(root, rank)]),
            Allgather | Allgatherv => (vec![block(rank, 0)], each(&|it| block(it, 0))),
            Alltoall | Alltoallv => (each(&|it| block(rank, it)), each(&|it| block(it, rank))),
            NeighborAlltoallv => {
                let source = |at: usize| (rank + size - EDGES[at] % size) % size;
                let blocks = |from: &dyn Fn(usize) -> usize| {
                    Vec::from_iter((0..EDGES.len()).map(|at| block(from(at), at)))
                };
                (blocks(&|_| rank), blocks(&source))
            }
            _ => (vec![], vec![]),
        };
        let is_in_place = match self.kind {
            Barrier => false,
            Bcast => is_root,
            Allgather | Allgatherv | Alltoall | Alltoallv => self.is_in_place,
            kind => self.is_in_place && is_root && !kind.is_among_neighbours(),
        };
        let mut before = Vec::from_iter(expected.iter().map(|it| vec![0xEE; it.len()]));
        match self.kind {
            _ if !is_in_place => {}
            Alltoall | Alltoallv => before.clone_from(&sent),
            Bcast | Scatter | Scatterv => before.clone_from(&expected),
            _ => before[rank].clone_from(&expected[rank]),
        }
        let mut rng = self.rng(rank, usize::MAX >> 32);
        let buffers = [&sent, &before].map(|it| Buffer::new(it, self.has_layouts && rng.bool()));
        let views = [&buffers[0], &buffers[1], &buffers[1]].map(Buffer::view);
        let [from, into, again] = views.each_ref().map(|view| view.blocks(self.is_even()));
        let is_alltoall = matches!(self.kind, Alltoall | Alltoallv);
        let from = if is_in_place && is_alltoall {
            again
        } else {
            from
        };
        let task = Task {
            is_in_place,
            root: if self.kind.has_root() { root } else { 0 },
            edges: [&edges[0], &edges[1]],
            ..Task::new(self.kind, from, into)
        };
        comm.call(rank, turn, &task).await?;
        let is_right = [(&buffers[0], sent), (&buffers[1], expected)]
            .map(|(buffer, blocks)| *buffer.bytes.borrow() == blocks.concat());
        assert!(is_right == [true; 2], "rank {rank} of {size}: {self:?}");
        Ok(())
    }

    async fn reduce(self, comm: &Comm<'_>, rank: usize, turn: Turn) -> Result<(), Failure> {
        use Kind::*;
        let size = comm.teams.len();
        let sum = Kernel::new(Operator::Sum, Element::Scalar(Scalar::U64)).unwrap();
        let operation = Operation {
            kernel: self.commutes.then_some(sum),
            element_len: if self.commutes { 8 } else { MAP_LEN },
            commutes: self.commutes,
        };
        let (blocks, ours) = match self.kind {
            ReduceScatter | ReduceScatterBlock => (size, rank),
            _ => (1, 0),
        };
        let part = |from: usize, at: usize| {
            let len = self.len_of(at, 0).next_multiple_of(operation.element_len);
            self.data(from, at, len)
        };
        let input = Buffer::new(&Vec::from_iter((0..blocks).map(|at| part(rank, at))), false);
        let operands = match self.kind {
            Reduce if rank != self.root => 0,
            Scan => rank + 1,
            Exscan => rank,
            _ => size,
        };
        let view = input.view();
        let len = if self.kind == Reduce && operands == 0 {
            0
        } else {
            view.len(ours)
        };
        let mut apart = vec![0xEE; len];
        let output = match self.is_in_place {
            true => span(&mut input.bytes.borrow_mut()[..len]),
            false => span(&mut apart),
        };
        let from = match self.kind {
            ReduceScatter | ReduceScatterBlock => view.blocks(self.is_even()),
            _ => Blocks::single(input.whole()),
        };
        let task = Task {
            is_in_place: self.is_in_place,
            root: if self.kind == Reduce { self.root } else { 0 },
            operation,
            ..Task::new(self.kind, from, Blocks::single(output))
        };
        comm.call(rank, turn, &task).await?;
        let operands = (0..operands).rev().filter(|_| self.is_checked);
        let expected = operands
            .map(|from| part(from, ours))
            .reduce(|mut into, left| {
                match self.commutes {
                    true => sum.fold(&left, &mut into),
                    false => compose(&left, &mut into),
                }
                into
            });
        let is_right = expected.is_none_or(|it| it == crate::network::bytes(output));
        assert!(is_right, "rank {rank} of {size}: {self:?}");
        Ok(())
    }
}

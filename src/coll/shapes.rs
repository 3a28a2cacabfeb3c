//! The trees that members and hosts form, and the lengths in which data is cut.

use std::ops::Range;

use super::board::{BOUNCE_LEN, RING_LEN};
use super::buffers::LINE;
use super::topology::Topology;

/// Up to this many members all read each other's posts. More form a tree of this radix.
pub const FLAT: usize = 16;
/// Reading this much takes about as long as one more wait for a post.
pub const WORTH_A_ROUND: usize = 8 << 10;
/// The most that a member posts in one round, so that the next round's finds room too.
pub const ROUND_LEN: usize = RING_LEN / 2;
/// The usual length of a long post. Its reader finds it still in the cache.
pub const POST_LEN: usize = BOUNCE_LEN;
/// The same for one that also crosses the network, where a longer message saves a handshake.
pub const CHUNK_LEN: usize = RING_LEN / 8;

/// The length of a fragment in a stream of `len` bytes. There are several, so that the writer and
/// the reader work at once, but none so short that its stamp costs much.
#[inline(always)]
pub fn fragment_len(len: usize, topology: &Topology) -> usize {
    let len = match topology.has_long_fragments {
        true => (len / 2).clamp(32 << 10, POST_LEN),
        false => (len / 8).clamp(4 << 10, 32 << 10),
    };
    len.next_multiple_of(LINE)
}

/// The least length from `len` up that is whole elements, and whole lines if they fit those.
#[inline(always)]
pub fn whole(len: usize, element_len: usize) -> usize {
    match element_len.is_power_of_two() && element_len <= LINE {
        true => len.next_multiple_of(LINE),
        false => len.next_multiple_of(element_len),
    }
}

/// The ranges in which `len` bytes are cut. No bytes make one empty range.
#[inline(always)]
pub fn cuts(len: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    let after = move |start: usize| start..len.min(start + step);
    std::iter::successors(Some(after(0)), move |last| {
        (last.end < len).then(|| after(last.end))
    })
}

/// A node is a place in a tree whose every subtree is a range of places, with its top first. So
/// an operation that does not commute can go up it, and gathered blocks stay in order.
#[derive(Clone, Copy)]
pub struct Node {
    pub parent: Option<usize>,
    pub place: usize,
    /// Of its subtree.
    pub end: usize,
    /// The distance between its children, and their number.
    pub step: usize,
    pub children: usize,
}

impl Node {
    #[inline(always)]
    pub fn new(place: usize, size: usize, radix: usize) -> Self {
        match (size <= radix + 1, place) {
            (true, 0) => Self::with(None, 0..size, 1, size - 1),
            (true, _) => Self::with(Some(0), place..place + 1, 1, 0),
            (false, _) => Self::in_deep_tree(place, size, radix),
        }
    }

    #[inline(always)]
    fn with(parent: Option<usize>, subtree: Range<usize>, step: usize, children: usize) -> Self {
        Self {
            parent,
            place: subtree.start,
            end: subtree.end,
            step,
            children,
        }
    }

    fn in_deep_tree(place: usize, size: usize, radix: usize) -> Self {
        let (mut parent, mut subtree) = (None, 0..size);
        loop {
            let (top, below) = (subtree.start, subtree.len() - 1);
            let step = below.div_ceil(radix).max(1);
            if top == place {
                return Self::with(parent, subtree, step, below.div_ceil(step));
            }
            let child = top + 1 + (place - top - 1) / step * step;
            (parent, subtree) = (Some(top), child..subtree.end.min(child + step));
        }
    }

    /// The children's subtrees.
    #[inline(always)]
    pub fn subtrees(self) -> impl DoubleEndedIterator<Item = Range<usize>> {
        (0..self.children).map(move |child| {
            let start = self.place + 1 + child * self.step;
            start..self.end.min(start + self.step)
        })
    }
}

/// A place in a binomial tree, in which a message reaches all places in the fewest flights.
#[derive(Clone, Copy)]
pub struct Binomial {
    pub place: usize,
    pub size: usize,
}

impl Binomial {
    pub fn parent(self) -> Option<usize> {
        (self.place > 0).then(|| self.place & (self.place - 1))
    }

    pub fn subtree(self) -> Range<usize> {
        match self.place {
            0 => 0..self.size,
            place => place..self.size.min(place + (1 << place.trailing_zeros())),
        }
    }

    /// The children's subtrees, the largest first.
    pub fn subtrees(self) -> impl Iterator<Item = Range<usize>> {
        let bits = self.subtree().len().next_power_of_two().ilog2();
        (0..bits).rev().map(move |bit| {
            let place = self.place + (1 << bit);
            Self { place, ..self }.subtree()
        })
    }
}

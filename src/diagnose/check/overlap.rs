//! Finds the buffers that share memory.

use std::collections::BTreeMap;
use std::ops::Range;

/// `Extents` holds ranges of addresses, each with a name, and finds those that a range meets.
///
/// They are sorted by the power of two of their length first, so that one long range does not make
/// every search a long one.
#[derive(Default)]
pub struct Extents {
    /// From the power, the start and the name to the end.
    ends: BTreeMap<(u32, usize, usize), usize>,
    /// A bit for each power that has been used.
    powers: u64,
}

impl Extents {
    pub fn insert(&mut self, range: Range<usize>, name: usize) {
        if let Some(power) = range.len().checked_ilog2() {
            self.powers |= 1 << power;
            self.ends.insert((power, range.start, name), range.end);
        }
    }

    pub fn remove(&mut self, range: Range<usize>, name: usize) {
        if let Some(power) = range.len().checked_ilog2() {
            self.ends.remove(&(power, range.start, name));
        }
        if self.ends.is_empty() {
            self.powers = 0;
        }
    }

    pub fn meeting(&self, range: Range<usize>) -> impl Iterator<Item = usize> + '_ {
        let Range { start, end } = range;
        let mut left = if start < end { self.powers } else { 0 };
        let powers = std::iter::from_fn(move || {
            let power = (left != 0).then(|| left.trailing_zeros());
            left &= left.wrapping_sub(1);
            power
        });
        let near = powers.flat_map(move |power| {
            let first = start.saturating_sub((1_usize << power).saturating_mul(2));
            self.ends.range((power, first, 0)..(power, end, 0))
        });
        near.filter_map(move |(&(.., name), &end)| (end > start).then_some(name))
    }
}

/// Whether a block of the one shares a byte with a block of the other. They may be in any order.
pub fn blocks_meet(one: &[Range<usize>], other: &[Range<usize>]) -> bool {
    let sides = [one, other].into_iter().enumerate();
    let blocks = sides.flat_map(|(side, blocks)| blocks.iter().map(move |it| (it, side)));
    let mut blocks = Vec::from_iter(blocks.filter(|(block, _)| !block.is_empty()));
    blocks.sort_by_key(|(block, _)| block.start);
    let mut ends = [0; 2];
    blocks.into_iter().any(|(block, side)| {
        ends[side] = ends[side].max(block.end);
        block.start < ends[1 - side]
    })
}

//! Shares out the room where payload too long for a cell waits to be read.
//!
//! All destinations fill the sender's staging area one block at a time, and a block is used again
//! once each has read its part. Absent peers may pin all of it, so each link also has a small
//! reserve that only its own peer can fill.

use std::collections::VecDeque;

use super::layout::{FRAGMENT_LEN, GRANULE};

const BLOCK: usize = GRANULE;
/// Pinned blocks looked at for one record, which bounds the cost of a send.
const BLOCKS_PER_SEARCH: usize = 3;

/// The staging area's view of the links, which it knows by number.
pub trait Destinations {
    /// The position in the link's ring just after its last staged record.
    fn staged_until(&self, link: usize) -> u64;
    fn has_read(&mut self, link: usize, position: u64) -> bool;
}

/// The sender's record of which parts of its staging area are free.
pub struct StagingArea {
    /// The unused part of the current block, as offsets in the area.
    cursor: usize,
    end: usize,
    /// Counts the blocks opened, from 1.
    turn: u64,
    current: Option<Block>,
    /// Oldest first.
    filled: VecDeque<Block>,
    /// Where the search goes on while the oldest stays pinned.
    search: usize,
}

struct Block {
    start: usize,
    /// Each link that has payload here, and the position that it must read to.
    pins: Vec<(usize, u64)>,
}

/// The turn of the block in which a link was last entered.
#[derive(Default)]
pub struct StagingTurn(u64);

impl StagingArea {
    pub fn new(len: usize) -> Self {
        let block = |index| Block {
            start: index * BLOCK,
            pins: Vec::with_capacity(4),
        };
        Self {
            cursor: 0,
            end: 0,
            turn: 1,
            current: None,
            filled: (0..len / BLOCK).map(block).collect(),
            search: 0,
        }
    }

    /// The offset of `len` bytes, if the current block has them and knows this link.
    #[inline(always)]
    pub fn take(&mut self, turn: &StagingTurn, len: usize) -> Option<usize> {
        let offset = self.cursor;
        (turn.0 == self.turn && offset + len <= self.end).then(|| {
            self.cursor += len.next_multiple_of(64);
            offset
        })
    }

    /// Returns the turn with which `take` will succeed, unless all is pinned.
    pub fn make_room(
        &mut self,
        link: usize,
        len: usize,
        links: &mut impl Destinations,
    ) -> Option<StagingTurn> {
        if self.cursor + len > self.end {
            self.close_block(links);
            let block = self.find_free(links)?;
            (self.cursor, self.end) = (block.start, block.start + BLOCK);
            self.current = Some(block);
        }
        self.current.as_mut()?.pins.push((link, 0));
        Some(StagingTurn(self.turn))
    }

    fn close_block(&mut self, links: &impl Destinations) {
        if let Some(mut block) = self.current.take() {
            for (link, position) in &mut block.pins {
                *position = links.staged_until(*link);
            }
            self.filled.push_back(block);
            (self.turn, self.cursor, self.end) = (self.turn + 1, 0, 0);
        }
    }

    fn find_free(&mut self, links: &mut impl Destinations) -> Option<Block> {
        for attempt in 0..BLOCKS_PER_SEARCH {
            self.search = (self.search + attempt.min(1)) % self.filled.len();
            let index = if attempt == 0 { 0 } else { self.search };
            let pins = &mut self.filled[index].pins;
            while (pins.pop_if(|&mut (link, position)| links.has_read(link, position))).is_some() {}
            if pins.is_empty() {
                return self.filled.remove(index);
            }
        }
        None
    }

    /// Call when a link has gone, as its number may be used again.
    pub fn forget(&mut self, link: usize) {
        for block in self.filled.iter_mut().chain(&mut self.current) {
            block.pins.retain(|&(pinner, _)| pinner != link);
        }
    }
}

/// A link's reserve. Its two halves take turns, so that one is filled while the other is read.
#[derive(Default)]
pub struct Reserve {
    half: usize,
    used: usize,
    /// By half: the ring's position just after its last record.
    read_by: [u64; 2],
}

impl Reserve {
    /// The offset of `len` bytes for the record at `position`, given what has been `consumed`.
    pub fn take(&mut self, len: usize, position: u64, consumed: u64) -> Option<usize> {
        if self.read_by.iter().all(|&end| end <= consumed) {
            // Starting again keeps the pages that are ever touched few.
            (self.half, self.used) = (0, 0);
        } else if self.used + len > FRAGMENT_LEN {
            if self.read_by[1 - self.half] > consumed {
                return None;
            }
            (self.half, self.used) = (1 - self.half, 0);
        }
        let offset = self.half * FRAGMENT_LEN + self.used;
        self.used += len.next_multiple_of(64);
        self.read_by[self.half] = position + 1;
        Some(offset)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Destination {
        turn: StagingTurn,
        reserve: Reserve,
        /// For each record, whether it is in the reserve, and its span.
        unread: VecDeque<(bool, usize, usize)>,
        consumed: u64,
        staged_until: u64,
    }

    struct Readers(Vec<Destination>, usize);

    impl Destinations for Readers {
        fn staged_until(&self, link: usize) -> u64 {
            self.0[link].staged_until
        }

        fn has_read(&mut self, link: usize, position: u64) -> bool {
            self.1 += usize::from(position > self.0[link].consumed);
            position <= self.0[link].consumed
        }
    }

    fn send(
        staging: &mut StagingArea,
        all: &mut Readers,
        to: usize,
        len: usize,
    ) -> Option<(bool, usize)> {
        let staged = staging.take(&all.0[to].turn, len).or_else(|| {
            all.0[to].turn = staging.make_room(to, len, all)?;
            staging.take(&all.0[to].turn, len)
        });
        let link = &mut all.0[to];
        let position = link.consumed + link.unread.len() as u64;
        let Some(offset) = staged else {
            return Some((true, link.reserve.take(len, position, link.consumed)?));
        };
        link.staged_until = position + 1;
        Some((false, offset))
    }

    #[test]
    fn unread_payload_is_never_overwritten_and_a_reader_is_never_starved() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (ranks, size) = ([2, 5, 130][rng.usize(..3)], rng.usize(4..=32) * BLOCK);
            let (mut staging, stalled) = (StagingArea::new(size), rng.usize(..ranks));
            let mut all = Readers((0..ranks).map(|_| Destination::default()).collect(), 0);
            for _ in 0..2000 {
                let (to, len) = (rng.usize(..ranks), rng.usize(1..=FRAGMENT_LEN));
                if to >= stalled && rng.u8(..4) == 0 {
                    let link = &mut all.0[to];
                    let count = rng.usize(..=link.unread.len());
                    link.consumed += link.unread.drain(..count).count() as u64;
                }
                all.1 = 0;
                let sent = send(&mut staging, &mut all, to, len);
                assert!(all.1 <= BLOCKS_PER_SEARCH, "seed {seed}");
                let Some((is_reserve, offset)) = sent else {
                    assert!(all.0[to].unread.len() >= 2, "seed {seed}");
                    continue;
                };
                for (owner, link) in all.0.iter().enumerate() {
                    for &(is_other_reserve, start, end) in &link.unread {
                        let is_apart = is_other_reserve != is_reserve || is_reserve && owner != to;
                        assert!(
                            is_apart || end <= offset || offset + len <= start,
                            "seed {seed}"
                        );
                    }
                }
                assert!(offset + len <= if is_reserve { 2 * FRAGMENT_LEN } else { size });
                all.0[to]
                    .unread
                    .push_back((is_reserve, offset, offset + len));
            }
        }
    }

    #[test]
    fn a_reader_that_keeps_up_beside_an_absent_one_leaves_its_reserve_untouched() {
        let mut staging = StagingArea::new(8 * BLOCK);
        let mut all = Readers(vec![Destination::default(), Destination::default()], 0);
        send(&mut staging, &mut all, 1, 100);
        for _ in 0..200 {
            let (is_reserve, _) = send(&mut staging, &mut all, 0, 10_000).unwrap();
            assert!(!is_reserve);
            all.0[0].consumed += 1;
        }
    }
}

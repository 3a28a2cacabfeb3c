//! Shares out the sender's staging area, where payload too long for a cell waits to be read.
//!
//! All destinations fill one block at a time, and each pins the blocks that it has yet to read.
//! While much is pinned, a destination may pin just one, so a stalled one cannot starve the rest.

use std::collections::VecDeque;

use crate::copy;

pub const BLOCK: usize = 64 << 10;

/// A record's place in one of its receiver's rings.
#[derive(Clone, Copy)]
pub enum Mark {
    Inbox(u64),
    FastBox(u64),
}

/// The blocks that one destination has yet to read, oldest first, with its last record in each.
#[derive(Default)]
pub struct Pins {
    older: VecDeque<(u32, Mark)>,
    /// The newest is kept apart, where the fast path finds it.
    newest: Option<u32>,
    pub last_record: Option<Mark>,
}

pub struct Staging {
    current: u32,
    /// The unused part of the current block, as offsets in the area.
    cursor: usize,
    end: usize,
    /// How many destinations pin each block that has ever been used.
    pinned_by: Vec<u32>,
    free: VecDeque<u32>,
    /// Blocks used in turn. The rest are a reserve, and take no memory until they are needed.
    rotation: usize,
    blocks: usize,
}

/// How many blocks to use in turn.
///
/// On AMD processors, lines that have left the reader's own caches are the quickest to write again,
/// which favours a long rotation. On a Xeon it must fit the core's own cache. Many ranks would
/// rather have the memory, and those that share a core would rather keep its cache.
pub fn rotation(local_ranks: usize, is_oversubscribed: bool) -> usize {
    let fewest_sharers = match (is_oversubscribed, copy::is_amd()) {
        (true, _) => 128,
        (false, true) => 16,
        (false, false) => 64,
    };
    (32 << 20) / local_ranks.clamp(fewest_sharers, 128) / BLOCK
}

impl Staging {
    pub fn new(local_ranks: usize, rotation: usize) -> Self {
        Self {
            current: 0,
            cursor: 0,
            end: BLOCK,
            pinned_by: vec![0],
            free: VecDeque::new(),
            rotation,
            blocks: rotation + local_ranks + 32,
        }
    }

    pub fn size(&self) -> usize {
        self.blocks * BLOCK
    }

    /// Where `len` bytes can go, if there is room in a block that is already pinned.
    #[inline(always)]
    pub fn peek(&self, pins: &Pins, len: usize) -> Option<usize> {
        (pins.newest == Some(self.current) && self.cursor + len <= self.end).then_some(self.cursor)
    }

    /// Uses up the space that `peek` offered.
    #[inline(always)]
    pub fn advance(&mut self, len: usize) {
        self.cursor += len.next_multiple_of(64);
    }

    /// Tries to make `peek` succeed. Only if `is_pressed` does it dip into the reserve.
    pub fn make_room(&mut self, pins: &mut Pins, len: usize, is_pressed: bool) -> bool {
        let needs_block = self.cursor + len > self.end;
        let in_use = self.pinned_by.len() - self.free.len() + usize::from(needs_block);
        let is_entitled = is_pressed && pins.is_empty();
        if in_use > self.rotation && !is_entitled || needs_block && !self.open_block() {
            return false;
        }
        if pins.newest != Some(self.current) {
            let last_record = pins.last_record.take();
            if let Some(block) = pins.newest.replace(self.current) {
                // No record went in if the ring was full. Position 0 is as good as read.
                pins.older
                    .push_back((block, last_record.unwrap_or(Mark::Inbox(0))));
            }
            self.pinned_by[self.current as usize] += 1;
        }
        true
    }

    fn open_block(&mut self) -> bool {
        let previous = self.current;
        if self.pinned_by[previous as usize] == 0 {
            self.free.push_back(previous);
        }
        let used = self.pinned_by.len();
        if used < self.rotation || self.free.is_empty() && used < self.blocks {
            self.pinned_by.push(0);
            self.free.push_front(used as u32);
        }
        let Some(block) = self.free.pop_front() else {
            return false;
        };
        self.current = block;
        self.cursor = block as usize * BLOCK;
        self.end = self.cursor + BLOCK;
        true
    }

    /// Unpins the blocks whose last record `is_read`.
    pub fn reclaim(&mut self, pins: &mut Pins, is_read: impl Fn(Mark) -> bool) {
        while let Some(&(block, mark)) = pins.older.front() {
            if !is_read(mark) {
                return;
            }
            pins.older.pop_front();
            self.unpin(block);
        }
        if pins.last_record.is_none_or(is_read)
            && let Some(block) = pins.newest.take()
        {
            pins.last_record = None;
            self.unpin(block);
        }
    }

    fn unpin(&mut self, block: u32) {
        self.pinned_by[block as usize] -= 1;
        if self.pinned_by[block as usize] == 0 && block != self.current {
            self.free.push_back(block);
        }
    }
}

impl Pins {
    pub fn is_empty(&self) -> bool {
        self.newest.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A ring, and the spans of its unread records.
    #[derive(Default)]
    struct Destination {
        pins: Pins,
        unread: VecDeque<(usize, usize)>,
        consumed: u64,
    }

    impl Destination {
        fn read(&mut self, count: usize) {
            self.consumed += self.unread.drain(..count).count() as u64;
        }

        fn write(&mut self, staging: &mut Staging, offset: usize, len: usize) {
            self.unread.push_back((offset, offset + len));
            self.pins.last_record = Some(Mark::FastBox(self.consumed + self.unread.len() as u64));
            staging.advance(len);
        }
    }

    fn find_room(
        staging: &mut Staging,
        all: &mut [Destination],
        to: usize,
        len: usize,
    ) -> Option<usize> {
        if staging.peek(&all[to].pins, len).is_none()
            && !staging.make_room(&mut all[to].pins, len, false)
        {
            for Destination { pins, consumed, .. } in all.iter_mut() {
                staging.reclaim(pins, |(Mark::FastBox(position) | Mark::Inbox(position))| {
                    position <= *consumed
                });
            }
            staging.make_room(&mut all[to].pins, len, true);
        }
        staging.peek(&all[to].pins, len)
    }

    #[test]
    fn unread_payload_is_never_overwritten_and_a_reader_is_never_starved() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let ranks = [2, 5, 130][rng.usize(..3)];
            let (mut staging, stalled) =
                (Staging::new(ranks, rng.usize(4..=32)), rng.usize(..ranks));
            let mut all: Vec<_> = (0..ranks).map(|_| Destination::default()).collect();
            for _ in 0..2000 {
                let (to, len) = (rng.usize(..ranks), rng.usize(1..BLOCK / 2));
                if to >= stalled && rng.u8(..4) == 0 {
                    let count = rng.usize(..=all[to].unread.len());
                    all[to].read(count);
                }
                let Some(offset) = find_room(&mut staging, &mut all, to, len) else {
                    assert!(!all[to].unread.is_empty(), "seed {seed}");
                    continue;
                };
                let mut unread = all.iter().flat_map(|destination| &destination.unread);
                let is_clear = unread.all(|&(start, end)| end <= offset || offset + len <= start);
                assert!(is_clear && offset + len <= staging.size(), "seed {seed}");
                // Otherwise the ring was full.
                if rng.u8(..8) > 0 {
                    all[to].write(&mut staging, offset, len);
                }
            }
        }
    }

    #[test]
    fn a_reader_that_keeps_up_leaves_the_reserve_untouched() {
        let (mut staging, mut all) = (Staging::new(2, 8), [Destination::default()]);
        for _ in 0..2 * staging.size() / 10_000 {
            let offset = find_room(&mut staging, &mut all, 0, 10_000).unwrap();
            assert!(offset < staging.rotation * BLOCK);
            all[0].write(&mut staging, offset, 10_000);
            all[0].read(1);
        }
    }
}

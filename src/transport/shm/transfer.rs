//! The two ends of a large contiguous transfer, and how both cut its payload.

use std::ops::Range;
use std::time::Instant;

use super::claim::{MOST_UNITS, Wish};
use super::layout::{CLAIM_SLOTS, FRAGMENT_LEN};
use crate::engine::TransferId;
use crate::region::Region;

pub const LARGEST: usize = MOST_UNITS as usize * FRAGMENT_LEN;
/// The most that one cross-process copy moves, and so the longest that it holds the caller's lock.
const LARGEST_CHUNK: usize = 512 << 10;

/// Numbers the transfers over one link. It names the slot, and the generation within that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(pub u64);

impl Ticket {
    pub fn slot(self) -> usize {
        self.0 as usize % CLAIM_SLOTS
    }

    pub fn generation(self) -> u64 {
        self.0 / CLAIM_SLOTS as u64
    }
}

/// One side's buffer.
#[derive(Clone, Copy)]
pub struct Buffer(pub Region);

impl Buffer {
    /// What one record carries. A small payload has small units, so that its two copies overlap.
    pub fn unit(self) -> usize {
        let eighth = (self.0.size() / 8).next_multiple_of(4 << 10);
        eighth.clamp(8 << 10, FRAGMENT_LEN)
    }

    pub fn units(self) -> u64 {
        self.0.size().div_ceil(self.unit()) as u64
    }

    /// The units of one cross-process copy. If `is_shared`, the other side gets some too.
    pub fn chunk(self, is_shared: bool) -> u64 {
        let len = if is_shared {
            self.0.size() / 4
        } else {
            usize::MAX
        };
        len.clamp(FRAGMENT_LEN, LARGEST_CHUNK).div_ceil(self.unit()) as u64
    }

    /// The offset of these units, and their bytes.
    pub fn part(self, units: &Range<u64>) -> (u64, Region) {
        let [start, end] = [units.start, units.end].map(|unit| unit as usize * self.unit());
        (start as u64, self.0.part(start, end - start))
    }
}

pub struct Incoming {
    pub id: TransferId,
    pub ticket: Ticket,
    pub into: Buffer,
    /// The address of the sender's buffer.
    pub from: u64,
    pub wish: Wish,
    /// Units that have come as records, or been pulled.
    pub arrived: u64,
}

pub struct Outgoing {
    pub id: TransferId,
    pub ticket: Ticket,
    pub from: Buffer,
    /// The receiver stopped reading, so the rest is pushed.
    pub is_pushed: bool,
}

/// Since when one direction of a link has had transfers, and no fragment has passed.
#[derive(Default)]
pub struct Stall(Option<Instant>);

impl Stall {
    /// Several times what a fragment takes.
    const PATIENCE_IN_MICROSECONDS: u128 = 25;

    #[inline]
    pub fn end(&mut self) {
        self.0 = None;
    }

    /// Call when no fragment can pass. Returns whether that has lasted long enough to act alone.
    pub fn is_long(&mut self) -> bool {
        let now = Instant::now();
        (now - *self.0.get_or_insert(now)).as_micros() >= Self::PATIENCE_IN_MICROSECONDS
    }
}

//! How both sides of a large contiguous transfer name it, and cut its payload.

use std::ops::Range;

use super::layout::{FRAGMENT_LEN, TRANSFER_SLOTS};
use super::slot::MOST_UNITS;
use crate::sys::region::Region;
use crate::transport::WorkerId;

pub const LARGEST: usize = MOST_UNITS as usize * FRAGMENT_LEN;
/// The most that one cross-process copy moves, and so the longest that it holds the caller's lock.
const LARGEST_CHUNK: usize = 512 << 10;

/// A transfer's number on its link. It names the slot, and the generation within that.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransferTicket(pub u64);

impl TransferTicket {
    pub fn slot(self) -> usize {
        self.0 as usize % TRANSFER_SLOTS
    }

    pub fn generation(self) -> u64 {
        self.0 / TRANSFER_SLOTS as u64
    }
}

/// One side's buffer, cut into units.
#[derive(Clone, Copy)]
pub struct TransferBuffer {
    pub region: Region,
    /// Whether units are counted from its end.
    is_mirrored: bool,
}

impl TransferBuffer {
    /// Of two processes, each starts at the same end whichever of them sends. So when data comes
    /// back, each finds the part that it copies in its own cache.
    pub fn new(region: Region, sender: WorkerId, receiver: WorkerId) -> Self {
        let is_mirrored = sender.0 > receiver.0;
        Self {
            region,
            is_mirrored,
        }
    }

    /// What one record carries. A small payload has small units, so that its two copies overlap.
    pub fn unit(self) -> usize {
        let eighth = (self.region.size() / 8).next_multiple_of(4 << 10);
        eighth.clamp(8 << 10, FRAGMENT_LEN)
    }

    pub fn units(self) -> u64 {
        self.region.size().div_ceil(self.unit()) as u64
    }

    /// The units of one cross-process copy. If `is_shared`, the other side gets some too.
    pub fn chunk(self, is_shared: bool) -> u64 {
        let len = if is_shared {
            self.region.size() / 4
        } else {
            usize::MAX
        };
        len.clamp(FRAGMENT_LEN, LARGEST_CHUNK).div_ceil(self.unit()) as u64
    }

    /// The offset of these units, and their bytes.
    pub fn part(self, units: &Range<u64>) -> (u64, Region) {
        let bounds = match self.is_mirrored && !units.is_empty() {
            true => [units.end, units.start].map(|unit| self.units().saturating_sub(unit)),
            false => [units.start, units.end],
        };
        let [start, end] = bounds.map(|unit| unit as usize * self.unit());
        (start as u64, self.region.part(start, end - start))
    }
}

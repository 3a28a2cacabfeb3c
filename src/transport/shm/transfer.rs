//! The two ends of a large contiguous transfer, and how both cut its payload.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::claim::{MOST_UNITS, Wish};
use super::layout::{CLAIM_SLOTS, FRAGMENT_LEN};
use crate::engine::TransferId;
use crate::sys::region::Region;
use crate::sys::sync::Presence;
use crate::transport::WorkerId;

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
pub struct Buffer {
    pub region: Region,
    /// Whether units are counted from its end.
    is_mirrored: bool,
}

impl Buffer {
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

/// A time in which one direction of a link has had transfers, and no fragment has passed.
#[derive(Default)]
pub struct Stall {
    since: Option<Instant>,
    /// The peer's heartbeat, and how long the stall had lasted when we read it.
    heartbeat: Option<(u32, Duration)>,
    is_peer_away: bool,
}

impl Stall {
    /// Several times what a fragment takes. Sooner than this we read none of the peer's lines.
    const GAP: Duration = Duration::from_micros(10);
    /// A peer that polls and serves others is waited for this long.
    const LONGEST: Duration = Duration::from_micros(400);

    #[inline]
    pub fn end(&mut self) {
        *self = Self::default();
    }

    /// Call when no fragment can pass. Returns whether to go on without the peer.
    pub fn extend(&mut self, peer: &Presence) -> bool {
        let now = Instant::now();
        let length = now - *self.since.get_or_insert(now);
        if length >= self.heartbeat.map_or(Duration::ZERO, |(_, at)| at) + Self::GAP {
            let heartbeat = peer.heartbeat();
            let before = self.heartbeat.replace((heartbeat, length));
            let is_still = before.is_some_and(|(before, _)| before == heartbeat);
            self.is_peer_away = is_still && !peer.is_engaged();
        }
        self.is_peer_away || length >= Self::LONGEST
    }

    /// Whether it is more than a gap between two fragments.
    pub fn is_long(&self) -> bool {
        self.heartbeat.is_some()
    }
}

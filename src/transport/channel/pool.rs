//! Shares out the library's send descriptors and bounce buffers among the peers on an adapter.
//!
//! The library spins when either runs out. It frees them at its own acknowledgement, which it does
//! not report, so a packet counts here until the peer's credit for it has come back.

use std::collections::VecDeque;

use crate::engine::PeerId;
use crate::transport::network::PoolSizes;

/// Once half of a pool is in use, a peer may hold this share of what is left. So peers that have
/// stopped take less and less, and leave room for the others.
const SHARES: u32 = 32;

/// What is free of the library's pools, and who may have the rest.
#[derive(Default)]
pub struct Pool {
    descriptors: Stock,
    buffers: Stock,
    /// Whether half of either is in use.
    is_low: bool,
    /// The peers that have some of it, the longest-standing first.
    holders: VecDeque<PeerId>,
}

#[derive(Default)]
struct Stock {
    free: u32,
    half: u32,
}

/// One peer's part of the pool.
#[derive(Default)]
pub struct Holding {
    descriptors: u32,
    /// At most this many, as credit does not say which packets it is for.
    buffers: u32,
    is_listed: bool,
}

impl Stock {
    /// Even the smallest has two of our largest packets.
    fn new(size: u32) -> Self {
        let free = size.max(8);
        Self {
            free,
            half: free / 2,
        }
    }

    fn admits(&self, held: u32, wanted: u32) -> bool {
        let is_fair = held == 0 || held + wanted <= self.free / SHARES || self.free >= self.half;
        wanted == 0 || (wanted <= self.free && is_fair)
    }
}

impl Pool {
    pub fn new(sizes: PoolSizes) -> Self {
        Self {
            descriptors: Stock::new(sizes.descriptors),
            buffers: Stock::new(sizes.buffers),
            is_low: false,
            holders: VecDeque::new(),
        }
    }

    /// Whether peers should be asked for the credit that they withhold.
    #[inline(always)]
    pub fn is_low(&self) -> bool {
        self.is_low
    }

    /// Whether a peer may have what a message of so many `packets` needs.
    pub fn admits(&self, its: &Holding, packets: u32, is_long: bool) -> bool {
        let buffers = if is_long { packets } else { 0 };
        self.descriptors.admits(its.descriptors, packets)
            && self.buffers.admits(its.buffers, buffers)
    }

    /// Takes that, which it may always while the pool is not low. Returns whether it now is.
    #[inline(always)]
    pub fn take(&mut self, peer: PeerId, its: &mut Holding, packets: u32, is_long: bool) -> bool {
        let buffers = if is_long { packets } else { 0 };
        self.descriptors.free -= packets;
        self.buffers.free -= buffers;
        its.descriptors += packets;
        its.buffers += buffers;
        self.note_change(peer, its);
        self.is_low
    }

    /// Notes that all but the last `packets` to `peer` have arrived.
    pub fn keep_only(&mut self, peer: PeerId, its: &mut Holding, packets: u32) {
        for (stock, held) in [
            (&mut self.descriptors, &mut its.descriptors),
            (&mut self.buffers, &mut its.buffers),
        ] {
            stock.free += held.saturating_sub(packets);
            *held = packets.min(*held);
        }
        self.note_change(peer, its);
    }

    /// The peer that has been listed longest. Give its holding to [`Holding::unlist`].
    pub fn next_holder(&mut self) -> Option<PeerId> {
        self.holders.pop_front()
    }

    #[inline(always)]
    fn note_change(&mut self, peer: PeerId, its: &mut Holding) {
        self.is_low = [&self.descriptors, &self.buffers]
            .iter()
            .any(|it| it.free < it.half);
        if !its.is_listed && its.descriptors > 0 {
            its.is_listed = true;
            self.holders.push_back(peer);
        }
    }
}

impl Holding {
    /// Its next packet or credit lists it again.
    pub fn unlist(&mut self) {
        self.is_listed = false;
    }
}

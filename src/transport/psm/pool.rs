//! Shares out the library's send descriptors and bounce buffers among the peers on an adapter.
//!
//! The library spins when either runs out. It frees them at its own acknowledgement, which it does
//! not report, so a packet counts here until the peer's credit for it has come back.

use std::collections::VecDeque;
use std::env;

use super::library::{Generation, SendPools};
use crate::engine::PeerId;

/// The libraries' defaults, which a small job keeps.
const DEFAULT: SendPools = SendPools {
    descriptors: 4096,
    buffers: 1024,
    immediate: 128,
};
/// About 14 MiB of them.
const MOST_DESCRIPTORS: u32 = 32_768;
const MOST_BUFFER_BYTES: u32 = 16 << 20;
/// Once half of a pool is in use, a peer may hold this share of what is left. So peers that have
/// stopped take less and less, and leave room for the others.
const SHARES: u32 = 32;

/// The pools to ask the library for. Each quiet peer withholds the credit for a few packets.
pub fn sizes(generation: &Generation, remote_ranks: u32) -> SendPools {
    let grown = |base: u32, each: u32, most: u32| {
        base.saturating_add(remote_ranks.saturating_mul(each))
            .min(most)
    };
    let most_buffers = MOST_BUFFER_BYTES / generation.mtu as u32;
    let [descriptors, buffers, immediate] = (generation.pool_variables).map(|name| {
        env::var(name)
            .ok()
            .and_then(|text| text.trim().parse().ok())
    });
    SendPools {
        descriptors: descriptors.unwrap_or(grown(DEFAULT.descriptors, 32, MOST_DESCRIPTORS)),
        buffers: buffers.unwrap_or(grown(DEFAULT.buffers, 8, most_buffers)),
        immediate: immediate.unwrap_or(DEFAULT.immediate),
    }
}

/// What is free of the library's pools, and who may have the rest.
pub struct Pool {
    descriptors: Stock,
    buffers: Stock,
    /// Whether half of either is in use.
    is_low: bool,
    /// The peers that have some of it, the longest-standing first.
    holders: VecDeque<PeerId>,
}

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
    /// A part is left for what is not counted: credit, and the library's own rendezvous.
    pub fn new(sizes: SendPools) -> Self {
        Self {
            descriptors: Stock::new(sizes.descriptors / 4 * 3),
            buffers: Stock::new(sizes.buffers / 8 * 7),
            is_low: false,
            holders: VecDeque::new(),
        }
    }

    /// Whether peers should be asked for the credit that they withhold.
    #[inline(always)]
    pub fn is_low(&self) -> bool {
        self.is_low
    }

    /// Takes what a message of so many `packets` needs, if `peer` may have it.
    #[inline(always)]
    pub fn take(&mut self, peer: PeerId, its: &mut Holding, packets: u32, is_long: bool) -> bool {
        let buffers = if is_long { packets } else { 0 };
        if self.is_low
            && !(self.descriptors.admits(its.descriptors, packets)
                && self.buffers.admits(its.buffers, buffers))
        {
            return false;
        }
        self.descriptors.free -= packets;
        self.buffers.free -= buffers;
        its.descriptors += packets;
        its.buffers += buffers;
        self.note_change(peer, its);
        true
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

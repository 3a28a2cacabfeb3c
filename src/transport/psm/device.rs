//! The limits of the library's two devices. A link follows those of the device that carries it,
//! and the code that sends and receives is the same for both.

use std::env;

use super::envelope::SEQUENCE_BITS;
use super::library::{Generation, INBOX_BYTES, SendPools};
use crate::transport::network::CreditTerms;

/// With its frame, a fragment fits one slot of PSM2's shm device and one Omni-Path packet.
pub const PACKET_SIZE: usize = 8104;

/// A flow allows 64 unacknowledged packets. The rest are kept for credit and for chunks.
const ADAPTER_WINDOW: u32 = 48;

/// The libraries' defaults, which a small job keeps.
const DEFAULT_POOLS: SendPools = SendPools {
    descriptors: 4096,
    buffers: 1024,
    immediate: 128,
};
/// About 14 MiB of them.
const MOST_DESCRIPTORS: u32 = 32_768;
const MOST_BUFFER_BYTES: u32 = 16 << 20;

/// On the shm device a rank has 1,024 short slots and 256 long ones for all its local peers. Every
/// message takes a short slot, and all but the smallest take long ones too.
const SHORT_SLOTS: u32 = 1024;
const LONG_SLOT_COST: u32 = 4;
const SHM_INLINE: usize = 24;
/// Short slots kept for each peer's credit and closing, and for its chunks.
const FOR_CREDIT: u32 = 8;
const FOR_CHUNKS: u32 = 2 * MOST_CHUNKS;
/// Leaves room for the largest packet, of four long slots, however much credit is being withheld.
/// Where peers are too many to have this much each, their chunks' slots go to their packets.
const ROOMY_SHM_WINDOW: u32 = 8 * LONG_SLOT_COST;

const _: () = assert!(SHORT_SLOTS <= 1 << SEQUENCE_BITS && PACKET_SIZE <= INBOX_BYTES);

/// What one of the library's devices allows a link.
#[derive(Clone, Copy, Debug)]
pub struct Device {
    pub terms: CreditTerms,
    /// The longest message that the blocking call sends without waiting for the peer.
    pub eager: u16,
    pub has_room_for_chunks: bool,
    pub chunking: Chunking,
}

impl Device {
    /// A message of up to `immediate` bytes needs no bounce buffer.
    pub fn adapter(generation: &Generation, immediate: u32) -> Self {
        Self {
            terms: CreditTerms {
                outgoing: ADAPTER_WINDOW,
                incoming: ADAPTER_WINDOW,
                // PSM pads a message to a whole cache line.
                inline: (immediate as usize / 64 * 64).clamp(8, generation.mtu),
                slot_bits: generation.mtu.ilog2(),
                slot_cost: 1,
                is_pooled: true,
            },
            eager: eager_limit(generation.adapter_rendezvous_variable),
            has_room_for_chunks: true,
            chunking: Chunking::Large,
        }
    }

    /// What up to 64 local peers may send together fits the receiver's slots. More could fill
    /// them with a packet each.
    pub fn shm(generation: &Generation, local_ranks: u32) -> Self {
        let local_peers = local_ranks.saturating_sub(1).max(1);
        let share = (SHORT_SLOTS / local_peers).saturating_sub(FOR_CREDIT);
        let has_room_for_chunks = share >= ROOMY_SHM_WINDOW + FOR_CHUNKS;
        let window = match has_room_for_chunks {
            true => share - FOR_CHUNKS,
            false => share.max(LONG_SLOT_COST),
        };
        Self {
            terms: CreditTerms {
                outgoing: window,
                incoming: window,
                inline: SHM_INLINE,
                slot_bits: generation.mtu.ilog2(),
                slot_cost: LONG_SLOT_COST,
                is_pooled: false,
            },
            eager: eager_limit(generation.shm_rendezvous_variable),
            has_room_for_chunks,
            chunking: match generation.shm_reads_sender {
                true => Chunking::Large,
                false => Chunking::Staged,
            },
        }
    }
}

/// The pools to ask the library for. Each quiet peer withholds the credit for a few packets.
pub fn send_pools(generation: &Generation, remote_ranks: u32) -> SendPools {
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
        descriptors: descriptors.unwrap_or(grown(DEFAULT_POOLS.descriptors, 32, MOST_DESCRIPTORS)),
        buffers: buffers.unwrap_or(grown(DEFAULT_POOLS.buffers, 8, most_buffers)),
        immediate: immediate.unwrap_or(DEFAULT_POOLS.immediate),
    }
}

/// The libraries' own thresholds are far above a packet, unless the user has lowered them.
fn eager_limit(rendezvous_variable: &str) -> u16 {
    let threshold = env::var(rendezvous_variable).ok();
    let threshold = threshold.and_then(|threshold| threshold.parse().ok());
    threshold.unwrap_or(PACKET_SIZE).min(PACKET_SIZE) as u16
}

/// The library sends less than this eagerly, into slots that credit would not account for.
pub const SMALLEST_TRANSFER: usize = 16 << 10;

/// How many chunks may be announced to one peer at once.
pub const MOST_CHUNKS: u32 = 8;
/// PSM has this many small staging slots.
pub const CHUNK_ROOM: usize = 16;
const STAGING_SLOT: usize = 8128;
/// Two chunks of this length can be on their way at once.
const HALF_ROOM: usize = CHUNK_ROOM / 2 * STAGING_SLOT;

/// How a transfer is cut up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chunking {
    /// Lengths have 32 bits, and one cross-process copy stops short of 2 GiB.
    Large,
    /// PSM's shm device stages a chunk in the receiver's queue, and spins while that is full. It
    /// has 4 MiB for chunks from 1 MiB up, and just under 128 KiB for the others.
    Staged,
}

impl Chunking {
    pub fn next_len(self, remaining: usize) -> usize {
        let len = match (self, remaining) {
            (Self::Large, _) => 1 << 30,
            (Self::Staged, 0x10_0000..) => 1 << 20,
            (Self::Staged, size) if size <= 2 * HALF_ROOM => size,
            (Self::Staged, _) => HALF_ROOM,
        };
        remaining.min(len)
    }

    /// How much of [`CHUNK_ROOM`] a staged chunk takes. One of 1 MiB takes one of four large slots.
    pub fn staging_slots(len: usize) -> usize {
        match len {
            0x10_0000.. => CHUNK_ROOM / 4,
            _ => len.div_ceil(STAGING_SLOT),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::library::{Calls, Psm};
    use super::*;

    #[test]
    fn local_peers_together_fit_the_queue() {
        for peers in 1..=64 {
            let device = Device::shm(Psm::GENERATION, peers + 1);
            let uncounted = FOR_CREDIT + FOR_CHUNKS * u32::from(device.has_room_for_chunks);
            let dearest = device.terms.incoming.max(device.terms.cost(PACKET_SIZE));
            let short = device.terms.incoming.max(dearest / LONG_SLOT_COST);
            assert!(peers * (short + uncounted) <= SHORT_SLOTS, "{peers}");
            assert!(peers * (dearest / LONG_SLOT_COST) <= 256, "{peers}");
        }
    }

    #[test]
    fn staged_chunks_fit_the_room_and_are_cut_only_if_they_must_be() {
        for (mut remaining, expected) in [
            (SMALLEST_TRANSFER, &[SMALLEST_TRANSFER][..]),
            (64 << 10, &[64 << 10]),
            (2 * HALF_ROOM + 1, &[HALF_ROOM, HALF_ROOM + 1]),
            ((1 << 20) + 100_000, &[1 << 20, 100_000]),
        ] {
            for &len in expected {
                assert_eq!(Chunking::Staged.next_len(remaining), len);
                assert!(Chunking::staging_slots(len) <= CHUNK_ROOM);
                remaining -= len;
            }
            assert_eq!(remaining, 0);
        }
    }
}

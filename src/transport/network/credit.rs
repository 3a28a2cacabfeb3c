//! How a fabric describes queues that its library would block on, so that the channel avoids them.

/// The room in the library's queues between two ranks, and what a message takes of it.
#[derive(Clone, Copy, Debug)]
pub struct CreditTerms {
    /// The window that the peer gives us, and the one that we give it.
    pub outgoing: u32,
    pub incoming: u32,
    /// A message of up to `inline` bytes costs 1. A longer one costs `slot_cost` for each slot of
    /// `1 << slot_bits` bytes.
    pub inline: usize,
    pub slot_bits: u32,
    pub slot_cost: u32,
    /// Whether messages also stay in the sender's pools until they have been read. Each slot takes
    /// a descriptor, and a buffer too unless the message is inline.
    pub is_pooled: bool,
}

/// How much of the library's send pools packets may use, for all peers together.
#[derive(Clone, Copy, Debug, Default)]
pub struct PoolSizes {
    pub descriptors: u32,
    pub buffers: u32,
}

/// A receiver's word on how much it has taken out of the library.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credit {
    /// The cost of all messages received so far. It wraps.
    pub consumed: u32,
    /// Whether the giver wants its own credit back at once.
    pub asks: bool,
}

impl CreditTerms {
    #[inline(always)]
    pub fn cost(&self, len: usize) -> u32 {
        match len <= self.inline {
            true => 1,
            false => (((len - 1) >> self.slot_bits) as u32 + 1) * self.slot_cost,
        }
    }
}

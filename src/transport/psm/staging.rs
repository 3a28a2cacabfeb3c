//! Paces the receives of chunks that PSM's shm device stages in the receiver's queue.
//!
//! Once a chunk is matched, its sender spins until there are slots for all of it. So the receiver
//! posts only as many as its slots hold. The sender can then announce more in advance, and each
//! starts as soon as an earlier one has landed.

use std::collections::VecDeque;

use super::device::{CHUNK_ROOM, Chunking};
use crate::transport::network::{Chunk, Token};

/// One peer's chunks that wait to be posted, in the order in which it sends them.
#[derive(Default)]
pub struct Staging {
    waiting: VecDeque<Chunk>,
    /// The slots that those which are posted may fill.
    taken: usize,
}

impl Staging {
    pub fn push(&mut self, chunk: Chunk) {
        self.waiting.push_back(chunk);
    }

    /// The next chunk to post, if there are slots for it, and how many it takes.
    pub fn pop(&mut self) -> Option<(Chunk, usize)> {
        let slots = Chunking::staging_slots(self.waiting.front()?.region.size());
        if self.taken + slots > CHUNK_ROOM {
            return None;
        }
        self.taken += slots;
        Some((self.waiting.pop_front()?, slots))
    }

    pub fn release(&mut self, slots: usize) {
        self.taken -= slots;
    }

    /// Returns whether it was still waiting.
    pub fn withdraw(&mut self, token: Token) -> bool {
        let place = self.waiting.iter().position(|chunk| chunk.token == token);
        place.and_then(|place| self.waiting.remove(place)).is_some()
    }
}

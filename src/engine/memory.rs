//! Keeps the memory really in use near the budget's figures, and gives back what lies idle.

use std::time::Duration;

use super::arrival::{Arrival, Body, Place};
use super::credit::cost;
use super::receive::repoint;
use super::store::{OutOfMemory, Span};
use super::{Client, Engine, PeerId};

/// Memory that has been unused for this long goes back to the system.
const IDLE: Duration = Duration::from_secs(1);

/// Less than this is not worth the cost of growing again.
const WORTH_FREEING: usize = 256 << 10;

/// Left for the program when memory runs short.
const MARGIN: usize = 16 << 20;

/// What the engine knows of the system's free memory, and of when its own was last used.
#[derive(Default)]
pub struct Memory {
    /// The system has been seen to have room for holding this much.
    proven: usize,
    /// Whether it had too little when last asked.
    pub is_short: bool,
    /// When the queue, and the store, were last seen to be well filled.
    queue_used_at: Duration,
    store_used_at: Duration,
    tables_shrunk_at: Duration,
}

impl<C: Client> Engine<C> {
    /// Call several times a second, with the time since any fixed moment. Call `flush` next.
    pub fn upkeep(&mut self, now: Duration) {
        self.relieve_all();
        self.store.expire(now, IDLE);
        if self.store.mapped_bytes() > 4 * WORTH_FREEING {
            // The program may since have taken what was free.
            self.memory.proven = 0;
        }
        let vacant = self.unexpected.vacant_bytes();
        if vacant < WORTH_FREEING.max(self.unexpected.footprint() / 2) {
            self.memory.queue_used_at = now;
        } else if now >= self.memory.queue_used_at + IDLE {
            self.compact_queue();
        }
        if self.store.scattered_bytes() < WORTH_FREEING.max(self.counters.held_bytes) {
            self.memory.store_used_at = now;
        } else if now >= self.memory.store_used_at + IDLE {
            self.memory.store_used_at = now;
            self.compact_store();
            self.store.trim(usize::MAX);
        }
        if now >= self.memory.tables_shrunk_at + IDLE {
            self.memory.tables_shrunk_at = now;
            self.shrink_tables();
        }
    }

    /// Prepares to promise a peer `bytes` more. Returns false if the system could not honour that,
    /// in which case its sends must wait.
    pub(super) fn make_room(&mut self, peer: PeerId, bytes: usize) -> bool {
        self.reclaim(bytes);
        let held = self.budget.held();
        // Most peers never spend their credit, so it counts only as far as a flood is under way.
        let others = self.budget.outstanding().min(held);
        let growth = self.peer(peer).account.unspent() + bytes + others;
        // The queue's table grows by doubling.
        let needed = growth + 2 * self.unexpected.footprint().min(held) + MARGIN.min(held);
        if held + needed > self.memory.proven {
            let mut attempts = [2 * needed, needed].into_iter();
            let found = attempts.find(|&bytes| self.store.could_grow_by(bytes));
            self.memory.proven = held + found.unwrap_or(0);
        }
        self.memory.is_short = held + needed > self.memory.proven;
        !self.memory.is_short
    }

    /// What earlier messages left behind may not suit the next ones, and must not add to them.
    fn reclaim(&mut self, bytes: usize) {
        let limit = self.budget.limit();
        let expected = self.budget.outstanding() + bytes;
        let excess = |Self {
                          store, unexpected, ..
                      }: &Self| {
            // A search may index the queue at any time, which its entries have paid for.
            let indexed = unexpected.len() * cost(0) + unexpected.vacant_bytes();
            let total = store.mapped_bytes() + unexpected.footprint().max(indexed) + expected;
            total.saturating_sub(limit + limit / 32)
        };
        if excess(self) == 0 {
            return;
        }
        self.store.trim(excess(self));
        if excess(self) > 0 && self.unexpected.vacant_bytes() > limit / 64 {
            self.compact_queue();
        }
        if excess(self) > 0 && self.store.scattered_bytes() > limit / 32 {
            self.compact_store();
            self.store.trim(excess(self));
        }
    }

    /// Takes room for a message that credit, or `has_room_for`, has allowed.
    #[inline]
    pub(super) fn allocate(&mut self, len: usize) -> Span {
        self.count_held(len);
        match self.store.allocate(len) {
            Ok(span) => span,
            Err(OutOfMemory) => crate::sys::heap::out_of_memory(),
        }
    }

    #[inline]
    pub(super) fn free(&mut self, span: Span, len: usize) {
        self.store.free(span, len);
        self.release_held(len);
    }

    #[inline]
    pub(super) fn count_held(&mut self, len: usize) {
        self.budget.hold(len);
        self.counters.held_bytes += len;
        self.counters.held_peak = self.counters.held_peak.max(self.counters.held_bytes);
    }

    #[inline]
    pub(super) fn release_held(&mut self, len: usize) {
        self.counters.held_bytes -= len;
        self.budget.release(len);
    }

    #[cold]
    fn compact_queue(&mut self) {
        self.unexpected.compact(|handle, arrival| {
            repoint(
                &mut self.peers,
                &mut self.sends,
                arrival,
                Place::Unexpected(handle),
            );
        });
        self.by_number = None;
        self.relist_starved();
    }

    #[cold]
    fn compact_store(&mut self) {
        let mut repack = |arrival: &mut Arrival| {
            if let Body::Buffered(span) = &mut arrival.body {
                self.store.repack(span, arrival.len);
            }
        };
        (self.claimed.iter_mut()).for_each(|(_, (_, arrival))| repack(arrival));
        self.unexpected.for_each_mut(repack);
    }

    /// Shrinks the tables of requests, if a burst has left them large and empty.
    fn shrink_tables(&mut self) {
        const LARGE: usize = 1 << 15;
        self.posted.shrink_if_empty(LARGE);
        if !self.has_unfinished() && self.sends.capacity() + self.receives.capacity() > LARGE {
            self.sends.shrink_to_fit();
            self.receives.shrink_to_fit();
            self.tasks.shrink_to_fit();
            for peer in &mut self.peers {
                peer.envelopes.shrink_to_fit();
                peer.streams.shrink_to_fit();
                peer.notices.shrink_to_fit();
                peer.unsettled.waiting.shrink_to_fit();
            }
        }
    }
}

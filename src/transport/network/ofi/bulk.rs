//! Direct transfers: tagged messages from one user's buffer into another's.
//!
//! A transfer is cut into chunks that the provider can carry, with consecutive tags. The first
//! tag is the ticket, and is random, so that only the peer who was told it can fill the buffer.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

use slab::Slab;

use super::Task;
use super::endpoint::{Endpoint, Outcome, Refusal, Verb};
use super::sys::fi_addr_t;
use crate::engine::{Listener, Moved, PeerId, TransferId};
use crate::region::Region;

pub struct Transfers {
    open: Slab<Transfer>,
    /// The transfers that have chunks still to post.
    waiting: VecDeque<usize>,
    /// Those that the provider will never give back, and that have been ended all the same.
    written_off: usize,
    /// Those that are over, but that the listener has not heard of.
    ended: Vec<Transfer>,
    /// Peers that a transfer has failed with, and the error. The owner takes them.
    pub broken: Vec<(PeerId, i32)>,
    receives_left: usize,
    tag_mask: u64,
    tickets: (RandomState, u64),
}

/// One end of a transfer. Both ends have the same length and `chunk_size`.
#[derive(Clone, Copy)]
pub struct Plan {
    pub peer: PeerId,
    pub id: TransferId,
    pub buffer: Region,
    pub chunk_size: usize,
}

#[derive(Clone, Copy)]
struct Transfer {
    plan: Plan,
    /// `None` for a receive.
    to: Option<fi_addr_t>,
    ticket: u64,
    next_chunk: usize,
    with_provider: usize,
    has_failed: bool,
    is_written_off: bool,
}

impl Transfers {
    /// `receives` is how many chunks may be awaited at once.
    pub fn new(receives: usize, tag_format: u64) -> Self {
        Self {
            open: Slab::new(),
            waiting: VecDeque::new(),
            written_off: 0,
            ended: Vec::new(),
            broken: Vec::new(),
            receives_left: receives,
            // One more bit is left clear for the chunks to count in.
            tag_mask: u64::MAX >> (tag_format.leading_zeros() % u64::BITS) >> 1,
            tickets: (RandomState::new(), 0),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.open.len() == self.written_off && self.ended.is_empty()
    }

    pub fn is_sending_to(&self, is_wanted: impl Fn(PeerId) -> bool) -> bool {
        (self.open.iter())
            .any(|(_, transfer)| transfer.to.is_some() && is_wanted(transfer.plan.peer))
    }

    pub fn receive(&mut self, plan: Plan, endpoint: &mut Endpoint<Task>) -> Option<u64> {
        self.receives_left = self.receives_left.checked_sub(plan.chunks())?;
        self.tickets.1 += 1;
        let ticket = self.tickets.0.hash_one(self.tickets.1) & self.tag_mask;
        let key = self.open.insert(Transfer::new(plan, None, ticket));
        let is_posted = self.open[key].post(key, endpoint).is_ok();
        if !is_posted && self.open[key].with_provider == 0 {
            self.receives_left += plan.chunks();
            self.open.remove(key);
            return None;
        }
        if !is_posted {
            self.waiting.push_back(key);
        }
        Some(ticket)
    }

    pub fn send(&mut self, plan: Plan, to: fi_addr_t, ticket: u64, endpoint: &mut Endpoint<Task>) {
        let key = self
            .open
            .insert(Transfer::new(plan, Some(to), ticket & self.tag_mask));
        self.advance(key, endpoint);
    }

    /// Ends a send that cannot start.
    pub fn refuse(&mut self, plan: Plan, to: fi_addr_t) {
        self.ended.push(Transfer {
            has_failed: true,
            ..Transfer::new(plan, Some(to), 0)
        });
    }

    pub fn completed(&mut self, key: usize, len: usize, outcome: Outcome) {
        let transfer = &mut self.open[key];
        transfer.with_provider -= 1;
        let error = match outcome {
            Ok(received) if transfer.to.is_none() && received != len => Some(libc::EMSGSIZE),
            outcome => outcome.err(),
        };
        transfer.has_failed |= error.is_some();
        self.broken
            .extend(error.map(|error| (transfer.plan.peer, error)));
        self.end_if_over(key);
    }

    /// Posts what was refused before, and reports the transfers that have ended.
    #[inline]
    pub fn poll(&mut self, endpoint: &mut Endpoint<Task>, listener: &mut dyn Listener) {
        for _ in 0..self.waiting.len() {
            if let Some(key) = self.waiting.pop_front() {
                self.advance(key, endpoint);
            }
        }
        for Transfer {
            plan,
            to,
            has_failed,
            ..
        } in self.ended.drain(..)
        {
            let moved = if has_failed {
                Moved::Failed
            } else {
                Moved::Whole
            };
            match to {
                Some(_) => listener.bulk_sent(plan.id, moved),
                None => listener.bulk_received(plan.id, moved),
            }
        }
    }

    /// Fails a lost peer's transfers. Each ends once the provider has let go of its buffer, or at
    /// once with `write_off`, which is the caller's word that nothing will touch it again.
    pub fn abandon(&mut self, peer: PeerId, write_off: bool, endpoint: &mut Endpoint<Task>) {
        let its = self
            .open
            .iter()
            .filter(|(_, transfer)| transfer.plan.peer == peer);
        for key in Vec::from_iter(its.map(|(key, _)| key)) {
            self.open[key].has_failed = true;
            if self.open[key].to.is_none() {
                endpoint.cancel(|task| matches!(task, Task::Chunk(of, _) if of == key));
            }
            if write_off {
                self.open[key].is_written_off = true;
                self.written_off += 1;
                self.ended.push(self.open[key]);
            }
            self.end_if_over(key);
        }
    }

    fn advance(&mut self, key: usize, endpoint: &mut Endpoint<Task>) {
        match self.open[key].post(key, endpoint) {
            Err(Refusal::Later) => return self.waiting.push_back(key),
            Err(Refusal::Error(error)) => {
                self.open[key].has_failed = true;
                self.broken.push((self.open[key].plan.peer, error));
            }
            Ok(()) => {}
        }
        self.end_if_over(key);
    }

    fn end_if_over(&mut self, key: usize) {
        let transfer = &self.open[key];
        let has_more = !transfer.has_failed && transfer.next_chunk < transfer.plan.chunks();
        if has_more || transfer.with_provider > 0 {
            return;
        }
        if transfer.to.is_none() {
            self.receives_left += transfer.plan.chunks();
        }
        if transfer.has_failed {
            self.waiting.retain(|&waiting| waiting != key);
        }
        match self.open.remove(key) {
            transfer if transfer.is_written_off => self.written_off -= 1,
            transfer => self.ended.push(transfer),
        }
    }
}

impl Plan {
    fn chunks(&self) -> usize {
        self.buffer.size().div_ceil(self.chunk_size).max(1)
    }
}

impl Transfer {
    fn new(plan: Plan, to: Option<fi_addr_t>, ticket: u64) -> Self {
        Self {
            plan,
            to,
            ticket,
            next_chunk: 0,
            with_provider: 0,
            has_failed: false,
            is_written_off: false,
        }
    }

    fn post(&mut self, key: usize, endpoint: &mut Endpoint<Task>) -> Result<(), Refusal> {
        let Plan {
            buffer, chunk_size, ..
        } = self.plan;
        while !self.has_failed && self.next_chunk < self.plan.chunks() {
            let chunk = buffer.part(self.next_chunk * chunk_size, chunk_size);
            let tag = self.ticket + self.next_chunk as u64;
            let verb = match self.to {
                Some(to) => Verb::SendTagged(to, tag),
                None => Verb::ReceiveTagged(tag),
            };
            // SAFETY: a region lasts until its transfer ends, which waits for every chunk.
            unsafe { endpoint.post(verb, chunk, Task::Chunk(key, chunk.size()))? };
            self.next_chunk += 1;
            self.with_provider += 1;
        }
        Ok(())
    }
}

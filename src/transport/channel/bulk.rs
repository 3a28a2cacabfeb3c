//! Direct transfers, from one user's buffer into another's.
//!
//! A transfer is cut into chunks with consecutive tags. The receiver posts as many as its fabric
//! takes, and its ticket gives their number and the first tag. Whatever either end cannot move in
//! place, the sender copies through packets, from that chunk to the end.
//!
//! If the fabric has no slot for even the first, the ticket says so, and the number follows later.

use std::collections::VecDeque;
use std::time::Duration;

use super::control::Control;
use super::link::{Cause, Clearance};
use super::transfer::{Fate, Posted, Side, Transfer};
use super::{Channel, State};
use crate::engine::{PeerId, TransferId};
use crate::sys::region::Region;
use crate::transport::network::{Chunk, FRAME_LEN, Fabric, Host, Refusal, Token};

/// A ticket has the first tag in its low bits, and the number of chunks above them.
const TAG_BITS: u32 = 47;
const DEFERRED: u64 = 1 << TAG_BITS;
const COUNT_SHIFT: u32 = 48;
/// Packets copied for one peer before the others, and polling, get a turn.
const COPIES_PER_TURN: usize = 16;

/// A receive waits for a slot until none has come free for this long. The peers that hold them
/// may be stopped.
const SLOT_PATIENCE: Duration = Duration::from_secs(1);

/// The receives that wait for the fabric to have room, oldest first, each with its ticket.
#[derive(Default)]
pub struct SlotQueue {
    waiting: VecDeque<(usize, u64)>,
    last_moved: Duration,
}

impl SlotQueue {
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }
}

impl<F: Fabric, H: Host> Channel<F, H> {
    pub(super) fn post_transfer(
        &mut self,
        peer: PeerId,
        id: TransferId,
        into: Region,
    ) -> Option<u64> {
        let state = &mut self.state;
        // The top bit is left clear for the chunks to count in.
        let tag_bits = state.abilities.tag_bits.min(TAG_BITS).checked_sub(1)?;
        if !state.links[peer].is_open() {
            return None;
        }
        let first_tag = state.next_tag & ((1 << tag_bits) - 1);
        let key = state.transfers.vacant_key();
        let posted = match self.slots.is_empty() {
            true => self.post_chunks(peer, key, into, first_tag),
            false => Err(Refusal::Again),
        };
        let (ticket, chunks) = match posted {
            Ok(chunks) => ((chunks.len() as u64) << COUNT_SHIFT | first_tag, chunks),
            Err(Refusal::Again) => {
                if self.slots.is_empty() {
                    self.slots.last_moved = self.timers.clock;
                }
                self.slots.waiting.push_back((key, DEFERRED | first_tag));
                self.state.has_chores = true;
                (DEFERRED | first_tag, Vec::new())
            }
            Err(_) => return None,
        };
        let tags = self.chunks_of(peer, into).count();
        self.state.next_tag = self.state.next_tag.wrapping_add(tags as u64);
        let held = chunks.len();
        let side = Side::Receive {
            chunks,
            // Nothing may be copied before the sender is cleared.
            copied_to: (held == 0).then_some(usize::MAX),
        };
        (self.state).add_transfer(Transfer::new(peer, id, into, ticket, side), held);
        Some(ticket)
    }

    /// The offset and length of each chunk, as far as a ticket can count.
    fn chunks_of(&self, peer: PeerId, whole: Region) -> impl Iterator<Item = (usize, usize)> {
        let at = move |offset: usize| {
            let rest = whole.size() - offset;
            (rest > 0).then(|| (offset, self.fabric.chunk_len(peer, rest)))
        };
        std::iter::successors(at(0), move |&(offset, len)| at(offset + len)).take(u16::MAX.into())
    }

    /// Posts as many as the fabric takes. It fails if that is none.
    fn post_chunks(
        &mut self,
        peer: PeerId,
        key: usize,
        into: Region,
        first_tag: u64,
    ) -> Result<Vec<Posted>, Refusal> {
        let fate = Fate::Awaited;
        let chunks = self.chunks_of(peer, into);
        let mut chunks = Vec::from_iter(chunks.map(|(offset, len)| Posted { offset, len, fate }));
        for number in 0..chunks.len() {
            let posted = self.fabric.post_chunk(Chunk {
                peer,
                tag: first_tag + number as u64,
                region: into.part(chunks[number].offset, chunks[number].len),
                token: Token::Chunk(peer, key as u32, number as u16),
            });
            match posted {
                Ok(()) => {}
                Err(refusal) if number == 0 => return Err(refusal),
                Err(_) => {
                    chunks.truncate(number);
                    break;
                }
            }
        }
        match chunks.is_empty() {
            true => Err(Refusal::CannotRegister),
            false => Ok(chunks),
        }
    }

    /// Posts the receives that have waited for a slot, and tells their senders.
    pub(super) fn fill_slots(&mut self) {
        let clock = self.timers.clock;
        let is_overdue = clock - self.slots.last_moved >= SLOT_PATIENCE;
        for _ in 0..self.slots.waiting.len() {
            let Some((key, ticket)) = self.slots.waiting.pop_front() else {
                break;
            };
            let transfer = self.state.transfers.get(key);
            let is_it = |it: &&Transfer| it.ticket == ticket && !it.is_send();
            let Some(&Transfer { peer, region, .. }) = transfer.filter(is_it) else {
                continue;
            };
            if !self.state.links[peer].is_open() {
                continue;
            }
            let posted = match self.post_chunks(peer, key, region, ticket & !DEFERRED) {
                Err(Refusal::Again) if !is_overdue => {
                    return self.slots.waiting.push_front((key, ticket));
                }
                Err(Refusal::Again) if self.state.holds_slot(peer) => {
                    self.slots.waiting.push_back((key, ticket));
                    continue;
                }
                posted => posted.unwrap_or_default(),
            };
            self.slots.last_moved = clock;
            let (transfer, chunks) = (&mut self.state.transfers[key], posted.len() as u16);
            transfer.held = posted.len();
            transfer.side = Side::Receive {
                chunks: posted,
                copied_to: None,
            };
            (self.state).send_control(peer, Control::Cleared { ticket, chunks });
        }
        self.slots.last_moved = clock;
    }

    /// Hands over the link's sends in order. Returns whether the fabric took anything.
    pub(super) fn send_transfers(&mut self, peer: PeerId) -> bool {
        let (mut has_moved, mut copies) = (false, 0);
        while let Some(&key) = self.state.links[peer].unsent.front() {
            let transfer = &mut self.state.transfers[key];
            let (region, ticket) = (transfer.region, transfer.ticket);
            let Side::Send {
                posted,
                offset,
                chunks,
                copied_from,
                lengths,
            } = &mut transfer.side
            else {
                unreachable!("only sends are queued");
            };
            let rest = region.part(*offset, usize::MAX);
            if rest.size() == 0 {
                self.state.links[peer].unsent.pop_front();
            } else if copied_from.is_none() && *chunks < *posted {
                let len = self.fabric.chunk_len(peer, rest.size());
                let chunk = Chunk {
                    peer,
                    tag: (ticket & ((1 << TAG_BITS) - 1)) + u64::from(*chunks),
                    region: rest.part(0, len),
                    token: Token::Chunk(peer, key as u32, *chunks),
                };
                match self.fabric.send_chunk(chunk) {
                    Ok(()) => {
                        (*offset, *chunks) = (*offset + len, *chunks + 1);
                        lengths.push(len);
                        transfer.held += 1;
                        self.state.links[peer].note_rendezvous();
                        has_moved = true;
                    }
                    Err(Refusal::CannotRegister) => *copied_from = Some(*offset),
                    Err(Refusal::Again) => {
                        self.state.make_blocked(peer);
                        break;
                    }
                    Err(Refusal::Failed(fault)) => self.state.fail(peer, Cause::Library(fault)),
                }
            } else if !self.state.links[peer]
                .outbox
                .has_room(&self.state.abilities)
            {
                break;
            } else if copies == COPIES_PER_TURN {
                self.state.make_ready(peer);
                break;
            } else {
                let part = rest.part(0, self.state.abilities.packet_size - FRAME_LEN);
                let control = Control::Copied {
                    ticket,
                    offset: *offset as u64,
                };
                copied_from.get_or_insert(*offset);
                *offset += part.size();
                let ends = (part.size() == rest.size()).then_some(key);
                if ends.is_some() {
                    self.state.links[peer].unsent.pop_front();
                }
                let fill = |room: &mut [u8]| part.copy_to(room);
                (self.state).push_control(peer, control, part.size(), ends, fill);
                self.post_packets(peer);
                (has_moved, copies) = (true, copies + 1);
                // Others' records may have settled with it.
                self.state.make_ready(peer);
            }
        }
        has_moved
    }
}

impl State {
    /// Whether a receive from this peer is posted, so that the peer itself will free a slot.
    fn holds_slot(&self, peer: PeerId) -> bool {
        let mut transfers = self.links[peer]
            .transfers
            .iter()
            .map(|&it| &self.transfers[it]);
        transfers.any(|it| !it.is_send() && it.held > 0)
    }

    pub(super) fn queue_transfer(
        &mut self,
        peer: PeerId,
        id: TransferId,
        from: Region,
        ticket: u64,
    ) {
        let side = Side::Send {
            posted: 0,
            offset: 0,
            chunks: 0,
            copied_from: None,
            lengths: Vec::new(),
        };
        let key = self.add_transfer(Transfer::new(peer, id, from, ticket, side), 0);
        let link = &mut self.links[peer];
        if !link.is_open() || from.size() == 0 {
            link.changed.push(key);
            self.make_ready(peer);
        } else if ticket & DEFERRED == 0 {
            self.start_sending(key, (ticket >> COUNT_SHIFT) as u16);
        } else if let Some(Clearance::Given(chunks)) = link.clearances.remove(&ticket) {
            self.start_sending(key, chunks);
        } else {
            link.clearances.insert(ticket, Clearance::Awaited(key));
        }
    }

    /// The receiver has posted `chunks` for a deferred ticket, which we may not have seen yet.
    pub(super) fn note_cleared(&mut self, from: PeerId, ticket: u64, chunks: u16) {
        let link = &mut self.links[from];
        match link.clearances.remove(&ticket) {
            _ if !link.is_open() => {}
            Some(Clearance::Awaited(key)) => {
                self.start_sending(key, chunks);
                self.make_ready(from);
            }
            _ => _ = link.clearances.insert(ticket, Clearance::Given(chunks)),
        }
    }

    fn start_sending(&mut self, key: usize, chunks: u16) {
        let transfer = &mut self.transfers[key];
        if let Side::Send { posted, .. } = &mut transfer.side {
            *posted = chunks;
        }
        self.links[transfer.peer].unsent.push_back(key);
    }

    pub(super) fn receive_copied(&mut self, from: PeerId, ticket: u64, offset: u64, bytes: &[u8]) {
        let is_named = |&&key: &&usize| {
            let transfer = &self.transfers[key];
            transfer.ticket == ticket && !transfer.is_send()
        };
        let Some(&key) = self.links[from].transfers.iter().find(is_named) else {
            return self.fail_as_malformed(from);
        };
        let transfer = &mut self.transfers[key];
        let Side::Receive { chunks, copied_to } = &mut transfer.side else {
            unreachable!("it was found as a receive");
        };
        let offset = offset as usize;
        let part = transfer.region.part(offset, bytes.len());
        // Copying starts where a chunk does, or past the last, and never covers one that came.
        let is_clear = |chunk: &Posted| match chunk.offset >= offset {
            true => chunk.fate == Fate::Awaited,
            false => chunk.offset + chunk.len <= offset,
        };
        let is_expected = copied_to.map_or_else(|| chunks.iter().all(is_clear), |to| to == offset);
        if !is_expected || bytes.is_empty() || part.size() != bytes.len() {
            return self.fail_as_malformed(from);
        }
        if copied_to.replace(offset + bytes.len()).is_none() {
            transfer.cancel_from(offset, key, &mut self.to_cancel);
            self.has_chores = true;
        }
        part.copy_from(bytes);
        transfer.remaining -= bytes.len();
        self.links[from].changed.push(key);
    }
}

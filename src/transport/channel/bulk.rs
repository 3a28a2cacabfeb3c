//! Direct transfers, from one user's buffer into another's.
//!
//! A transfer is cut into chunks with consecutive tags. The receiver posts as many as its fabric
//! takes, and its ticket gives their number and the first tag. Whatever either end cannot move in
//! place, the sender copies through packets, from that chunk to the end.

use super::audit::Stall;
use super::control::Control;
use super::link::Cause;
use super::{Channel, State};
use crate::engine::{Listener, Moved, PeerId, TransferId};
use crate::sys::region::Region;
use crate::transport::Fault;
use crate::transport::network::FRAME_LEN;
use crate::transport::network::{Access, Host};
use crate::transport::network::{Chunk, Fabric, Refusal, Token};

/// A ticket has the first tag in its low bits, and the number of chunks above them.
const TAG_BITS: u32 = 47;
const COUNT_SHIFT: u32 = 48;
/// Packets copied for one peer before the others, and polling, get a turn.
const COPIES_PER_TURN: usize = 16;

/// One end of a direct transfer.
pub struct Transfer {
    pub peer: PeerId,
    id: TransferId,
    pub region: Region,
    ticket: u64,
    side: Side,
    /// How many chunks the fabric has.
    pub held: usize,
    /// Bytes not yet known to have moved.
    remaining: usize,
    /// Its place in its link's list.
    place: usize,
    /// Whether the listener has been told of its end without waiting for the fabric.
    is_written_off: bool,
    pub stall: Option<Stall>,
}

enum Side {
    Send {
        /// How far it has been handed over, in bytes and in chunks.
        offset: usize,
        chunks: u16,
        /// Where copying began.
        copied_from: Option<usize>,
        /// The length of each chunk.
        lengths: Vec<usize>,
    },
    Receive {
        chunks: Vec<Posted>,
        /// Where the next copied bytes belong, once there have been some.
        copied_to: Option<usize>,
    },
}

struct Posted {
    offset: usize,
    len: usize,
    fate: Fate,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Awaited,
    Cancelled,
    Returned,
}

impl Transfer {
    fn new(peer: PeerId, id: TransferId, region: Region, ticket: u64, side: Side) -> Self {
        Self {
            peer,
            id,
            region,
            ticket,
            side,
            held: 0,
            remaining: region.size(),
            place: 0,
            is_written_off: false,
            stall: None,
        }
    }

    pub fn is_send(&self) -> bool {
        matches!(self.side, Side::Send { .. })
    }

    pub fn access(&self) -> Access {
        match self.side {
            Side::Send { .. } => Access::Read,
            Side::Receive { .. } => Access::Write,
        }
    }

    pub fn note_copy_settled(&mut self) {
        if let Side::Send {
            copied_from: Some(start),
            ..
        } = self.side
        {
            self.remaining -= self.region.size() - start;
        }
    }

    /// Whether the fabric keeps the listener from having its buffer back.
    pub fn is_stuck(&self) -> bool {
        self.held > 0 && !self.is_written_off
    }

    /// Whether the fabric has chunks of it that wait for nothing but the wire.
    pub fn is_moving(&self) -> bool {
        self.held > 0
    }

    /// Withdraws the posted chunks from `offset` on.
    fn cancel_from(&mut self, offset: usize, key: usize, tokens: &mut Vec<Token>) {
        let Side::Receive { chunks, .. } = &mut self.side else {
            return;
        };
        for (number, chunk) in chunks.iter_mut().enumerate() {
            if chunk.offset >= offset && chunk.fate == Fate::Awaited {
                chunk.fate = Fate::Cancelled;
                tokens.push(Token::Chunk(self.peer, key as u32, number as u16));
            }
        }
    }

    fn tell(&self, listener: &mut dyn Listener) {
        let moved = match self.remaining {
            0 => Moved::Whole,
            _ => Moved::Failed,
        };
        match self.side {
            Side::Send { .. } => listener.bulk_sent(self.id, moved),
            Side::Receive { .. } => listener.bulk_received(self.id, moved),
        }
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
        let (mut chunks, mut offset) = (Vec::new(), 0);
        while offset < into.size() && chunks.len() < u16::MAX.into() {
            let len = self.fabric.chunk_len(peer, into.size() - offset);
            let chunk = Chunk {
                peer,
                tag: first_tag + chunks.len() as u64,
                region: into.part(offset, len),
                token: Token::Chunk(peer, key as u32, chunks.len() as u16),
            };
            if self.fabric.post_chunk(chunk).is_err() {
                break;
            }
            let fate = Fate::Awaited;
            chunks.push(Posted { offset, len, fate });
            offset += len;
        }
        let held = chunks.len();
        if held == 0 {
            return None;
        }
        state.next_tag = state.next_tag.wrapping_add(held as u64);
        let ticket = (held as u64) << COUNT_SHIFT | first_tag;
        let side = Side::Receive {
            chunks,
            copied_to: None,
        };
        state.add_transfer(Transfer {
            held,
            ..Transfer::new(peer, id, into, ticket, side)
        });
        Some(ticket)
    }

    /// Hands over the link's sends in order. Returns whether the fabric took anything.
    pub(super) fn send_transfers(&mut self, peer: PeerId) -> bool {
        let (mut has_moved, mut copies) = (false, 0);
        while let Some(&key) = self.state.links[peer].unsent.front() {
            let transfer = &mut self.state.transfers[key];
            let (region, ticket) = (transfer.region, transfer.ticket);
            let Side::Send {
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
            } else if copied_from.is_none() && u64::from(*chunks) < ticket >> COUNT_SHIFT {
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
    fn add_transfer(&mut self, transfer: Transfer) -> usize {
        let peer = transfer.peer;
        let place = self.links[peer].transfers.len();
        self.bytes_lent += transfer.region.size();
        let key = self.transfers.insert(Transfer { place, ..transfer });
        self.links[peer].transfers.push(key);
        self.use_link(peer);
        self.visit_later(peer);
        key
    }

    pub(super) fn queue_transfer(
        &mut self,
        peer: PeerId,
        id: TransferId,
        from: Region,
        ticket: u64,
    ) {
        let side = Side::Send {
            offset: 0,
            chunks: 0,
            copied_from: None,
            lengths: Vec::new(),
        };
        let key = self.add_transfer(Transfer::new(peer, id, from, ticket, side));
        let link = &mut self.links[peer];
        if link.is_open() && from.size() > 0 {
            link.unsent.push_back(key);
        } else {
            link.changed.push(key);
            self.make_ready(peer);
        }
    }

    pub(super) fn chunk_completed(&mut self, key: usize, number: u16, outcome: Result<(), Fault>) {
        let transfer = &mut self.transfers[key];
        let peer = transfer.peer;
        (transfer.held, transfer.stall) = (transfer.held - 1, None);
        self.links[peer].changed.push(key);
        let len = match &mut transfer.side {
            Side::Send { lengths, .. } => lengths[usize::from(number)],
            Side::Receive { chunks, .. } => {
                let chunk = &mut chunks[usize::from(number)];
                if std::mem::replace(&mut chunk.fate, Fate::Returned) == Fate::Cancelled {
                    return;
                }
                chunk.len
            }
        };
        match outcome {
            Ok(()) => {
                transfer.remaining -= len;
                if !transfer.is_send() {
                    self.links[peer].health.hear();
                }
            }
            Err(fault) => self.fail(peer, Cause::Library(fault)),
        }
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

    /// Reports the transfers that are over. One that failed waits for the loss that explains it.
    pub(super) fn end_transfers(&mut self, peer: PeerId, listener: &mut dyn Listener) -> bool {
        let link = &mut self.links[peer];
        let (is_lost, count) = (link.is_lost(), link.transfers.len());
        let is_over = |it: &Transfer| it.held == 0 && (is_lost || it.remaining == 0);
        for key in link.changed.drain(..) {
            let its = self.transfers.get(key).filter(|it| it.peer == peer);
            if !its.is_some_and(is_over) {
                continue;
            }
            let transfer = self.transfers.remove(key);
            self.bytes_lent -= transfer.region.size();
            link.transfers.swap_remove(transfer.place);
            if let Some(&moved) = link.transfers.get(transfer.place) {
                self.transfers[moved].place = transfer.place;
            }
            match transfer.is_written_off {
                true => self.written_off -= 1,
                false => transfer.tell(listener),
            }
        }
        link.transfers.len() < count
    }

    /// The tokens of a lost peer's posted chunks, which are to be cancelled.
    pub(super) fn withdraw_transfers(&mut self, peer: PeerId) -> Vec<Token> {
        let mut tokens = Vec::new();
        for &key in &self.links[peer].transfers {
            self.transfers[key].cancel_from(0, key, &mut tokens);
        }
        tokens
    }

    /// Ends a lost peer's transfers although the fabric has their tokens. The caller knows that
    /// nothing can touch their buffers.
    pub(super) fn write_off(&mut self, peer: PeerId, listener: &mut dyn Listener) {
        for &key in &self.links[peer].transfers {
            let transfer = &mut self.transfers[key];
            if transfer.is_stuck() {
                transfer.is_written_off = true;
                self.written_off += 1;
                transfer.tell(listener);
            }
        }
    }
}

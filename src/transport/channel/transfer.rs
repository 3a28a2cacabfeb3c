//! The buffers that the channel has been lent, and when each goes back.

use std::time::Duration;

use super::State;
use super::link::Cause;
use crate::engine::{Listener, Moved, PeerId, TransferId};
use crate::sys::region::Region;
use crate::transport::Fault;
use crate::transport::network::{Access, Token};

/// One end of a direct transfer.
pub struct Transfer {
    pub peer: PeerId,
    pub id: TransferId,
    pub region: Region,
    pub ticket: u64,
    pub side: Side,
    /// How many chunks the fabric has.
    pub held: usize,
    /// Bytes not yet known to have moved.
    pub remaining: usize,
    /// Its place in its link's list.
    place: usize,
    /// Whether the listener has been told of its end without waiting for the fabric.
    is_written_off: bool,
    pub stall: Option<Stall>,
}

/// What this end does in a transfer.
pub enum Side {
    Send {
        /// How many chunks the receiver has posted.
        posted: u16,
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
    Offer {
        is_exposed: bool,
        /// Whether it waits for a match, which may take any time.
        is_open: bool,
    },
}

/// A chunk that a receiver has given its fabric.
pub struct Posted {
    pub offset: usize,
    pub len: usize,
    pub fate: Fate,
}

/// What has become of a posted chunk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fate {
    Awaited,
    Cancelled,
    Returned,
}

/// For how long the fabric has held a transfer's chunks and completed none.
#[derive(Clone, Copy)]
pub struct Stall {
    /// The first round that began after it did.
    pub first_round: u32,
    pub rounds: u32,
    pub allowance: Duration,
}

impl Transfer {
    pub fn new(peer: PeerId, id: TransferId, region: Region, ticket: u64, side: Side) -> Self {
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
        !matches!(self.side, Side::Receive { .. })
    }

    pub fn access(&self) -> Access {
        match self.side {
            Side::Send { .. } | Side::Offer { .. } => Access::Read,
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
        self.held > 0 && !matches!(self.side, Side::Offer { is_open: true, .. })
    }

    /// Withdraws the posted chunks from `offset` on.
    pub fn cancel_from(&mut self, offset: usize, key: usize, tokens: &mut Vec<Token>) {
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
            Side::Offer { .. } => listener.offer_ended(self.id, moved),
        }
    }
}

impl State {
    /// `held` is the number of its chunks that the fabric has already.
    pub(super) fn add_transfer(&mut self, transfer: Transfer, held: usize) -> usize {
        let peer = transfer.peer;
        let place = self.links[peer].transfers.len();
        self.bytes_lent += transfer.region.size();
        self.bytes_started = self
            .bytes_lent
            .min(self.bytes_started + transfer.region.size());
        let key = self.transfers.insert(Transfer {
            place,
            held,
            ..transfer
        });
        self.links[peer].transfers.push(key);
        self.use_link(peer);
        self.visit_later(peer);
        key
    }

    pub(super) fn chunk_completed(&mut self, key: usize, number: u16, outcome: Result<(), Fault>) {
        self.close_offer(key);
        let transfer = &mut self.transfers[key];
        let peer = transfer.peer;
        (transfer.held, transfer.stall) = (transfer.held - 1, None);
        self.links[peer].changed.push(key);
        let len = match &mut transfer.side {
            Side::Send { lengths, .. } => lengths[usize::from(number)],
            Side::Offer { .. } => transfer.region.size(),
            Side::Receive { chunks, .. } => {
                let chunk = &mut chunks[usize::from(number)];
                if std::mem::replace(&mut chunk.fate, Fate::Returned) == Fate::Cancelled {
                    return;
                }
                chunk.len
            }
        };
        let link = &mut self.links[peer];
        if let Some(tail) = link.tail.as_mut().filter(|_| transfer.is_send()) {
            tail.rendezvous -= 1;
            if outcome.is_ok() {
                return tail.complete_chunk(key, len, link.outbox.next_number());
            }
        }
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

    /// Notes that a transfer, if it is an offer, no longer waits for a match.
    pub(super) fn close_offer(&mut self, key: usize) {
        let transfer = &mut self.transfers[key];
        if let Side::Offer { is_open, .. } = &mut transfer.side
            && std::mem::take(is_open)
        {
            self.links[transfer.peer].offers.retain(|&it| it != key);
            self.open_offers -= 1;
        }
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
        while let Some(&key) = self.links[peer].offers.last() {
            self.close_offer(key);
        }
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

//! The two verbs of a host: a member posts bytes for some readers, and each of them reads the post.
//!
//! The writer alone chooses the medium. Where its board has no room, it sends the post to each
//! reader as a message, and a reader that finds no stamp looks for one.

use super::board::{Address, Board, CellId, Receipt};
use super::buffers::{LINE, Scratch, Span};
use super::call::{Awaited, Call, Outcome};
use super::mail::{FLAG, IS_POST, LOW_BITS};
use super::team::{Failure, Lane};
use super::writer::{Origin, Readers, Refusal};

/// The slots between the first posts of two calls. It is odd, so that calls use the whole row.
const STRIDE: usize = 5;
/// A call with no more data than this need not wait for its readers, as a short message need not.
const LONGEST_BUFFERED: usize = 32 << 10;
/// A post in a message starts with its total, and has its payload this far in.
const PREFIX: usize = LINE / 2;

/// An audience says whether a post is for its reader alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    One,
    Shared,
}

/// A draft is the room for a post, which is to be filled and then published.
#[must_use]
pub struct Draft {
    pub room: Span,
    readers: Readers,
    total: usize,
    /// `None` if the room is a message's.
    address: Option<Address>,
}

/// A post is a member's bytes, which it keeps for us until this is dropped.
pub struct Post<'a> {
    pub bytes: Span,
    pub total: usize,
    keeper: Keeper<'a>,
}

enum Keeper<'a> {
    Board(&'a Board, Receipt<'a>),
    Message(&'a Call<'a>, Span),
}

impl Drop for Post<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.keeper {
            Keeper::Board(board, receipt) => {
                receipt.sign();
                // It may be asleep for want of room.
                board.presence().waiters.ring_unfenced();
            }
            Keeper::Message(call, scratch) => call.free_scratch(scratch),
        }
    }
}

impl Call<'_> {
    /// Tells the lanes apart, and each persistent request from the others.
    #[inline(always)]
    fn lane(&self) -> u32 {
        match self.turn.lane {
            Lane::Persistent => self.turn.number << 2 | Lane::Persistent as u32,
            lane => lane as u32,
        }
    }

    /// The cell and the name of this round's post, for that reader or for several.
    #[inline(always)]
    fn locate(&self, reader: Option<usize>) -> (CellId, u64) {
        let (label, round) = (self.label.get(), self.round());
        let number = label.number.wrapping_add(self.turn.starts);
        // A root leaves the row as it is, so that calls with changing roots touch few lines.
        let edge = match self.kind.is_among_neighbours() {
            true => label.detail as usize,
            false => 0,
        };
        let row = (self.team.id >> 48) as usize + self.lane() as usize * 7 + edge * 61;
        let slot = number as usize * STRIDE + round as usize + edge * 3;
        let cell = match reader {
            Some(reader) => CellId::pair(row + reader, slot),
            None => CellId::shared(row, slot),
        };
        let step = u64::from(number) << 32 | u64::from(round) << 8 | self.kind as u64;
        let call = u64::from(self.lane()) << 32 | u64::from(label.detail);
        let name = (self.team.id)
            .wrapping_add(step.wrapping_mul(0x9E37_79B9_7F4A_7C15))
            .wrapping_add(call.wrapping_mul(0xBF58_476D_1CE4_E5B9));
        (cell, name)
    }

    #[inline(always)]
    fn locate_for(&self, readers: Readers) -> (CellId, u64) {
        self.locate((!readers.is_shared).then_some(readers.range().start))
    }

    #[inline(always)]
    fn locate_ours(&self, audience: Audience) -> (CellId, u64) {
        self.locate((audience == Audience::One).then_some(self.topology().index))
    }

    fn post_tag(&self, is_shared: bool) -> u64 {
        let flag = if is_shared { FLAG } else { 0 };
        self.tag() | IS_POST | flag | u64::from(self.round()) & LOW_BITS
    }

    /// Every other member on the host.
    #[inline(always)]
    pub(super) fn everybody(&self) -> Readers {
        Readers::all(0..self.topology().width)
    }

    #[inline]
    fn reserve(&self, readers: Readers, len: usize, total: usize) -> Result<Draft, Refusal> {
        let origin = Origin {
            team: self.team.id,
            lane: self.lane(),
            writer: self.topology().index as u8,
            order: self.order.get(),
        };
        let mut writer = self.process.writer.borrow_mut();
        let writer = writer.as_mut().ok_or(Refusal::Full)?;
        let (address, room) = writer.reserve(self.locate_for(readers).0, readers, len, origin)?;
        Ok(Draft {
            room,
            readers,
            total,
            address: Some(address),
        })
    }

    /// Room for `len` bytes, as a part of a whole of `total`.
    #[inline(always)]
    pub(super) async fn draft(&self, readers: Readers, len: usize, total: usize) -> Outcome<Draft> {
        match self.reserve(readers, len, total) {
            Ok(draft) => Ok(draft),
            Err(_) => Box::pin(self.draft_slowly(readers, len, total)).await,
        }
    }

    async fn draft_slowly(&self, readers: Readers, len: usize, total: usize) -> Outcome<Draft> {
        let given_up = &self.process.given_up;
        let draft = self.until(|| {
            let (rank, order) = match self.reserve(readers, len, total) {
                Ok(draft) => return Ok(Some(draft)),
                Err(Refusal::Full) => return Ok(None),
                Err(Refusal::Behind { reader, order }) => {
                    (self.topology().local_rank(reader), order)
                }
            };
            if total > LONGEST_BUFFERED {
                return Err(Awaited::Room(rank));
            }
            if !self.is_patient.get() || order < given_up.get() {
                given_up.set(given_up.get().max(self.order.get()));
                return Ok(None);
            }
            Err(Awaited::RoomBriefly(rank))
        });
        if let Some(draft) = draft.await? {
            return Ok(draft);
        }
        // This bounds the memory in messages to one round's.
        if self.transfers().diverted_round != self.round() {
            self.diverted().await?;
            self.transfers().diverted_round = self.round();
        }
        let mut scratch = self.process.pool.borrow_mut().take(PREFIX + len);
        let room = scratch.span(PREFIX + len).at(PREFIX, len);
        self.transfers().diverted_scratch.push(scratch);
        Ok(Draft {
            room,
            readers,
            total,
            address: None,
        })
    }

    /// No other draft may have been made since this one.
    #[inline]
    pub(super) fn publish(&self, draft: Draft) {
        let (Some(address), Some(board)) = (draft.address, &self.process.board) else {
            return self.publish_by_mail(draft.readers, draft.room.len(), draft.total);
        };
        let (place, topology) = (self.locate_for(draft.readers), self.topology());
        board.publish(place, address, draft.room.len(), draft.total);
        for reader in draft.readers.range().filter(|&it| it != topology.index) {
            if let Some(board) = topology.board(reader) {
                board.presence().waiters.ring_unfenced();
            }
        }
        if let Some(writer) = &mut *self.process.writer.borrow_mut() {
            let (next, after) = (place.0.after(STRIDE), place.0.after(2 * STRIDE));
            writer.prepare(next, after, draft.readers, topology.index);
        }
        self.process.traffic.update(|mut traffic| {
            traffic.posts += 1;
            traffic.bytes += draft.room.len() as u64;
            traffic
        });
    }

    #[inline(never)]
    fn publish_by_mail(&self, readers: Readers, len: usize, total: usize) {
        let transfers = &mut *self.transfers();
        let mut scratch: Scratch = (transfers.diverted_scratch.pop()).expect("the draft's room");
        let message = scratch.span(PREFIX + len);
        let prefix = message.at(0, PREFIX).room();
        prefix.fill(0);
        prefix[..8].copy_from_slice(&(total as u64).to_le_bytes());
        let (tag, topology) = (self.post_tag(readers.is_shared), self.topology());
        let before = transfers.diverted.len();
        for reader in readers.range().filter(|&it| it != topology.index) {
            let rank = topology.local_rank(reader);
            let ticket = self.mail.send(rank, tag, message);
            self.process.count_message();
            transfers.diverted.extend(ticket.map(|it| (rank, it)));
        }
        match transfers.diverted.len() > before {
            true => transfers.diverted_scratch.push(scratch),
            false => self.process.pool.borrow_mut().give(scratch),
        }
    }

    /// Posts a copy, as a part of the call's total.
    #[inline(always)]
    pub(super) async fn post(&self, readers: Readers, bytes: Span) -> Outcome {
        let draft = self.draft(readers, bytes.len(), self.total.get()).await?;
        draft.room.copy_from(bytes);
        self.publish(draft);
        Ok(())
    }

    /// Lets the cache misses for several members' posts overlap.
    #[inline(always)]
    pub(super) fn prefetch(&self, writers: impl Iterator<Item = usize>, audience: Audience) {
        let (cell, topology) = (self.locate_ours(audience).0, self.topology());
        for board in writers.filter_map(|writer| topology.board(writer)) {
            board.prefetch_to_read(cell);
        }
    }

    #[inline]
    fn look(&self, writer: usize, audience: Audience, spins: u32) -> Option<Post<'_>> {
        let (place, topology) = (self.locate_ours(audience), self.topology());
        let (board, index) = (topology.board(writer)?, topology.index as u8);
        board.prefetch_to_sign(place.0, index);
        let mut spins = 0..spins;
        let (bytes, total, receipt) = loop {
            if let Some(found) = board.find(place, index) {
                break found;
            }
            spins.next()?;
            std::hint::spin_loop();
        };
        self.process.traffic.update(|mut traffic| {
            traffic.reads += 1;
            traffic.bytes += bytes.len() as u64;
            traffic
        });
        let keeper = Keeper::Board(board, receipt);
        Some(Post {
            bytes,
            total,
            keeper,
        })
    }

    /// This round's post by the member of that index, whatever its length.
    #[inline(always)]
    pub(super) async fn read_any(&self, writer: usize, audience: Audience) -> Outcome<Post<'_>> {
        match self.look(writer, audience, self.spins) {
            Some(post) => Ok(post),
            None => self.read_slowly(writer, audience).await,
        }
    }

    async fn read_slowly(&self, writer: usize, audience: Audience) -> Outcome<Post<'_>> {
        let rank = self.topology().local_rank(writer);
        let tag = self.post_tag(audience == Audience::Shared);
        // The board comes first, as a message with this tag may be from a later start.
        let found = self.until(|| match self.look(writer, audience, 0) {
            Some(post) => Ok(Ok(post)),
            None => (self.mail.probe(Some(rank), tag, !0).map(Err)).ok_or(Awaited::Data(rank)),
        });
        let len = match found.await? {
            Ok(post) => return Ok(post),
            Err(arrival) => arrival.len,
        };
        let message = self.scratch(len);
        (self.unchecked_arrival(self.expect_tag(rank, tag, !0, message))).await?;
        let total = message.bytes().first_chunk().ok_or(Failure::Length)?;
        Ok(Post {
            bytes: message.part(PREFIX..len),
            total: u64::from_le_bytes(*total) as usize,
            keeper: Keeper::Message(self, message),
        })
    }

    /// The same, for a post that must have this length, and the call's total.
    #[inline(always)]
    pub(super) async fn read(
        &self,
        writer: usize,
        audience: Audience,
        len: usize,
    ) -> Outcome<Post<'_>> {
        let post = self.read_any(writer, audience).await?;
        match (post.bytes.len(), post.total) == (len, self.total.get()) {
            true => Ok(post),
            false => Err(Failure::Length),
        }
    }

    /// Copies out a post that must be just as long.
    #[inline(always)]
    pub(super) async fn fetch(&self, writer: usize, audience: Audience, into: Span) -> Outcome {
        into.copy_from(self.read(writer, audience, into.len()).await?.bytes);
        Ok(())
    }
}

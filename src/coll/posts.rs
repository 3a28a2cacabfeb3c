//! The two verbs of a host: a member posts bytes for some readers, and each of them reads the post.
//!
//! The writer alone chooses the medium. Where its board has no room, it sends the post to each
//! reader as a message, and a reader that finds no stamp looks for one.

use std::mem;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::task::{Poll, ready};

use super::board::{Address, Board, INLINE, Receipt};
use super::bounce_cells::{Pair, Side};
use super::buffers::{LINE, Span};
use super::call::{Awaited, Call, Outcome};
use super::mail::{FLAG, IS_POST, LOW_BITS};
use super::team::Failure;
use super::writer::{Audience, Readers, Refusal, Writer};

/// A call with no more data than this need not wait for its readers, as a short message need not.
const LONGEST_BUFFERED: usize = 32 << 10;
/// A post in a message starts with its total, and has its payload this far in.
const PREFIX: usize = LINE / 2;
/// The calls whose posts a reader fetches early. Nearer ones may be just what the writer is at.
const CALLS_AHEAD: Range<usize> = 6..8;
/// Tells a round's two posts apart in the bounce cells.
const SHARED_NAME: u64 = 0x2545_F491_4F6C_DD1D;

/// A draft is the room for a post, which is to be filled and then published.
#[must_use]
pub struct Draft<'a> {
    pub room: Span,
    readers: Readers,
    total: usize,
    medium: Medium<'a>,
}

#[repr(usize)]
enum Medium<'a> {
    BounceCell(&'a Pair, Side),
    Row(Address),
    Message,
}

/// A post is a member's bytes, which it keeps for us until this is dropped.
// Whole words with no padding stay in registers. Copies through the stack stall on every move.
pub struct Post<'a> {
    pub bytes: Span,
    pub total: usize,
    call: &'a Call<'a>,
    /// Of the writer if there is a receipt, and otherwise a bounce cell's side, or `IN_MESSAGE`.
    index: usize,
    receipt: Option<&'a AtomicU32>,
    address: u64,
}

const IN_MESSAGE: usize = usize::MAX;

impl Drop for Post<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        let receipt = self.receipt.map(|word| Receipt(word, self.address));
        self.call
            .finish_reading(self.index, receipt, self.bytes.start());
    }
}

impl Call<'_> {
    #[inline(always)]
    fn bounced_name(&self, is_shared: bool) -> u64 {
        self.name.get() ^ if is_shared { SHARED_NAME } else { 0 }
    }

    /// Whether the call waits for a post that is still not on any board. Only a message or a
    /// failure could then move it.
    #[inline(always)]
    pub fn sees_no_new_post(&self) -> bool {
        // A post that is dropped counts as read.
        let find = |(it, audience)| self.find(usize::from(it), audience).map(mem::forget);
        self.watched.get().is_some_and(|it| find(it).is_none())
    }

    #[inline(never)]
    fn finish_reading(&self, index: usize, receipt: Option<Receipt<'_>>, payload: *mut u8) {
        match (receipt, self.pair) {
            (Some(receipt), _) => self.sign(index, receipt),
            (None, Some(pair)) if index != IN_MESSAGE => pair.note_read(Side(index)),
            (None, _) => self.free_scratch_at(payload.wrapping_sub(PREFIX)),
        }
    }

    #[inline(never)]
    fn sign(&self, writer: usize, receipt: Receipt<'_>) {
        let Some(board) = self.topology().board(writer) else {
            return;
        };
        if let (true, Some(ours)) = (receipt.place().is_bounce(), &self.process.writer) {
            ours.bounces.keep(board.owner(), receipt.place());
        }
        receipt.sign();
        // It may be asleep for want of room.
        board.presence().waiters.ring_unfenced();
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
    fn sole_reader(&self, readers: Readers) -> Option<&Board> {
        let topology = self.topology();
        let mut others = readers.range().filter(|&it| it != topology.index);
        topology.board(others.next().filter(|_| others.next().is_none())?)
    }

    #[inline(always)]
    fn draft_in_bounce_cell(
        &self,
        readers: Readers,
        len: usize,
        total: usize,
    ) -> Option<Draft<'_>> {
        let pair = self.pair.filter(|_| len <= INLINE)?;
        let side = pair.free_side(self.bounced_name(readers.is_shared))?;
        pair.note_draft(side);
        Some(Draft {
            room: pair.cell(side).payload(len),
            readers,
            total,
            medium: Medium::BounceCell(pair, side),
        })
    }

    #[inline(always)]
    fn reserve(&self, readers: Readers, len: usize, total: usize) -> Result<Draft<'_>, Refusal> {
        let writer = self.process.writer.as_ref().ok_or(Refusal::Full)?;
        let cell = self.cell(readers.is_shared, readers.range().start, 0);
        let (address, room) = writer.reserve(cell, readers, len, &self.origin, || {
            self.sole_reader(readers)
        })?;
        Ok(Draft {
            room,
            readers,
            total,
            medium: Medium::Row(address),
        })
    }

    #[inline(always)]
    pub(super) fn poll_draft(
        &self,
        readers: Readers,
        len: usize,
        total: usize,
    ) -> Poll<Outcome<Draft<'_>>> {
        if let Some(draft) = self.draft_in_bounce_cell(readers, len, total) {
            return Poll::Ready(Ok(draft));
        }
        Poll::Ready(Ok(match self.reserve(readers, len, total) {
            Ok(draft) => draft,
            Err(refusal) => Draft {
                room: ready!(self.room_in_message(refusal, len, total))?,
                readers,
                total,
                medium: Medium::Message,
            },
        }))
    }

    #[cold]
    fn room_in_message(&self, refusal: Refusal, len: usize, total: usize) -> Poll<Outcome<Span>> {
        if let Refusal::Behind { reader, order } = refusal {
            let (rank, given_up) = (self.topology().local_rank(reader), &self.process.given_up);
            if total > LONGEST_BUFFERED {
                return self.give_way(Awaited::Room(rank));
            }
            if self.is_patient.get() && order >= given_up.get() {
                return self.give_way(Awaited::RoomBriefly(rank));
            }
            given_up.set(given_up.get().max(self.origin.order.get()));
        }
        // This bounds the memory in messages to one round's.
        if self.transfers().diverted_round != self.round() {
            ready!(self.poll_diverted())?;
            self.transfers().diverted_round = self.round();
        }
        let mut scratch = self.process.pool.borrow_mut().take(PREFIX + len);
        let room = scratch.span(PREFIX + len).at(PREFIX, len);
        self.transfers().diverted_scratch.push(scratch);
        Poll::Ready(Ok(room))
    }

    /// No other draft may have been made since this one.
    #[inline(always)]
    pub(super) fn publish(&self, draft: Draft<'_>) {
        let (readers, len) = (draft.readers, draft.room.len());
        match (draft.medium, &self.process.writer) {
            (Medium::BounceCell(pair, side), _) => {
                let name = self.bounced_name(readers.is_shared);
                pair.cell(side).publish(name, len, draft.total);
                pair.note_post(side, self.origin.team, name);
                pair.partner().presence().waiters.ring_unfenced();
                self.process.count_post_or_read(len);
            }
            (Medium::Row(address), Some(writer)) => {
                let cell = self.cell(readers.is_shared, readers.range().start, 0);
                (writer.board()).publish((cell, self.name.get()), address, len, draft.total);
                self.announce(writer, readers, len);
            }
            _ => self.publish_by_mail(readers, len, draft.total),
        }
    }

    /// What follows a post, while its readers are fetching it.
    #[inline(never)]
    fn announce(&self, writer: &Writer, readers: Readers, len: usize) {
        let topology = self.topology();
        for reader in readers.range() {
            if let Some(board) = topology.board(reader).filter(|_| reader != topology.index) {
                board.presence().waiters.ring_unfenced();
            }
        }
        let cell = |later| self.cell(readers.is_shared, readers.range().start, later);
        writer.prepare(cell(1), cell(2), len, &self.origin);
        self.process.count_post_or_read(len);
    }

    #[cold]
    fn publish_by_mail(&self, readers: Readers, len: usize, total: usize) {
        let transfers = &mut *self.transfers();
        let mut scratch = (transfers.diverted_scratch.pop()).expect("the draft's room");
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

    #[inline(always)]
    pub(super) fn poll_post(&self, readers: Readers, bytes: Span) -> Poll<Outcome> {
        let draft = ready!(self.poll_draft(readers, bytes.len(), self.total.get()))?;
        draft.room.copy_from(bytes);
        self.publish(draft);
        Poll::Ready(Ok(()))
    }

    /// Lets the cache misses for several members' posts overlap.
    #[inline(always)]
    pub(super) fn prefetch(&self, writers: impl Iterator<Item = usize>, audience: Audience) {
        let topology = self.topology();
        let cell = self.cell(audience == Audience::Shared, topology.index, 0);
        for board in writers.filter_map(|writer| topology.board(writer)) {
            board.prefetch_to_read(cell);
        }
    }

    /// Looks once for this round's post. `Err` if its header is damaged.
    #[inline(always)]
    fn find(&self, writer: usize, audience: Audience) -> Option<Outcome<Post<'_>>> {
        let is_shared = audience == Audience::Shared;
        if let Some(pair) = self.pair
            && let Some(side) = pair.find(self.bounced_name(is_shared))
        {
            return Some(Ok(self.post_from(side.0, None, pair.cell(side).contents())));
        }
        let (board, index) = (self.topology().board(writer)?, self.topology().index);
        let cell = self.cell(is_shared, index, 0);
        board.prefetch_to_read(cell);
        board.prefetch_to_sign(cell, index as u8);
        let found = board.find((cell, self.name.get()), index as u8)?;
        let bytes = board.payload(cell, found.receipt.place(), found.len, self.process.board());
        Some(match bytes {
            Some(bytes) => Ok(self.post_from(writer, Some(found.receipt), (bytes, found.total))),
            None => Err(Failure::Length),
        })
    }

    #[inline(always)]
    fn post_from<'a>(
        &'a self,
        index: usize,
        receipt: Option<Receipt<'a>>,
        (bytes, total): (Span, usize),
    ) -> Post<'a> {
        Post {
            bytes,
            total,
            call: self,
            index,
            receipt: receipt.map(|it| it.0),
            address: receipt.map_or(0, |it| it.1),
        }
    }

    #[inline(always)]
    pub(super) fn poll_read(&self, writer: usize, audience: Audience) -> Poll<Outcome<Post<'_>>> {
        let mut tries = 0;
        loop {
            if let Some(post) = self.find(writer, audience) {
                let post = post?;
                self.process.count_post_or_read(post.bytes.len());
                if post.receipt.is_some() && tries == 0 && self.kind.is_one_way() {
                    self.fetch_ahead(writer, audience);
                }
                return Poll::Ready(Ok(post));
            }
            if tries == self.looks.get().count {
                let contents = ready!(self.poll_read_by_mail(writer, audience))?;
                return Poll::Ready(Ok(self.post_from(IN_MESSAGE, None, contents)));
            }
            tries += 1;
            match self.owner.filter(|_| self.looks.get().yields) {
                Some(owner) => owner.yield_core(),
                None => std::hint::spin_loop(),
            }
        }
    }

    /// A writer that has not kept us waiting may be several calls ahead.
    #[inline(never)]
    fn fetch_ahead(&self, writer: usize, audience: Audience) {
        let (is_shared, index) = (audience == Audience::Shared, self.topology().index);
        if let Some(board) = self.topology().board(writer) {
            for calls in CALLS_AHEAD {
                board.prefetch_to_read(self.cell(is_shared, index, calls));
            }
        }
    }

    /// Gives the post's bytes and its total.
    ///
    /// The board has been looked at first, as a message with this tag may be from a later start.
    #[inline(never)]
    fn poll_read_by_mail(&self, writer: usize, audience: Audience) -> Poll<Outcome<(Span, usize)>> {
        let rank = self.topology().local_rank(writer);
        let (expected, message) = match self.incoming_post() {
            Some(incoming) => incoming,
            None => {
                let tag = self.post_tag(audience == Audience::Shared);
                let Some(arrival) = self.mail.probe(Some(rank), tag, !0) else {
                    let state = self.give_way(Awaited::Data(rank));
                    self.watched.set(Some((writer as u8, audience)));
                    return state;
                };
                let message = self.scratch(arrival.len);
                let expected = self.expect_tag(rank, tag, !0, message);
                *self.transfers().incoming_post.insert((expected, message))
            }
        };
        ready!(self.poll_arrival(expected))?;
        self.transfers().incoming_post = None;
        self.process.note_post_by_mail();
        let prefix: &[u8; PREFIX] = message.bytes().first_chunk().ok_or(Failure::Length)?;
        let total = u64::from_le_bytes(prefix.as_chunks().0[0]) as usize;
        Poll::Ready(Ok((message.part(PREFIX..message.len()), total)))
    }

    #[inline(always)]
    pub(super) fn poll_exact(
        &self,
        writer: usize,
        audience: Audience,
        len: usize,
    ) -> Poll<Outcome<Post<'_>>> {
        let post = ready!(self.poll_read(writer, audience))?;
        Poll::Ready(
            match (post.bytes.len(), post.total) == (len, self.total.get()) {
                true => Ok(post),
                false => Err(Failure::Length),
            },
        )
    }

    #[inline(never)]
    pub(super) fn poll_fetch(
        &self,
        writer: usize,
        audience: Audience,
        into: Span,
    ) -> Poll<Outcome> {
        into.copy_from(ready!(self.poll_exact(writer, audience, into.len()))?.bytes);
        Poll::Ready(Ok(()))
    }
}

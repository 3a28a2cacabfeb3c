//! The two verbs of a host: a member posts bytes for some readers, and each of them reads the post.
//!
//! The writer alone chooses the medium. Where its board has no room, it sends the post to each
//! reader as a message, and a reader that finds no stamp looks for one.
//!
//! These futures keep no state of their own, so that the usual case compiles to straight code.

use std::task::{Poll, ready};

use super::board::{Address, Board, CellId, Found, Receipt};
use super::buffers::{LINE, Span};
use super::call::{Awaited, Call, Outcome, STRIDE, polled};
use super::mail::{FLAG, IS_POST, LOW_BITS};
use super::team::Failure;
use super::writer::{Readers, Refusal, Writer};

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
// Whole words with no padding stay in registers. Copies through the stack stall on every move.
pub struct Post<'a> {
    pub bytes: Span,
    pub total: usize,
    call: &'a Call<'a>,
    /// `None` if it came as a message.
    source: Option<(&'a Board, Receipt<'a>)>,
}

impl Drop for Post<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.source {
            Some((board, receipt)) => self.call.sign(board, receipt),
            None => self.call.free_message(self.bytes),
        }
    }
}

impl Call<'_> {
    /// The cell of this round's post for several readers, or else for that one.
    #[inline(always)]
    fn cell(&self, is_shared: bool, reader: usize) -> CellId {
        match is_shared {
            true => CellId::shared(self.row.get(), self.slot.get()),
            false => CellId::pair(self.row.get() + reader, self.slot.get()),
        }
    }

    /// Whether the call waits for a post whose cell has not changed since it last looked. Only a
    /// message or a failure could then move it.
    #[inline(always)]
    pub fn sees_no_new_post(&self) -> bool {
        self.watched.get().is_some_and(|(writer, cell, stamp)| {
            (self.topology().board(writer.into())).is_some_and(|it| it.stamp(cell) == stamp)
        })
    }

    #[inline(never)]
    fn sign(&self, board: &Board, receipt: Receipt<'_>) {
        if let (true, Some(ours)) = (receipt.place().is_bounce(), &self.process.writer) {
            ours.bounces.keep(board.owner(), receipt.place());
        }
        receipt.sign();
        // It may be asleep for want of room.
        board.presence().waiters.ring_unfenced();
    }

    #[cold]
    fn free_message(&self, payload: Span) {
        self.free_scratch(payload.preceding(PREFIX));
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
    fn reserve(&self, readers: Readers, len: usize, total: usize) -> Result<Draft, Refusal> {
        let writer = self.process.writer.as_ref().ok_or(Refusal::Full)?;
        let cell = self.cell(readers.is_shared, readers.range().start);
        let (address, room) = writer.reserve(cell, readers, len, &self.origin, || {
            self.sole_reader(readers)
        })?;
        Ok(Draft {
            room,
            readers,
            total,
            address: Some(address),
        })
    }

    /// Room for `len` bytes, as a part of a whole of `total`.
    #[inline(always)]
    pub(super) fn draft(
        &self,
        readers: Readers,
        len: usize,
        total: usize,
    ) -> impl Future<Output = Outcome<Draft>> {
        polled(
            #[inline(always)]
            move || match self.reserve(readers, len, total) {
                Ok(draft) => Poll::Ready(Ok(draft)),
                Err(refusal) => self.draft_elsewhere(refusal, readers, len, total),
            },
        )
    }

    #[cold]
    fn draft_elsewhere(
        &self,
        refusal: Refusal,
        readers: Readers,
        len: usize,
        total: usize,
    ) -> Poll<Outcome<Draft>> {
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
        Poll::Ready(Ok(Draft {
            room,
            readers,
            total,
            address: None,
        }))
    }

    /// No other draft may have been made since this one.
    #[inline(always)]
    pub(super) fn publish(&self, draft: Draft) {
        let (readers, len) = (draft.readers, draft.room.len());
        match (draft.address, &self.process.writer) {
            (Some(address), Some(writer)) => {
                let cell = self.cell(readers.is_shared, readers.range().start);
                (writer.board()).publish((cell, self.name.get()), address, len, draft.total);
                self.announce(writer, cell, readers, len);
            }
            _ => self.publish_by_mail(readers, len, draft.total),
        }
    }

    /// What follows a post, while its readers are fetching it.
    #[inline(never)]
    fn announce(&self, writer: &Writer, cell: CellId, readers: Readers, len: usize) {
        let topology = self.topology();
        for reader in readers.range() {
            if let Some(board) = topology.board(reader).filter(|_| reader != topology.index) {
                board.presence().waiters.ring_unfenced();
            }
        }
        let (next, after) = (cell.after(STRIDE), cell.after(2 * STRIDE));
        writer.prepare(next, after, len, &self.origin);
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

    /// Posts a copy, as a part of the call's total.
    #[inline(always)]
    pub(super) fn post(&self, readers: Readers, bytes: Span) -> impl Future<Output = Outcome> {
        polled(move || self.poll_post(readers, bytes))
    }

    #[inline(never)]
    fn poll_post(&self, readers: Readers, bytes: Span) -> Poll<Outcome> {
        let (len, total) = (bytes.len(), self.total.get());
        let draft = match self.reserve(readers, len, total) {
            Ok(draft) => draft,
            Err(refusal) => ready!(self.draft_elsewhere(refusal, readers, len, total))?,
        };
        draft.room.copy_from(bytes);
        self.publish(draft);
        Poll::Ready(Ok(()))
    }

    /// Lets the cache misses for several members' posts overlap.
    #[inline(always)]
    pub(super) fn prefetch(&self, writers: impl Iterator<Item = usize>, audience: Audience) {
        let topology = self.topology();
        let cell = self.cell(audience == Audience::Shared, topology.index);
        for board in writers.filter_map(|writer| topology.board(writer)) {
            board.prefetch_to_read(cell);
        }
    }

    #[inline(always)]
    fn poll_read(&self, writer: usize, audience: Audience) -> Poll<Outcome<Post<'_>>> {
        let topology = self.topology();
        let (cell, index) = (
            self.cell(audience == Audience::Shared, topology.index),
            topology.index as u8,
        );
        let mut seen = None;
        if let Some(board) = topology.board(writer) {
            board.prefetch_to_sign(cell, index);
            let (name, mut spins) = (self.name.get(), self.spins.get());
            loop {
                board.prefetch_to_read(cell);
                let stamp = board.stamp(cell);
                if let Some(found) = board.find((cell, name), index) {
                    return Poll::Ready(self.accept(board, cell, found));
                }
                if spins == 0 {
                    seen = Some((cell, stamp));
                    break;
                }
                spins -= 1;
                std::hint::spin_loop();
            }
        }
        let (bytes, total) = ready!(self.poll_read_by_mail(writer, audience, seen))?;
        Poll::Ready(Ok(Post {
            bytes,
            total,
            call: self,
            source: None,
        }))
    }

    #[inline(always)]
    fn accept<'a>(&'a self, board: &'a Board, cell: CellId, found: Found<'a>) -> Outcome<Post<'a>> {
        let ours = self.process.writer.as_ref().map(Writer::board);
        let bytes = board.payload(cell, found.receipt.place(), found.len, ours);
        let bytes = bytes.ok_or(Failure::Length)?;
        self.process.count_post_or_read(found.len);
        Ok(Post {
            bytes,
            total: found.total,
            call: self,
            source: Some((board, found.receipt)),
        })
    }

    /// Gives the post's bytes and its total.
    ///
    /// The board has been looked at first, as a message with this tag may be from a later start.
    #[inline(never)]
    fn poll_read_by_mail(
        &self,
        writer: usize,
        audience: Audience,
        seen: Option<(CellId, u64)>,
    ) -> Poll<Outcome<(Span, usize)>> {
        let rank = self.topology().local_rank(writer);
        let (expected, message) = match self.incoming_post() {
            Some(incoming) => incoming,
            None => {
                let tag = self.post_tag(audience == Audience::Shared);
                let Some(arrival) = self.mail.probe(Some(rank), tag, !0) else {
                    let state = self.give_way(Awaited::Data(rank));
                    self.watched
                        .set(seen.map(|(cell, stamp)| (writer as u8, cell, stamp)));
                    return state;
                };
                let message = self.scratch(arrival.len);
                let expected = self.expect_tag(rank, tag, !0, message);
                *self.transfers().incoming_post.insert((expected, message))
            }
        };
        ready!(self.poll_arrival(expected))?;
        self.transfers().incoming_post = None;
        let prefix: &[u8; PREFIX] = message.bytes().first_chunk().ok_or(Failure::Length)?;
        let total = u64::from_le_bytes(prefix.as_chunks().0[0]) as usize;
        Poll::Ready(Ok((message.part(PREFIX..message.len()), total)))
    }

    /// This round's post by the member of that index, whatever its length.
    #[inline(always)]
    pub(super) fn read_any(
        &self,
        writer: usize,
        audience: Audience,
    ) -> impl Future<Output = Outcome<Post<'_>>> {
        polled(
            #[inline(always)]
            move || self.poll_read(writer, audience),
        )
    }

    #[inline(always)]
    fn poll_exact(&self, writer: usize, audience: Audience, len: usize) -> Poll<Outcome<Post<'_>>> {
        let post = ready!(self.poll_read(writer, audience))?;
        Poll::Ready(
            match (post.bytes.len(), post.total) == (len, self.total.get()) {
                true => Ok(post),
                false => Err(Failure::Length),
            },
        )
    }

    /// The same, for a post that must have this length, and the call's total.
    #[inline(always)]
    pub(super) fn read(
        &self,
        writer: usize,
        audience: Audience,
        len: usize,
    ) -> impl Future<Output = Outcome<Post<'_>>> {
        polled(
            #[inline(always)]
            move || self.poll_exact(writer, audience, len),
        )
    }

    /// Copies out a post that must be just as long.
    #[inline(always)]
    pub(super) fn fetch(
        &self,
        writer: usize,
        audience: Audience,
        into: Span,
    ) -> impl Future<Output = Outcome> {
        polled(move || self.poll_fetch(writer, audience, into))
    }

    #[inline(never)]
    fn poll_fetch(&self, writer: usize, audience: Audience, into: Span) -> Poll<Outcome> {
        into.copy_from(ready!(self.poll_exact(writer, audience, into.len()))?.bytes);
        Poll::Ready(Ok(()))
    }
}

//! Bulk data, which goes straight between the users' buffers.
//!
//! The receiver posts every fragment under one ticket before the sender hears of it. Messages from
//! one peer match in order, so the fragments need no numbers.

use std::collections::VecDeque;

use super::envelope::BULK;
use super::library::Calls;
use super::{Note, PsmNetwork};
use crate::engine::{Listener, Moved, PeerId, TransferId};
use crate::region::Region;

/// The library sends less than this eagerly, into slots that credit would not account for.
const SMALLEST: usize = 16 << 10;

/// What the fragments on their way to one peer may weigh. PSM has this many small staging slots.
const ROOM: usize = 16;
const STAGING_SLOT: usize = 8128;
/// Two fragments of this length can be on their way at once.
const HALF_ROOM: usize = ROOM / 2 * STAGING_SLOT;
/// PSM sends up to this much at once, in a slot of another kind.
const TAIL: usize = 2048;

/// How a transfer is cut up. The receiver chooses, and says so in the ticket's lowest bit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fragments {
    /// Lengths have 32 bits, and one cross-process copy stops short of 2 GiB.
    Large,
    /// PSM's shm device stages a fragment in the receiver's queue, and spins while that is full. It
    /// has 4 MiB for fragments from 1 MiB up, and just under 128 KiB for the others.
    Staged,
}

impl Fragments {
    fn of(ticket: u64) -> Self {
        [Self::Large, Self::Staged][ticket as usize & 1]
    }

    /// Takes the next fragment off the front of `rest`.
    fn cut(self, rest: &mut Region) -> Region {
        let len = match (self, rest.size()) {
            (Self::Large, _) => 1 << 30,
            (Self::Staged, 0x10_0000..) => 1 << 20,
            (Self::Staged, size) if size > HALF_ROOM + TAIL && size <= 2 * HALF_ROOM => size,
            (Self::Staged, _) => HALF_ROOM,
        };
        let fragment = rest.part(0, len);
        *rest = rest.part(len, usize::MAX);
        fragment
    }

    fn weight(self, len: usize) -> usize {
        match (self, len) {
            (Self::Large, _) => ROOM / 8,
            (Self::Staged, 0x10_0000..) => ROOM / 4,
            (Self::Staged, _) => len.div_ceil(STAGING_SLOT),
        }
    }
}

/// One side of one transfer.
pub struct Transfer {
    id: TransferId,
    peer: PeerId,
    is_send: bool,
    fragments: Fragments,
    /// The fragments that the library holds, and one more while others are yet to be given to it.
    parts: usize,
    moved: Moved,
}

/// The sends to one peer.
#[derive(Default)]
pub struct Outbox {
    waiting: VecDeque<Waiting>,
    /// The weight of the fragments that the library holds.
    load: usize,
}

struct Waiting {
    key: usize,
    ticket: u64,
    rest: Region,
}

impl<C: Calls> PsmNetwork<C> {
    pub(super) fn post_bulk(&mut self, peer: PeerId, id: TransferId, into: Region) -> Option<u64> {
        let fragments = self.links.live(peer)?.fragments?;
        if into.size() < SMALLEST {
            return None;
        }
        self.tickets += 2;
        let ticket = self.tickets | fragments as u64;
        let key = self.begin(id, peer, false, fragments);
        let mut rest = into;
        while rest.size() > 0 {
            let fragment = fragments.cut(&mut rest);
            let note = Note::Fragment(key, fragment.size() as u32);
            if let Err(error) = self.queue.receive_region(BULK | ticket, fragment, note) {
                tracing::debug!(%error, "taking bulk data as records instead");
                // Nobody has the ticket, so none of the fragments has been matched.
                self.queue.cancel(|note| note.transfer() == Some(key));
                self.transfers.remove(key);
                return None;
            }
            self.transfers[key].parts += 1;
        }
        self.end_part(key, Moved::Whole);
        Some(ticket)
    }

    pub(super) fn queue_bulk(&mut self, peer: PeerId, id: TransferId, rest: Region, ticket: u64) {
        let key = self.begin(id, peer, true, Fragments::of(ticket));
        let Some(link) = self.links.live(peer) else {
            return self.end_part(key, Moved::Failed);
        };
        link.outbox.waiting.push_back(Waiting { key, ticket, rest });
        self.send_fragments(peer);
    }

    pub(super) fn fragment_finished(&mut self, key: usize, len: u32, stored: Option<usize>) {
        let Transfer {
            peer,
            is_send,
            fragments,
            ..
        } = self.transfers[key];
        let is_whole = stored.is_some_and(|stored| is_send || stored == len as usize);
        self.end_part(
            key,
            if is_whole {
                Moved::Whole
            } else {
                Moved::Failed
            },
        );
        if !is_whole {
            self.lose(peer, &"a piece of a large message did not arrive whole");
        } else if !is_send {
            // PSM2 leaves its word to the sender for the next poll, which may be long in coming.
            self.queue.poll();
        } else if let Some(link) = self.links.live(peer) {
            link.outbox.load -= fragments.weight(len as usize);
            self.send_fragments(peer);
        }
    }

    /// Ends what can be taken back. Fragments already matched end when the library lets go of them.
    pub(super) fn fail_bulk(&mut self, peer: PeerId, outbox: Outbox) {
        let transfers = &self.transfers;
        let is_theirs = |note: &Note| {
            note.transfer()
                .is_some_and(|key| transfers[key].peer == peer)
        };
        let withdrawn = self.queue.cancel(is_theirs);
        let waiting = outbox.waiting.iter().map(|waiting| waiting.key);
        for key in withdrawn.iter().filter_map(Note::transfer).chain(waiting) {
            self.end_part(key, Moved::Failed);
        }
    }

    pub(super) fn report_bulk(&mut self, listener: &mut dyn Listener) {
        for key in self.ended.drain(..) {
            let transfer = self.transfers.remove(key);
            match transfer.is_send {
                true => listener.bulk_sent(transfer.id, transfer.moved),
                false => listener.bulk_received(transfer.id, transfer.moved),
            }
        }
    }

    fn begin(
        &mut self,
        id: TransferId,
        peer: PeerId,
        is_send: bool,
        fragments: Fragments,
    ) -> usize {
        self.transfers.insert(Transfer {
            id,
            peer,
            is_send,
            fragments,
            parts: 1,
            moved: Moved::Whole,
        })
    }

    fn send_fragments(&mut self, peer: PeerId) {
        while let Some(link) = self.links.live(peer)
            && let Some(Waiting { key, ticket, rest }) = link.outbox.waiting.front_mut()
        {
            let (key, fragments, mut after) = (*key, Fragments::of(*ticket), *rest);
            let fragment = fragments.cut(&mut after);
            let weight = fragments.weight(fragment.size());
            if link.outbox.load + weight > ROOM {
                return;
            }
            *rest = after;
            let (tag, note) = (BULK | *ticket, Note::Fragment(key, fragment.size() as u32));
            if let Err(error) = self.queue.send_region(link.remote, tag, fragment, note) {
                return self.lose(peer, &error);
            }
            link.outbox.load += weight;
            match rest.size() {
                0 => drop(link.outbox.waiting.pop_front()),
                _ => self.transfers[key].parts += 1,
            }
        }
    }

    fn end_part(&mut self, key: usize, moved: Moved) {
        let transfer = &mut self.transfers[key];
        if moved != Moved::Whole {
            transfer.moved = moved;
        }
        transfer.parts -= 1;
        if transfer.parts == 0 {
            self.ended.push(key);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn staged_fragments_fit_the_room_and_only_a_short_tail_is_split_off() {
        let mut memory = vec![0_u8; 2 << 20];
        for (size, expected) in [
            (SMALLEST, &[SMALLEST][..]),
            (64 << 10, &[HALF_ROOM, 512]),
            (HALF_ROOM + TAIL + 1, &[HALF_ROOM + TAIL + 1]),
            (2 * HALF_ROOM + 1, &[HALF_ROOM, HALF_ROOM, 1]),
            ((1 << 20) + 100_000, &[1 << 20, 100_000]),
        ] {
            // SAFETY: the memory outlives the region, through which nothing is read or written.
            let mut rest = unsafe { Region::new(memory.as_mut_ptr(), size) };
            for &len in expected {
                assert_eq!(Fragments::Staged.cut(&mut rest).size(), len);
                assert!(Fragments::Staged.weight(len) <= ROOM);
            }
            assert_eq!(rest.size(), 0);
        }
    }
}

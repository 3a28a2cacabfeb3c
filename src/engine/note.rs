//! Notes between clients, which are no messages: they need no credit, pass queued sends, match
//! nothing and keep nobody from closing. They may be withdrawn, so delivery is not promised.

use std::collections::{BTreeMap, VecDeque};

use super::outbound::Blocked;
use super::record::Malformed;
use super::{Client, Engine, PeerId, Record, Wire};

/// A peer cannot make us hold more than this.
const LONGEST_NOTE: usize = 16 << 20;

/// The notes that have partly left, or partly arrived.
#[derive(Default)]
pub struct Notes {
    /// For each peer, with how much of the first has left.
    outgoing: BTreeMap<PeerId, (usize, VecDeque<Vec<u8>>)>,
    incoming: BTreeMap<PeerId, Vec<u8>>,
}

impl Notes {
    pub(super) fn forget(&mut self, peer: PeerId) {
        self.outgoing.remove(&peer);
        self.incoming.remove(&peer);
    }
}

impl<C: Client> Engine<C> {
    /// The peer's client gets it through [`Client::note`]. `flush_notes` next.
    pub fn send_note(&mut self, to: PeerId, note: Vec<u8>) {
        if to != PeerId::SELF && self.is_open(to) && note.len() <= LONGEST_NOTE {
            let (_, queue) = self.notes.outgoing.entry(to).or_default();
            queue.push_back(note);
        }
    }

    /// The peers whose transports have not yet taken all their notes.
    pub fn note_backlog(&self) -> Vec<PeerId> {
        self.notes.outgoing.keys().copied().collect()
    }

    /// Sends what it can. Otherwise notes leave only ahead of other records for their peer.
    pub fn flush_notes(&mut self, wire: &mut impl Wire) {
        for peer in self.note_backlog() {
            let _ = self.flush_notes_to(wire, peer);
        }
    }

    /// Gives up on those that have not left.
    pub fn withdraw_notes(&mut self) {
        self.notes.outgoing.clear();
    }

    #[inline]
    pub(super) fn flush_notes_to(
        &mut self,
        wire: &mut impl Wire,
        to: PeerId,
    ) -> Result<(), Blocked> {
        match self.notes.outgoing.is_empty() {
            true => Ok(()),
            false => self.send_notes(wire, to),
        }
    }

    #[cold]
    fn send_notes(&mut self, wire: &mut impl Wire, to: PeerId) -> Result<(), Blocked> {
        let is_wanted = self.is_open(to) && !self.is_closing;
        let peer = &mut self.peers[to.index()];
        while let Some((sent, queue)) = self.notes.outgoing.get_mut(&to)
            && let Some(note) = queue.front().filter(|_| is_wanted)
        {
            let part = &note[*sent..note.len().min(*sent + peer.limits.short)];
            let (offset, len) = (*sent as u64, note.len() as u64);
            let handoff = wire.send(
                to,
                Record::Note { offset, len }.header(),
                part.len(),
                |into| {
                    into.copy_from_slice(part);
                    part.len()
                },
            );
            peer.unsettled.note(handoff.ok_or(Blocked::ForNow)?);
            *sent += part.len();
            if *sent == note.len() {
                *sent = 0;
                queue.pop_front();
            }
        }
        self.notes.outgoing.remove(&to);
        Ok(())
    }

    /// A new note may begin at any time, as the rest of the last may have been withdrawn.
    #[cold]
    pub(super) fn on_note(
        &mut self,
        from: PeerId,
        (offset, len): (u64, u64),
        part: &[u8],
    ) -> Result<(), Malformed> {
        let begun = self.notes.incoming.remove(&from).filter(|_| offset > 0);
        let mut note = begun.unwrap_or_default();
        let is_next = note.len() as u64 == offset;
        if !is_next || len > LONGEST_NOTE as u64 || offset + part.len() as u64 > len {
            return Err(Malformed);
        }
        note.extend_from_slice(part);
        match note.len() as u64 == len {
            true => self.client.note(from, note),
            false => _ = self.notes.incoming.insert(from, note),
        }
        Ok(())
    }
}

//! Sends to this process, which never leave the engine.

use std::ops::Range;

use super::arrival::{Body, SendId};
use super::outbound::Blocked;
use super::receive::Phase;
use super::send::Stage;
use super::{Client, Engine, Envelope, Mode, Outcome, PeerId, Sink, Source};
use crate::matching::Handle;

/// Larger messages wait for their receive, and are then copied once.
const LARGEST_BUFFERED: usize = 256 << 10;

/// Scattered data passes through a buffer that stays in the first-level cache.
const BOUNCE: usize = 16 << 10;

/// A longer message is copied over several polls, so that other threads and peers get their turn.
const COPIED_PER_TURN: usize = 2 << 20;

impl<C: Client> Engine<C> {
    pub(super) fn send_to_self(&mut self, id: u32) {
        let send = &mut self.sends[id as usize];
        send.key = C::localize(send.key, PeerId::SELF);
        let (key, len, mode) = (send.key, send.len, send.mode);
        let traffic = &mut self.peer(PeerId::SELF).traffic;
        traffic.count_eager(len);
        traffic.count_received(len);
        if let Some(request) = self.take_posted(PeerId::SELF, Envelope { key, len }) {
            return self.copy_within(id, request);
        }
        let is_small = mode == Mode::Standard && len <= LARGEST_BUFFERED;
        let (envelope, address) = (Envelope { key, len }, 0);
        if is_small && self.has_room_for(len) {
            let body = self.copy_to_store(id);
            self.keep(PeerId::SELF, envelope, None, body);
            return self.finish_send(id, Outcome::Done);
        }
        let body = Body::AtSender {
            address,
            is_starved: is_small,
            offer: None,
        };
        let handle = self.keep(PeerId::SELF, envelope, SendId::new(id), body);
        // A closing engine has declined it already.
        if let Some(send) = self.sends.get_mut(id as usize) {
            send.stage = Stage::Local(handle);
            self.note_if_starved(handle);
        }
    }

    /// Finishes a send that has been waiting for room.
    pub(super) fn buffer_local(&mut self, handle: Handle) {
        if let Some(send) = self
            .unexpected
            .get_mut(handle)
            .and_then(|arrival| arrival.send.take())
        {
            let body = self.copy_to_store(send.get());
            if let Some(arrival) = self.unexpected.get_mut(handle) {
                arrival.body = body;
            }
            self.finish_send(send.get(), Outcome::Done);
        }
    }

    fn copy_to_store(&mut self, id: u32) -> Body {
        let len = self.sends[id as usize].len;
        let span = self.allocate(len);
        if let Some(source) = &mut self.sends[id as usize].request {
            let write = |offset, bytes: &[u8]| self.store.write(span, offset, bytes);
            copy(source, 0..len, len, &mut self.bounce, write);
        }
        Body::Buffered(span)
    }

    /// Starts copying a send to the receive that it has matched.
    pub(super) fn copy_within(&mut self, id: u32, mut request: C::Receive) {
        let send = &mut self.sends[id as usize];
        let (key, len) = (send.key, send.len);
        let (envelope, wanted) = (Envelope { key, len }, len.min(request.capacity()));
        if wanted <= COPIED_PER_TURN {
            if let Some(source) = &mut send.request {
                let write = |offset, bytes: &[u8]| request.write(offset, bytes);
                copy(source, 0..wanted, wanted, &mut self.bounce, write);
            }
            self.client.received(request, envelope, Outcome::Done);
            return self.finish_send(id, Outcome::Done);
        }
        let receive = self.add_receive(PeerId::SELF, envelope, Phase::Eager, request);
        self.sends[id as usize].stage = Stage::Streaming {
            receive,
            offset: 0,
            wanted,
        };
        self.ready_peer(PeerId::SELF).streams.push_back(id);
    }

    /// Copies the next part of the oldest long message.
    pub(super) fn continue_local_copy(&mut self) -> Result<(), Blocked> {
        let Some(&id) = self.peer(PeerId::SELF).streams.front() else {
            return Ok(());
        };
        let send = &mut self.sends[id as usize];
        if let (Stage::Streaming { receive: into, .. }, Some(source)) =
            (send.stage, &mut send.request)
        {
            let receive = &mut self.receives[into as usize];
            let end = receive.wanted.min(receive.offset + COPIED_PER_TURN);
            let write = |offset, bytes: &[u8]| receive.request.write(offset, bytes);
            receive.offset = copy(
                source,
                receive.offset..end,
                receive.wanted,
                &mut self.bounce,
                write,
            );
            self.counters.fragments_sent = self.counters.fragments_sent.wrapping_add(1);
            if receive.offset == receive.wanted {
                self.peer(PeerId::SELF).streams.pop_front();
                self.finish_receive(into, Outcome::Done);
                self.finish_send(id, Outcome::Done);
            }
        }
        match self.peer(PeerId::SELF).streams.is_empty() {
            true => Ok(()),
            false => Err(Blocked::ForNow),
        }
    }
}

/// Writes a range of a send's bytes, and returns where it stopped. Scattered data is read in whole
/// elements, so that may be past the range, but never past `wanted`.
fn copy(
    source: &mut impl Source,
    range: Range<usize>,
    wanted: usize,
    bounce: &mut Vec<u8>,
    mut write: impl FnMut(usize, &[u8]),
) -> usize {
    let Range {
        start: mut offset,
        end,
    } = range;
    if let Some(all) = source.bytes() {
        write(offset, &all[offset..end]);
        return end;
    }
    bounce.resize(BOUNCE, 0);
    while offset < end {
        let room = BOUNCE.min(source.size() - offset);
        let read = source
            .read(offset, &mut bounce[..room])
            .min(wanted - offset);
        write(offset, &bounce[..read]);
        offset += read;
    }
    offset
}

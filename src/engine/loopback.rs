//! Sends to this process, which never leave the engine.

use super::outbound::Blocked;
use super::receive::{Body, Phase};
use super::send::Stage;
use super::{Client, Engine, Envelope, Mode, Outcome, PeerId, Sink, Source};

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
        if let Some(request) = self.posted.take(key) {
            return self.copy_within(id, request);
        }
        let envelope = Envelope { key, len };
        if mode == Mode::Synchronous || len > LARGEST_BUFFERED || !self.budget.take(len) {
            let handle = self.keep(PeerId::SELF, envelope, Some(id), Body::AtSender(0));
            // A closing engine has declined it already.
            if let Some(send) = self.sends.get_mut(id as usize) {
                send.stage = Stage::Local(handle);
            }
            return;
        }
        let mut bytes = self.pool.take(len);
        if let Some(source) = &mut self.sends[id as usize].request {
            match source.bytes() {
                Some(all) => bytes.extend_from_slice(all),
                None => {
                    bytes.resize(len, 0);
                    source.read(0, &mut bytes);
                }
            }
        }
        self.count_held(len);
        self.keep(PeerId::SELF, envelope, None, Body::Buffered(bytes));
        self.finish_send(id, Outcome::Done);
    }

    /// Starts copying a send to the receive that it has matched.
    pub(super) fn copy_within(&mut self, id: u32, mut request: C::Receive) {
        let send = &mut self.sends[id as usize];
        let (key, len) = (send.key, send.len);
        let (envelope, wanted) = (Envelope { key, len }, len.min(request.capacity()));
        if wanted <= COPIED_PER_TURN {
            if let Some(source) = &mut send.request {
                copy(source, &mut request, 0, wanted, &mut self.bounce);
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
            receive.offset = copy(
                source,
                &mut receive.request,
                receive.offset,
                end,
                &mut self.bounce,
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

/// Copies from `offset` as far as `end`, and returns the new offset. Scattered data is read in
/// whole elements, so it may go a little further if the sink has room.
fn copy(
    source: &mut impl Source,
    sink: &mut impl Sink,
    mut offset: usize,
    end: usize,
    bounce: &mut Vec<u8>,
) -> usize {
    if let Some(all) = source.bytes() {
        sink.write(offset, &all[offset..end]);
        return end;
    }
    bounce.resize(BOUNCE, 0);
    while offset < end {
        let room = BOUNCE.min(source.size() - offset);
        let read = source.read(offset, &mut bounce[..room]);
        let fitting = read.min(sink.capacity() - offset);
        sink.write(offset, &bounce[..fitting]);
        offset += fitting;
    }
    offset
}

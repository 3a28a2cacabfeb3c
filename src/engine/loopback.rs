//! Sends to this process, which never leave the engine.

use super::receive::Body;
use super::send::Stage;
use super::{Client, Engine, Envelope, Mode, Outcome, PeerId, Sink, Source};

/// Larger messages wait for their receive, and are then copied once.
const LARGEST_BUFFERED: usize = 256 << 10;

/// Scattered data passes through a buffer that stays in the first-level cache.
const BOUNCE: usize = 16 << 10;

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

    pub(super) fn copy_within(&mut self, id: u32, mut request: C::Receive) {
        let send = &mut self.sends[id as usize];
        let envelope = Envelope {
            key: send.key,
            len: send.len,
        };
        let wanted = send.len.min(request.capacity());
        if let Some(source) = &mut send.request {
            match source.bytes() {
                Some(all) => request.write(0, &all[..wanted]),
                None => {
                    let mut bounce = self.pool.take(BOUNCE);
                    bounce.resize(BOUNCE.min(envelope.len), 0);
                    let mut offset = 0;
                    while offset < wanted {
                        let room = bounce.len().min(envelope.len - offset);
                        let read = source
                            .read(offset, &mut bounce[..room])
                            .min(wanted - offset);
                        request.write(offset, &bounce[..read]);
                        offset += read;
                    }
                    self.pool.give_back(bounce);
                }
            }
        }
        self.client.received(request, envelope, Outcome::Done);
        self.finish_send(id, Outcome::Done);
    }
}

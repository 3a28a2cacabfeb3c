//! Starting receives, probing, and joining a receive to its message.

use slab::Slab;

use super::arrival::{Arrival, Body, Carrier, Incoming, Place, SendId, Small};
use super::peer::Peer;
use super::send::{Sending, Stage};
use super::{Claim, Client, Engine, Envelope, OfferKey, Outcome, PeerId, Record, Sink, Task};
use crate::matching::{Handle, Key, Pattern};
use crate::sys::copy::Stores;

/// A receive that has matched.
pub struct Receiving<R> {
    pub request: R,
    pub peer: PeerId,
    pub envelope: Envelope,
    /// How many bytes of the message fit the buffer.
    pub wanted: usize,
    /// How many have arrived.
    pub offset: usize,
    pub phase: Phase,
    /// The send that is to be told when a direct transfer has ended.
    pub owed_fin: Option<u32>,
}

/// How far a matched receive has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// The rest comes without our asking: it is eager, is being fetched, or is from this process.
    Eager,
    /// Waits for its `Task::Cts`.
    Matched {
        send: u32,
        address: u64,
        offer: Option<OfferKey>,
    },
    Streaming,
    /// The transport has the buffer.
    Direct,
    /// Has all its bytes, and waits for one attempt to send its `Fin`.
    Answering,
}

impl<C: Client> Engine<C> {
    /// Returns a handle for cancelling if no message was waiting. Otherwise, call `flush` next.
    #[inline(always)]
    pub fn receive(&mut self, pattern: Pattern, request: C::Receive) -> Option<Handle> {
        if !self.unexpected.is_empty()
            && let Some(handle) = self.unexpected.find(&pattern)
        {
            self.receive_unexpected(handle, request);
            return None;
        }
        let handle = self.posted.push(pattern, request);
        if self.posted.len() > self.counters.posted_peak {
            self.note_posted_peak();
        }
        Some(handle)
    }

    #[cold]
    fn note_posted_peak(&mut self) {
        self.counters.posted_peak = self.posted.len();
    }

    #[inline(never)]
    fn receive_unexpected(&mut self, handle: Handle, mut request: C::Receive) {
        // A small eager message is read in place, since moving the entry out first is slower.
        let Some((key, arrival)) = self.unexpected.get(handle) else {
            return self.receive_any_unexpected(handle, request);
        };
        let (Body::Small(Small(bytes)), None, len) = (&arrival.body, arrival.send, arrival.len)
        else {
            return self.receive_any_unexpected(handle, request);
        };
        request.matched(Envelope { key, len }, || arrival.number);
        request.write(0, &bytes[..len.min(request.capacity())]);
        self.release_held(len);
        self.client
            .received(request, Envelope { key, len }, Outcome::Done);
        self.take_unexpected(handle);
    }

    #[inline(never)]
    fn receive_any_unexpected(&mut self, handle: Handle, request: C::Receive) {
        match self.take_unexpected(handle) {
            Some((key, arrival)) => self.deliver(key, arrival, request),
            None => self
                .client
                .received(request, Envelope::default(), Outcome::Failed),
        }
    }

    #[inline(always)]
    fn seek(&mut self, pattern: Pattern) -> Option<Handle> {
        let found = (!self.unexpected.is_empty()).then(|| self.unexpected.find(&pattern));
        self.sought = found.flatten().is_none().then_some(pattern);
        found.flatten()
    }

    /// The message that a receive with this pattern would get.
    #[inline]
    pub fn probe(&mut self, pattern: Pattern) -> Option<Envelope> {
        let handle = self.seek(pattern)?;
        let (key, arrival) = self.unexpected.get(handle)?;
        Some(Envelope {
            key,
            len: arrival.len,
        })
    }

    /// That message's place among those from its sender.
    pub fn probe_number(&mut self, pattern: Pattern) -> Option<u64> {
        let handle = self.unexpected.find(&pattern)?;
        Some(self.unexpected.get(handle)?.1.number)
    }

    /// Like `probe`, but keeps the message for `receive_claimed`.
    #[inline]
    pub fn claim(&mut self, pattern: Pattern) -> Option<(Claim, Envelope)> {
        let handle = self.seek(pattern)?;
        let (key, arrival) = self.take_unexpected(handle)?;
        let claim = Claim(self.claimed.vacant_key() as u32);
        repoint(
            &mut self.peers,
            &mut self.sends,
            &arrival,
            Place::Claimed(claim),
        );
        let envelope = Envelope {
            key,
            len: arrival.len,
        };
        self.claimed.insert((key, arrival));
        Some((claim, envelope))
    }

    /// Receives the message that `claim` took. Call `flush` next.
    pub fn receive_claimed(&mut self, claim: Claim, request: C::Receive) {
        match self.claimed.try_remove(claim.0 as usize) {
            Some((key, arrival)) => self.deliver(key, arrival, request),
            None => self
                .client
                .received(request, Envelope::default(), Outcome::Failed),
        }
    }

    /// Gives new keys to the waiting messages that `pattern` accepts. It must not accept those.
    pub fn rekey(&mut self, pattern: Pattern, new_key: impl Fn(Key) -> Key) {
        while self.rekey_oldest(pattern, &new_key) {}
    }

    /// Gives a new key to the oldest waiting message that `pattern` accepts, which makes it the
    /// newest. Returns whether there was one.
    pub fn rekey_oldest(&mut self, pattern: Pattern, new_key: impl FnOnce(Key) -> Key) -> bool {
        let old = self.unexpected.find(&pattern);
        let Some((key, arrival)) = old.and_then(|old| self.take_unexpected(old)) else {
            return false;
        };
        let handle = self.add_unexpected(new_key(key), arrival);
        if let Some((key, arrival)) = self.unexpected.get(handle) {
            let place = Place::Unexpected(handle);
            repoint(&mut self.peers, &mut self.sends, arrival, place);
            if let (PeerId::SELF, Some(send)) = (arrival.peer, arrival.send) {
                self.sends[send.get() as usize].key = key;
            }
        }
        self.note_if_starved(handle);
        true
    }

    /// The oldest posted receive that accepts the latest message from a peer.
    #[inline(always)]
    pub(super) fn take_posted(&mut self, from: PeerId, envelope: Envelope) -> Option<C::Receive> {
        let mut request = self.posted.take(envelope.key)?;
        request.matched(envelope, || {
            self.peers[from.index()].traffic.received_messages
        });
        Some(request)
    }

    #[inline(always)]
    pub(super) fn add_unexpected(&mut self, key: Key, arrival: Arrival) -> Handle {
        let name = (arrival.peer, arrival.number);
        let handle = self.unexpected.push(key, arrival);
        if let Some(by_number) = &mut self.by_number {
            by_number.insert(name, handle);
        }
        self.counters.unexpected_peak = self.counters.unexpected_peak.max(self.unexpected.len());
        handle
    }

    #[inline(always)]
    pub(super) fn take_unexpected(&mut self, handle: Handle) -> Option<(Key, Arrival)> {
        let (key, arrival) = self.unexpected.remove(handle)?;
        if self.by_number.is_some() {
            self.forget_number(arrival.peer, arrival.number);
        }
        Some((key, arrival))
    }

    /// Gives a waiting message to its receive.
    #[inline(always)]
    fn deliver(&mut self, key: Key, arrival: Arrival, mut request: C::Receive) {
        let Arrival {
            peer,
            number,
            len,
            send,
            body,
        } = arrival;
        request.matched(Envelope { key, len }, || number);
        let (envelope, wanted) = (Envelope { key, len }, len.min(request.capacity()));
        match body {
            Body::Small(Small(bytes)) => request.write(0, &bytes[..wanted]),
            Body::Buffered(span) => {
                let stores = self.store.stores(wanted);
                self.store.read(span, wanted, |offset, part| match stores {
                    Stores::Cached => request.write(offset, part),
                    Stores::PastCache => request.write_past_cache(offset, part),
                });
                self.store.free(span, len);
            }
            Body::Arriving(carrier) => {
                return self.deliver_arriving(peer, carrier, envelope, request);
            }
            Body::AtSender { address, offer, .. } => {
                let send = send.map(SendId::get);
                return self.deliver_rts(peer, envelope, send, (address, offer), request);
            }
            Body::Unavailable => return self.client.received(request, envelope, Outcome::Failed),
        }
        self.release_held(len);
        match send {
            None => self.client.received(request, envelope, Outcome::Done),
            Some(send) => self.deliver_synchronous(peer, envelope, send.get(), request),
        }
    }

    #[inline(never)]
    fn deliver_arriving(
        &mut self,
        from: PeerId,
        carrier: Carrier,
        envelope: Envelope,
        request: C::Receive,
    ) {
        let Incoming::Buffer { span, filled, .. } = *self.peer(from).incoming(carrier) else {
            return self.client.received(request, envelope, Outcome::Failed);
        };
        let id = self.add_receive(from, envelope, Phase::Eager, request);
        let receive = &mut self.receives[id as usize];
        self.store
            .read(span, filled, |_, part| receive.append(part));
        self.free(span, envelope.len);
        *self.peer(from).incoming(carrier) = Incoming::Receive(id);
    }

    /// The request has its bytes, but the sender has yet to be told.
    #[inline(never)]
    pub(super) fn deliver_synchronous(
        &mut self,
        from: PeerId,
        envelope: Envelope,
        send: u32,
        request: C::Receive,
    ) {
        if self.peer(from).is_gone() {
            return self.client.received(request, envelope, Outcome::Done);
        }
        let id = self.add_receive(from, envelope, Phase::Answering, request);
        let notices = &mut self.ready_peer(from).notices;
        notices.push_back((Record::Fin { send }, Some(id)));
    }

    #[inline(never)]
    pub(super) fn deliver_rts(
        &mut self,
        from: PeerId,
        envelope: Envelope,
        send: Option<u32>,
        (address, offer): (u64, Option<OfferKey>),
        request: C::Receive,
    ) {
        match send {
            None => self.client.received(request, envelope, Outcome::Failed),
            Some(send) if from == PeerId::SELF => self.copy_within(send, request),
            Some(send) if envelope.len.min(request.capacity()) == 0 => {
                self.refuse_offer(from, send, offer);
                self.deliver_synchronous(from, envelope, send, request);
            }
            Some(send) => {
                let id = self.add_receive(
                    from,
                    envelope,
                    Phase::Matched {
                        send,
                        address,
                        offer,
                    },
                    request,
                );
                self.tasks.push_back(Task::Cts(id));
            }
        }
    }

    pub(super) fn add_receive(
        &mut self,
        peer: PeerId,
        envelope: Envelope,
        phase: Phase,
        request: C::Receive,
    ) -> u32 {
        let wanted = envelope.len.min(request.capacity());
        self.peer(peer).requests += 1;
        self.receives.insert(Receiving {
            request,
            peer,
            envelope,
            wanted,
            offset: 0,
            phase,
            owed_fin: None,
        }) as u32
    }

    #[inline]
    pub(super) fn finish_receive(&mut self, id: u32, outcome: Outcome) {
        let receive = self.receives.remove(id as usize);
        self.peer(receive.peer).requests -= 1;
        if self.is_closing {
            self.renew_close(receive.peer);
        }
        self.client
            .received(receive.request, receive.envelope, outcome);
    }
}

/// Updates the references to an arrival that has moved: from its partial payload, or its own send.
pub fn repoint<S>(peers: &mut [Peer], sends: &mut Slab<Sending<S>>, arrival: &Arrival, new: Place) {
    if let Body::Arriving(carrier) = arrival.body
        && let Incoming::Buffer { place, .. } = peers[arrival.peer.index()].incoming(carrier)
    {
        *place = new;
    }
    if let (PeerId::SELF, Some(send), Place::Unexpected(handle)) = (arrival.peer, arrival.send, new)
    {
        sends[send.get() as usize].stage = Stage::Local(handle);
    }
}

impl<R: Sink> Receiving<R> {
    /// Stores as much of the next fragment as fits.
    #[inline]
    pub fn append(&mut self, fragment: &[u8]) {
        let fitting = fragment.len().min(self.wanted.saturating_sub(self.offset));
        if fitting > 0 {
            self.request.write(self.offset, &fragment[..fitting]);
        }
        self.offset += fragment.len();
    }
}

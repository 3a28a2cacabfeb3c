//! Acts on what the transports find.

use super::arrival::{Arrival, Body, Carrier, Incoming, Place, SMALL_BODY, SendId, Small};
use super::receive::Phase;
use super::record::{FETCH, Malformed};
use super::send::Stage;
use super::{
    Client, Engine, Envelope, Flow, Header, Listener, Loss, Moved, OfferKey, Outcome, PeerId,
    Record, Sink, TransferId,
};
use crate::matching::{Handle, Key};

impl<C: Client> Listener for Engine<C> {
    #[inline(always)]
    fn record(&mut self, from: PeerId, header: Header, payload: &[u8]) -> Flow {
        let flow = match Record::eager(header) {
            Some(key) => self.on_eager::<false>(from, key, payload),
            None => self.on_other(from, header, payload),
        };
        flow.unwrap_or_else(|Malformed| self.on_malformed(from))
    }

    /// Only networks call this, and their libraries have just copied the payload.
    fn plain_record(&mut self, from: PeerId, first: u64, second: u64, payload: &[u8]) -> Flow {
        let key = Record::eager(Header::plain(first, second)).ok_or(Malformed);
        key.and_then(|key| self.on_eager::<true>(from, key, payload))
            .unwrap_or_else(|Malformed| self.on_malformed(from))
    }

    fn settled(&mut self, peer: PeerId, count: usize) {
        self.peer(peer).unsettled.settled += count as u64;
        while let Some(&(needed, request)) = self.peer(peer).unsettled.waiting.front()
            && needed <= self.peer(peer).unsettled.settled
        {
            self.peer(peer).unsettled.waiting.pop_front();
            self.finish(request);
        }
    }

    fn bulk_sent(&mut self, TransferId(id): TransferId, moved: Moved) {
        let send = self.sends.get(id as usize);
        if send.is_some_and(|send| send.stage == Stage::Direct) {
            self.finish_send(id, outcome_of(moved));
        }
    }

    fn bulk_received(&mut self, TransferId(id): TransferId, moved: Moved) {
        let receive = self.receives.get(id as usize);
        let Some(receive) = receive.filter(|receive| receive.phase == Phase::Direct) else {
            return;
        };
        let from = receive.peer;
        match receive.owed_fin {
            Some(send) if moved == Moved::Whole && !self.is_gone(from) => {
                self.receives[id as usize].phase = Phase::Answering;
                let notices = &mut self.ready_peer(from).notices;
                notices.push_back((Record::Fin { send }, Some(id)));
            }
            _ => self.finish_receive(id, outcome_of(moved)),
        }
    }

    fn offer_ended(&mut self, TransferId(id): TransferId, moved: Moved) {
        self.on_offer_ended(id, moved);
    }

    fn lost(&mut self, peer: PeerId, loss: Loss) {
        self.lose(peer, loss);
    }

    fn exited(&mut self, peer: PeerId) {
        self.peer(peer).has_exited = true;
    }

    fn needs_delivery(&self, peer: PeerId) -> bool {
        let traffic = &self.peers[peer.index()].traffic;
        self.is_open(peer) && traffic.sent_messages() + traffic.received_messages > 0
    }
}

impl<C: Client> Engine<C> {
    #[inline(always)]
    fn on_eager<const IS_WARM: bool>(
        &mut self,
        from: PeerId,
        key: Key,
        payload: &[u8],
    ) -> Result<Flow, Malformed> {
        let (key, len) = (C::localize(key, from), payload.len());
        self.admit_eager(from, len)?;
        let Some(mut request) = self.take_posted(from, Envelope { key, len }) else {
            return Ok(self.buffer(from, key, None, payload));
        };
        let fitting = &payload[..len.min(request.capacity())];
        match IS_WARM {
            true => request.write_warm(fitting),
            false => request.write(0, fitting),
        }
        self.client
            .received(request, Envelope { key, len }, Outcome::Done);
        Ok(self.flow_after_receive())
    }

    #[inline(never)]
    fn on_other(
        &mut self,
        from: PeerId,
        header: Header,
        payload: &[u8],
    ) -> Result<Flow, Malformed> {
        if self.peer(from).is_gone() {
            return Ok(Flow::Continue);
        }
        let local = |key| C::localize(key, from);
        match Record::decode(header, payload).ok_or(Malformed)? {
            Record::Eager { .. } => return Err(Malformed),
            Record::EagerMore => return self.on_more(from, Carrier::Eager, payload),
            Record::Data { receive: FETCH, .. } => {
                return self.on_more(from, Carrier::Fetch, payload);
            }
            Record::Data { receive, offset } => {
                return self.on_data(from, receive, offset, payload);
            }
            Record::EagerSync { key, send } => {
                return self.on_synchronous(from, local(key), send, payload);
            }
            Record::EagerFirst { key, len } => {
                self.on_first(
                    from,
                    Envelope {
                        key: local(key),
                        len: len as usize,
                    },
                    payload,
                )?;
            }
            Record::Rts {
                key,
                send,
                len,
                address,
                is_starved,
                offer,
            } => {
                let (key, len) = (local(key), len as usize);
                self.on_rts(
                    from,
                    Envelope { key, len },
                    send,
                    (address, offer),
                    is_starved,
                );
            }
            Record::Cts {
                send,
                receive,
                wanted,
                path,
            } => self.on_cts(from, send, receive, wanted as usize, path)?,
            Record::Fin { send } => self.on_answer(from, send, Outcome::Done)?,
            Record::Decline { send } => self.on_answer(from, send, Outcome::Failed)?,
            Record::Credit { bytes, is_answer } => self.on_credit(from, bytes as usize, is_answer),
            Record::CreditRequest { bytes } => self.on_credit_request(from, bytes as usize),
            Record::CreditRecall => self.on_credit_recall(from),
            Record::CreditReturn { bytes } => self.on_credit_return(from, bytes as usize)?,
            Record::Cancel { send, number } => self.on_cancel(from, send, number)?,
            Record::CancelAck {
                send,
                number,
                withdrawn,
            } => {
                self.on_cancel_ack(from, send, number, withdrawn);
            }
            Record::Note { offset, len } => self.on_note(from, (offset, len), payload)?,
            Record::ReceiptRequest { position } => self.notify(from, Record::Receipt { position }),
            Record::Receipt { position } => self.on_receipt(from, position),
            Record::Close => self.on_close(from),
            Record::CloseAck => self.on_close_ack(from),
        }
        Ok(Flow::Continue)
    }

    #[cold]
    fn on_malformed(&mut self, from: PeerId) -> Flow {
        let cause = "it sent a malformed record; check that every host has the same tagmq";
        self.lose(from, Loss::Failed(cause.into()));
        Flow::Continue
    }

    /// Reading further would only turn messages into unexpected ones.
    #[inline(always)]
    fn flow_after_receive(&self) -> Flow {
        match self.posted.is_empty() && self.receives.is_empty() {
            true => Flow::Enough,
            false => Flow::Continue,
        }
    }

    #[inline(always)]
    fn admit_eager(&mut self, from: PeerId, len: usize) -> Result<(), Malformed> {
        let peer = &mut self.peers[from.index()];
        self.budget.spend(&mut peer.account, len)?;
        peer.traffic.count_received(len);
        if peer.account.is_low() {
            self.top_up(from);
        }
        Ok(())
    }

    /// A message that a probe is waiting for is enough, as one that ends a receive is.
    #[inline(never)]
    pub(super) fn buffer(
        &mut self,
        from: PeerId,
        key: Key,
        send: Option<SendId>,
        payload: &[u8],
    ) -> Flow {
        let len = payload.len();
        let flow = match self.sought.take_if(|it| it.accepts(key)) {
            Some(_) => Flow::Enough,
            None => Flow::Continue,
        };
        if len > SMALL_BODY {
            let span = self.allocate(len);
            self.store.write(span, 0, payload);
            self.keep(from, Envelope { key, len }, send, Body::Buffered(span));
            return flow;
        }
        self.count_held(len);
        // Filled in place: a word that is loaded just after its bytes were stored stalls.
        let blank = Body::Small(Small([0; SMALL_BODY]));
        let handle = self.keep(from, Envelope { key, len }, send, blank);
        if let Some(arrival) = self.unexpected.get_mut(handle)
            && let Body::Small(Small(bytes)) = &mut arrival.body
        {
            crate::sys::copy::copy(&mut bytes[..len], payload);
        }
        flow
    }

    /// Queues the latest message from a peer.
    #[inline(always)]
    pub(super) fn keep(
        &mut self,
        peer: PeerId,
        Envelope { key, len }: Envelope,
        send: Option<SendId>,
        body: Body,
    ) -> Handle {
        let number = self.peer(peer).traffic.received_messages;
        let handle = self.add_unexpected(
            key,
            Arrival {
                peer,
                number,
                len,
                send,
                body,
            },
        );
        if self.is_closing {
            self.decline(Place::Unexpected(handle));
        }
        handle
    }

    fn on_synchronous(
        &mut self,
        from: PeerId,
        key: Key,
        send: u32,
        payload: &[u8],
    ) -> Result<Flow, Malformed> {
        let len = payload.len();
        self.admit_eager(from, len)?;
        let Some(mut request) = self.take_posted(from, Envelope { key, len }) else {
            return Ok(self.buffer(from, key, SendId::new(send), payload));
        };
        request.write(0, &payload[..len.min(request.capacity())]);
        self.deliver_synchronous(from, Envelope { key, len }, send, request);
        Ok(Flow::Continue)
    }

    fn on_first(
        &mut self,
        from: PeerId,
        envelope: Envelope,
        start: &[u8],
    ) -> Result<(), Malformed> {
        let carrier = Carrier::Eager;
        if self.peer(from).incoming(carrier).is_expected() {
            return Err(Malformed);
        }
        self.admit_eager(from, envelope.len)?;
        if let Some(request) = self.take_posted(from, envelope) {
            let id = self.add_receive(from, envelope, Phase::Eager, request);
            self.receives[id as usize].append(start);
            *self.peer(from).incoming(carrier) = Incoming::Receive(id);
        } else {
            let place = Place::Unexpected(self.keep(from, envelope, None, Body::Arriving(carrier)));
            self.expect_payload(from, carrier, place, envelope.len, start);
        }
        Ok(())
    }

    /// Takes room for an unexpected payload of `len` bytes, of which `start` has come.
    pub(super) fn expect_payload(
        &mut self,
        from: PeerId,
        carrier: Carrier,
        place: Place,
        len: usize,
        start: &[u8],
    ) {
        let (span, filled) = (self.allocate(len), start.len());
        self.store.write(span, 0, start);
        *self.peer(from).incoming(carrier) = Incoming::Buffer {
            place,
            span,
            filled,
            len,
        };
    }

    fn on_more(
        &mut self,
        from: PeerId,
        carrier: Carrier,
        fragment: &[u8],
    ) -> Result<Flow, Malformed> {
        let incoming = self.peers[from.index()].incoming(carrier);
        let flow = match *incoming {
            Incoming::Nothing => return Err(Malformed),
            Incoming::Receive(id) => {
                let receive = &mut self.receives[id as usize];
                let left = receive.envelope.len - receive.offset;
                let left = left.checked_sub(fragment.len()).ok_or(Malformed)?;
                receive.append(fragment);
                if left > 0 {
                    return Ok(Flow::Continue);
                }
                *incoming = Incoming::Nothing;
                self.finish_receive(id, Outcome::Done);
                self.flow_after_receive()
            }
            Incoming::Buffer {
                place,
                span,
                ref mut filled,
                len,
            } => {
                let left = (len - *filled)
                    .checked_sub(fragment.len())
                    .ok_or(Malformed)?;
                self.store.write(span, *filled, fragment);
                *filled += fragment.len();
                if left > 0 {
                    return Ok(Flow::Continue);
                }
                *incoming = Incoming::Nothing;
                self.arrival_at(place).ok_or(Malformed)?.body = Body::Buffered(span);
                Flow::Continue
            }
        };
        if carrier == Carrier::Fetch {
            self.relieve(from);
        }
        Ok(flow)
    }

    fn on_rts(
        &mut self,
        from: PeerId,
        envelope: Envelope,
        send: u32,
        (address, offer): (u64, Option<OfferKey>),
        is_starved: bool,
    ) {
        self.peer(from).traffic.count_received(envelope.len);
        if let Some(request) = self.take_posted(from, envelope) {
            return self.deliver_rts(from, envelope, Some(send), (address, offer), request);
        }
        let body = Body::AtSender {
            address,
            is_starved,
            offer,
        };
        let handle = self.keep(from, envelope, SendId::new(send), body);
        self.note_if_starved(handle);
    }

    fn on_data(
        &mut self,
        from: PeerId,
        id: u32,
        offset: u64,
        fragment: &[u8],
    ) -> Result<Flow, Malformed> {
        let receive = self
            .receives
            .get_mut(id as usize)
            .filter(|receive| {
                receive.peer == from
                    && receive.phase == Phase::Streaming
                    && receive.offset as u64 == offset
            })
            .ok_or(Malformed)?;
        let left = (receive.wanted - receive.offset)
            .checked_sub(fragment.len())
            .ok_or(Malformed)?;
        receive.request.write(receive.offset, fragment);
        receive.offset += fragment.len();
        if left > 0 {
            return Ok(Flow::Continue);
        }
        self.finish_receive(id, Outcome::Done);
        Ok(self.flow_after_receive())
    }

    pub(super) fn arrival_at(&mut self, place: Place) -> Option<&mut Arrival> {
        match place {
            Place::Unexpected(handle) => self.unexpected.get_mut(handle),
            Place::Claimed(claim) => self
                .claimed
                .get_mut(claim.0 as usize)
                .map(|(_, arrival)| arrival),
        }
    }
}

fn outcome_of(moved: Moved) -> Outcome {
    match moved {
        Moved::Whole => Outcome::Done,
        Moved::Failed => Outcome::Failed,
    }
}

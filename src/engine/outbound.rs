//! Hands queued work to the transports.

use super::credit::{Inquiry, cost};
use super::peer::{Handshake, Request};
use super::receive::Phase;
use super::send::Stage;
use super::{
    Client, Engine, Mode, Offer, Outcome, Path, PeerId, Record, Sink, Source, Task, TransferId,
    Wire,
};

/// Fragments streamed to one peer before the others, and polling, get a turn.
const FRAGMENTS_PER_TURN: usize = 16;

/// Why work for a peer stays queued.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Blocked {
    /// The transport is full, or the peer has had its turn. The next `resume` tries again.
    ForNow,
    /// Nothing can be done until the peer answers our request for credit.
    OnCredit,
}

impl<C: Client> Engine<C> {
    /// Sends what has been queued since the last flush. Its cost does not depend on how many
    /// peers are backed up.
    #[inline]
    pub fn flush(&mut self, wire: &mut impl Wire) {
        if !self.ready.is_empty() || !self.tasks.is_empty() {
            self.flush_ready(wire);
        }
    }

    /// Flushes, and gives every backed-up peer a turn. Returns whether any payload moved.
    #[inline]
    pub fn resume(&mut self, wire: &mut impl Wire) -> bool {
        self.has_work() && self.resume_all(wire)
    }

    #[inline(never)]
    fn resume_all(&mut self, wire: &mut impl Wire) -> bool {
        let fragments = self.counters.fragments_sent;
        while let Some(id) = self.backlog.pop() {
            self.ready_peer(id).is_in_backlog = false;
        }
        self.flush_ready(wire);
        self.counters.fragments_sent != fragments
    }

    #[inline(never)]
    fn flush_ready(&mut self, wire: &mut impl Wire) {
        while let Some(task) = self.tasks.pop_front() {
            // A task whose request has since failed finds nothing, or finds the wrong stage.
            match task {
                Task::Cts(id) => self.send_cts(wire, id),
                Task::Bulk(id) => self.start_bulk(wire, id),
                Task::Refuse(from, send) => wire.refuse_offer(from, TransferId(send)),
                Task::Release(id) => self.release_offer(wire, id),
            }
        }
        let mut at = 0;
        while let Some(&id) = self.ready.get(at) {
            self.peer(id).is_ready = false;
            self.flush_peer(wire, id);
            at += 1;
        }
        self.ready.clear();
    }

    fn send_cts(&mut self, wire: &mut impl Wire, id: u32) {
        let phase = self.receives.get(id as usize).map(|it| it.phase);
        let Some(Phase::Matched {
            send,
            address,
            offer,
        }) = phase
        else {
            return;
        };
        let offer = offer.map(|key| Offer {
            send: TransferId(send),
            address,
            key,
        });
        if offer.is_some_and(|offer| self.answer_offer(wire, id, offer)) {
            return;
        }
        let receive = &mut self.receives[id as usize];
        let (from, wanted) = (receive.peer, receive.wanted);
        let region = receive.request.region().filter(|_| address != 0);
        let path = region.map_or(Path::Stream, |region| {
            wire.receive_bulk(from, TransferId(id), region.part(0, wanted), address)
        });
        receive.phase = match path {
            Path::Stream => Phase::Streaming,
            Path::Direct(_) => Phase::Direct,
        };
        let (receive, wanted) = (id, wanted as u64);
        self.notify(
            from,
            Record::Cts {
                send,
                receive,
                wanted,
                path,
            },
        );
    }

    fn start_bulk(&mut self, wire: &mut impl Wire, id: u32) {
        if let Some(send) = self.sends.get_mut(id as usize)
            && let Stage::Cleared { ticket, wanted } = send.stage
            && let Some(region) = send.request.as_ref().and_then(Source::region)
        {
            send.stage = Stage::Direct;
            wire.send_bulk(send.peer, TransferId(id), region.part(0, wanted), ticket);
        }
    }

    /// Gives a peer one turn, and puts it in the backlog if it needs another.
    pub(super) fn flush_peer(&mut self, wire: &mut impl Wire, to: PeerId) {
        let turn = match to {
            PeerId::SELF => self.continue_local_copy(),
            _ => self.take_turn(wire, to),
        };
        if turn == Err(Blocked::OnCredit) {
            self.on_credit.insert(to);
        } else if !self.on_credit.is_empty() {
            self.on_credit.remove(&to);
        }
        if turn == Err(Blocked::ForNow)
            && !std::mem::replace(&mut self.peer(to).is_in_backlog, true)
        {
            self.backlog.push(to);
        }
    }

    fn take_turn(&mut self, wire: &mut impl Wire, to: PeerId) -> Result<(), Blocked> {
        self.flush_notices(wire, to)?;
        self.flush_notes_to(wire, to)?;
        let envelopes = self.flush_envelopes(wire, to);
        // The envelopes may have queued a request for credit, or a cancel.
        self.flush_notices(wire, to)?;
        if envelopes.is_ok() {
            self.flush_handshake(wire, to)?;
        }
        for _ in 0..FRAGMENTS_PER_TURN {
            match self.peer(to).streams.front() {
                Some(&id) => self.flush_fragment(wire, to, id)?,
                None => return envelopes,
            }
        }
        Err(Blocked::ForNow)
    }

    fn flush_envelopes(&mut self, wire: &mut impl Wire, to: PeerId) -> Result<(), Blocked> {
        while let Some(&id) = self.peer(to).envelopes.front() {
            self.flush_envelope(wire, to, id)?;
            self.peer(to).envelopes.pop_front();
        }
        self.peer(to).credit.forget_refusal();
        Ok(())
    }

    fn flush_handshake(&mut self, wire: &mut impl Wire, to: PeerId) -> Result<(), Blocked> {
        let (record, next) = match self.peer(to).handshake {
            Handshake::CloseQueued => {
                (Record::Close, Handshake::AwaitingAck { is_outdated: false })
            }
            Handshake::AckQueued => (Record::CloseAck, Handshake::Idle),
            _ => return Ok(()),
        };
        self.send_bare(wire, to, record)?;
        self.peer(to).handshake = next;
        Ok(())
    }

    #[inline]
    fn flush_notices(&mut self, wire: &mut impl Wire, to: PeerId) -> Result<(), Blocked> {
        while let Some(&(record, receive)) = self.peer(to).notices.front() {
            self.send_bare(wire, to, record)
                .inspect_err(|_| self.finish_unanswered(to))?;
            let peer = self.peer(to);
            peer.notices.pop_front();
            peer.refused_notices = peer.refused_notices.saturating_sub(1);
            if let Some(id) = receive {
                self.finish_once_settled(to, Request::Receive(id));
            }
        }
        Ok(())
    }

    /// A receive that has all its bytes does not wait for room for its `Fin`, which stays queued.
    #[cold]
    fn finish_unanswered(&mut self, to: PeerId) {
        let peer = self.peer(to);
        let queued = peer.notices.len();
        for at in std::mem::replace(&mut peer.refused_notices, queued)..queued {
            if let Some(id) = self.peer(to).notices[at].1.take() {
                self.finish_receive(id, Outcome::Done);
            }
        }
    }

    /// Sends a record that carries none of the user's bytes.
    #[inline(never)]
    fn send_bare(
        &mut self,
        wire: &mut impl Wire,
        to: PeerId,
        record: Record,
    ) -> Result<(), Blocked> {
        let extra = record.extra();
        let payload = extra.as_ref().map_or(&[][..], |extra| extra.as_flattened());
        let handoff = wire
            .send(to, record.header(), payload.len(), |into| {
                into.copy_from_slice(payload);
                payload.len()
            })
            .ok_or(Blocked::ForNow)?;
        self.peer(to).unsettled.note(handoff);
        Ok(())
    }

    /// Sends up to `len` of a send's bytes from `offset`, but none at or past `end`.
    #[inline(never)]
    fn send_part(
        &mut self,
        wire: &mut impl Wire,
        id: u32,
        record: Record,
        (offset, len, end): (usize, usize, usize),
    ) -> Result<usize, Blocked> {
        let send = &mut self.sends[id as usize];
        let Some(request) = &mut send.request else {
            unreachable!("only a send that has not begun loses its request");
        };
        let mut sent = len.min(end - offset);
        let inject = |bytes: &[u8]| {
            wire.inject(send.peer, record.header(), &bytes[offset..][..sent])
                .is_sent()
        };
        if !request.bytes().is_some_and(inject) {
            // Scattered data is packed in whole elements, so it is read past `end` and then cut.
            let handoff = wire
                .send(
                    send.peer,
                    record.header(),
                    len.min(send.len - offset),
                    |into| {
                        sent = request.read(offset, into).min(end - offset);
                        sent
                    },
                )
                .ok_or(Blocked::ForNow)?;
            self.peers[send.peer.index()].unsettled.note(handoff);
        }
        self.counters.fragments_sent = self.counters.fragments_sent.wrapping_add(1);
        Ok(offset + sent)
    }

    /// Succeeds once the send at the head of the queue can be taken off it.
    fn flush_envelope(&mut self, wire: &mut impl Wire, to: PeerId, id: u32) -> Result<(), Blocked> {
        let send = &self.sends[id as usize];
        if send.request.is_none() {
            self.finish_send(id, Outcome::Cancelled);
            return Ok(());
        }
        let len = send.len;
        if send.stage == Stage::Queued {
            self.begin(wire, to, id)?;
        }
        let fragment = self.peer(to).fragment_for(len);
        while let Stage::Leaving { offset } = self.sends[id as usize].stage {
            if offset == len {
                self.finish_once_settled(to, Request::Send(id));
                break;
            }
            let offset = self.send_part(wire, id, Record::EagerMore, (offset, fragment, len))?;
            self.sends[id as usize].stage = Stage::Leaving { offset };
        }
        Ok(())
    }

    /// Chooses a queued send's protocol, and sends its first record.
    fn begin(&mut self, wire: &mut impl Wire, to: PeerId, id: u32) -> Result<(), Blocked> {
        let (send, peer) = (&self.sends[id as usize], &mut self.peers[to.index()]);
        let (key, len, mode) = (send.key, send.len, send.mode);
        let is_small = match mode {
            Mode::Standard => len <= peer.limits.eager.max(peer.limits.short),
            Mode::Synchronous => len <= peer.limits.short,
        };
        let is_eager = is_small && cost(len) <= peer.credit.bytes;
        if is_small
            && !is_eager
            && mode == Mode::Standard
            && peer.credit.inquiry != Inquiry::Refused
        {
            if peer.credit.inquiry == Inquiry::None {
                peer.credit.inquiry = Inquiry::Unanswered;
                let bytes = (cost(len) - peer.credit.bytes) as u64;
                peer.notices
                    .push_back((Record::CreditRequest { bytes }, None));
                self.counters.credit_stalls += 1;
            }
            return Err(Blocked::OnCredit);
        }
        let stage = if is_eager {
            let (record, first) = match mode {
                Mode::Synchronous => (Record::EagerSync { key, send: id }, len),
                Mode::Standard if len <= peer.limits.short => (Record::Eager { key }, len),
                Mode::Standard => (
                    Record::EagerFirst {
                        key,
                        len: len as u32,
                    },
                    peer.fragment_for(len),
                ),
            };
            let offset = self.send_part(wire, id, record, (0, first, len))?;
            self.peer(to).credit.bytes -= cost(len);
            self.peer(to).traffic.count_eager(len);
            match mode {
                Mode::Standard => Stage::Leaving { offset },
                Mode::Synchronous => Stage::AwaitingMatch { is_rts: false },
            }
        } else {
            let region = send.request.as_ref().and_then(Source::region);
            let is_starved = is_small && mode == Mode::Standard;
            let offered = region.filter(|_| !is_small);
            let offer = offered.and_then(|from| wire.offer(to, TransferId(id), from.part(0, len)));
            let rts = Record::Rts {
                key,
                send: id,
                len: len as u64,
                address: region.map_or(0, |region| region.address()),
                is_starved,
                offer,
            };
            self.send_bare(wire, to, rts)?;
            self.sends[id as usize].is_offered = offer.is_some();
            self.peer(to).traffic.count_rendezvous(len);
            Stage::AwaitingMatch { is_rts: true }
        };
        let number = self.peer(to).traffic.sent_messages();
        let send = &mut self.sends[id as usize];
        (send.stage, send.number) = (stage, number);
        Ok(())
    }

    fn flush_fragment(&mut self, wire: &mut impl Wire, to: PeerId, id: u32) -> Result<(), Blocked> {
        let Stage::Streaming {
            receive,
            offset,
            wanted,
        } = self.sends[id as usize].stage
        else {
            unreachable!("a send leaves `streams` before its stage changes");
        };
        let record = Record::Data {
            receive,
            offset: offset as u64,
        };
        let fragment = self.peer(to).fragment_for(wanted);
        let offset = self.send_part(wire, id, record, (offset, fragment, wanted))?;
        self.sends[id as usize].stage = Stage::Streaming {
            receive,
            offset,
            wanted,
        };
        if offset == wanted {
            self.peer(to).streams.pop_front();
            self.finish_once_settled(to, Request::Send(id));
        }
        Ok(())
    }

    /// A finished request must need no more polling: the program may block elsewhere next.
    pub(super) fn finish_once_settled(&mut self, to: PeerId, request: Request) {
        let held = &mut self.peer(to).unsettled;
        if held.settled >= held.taken {
            return self.finish(request);
        }
        held.waiting.push_back((held.taken, request));
        if let Request::Send(id) = request {
            self.sends[id as usize].stage = Stage::Settling;
        }
    }

    pub(super) fn finish(&mut self, request: Request) {
        match request {
            Request::Send(id) if self.sends[id as usize].is_cancelling => self.send_cancel(id),
            Request::Send(id) => self.finish_send(id, Outcome::Done),
            Request::Receive(id) => self.finish_receive(id, Outcome::Done),
        }
    }
}

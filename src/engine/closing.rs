//! The closing handshake, and what happens when a peer is lost.

use super::arrival::{Arrival, Body, Incoming, Place};
use super::peer::{Handshake, Life, Peer};
use super::receive::Phase;
use super::send::Stage;
use super::{Claim, Client, Engine, Loss, Outcome, PeerId, Record};

impl<C: Client> Engine<C> {
    /// Sends `Close` to every peer that we have dealt with. Nothing may be started afterwards,
    /// but what is under way still finishes. Call `flush` next.
    pub fn begin_close(&mut self) {
        self.is_closing = true;
        self.decline_all(|_| true);
        let unfinished = self.unfinished_peers();
        for id in self.remote_peers() {
            let peer = self.peer(id);
            let is_known = peer.traffic.sent_messages() + peer.traffic.received_messages > 0;
            // A peer that began to close first may have left, unless it still needs us.
            let is_there = match peer.life {
                Life::Open => is_known || !peer.envelopes.is_empty() || owes_notice(peer),
                Life::Closing => unfinished.binary_search(&id).is_ok(),
                Life::Closed | Life::Failed => false,
            };
            if is_there {
                self.ready_peer(id).handshake = Handshake::CloseQueued;
            }
        }
    }

    /// Whether everything that we owe has been delivered.
    pub fn is_quiet(&self) -> bool {
        !self.has_unfinished() && self.owed_notices().next().is_none()
    }

    /// The peers that wait for a control record of ours, some of them twice.
    fn owed_notices(&self) -> impl Iterator<Item = PeerId> {
        let peers = self.ready.iter().chain(&self.backlog).copied();
        peers.filter(|id| owes_notice(&self.peers[id.index()]))
    }

    /// The peers with an unfinished request, or that wait for a control record of ours.
    pub fn unfinished_peers(&self) -> Vec<PeerId> {
        let mut peers = Vec::from_iter(self.owed_notices());
        // Either table can be very long, so walk the shorter.
        if self.peers.len() < self.sends.len() + self.receives.len() {
            let ids = (0..self.peers.len() as u32).map(PeerId);
            peers.extend(ids.filter(|id| self.peers[id.index()].requests > 0));
        } else {
            peers.extend(self.sends.iter().map(|(_, send)| send.peer));
            peers.extend(self.receives.iter().map(|(_, receive)| receive.peer));
        }
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    /// Whether this peer may not yet have read all that we sent, or may still be sending. A peer
    /// that is closing too does not acknowledge.
    pub fn awaits_ack(&self, id: PeerId) -> bool {
        let peer = &self.peers[id.index()];
        match peer.handshake {
            Handshake::CloseQueued | Handshake::AckQueued => true,
            Handshake::AwaitingAck { .. } => peer.life == Life::Open,
            Handshake::Idle | Handshake::Acknowledged => false,
        }
    }

    /// Fails whatever is left once the transports have closed. Returns the requests whose
    /// buffers a library or a peer may still be using, which must never be freed.
    pub fn abandon(&mut self) -> (Vec<C::Send>, Vec<C::Receive>) {
        // These may not have arrived. Fail them now, as `Loss::Closed` below would report success.
        let sends = self.sends.iter();
        let unsure = sends
            .filter(|(_, send)| matches!(send.stage, Stage::Settling | Stage::AwaitingCancelAck));
        for id in unsure.map(|(id, _)| id).collect::<Vec<_>>() {
            self.sends[id].is_cancelling = false;
            self.finish_send(id as u32, Outcome::Failed);
        }
        for id in self.remote_peers() {
            self.lose(id, Loss::Closed);
        }
        self.peer(PeerId::SELF).streams.clear();
        self.end_requests_with(PeerId::SELF, &Loss::Closed);
        self.end_receives(Outcome::Failed, |_, _| true);
        let sends = self.sends.drain().filter_map(|send| send.request).collect();
        (
            sends,
            self.receives
                .drain()
                .map(|receive| receive.request)
                .collect(),
        )
    }

    /// Whether this peer has died or proved unreachable.
    pub fn has_failed(&self, id: PeerId) -> bool {
        self.peers[id.index()].life == Life::Failed
    }

    /// Whether a failed peer's process is proved to have ended. If not, it is cut off: it may be
    /// running and sending, and its launcher sees nothing wrong.
    pub fn has_exited(&self, id: PeerId) -> bool {
        self.peers[id.index()].has_exited
    }

    /// Whether the transport has reported this peer closed or failed.
    pub fn is_gone(&self, id: PeerId) -> bool {
        self.peers[id.index()].is_gone()
    }

    /// Whether a transport is moving payload to or from this peer, out of the engine's sight.
    pub fn has_bulk_with(&self, id: PeerId) -> bool {
        let mut sends = self.sends.iter().map(|(_, send)| send);
        let mut receives = self.receives.iter().map(|(_, receive)| receive);
        let is_moving = |stage| matches!(stage, Stage::Direct | Stage::Releasing { .. });
        sends.any(|send| send.peer == id && is_moving(send.stage))
            || receives.any(|receive| receive.peer == id && receive.phase == Phase::Direct)
    }

    /// Whether this peer still takes new messages.
    pub fn is_open(&self, id: PeerId) -> bool {
        self.peers[id.index()].life == Life::Open
    }

    #[inline]
    pub fn has_losses(&self) -> bool {
        !self.losses.is_empty()
    }

    /// The peers that can send no new message, each once: they are lost, or their `Close` has
    /// arrived. Only the client knows which receives wait for them.
    pub fn take_losses(&mut self) -> Vec<(PeerId, Loss)> {
        std::mem::take(&mut self.losses)
    }

    pub(super) fn on_close(&mut self, from: PeerId) {
        let peer = &mut self.peers[from.index()];
        if peer.life == Life::Open {
            peer.life = Life::Closing;
            // No envelope follows a `Close`, and not every network tells when a peer has left.
            self.budget.close_account(&mut peer.account);
            // The fast path does not look at `life`. Taking its credit sends new sends the slow
            // way, where they fail.
            peer.credit.bytes = 0;
            self.losses.push((from, Loss::Closed));
        }
        if peer.handshake == Handshake::Idle {
            self.ready_peer(from).handshake = Handshake::AckQueued;
        }
    }

    pub(super) fn on_close_ack(&mut self, from: PeerId) {
        if let Handshake::AwaitingAck { is_outdated } = self.peer(from).handshake {
            self.peer(from).handshake = Handshake::Acknowledged;
            if is_outdated {
                self.renew_close(from);
            }
        }
    }

    /// A request has finished while we close, perhaps with records that followed our `Close`.
    /// A network may discard what is unread when we leave, so they need an acknowledgement too.
    #[cold]
    pub(super) fn renew_close(&mut self, id: PeerId) {
        let peer = self.peer(id);
        match peer.handshake {
            Handshake::AwaitingAck { .. } => {
                peer.handshake = Handshake::AwaitingAck { is_outdated: true };
            }
            Handshake::Acknowledged if peer.life == Life::Open => {
                self.ready_peer(id).handshake = Handshake::CloseQueued;
            }
            _ => {}
        }
    }

    /// Releases a sender that waits for a match that cannot now come.
    #[cold]
    pub(super) fn decline(&mut self, place: Place) {
        let Some(arrival) = self.arrival_at(place) else {
            return;
        };
        let Some(send) = arrival.send.take().map(|send| send.get()) else {
            return;
        };
        let from = arrival.peer;
        if let Body::AtSender { offer, .. } = arrival.body {
            arrival.body = Body::Unavailable;
            self.refuse_offer(from, send, offer);
        }
        match from {
            PeerId::SELF => self.finish_send(send, Outcome::Failed),
            peer => self.notify(peer, Record::Decline { send }),
        }
    }

    /// Ends everything that depends on a peer. Its whole messages can still be received.
    pub(super) fn lose(&mut self, id: PeerId, loss: Loss) {
        let peer = &mut self.peers[id.index()];
        if peer.is_gone() {
            return;
        }
        // A network may report an exit as a failure. After a `Close` we know better.
        let was_closing = peer.life == Life::Closing;
        let loss = if was_closing { Loss::Closed } else { loss };
        // A peer that we never dealt with leaves without a `Close`. If only our recall has found
        // it out of reach, that is no cause for alarm.
        let is_stranger = peer.traffic.sent_messages() + peer.traffic.received_messages == 0;
        let is_harmless = is_stranger && peer.requests == 0 && peer.account.recalled > 0;
        peer.life = if loss == Loss::Closed {
            Life::Closed
        } else {
            Life::Failed
        };
        peer.handshake = Handshake::Idle;
        peer.credit.bytes = 0;
        self.budget.close_account(&mut peer.account);
        peer.refused_notices = 0;
        (peer.envelopes, peer.streams, peer.notices, peer.unsettled) = Default::default();
        for incoming in std::mem::take(&mut peer.incoming) {
            if let Incoming::Buffer {
                place, span, len, ..
            } = incoming
            {
                self.free(span, len);
                if let Some(arrival) = self.arrival_at(place) {
                    arrival.body = Body::Unavailable;
                }
            }
        }
        if !is_stranger {
            self.decline_all(|peer| peer == id);
        }
        self.end_requests_with(id, &loss);
        if !was_closing {
            self.losses
                .push((id, if is_harmless { Loss::Closed } else { loss }));
        }
    }

    /// Ends the requests with a lost peer, except direct transfers, which their transport ends.
    fn end_requests_with(&mut self, peer: PeerId, loss: &Loss) {
        let sends = self.sends.iter().filter(|(_, send)| send.peer == peer);
        for (id, stage) in sends
            .map(|(id, send)| (id as u32, send.stage))
            .collect::<Vec<_>>()
        {
            match stage {
                Stage::Direct | Stage::Releasing { .. } => {}
                // The whole message had left, and the peer closed without asking for more.
                Stage::Settling if *loss == Loss::Closed => self.finish_send(id, Outcome::Done),
                // It left without reading the cancel, and may well have received the message.
                Stage::AwaitingCancelAck if *loss == Loss::Closed => {
                    self.finish_send(id, Outcome::Done)
                }
                _ => self.finish_send(id, Outcome::Failed),
            }
        }
        let receives = self
            .receives
            .iter()
            .filter(|(_, receive)| receive.peer == peer);
        let phases = receives.map(|(id, receive)| (id as u32, receive.phase));
        for (id, phase) in phases.collect::<Vec<_>>() {
            match phase {
                Phase::Direct => {}
                Phase::Answering => self.finish_receive(id, Outcome::Done),
                _ => self.finish_receive(id, Outcome::Failed),
            }
        }
    }

    /// Fails the sends of these peers that wait for a match here. Call `flush` next.
    pub fn decline_all(&mut self, is_meant: impl Fn(PeerId) -> bool) {
        let waits = |arrival: &Arrival| arrival.send.is_some() && is_meant(arrival.peer);
        let unexpected = self.unexpected.entries();
        let unexpected = unexpected
            .filter_map(|(handle, _, arrival)| waits(arrival).then_some(Place::Unexpected(handle)));
        let claimed = self.claimed.iter();
        let claimed = claimed.filter_map(|(id, (_, arrival))| {
            waits(arrival).then_some(Place::Claimed(Claim(id as u32)))
        });
        for place in unexpected.chain(claimed).collect::<Vec<_>>() {
            self.decline(place);
        }
    }

    pub fn remote_peers(&self) -> impl Iterator<Item = PeerId> + use<C> {
        (1..self.peers.len() as u32).map(PeerId)
    }
}

/// A peer waits neither for credit that it did not ask for, nor for a recall, a request for a
/// receipt, or their answers.
fn owes_notice(peer: &Peer) -> bool {
    let mut notices = peer.notices.iter();
    notices.any(|(record, _)| {
        !matches!(
            record,
            Record::Credit {
                is_answer: false,
                ..
            } | Record::CreditRecall
                | Record::CreditReturn { .. }
                | Record::ReceiptRequest { .. }
                | Record::Receipt { .. }
        )
    })
}

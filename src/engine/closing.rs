//! The closing handshake, and what happens when a peer is lost.

use super::peer::{Farewell, Incoming, Life, Peer, Place};
use super::receive::{Body, Phase};
use super::send::Stage;
use super::{Claim, Client, Engine, Loss, Outcome, PeerId, Record};

impl<C: Client> Engine<C> {
    /// Says farewell to every peer that we have dealt with. Nothing may be started afterwards,
    /// but what is under way still finishes. `flush` next.
    pub fn begin_close(&mut self) {
        self.is_closing = true;
        for place in self.places() {
            self.decline(place);
        }
        for id in self.remote_peers() {
            let peer = self.peer(id);
            let is_known = peer.traffic.sent_messages() + peer.traffic.received_messages > 0;
            if peer.life == Life::Open && (is_known || peer.has_queued()) {
                self.busy_peer(id).farewell = Farewell::Queued(Record::Close);
            }
        }
    }

    /// Whether everything that we owe has been delivered.
    pub fn is_quiet(&self) -> bool {
        self.sends.is_empty()
            && self.receives.is_empty()
            && !self
                .busy
                .iter()
                .any(|id| owes_notice(&self.peers[id.index()]))
    }

    /// The peers that keep us from being quiet.
    pub fn unfinished_peers(&self) -> Vec<PeerId> {
        let sends = self.sends.iter().map(|(_, send)| send.peer);
        let receives = self.receives.iter().map(|(_, receive)| receive.peer);
        let notices = self
            .busy
            .iter()
            .filter(|id| owes_notice(&self.peers[id.index()]));
        let mut peers: Vec<_> = sends.chain(receives).chain(notices.copied()).collect();
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    /// Whether our farewell is unanswered, so that messages from this peer may still be coming.
    pub fn awaits_answer(&self, id: PeerId) -> bool {
        let peer = &self.peers[id.index()];
        match peer.farewell {
            Farewell::Queued(_) => true,
            Farewell::Sent => peer.life == Life::Open,
            Farewell::None | Farewell::Answered => false,
        }
    }

    /// Fails whatever is left once the transports have closed. Returns the requests whose
    /// buffers a library or a peer may still be using, which must never be freed.
    pub fn abandon(&mut self) -> (Vec<C::Send>, Vec<C::Receive>) {
        // Losing a peer in good order would count these as delivered.
        let sends = self.sends.iter();
        let unsure = sends
            .filter(|(_, send)| matches!(send.stage, Stage::Settling | Stage::AwaitingVerdict));
        for id in unsure.map(|(id, _)| id).collect::<Vec<_>>() {
            self.sends[id].is_cancelling = false;
            self.finish_send(id as u32, Outcome::Failed);
        }
        for id in self.remote_peers() {
            self.lose(id, Loss::Closed);
        }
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

    /// Whether this peer still takes new messages.
    pub fn is_open(&self, id: PeerId) -> bool {
        self.peers[id.index()].life == Life::Open
    }

    #[inline]
    pub fn has_losses(&self) -> bool {
        !self.losses.is_empty()
    }

    /// The peers lost since the last call. Only the client knows which receives wait for them.
    pub fn take_losses(&mut self) -> Vec<(PeerId, Loss)> {
        std::mem::take(&mut self.losses)
    }

    pub(super) fn on_close(&mut self, from: PeerId) {
        let peer = &mut self.peers[from.index()];
        peer.life = Life::Closing;
        // Its last envelope is behind us, and not every network will tell when it has gone.
        self.budget.close_account(&mut peer.account);
        // With no credit, new sends leave the fast path and are refused. Queued ones ask for more.
        peer.allowance.bytes = 0;
        if peer.farewell == Farewell::None {
            self.busy_peer(from).farewell = Farewell::Queued(Record::CloseAnswer);
        }
    }

    pub(super) fn on_close_answer(&mut self, from: PeerId) {
        self.peer(from).farewell = Farewell::Answered;
    }

    /// Releases a sender that waits for a match that cannot now come.
    #[cold]
    pub(super) fn decline(&mut self, place: Place) {
        let Some(arrival) = self.arrival_at(place) else {
            return;
        };
        let Some(send) = arrival.send.take() else {
            return;
        };
        if let Body::Offered(_) = arrival.body {
            arrival.body = Body::Unavailable;
        }
        match arrival.peer {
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
        // A network cannot tell a crash from an exit, but a farewell can.
        let loss = if peer.life == Life::Closing {
            Loss::Closed
        } else {
            loss
        };
        peer.life = if loss == Loss::Closed {
            Life::Closed
        } else {
            Life::Failed
        };
        peer.farewell = Farewell::Answered;
        peer.allowance.bytes = 0;
        self.budget.close_account(&mut peer.account);
        (peer.envelopes, peer.streams, peer.notices, peer.held) = Default::default();
        if let Incoming::Stash { place, len, .. } = std::mem::take(&mut peer.incoming) {
            self.release_held(len);
            if let Some(arrival) = self.arrival_at(place) {
                arrival.body = Body::Unavailable;
            }
        }
        for place in self.places() {
            if self
                .arrival_at(place)
                .is_some_and(|arrival| arrival.peer == id)
            {
                self.decline(place);
            }
        }
        self.end_requests_with(id, &loss);
        self.losses.push((id, loss));
    }

    /// Leaves out those whose buffers a transport has: it ends each of them itself.
    fn end_requests_with(&mut self, peer: PeerId, loss: &Loss) {
        let sends = self.sends.iter().filter(|(_, send)| send.peer == peer);
        for (id, stage) in sends
            .map(|(id, send)| (id as u32, send.stage))
            .collect::<Vec<_>>()
        {
            match stage {
                Stage::Direct => {}
                // It would not have left in good order while still waiting for this.
                Stage::Settling if *loss == Loss::Closed => self.finish_send(id, Outcome::Done),
                // It left without reading the cancel, and may well have received the message.
                Stage::AwaitingVerdict if *loss == Loss::Closed => {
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
                Phase::Direct | Phase::Cma { .. } => {}
                Phase::Answering => self.finish_receive(id, Outcome::Done),
                _ => self.finish_receive(id, Outcome::Failed),
            }
        }
    }

    fn places(&self) -> Vec<Place> {
        let unexpected = self
            .unexpected
            .entries()
            .map(|(handle, ..)| Place::Unexpected(handle));
        let claimed = self
            .claimed
            .iter()
            .map(|(id, _)| Place::Claimed(Claim(id as u32)));
        unexpected.chain(claimed).collect()
    }

    pub fn remote_peers(&self) -> impl Iterator<Item = PeerId> + use<C> {
        (1..self.peers.len() as u32).map(PeerId)
    }
}

/// Nobody waits for credit that was not asked for.
fn owes_notice(peer: &Peer) -> bool {
    let mut notices = peer.notices.iter();
    notices.any(|(record, _)| {
        !matches!(
            record,
            Record::Credit {
                is_answer: false,
                ..
            }
        )
    })
}

//! Large messages whose payload is offered to the receiver along with their RTS.
//!
//! The match then starts the transfer, and no CTS comes between. The receiver takes or refuses
//! each offer exactly once. After a refusal the message goes on as if there had been none, but its
//! send does not finish until the transport has let go of the buffer.

use super::receive::Phase;
use super::send::Stage;
use super::{
    Client, Engine, Moved, Offer, OfferKey, Outcome, PeerId, Record, Sink, Taking, Task,
    TransferId, Wire,
};
use crate::sys::region::Region;

impl<C: Client> Engine<C> {
    /// For a receive that has matched. Returns whether it took the offer, rather than refuse it.
    pub(super) fn answer_offer(&mut self, wire: &mut impl Wire, id: u32, offer: Offer) -> bool {
        let receive = &mut self.receives[id as usize];
        let (from, len, TransferId(send)) = (receive.peer, receive.envelope.len, offer.send);
        let into = receive.request.region().filter(|_| receive.wanted == len);
        let take = |into: Region| wire.take_offer(from, TransferId(id), into.part(0, len), offer);
        let Some(taking) = into.and_then(take) else {
            wire.refuse_offer(from, offer.send);
            return false;
        };
        receive.phase = Phase::Direct;
        match taking {
            Taking::WithSender => self.notify(from, Record::Fin { send }),
            Taking::Alone => receive.owed_fin = Some(send),
        }
        true
    }

    /// For a message that will never be received.
    pub(super) fn refuse_offer(&mut self, from: PeerId, send: u32, offer: Option<OfferKey>) {
        if offer.is_some() && !self.peer(from).is_gone() {
            self.tasks.push_back(Task::Refuse(from, send));
        }
    }

    /// Keeps a send that is over until its offer is.
    #[cold]
    pub(super) fn await_release(&mut self, id: u32, outcome: Outcome) {
        let send = &mut self.sends[id as usize];
        let is_answered = !self.peers[send.peer.index()].is_gone();
        send.stage = Stage::Releasing {
            outcome,
            is_answered,
        };
        self.tasks.push_back(Task::Release(id));
    }

    pub(super) fn release_offer(&mut self, wire: &mut impl Wire, id: u32) {
        let Some(send) = self.sends.get(id as usize).filter(|send| send.is_offered) else {
            return;
        };
        let is_answered = match send.stage {
            // Its number has passed to another send.
            Stage::AwaitingMatch { .. } => return,
            Stage::Releasing { is_answered, .. } => is_answered,
            _ => true,
        };
        wire.end_offer(send.peer, TransferId(id), is_answered);
    }

    pub(super) fn on_offer_ended(&mut self, id: u32, moved: Moved) {
        let Some(send) = self.sends.get_mut(id as usize) else {
            return;
        };
        send.is_offered = false;
        if let Stage::Releasing { outcome, .. } = send.stage {
            let is_cut_short = outcome == Outcome::Done && moved == Moved::Failed;
            self.finish_send(
                id,
                if is_cut_short {
                    Outcome::Failed
                } else {
                    outcome
                },
            );
        }
    }
}

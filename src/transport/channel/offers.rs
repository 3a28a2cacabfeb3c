//! Transfers that the sender begins, so that the library's handshake is the only one.

use super::Channel;
use super::transfer::{Fate, Posted, Side, Transfer};
use crate::engine::{Offer, OfferKey, PeerId, Taking, TransferId};
use crate::sys::region::Region;
use crate::transport::network::{Chunk, Fabric, Host, Offering, Token};

/// An offer that waits for its match pins memory here, and a descriptor at its receiver. Further
/// messages make two handshakes, which those before them hide.
const MOST_TO_ONE_PEER: usize = 16;
const MOST_IN_ALL: usize = 128;

/// No ticket has this value, so no copied bytes are taken for an offer's.
const NO_TICKET: u64 = u64::MAX;

impl<F: Fabric, H: Host> Channel<F, H> {
    pub(super) fn make_offer(
        &mut self,
        peer: PeerId,
        id: TransferId,
        from: Region,
    ) -> Option<OfferKey> {
        let (state, len) = (&self.state, from.size());
        let (link, packet_size) = (&state.links[peer], state.abilities.packet_size);
        // A peer that has written to us knows who we are.
        let may_offer = link.is_open()
            && link.next_in != 0
            && link.outbox.has_room(&state.abilities)
            && (link.account.iter()).all(|it| it.admits_offer(packet_size, &state.pool))
            && link.offers.len() < MOST_TO_ONE_PEER
            && state.open_offers < MOST_IN_ALL;
        if !may_offer || len == 0 || self.fabric.chunk_len(peer, len) < len {
            return None;
        }
        let offering = self.fabric.offer(self.whole_chunk(peer, id, from))?;
        let side = Side::Offer {
            is_exposed: matches!(offering, Offering::Exposed(_)),
            is_open: true,
        };
        let state = &mut self.state;
        let key = state.add_transfer(Transfer::new(peer, id, from, NO_TICKET, side), 1);
        let link = &mut state.links[peer];
        link.offers.push(key);
        link.note_rendezvous();
        if let (Some(account), Offering::Sent(_)) = (&mut link.account, offering) {
            account.spend_on_offer(peer, &mut state.pool);
        }
        state.open_offers += 1;
        let (Offering::Sent(key) | Offering::Exposed(key)) = offering;
        Some(key)
    }

    pub(super) fn accept_offer(
        &mut self,
        peer: PeerId,
        id: TransferId,
        into: Region,
        offer: Offer,
    ) -> Option<Taking> {
        if !self.state.links[peer].is_open() {
            return None;
        }
        let taking = (self.fabric).take(self.whole_chunk(peer, offer.send, into), offer)?;
        let whole = Posted {
            offset: 0,
            len: into.size(),
            fate: Fate::Awaited,
        };
        let side = Side::Receive {
            chunks: vec![whole],
            copied_to: None,
        };
        (self.state).add_transfer(Transfer::new(peer, id, into, NO_TICKET, side), 1);
        Some(taking)
    }

    /// A peer that has not answered may still be reading, so its offer ends as a lost chunk does.
    pub(super) fn recall_offer(&mut self, peer: PeerId, id: TransferId, is_answered: bool) {
        let state = &mut self.state;
        if !is_answered {
            // Unless the loss was ours to report, the engine has found the peer at fault.
            return state.fail_as_malformed(peer);
        }
        let mut keys = state.links[peer].offers.iter().copied();
        let Some(key) = keys.find(|&key| state.transfers[key].id == id) else {
            return;
        };
        state.close_offer(key);
        if let Side::Offer {
            is_exposed: true, ..
        } = state.transfers[key].side
        {
            if !self.is_shut_down {
                self.fabric.revoke(Token::Chunk(peer, key as u32, 0));
            }
            state.chunk_completed(key, 0, Ok(()));
            state.make_ready(peer);
        } else {
            state.bytes_started += state.transfers[key].region.size();
        }
    }

    /// The only chunk of the next transfer to be added.
    fn whole_chunk(&self, peer: PeerId, send: TransferId, region: Region) -> Chunk {
        Chunk {
            peer,
            tag: send.0.into(),
            region,
            token: Token::Chunk(peer, self.state.transfers.vacant_key() as u32, 0),
        }
    }
}

//! Learns how much of what we sent a peer has read, so that a close can tell whether a silent peer
//! still lacks anything.

use super::credit::cost;
use super::peer::{Life, Peer};
use super::{Client, Engine, PeerId, Record};

/// A host takes this much for a process that does not run, in a socket or in posted buffers.
const HELD_BY_HOST: u64 = 8 << 10;
/// Bounds the packets that receipts add, however many peers there are.
const REQUESTS_PER_TICK: usize = 32;

impl<C: Client> Engine<C> {
    /// Call at each tick, and then `flush`. A peer is asked once a burst to it has ended, if it is
    /// reached by a transport that `may_discard` what is unread when we close.
    pub fn request_receipts(&mut self, may_discard: impl Fn(PeerId) -> bool) {
        // The answer to our `Close` says as much.
        let mut left = if self.is_closing {
            0
        } else {
            REQUESTS_PER_TICK
        };
        for id in self.remote_peers().filter(|&id| may_discard(id)) {
            let peer = self.peer(id);
            let position = sent(peer);
            let is_idle = std::mem::replace(&mut peer.receipts.at_last_tick, position) == position
                && peer.requests == 0
                && peer.life == Life::Open;
            if left > 0 && is_idle && position.wrapping_sub(peer.receipts.requested) > HELD_BY_HOST
            {
                (peer.receipts.requested, left) = (position, left - 1);
                self.notify(id, Record::ReceiptRequest { position });
            }
        }
    }

    /// Whether the peer has read all of our finished sends, but for what its host would hold.
    pub fn is_delivered(&self, id: PeerId) -> bool {
        let peer = &self.peers[id.index()];
        sent(peer).wrapping_sub(peer.receipts.confirmed) <= HELD_BY_HOST
    }

    pub(super) fn on_receipt(&mut self, from: PeerId, position: u64) {
        let receipts = &mut self.peer(from).receipts;
        if position == receipts.requested {
            receipts.confirmed = position;
        }
    }
}

fn sent(Peer { traffic, .. }: &Peer) -> u64 {
    let envelopes = traffic.sent_messages().wrapping_mul(cost(0) as u64);
    (envelopes.wrapping_add(traffic.eager_bytes)).wrapping_add(traffic.rendezvous_bytes)
}

//! Gives the numbers of departed peers to new ones, so that a server's tables stay small.

use std::collections::HashSet;

use super::Worker;
use crate::engine::{Client, PeerId};
use crate::transport::shm::LinkId;
use crate::worker::router::Route;

impl<C: Client> Worker<C> {
    /// Whether a network holds records for this peer that have yet to leave.
    pub fn has_packets_for(&mut self, peer: PeerId) -> bool {
        (self.router.network(peer)).is_some_and(|network| network.has_packets_for(peer))
    }

    /// Gives up a network's peer, which a later poll reports as closed.
    pub fn dismiss(&mut self, peer: PeerId) {
        if let Some(network) = self.router.network(peer) {
            network.dismiss(peer);
        }
    }

    /// Forgets those of `peers` that nothing here refers to any longer, and returns them. The
    /// caller must never use their numbers again, unless `connect` returns them.
    ///
    /// The peers must have been lost, or have said that they are closing. Not every network tells
    /// when such a peer has left, so one call dismisses it and a later one forgets it.
    pub fn forget(&mut self, mut peers: Vec<PeerId>) -> Vec<PeerId> {
        self.router.forget_departed_links();
        let senders = self.engine.unmatched_messages().map(|message| message.peer);
        let senders = HashSet::<_>::from_iter(senders);
        peers.retain(|&peer| {
            let route = self.router.routes[peer.index()];
            let Some(network) = self.router.network(peer) else {
                return matches!(route, Route::Shm(LinkId::GONE));
            };
            if senders.contains(&peer) || self.engine.depends_on(peer) {
                return false;
            }
            if !network.has_packets_for(peer) {
                network.dismiss(peer);
            }
            self.engine.is_gone(peer) && network.forget(peer)
        });
        let forgotten = self.engine.forget_peers(peers);
        for (peer, traffic) in &forgotten {
            self.forgotten_traffic.add(traffic);
            self.router.routes[peer.index()] = Route::None;
        }
        let routes = &self.router.routes;
        let is_routed = |peer: PeerId| !matches!(routes[peer.index()], Route::None);
        (self.by_worker).retain(|_, &mut peer| peer == PeerId::SELF || is_routed(peer));
        forgotten.into_iter().map(|(peer, _)| peer).collect()
    }
}

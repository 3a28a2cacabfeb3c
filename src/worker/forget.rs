//! Gives the numbers of departed peers to new ones, so that a server's tables stay small.

use super::Worker;
use crate::engine::{Client, PeerId};
use crate::transport::shm::LinkId;
use crate::worker::router::Route;

impl<C: Client> Worker<C> {
    /// Forgets those of `peers` that nothing here refers to any longer, and returns them. The
    /// caller must never use their numbers again, unless `connect` returns them.
    ///
    /// A network's peers are kept, as its library may still report on them.
    pub fn forget(&mut self, mut peers: Vec<PeerId>) -> Vec<PeerId> {
        self.router.forget_departed_links();
        let routes = &self.router.routes;
        peers.retain(|peer| matches!(routes[peer.index()], Route::Shm(LinkId::GONE)));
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

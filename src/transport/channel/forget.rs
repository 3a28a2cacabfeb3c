//! Frees what a lost link has left, so that its peer's number can go to another.

use super::audit::Sweep;
use super::link::{Link, Queue};
use super::{Channel, State};
use crate::engine::PeerId;
use crate::transport::network::{Fabric, Host};

impl<F: Fabric, H: Host> Channel<F, H> {
    /// Returns whether nothing here, or in the fabric, can name the peer any longer.
    pub(super) fn forget_link(&mut self, peer: PeerId) -> bool {
        let Some(is_resolved) = self.state.links.get(peer).map(Link::is_resolved) else {
            return true;
        };
        if self.is_shut_down
            || self.state.refers_to(peer)
            || is_resolved && !self.fabric.forget(peer)
        {
            return false;
        }
        self.state.links.remove(peer);
        // The sweep starts again, as its place may now lie past the end.
        let mut links = std::mem::take(&mut self.sweep.links);
        links.retain(|&other| other != peer);
        self.sweep = Sweep::default();
        self.sweep.links = links;
        true
    }
}

impl State {
    fn refers_to(&self, peer: PeerId) -> bool {
        let link = &self.links[peer];
        !link.is_lost()
            || link.queue != Queue::None
            || link.health.is_visited
            || link.health.is_probed
            || !link.outbox.is_empty()
            || !link.transfers.is_empty()
            || self.opened.contains(&peer)
            || self.owed.contains(&peer)
            || self.resolving.contains(&peer)
            || self.to_remind.contains(&peer)
            || self.to_cancel.iter().any(|token| token.peer() == peer)
    }
}

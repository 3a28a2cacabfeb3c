//! What is kept for each peer.

use std::collections::VecDeque;

use super::address::Address;
use super::bulk::{Fragments, Outbox};
use super::library::Remote;
use super::window::{Allowance, Tally};
use crate::engine::PeerId;
use crate::transport::WorkerId;
use crate::transport::network::SenderId;

pub struct Link {
    pub worker: WorkerId,
    pub sender: SenderId,
    pub address: Address,
    pub remote: Remote,
    /// Whether the library reaches it through its shm device.
    pub is_local: bool,
    /// The peer's number for us, once it has told us.
    pub alias: Option<u32>,
    pub sequence: u32,
    pub allowance: Allowance,
    pub tally: Tally,
    pub held: Held,
    /// How to take bulk data from this peer. `None` has it sent as records.
    pub fragments: Option<Fragments>,
    pub outbox: Outbox,
    pub is_lost: bool,
}

/// Indexed by peer, with gaps for peers on other routes.
#[derive(Default)]
pub struct Links(Vec<Option<Link>>);

impl Links {
    pub fn insert(&mut self, peer: PeerId, link: Link) {
        if self.0.len() <= peer.index() {
            self.0.resize_with(peer.index() + 1, || None);
        }
        self.0[peer.index()] = Some(link);
    }

    /// `None` if the peer is unknown or lost.
    #[inline]
    pub fn live(&mut self, peer: PeerId) -> Option<&mut Link> {
        let link = self.0.get_mut(peer.index())?.as_mut();
        link.filter(|link| !link.is_lost)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Link> {
        self.0.iter().flatten()
    }
}

/// The records that the library has not finished sending, oldest first. It may finish them in any
/// order, but the engine hears of them in this one.
#[derive(Default)]
pub struct Held(VecDeque<(u32, bool)>);

impl Held {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, sequence: u32) {
        self.0.push_back((sequence, false));
    }

    /// Returns how many of the oldest are now settled.
    pub fn finish(&mut self, sequence: u32) -> usize {
        if let Some((_, is_over)) = self.0.iter_mut().find(|(held, _)| *held == sequence) {
            *is_over = true;
        }
        let count = self.0.iter().take_while(|(_, is_over)| *is_over).count();
        self.0.drain(..count);
        count
    }
}

#[cfg(test)]
mod tests {
    use super::Held;

    #[test]
    fn records_settle_in_the_order_sent() {
        let mut held = Held::default();
        [4, 6, 7]
            .into_iter()
            .for_each(|sequence| held.push(sequence));
        assert_eq!([6, 4, 7].map(|sequence| held.finish(sequence)), [0, 2, 1]);
    }
}

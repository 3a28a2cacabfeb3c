//! What the worker knows of each peer beside its route: who it is, where, and its board.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::RangeInclusive;
use std::ptr::NonNull;

use super::Worker;
use super::address::WorkerAddress;
use super::router::Route;
use crate::engine::{Client, PeerId};
use crate::sys::sync::PresenceHandle;
use crate::transport::{Kind, WorkerId};

/// Less is sent eagerly, and more is not worth the memory.
const PACKED_WHOLE: RangeInclusive<usize> = (64 << 10) + 1..=64 << 20;

/// What is kept of a peer's address.
pub(super) struct PeerInfo {
    host: Box<str>,
    worker: WorkerId,
    memory_domain: u64,
    /// Whether it is of our own job, and so closes when we do.
    pub is_sibling: bool,
}

impl PeerInfo {
    /// `address` is that of the worker, or of one like it.
    pub fn new(worker: WorkerId, address: &WorkerAddress, is_sibling: bool) -> Self {
        let place = &address.place;
        let hasher = BuildHasherDefault::<DefaultHasher>::new();
        Self {
            host: place.host.as_str().into(),
            worker,
            memory_domain: match address.shm {
                Some(_) => hasher.hash_one((&place.host, &place.boot, place.net_namespace)),
                None => worker.0,
            },
            is_sibling,
        }
    }
}

impl<C: Client> Worker<C> {
    pub fn host_of(&self, peer: PeerId) -> &str {
        &self.peers[peer.index()].host
    }

    /// `None` for this process.
    pub fn transport_to(&self, peer: PeerId) -> Option<Kind> {
        self.router.kind(peer)
    }

    /// Whether a scattered message of this length does best as one packed copy.
    pub fn packs_whole(&self, peer: PeerId, len: usize) -> bool {
        let Route::Network(index, _) = self.router.routes[peer.index()] else {
            return false;
        };
        PACKED_WHOLE.contains(&len)
            && self.router.networks[usize::from(index)]
                .network
                .has_slow_packets()
    }

    /// The peer's name, and a number that is equal only in workers that share memory. Both come
    /// from its address alone, so every rank gets the same answer.
    pub fn identity_of(&self, peer: PeerId) -> (WorkerId, u64) {
        let info = &self.peers[peer.index()];
        (info.worker, info.memory_domain)
    }

    /// The board of this process or of a local peer that is still connected, and its presence.
    /// The handle keeps the board mapped, even after the peer has gone.
    pub fn board_of(&self, peer: PeerId) -> Option<(NonNull<u8>, PresenceHandle)> {
        let shm = self.router.shm.as_ref()?;
        match self.router.routes[peer.index()] {
            Route::Shm(link) => shm.board_of(link),
            _ => (peer == PeerId::SELF).then(|| shm.board()),
        }
    }
}

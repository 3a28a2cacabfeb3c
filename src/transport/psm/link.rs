//! What is kept for each peer, and how a message's tag leads back to its sender.

use std::collections::HashMap;

use super::address::Address;
use super::device::Device;
use super::envelope::{Bare, Envelope, Layout, NO_ALIAS, Name, SEQUENCE_BITS};
use super::library::{Remote, Tag};
use super::staging::Staging;
use crate::engine::{Flow, PeerId};
use crate::transport::WorkerId;
use crate::transport::network::Events;

/// The state of the traffic to and from one peer.
pub struct PsmLink {
    pub worker: WorkerId,
    pub address: Address,
    pub device: Device,
    /// `None` until it is connected, and once a call for it has failed.
    pub remote: Option<Remote>,
    /// The peer's number for us, once it has told us.
    pub alias: u32,
    /// How many chunks the library is sending.
    pub chunks: u32,
    pub staging: Staging,
    /// Whether the library can move a chunk from this peer into our memory.
    pub takes_chunks: bool,
}

/// The links of one endpoint.
#[derive(Default)]
pub struct PsmLinks {
    /// Indexed by peer, with gaps for peers on other routes.
    all: Vec<Option<Box<PsmLink>>>,
    by_name: HashMap<Name, PeerId>,
}

impl PsmLink {
    pub fn new(worker: WorkerId, address: Address, device: Device, takes_chunks: bool) -> Self {
        Self {
            worker,
            address,
            device,
            remote: None,
            alias: NO_ALIAS,
            chunks: 0,
            staging: Staging::default(),
            takes_chunks,
        }
    }
}

impl PsmLinks {
    pub fn insert(&mut self, peer: PeerId, link: PsmLink) {
        if self.all.len() <= peer.index() {
            self.all.resize_with(peer.index() + 1, || None);
        }
        self.by_name.insert(Name::of(link.worker), peer);
        self.all[peer.index()] = Some(Box::new(link));
    }

    #[inline(always)]
    pub fn get(&self, peer: PeerId) -> Option<&PsmLink> {
        self.all.get(peer.index())?.as_deref()
    }

    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut PsmLink> {
        self.all.get_mut(peer.index())?.as_deref_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = &PsmLink> {
        self.all.iter().filter_map(Option::as_deref)
    }

    /// Reports a message that has landed in a posted receive.
    #[inline(always)]
    pub fn accept(&mut self, layout: Layout, tag: Tag, bytes: &[u8], to: &mut impl Events) -> Flow {
        match layout.open_plain(tag) {
            Some(bare) => report(bare, bytes, to),
            None => self.accept_other(layout.open(tag, bytes), bytes, to),
        }
    }

    #[inline(never)]
    fn accept_other(&mut self, it: Option<Envelope>, bytes: &[u8], to: &mut impl Events) -> Flow {
        match it {
            Some(Envelope::Packet) => return to.packet(bytes),
            Some(Envelope::Record(bare)) => return report(bare, bytes, to),
            Some(Envelope::Grant(grant)) => {
                if let Some(&peer) = self.by_name.get(&grant.giver)
                    && let Some(link) = self.get_mut(peer)
                {
                    link.alias = grant.alias;
                    to.credit(peer, grant.credit);
                }
            }
            None => to.dropped(),
        }
        Flow::Continue
    }
}

#[inline(always)]
fn report(bare: Bare, bytes: &[u8], to: &mut impl Events) -> Flow {
    let from = PeerId(bare.alias);
    to.record(from, bare.sequence, SEQUENCE_BITS, bare.header, bytes)
}

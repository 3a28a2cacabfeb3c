//! Hands what arrives to the right link, and on to the listener.

use std::collections::HashMap;

use super::link::Link;
use super::worker::{Offer, Recipient, Worker};
use crate::engine::{Flow, Header, Listener, Loss, Moved, PeerId, TransferId};
use crate::region::Region;
use crate::transport::network::{FRAME_LEN, Intake};

/// The last record to a peer. The engine's kinds are all smaller.
pub const GOODBYE: u8 = u8::MAX;

/// Before its frame, a record says how many bytes its sender has received from its receiver.
pub const PREFIX_LEN: usize = size_of::<u64>() + FRAME_LEN;

/// The links, and the receives that wait for their sender's offer.
#[derive(Default)]
pub struct Peers {
    /// Indexed by peer. Those that other transports serve leave gaps.
    pub links: Vec<Option<Box<Link>>>,
    /// The links that the next poll must visit.
    pub listed: Vec<PeerId>,
    /// By ticket. UCX knows nothing of these, so they can be withdrawn at any time.
    pub posted: HashMap<u64, (PeerId, TransferId, Region)>,
}

impl Peers {
    pub fn link(&mut self, peer: PeerId) -> &mut Link {
        let link = self.links[peer.index()].as_deref_mut();
        link.expect("only connected peers are named")
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Link> {
        self.links.iter_mut().filter_map(Option::as_deref_mut)
    }

    /// Has the next poll visit the link.
    pub fn list(&mut self, peer: PeerId) -> &mut Link {
        if !std::mem::replace(&mut self.link(peer).is_listed, true) {
            self.listed.push(peer);
        }
        self.link(peer)
    }

    /// Fails the receives that a lost peer will never fill.
    pub fn withdraw(&mut self, lost: PeerId, listener: &mut dyn Listener) {
        for (_, (_, transfer, _)) in self.posted.extract_if(|_, (peer, ..)| *peer == lost) {
            listener.bulk_received(transfer, Moved::Failed);
        }
    }
}

/// What one poll delivers to.
pub struct Inbox<'a> {
    pub worker: &'a Worker,
    pub intake: &'a mut Intake,
    pub sorter: Sorter<'a>,
}

impl Recipient for Inbox<'_> {
    fn record(&mut self, record: &[u8]) {
        if let Some((confirmed, framed)) = record.split_first_chunk() {
            self.sorter.confirmed = u64::from_le_bytes(*confirmed);
            self.intake.accept_bytes(framed, &mut self.sorter);
        }
    }

    fn offer(&mut self, ticket: u64, offer: &mut Offer) {
        let peers = &mut *self.sorter.peers;
        if let Some((peer, transfer, into)) = peers.posted.remove(&ticket) {
            let started = self.worker.accept(offer, into);
            peers.list(peer).receiving(transfer, started, into.size());
        }
    }
}

/// Sees each record before the listener does.
pub struct Sorter<'a> {
    pub peers: &'a mut Peers,
    pub listener: &'a mut dyn Listener,
    /// What the latest record said of our bytes.
    pub confirmed: u64,
}

impl Listener for Sorter<'_> {
    fn record(&mut self, peer: PeerId, header: Header, payload: &[u8]) -> Flow {
        let link = self.peers.link(peer);
        if link.is_lost() {
            return Flow::Continue;
        }
        if header.kind == GOODBYE {
            self.peers.list(peer).left();
            return Flow::Continue;
        }
        if link.heard(PREFIX_LEN + payload.len(), self.confirmed) {
            self.peers.list(peer);
        }
        self.listener.record(peer, header, payload)
    }

    fn settled(&mut self, peer: PeerId, count: usize) {
        self.listener.settled(peer, count);
    }

    fn bulk_sent(&mut self, transfer: TransferId, moved: Moved) {
        self.listener.bulk_sent(transfer, moved);
    }

    fn bulk_received(&mut self, transfer: TransferId, moved: Moved) {
        self.listener.bulk_received(transfer, moved);
    }

    fn lost(&mut self, peer: PeerId, loss: Loss) {
        self.listener.lost(peer, loss);
    }
}

//! What is kept for each peer, and the credit that all of them share.

use std::collections::{HashMap, VecDeque};

use super::address::Address;
use super::credit::{Allowance, Tally};
use super::device::{Device, PACKET_SIZE};
use super::envelope::{Credit, Envelope, Name, Plain};
use super::library::Remote;
use crate::engine::{Flow, Header, PeerId};
use crate::transport::network::Events;

/// How many unacknowledged packets the blocking call may have left in the library, for all peers
/// together. It has 1,024 bounce buffers, and spins when they run out.
const BOUNCE_BUFFERS: u32 = 896;

pub struct Link {
    pub address: Address,
    pub device: Device,
    /// `None` until it is connected, and once it is lost.
    pub remote: Option<Remote>,
    /// The peer's number for us, once it has told us.
    pub alias: Option<u32>,
    pub allowance: Allowance,
    pub tally: Tally,
    /// The packets that the library has not finished sending.
    pub pending: u32,
    /// The weight of the chunks that the library is sending.
    pub load: usize,
    /// Whether the library can move a chunk from this peer into our memory.
    pub takes_chunks: bool,
    is_creditor: bool,
    /// Whether it was asked for credit, and has sent none since.
    is_asked: bool,
}

#[derive(Default)]
pub struct Links {
    /// Indexed by peer, with gaps for peers on other routes.
    all: Vec<Option<Link>>,
    by_name: HashMap<Name, PeerId>,
    /// The latest packet's sender, which saves hashing in a run from one peer.
    latest: Option<(Name, PeerId)>,
    /// The lengths of the packets that came from peers before they were added.
    strangers: HashMap<Name, Vec<u16>>,
    /// The peers to which credit is due.
    pub owed: Vec<PeerId>,
    /// The credit that is out on links with acknowledgements, and the peers that may have it.
    unacknowledged: u32,
    creditors: VecDeque<PeerId>,
}

impl Link {
    /// `window` is the peer's, and the device has ours.
    pub fn new(address: Address, device: Device, window: u32, takes_chunks: bool) -> Self {
        Self {
            address,
            device,
            remote: None,
            alias: None,
            allowance: Allowance::new(window),
            tally: Tally::new(device.window),
            pending: 0,
            load: 0,
            takes_chunks,
            is_creditor: false,
            is_asked: false,
        }
    }
}

impl Links {
    pub fn insert(&mut self, peer: PeerId, name: Name, mut link: Link) {
        let early = self.strangers.remove(&name).unwrap_or_default();
        let cost = early.iter().map(|&len| link.device.cost(len.into())).sum();
        if link.tally.consume(cost) {
            self.owed.push(peer);
        }
        if self.all.len() <= peer.index() {
            self.all.resize_with(peer.index() + 1, || None);
        }
        self.all[peer.index()] = Some(link);
        self.by_name.insert(name, peer);
    }

    pub fn get(&self, peer: PeerId) -> Option<&Link> {
        self.all.get(peer.index())?.as_ref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut Link> {
        self.all.get_mut(peer.index())?.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Link> {
        self.all.iter().flatten()
    }

    /// Whether the blocking call is sure to find a bounce buffer.
    #[inline(always)]
    pub fn has_bounce_buffers(&self) -> bool {
        self.unacknowledged < BOUNCE_BUFFERS
    }

    /// Takes the credit for a message of `len` bytes, and says where to send it.
    #[inline(always)]
    pub fn spend(&mut self, peer: PeerId, len: usize) -> Option<Remote> {
        let link = self.all.get_mut(peer.index())?.as_mut()?;
        let cost = link.device.cost(len);
        let remote = link.remote.filter(|_| link.allowance.has_room(cost))?;
        link.allowance.spend(cost);
        if link.device.is_acknowledged {
            self.unacknowledged += cost;
            if !std::mem::replace(&mut link.is_creditor, true) {
                self.creditors.push_back(peer);
            }
        }
        Some(remote)
    }

    /// A peer to ask for its credit. One that has gone quiet would otherwise withhold a little
    /// for ever, and in a large job that adds up to all the bounce buffers.
    pub fn next_creditor(&mut self) -> Option<PeerId> {
        while let Some(peer) = self.creditors.pop_front() {
            let link = self.get_mut(peer)?;
            link.is_creditor = false;
            if link.allowance.outstanding() > 0 && !std::mem::replace(&mut link.is_asked, true) {
                return Some(peer);
            }
        }
        None
    }

    /// Counts a message that has landed in a posted receive, and reports it unless it is credit.
    #[inline(always)]
    pub fn accept(&mut self, tag: u64, bytes: &[u8], events: &mut impl Events) -> Flow {
        match Plain::of(tag) {
            Some(plain) if self.count(PeerId(plain.alias), bytes.len()) => {
                let peer = PeerId(plain.alias);
                let sequence = plain.sequence(events.next_sequence(peer));
                events.record(peer, sequence, plain.header, bytes)
            }
            _ => self.accept_other(tag, bytes, events),
        }
    }

    #[inline(never)]
    fn accept_other(&mut self, tag: u64, bytes: &[u8], events: &mut impl Events) -> Flow {
        match Envelope::open(tag, bytes) {
            Some(Envelope::Packet(name)) => {
                match self.peer(name) {
                    Some(peer) => _ = self.count(peer, bytes.len()),
                    None => self.note_stranger(name, bytes.len()),
                }
                return events.packet(bytes);
            }
            Some(Envelope::KindOnly {
                alias,
                sequence,
                kind,
            }) if self.count(PeerId(alias), bytes.len()) => {
                let header = Header {
                    kind,
                    ..Header::default()
                };
                return events.record(PeerId(alias), sequence, header, bytes);
            }
            Some(Envelope::Credit(credit)) => self.renew(credit),
            _ => events.dropped(),
        }
        Flow::Continue
    }

    /// Returns whether the peer is known.
    #[inline(always)]
    fn count(&mut self, peer: PeerId, len: usize) -> bool {
        let Some(link) = self.get_mut(peer) else {
            return false;
        };
        if link.tally.consume(link.device.cost(len)) {
            self.owed.push(peer);
        }
        true
    }

    /// A stranger gets no credit, so it sends no more than a window.
    #[cold]
    fn note_stranger(&mut self, name: Name, len: usize) {
        let len = len.min(PACKET_SIZE) as u16;
        self.strangers.entry(name).or_default().push(len);
    }

    fn renew(&mut self, credit: Credit) {
        let Some(peer) = self.peer(credit.giver) else {
            return;
        };
        self.owed.extend(credit.asks.then_some(peer));
        if let Some(link) = self.get_mut(peer) {
            (link.alias, link.is_asked) = (credit.alias, false);
            let gain = link.allowance.renew(credit.consumed);
            self.unacknowledged -= gain * u32::from(link.device.is_acknowledged);
        }
    }

    #[inline]
    fn peer(&mut self, name: Name) -> Option<PeerId> {
        if self.latest.is_none_or(|latest| latest.0 != name) {
            self.latest = Some((name, *self.by_name.get(&name)?));
        }
        self.latest.map(|latest| latest.1)
    }
}

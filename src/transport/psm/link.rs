//! What is kept for each peer, and the credit that all of them share.

use std::collections::HashMap;
use std::marker::PhantomData;

use super::address::Address;
use super::credit::{Allowance, Tally};
use super::device::{Device, PACKET_SIZE};
use super::envelope::{Bare, Credit, Envelope, Layout, NO_ALIAS, Name, SEQUENCE_BITS};
use super::library::{Calls, Remote, Tag};
use super::pool::{Holding, Pool};
use super::staging::Staging;
use crate::engine::{Flow, Header, PeerId};
use crate::transport::WorkerId;
use crate::transport::network::Events;

/// The state of the traffic to and from one peer.
pub struct PsmLink {
    pub worker: WorkerId,
    pub address: Address,
    pub device: Device,
    /// `None` until it is connected, and once it is lost.
    pub remote: Option<Remote>,
    /// The peer's number for us, once it has told us.
    pub alias: u32,
    pub allowance: Allowance,
    pub tally: Tally,
    /// The packets that the library has not finished sending.
    pending: u32,
    /// Shorter records may go bare. None may while a packet is pending, as it could overtake more
    /// than its short sequence number can tell.
    bare_below: u16,
    /// How many chunks the library is sending.
    pub chunks: u32,
    pub staging: Staging,
    /// Whether the library can move a chunk from this peer into our memory.
    pub takes_chunks: bool,
    holding: Holding,
    /// Whether it was asked for credit, and has sent none since.
    is_asked: bool,
}

/// The links of one endpoint.
pub struct PsmLinks<C> {
    /// Indexed by peer, with gaps for peers on other routes.
    all: Vec<Option<PsmLink>>,
    by_name: HashMap<Name, PeerId>,
    /// The latest packet's sender, which saves hashing in a run from one peer.
    latest: Option<(Name, PeerId)>,
    /// The lengths of the packets that came from peers before they were added.
    strangers: HashMap<Name, Vec<u16>>,
    /// The peers to which credit is due.
    pub owed: Vec<PeerId>,
    pub pool: Pool,
    library: PhantomData<C>,
}

impl PsmLink {
    /// `window` is the peer's, and the device has ours.
    pub fn new(
        worker: WorkerId,
        address: Address,
        device: Device,
        window: u32,
        takes_chunks: bool,
    ) -> Self {
        Self {
            worker,
            address,
            device,
            remote: None,
            alias: NO_ALIAS,
            allowance: Allowance::new(window),
            tally: Tally::new(device.window),
            pending: 0,
            bare_below: device.eager + 1,
            chunks: 0,
            staging: Staging::default(),
            takes_chunks,
            holding: Holding::default(),
            is_asked: false,
        }
    }

    pub fn note_pending(&mut self, change: i32) {
        self.pending = self.pending.wrapping_add_signed(change);
        self.bare_below = if self.pending == 0 {
            self.device.eager + 1
        } else {
            0
        };
    }

    #[inline(always)]
    fn spend<C: Calls>(&mut self, peer: PeerId, len: usize, pool: &mut Pool) -> Option<Remote> {
        let remote = self.remote?;
        let (cost, is_long) = (self.device.cost::<C>(len), len > self.device.inline);
        if !self.allowance.has_room(cost)
            || self.device.is_acknowledged && !pool.take(peer, &mut self.holding, cost, is_long)
        {
            return None;
        }
        self.allowance.spend(cost);
        Some(remote)
    }

    /// Returns whether it has credit of ours, and has not been asked for it already.
    fn note_asking(&mut self) -> bool {
        self.allowance.outstanding() > 0 && !std::mem::replace(&mut self.is_asked, true)
    }
}

impl<C: Calls> PsmLinks<C> {
    const LAYOUT: Layout = Layout::of(C::GENERATION);

    pub fn new(pool: Pool) -> Self {
        Self {
            all: Vec::new(),
            by_name: HashMap::new(),
            latest: None,
            strangers: HashMap::new(),
            owed: Vec::new(),
            pool,
            library: PhantomData,
        }
    }

    pub fn insert(&mut self, peer: PeerId, mut link: PsmLink) {
        let name = Name::of(link.worker);
        let early = self.strangers.remove(&name).unwrap_or_default();
        let cost = early
            .iter()
            .map(|&len| link.device.cost::<C>(len.into()))
            .sum();
        if link.tally.consume(cost) {
            self.owed.push(peer);
        }
        if self.all.len() <= peer.index() {
            self.all.resize_with(peer.index() + 1, || None);
        }
        self.all[peer.index()] = Some(link);
        self.by_name.insert(name, peer);
    }

    pub fn get(&self, peer: PeerId) -> Option<&PsmLink> {
        self.all.get(peer.index())?.as_ref()
    }

    #[inline(always)]
    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut PsmLink> {
        self.all.get_mut(peer.index())?.as_mut()
    }

    pub fn iter(&self) -> impl Iterator<Item = &PsmLink> {
        self.all.iter().flatten()
    }

    /// Takes the credit for a packet of `len` bytes, and says where to send it.
    pub fn spend(&mut self, peer: PeerId, len: usize) -> Option<Remote> {
        let link = self.all.get_mut(peer.index())?.as_mut()?;
        link.spend::<C>(peer, len, &mut self.pool)
    }

    /// Takes the room for the library's own announcement of an offer. Also gives our alias.
    pub fn spend_on_offer(&mut self, peer: PeerId) -> Option<(Remote, u32)> {
        let link = self.all.get_mut(peer.index())?.as_mut()?;
        let (remote, device) = (link.remote?, &link.device);
        let has_room = link.takes_chunks
            && (C::GENERATION.has_long_tags || link.alias != NO_ALIAS)
            && link
                .allowance
                .has_room_for_offer(device.cost::<C>(PACKET_SIZE))
            && (!device.is_acknowledged || self.pool.take(peer, &mut link.holding, 1, false));
        has_room.then(|| link.allowance.note_offer())?;
        Some((remote, link.alias))
    }

    /// Takes the credit for a record that the blocking call can send bare, and gives its tag.
    #[inline(always)]
    pub fn spend_bare(
        &mut self,
        peer: PeerId,
        sequence: u32,
        header: Header,
        len: usize,
    ) -> Option<(Remote, Tag)> {
        let link = self.all.get_mut(peer.index())?.as_mut()?;
        if len >= link.bare_below.into() {
            return None;
        }
        let tag = Self::LAYOUT.seal(link.alias, sequence, header)?;
        Some((link.spend::<C>(peer, len, &mut self.pool)?, tag))
    }

    /// Whether to ask `peer` for its credit, now that a message to it has been refused. One that
    /// has a full window to read gives it unasked.
    pub fn must_ask(&mut self, peer: PeerId) -> bool {
        let is_low = self.pool.is_low();
        self.get_mut(peer)
            .is_some_and(|link| (is_low || !link.allowance.is_backed_up()) && link.note_asking())
    }

    /// A peer to ask for its credit. One that has gone quiet would otherwise withhold a little
    /// for ever, and in a large job that adds up to the whole pool.
    pub fn next_creditor(&mut self) -> Option<PeerId> {
        while let Some(peer) = self.pool.next_holder() {
            let link = self.get_mut(peer)?;
            link.holding.unlist();
            if link.note_asking() {
                return Some(peer);
            }
        }
        None
    }

    /// Counts a message that has landed in a posted receive, and reports it unless it is credit.
    #[inline(always)]
    pub fn accept(&mut self, tag: Tag, bytes: &[u8], events: &mut impl Events) -> Flow {
        match Self::LAYOUT.open_plain(tag) {
            Some(bare) => self.accept_bare(bare, bytes, events),
            None => self.accept_other(tag.low, tag.high, bytes, events),
        }
    }

    #[inline(always)]
    fn accept_bare(&mut self, bare: Bare, bytes: &[u8], events: &mut impl Events) -> Flow {
        let peer = PeerId(bare.alias);
        if !self.count(peer, bytes.len()) {
            events.dropped();
            return Flow::Continue;
        }
        events.record(peer, bare.sequence, SEQUENCE_BITS, bare.header, bytes)
    }

    /// The tag comes in halves, which stay in registers.
    #[inline(never)]
    fn accept_other(&mut self, low: u64, high: u32, bytes: &[u8], to: &mut impl Events) -> Flow {
        match Self::LAYOUT.open(Tag::new(low, high), bytes) {
            Some(Envelope::Packet(name)) => {
                match self.peer(name) {
                    Some(peer) => _ = self.count(peer, bytes.len()),
                    None => self.note_stranger(name, bytes.len()),
                }
                return to.packet(bytes);
            }
            Some(Envelope::Record(bare)) => return self.accept_bare(bare, bytes, to),
            Some(Envelope::Credit(credit)) => self.renew(credit),
            None => to.dropped(),
        }
        Flow::Continue
    }

    /// Returns whether the peer is known.
    #[inline(always)]
    fn count(&mut self, peer: PeerId, len: usize) -> bool {
        let Some(link) = self.get_mut(peer) else {
            return false;
        };
        if link.tally.consume(link.device.cost::<C>(len)) {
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
        if let Some(link) = &mut self.all[peer.index()] {
            (link.alias, link.is_asked) = (credit.alias, false);
            link.allowance.renew(credit.consumed);
            (self.pool).keep_only(peer, &mut link.holding, link.allowance.queued());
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

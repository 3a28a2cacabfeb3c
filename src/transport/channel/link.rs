//! What is known of each peer.

use std::collections::{HashMap, VecDeque};
use std::ops::{Index, IndexMut};
use std::time::Duration;

use super::account::Account;
use super::audit::Audit;
use super::liveness::Health;
use super::outbox::Outbox;
use super::tail::Tail;
use crate::engine::{Header, PeerId};
use crate::transport::network::Lookup;
use crate::transport::{Fault, WorkerId};

/// The state of the traffic with one peer.
pub struct Link {
    pub peer: PeerId,
    pub resolution: Resolution,
    pub life: Life,
    /// Whether anything has been sent, heard or waited for.
    pub is_used: bool,
    /// Whether it is used, resolved and open, with no early records: all that the fast paths ask.
    pub is_clear: bool,
    /// Whether we sent our address, which the peer need not have stayed for.
    pub was_called: bool,
    pub queue: Queue,
    pub next_out: u32,
    pub next_in: u32,
    pub outbox: Outbox,
    /// `None` if the fabric refuses a send for which it has no room.
    pub account: Option<Account>,
    /// Records that have settled, which the listener has yet to hear.
    pub settled: usize,
    /// Records that have overtaken one that is still missing.
    pub early: HashMap<u32, (Header, Vec<u8>)>,
    pub early_bytes: usize,
    /// The keys of all its transfers, and of the sends that are not wholly handed over.
    pub transfers: Vec<usize>,
    pub unsent: VecDeque<usize>,
    /// The keys of its offers that wait for a match.
    pub offers: Vec<usize>,
    /// By ticket, for the sends whose receiver had no slot.
    pub clearances: HashMap<u64, Clearance>,
    /// The transfers that may have ended since the listener was last told.
    pub changed: Vec<usize>,
    pub health: Health,
    pub audit: Audit,
    /// `None` if a completion is proof enough, and once the link is lost.
    pub tail: Option<Box<Tail>>,
}

/// Whether the fabric has been given the peer's address. Until then it must not hear of the peer,
/// so the link's packets wait in its outbox, and the peer's among the strangers'.
pub enum Resolution {
    Deferred(WorkerId, Lookup),
    Done,
}

/// Whichever came first of a deferred send, and its receiver's word that it may go.
pub enum Clearance {
    /// With the transfer's key.
    Awaited(usize),
    /// With the number of chunks posted.
    Given(u16),
}

/// A link only moves down this list.
pub enum Life {
    Open,
    /// Nothing new is sent, but the peer's last records are still delivered.
    Failing(Box<Failure>),
    /// The listener has been told.
    Lost(Box<End>),
}

/// How a link was lost.
pub struct End {
    pub since: Duration,
    /// What the peer is told if it writes again. Nothing, if it closed.
    pub cause: Option<String>,
    /// Whether it has written since it was last told, and how often the fabric has since refused.
    pub is_asked: bool,
    pub refusals: u8,
}

/// A loss that the listener has yet to hear of.
pub struct Failure {
    pub cause: Cause,
    /// When a poll first saw it.
    pub since: Option<Duration>,
}

/// Why a link is failing.
pub enum Cause {
    /// The peer said goodbye.
    Closed,
    /// The library reported an error, for which there may be a better explanation.
    Library(Fault),
    /// The fault is known and lies here. The peer may be running, and so is told.
    Here(Fault),
    /// The fault is known and lies elsewhere.
    There(String),
}

/// Which of the channel's queues will flush a link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Queue {
    None,
    Ready,
    Blocked,
}

/// All the links, indexed by peer, with holes for the peers on other routes.
#[derive(Default)]
pub struct Links {
    by_peer: Vec<Option<Box<Link>>>,
    by_worker: HashMap<WorkerId, PeerId>,
    /// The last sender, which saves hashing in a run from one peer.
    latest: Option<(WorkerId, PeerId)>,
}

impl Link {
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        matches!(self.life, Life::Open)
    }

    #[inline(always)]
    pub fn is_lost(&self) -> bool {
        matches!(self.life, Life::Lost(_))
    }

    pub fn is_resolved(&self) -> bool {
        matches!(self.resolution, Resolution::Done)
    }

    /// Works `is_clear` out again.
    pub fn review(&mut self) {
        self.is_clear =
            self.is_used && self.is_resolved() && self.is_open() && self.early.is_empty();
    }

    /// Notes that the fabric has begun to send a chunk or an offer.
    pub fn note_rendezvous(&mut self) {
        self.tail.iter_mut().for_each(|tail| tail.rendezvous += 1);
    }

    /// Whether a packet must be sent only to show that something before it has left.
    #[inline]
    pub fn lacks_proof(&self) -> bool {
        (self.tail.as_ref()).is_some_and(|tail| tail.lacks_proof(self.outbox.next_number()))
            && self.outbox.unposted() == 0
    }

    /// Whether a record from the peer is missing.
    pub fn has_gap(&mut self) -> bool {
        self.audit.lacks_any(self.next_in) || !self.early.is_empty()
    }

    /// Whether a record to or from the peer may be missing.
    pub fn is_in_doubt(&mut self) -> bool {
        self.has_gap() || self.audit.is_unconfirmed()
    }

    #[inline(always)]
    pub fn take_sequence(&mut self) -> u32 {
        let sequence = self.next_out;
        self.next_out = sequence.wrapping_add(1);
        sequence
    }
}

impl Links {
    pub fn insert(&mut self, worker: WorkerId, peer: PeerId, resolution: Resolution) {
        if self.by_peer.len() <= peer.index() {
            self.by_peer.resize_with(peer.index() + 1, || None);
        }
        self.by_worker.insert(worker, peer);
        self.latest = None;
        self.by_peer[peer.index()] = Some(Box::new(Link {
            peer,
            resolution,
            life: Life::Open,
            is_used: false,
            is_clear: false,
            was_called: false,
            queue: Queue::None,
            next_out: 0,
            next_in: 0,
            outbox: Outbox::default(),
            account: None,
            settled: 0,
            early: HashMap::new(),
            early_bytes: 0,
            transfers: Vec::new(),
            unsent: VecDeque::new(),
            offers: Vec::new(),
            clearances: HashMap::new(),
            changed: Vec::new(),
            health: Health::default(),
            audit: Audit::default(),
            tail: None,
        }));
    }

    pub fn remove(&mut self, peer: PeerId) {
        self.by_peer[peer.index()] = None;
        self.by_worker.retain(|_, other| *other != peer);
        self.latest = None;
    }

    #[inline(always)]
    pub fn get_mut(&mut self, peer: PeerId) -> Option<&mut Link> {
        self.by_peer.get_mut(peer.index())?.as_deref_mut()
    }

    #[inline(always)]
    pub fn get(&self, peer: PeerId) -> Option<&Link> {
        self.by_peer.get(peer.index())?.as_deref()
    }

    #[inline]
    pub fn peer_of(&mut self, worker: WorkerId) -> Option<PeerId> {
        if self.latest.is_none_or(|(latest, _)| latest != worker) {
            self.latest = Some((worker, *self.by_worker.get(&worker)?));
        }
        self.latest.map(|(_, peer)| peer)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Link> {
        self.by_peer.iter().filter_map(Option::as_deref)
    }

    pub fn peers_where(&self, is_wanted: impl Fn(&Link) -> bool) -> Vec<PeerId> {
        let wanted = self.iter().filter(|link| is_wanted(link));
        wanted.map(|link| link.peer).collect()
    }
}

impl Index<PeerId> for Links {
    type Output = Link;

    #[inline(always)]
    fn index(&self, peer: PeerId) -> &Link {
        self.get(peer).expect("the peer was connected")
    }
}

impl IndexMut<PeerId> for Links {
    #[inline(always)]
    fn index_mut(&mut self, peer: PeerId) -> &mut Link {
        self.get_mut(peer).expect("the peer was connected")
    }
}

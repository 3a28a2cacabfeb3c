//! Requests and protocols. No I/O and no clock, so that a simulator can drive it.
//!
//! The owner starts requests with [`Engine::send`] and [`Engine::receive`], lets its transports
//! poll into the engine as their [`Listener`], and calls [`Engine::resume`] after each poll and
//! [`Engine::flush`] after any other call. Every request comes back exactly once, through the
//! [`Client`].
//!
//! Envelopes to a peer leave in the order sent, and everything that arrives is taken at once.
//! So order holds, and nothing waits behind an unwanted message.
#![forbid(unsafe_code)]

mod arrival;
mod cancel;
mod client;
mod closing;
mod credit;
mod flow;
mod inbound;
mod links;
mod loopback;
mod memory;
mod note;
mod offer;
mod outbound;
mod peer;
mod receipt;
mod receive;
mod record;
mod send;
mod store;
mod survey;
mod wire;

use std::collections::{HashMap, HashSet, VecDeque};

use slab::Slab;

pub use client::*;
pub use links::LinkCounts;
pub use record::Record;
pub use send::{Mode, Started};
pub use survey::{Counters, Traffic, Unfinished, Unmatched, Waiting};
pub use wire::*;

use crate::matching::{Handle, Key, Pattern, Posted, Unexpected};
use arrival::{Arrival, Incoming};
use credit::Budget;
use flow::Shortage;
use memory::Memory;
use peer::Peer;
use receive::Receiving;
use send::Sending;
use store::Store;

/// The queues, requests and accounts of one worker. The module's comment gives the order of calls.
pub struct Engine<C: Client> {
    pub client: C,
    peers: Vec<Peer>,
    /// The numbers of forgotten peers.
    spare_peers: Vec<PeerId>,
    posted: Posted<C::Receive>,
    unexpected: Unexpected<Arrival>,
    /// What the last probe looked for in vain, until that has come.
    sought: Option<Pattern>,
    /// Messages taken by a matched probe.
    claimed: Slab<(Key, Arrival)>,
    sends: Slab<Sending<C::Send>>,
    /// Receives that have matched but not finished.
    receives: Slab<Receiving<C::Receive>>,
    /// Peers with work that has not been tried yet.
    ready: Vec<PeerId>,
    /// Peers with work that has been tried, and that only `resume` tries again.
    backlog: Vec<PeerId>,
    /// Peers whose last turn ended for want of an answer about credit.
    on_credit: HashSet<PeerId>,
    tasks: VecDeque<Task>,
    budget: Budget,
    shortage: Shortage,
    store: Store,
    memory: Memory,
    /// For scattered sends to this process.
    bounce: Vec<u8>,
    /// Finds unexpected messages by sender and number. Kept only once a peer has cancelled one.
    by_number: Option<HashMap<(PeerId, u64), Handle>>,
    losses: Vec<(PeerId, Loss)>,
    notes: note::Notes,
    is_closing: bool,
    counters: Counters,
}

/// Work found during a poll that needs the transports, and so waits for the flush.
#[derive(Clone, Copy)]
enum Task {
    /// Choose a path for this matched receive and tell its sender.
    Cts(u32),
    /// Start this send's part of a direct transfer.
    Bulk(u32),
    /// Refuse the offer of this send of a peer's.
    Refuse(PeerId, u32),
    /// Ask for this send's offer back.
    Release(u32),
}

impl<C: Client> Engine<C> {
    /// `expected_peers` share the first credit. More may join later.
    pub fn new(client: C, unexpected_limit: usize, expected_peers: usize) -> Self {
        Self {
            client,
            peers: vec![Peer::this_process()],
            spare_peers: Vec::new(),
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            sought: None,
            claimed: Slab::new(),
            sends: Slab::new(),
            receives: Slab::new(),
            ready: Vec::new(),
            backlog: Vec::new(),
            on_credit: HashSet::new(),
            tasks: VecDeque::new(),
            budget: Budget::new(unexpected_limit, expected_peers),
            shortage: Shortage::default(),
            store: Store::new(unexpected_limit),
            memory: Memory::default(),
            bounce: Vec::new(),
            by_number: None,
            losses: Vec::new(),
            notes: note::Notes::default(),
            is_closing: false,
            counters: Counters::default(),
        }
    }

    /// The credit that every peer starts with. They learn it from our address.
    pub fn first_credit(&self) -> usize {
        self.budget.first_credit()
    }

    /// The number that the next peer will get.
    pub fn next_peer(&self) -> PeerId {
        let fresh = PeerId(self.peers.len() as u32);
        self.spare_peers.last().copied().unwrap_or(fresh)
    }

    /// `credit` is that peer's `first_credit`.
    pub fn add_peer(&mut self, limits: Limits, credit: usize) -> PeerId {
        let id = self.next_peer();
        let peer = Peer::new(limits, credit, self.budget.open_account());
        match self.spare_peers.pop() {
            Some(_) => *self.peer(id) = peer,
            None => self.peers.push(peer),
        }
        id
    }

    /// For a peer whose route was not known when it was added, before anything has left for it.
    pub fn set_limits(&mut self, id: PeerId, limits: Limits) {
        self.peer(id).limits = limits;
    }

    /// Frees the numbers of those of these peers that are gone and have left no message or request
    /// behind. Returns them, with their traffic. No transport may still report on any of them.
    pub fn forget_peers(&mut self, peers: Vec<PeerId>) -> Vec<(PeerId, Traffic)> {
        let senders = self.unmatched_messages().map(|message| message.peer);
        let unreported = self.losses.iter().map(|&(id, _)| id);
        let in_use: HashSet<_> = senders.chain(unreported).collect();
        let mut forgotten = Vec::new();
        for id in peers.into_iter().filter(|id| !in_use.contains(id)) {
            let peer = &mut self.peers[id.index()];
            let is_listed = peer.is_ready || peer.is_in_backlog || peer.starved.is_listed;
            if peer.is_gone() && peer.requests == 0 && !is_listed {
                forgotten.push((id, std::mem::take(&mut peer.traffic)));
                self.notes.forget(id);
                self.spare_peers.push(id);
            }
        }
        forgotten
    }

    /// Whether `resume` has anything to do.
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.ready.is_empty() || !self.backlog.is_empty() || !self.tasks.is_empty()
    }

    /// Whether any send is queued until a peer answers about credit. No flush can help it, but the
    /// answer must be read even if the program is away.
    #[inline]
    pub fn awaits_credit(&self) -> bool {
        !self.on_credit.is_empty()
            && (self.on_credit.iter()).any(|id| self.peers[id.index()].has_queued())
    }

    /// Whether any receive has matched and not finished.
    #[inline]
    pub fn has_matched_receives(&self) -> bool {
        !self.receives.is_empty()
    }

    /// Whether we wait for an act of this peer: a CTS, a FIN, an acknowledgement, credit, the rest
    /// of a message, or room in its transport. A receive that has not matched does not count.
    #[inline]
    pub fn depends_on(&self, id: PeerId) -> bool {
        let peer = &self.peers[id.index()];
        let is_awaited = peer.requests > 0
            || peer.has_queued()
            || peer.account.recalled > 0
            || peer.incoming.iter().any(Incoming::is_expected);
        id != PeerId::SELF && !peer.is_gone() && (is_awaited || self.awaits_ack(id))
    }

    /// Whether we hold records for this peer that its transport has not taken yet.
    #[inline]
    pub fn has_backlog(&self, id: PeerId) -> bool {
        id != PeerId::SELF && self.peers[id.index()].is_in_backlog
    }

    /// The peers for which `has_backlog` holds.
    pub fn backlog(&self) -> impl Iterator<Item = PeerId> {
        let peers = self.backlog.iter().copied();
        peers.filter(|&id| id != PeerId::SELF)
    }

    #[inline]
    fn peer(&mut self, id: PeerId) -> &mut Peer {
        &mut self.peers[id.index()]
    }

    /// The peer, marked for the next flush.
    #[inline]
    fn ready_peer(&mut self, id: PeerId) -> &mut Peer {
        let peer = &mut self.peers[id.index()];
        if !peer.is_ready {
            peer.is_ready = true;
            self.ready.push(id);
        }
        peer
    }

    /// Queues a control record. It needs no credit, and passes the sends that are queued.
    fn notify(&mut self, id: PeerId, record: Record) {
        if !self.peer(id).is_gone() {
            self.ready_peer(id).notices.push_back((record, None));
        }
    }
}

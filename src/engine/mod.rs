//! Requests and protocols. No I/O and no clock, so that a simulator can drive it.
//!
//! The owner starts requests with [`Engine::send`] and [`Engine::receive`], lets its transports
//! poll into the engine as their [`Listener`], and calls [`Engine::flush`] after anything that
//! may have left work. Every request comes back exactly once, through the [`Client`].
//!
//! Envelopes to a peer leave in the order sent, and everything that arrives is taken at once.
//! So order holds, and nothing waits behind an unwanted message.
#![forbid(unsafe_code)]

mod cancel;
mod client;
mod closing;
mod credit;
mod inbound;
mod loopback;
mod outbound;
mod peer;
mod pool;
mod receive;
mod record;
mod send;
mod survey;
mod wire;

use std::collections::{HashMap, VecDeque};

use slab::Slab;

pub use client::*;
pub use record::Record;
pub use send::{Mode, Started};
pub use survey::{Counters, Traffic, Unfinished, Unmatched, Waiting};
pub use wire::*;

use crate::matching::{Handle, Key, Posted, Unexpected};
use credit::Budget;
use peer::Peer;
use pool::Pool;
use receive::{Arrival, Receiving};
use send::Sending;

pub struct Engine<C: Client> {
    pub client: C,
    peers: Vec<Peer>,
    posted: Posted<C::Receive>,
    unexpected: Unexpected<Arrival>,
    /// Messages taken by a matched probe.
    claimed: Slab<(Key, Arrival)>,
    sends: Slab<Sending<C::Send>>,
    /// Receives that have matched but not finished.
    receives: Slab<Receiving<C::Receive>>,
    /// What the matched receives will store in all, and whether that has passed `FLOOD` since there were none.
    inflow: usize,
    is_flooded: bool,
    /// Peers with something queued.
    busy: Vec<PeerId>,
    tasks: VecDeque<Task>,
    budget: Budget,
    pool: Pool,
    /// Finds unexpected messages by sender and number. Kept only once a peer has cancelled one.
    by_number: Option<HashMap<(PeerId, u64), Handle>>,
    losses: Vec<(PeerId, Loss)>,
    is_closing: bool,
    counters: Counters,
}

/// Work found during a poll that needs the transports, and so waits for the flush.
#[derive(Clone, Copy)]
enum Task {
    /// Choose a path for this matched receive and tell its sender.
    Cts(u32),
    /// Start this send's part of a direct or shared transfer.
    Bulk(u32),
    /// Tell the transport that a stream which it chose has ended.
    Streamed(PeerId),
}

impl<C: Client> Engine<C> {
    /// `expected_peers` share the first credit. More may join later.
    pub fn new(client: C, unexpected_limit: usize, expected_peers: usize) -> Self {
        Self {
            client,
            peers: vec![Peer::this_process()],
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            claimed: Slab::new(),
            sends: Slab::new(),
            receives: Slab::new(),
            inflow: 0,
            is_flooded: false,
            busy: Vec::new(),
            tasks: VecDeque::new(),
            budget: Budget::new(unexpected_limit, expected_peers),
            pool: Pool::default(),
            by_number: None,
            losses: Vec::new(),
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
        PeerId(self.peers.len() as u32)
    }

    /// `credit` is that peer's `first_credit`.
    pub fn add_peer(&mut self, limits: Limits, credit: usize) -> PeerId {
        let id = self.next_peer();
        self.peers
            .push(Peer::new(limits, credit, self.budget.open_account()));
        id
    }

    /// Whether `flush` has anything to do.
    #[inline]
    pub fn has_work(&self) -> bool {
        !self.busy.is_empty() || !self.tasks.is_empty()
    }

    #[inline]
    fn peer(&mut self, id: PeerId) -> &mut Peer {
        &mut self.peers[id.index()]
    }

    /// The peer, marked for the next flush.
    #[inline]
    fn busy_peer(&mut self, id: PeerId) -> &mut Peer {
        let peer = &mut self.peers[id.index()];
        if !peer.is_busy {
            peer.is_busy = true;
            self.busy.push(id);
        }
        peer
    }

    fn notify(&mut self, id: PeerId, record: Record) {
        if !self.peer(id).is_gone() {
            self.busy_peer(id).notices.push_back((record, None));
        }
    }
}

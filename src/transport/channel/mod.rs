//! The network protocol, written once above every [`Fabric`].
//!
//! It keeps two rules. A dropped record is a reported loss. A buffer returns to its owner only
//! when the fabric has let go of it, or when the process that could touch it is proved gone.

#![forbid(unsafe_code)]

mod account;
mod audit;
mod bulk;
mod closing;
mod control;
mod credit;
mod forget;
mod inbound;
mod link;
mod liveness;
mod loss;
mod offers;
mod outbound;
mod outbox;
mod peers;
mod pool;
mod strangers;
mod tail;
mod timers;
mod transfer;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use slab::Slab;

use self::audit::Sweep;
use self::bulk::SlotQueue;
use self::control::Control;
use self::inbound::Inbound;
use self::link::Links;
use self::outbox::{Burst, Spares};
use self::pool::Pool;
use self::strangers::Strangers;
use self::timers::Timers;
use self::transfer::Transfer;
use super::network::FRAME_LEN;
use super::network::Host;
use super::network::{Abilities, Fabric};
use super::network::{Contact, Lookup, Network, Priority, Wakeup};
use crate::engine::{
    Handoff, Header, Injection, Limits, Listener, Offer, OfferKey, PeerId, Taking, TransferId,
};
use crate::sys::region::Region;
use crate::transport::{Fault, Opening, WorkerId};

/// A busy poll skips the clock this many times in a row.
const POLLS_PER_CLOCK: u32 = 16;

/// A library with no wait object moves a chunk only while it is polled, and says nothing until the
/// end. So a rank stays awake for as long as its transfers would take at this many bytes a second.
const WAKEFUL_RATE: f64 = 200e6;

/// A network: one fabric, under the protocol.
pub struct Channel<F, H> {
    // First, so that the library has closed before the probe port says that we are gone.
    fabric: F,
    host: H,
    state: State,
    timers: Timers,
    sweep: Sweep,
    slots: SlotQueue,
    awake_until: Duration,
    /// What `reserve` lends for a record that starts a packet.
    draft: Vec<u8>,
    is_drafting: bool,
    burst: Burst,
    /// How many more may skip the clock.
    busy_polls: u32,
    /// Whether the fabric has broken all its connections, and may no longer be polled. From then
    /// on there are always chores, so that other polls need not ask.
    is_shut_down: bool,
}

/// What a fabric's events change while the fabric is borrowed.
struct State {
    abilities: Abilities,
    worker: WorkerId,
    links: Links,
    strangers: Strangers,
    spares: Spares,
    pool: Pool,
    /// Links whose peers are due their credit.
    owed: Vec<PeerId>,
    /// Links that have something to give the fabric, or to tell the listener.
    ready: VecDeque<PeerId>,
    /// Links whose last attempt was refused.
    blocked: VecDeque<PeerId>,
    /// Links that have just come into use.
    opened: Vec<PeerId>,
    /// Links that are in use, and wait for their addresses.
    resolving: VecDeque<PeerId>,
    /// Links whose timers are to start.
    to_visit: Vec<PeerId>,
    /// Links that are out of reach, which the listener has yet to hear.
    failing: Vec<PeerId>,
    /// Lost links whose peers have written again.
    to_remind: Vec<PeerId>,
    /// How many packets have not settled, on all links together.
    unsettled: usize,
    transfers: Slab<Transfer>,
    /// The sizes of their buffers, together.
    bytes_lent: usize,
    /// How many of those have begun to move since the last `arm`.
    bytes_started: usize,
    /// How many transfers are offers that wait for a match.
    open_offers: usize,
    /// Transfers that have ended although the fabric still has a token of theirs.
    written_off: usize,
    /// Posted receives whose data is being copied instead.
    to_cancel: Vec<super::network::Token>,
    next_tag: u64,
    /// Whether the fabric has dropped an arrival since the last tick.
    has_dropped: bool,
    /// Whether the next poll has work besides asking the fabric.
    has_chores: bool,
}

impl<F: Fabric, H: Host> Channel<F, H> {
    pub fn new(fabric: F, host: H, opening: &Opening<'_>) -> Self {
        let settings = opening.settings;
        Self {
            state: State {
                abilities: fabric.abilities(),
                worker: opening.worker,
                links: Links::default(),
                strangers: Strangers::default(),
                spares: Spares::default(),
                pool: Pool::new(fabric.pool_sizes()),
                owed: Vec::new(),
                ready: VecDeque::new(),
                blocked: VecDeque::new(),
                opened: Vec::new(),
                resolving: VecDeque::new(),
                to_visit: Vec::new(),
                failing: Vec::new(),
                to_remind: Vec::new(),
                unsettled: 0,
                transfers: Slab::new(),
                bytes_lent: 0,
                bytes_started: 0,
                open_offers: 0,
                written_off: 0,
                to_cancel: Vec::new(),
                // Random, so that another job's stray chunk matches nothing.
                next_tag: opening.worker.0,
                has_dropped: false,
                has_chores: false,
            },
            timers: Timers::new(host.coarse_now(), settings.connect_timeout),
            sweep: Sweep::default(),
            slots: SlotQueue::default(),
            awake_until: Duration::ZERO,
            fabric,
            host,
            draft: Vec::new(),
            is_drafting: false,
            burst: Burst::default(),
            busy_polls: POLLS_PER_CLOCK,
            is_shut_down: false,
        }
    }

    /// Does what events and sends have left for a poll.
    #[inline(never)]
    fn do_chores(&mut self, listener: &mut dyn Listener) -> bool {
        self.state.has_chores = false;
        if !self.state.resolving.is_empty() {
            self.poll_lookups();
        }
        let mut has_moved = self.state.release_strangers(listener);
        while let Some(peer) = self.state.opened.pop() {
            if self.state.links[peer].is_open() {
                self.fabric.open_link(peer);
                self.sweep.links.push(peer);
                self.greet(peer);
            }
        }
        if !self.state.owed.is_empty() {
            self.give_owed_credit();
        }
        while let Some(token) = self.state.to_cancel.pop() {
            self.fabric.cancel(token);
        }
        if !self.slots.is_empty() && !self.is_shut_down {
            self.fill_slots();
        }
        has_moved |= self.flush_links(listener);
        if !self.state.failing.is_empty() {
            has_moved |= self.report_losses(listener);
        }
        let state = &mut self.state;
        state.has_chores |= !state.blocked.is_empty()
            || !state.failing.is_empty()
            || !state.owed.is_empty()
            || !state.resolving.is_empty()
            || !self.slots.is_empty();
        has_moved
    }

    #[inline(never)]
    fn poll_after_chores(&mut self, listener: &mut dyn Listener) -> bool {
        let has_moved = self.do_chores(listener);
        if self.is_shut_down {
            self.state.has_chores = true;
            return has_moved;
        }
        self.poll_fabric(listener) | has_moved
    }

    #[inline(always)]
    fn poll_fabric(&mut self, listener: &mut dyn Listener) -> bool {
        let state = &mut self.state;
        let found = self.fabric.poll(&mut Inbound { state, listener });
        if found {
            // A completion may have made room, and the program may not call again.
            if self.state.has_chores {
                self.do_chores(listener);
            }
            self.busy_polls -= 1;
            if self.busy_polls > 0 {
                return true;
            }
        }
        self.busy_polls = POLLS_PER_CLOCK;
        let now = self.host.coarse_now();
        (self.timers.is_due(now) && self.tick(now, listener)) | found
    }

    fn stays_awake(&mut self) -> bool {
        let (now, bytes) = (
            self.host.coarse_now(),
            std::mem::take(&mut self.state.bytes_started),
        );
        // An offer counts, as its sender may not hear that it is being read.
        self.awake_until = match self.state.transfers.len() > self.state.written_off {
            true => {
                self.awake_until.max(now) + Duration::from_secs_f64(bytes as f64 / WAKEFUL_RATE)
            }
            false => now,
        };
        now < self.awake_until
    }
}

impl<F: Fabric, H: Host> Network for Channel<F, H> {
    fn fabric(&self) -> &str {
        &self.state.abilities.name
    }

    fn priority(&self) -> Priority {
        self.state.abilities.priority
    }

    fn address(&self) -> Vec<u8> {
        self.own_address()
    }

    fn limits(&self) -> Limits {
        let fragment = self.state.abilities.packet_size - FRAME_LEN;
        Limits {
            short: fragment,
            fragment,
            eager: self.state.abilities.eager,
        }
    }

    fn has_slow_packets(&self) -> bool {
        self.state.abilities.has_slow_packets
    }

    fn connect(&mut self, contacts: &[Contact<'_>]) -> Result<(), (PeerId, Fault)> {
        self.add_peers(contacts)
    }

    fn connects_on_first_use(&self) -> bool {
        self.state.abilities.connects_on_first_use
    }

    fn connect_later(&mut self, peer: PeerId, worker: WorkerId, neighbour: PeerId, lookup: Lookup) {
        self.add_later(peer, worker, neighbour, lookup);
    }

    fn call(&mut self, peer: PeerId) {
        let (address, state) = (self.address(), &mut self.state);
        let call = Control::Call {
            len: address.len() as u64,
        };
        for part in address.chunks(state.abilities.packet_size - FRAME_LEN) {
            state.push_control(peer, call, part.len(), None, |it| it.copy_from_slice(part));
        }
        state.links[peer].was_called = true;
        state.use_link(peer);
        state.make_ready(peer);
    }

    fn call_from(&self, worker: WorkerId) -> Option<Vec<u8>> {
        self.state.strangers.address_of(worker)
    }

    #[inline]
    fn reserve(&mut self, peer: PeerId, len: usize) -> Option<&mut [u8]> {
        self.lend(peer, len)
    }

    #[inline]
    fn commit(&mut self, peer: PeerId, header: Header, len: usize) -> Handoff {
        self.send_lent(peer, header, len)
    }

    fn inject(&mut self, peer: PeerId, header: Header, bytes: &[u8]) -> Injection {
        self.try_inject(peer, header, bytes)
    }

    fn inject_plain(&mut self, peer: PeerId, first: u64, second: u64, bytes: &[u8]) -> Injection {
        self.try_inject(peer, Header::plain(first, second), bytes)
    }

    fn receive_bulk(&mut self, peer: PeerId, transfer: TransferId, into: Region) -> Option<u64> {
        self.post_transfer(peer, transfer, into)
    }

    fn send_bulk(&mut self, peer: PeerId, transfer: TransferId, from: Region, ticket: u64) {
        self.state.queue_transfer(peer, transfer, from, ticket);
        self.flush(peer);
    }

    fn offer(&mut self, peer: PeerId, send: TransferId, from: Region) -> Option<OfferKey> {
        self.make_offer(peer, send, from)
    }

    fn take_offer(
        &mut self,
        peer: PeerId,
        id: TransferId,
        into: Region,
        offer: Offer,
    ) -> Option<Taking> {
        self.accept_offer(peer, id, into, offer)
    }

    fn refuse_offer(&mut self, peer: PeerId, send: TransferId) {
        if self.state.links[peer].is_open() {
            self.fabric.refuse(peer, send.0.into());
        }
    }

    fn end_offer(&mut self, peer: PeerId, send: TransferId, is_answered: bool) {
        self.recall_offer(peer, send, is_answered);
    }

    fn poll(&mut self, listener: &mut dyn Listener) -> bool {
        self.burst.end();
        match self.state.has_chores {
            true => self.poll_after_chores(listener),
            false => self.poll_fabric(listener),
        }
    }

    fn arm(&mut self) -> Wakeup {
        let state = &self.state;
        let is_ready = !state.ready.is_empty()
            || !state.opened.is_empty()
            || !state.to_cancel.is_empty()
            || state.strangers.has_introductions();
        if is_ready {
            return Wakeup::Busy;
        }
        // Nothing says that a wait object wakes when a refused send could be taken.
        let is_refused = !state.blocked.is_empty() || !state.owed.is_empty();
        if self.is_shut_down || is_refused || !state.resolving.is_empty() {
            return Wakeup::None;
        }
        match self.fabric.arm() {
            Wakeup::None if self.stays_awake() => Wakeup::Busy,
            wakeup => wakeup,
        }
    }

    fn has_unfinished(&self) -> bool {
        let state = &self.state;
        state.unsettled > 0
            || state.transfers.len() > state.written_off + state.open_offers
            || !state.ready.is_empty()
            || !state.owed.is_empty()
            || !state.resolving.is_empty()
            || (!self.is_shut_down && self.fabric.has_unfinished())
    }

    fn watch(&mut self, peer: PeerId) {
        self.timers.note_watch(&mut self.state, peer);
    }

    fn has_packets_for(&self, peer: PeerId) -> bool {
        (self.state.links.get(peer)).is_some_and(|link| link.is_open() && !link.outbox.is_empty())
    }

    fn dismiss(&mut self, peer: PeerId) {
        self.state.fail(peer, link::Cause::Closed);
    }

    fn forget(&mut self, peer: PeerId) -> bool {
        self.forget_link(peer)
    }

    fn close(self: Box<Self>, deadline: Instant) -> bool {
        self.drain_and_close(deadline)
    }
}

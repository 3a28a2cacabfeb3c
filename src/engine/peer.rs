//! What the engine keeps for each peer.

use std::collections::VecDeque;

use super::arrival::{Carrier, Incoming};
use super::credit::{Account, SendCredit};
use super::{Handoff, Limits, Record, Traffic};
use crate::matching::Handle;

/// The engine's queues and accounts for one peer.
pub struct Peer {
    pub limits: Limits,
    /// What we may send it eagerly.
    pub credit: SendCredit,
    /// What it may send us eagerly.
    pub account: Account,
    pub traffic: Traffic,
    /// Sends whose envelope has not wholly left, in order.
    pub envelopes: VecDeque<u32>,
    /// Sends that have their CTS, and whose payload has not wholly left.
    pub streams: VecDeque<u32>,
    /// Control records. A `Fin` may come with the receive that it ends, until the next flush.
    pub notices: VecDeque<(Record, Option<u32>)>,
    /// How many of them were queued when the transport last refused one.
    pub refused_notices: usize,
    /// The payloads that are partly here, indexed by `Carrier`.
    pub incoming: [Incoming; 2],
    pub starved: Starved,
    pub unsettled: Unsettled,
    pub receipts: Receipts,
    /// Its sends and matched receives that are not over.
    pub requests: u32,
    /// Whether it is in `Engine::ready`, and in `Engine::backlog`.
    pub is_ready: bool,
    pub is_in_backlog: bool,
    pub life: Life,
    /// Whether its process is proved to have ended.
    pub has_exited: bool,
    pub handshake: Handshake,
}

/// A peer's small messages that wait as an RTS for lack of credit, oldest first. Those that have
/// since matched stay listed, so each handle comes with the low bits of its message's number.
#[derive(Default)]
pub struct Starved {
    pub messages: VecDeque<(Handle, u32)>,
    pub is_listed: bool,
}

/// The requests that would be finished, but whose records the transport still holds.
#[derive(Default)]
pub struct Unsettled {
    /// How many records the transport has taken as `Handoff::Pending`, and how many have settled.
    pub taken: u64,
    pub settled: u64,
    /// Each request, with the value of `settled` at which it is finished.
    pub waiting: VecDeque<(u64, Request)>,
}

/// Three positions in what we have sent to one peer, counted as credit is.
#[derive(Default)]
pub struct Receipts {
    pub at_last_tick: u64,
    pub requested: u64,
    pub confirmed: u64,
}

/// The number of a send or of a matched receive.
#[derive(Clone, Copy)]
pub enum Request {
    Send(u32),
    Receive(u32),
}

/// How far a peer has got towards leaving.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Life {
    Open,
    /// Its `Close` has arrived.
    Closing,
    Closed,
    Failed,
}

/// Our side of the closing handshake.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Handshake {
    Idle,
    /// Our `Close`, or our `CloseAck`, waits behind the queued envelopes.
    CloseQueued,
    AckQueued,
    /// `is_outdated` if a request has finished since our `Close` left, so that the
    /// acknowledgement will not cover its records.
    AwaitingAck {
        is_outdated: bool,
    },
    Acknowledged,
}

impl Peer {
    pub fn new(limits: Limits, credit: usize, account: Account) -> Self {
        Self {
            limits,
            credit: SendCredit::new(credit),
            account,
            traffic: Traffic::default(),
            envelopes: VecDeque::new(),
            streams: VecDeque::new(),
            notices: VecDeque::new(),
            refused_notices: 0,
            incoming: Default::default(),
            starved: Starved::default(),
            unsettled: Unsettled::default(),
            receipts: Receipts::default(),
            requests: 0,
            is_ready: false,
            is_in_backlog: false,
            life: Life::Open,
            has_exited: false,
            handshake: Handshake::Idle,
        }
    }

    /// It has no credit, so that the fast path needs no test to leave out sends to self.
    pub fn this_process() -> Self {
        let limits = Limits {
            short: 0,
            fragment: 0,
            eager: 0,
        };
        Self::new(limits, 0, Account::default())
    }

    #[inline]
    pub fn incoming(&mut self, carrier: Carrier) -> &mut Incoming {
        &mut self.incoming[carrier as usize]
    }

    pub fn is_fetching(&self) -> bool {
        self.incoming[Carrier::Fetch as usize].is_expected()
    }

    #[inline]
    pub fn is_gone(&self) -> bool {
        matches!(self.life, Life::Closed | Life::Failed)
    }

    pub fn has_queued(&self) -> bool {
        !self.notices.is_empty()
            || !self.envelopes.is_empty()
            || !self.streams.is_empty()
            || matches!(
                self.handshake,
                Handshake::CloseQueued | Handshake::AckQueued
            )
    }

    /// Small messages get small fragments, so that the receiver copies out while we copy in. They are
    /// about equal, as a short last one costs nearly as much as the others.
    #[inline]
    pub fn fragment_for(&self, len: usize) -> usize {
        let longest = (len / 4)
            .next_multiple_of(64)
            .min(self.limits.fragment)
            .max(self.limits.short);
        let even = len.div_ceil(len.div_ceil(longest).max(1));
        even.next_multiple_of(64).min(longest)
    }
}

impl Unsettled {
    #[inline]
    pub fn note(&mut self, handoff: Handoff) {
        if handoff == Handoff::Pending {
            self.taken += 1;
        }
    }
}

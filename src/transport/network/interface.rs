//! What the rest of tagmq sees of a network.

use std::os::fd::RawFd;
use std::task::Poll;
use std::time::Instant;

use crate::engine::{
    Flow, Handoff, Header, Injection, Limits, Listener, Loss, Moved, Offer, OfferKey, PeerId,
    Taking, TransferId,
};
use crate::sys::region::Region;
use crate::transport::{Fault, WorkerId};

/// How much a network is wanted. Two peers use the best one that they share.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
pub enum Priority {
    Datagrams,
    Sockets,
    /// libfabric's `verbs`, which needs a connection and its buffers for each peer.
    Verbs,
    Rdma,
    /// An adapter driven by its own library.
    Native,
}

/// A peer to connect to.
#[derive(Clone, Copy, Debug)]
pub struct Contact<'a> {
    pub peer: PeerId,
    pub worker: WorkerId,
    /// What its [`Network::address`] returned. It may have been damaged on the way.
    pub address: &'a [u8],
}

/// Fetches what a peer's [`Network::address`] returned, or says why it cannot and what to do. It is
/// called, on any thread, until it is ready.
pub type Lookup = Box<dyn FnMut() -> Poll<Result<Vec<u8>, String>> + Send>;

/// How a thread that wants to sleep can learn that a network has something for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wakeup {
    /// There is work to do now: poll instead of sleeping.
    Busy,
    /// It becomes readable when a poll would find something. Timers still need a poll about
    /// every tenth of a second.
    Descriptor(RawFd),
    /// The library has no wait object, so sleep briefly and poll again.
    None,
}

/// One open endpoint of a fabric library. Calls never overlap, but may come from any thread.
///
/// Dropping it releases everything without waiting for any peer.
pub trait Network: Send {
    /// Names the wire protocol, such as `psm2` or `ofi/net`. Only equal names can talk.
    fn fabric(&self) -> &str;
    fn priority(&self) -> Priority;
    fn address(&self) -> Vec<u8>;
    fn limits(&self) -> Limits;
    /// As in [`Abilities`](super::Abilities).
    fn has_slow_packets(&self) -> bool;

    /// Learns of new peers, each once. Their records may have arrived already, and are
    /// delivered by the next poll. An error names the peer at fault.
    fn connect(&mut self, contacts: &[Contact<'_>]) -> Result<(), (PeerId, Fault)>;

    /// As in [`Abilities`](super::Abilities).
    fn connects_on_first_use(&self) -> bool;

    /// If so, this learns of a peer whose address is looked up when it is first written to, heard
    /// or watched. Until then its `neighbour`, a connected peer, shows whether their host is there.
    /// A poll reports any failure.
    fn connect_later(&mut self, peer: PeerId, worker: WorkerId, neighbour: PeerId, lookup: Lookup);

    /// Tells a peer that has just been connected our address, which it cannot have from elsewhere.
    fn call(&mut self, peer: PeerId);

    /// The address that a worker which is not connected yet has called with, if it has.
    fn call_from(&self, worker: WorkerId) -> Option<Vec<u8>>;

    /// Lends exactly `len` bytes, at most `Limits::fragment`, for a record's payload.
    /// `None` means full. One stalled peer must not make it so for the others.
    fn reserve(&mut self, peer: PeerId, len: usize) -> Option<&mut [u8]>;

    /// Sends the first `len` of the bytes just reserved. A poll reports any failure.
    fn commit(&mut self, peer: PeerId, header: Header, len: usize) -> Handoff;

    /// As [`Wire::inject`](crate::engine::Wire::inject).
    fn inject(&mut self, _peer: PeerId, _header: Header, _bytes: &[u8]) -> Injection {
        Injection::Declined
    }

    /// The same for a [plain](Header::plain) header, which then needs no trip through memory.
    fn inject_plain(&mut self, peer: PeerId, first: u64, second: u64, bytes: &[u8]) -> Injection {
        self.inject(peer, Header::plain(first, second), bytes)
    }

    /// Posts `into` for a direct transfer of exactly its size, and returns a one-time ticket for
    /// the sender. `None` has the payload sent as records.
    fn receive_bulk(&mut self, peer: PeerId, transfer: TransferId, into: Region) -> Option<u64>;

    /// Sends `from` under the receiver's ticket, queueing it if need be.
    fn send_bulk(&mut self, peer: PeerId, transfer: TransferId, from: Region, ticket: u64);

    /// These four are as in [`Wire`](crate::engine::Wire).
    fn offer(&mut self, peer: PeerId, send: TransferId, from: Region) -> Option<OfferKey>;
    fn take_offer(
        &mut self,
        peer: PeerId,
        id: TransferId,
        into: Region,
        offer: Offer,
    ) -> Option<Taking>;
    fn refuse_offer(&mut self, peer: PeerId, send: TransferId);
    fn end_offer(&mut self, peer: PeerId, send: TransferId, is_answered: bool);

    /// Makes progress without blocking. Returns whether it found anything.
    fn poll(&mut self, listener: &mut dyn Listener) -> bool;

    /// Call it just before sleeping. The answer holds until the next call of any other method.
    fn arm(&mut self) -> Wakeup {
        Wakeup::None
    }

    /// Whether records or transfers are under way that need this side to poll.
    fn has_unfinished(&self) -> bool {
        false
    }

    /// Says that a pending operation names `peer`, which is therefore probed if it is silent.
    /// It lapses after two seconds, so repeat it while the operation is pending.
    fn watch(&mut self, _peer: PeerId) {}

    /// Whether anything that was sent to a peer which is still there has yet to leave.
    fn has_packets_for(&self, _peer: PeerId) -> bool {
        false
    }

    /// Gives up a peer, which a later poll reports as closed.
    fn dismiss(&mut self, _peer: PeerId) {}

    /// Frees what a lost peer has left. Returns whether its number may now be connected again.
    fn forget(&mut self, _peer: PeerId) -> bool {
        false
    }

    /// Drains until `deadline` at the latest, then releases everything. A deadline in the past
    /// forces at once. Returns whether nothing had to be forced; peers that have already left
    /// do not count against that.
    fn close(self: Box<Self>, deadline: Instant) -> bool;
}

/// Listens while a network closes, when nobody is left to tell.
pub struct Deaf;

impl Listener for Deaf {
    fn record(&mut self, _: PeerId, _: Header, _: &[u8]) -> Flow {
        Flow::Continue
    }
    fn settled(&mut self, _: PeerId, _: usize) {}
    fn bulk_sent(&mut self, _: TransferId, _: Moved) {}
    fn bulk_received(&mut self, _: TransferId, _: Moved) {}
    fn lost(&mut self, _: PeerId, _: Loss) {}
    fn needs_delivery(&self, _: PeerId) -> bool {
        false
    }
}

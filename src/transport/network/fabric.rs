//! What a [`Channel`](crate::transport::channel::Channel) asks of one library.
//!
//! A fabric wraps calls and states its limits. It need keep no order, retry nothing, count no
//! credit and judge no peer. No method blocks, except `add_peers` and `close`.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use super::credit::{Credit, CreditTerms, PoolSizes};
use super::interface::{Contact, Priority, Wakeup};
use crate::engine::{Flow, Header, Offer, OfferKey, PeerId, Taking};
use crate::sys::region::Region;
use crate::transport::Fault;

/// What a fabric can do. It is asked once.
#[derive(Clone, Debug)]
pub struct Abilities {
    /// Names the wire protocol, such as `psm2` or `ofi/net`. Only equal names can talk.
    pub name: String,
    pub priority: Priority,
    /// The most bytes that [`Fabric::send`] takes. A record's frame is part of them.
    pub packet_size: usize,
    /// Messages up to this size are sent without waiting for their receive.
    pub eager: usize,
    pub packing: Packing,
    /// How many packets to one peer may be [`Sent::Pending`] at once.
    pub window: usize,
    /// How many low bits of a chunk's tag it carries. 0 if it has no direct transfers.
    pub tag_bits: u32,
    pub wiring: Wiring,
    /// Whether [`Fabric::add_peers`] waits for no peer, so that it can be put off until one is used.
    pub connects_on_first_use: bool,
    /// Whether a peer's closing looks like its death, so that it must be announced.
    pub needs_goodbye: bool,
    /// Whether it replaces a broken connection without a word, losing the chunks that were in it.
    pub hides_resets: bool,
    /// Whether packets take so much longer than its rendezvous that scattered data is best packed
    /// whole for one. Those of PSM hold 2 KiB, and take up to five times as long.
    pub has_slow_packets: bool,
    /// What to try when a running peer cannot be connected to, as a lower-case clause.
    pub remedy: String,
}

/// When several records may share a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    Never,
    /// While earlier packets cannot leave.
    WhenBlocked,
    /// Also when messages come in a burst, because each packet costs a system call.
    InBursts,
}

/// How the fabric's path relates to that of the liveness probe, which is TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wiring {
    /// Its packets are IP from this address, and so meet the same firewalls.
    Ip(IpAddr),
    /// The same, but only the library's own listening port is open to peers.
    Port(SocketAddr),
    /// They may get through where TCP does not. With no address the probe picks an interface.
    Apart(Option<IpAddr>),
}

/// How a fabric has made a payload ready before its receive is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offering {
    /// It has begun its own rendezvous. The token completes once the peer has taken or refused it.
    /// The key is the fabric's to use.
    Sent(OfferKey),
    /// The peer may read it with this key, until [`Fabric::revoke`]. The token never completes.
    Exposed(OfferKey),
}

/// Names an operation, and comes back with its completion.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Token {
    /// The peer, and the packet's number.
    Packet(PeerId, u32),
    /// The peer, the transfer's key, and the chunk's number.
    Chunk(PeerId, u32, u16),
}

/// A part of a direct transfer, which the receiver posts before the sender hears of its tag. Or the
/// whole of an offer, whose tag has 32 bits and is unique only among those of its sender.
#[derive(Clone, Copy, Debug)]
pub struct Chunk {
    pub peer: PeerId,
    /// No other chunk that the receiver has posted has the same.
    pub tag: u64,
    pub region: Region,
    pub token: Token,
}

/// What became of a packet that the fabric took.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sent {
    /// It will arrive even if this process never polls again. No completion follows.
    Done,
    /// Its token will complete, once that is true of it.
    Pending,
}

/// Why an operation was not taken. No completion follows, and the fabric holds no buffer of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// A queue is full, or the connection is still being made.
    Again,
    /// The library cannot use a chunk's memory in place, so it is copied through packets.
    CannotRegister,
    /// The peer is out of reach for good.
    Failed(Fault),
}

/// Whether [`Fabric::inject`] sent a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Injected {
    /// As [`Sent::Done`].
    Yes,
    /// Nothing was done. A failure is reported by the next poll.
    No,
}

/// One open endpoint of a library. Calls never overlap, but may come from any thread.
///
/// Dropping it releases everything without waiting for any peer.
pub trait Fabric: Send + 'static {
    fn abilities(&self) -> Abilities;
    fn address(&self) -> Vec<u8>;

    /// Learns of new peers, each once. An error names the peer at fault, and none is used.
    fn add_peers(&mut self, contacts: &[Contact<'_>]) -> Result<(), (PeerId, Fault)>;

    /// Said once, when a peer is first heard or waited for. A send may have come before.
    fn open_link(&mut self, _peer: PeerId) {}

    /// A short cut for a fabric that frames records better than [`Frame`](super::Frame) does.
    /// It is offered a record whenever nothing is waiting before it, and may always decline.
    /// The other end reports it with [`Events::record`].
    #[inline(always)]
    fn inject(&mut self, _to: PeerId, _sequence: u32, _header: Header, _bytes: &[u8]) -> Injected {
        Injected::No
    }

    /// Sends `packet[..len]`, which the other end reports with [`Events::packet`].
    ///
    /// With [`Sent::Pending`] it may take the buffer, leaving an empty one, and later give it to
    /// [`Events::recycle`]. Otherwise it leaves the buffer as it was.
    fn send(
        &mut self,
        to: PeerId,
        packet: &mut Vec<u8>,
        len: usize,
        token: Token,
    ) -> Result<Sent, Refusal>;

    /// For a fabric that may call a message sent while it still holds the end of it, though never
    /// once it has completed a later one: how many bytes the peer may leave unread before that can
    /// happen. The channel then proves its sends itself. It is asked once for each peer.
    fn sure_room(&self, _peer: PeerId) -> Option<usize> {
        None
    }

    /// For a fabric whose sends block while the peer's queue is full. The channel then sends only
    /// what it has credit for. It is asked once for each peer, and needs [`Packing::Never`].
    fn credit_terms(&self, _peer: PeerId) -> Option<CreditTerms> {
        None
    }

    /// For the links whose terms are pooled. It is asked once.
    fn pool_sizes(&self) -> PoolSizes {
        PoolSizes::default()
    }

    /// Sends in room that is kept for credit. The other end reports it with [`Events::credit`].
    fn send_credit(&mut self, _to: PeerId, _credit: Credit) -> Result<(), Refusal> {
        Ok(())
    }

    /// The length of a transfer's next chunk, from 1 to `remaining`. Both ends must agree.
    fn chunk_len(&self, _peer: PeerId, remaining: usize) -> usize {
        remaining
    }

    /// Posts a receive. It fails if the chunk that comes is of another length. After any refusal
    /// the rest of the transfer is copied through packets, so refusing is always safe.
    fn post_chunk(&mut self, chunk: Chunk) -> Result<(), Refusal>;

    /// Sends a chunk. It completes once it will arrive even if this process never polls again.
    fn send_chunk(&mut self, chunk: Chunk) -> Result<(), Refusal>;

    /// Offers a whole payload, which saves a round trip where the library has a rendezvous of its
    /// own. Declining is always safe. The peer must not buffer it, and however long it stays
    /// unanswered it must hold up nothing else.
    fn offer(&mut self, _chunk: Chunk) -> Option<Offering> {
        None
    }

    /// Starts to receive a peer's offer, which may not have arrived yet. It completes as a posted
    /// chunk does. After `None`, `refuse` follows.
    fn take(&mut self, _chunk: Chunk, _offer: Offer) -> Option<Taking> {
        None
    }

    /// Has a peer's offer with this tag complete without moving anything.
    fn refuse(&mut self, _peer: PeerId, _tag: u64) {}

    /// Ends an offer that was [`Offering::Exposed`], now that the peer has finished with it.
    fn revoke(&mut self, _token: Token) {}

    /// Withdraws a posted chunk, which then completes with an error in a later poll. That must
    /// work for one that was never sent. One that has been matched may run its course.
    fn cancel(&mut self, token: Token);

    /// Breaks the connection to a lost peer, if the library can, so that its tokens complete.
    /// Later sends to that peer may be refused.
    fn disconnect(&mut self, _peer: PeerId) {}

    /// Frees what a disconnected peer has left, unless an event could still name it. Returns
    /// whether it has.
    fn forget(&mut self, _peer: PeerId) -> bool {
        false
    }

    /// The last resort when a lost peer's chunk does not complete: breaks every connection.
    /// Returns whether the library has let go of all buffers. If so, only `close` may follow.
    fn shut_down(&mut self) -> bool {
        false
    }

    /// Lets the library work, and reports what has happened. Returns whether it found anything.
    fn poll(&mut self, events: &mut impl Events) -> bool;

    /// As [`Network::arm`](super::Network::arm).
    fn arm(&mut self) -> Wakeup {
        Wakeup::None
    }

    /// Whether it needs polling for work of its own, for which there is no token.
    fn has_unfinished(&self) -> bool {
        false
    }

    /// Releases the library by `deadline`. Returns whether nothing had to be forced. Buffers that
    /// the library may still use must be leaked.
    fn close(self, _deadline: Instant) -> bool
    where
        Self: Sized,
    {
        true
    }
}

/// Hears what a fabric's poll finds, in any order. Only peers that were added may be named.
pub trait Events {
    /// A packet has arrived, from anyone at all.
    fn packet(&mut self, bytes: &[u8]) -> Flow;
    /// A record from [`Fabric::inject`] has arrived, with only the low `bits` of its sequence
    /// number. They must tell it from every older record of that peer's that has not arrived.
    fn record(
        &mut self,
        from: PeerId,
        sequence: u32,
        bits: u32,
        header: Header,
        bytes: &[u8],
    ) -> Flow;
    fn credit(&mut self, _from: PeerId, _credit: Credit) {}
    /// Whether anything has ever got through to or from this peer, which helps explain an error.
    fn has_reached(&self, _peer: PeerId) -> bool {
        false
    }
    /// A packet was lost, coming or going. The channel finds out whose it was.
    fn dropped(&mut self);
    /// The library has let go of an operation's buffer. An error loses the peer, unless the
    /// operation was cancelled.
    fn completed(&mut self, token: Token, outcome: Result<(), Fault>);
    /// Gives back a buffer that [`Fabric::send`] took.
    fn recycle(&mut self, buffer: Vec<u8>);
    /// The peer is out of reach for good. Its packets that have arrived may still be reported.
    fn broken(&mut self, peer: PeerId, fault: Fault);
    /// The same for every peer, as when the adapter has died.
    fn failed(&mut self, fault: Fault);
}

impl Token {
    pub fn peer(self) -> PeerId {
        let (Self::Packet(peer, _) | Self::Chunk(peer, ..)) = self;
        peer
    }
}

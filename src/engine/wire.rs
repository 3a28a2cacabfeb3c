//! What the engine asks of whatever moves its bytes.

use std::num::NonZeroU64;

use crate::sys::region::Region;

/// A peer's number within this process. Numbers are dense, and are used again only once the
/// client has had the peer forgotten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId(pub u32);

impl PeerId {
    /// This process. Its traffic never reaches a transport.
    pub const SELF: Self = Self(0);

    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// The engine's name for one direct transfer. Sends and receives are numbered apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TransferId(pub u32);

/// The fixed part of a record. Transports carry it unchanged and do not interpret it.
///
/// `kind` is below 32. In the commonest record, a short eager message, `kind` and `word` are 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub kind: u8,
    pub word: u32,
    pub first: u64,
    pub second: u64,
}

impl Header {
    /// The header of the commonest record.
    #[inline(always)]
    pub fn plain(first: u64, second: u64) -> Self {
        Self {
            kind: 0,
            word: 0,
            first,
            second,
        }
    }

    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.kind == 0 && self.word == 0
    }
}

/// The sizes that suit one route.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// Messages up to this size travel as one record. At least 64.
    pub short: usize,
    /// The largest payload of a record. At least `short`.
    pub fragment: usize,
    /// Messages up to this size are sent without waiting for their receive.
    pub eager: usize,
}

/// What became of a record that a transport took.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handoff {
    /// It will arrive even if this process never polls again.
    Inline,
    /// It needs more polling here. [`Listener::settled`] will tell when it no longer does.
    Pending,
}

/// What became of an attempt to send bytes at once, with no request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Injection {
    /// They will arrive even if this process never polls again.
    Sent,
    /// Nothing was done. The caller takes the general path.
    Declined,
}

impl Injection {
    #[inline(always)]
    pub fn is_sent(self) -> bool {
        self == Self::Sent
    }
}

impl From<bool> for Injection {
    #[inline(always)]
    fn from(is_sent: bool) -> Self {
        if is_sent { Self::Sent } else { Self::Declined }
    }
}

/// How a matched message's payload will move.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    /// As records.
    Stream,
    /// The transports move it under this ticket, and each side hears when its part is over.
    Direct(u64),
}

/// What a receiver's transport needs to reach an offered payload, such as a remote key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OfferKey(NonZeroU64);

impl OfferKey {
    /// For a transport that needs none.
    pub const UNUSED: Self = Self(NonZeroU64::MAX);

    /// `None` for `u64::MAX`, so that an `Option` of it is no larger.
    pub fn new(key: u64) -> Option<Self> {
        NonZeroU64::new(!key).map(Self)
    }

    pub fn get(self) -> u64 {
        !self.0.get()
    }
}

/// A payload that its sender's transport has made ready, so that the match can start the transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    /// Its number at the sender.
    pub send: TransferId,
    /// Where it starts in the sender's memory.
    pub address: u64,
    pub key: OfferKey,
}

/// How an offer is being taken, which decides when its sender gets the `Fin`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Taking {
    /// The sender's transport takes part and will see the end, so the `Fin` goes at once.
    WithSender,
    /// The receiver reads the sender's memory, so the `Fin` goes when it has finished.
    Alone,
}

/// How a direct transfer ended. In every case the transport has let go of the buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moved {
    Whole,
    Failed,
}

/// Why a peer is out of reach for good.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Loss {
    /// It closed in good order.
    Closed,
    /// It died, broke the protocol or was never reached. The text is a clause that says which,
    /// with the remedy if there is one. It may be cut off and still running, unless
    /// [`Engine::has_exited`](super::Engine::has_exited) says otherwise.
    Failed(String),
}

/// Whether a poll should look for more records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    Continue,
    /// The program has all that it waited for. Stopping is quicker, but is not required.
    Enough,
}

/// The receiver of all that a poll finds. It never calls back into the transport.
pub trait Listener {
    /// Records from one peer arrive once each, in the order sent.
    fn record(&mut self, peer: PeerId, header: Header, payload: &[u8]) -> Flow;
    /// The same for a [plain](Header::plain) header, which then needs no trip through memory.
    fn plain_record(&mut self, peer: PeerId, first: u64, second: u64, payload: &[u8]) -> Flow {
        self.record(peer, Header::plain(first, second), payload)
    }
    /// The `count` oldest [`Handoff::Pending`] records for `peer` need no more polling.
    fn settled(&mut self, peer: PeerId, count: usize);
    fn bulk_sent(&mut self, transfer: TransferId, moved: Moved);
    fn bulk_received(&mut self, transfer: TransferId, moved: Moved);
    /// The transport has let go of an offer, which may be before or after [`Wire::end_offer`].
    fn offer_ended(&mut self, _send: TransferId, _moved: Moved) {}
    /// Said once, after the peer's last record. Its direct transfers must still each be ended.
    /// A send whose CTS came in the same poll fails, even if its receiver has copied it all.
    fn lost(&mut self, peer: PeerId, loss: Loss);
    /// The peer's process is proved to have ended. Said just before `lost`, if it is known by then.
    fn exited(&mut self, _peer: PeerId) {}
    /// Whether it still matters that this peer gets what it was sent. If so, it will not leave
    /// without a word, and a transport may ask it.
    fn needs_delivery(&self, _peer: PeerId) -> bool {
        true
    }
}

/// The sending half of all transports together.
pub trait Wire {
    /// Lends `len` bytes to `fill`, and sends as many as it says it wrote.
    /// `None` means full: `fill` was not called, and the engine will try again.
    fn send(
        &mut self,
        peer: PeerId,
        header: Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Option<Handoff>;

    /// A short cut for contiguous bytes. It may decline for any reason.
    fn inject(&mut self, _peer: PeerId, _header: Header, _bytes: &[u8]) -> Injection {
        Injection::Declined
    }

    /// Chooses the path into `into`, for a payload that starts at `from` in the peer's memory.
    fn receive_bulk(&mut self, peer: PeerId, transfer: TransferId, into: Region, from: u64)
    -> Path;

    /// Starts the sending side of [`Path::Direct`].
    fn send_bulk(&mut self, peer: PeerId, transfer: TransferId, from: Region, ticket: u64);

    /// Offers a payload whose RTS comes next. If it does, that record is sure to be taken.
    fn offer(&mut self, _peer: PeerId, _send: TransferId, _from: Region) -> Option<OfferKey> {
        None
    }

    /// Starts to receive the whole of an offer, as a direct transfer. `None` if it cannot.
    fn take_offer(&mut self, _: PeerId, _: TransferId, _into: Region, _: Offer) -> Option<Taking> {
        None
    }

    /// Lets go of a peer's offer that will not be taken.
    fn refuse_offer(&mut self, _peer: PeerId, _send: TransferId) {}

    /// Asks for our offer back: its receiver has answered, or else is given up.
    fn end_offer(&mut self, _peer: PeerId, _send: TransferId, _is_answered: bool) {}
}

//! How addresses, and the library's messages, are encoded.
//!
//! A key's `context_source` holds, from the top: the class (2 bits), the receiving endpoint (20), the
//! sending endpoint (20), and the sender's number (22), which the receiver stamps in.

use std::ops::RangeInclusive;

use crate::api::error::Error;
use crate::api::values::EndpointId;
use crate::engine::PeerId;
use crate::matching::{Key, Pattern};
use crate::worker::{AddressError, WorkerAddress};

pub const LAST_ENDPOINT: u32 = (1 << 20) - 1;
pub const ALL_ENDPOINTS: RangeInclusive<u32> = 1..=LAST_ENDPOINT;
pub const LAST_PEER: u32 = (1 << 22) - 1;

const SENDER_SHIFT: u32 = 22;
const RECEIVER_SHIFT: u32 = 42;
const CLASS_SHIFT: u32 = 62;
const PEER_BITS: u64 = LAST_PEER as u64;
const NAME_BITS: u64 = (1 << RECEIVER_SHIFT) - 1;
const RECEIVER_BITS: u64 = (LAST_ENDPOINT as u64) << RECEIVER_SHIFT;
const CLASS_BITS: u64 = u64::MAX << CLASS_SHIFT;

/// In a request's tag: a handler started it, so it may pass others while a handler here waits.
pub const APART: u64 = 1 << 62;
/// In a get's tag: its answer is longer than [`SHORT`].
pub const LONG_ANSWER: u64 = 1 << 61;
/// In a parked message's tag: it only makes way for older ones, and comes back at once.
pub const MAKING_WAY: u64 = 1 << 63;

/// A request or an answer of this many bytes is served however much else is in transit.
pub const SHORT: usize = 64 << 10;

/// The kinds of message, which never match each other's receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Tagged,
    /// The requests: active messages, puts, gets and notices. The tag is an [`Opcode`].
    Service,
    /// The tag is a ticket and an [`AnswerCode`].
    Answer,
    /// Active messages are moved here until they have a handler.
    Parked,
}

/// What a message of the service class asks for.
#[derive(Clone, Copy, Debug)]
pub enum Opcode {
    Active {
        handler: u32,
    },
    /// The payload is an [`Access`] and the data.
    Put {
        ticket: u64,
    },
    /// The payload is an [`Access`], whose length counts.
    Get {
        ticket: u64,
    },
    /// The sending endpoint has been dropped.
    EndpointDropped,
    /// The sending domain has been dropped, and stays only for its unfinished sends.
    DomainDropped,
}

/// How a put or a get went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AnswerCode {
    Done,
    StaleKey,
    OutOfRange,
    NoEndpoint,
    NoRoom,
}

/// A place in registered memory.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub key: u64,
    pub offset: u64,
}

pub fn encode_address(address: &WorkerAddress, endpoint: u32) -> Vec<u8> {
    // The address has a checksum, and the complement does the same for the endpoint.
    let both = u64::from(!endpoint) << 32 | u64::from(endpoint);
    [&address.encode()[..], &both.to_le_bytes()].concat()
}

pub fn decode_address(bytes: &[u8]) -> Result<(WorkerAddress, u32), Error> {
    let (address, both) = bytes.split_last_chunk().ok_or(Error::MalformedAddress)?;
    let address = WorkerAddress::decode(address).map_err(|error| match error {
        AddressError::Malformed => Error::MalformedAddress,
        AddressError::Version(version) => Error::OtherVersion { version },
    })?;
    let both = u64::from_le_bytes(*both);
    let endpoint = both as u32;
    let is_sound = (both >> 32) as u32 == !endpoint && (1..=LAST_ENDPOINT).contains(&endpoint);
    is_sound
        .then_some((address, endpoint))
        .ok_or(Error::MalformedAddress)
}

impl Class {
    pub fn of(key: Key) -> Self {
        let all = [Self::Tagged, Self::Service, Self::Answer, Self::Parked];
        all[(key.context_source >> CLASS_SHIFT) as usize]
    }

    #[inline]
    pub fn key(self, from: u32, to: u32, tag: u64) -> Key {
        let context_source = u64::from(to) << RECEIVER_SHIFT | u64::from(from) << SENDER_SHIFT;
        self.adopt(Key {
            context_source,
            tag,
        })
    }

    /// The same key, of this class.
    pub fn adopt(self, key: Key) -> Key {
        let context_source = key.context_source & !CLASS_BITS | (self as u64) << CLASS_SHIFT;
        Key {
            context_source,
            ..key
        }
    }

    #[inline]
    pub fn pattern(self, from: Option<EndpointId>, to: u32, tag: u64, mask: u64) -> Pattern {
        let (key, context_source) = match from {
            Some(from) => (
                stamp(self.key(from.endpoint, to, tag), from.worker),
                u64::MAX,
            ),
            None => (self.key(0, to, tag), !NAME_BITS),
        };
        let mask = Key {
            context_source,
            tag: mask,
        };
        Pattern { key, mask }
    }

    /// Accepts all that is of this class, and has every bit of `flags` in its tag.
    #[inline]
    pub fn all_with(self, flags: u64) -> Pattern {
        let mask = Key {
            context_source: CLASS_BITS,
            tag: flags,
        };
        let key = self.key(0, 0, flags);
        Pattern { key, mask }
    }

    #[inline]
    pub fn all(self) -> Pattern {
        self.all_with(0)
    }
}

/// Narrows a pattern to one domain's messages.
pub fn from_domain(pattern: Pattern, worker: PeerId) -> Pattern {
    narrow(pattern, PEER_BITS, worker.0.into())
}

/// Narrows a pattern to one endpoint's messages.
pub fn from_endpoint(pattern: Pattern, from: EndpointId) -> Pattern {
    let name = u64::from(from.endpoint) << SENDER_SHIFT | u64::from(from.worker.0);
    narrow(pattern, NAME_BITS, name)
}

/// Narrows a pattern to the messages for one endpoint.
pub fn to_endpoint(pattern: Pattern, to: u32) -> Pattern {
    narrow(pattern, RECEIVER_BITS, u64::from(to) << RECEIVER_SHIFT)
}

fn narrow(mut pattern: Pattern, bits: u64, value: u64) -> Pattern {
    pattern.key.context_source = pattern.key.context_source & !bits | value;
    pattern.mask.context_source |= bits;
    pattern
}

/// The note that tells a domain which of our endpoints are gone.
pub fn encode_dropped(ranges: impl IntoIterator<Item = RangeInclusive<u32>>) -> Vec<u8> {
    let ends = ranges.into_iter().flat_map(|it| [*it.start(), *it.end()]);
    ends.flat_map(u32::to_le_bytes).collect()
}

pub fn decode_dropped(note: &[u8]) -> impl Iterator<Item = RangeInclusive<u32>> {
    let (words, _) = note.as_chunks();
    let (pairs, _) = words.as_chunks();
    let range =
        |&[first, last]: &[[u8; 4]; 2]| u32::from_le_bytes(first)..=u32::from_le_bytes(last);
    pairs.iter().map(range).filter(|range| !range.is_empty())
}

pub fn exactly(key: Key) -> Pattern {
    let mask = Key::EXACT;
    Pattern { key, mask }
}

#[inline]
pub fn stamp(key: Key, from: PeerId) -> Key {
    let context_source = key.context_source & !PEER_BITS | u64::from(from.0);
    Key {
        context_source,
        ..key
    }
}

pub fn sender(key: Key) -> EndpointId {
    EndpointId {
        worker: PeerId((key.context_source & PEER_BITS) as u32),
        endpoint: (key.context_source >> SENDER_SHIFT) as u32 & LAST_ENDPOINT,
    }
}

pub fn receiver(key: Key) -> u32 {
    (key.context_source >> RECEIVER_SHIFT) as u32 & LAST_ENDPOINT
}

impl Opcode {
    pub fn is_notice(self) -> bool {
        matches!(self, Self::EndpointDropped | Self::DomainDropped)
    }

    pub fn tag(self) -> u64 {
        match self {
            Self::Active { handler } => u64::from(handler) << 2,
            Self::Put { ticket } => ticket << 2 | 1,
            Self::Get { ticket } => ticket << 2 | 2,
            // A handler may be waiting for a message from that endpoint.
            Self::EndpointDropped => APART | 3,
            Self::DomainDropped => 1 << 2 | 3,
        }
    }

    /// `None` if no domain could have written this.
    pub fn of(tag: u64) -> Option<Self> {
        match ((tag & !(APART | LONG_ANSWER)) >> 2, tag & 3) {
            _ if tag & MAKING_WAY != 0 => None,
            (handler, 0) => u32::try_from(handler)
                .ok()
                .map(|handler| Self::Active { handler }),
            (ticket, 1) => Some(Self::Put { ticket }),
            (ticket, 2) => Some(Self::Get { ticket }),
            (0, _) => Some(Self::EndpointDropped),
            (1, _) => Some(Self::DomainDropped),
            _ => None,
        }
    }
}

impl AnswerCode {
    /// Compares an answer's ticket, and not its code.
    pub const TICKET_MASK: u64 = !7;

    pub fn tag(self, ticket: u64) -> u64 {
        ticket << 3 | self as u64
    }

    pub fn of(tag: u64) -> Option<Self> {
        use AnswerCode::*;
        let all = [Done, StaleKey, OutOfRange, NoEndpoint, NoRoom];
        all.get((tag & !Self::TICKET_MASK) as usize).copied()
    }
}

impl Access {
    pub fn encode(self, len: usize) -> Vec<u8> {
        let words = [self.key, self.offset, len as u64];
        words.map(u64::to_le_bytes).concat()
    }

    /// The access, its length, and the bytes that follow.
    pub fn decode(mut bytes: &[u8]) -> Option<(Self, u64, &[u8])> {
        let mut word = || Some(u64::from_le_bytes(bytes.split_off(..8)?.try_into().ok()?));
        let (key, offset, len) = (word()?, word()?, word()?);
        Some((Self { key, offset }, len, bytes))
    }
}

//! How addresses, and the library's messages, are encoded.
//!
//! A key's `context_source` holds, from the top: the class (2 bits), the receiving endpoint (20), the
//! sending endpoint (20), and the sender's number (22), which the receiver stamps in.

use crate::api::error::Error;
use crate::api::values::EndpointId;
use crate::engine::PeerId;
use crate::matching::{Key, Pattern};
use crate::worker::{AddressError, WorkerAddress};

pub const LAST_ENDPOINT: u32 = (1 << 20) - 1;
pub const LAST_PEER: u32 = (1 << 22) - 1;

const SENDER_SHIFT: u32 = 22;
const RECEIVER_SHIFT: u32 = 42;
const CHANNEL_SHIFT: u32 = 62;
const PEER_BITS: u64 = LAST_PEER as u64;
const NAME_BITS: u64 = (1 << RECEIVER_SHIFT) - 1;
const CHANNEL_BITS: u64 = u64::MAX << CHANNEL_SHIFT;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    Tagged,
    /// The tag is an [`Opcode`].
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
        all[(key.context_source >> CHANNEL_SHIFT) as usize]
    }

    pub fn key(self, from: u32, to: u32, tag: u64) -> Key {
        let context_source = u64::from(to) << RECEIVER_SHIFT | u64::from(from) << SENDER_SHIFT;
        self.adopt(Key {
            context_source,
            tag,
        })
    }

    /// The same key, of this class.
    pub fn adopt(self, key: Key) -> Key {
        let context_source = key.context_source & !CHANNEL_BITS | (self as u64) << CHANNEL_SHIFT;
        Key {
            context_source,
            ..key
        }
    }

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

    /// Accepts all that is of this class, or all of it that comes from one domain.
    pub fn everything(self, from: Option<PeerId>) -> Pattern {
        let context_source = CHANNEL_BITS | from.map_or(0, |_| PEER_BITS);
        Pattern {
            key: stamp(self.key(0, 0, 0), from.unwrap_or(PeerId::SELF)),
            mask: Key {
                context_source,
                tag: 0,
            },
        }
    }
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
    pub fn tag(self) -> u64 {
        match self {
            Self::Active { handler } => u64::from(handler) << 2,
            Self::Put { ticket } => ticket << 2 | 1,
            Self::Get { ticket } => ticket << 2 | 2,
            Self::EndpointDropped => 3,
        }
    }

    /// `None` if no domain could have written this.
    pub fn of(tag: u64) -> Option<Self> {
        match (tag >> 2, tag & 3) {
            (handler, 0) => u32::try_from(handler)
                .ok()
                .map(|handler| Self::Active { handler }),
            (ticket, 1) => Some(Self::Put { ticket }),
            (ticket, 2) => Some(Self::Get { ticket }),
            (rest, _) => (rest == 0).then_some(Self::EndpointDropped),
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

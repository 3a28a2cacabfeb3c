//! The channel's own records. They use the kinds that the engine leaves free.

use crate::engine::Header;

const PING: u8 = 32;
const PONG: u8 = 33;
const GOODBYE: u8 = 34;
const COPIED: u8 = 35;
const RESET: u8 = 36;
const CALL: u8 = 37;
const CLEARED: u8 = 38;
const ACK: u8 = 39;

/// A record that one channel sends another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// Asks for a `Pong` with the same round.
    Ping { round: u32 },
    Pong {
        round: u32,
        /// How many records have come in order.
        received: u32,
        /// Whether there are chunks for the asker that the fabric has not been given yet.
        has_unsent: bool,
    },
    /// Says, unasked, how many records have come in order.
    Ack { received: u32 },
    /// The sender is closing in good order.
    Goodbye,
    /// Bytes of a direct transfer that the fabric could not move in place.
    Copied { ticket: u64, offset: u64 },
    /// A receive that waited for a slot has posted this many chunks.
    Cleared { ticket: u64, chunks: u16 },
    /// The sender has given up the link, and the payload says why.
    Reset,
    /// The next part of the sender's address, which has `len` bytes.
    Call { len: u64 },
}

impl Control {
    #[inline(always)]
    pub fn is_one(header: Header) -> bool {
        header.kind >= PING
    }

    /// The others take no place in the sequence, and are acted on as they come. They must get past
    /// a gap, and losing one is harmless. Their frames say how many numbered records came before.
    pub fn is_numbered(self) -> bool {
        !matches!(
            self,
            Self::Ping { .. } | Self::Pong { .. } | Self::Ack { .. } | Self::Reset
        )
    }

    pub fn header(self) -> Header {
        let (kind, first, second) = match self {
            Self::Ping { round } => (PING, round.into(), 0),
            Self::Pong {
                round,
                received,
                has_unsent,
            } => (
                PONG,
                round.into(),
                u64::from(has_unsent) << 32 | u64::from(received),
            ),
            Self::Ack { received } => (ACK, 0, received.into()),
            Self::Goodbye => (GOODBYE, 0, 0),
            Self::Copied { ticket, offset } => (COPIED, ticket, offset),
            Self::Cleared { ticket, chunks } => (CLEARED, ticket, chunks.into()),
            Self::Reset => (RESET, 0, 0),
            Self::Call { len } => (CALL, len, 0),
        };
        Header {
            kind,
            ..Header::plain(first, second)
        }
    }

    pub fn decode(header: Header) -> Option<Self> {
        let round = header.first as u32;
        Some(match header.kind {
            PING => Self::Ping { round },
            PONG => Self::Pong {
                round,
                received: header.second as u32,
                has_unsent: header.second >> 32 != 0,
            },
            ACK => Self::Ack {
                received: header.second as u32,
            },
            GOODBYE => Self::Goodbye,
            COPIED => Self::Copied {
                ticket: header.first,
                offset: header.second,
            },
            CLEARED => Self::Cleared {
                ticket: header.first,
                chunks: header.second as u16,
            },
            RESET => Self::Reset,
            CALL => Self::Call { len: header.first },
            _ => return None,
        })
    }
}

/// Compares two counts that wrap.
pub fn is_after(one: u32, other: u32) -> bool {
    one.wrapping_sub(other) as i32 > 0
}

//! The channel's own records. They use the kinds that the engine leaves free.

use crate::engine::Header;

const PING: u8 = 32;
const PONG: u8 = 33;
const GOODBYE: u8 = 34;
const COPIED: u8 = 35;
const RESET: u8 = 36;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// Asks for a `Pong`, whose number shows whether an earlier record is missing.
    Ping,
    Pong,
    /// The sender is closing in good order.
    Goodbye,
    /// Bytes of a direct transfer that the fabric could not move in place.
    Copied {
        ticket: u64,
        offset: u64,
    },
    /// The sender has given up the link, and the payload says why. It has no place in the
    /// sequence, since the records before it may never come.
    Reset,
}

impl Control {
    #[inline(always)]
    pub fn is_one(header: Header) -> bool {
        header.kind >= PING
    }

    pub fn header(self) -> Header {
        let (kind, first, second) = match self {
            Self::Ping => (PING, 0, 0),
            Self::Pong => (PONG, 0, 0),
            Self::Goodbye => (GOODBYE, 0, 0),
            Self::Copied { ticket, offset } => (COPIED, ticket, offset),
            Self::Reset => (RESET, 0, 0),
        };
        Header {
            kind,
            ..Header::plain(first, second)
        }
    }

    pub fn decode(header: Header) -> Option<Self> {
        Some(match header.kind {
            PING => Self::Ping,
            PONG => Self::Pong,
            GOODBYE => Self::Goodbye,
            COPIED => Self::Copied {
                ticket: header.first,
                offset: header.second,
            },
            RESET => Self::Reset,
            _ => return None,
        })
    }
}

//! The records that engines exchange, and how each fits a transport's header.

use super::{Header, Path};
use crate::matching::Key;

/// `send` and `landing` are the numbers of requests at the sender and at the receiver.
/// `number` counts the messages from one peer to another, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// A whole message.
    Whole {
        key: Key,
    },
    /// A whole message whose sender waits for `Done`.
    Synchronous {
        key: Key,
        send: u32,
    },
    /// The start of a message of `len` bytes. The rest follows, before any other message.
    First {
        key: Key,
        len: u32,
    },
    More,
    /// A message whose payload stays with its sender, at `address` unless that is 0.
    Offer {
        key: Key,
        send: u32,
        len: u64,
        address: u64,
    },
    /// The receiver wants the first `wanted` bytes of an offer, at `address` unless that is 0.
    Accept {
        send: u32,
        landing: u32,
        wanted: u64,
        path: Path,
        address: u64,
    },
    Data {
        landing: u32,
        offset: u64,
    },
    /// The receiver needs nothing more from this send.
    Done {
        send: u32,
    },
    /// The receiver is closing and will never match this send.
    Decline {
        send: u32,
    },
    Credit {
        bytes: u64,
        is_answer: bool,
    },
    NeedCredit {
        bytes: u64,
    },
    Cancel {
        send: u32,
        number: u64,
    },
    Verdict {
        send: u32,
        number: u64,
        withdrawn: bool,
    },
    /// The sender will start nothing more.
    Close,
    /// All that was sent before the peer's `Close` arrived is ahead of this.
    CloseAnswer,
}

const WHOLE: u8 = 0;
const SYNCHRONOUS: u8 = 1;
const FIRST: u8 = 2;
const MORE: u8 = 3;
const OFFER: u8 = 4;
const ACCEPT: u8 = 5;
const DATA: u8 = 6;
const DONE: u8 = 7;
const DECLINE: u8 = 8;
const CREDIT: u8 = 9;
const NEED_CREDIT: u8 = 10;
const CANCEL: u8 = 11;
const VERDICT: u8 = 12;
const CLOSE: u8 = 13;
const CLOSE_ANSWER: u8 = 14;

/// Fields that do not fit the header, and travel as the payload.
pub type Extra = [u8; 16];

impl Record {
    #[inline(always)]
    pub fn header(self) -> Header {
        let (kind, word, first, second) = match self {
            Self::Whole { key } => (WHOLE, 0, key.scope, key.tag),
            Self::Synchronous { key, send } => (SYNCHRONOUS, send, key.scope, key.tag),
            Self::First { key, len } => (FIRST, len, key.scope, key.tag),
            Self::More => (MORE, 0, 0, 0),
            Self::Offer { key, send, .. } => (OFFER, send, key.scope, key.tag),
            Self::Accept {
                send,
                landing,
                wanted,
                path,
                ..
            } => {
                let way: u64 = match path {
                    Path::Stream => 0,
                    Path::Direct(_) => 1,
                    Path::Shared(_) => 2,
                };
                (ACCEPT, send, wanted, way << 32 | u64::from(landing))
            }
            Self::Data { landing, offset } => (DATA, landing, offset, 0),
            Self::Done { send } => (DONE, send, 0, 0),
            Self::Decline { send } => (DECLINE, send, 0, 0),
            Self::Credit { bytes, is_answer } => (CREDIT, is_answer.into(), bytes, 0),
            Self::NeedCredit { bytes } => (NEED_CREDIT, 0, bytes, 0),
            Self::Cancel { send, number } => (CANCEL, send, number, 0),
            Self::Verdict {
                send,
                number,
                withdrawn,
            } => (VERDICT, send, number, withdrawn.into()),
            Self::Close => (CLOSE, 0, 0, 0),
            Self::CloseAnswer => (CLOSE_ANSWER, 0, 0, 0),
        };
        Header {
            kind,
            word,
            first,
            second,
        }
    }

    pub fn extra(self) -> Option<Extra> {
        let (low, high) = match self {
            Self::Offer { len, address, .. } => (len, address),
            Self::Accept { path, address, .. } => match path {
                Path::Stream => (0, address),
                Path::Direct(ticket) | Path::Shared(ticket) => (ticket, address),
            },
            _ => return None,
        };
        Some((u128::from(high) << 64 | u128::from(low)).to_le_bytes())
    }

    /// The key of a `Whole` record, which is too common to go through `decode`.
    #[inline(always)]
    pub fn whole(header: Header) -> Option<Key> {
        (header.kind == WHOLE).then_some(Key {
            scope: header.first,
            tag: header.second,
        })
    }

    /// `None` if no engine could have written this.
    #[inline(always)]
    pub fn decode(header: Header, payload: &[u8]) -> Option<Self> {
        let Header {
            kind,
            word,
            first,
            second,
        } = header;
        let key = Key {
            scope: first,
            tag: second,
        };
        let extra = || {
            let both = u128::from_le_bytes(payload.try_into().ok()?);
            Some((both as u64, (both >> 64) as u64))
        };
        Some(match kind {
            WHOLE => Self::Whole { key },
            SYNCHRONOUS => Self::Synchronous { key, send: word },
            FIRST if payload.len() < word as usize => Self::First { key, len: word },
            MORE => Self::More,
            OFFER => {
                let (len, address) = extra().filter(|&(len, _)| len <= isize::MAX as u64)?;
                Self::Offer {
                    key,
                    send: word,
                    len,
                    address,
                }
            }
            ACCEPT => {
                let (ticket, address) = extra()?;
                let path = match second >> 32 {
                    0 => Path::Stream,
                    1 => Path::Direct(ticket),
                    2 => Path::Shared(ticket),
                    _ => return None,
                };
                Self::Accept {
                    send: word,
                    landing: second as u32,
                    wanted: first,
                    path,
                    address,
                }
            }
            DATA => Self::Data {
                landing: word,
                offset: first,
            },
            DONE => Self::Done { send: word },
            DECLINE => Self::Decline { send: word },
            CREDIT => Self::Credit {
                bytes: first,
                is_answer: word != 0,
            },
            NEED_CREDIT => Self::NeedCredit { bytes: first },
            CANCEL => Self::Cancel {
                send: word,
                number: first,
            },
            VERDICT => Self::Verdict {
                send: word,
                number: first,
                withdrawn: second != 0,
            },
            CLOSE => Self::Close,
            CLOSE_ANSWER => Self::CloseAnswer,
            _ => return None,
        })
    }
}

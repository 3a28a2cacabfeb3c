//! The records that engines exchange, and how each fits a transport's header.

use super::{Header, OfferKey, Path};
use crate::matching::Key;

/// What one engine says to another. `send` and `receive` are the numbers of requests at the sender
/// and at the receiver. `number` counts the messages from one peer to another, from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Record {
    /// A whole message.
    Eager {
        key: Key,
    },
    /// A whole message whose sender waits for `Fin`.
    EagerSync {
        key: Key,
        send: u32,
    },
    /// The start of a message of `len` bytes. The rest follows, before any other message.
    EagerFirst {
        key: Key,
        len: u32,
    },
    EagerMore,
    /// A message whose payload stays with its sender, at `address` unless that is 0.
    /// `is_starved` if it would have been eager, had there been credit. Then it has no `offer`.
    Rts {
        key: Key,
        send: u32,
        len: u64,
        address: u64,
        is_starved: bool,
        offer: Option<OfferKey>,
    },
    /// The receiver wants the first `wanted` bytes of an RTS. Only a stream names its `receive`.
    Cts {
        send: u32,
        receive: u32,
        wanted: u64,
        path: Path,
    },
    Data {
        receive: u32,
        offset: u64,
    },
    /// The receiver needs nothing more from this send.
    Fin {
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
    CreditRequest {
        bytes: u64,
    },
    /// The receiver wants its credit back.
    CreditRecall,
    CreditReturn {
        bytes: u64,
    },
    Cancel {
        send: u32,
        number: u64,
    },
    CancelAck {
        send: u32,
        number: u64,
        withdrawn: bool,
    },
    /// Part of a note of `len` bytes, for the client.
    Note {
        offset: u64,
        len: u64,
    },
    /// Asks for a `Receipt` with the same position.
    ReceiptRequest {
        position: u64,
    },
    /// All that preceded the request has been read.
    Receipt {
        position: u64,
    },
    /// The sender will start nothing more. It is repeated if more payload had to follow it.
    Close,
    /// All that preceded the peer's `Close` has been read, and all our envelopes precede this.
    CloseAck,
}

/// A peer sent a record that no correct engine would have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Malformed;

const EAGER: u8 = 0;
const EAGER_SYNC: u8 = 1;
const EAGER_FIRST: u8 = 2;
const EAGER_MORE: u8 = 3;
const RTS: u8 = 4;
const STREAM_CTS: u8 = 5;
const DATA: u8 = 6;
const FIN: u8 = 7;
const DECLINE: u8 = 8;
const CREDIT: u8 = 9;
const CREDIT_REQUEST: u8 = 10;
const CANCEL: u8 = 11;
const CANCEL_ACK: u8 = 12;
const CLOSE: u8 = 13;
const CLOSE_ACK: u8 = 14;
const STARVED_RTS: u8 = 15;
const CREDIT_RECALL: u8 = 16;
const CREDIT_RETURN: u8 = 17;
const DIRECT_CTS: u8 = 19;
const NOTE: u8 = 18;
const RECEIPT_REQUEST: u8 = 20;
const RECEIPT: u8 = 21;

/// In place of a receive's number: nothing has matched, but the receiver has found room to buffer
/// a starved message.
pub const FETCH: u32 = u32::MAX;

/// The fields that do not fit the header, and travel as the payload.
pub type Extra = [[u8; 8]; 3];

impl Record {
    #[inline(always)]
    pub fn header(self) -> Header {
        let (kind, word, first, second) = match self {
            Self::Eager { key } => (EAGER, 0, key.context_source, key.tag),
            Self::EagerSync { key, send } => (EAGER_SYNC, send, key.context_source, key.tag),
            Self::EagerFirst { key, len } => (EAGER_FIRST, len, key.context_source, key.tag),
            Self::EagerMore => (EAGER_MORE, 0, 0, 0),
            Self::Rts {
                key,
                send,
                is_starved,
                ..
            } => {
                let kind = if is_starved { STARVED_RTS } else { RTS };
                (kind, send, key.context_source, key.tag)
            }
            Self::Cts {
                send,
                receive,
                wanted,
                path: Path::Stream,
            } => (STREAM_CTS, send, wanted, receive.into()),
            Self::Cts {
                send,
                wanted,
                path: Path::Direct(ticket),
                ..
            } => (DIRECT_CTS, send, wanted, ticket),
            Self::Data { receive, offset } => (DATA, receive, offset, 0),
            Self::Fin { send } => (FIN, send, 0, 0),
            Self::Decline { send } => (DECLINE, send, 0, 0),
            Self::Credit { bytes, is_answer } => (CREDIT, is_answer.into(), bytes, 0),
            Self::CreditRequest { bytes } => (CREDIT_REQUEST, 0, bytes, 0),
            Self::CreditRecall => (CREDIT_RECALL, 0, 0, 0),
            Self::CreditReturn { bytes } => (CREDIT_RETURN, 0, bytes, 0),
            Self::Cancel { send, number } => (CANCEL, send, number, 0),
            Self::CancelAck {
                send,
                number,
                withdrawn,
            } => (CANCEL_ACK, send, number, withdrawn.into()),
            Self::Note { offset, len } => (NOTE, 0, offset, len),
            Self::ReceiptRequest { position } => (RECEIPT_REQUEST, 0, position, 0),
            Self::Receipt { position } => (RECEIPT, 0, position, 0),
            Self::Close => (CLOSE, 0, 0, 0),
            Self::CloseAck => (CLOSE_ACK, 0, 0, 0),
        };
        Header {
            kind,
            word,
            first,
            second,
        }
    }

    pub fn extra(self) -> Option<Extra> {
        let Self::Rts {
            len,
            address,
            offer,
            ..
        } = self
        else {
            return None;
        };
        Some([len, address, offer.map_or(u64::MAX, OfferKey::get)].map(u64::to_le_bytes))
    }

    /// The key of an `Eager` record, which is too common to go through `decode`.
    #[inline(always)]
    pub fn eager(header: Header) -> Option<Key> {
        (header.kind == EAGER).then_some(Key {
            context_source: header.first,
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
            context_source: first,
            tag: second,
        };
        let extra = || {
            let (words, []) = payload.as_chunks() else {
                return None;
            };
            Some(Extra::try_from(words).ok()?.map(u64::from_le_bytes))
        };
        Some(match kind {
            EAGER => Self::Eager { key },
            EAGER_SYNC => Self::EagerSync { key, send: word },
            EAGER_FIRST if payload.len() < word as usize => Self::EagerFirst { key, len: word },
            EAGER_MORE => Self::EagerMore,
            RTS | STARVED_RTS => {
                let is_starved = kind == STARVED_RTS;
                let longest = if is_starved {
                    u32::MAX.into()
                } else {
                    isize::MAX as u64
                };
                let [len, address, offer] = extra().filter(|&[len, ..]| len <= longest)?;
                Self::Rts {
                    key,
                    send: word,
                    len,
                    address,
                    is_starved,
                    offer: OfferKey::new(offer).filter(|_| !is_starved),
                }
            }
            STREAM_CTS => Self::Cts {
                send: word,
                wanted: first,
                receive: second as u32,
                path: Path::Stream,
            },
            DIRECT_CTS => Self::Cts {
                send: word,
                wanted: first,
                receive: 0,
                path: Path::Direct(second),
            },
            DATA => Self::Data {
                receive: word,
                offset: first,
            },
            FIN => Self::Fin { send: word },
            DECLINE => Self::Decline { send: word },
            CREDIT => Self::Credit {
                bytes: first,
                is_answer: word != 0,
            },
            CREDIT_REQUEST => Self::CreditRequest { bytes: first },
            CREDIT_RECALL => Self::CreditRecall,
            CREDIT_RETURN => Self::CreditReturn { bytes: first },
            CANCEL => Self::Cancel {
                send: word,
                number: first,
            },
            CANCEL_ACK => Self::CancelAck {
                send: word,
                number: first,
                withdrawn: second != 0,
            },
            NOTE => Self::Note {
                offset: first,
                len: second,
            },
            RECEIPT_REQUEST => Self::ReceiptRequest { position: first },
            RECEIPT => Self::Receipt { position: first },
            CLOSE => Self::Close,
            CLOSE_ACK => Self::CloseAck,
            _ => return None,
        })
    }
}

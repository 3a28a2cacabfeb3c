//! How records, credit and bulk data share one matched queue.
//!
//! A record's usual form is brief, and names its sender by an alias that the receiver chose. Until
//! the sender has heard that, and whenever the header's `word` is in use, it carries a whole
//! [`Frame`]. A tiny record with small numbers goes bare, as the libraries are quickest with 8
//! bytes or fewer: on an adapter those travel in the packet's header.
//!
//! | Message | Tag, from the top bit | Bytes |
//! |---|---|---|
//! | Bare record | `011`, alias (13), sequence (11), first (6 + 13), second (18) | payload |
//! | Brief record | `000`, kind (5), alias (24), sequence (32) | first, second, payload |
//! | Brief record whose `first` and `second` are 0 | `001`, kind, alias, sequence | payload |
//! | Full record | `001`, unused (5), an alias of all ones | frame, payload |
//! | Credit | `010`, unused (5), alias (24), consumed (32) | the giver's worker |
//! | Bulk | `1`, ticket (63) | the user's |

use std::ops::Range;

use crate::engine::Header;
use crate::transport::WorkerId;
use crate::transport::network::{FRAME_LEN, Frame};

/// The bit that keeps bulk data out of the receives kept posted.
pub const BULK: u64 = 1 << 63;

const FORM_SHIFT: u32 = 61;
const BRIEF: u64 = 0;
const KIND_ONLY_OR_FULL: u64 = 1;
const CREDIT: u64 = 2;
const BARE: u64 = 3;
const KIND_SHIFT: u32 = 56;
const ALIAS_SHIFT: u32 = 32;
/// Also stands for an alias too large to carry.
const NO_ALIAS: u32 = (1 << 24) - 1;
const BRIEF_LEN: usize = 16;
/// The widths of a bare tag's alias, sequence, halves of `first`, and signed `second`.
const BARE_BITS: [u32; 5] = [13, 11, 6, 13, 18];
/// A record this small finishes as soon as it is matched, so no later one overtakes it, and at most
/// a window of earlier ones is missing. That is what lets 11 bits stand for its sequence number.
const BARE_LEN: usize = 24;

/// Where a payload starts in a send buffer. Either prefix goes just before it.
pub const PAYLOAD_AT: usize = 48;

pub enum Envelope<'a> {
    Bare(Bare),
    Brief {
        alias: u32,
        sequence: u32,
        header: Header,
        payload: &'a [u8],
    },
    Full(Frame, &'a [u8]),
    Credit(Credit),
}

pub struct Bare {
    pub alias: u32,
    /// See [`widen`].
    pub low_sequence: u32,
    pub first: u64,
    pub second: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credit {
    pub giver: WorkerId,
    /// The giver's number for the taker.
    pub alias: Option<u32>,
    /// The cost of all records received so far. It wraps.
    pub consumed: u32,
}

/// Puts a prefix before the `len` bytes at [`PAYLOAD_AT`], and returns the tag and what to send.
#[inline]
pub fn seal(
    frame: Frame,
    alias: Option<u32>,
    buffer: &mut [u8],
    len: usize,
) -> (u64, Range<usize>) {
    let Frame {
        header, sequence, ..
    } = frame;
    let without_prefix = |alias| match header.is_plain() && len <= BARE_LEN {
        true => bare_tag(alias, sequence, header.first, header.second),
        false => kind_tag(alias, sequence, header),
    };
    if let Some(tag) = alias.and_then(without_prefix) {
        return (tag, PAYLOAD_AT..PAYLOAD_AT + len);
    }
    let room = &mut buffer[..PAYLOAD_AT];
    let (tag, start) = match alias {
        Some(alias) if header.word == 0 => {
            let start = PAYLOAD_AT - BRIEF_LEN;
            room[start..start + 8].copy_from_slice(&header.first.to_le_bytes());
            room[start + 8..].copy_from_slice(&header.second.to_le_bytes());
            (tag(BRIEF, alias, sequence) | kind_bits(header), start)
        }
        _ => {
            let start = PAYLOAD_AT - FRAME_LEN;
            room[start..].copy_from_slice(&frame.encode(len));
            (tag(KIND_ONLY_OR_FULL, NO_ALIAS, 0), start)
        }
    };
    (tag, start..PAYLOAD_AT + len)
}

/// `None` if the numbers do not fit. The shm device keeps order, so there any length may go bare.
#[inline(always)]
pub fn bare_tag(alias: u32, sequence: u32, first: u64, second: u64) -> Option<u64> {
    let [alias_bits, _, high_bits, low_bits, second_bits] = BARE_BITS;
    let room_of_first = ones(high_bits) << 32 | ones(low_bits);
    let raised = (second as u32).wrapping_add(1 << (second_bits - 1));
    let excess = u64::from(alias >> alias_bits | raised >> second_bits) | second >> 32;
    let fields = [alias.into(), sequence.into(), first >> 32, first, second];
    let append = |tag: u64, (field, bits): (u64, u32)| tag << bits | field & ones(bits);
    (excess | first & !room_of_first == 0)
        .then(|| fields.into_iter().zip(BARE_BITS).fold(BARE, append))
}

/// `None` unless the header is all in its kind.
#[inline(always)]
pub fn kind_tag(alias: u32, sequence: u32, header: Header) -> Option<u64> {
    (u64::from(header.word) | header.first | header.second == 0)
        .then(|| tag(KIND_ONLY_OR_FULL, alias, sequence) | kind_bits(header))
}

impl Bare {
    #[inline(always)]
    pub fn of(tag: u64) -> Option<Self> {
        let mut shift = FORM_SHIFT;
        let [alias, sequence, high, low, second] = BARE_BITS.map(|bits| {
            shift -= bits;
            tag >> shift & ones(bits)
        });
        let unused = u32::BITS - BARE_BITS[4];
        (tag >> FORM_SHIFT == BARE).then_some(Self {
            alias: alias as u32,
            low_sequence: sequence as u32,
            first: high << 32 | low,
            second: (((second << unused) as i32 >> unused) as u32).into(),
        })
    }

    pub fn header(&self) -> Header {
        Header::plain(self.first, self.second)
    }
}

/// A bare record's sequence number, given how many of its sender's records arrived before it.
#[inline]
pub fn widen(low_sequence: u32, arrived: u32) -> u32 {
    let unused = u32::BITS - BARE_BITS[1];
    let distance = (low_sequence.wrapping_sub(arrived) << unused) as i32 >> unused;
    arrived.wrapping_add_signed(distance)
}

impl Credit {
    /// Returns the tag and what to send.
    pub fn seal(self, buffer: &mut [u8]) -> (u64, Range<usize>) {
        buffer[..8].copy_from_slice(&self.giver.0.to_le_bytes());
        let alias = self.alias.map_or(NO_ALIAS, |alias| alias.min(NO_ALIAS));
        (tag(CREDIT, alias, self.consumed), 0..8)
    }
}

impl<'a> Envelope<'a> {
    /// `None` if the message is not one of ours.
    #[inline(always)]
    pub fn open(tag: u64, bytes: &'a [u8]) -> Option<Self> {
        let (alias, count) = ((tag >> ALIAS_SHIFT) as u32 & NO_ALIAS, tag as u32);
        let kind = (tag >> KIND_SHIFT) as u8 & 31;
        match tag >> FORM_SHIFT {
            BRIEF => {
                let (first, rest) = bytes.split_first_chunk()?;
                let (second, payload) = rest.split_first_chunk()?;
                let header = Header {
                    kind,
                    word: 0,
                    first: u64::from_le_bytes(*first),
                    second: u64::from_le_bytes(*second),
                };
                Some(Self::Brief {
                    alias,
                    sequence: count,
                    header,
                    payload,
                })
            }
            BARE => Bare::of(tag).map(Self::Bare),
            KIND_ONLY_OR_FULL if alias == NO_ALIAS => {
                Frame::decode(bytes).map(|(frame, payload)| Self::Full(frame, payload))
            }
            KIND_ONLY_OR_FULL => Some(Self::Brief {
                alias,
                sequence: count,
                header: Header {
                    kind,
                    ..Header::default()
                },
                payload: bytes,
            }),
            CREDIT => Some(Self::Credit(Credit {
                giver: WorkerId(u64::from_le_bytes(bytes.try_into().ok()?)),
                alias: (alias != NO_ALIAS).then_some(alias),
                consumed: count,
            })),
            _ => None,
        }
    }
}

#[inline]
fn tag(form: u64, alias: u32, count: u32) -> u64 {
    form << FORM_SHIFT | u64::from(alias) << ALIAS_SHIFT | u64::from(count)
}

#[inline]
fn kind_bits(header: Header) -> u64 {
    u64::from(header.kind & 31) << KIND_SHIFT
}

#[inline(always)]
fn ones(bits: u32) -> u64 {
    (1 << bits) - 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_keeps_every_field_in_any_form() {
        let mut random = fastrand::Rng::with_seed(3);
        for _ in 0..5000 {
            let sent = Frame {
                sender: WorkerId(random.u64(1..)),
                sequence: random.u32(..),
                header: Header {
                    kind: random.u8(..32),
                    word: random.u32(..) * u32::from(random.bool()),
                    first: random.u64(..) * u64::from(random.bool()),
                    second: random.u64(..) * u64::from(random.bool()),
                },
            };
            let known = random.bool().then(|| random.u32(..NO_ALIAS));
            let len = random.usize(..40);
            let mut buffer = [7; PAYLOAD_AT + 40];
            let (tag, span) = seal(sent, known, &mut buffer, len);
            assert_eq!(tag & BULK, 0);
            let payload = match Envelope::open(tag, &buffer[span]).unwrap() {
                Envelope::Brief {
                    alias,
                    sequence,
                    header,
                    payload,
                } => {
                    let expected = (known, sent.sequence, sent.header);
                    assert_eq!((Some(alias), sequence, header), expected);
                    payload
                }
                Envelope::Full(frame, payload) => {
                    assert!(frame == sent && (known.is_none() || sent.header.word != 0));
                    payload
                }
                Envelope::Bare(bare) => {
                    assert_eq!((Some(bare.alias), bare.header()), (known, sent.header));
                    assert_eq!(widen(bare.low_sequence, sent.sequence), sent.sequence);
                    &buffer[PAYLOAD_AT..][..len]
                }
                Envelope::Credit(_) => panic!("a record became credit"),
            };
            assert_eq!(payload, vec![7; len]);
        }
    }

    #[test]
    fn a_record_goes_bare_only_if_nothing_is_lost() {
        let header = |first, second| Header {
            first,
            second,
            ..Header::default()
        };
        let of_kind = |kind, word| Header {
            kind,
            word,
            ..header(0, 0)
        };
        for (alias, sent, len, is_bare) in [
            (8191, header(63 << 32 | 8191, (1 << 17) - 1), 24, true),
            (1, header(0, u64::from(-7_i32 as u32)), 0, true),
            (1, header(0, u64::from((-1_i32 << 17) as u32)), 0, true),
            (1, header(0, u64::from((-1_i32 << 17) as u32) - 1), 0, false),
            (1, header(0, 1 << 32), 8, false),
            (1, header(0, 0), 25, false),
            (1, header(0, 1), 25, false),
            (8192, header(0, 0), 8, false),
            (1, header(64 << 32, 0), 8, false),
            (1, header(8192, 0), 8, false),
            (1, header(0, 1 << 17), 8, false),
            (1, header(0, u64::MAX), 8, false),
            (1, of_kind(1, 0), 8, false),
            (1, of_kind(0, 1), 8, false),
        ] {
            let frame = Frame {
                sender: WorkerId(1),
                sequence: 5,
                header: sent,
            };
            let mut buffer = [0; PAYLOAD_AT + 25];
            let (tag, span) = seal(frame, Some(alias), &mut buffer, len);
            assert_eq!(Bare::of(tag).is_some(), is_bare, "{sent:?}");
            let (header, payload_len) = match Envelope::open(tag, &buffer[span.clone()]).unwrap() {
                Envelope::Bare(bare) => {
                    assert_eq!(bare.alias, alias);
                    assert_eq!(widen(bare.low_sequence, 5_u32.wrapping_sub(1000)), 5);
                    (bare.header(), span.len())
                }
                Envelope::Brief {
                    header, payload, ..
                } => (header, payload.len()),
                Envelope::Full(frame, payload) => (frame.header, payload.len()),
                Envelope::Credit(_) => panic!("a record became credit"),
            };
            assert_eq!((header, payload_len), (sent, len));
        }
    }

    #[test]
    fn credit_drops_an_alias_too_large_for_the_tag() {
        for (alias, heard) in [(Some(5), Some(5)), (Some(1 << 24), None), (None, None)] {
            let credit = |alias| Credit {
                giver: WorkerId(9),
                alias,
                consumed: u32::MAX,
            };
            let mut buffer = [0; 8];
            let (tag, span) = credit(alias).seal(&mut buffer);
            let opened = Envelope::open(tag, &buffer[span]);
            assert!(matches!(opened, Some(Envelope::Credit(found)) if found == credit(heard)));
        }
    }

    #[test]
    fn short_messages_are_refused() {
        for form in [BRIEF, KIND_ONLY_OR_FULL, CREDIT] {
            assert!(Envelope::open(tag(form, NO_ALIAS, 1), &[0; 7]).is_none());
        }
    }
}

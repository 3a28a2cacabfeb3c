//! What a message's 64-bit tag says.
//!
//! The libraries are quickest with 8 bytes or fewer, which on an adapter travel in the packet's
//! header. So a record with small numbers goes bare: its whole header is in the tag, and its sender
//! is named by an alias that the receiver chose.
//!
//! | Message | Tag, from the top bit | Bytes |
//! |---|---|---|
//! | Packet | `000`, the sender's name (61) | the channel's |
//! | Record whose header has only a kind | `001`, kind (5), alias (24), sequence (32) | payload |
//! | Credit | `010`, asks for credit (5), alias (24), consumed (32) | the giver's name |
//! | Plain record | `011`, alias (13), sequence (11), first (6 + 13), second (18) | payload |
//! | Chunk | `1`, the channel's tag (63) | the user's |

use crate::engine::Header;
use crate::transport::WorkerId;

/// The bit that keeps chunks out of the receives kept posted.
pub const CHUNK: u64 = 1 << 63;

const FORM_SHIFT: u32 = 61;
const PACKET: u64 = 0;
const KIND_ONLY: u64 = 1;
const CREDIT: u64 = 2;
const PLAIN: u64 = 3;
const KIND_SHIFT: u32 = 56;
const ALIAS_SHIFT: u32 = 32;
/// Also stands for an alias too large to carry.
const NO_ALIAS: u32 = (1 << 24) - 1;
/// The widths of a plain record's alias, sequence, halves of `first`, and signed `second`.
const PLAIN_BITS: [u32; 5] = [13, 11, 6, 13, 18];

/// As much of a worker's id as a tag holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name(u64);

impl Name {
    pub fn of(worker: WorkerId) -> Self {
        Self(worker.0 & ones(FORM_SHIFT))
    }

    pub fn packet_tag(self) -> u64 {
        PACKET << FORM_SHIFT | self.0
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Envelope {
    Packet(Name),
    KindOnly { alias: u32, sequence: u32, kind: u8 },
    Credit(Credit),
}

#[derive(Clone, Copy)]
pub struct Plain {
    pub alias: u32,
    low_sequence: u32,
    pub header: Header,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Credit {
    pub giver: Name,
    /// The giver's number for the taker.
    pub alias: Option<u32>,
    /// The cost of all messages received so far. It wraps.
    pub consumed: u32,
    /// Whether the giver wants its own credit back at once.
    pub asks: bool,
}

/// `None` if the header does not fit a tag.
#[inline(always)]
pub fn record_tag(alias: u32, sequence: u32, header: Header) -> Option<u64> {
    let Header { first, second, .. } = header;
    if !header.is_plain() {
        let fits = u64::from(header.word | u32::from(header.kind >> 5)) | first | second == 0;
        return fits.then(|| tag(KIND_ONLY, header.kind, alias, sequence));
    }
    let [alias_bits, _, high_bits, low_bits, second_bits] = PLAIN_BITS;
    let room_of_first = ones(high_bits) << 32 | ones(low_bits);
    let raised = (second as u32).wrapping_add(1 << (second_bits - 1));
    let excess = u64::from(alias >> alias_bits | raised >> second_bits) | second >> 32;
    let fields = [alias.into(), sequence.into(), first >> 32, first, second];
    let append = |tag: u64, (field, bits): (u64, u32)| tag << bits | field & ones(bits);
    (excess | first & !room_of_first == 0)
        .then(|| fields.into_iter().zip(PLAIN_BITS).fold(PLAIN, append))
}

impl Plain {
    #[inline(always)]
    pub fn of(tag: u64) -> Option<Self> {
        let mut shift = FORM_SHIFT;
        let [alias, sequence, high, low, second] = PLAIN_BITS.map(|bits| {
            shift -= bits;
            tag >> shift & ones(bits)
        });
        let unused = u32::BITS - PLAIN_BITS[4];
        let second = ((second << unused) as i32 >> unused) as u32;
        (tag >> FORM_SHIFT == PLAIN).then_some(Self {
            alias: alias as u32,
            low_sequence: sequence as u32,
            header: Header::plain(high << 32 | low, second.into()),
        })
    }

    /// Its number, given that of the oldest record from its sender that has not arrived. It was
    /// sent when the library held no earlier one, so it is at most a window ahead.
    #[inline(always)]
    pub fn sequence(&self, next: u32) -> u32 {
        let ahead = self.low_sequence.wrapping_sub(next) & ones(PLAIN_BITS[1]) as u32;
        next.wrapping_add(ahead)
    }
}

impl Credit {
    /// The tag and the bytes to send.
    pub fn seal(self) -> (u64, [u8; 8]) {
        let alias = self.alias.map_or(NO_ALIAS, |alias| alias.min(NO_ALIAS));
        let tag = tag(CREDIT, self.asks.into(), alias, self.consumed);
        (tag, self.giver.0.to_le_bytes())
    }
}

impl Envelope {
    /// `None` if the message is a plain record, or not one of ours.
    #[inline]
    pub fn open(tag: u64, bytes: &[u8]) -> Option<Self> {
        let (alias, count) = ((tag >> ALIAS_SHIFT) as u32 & NO_ALIAS, tag as u32);
        let kind = (tag >> KIND_SHIFT) as u8 & 31;
        match tag >> FORM_SHIFT {
            PACKET => Some(Self::Packet(Name(tag))),
            KIND_ONLY => Some(Self::KindOnly {
                alias,
                sequence: count,
                kind,
            }),
            CREDIT => Some(Self::Credit(Credit {
                giver: Name(u64::from_le_bytes(bytes.try_into().ok()?)),
                alias: (alias != NO_ALIAS).then_some(alias),
                consumed: count,
                asks: kind != 0,
            })),
            _ => None,
        }
    }
}

#[inline(always)]
fn tag(form: u64, kind: u8, alias: u32, count: u32) -> u64 {
    let kind = u64::from(kind) << KIND_SHIFT;
    form << FORM_SHIFT | kind | u64::from(alias) << ALIAS_SHIFT | u64::from(count)
}

#[inline(always)]
fn ones(bits: u32) -> u64 {
    (1 << bits) - 1
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_plain_record_goes_bare_only_if_nothing_is_lost() {
        for (alias, first, second, fits) in [
            (8191, 63 << 32 | 8191, (1 << 17) - 1, true),
            (1, 0, u64::from(-7_i32 as u32), true),
            (1, 0, u64::from((-1_i32 << 17) as u32), true),
            (1, 0, u64::from((-1_i32 << 17) as u32) - 1, false),
            (1, 0, 1 << 32, false),
            (8192, 0, 0, false),
            (1, 64 << 32, 0, false),
            (1, 8192, 0, false),
            (1, 0, 1 << 17, false),
            (1, 0, u64::MAX, false),
        ] {
            let header = Header::plain(first, second);
            let tag = record_tag(alias, 5, header);
            assert_eq!(tag.is_some(), fits, "{header:?}");
            if let Some(plain) = tag.map(|tag| Plain::of(tag).unwrap()) {
                assert_eq!((plain.alias, plain.header), (alias, header));
                assert_eq!(plain.sequence(5), 5);
                assert_eq!(plain.sequence(5_u32.wrapping_sub(2000)), 5);
            }
        }
    }

    #[test]
    fn another_record_goes_bare_only_if_its_kind_says_all() {
        let header = |kind, word, first| Header {
            kind,
            word,
            first,
            second: 0,
        };
        let tag = record_tag(77, u32::MAX, header(31, 0, 0)).unwrap();
        let expected = Envelope::KindOnly {
            alias: 77,
            sequence: u32::MAX,
            kind: 31,
        };
        assert_eq!(Envelope::open(tag, &[]), Some(expected));
        for header in [header(32, 0, 0), header(0, 1, 0), header(1, 0, 1)] {
            assert_eq!(record_tag(77, 0, header), None);
        }
    }

    #[test]
    fn a_packet_names_its_sender() {
        let name = Name::of(WorkerId(u64::MAX));
        let opened = Envelope::open(name.packet_tag(), &[]);
        assert_eq!(opened, Some(Envelope::Packet(name)));
    }

    #[test]
    fn credit_drops_an_alias_too_large_for_the_tag() {
        for (alias, heard) in [(Some(5), Some(5)), (Some(1 << 24), None), (None, None)] {
            let credit = |alias| Credit {
                giver: Name(9),
                alias,
                consumed: u32::MAX,
                asks: heard.is_some(),
            };
            let (tag, bytes) = credit(alias).seal();
            let opened = Envelope::open(tag, &bytes);
            assert_eq!(opened, Some(Envelope::Credit(credit(heard))));
            assert_eq!(Envelope::open(tag, &bytes[1..]), None);
        }
    }
}

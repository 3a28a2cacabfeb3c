//! What a message's tag says.
//!
//! The libraries are quickest with 8 bytes or fewer, which on an adapter travel in the packet's
//! header. So a record goes bare if it can: its whole header is in the tag, and its sender is
//! named by an alias that the receiver chose.
//!
//! | Message | The tag's low 64 bits, from the top | Bytes |
//! |---|---|---|
//! | Offer | `11`, the sender's name; on PSM its alias, and the channel's tag | the user's |
//! | Chunk | `10`, the channel's tag | the user's |
//! | Plain record | `01`, word, context, source, alias, sequence | payload |
//! | The same, with a collective's tag | `001`, and as above | payload |
//! | Record whose header has only a kind | `0001`, kind, alias, sequence | payload |
//! | Credit | `00001`, asks for credit, alias, consumed | the giver's name |
//! | Packet | 0 | the channel's |
//!
//! A plain record's word is the low half of its key's tag. PSM2's tags have 32 more bits, which
//! carry the whole word, the high half of a collective's tag, or the channel's tag for an offer.

use super::library::{Generation, Tag};
use crate::engine::Header;
use crate::transport::WorkerId;
use crate::transport::network::Credit;

/// The bit that keeps chunks out of the receives kept posted.
pub const CHUNK: u64 = 1 << 63;
pub const PACKET: Tag = Tag::new(0, 0);
const OFFER: u64 = 1 << 62;
const PLAIN: u64 = 1 << 62;
const COLLECTIVE: u64 = 1 << 61;
const KIND_ONLY: u64 = 1 << 60;
const CREDIT: u64 = 1 << 59;
const ASKS: u64 = 1 << 58;
const KIND_SHIFT: u32 = 52;

/// Set in the key's tag by our own collectives. The 13 bits below it are clear if the root is 0 or
/// there is none.
const COLLECTIVE_MARK: u32 = 1 << 31;
/// A record goes bare only when the library holds no earlier one, so it overtakes at most a window.
pub const SEQUENCE_BITS: u32 = 10;
/// Too large for any record, so that none goes bare.
pub const NO_ALIAS: u32 = (1 << 24) - 1;

/// The widths of a bare record's fields. The context has what is left.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    form: u64,
    /// Of the alias, and of the source.
    rank: u32,
    /// Of the low half of the key's tag, which is signed. 0 if it has the tag's other 32 bits.
    word: u32,
}

/// The context has 16 bits, as under ob1.
const LONG: Layout = Layout {
    form: PLAIN,
    rank: 18,
    word: 0,
};
const SHORT: Layout = Layout {
    form: PLAIN,
    rank: 13,
    word: 19,
};
/// Needs a long tag, whose other 32 bits carry the high half of the key's.
const OF_COLLECTIVE: Layout = Layout {
    form: COLLECTIVE,
    rank: 13,
    word: 18,
};

/// As much of a worker's id as a tag holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name(u64);

/// A message that is not a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Envelope {
    Packet,
    Record(Bare),
    Grant(Grant),
}

/// A record whose header was in its tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bare {
    pub alias: u32,
    /// Right in its low [`SEQUENCE_BITS`].
    pub sequence: u32,
    pub header: Header,
}

/// Credit, with what its taker needs in order to send bare records.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub giver: Name,
    /// The giver's number for the taker.
    pub alias: u32,
    pub credit: Credit,
}

impl Layout {
    #[inline(always)]
    pub const fn of(generation: &Generation) -> Self {
        if generation.has_long_tags {
            LONG
        } else {
            SHORT
        }
    }

    /// `None` if the header does not fit a tag.
    #[inline(always)]
    pub fn seal(self, alias: u32, sequence: u32, header: Header) -> Option<Tag> {
        let Header { first, second, .. } = header;
        let (low, high) = (second as u32, (second >> 32) as u32);
        if !header.is_plain() {
            let fits = u64::from(header.word | u32::from(header.kind >> 5)) | first | second == 0;
            let kind = u64::from(header.kind) << KIND_SHIFT;
            let sender = self.sender(alias, sequence).filter(|_| fits)?;
            Some(Tag::new(KIND_ONLY | kind | sender, 0))
        } else if high == 0 && self == LONG {
            Some(Tag::new(self.pack(alias, sequence, first, 0)?, low))
        } else if high == 0 && self.widen(low) == low {
            Some(Tag::new(self.pack(alias, sequence, first, low)?, 0))
        } else if self == LONG && (low ^ COLLECTIVE_MARK) >> OF_COLLECTIVE.word == 0 {
            Some(Tag::new(
                OF_COLLECTIVE.pack(alias, sequence, first, low)?,
                high,
            ))
        } else {
            None
        }
    }

    #[inline(always)]
    fn sender(self, alias: u32, sequence: u32) -> Option<u64> {
        let sender = u64::from(alias) << SEQUENCE_BITS | u64::from(sequence) & ones(SEQUENCE_BITS);
        (alias >> self.rank == 0).then_some(sender)
    }

    /// Keeps only as much of `word` as it has room for.
    #[inline(always)]
    fn pack(self, alias: u32, sequence: u32, first: u64, word: u32) -> Option<u64> {
        let (source_at, context_at, word_at) = self.places();
        let room = ones(word_at - context_at) << 32 | ones(self.rank);
        let key = first >> 32 << context_at | (first & ones(32)) << source_at;
        let word = (u64::from(word) & ones(self.word)) << word_at;
        (first & !room == 0).then_some(self.form | word | key | self.sender(alias, sequence)?)
    }

    /// The commonest message, a plain record with a tag of the program's.
    #[inline(always)]
    pub fn open_plain(self, tag: Tag) -> Option<Bare> {
        (tag.low & PLAIN != 0).then(|| self.unpack(tag))
    }

    /// `None` if the message is not one of ours.
    #[inline(always)]
    pub fn open(self, tag: Tag, bytes: &[u8]) -> Option<Envelope> {
        let Some(form) = tag.low.checked_ilog2().map(|bit| 1 << bit) else {
            return Some(Envelope::Packet);
        };
        Some(match form {
            PLAIN => Envelope::Record(self.unpack(tag)),
            COLLECTIVE => Envelope::Record(OF_COLLECTIVE.unpack(tag)),
            KIND_ONLY => {
                let header = Header {
                    kind: (tag.low >> KIND_SHIFT) as u8,
                    ..Header::default()
                };
                Envelope::Record(self.bare(tag, header))
            }
            CREDIT => Envelope::Grant(Grant {
                giver: Name(u64::from_le_bytes(bytes.try_into().ok()?)),
                alias: (tag.low >> 32) as u32 & NO_ALIAS,
                credit: Credit {
                    consumed: tag.low as u32,
                    asks: tag.low & ASKS != 0,
                },
            }),
            _ => return None,
        })
    }

    #[inline(always)]
    fn unpack(self, tag: Tag) -> Bare {
        let (source_at, context_at, word_at) = self.places();
        let source = tag.low >> source_at & ones(self.rank);
        let context = tag.low >> context_at & ones(word_at - context_at);
        let word = tag.low >> word_at & ones(self.word);
        let second = match self {
            LONG => tag.high.into(),
            SHORT => self.widen(word as u32).into(),
            _ => u64::from(tag.high) << 32 | u64::from(COLLECTIVE_MARK) | word,
        };
        self.bare(tag, Header::plain(context << 32 | source, second))
    }

    #[inline(always)]
    fn bare(self, tag: Tag, header: Header) -> Bare {
        Bare {
            alias: (tag.low >> SEQUENCE_BITS & ones(self.rank)) as u32,
            sequence: tag.low as u32,
            header,
        }
    }

    /// The lowest bits of the source, the context and the word.
    #[inline(always)]
    fn places(self) -> (u32, u32, u32) {
        let source = SEQUENCE_BITS + self.rank;
        (source, source + self.rank, self.form.ilog2() - self.word)
    }

    /// Extends the sign of a word's low bits.
    #[inline(always)]
    fn widen(self, word: u32) -> u32 {
        let unused = (u32::BITS - self.word) % u32::BITS;
        ((word << unused) as i32 >> unused) as u32
    }
}

impl Name {
    pub fn of(worker: WorkerId) -> Self {
        Self(worker.0 & (CREDIT - 1))
    }
}

impl Grant {
    /// The tag and the bytes to send.
    pub fn seal(self) -> (Tag, [u8; 8]) {
        let form = if self.credit.asks {
            CREDIT | ASKS
        } else {
            CREDIT
        };
        let low =
            form | u64::from(self.alias.min(NO_ALIAS)) << 32 | u64::from(self.credit.consumed);
        (Tag::new(low, 0), self.giver.0.to_le_bytes())
    }
}

/// The tag of the chunk that the channel calls `tag`.
pub fn chunk_tag(tag: u64) -> Tag {
    Tag::new(CHUNK | tag, 0)
}

/// Marks the channel's tag as an offer's. Its other tags never reach `OFFER`.
pub fn of_offer(tag: u64) -> u64 {
    OFFER | tag
}

pub fn is_offer(tag: u64) -> bool {
    tag & OFFER != 0
}

/// An alias comes with the receiver's first credit, so the name is better where it fits.
pub fn offer_tag(generation: &Generation, sender: Name, alias: u32, tag: u64) -> Tag {
    match generation.has_long_tags {
        true => Tag::new(CHUNK | OFFER | sender.0, tag as u32),
        false => chunk_tag(OFFER | u64::from(alias) << 32 | u64::from(tag as u32)),
    }
}

#[inline(always)]
fn ones(bits: u32) -> u64 {
    (1 << bits) - 1
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether it goes bare. If it does, nothing may be lost.
    fn goes_bare(layout: Layout, alias: u32, header: Header) -> bool {
        let Some(tag) = layout.seal(alias, 5, header) else {
            return false;
        };
        assert!(layout.word == 0 || tag.high == 0);
        let Some(Envelope::Record(bare)) = layout.open(tag, &[]) else {
            panic!("{header:?} became {tag:?}");
        };
        assert_eq!((bare.alias, bare.header), (alias, header));
        assert_eq!(bare.sequence % (1 << SEQUENCE_BITS), 5);
        assert!(layout.open_plain(tag).is_none_or(|plain| plain == bare));
        true
    }

    #[test]
    fn a_plain_record_goes_bare_up_to_each_fields_limit() {
        let negative = |tag: i32| u64::from(tag as u32);
        let collective = |low: u64| 0xfedc_ba98 << 32 | 1 << 31 | low;
        for (alias, first, second, fits) in [
            (8191, 127 << 32 | 8191, (1 << 18) - 1, [true, true]),
            (1, 0, negative(-1 << 18), [true, true]),
            (8191, 127 << 32 | 8191, collective(0x3ffff), [true, false]),
            (1, 0, negative(-1 << 18) - 1, [true, false]),
            (1, 0, 1 << 18, [true, false]),
            (1, 128 << 32, 0, [true, false]),
            (8192, 0, 0, [true, false]),
            (262_143, 65_535 << 32 | 262_143, 0x7fff_ffff, [true, false]),
            (1, 0, collective(1 << 18), [false, false]),
            (8192, 0, collective(0), [false, false]),
            (1, 128 << 32, collective(1), [false, false]),
            (1, 65_536 << 32, 0, [false, false]),
            (1, 262_144, 0, [false, false]),
            (NO_ALIAS, 0, 0, [false, false]),
            (1, 0, 1 << 32, [false, false]),
        ] {
            let header = Header::plain(first, second);
            let found = [LONG, SHORT].map(|layout| goes_bare(layout, alias, header));
            assert_eq!(found, fits, "{alias} {header:?}");
        }
    }

    #[test]
    fn no_header_comes_back_changed() {
        let mut random = fastrand::Rng::with_seed(9);
        let mut field = || random.u64(..) & u64::from(u32::MAX) >> random.u32(..=32);
        let mut bare = 0;
        for round in 0..20_000_u64 {
            let second = [
                field(),
                field() << 32 | 1 << 31 | field(),
                field() << 32 | field(),
            ];
            let header = Header::plain(field() << 32 | field(), second[round as usize % 3]);
            let alias = field() as u32;
            bare += usize::from(goes_bare(LONG, alias, header) & goes_bare(SHORT, alias, header));
        }
        assert!(bare > 100, "{bare}");
    }

    #[test]
    fn another_record_goes_bare_only_if_its_kind_says_all() {
        let header = |kind, word, first| Header {
            kind,
            word,
            first,
            second: 0,
        };
        for layout in [LONG, SHORT] {
            assert!(goes_bare(layout, 77, header(31, 0, 0)));
            for header in [header(32, 0, 0), header(0, 1, 0), header(1, 0, 1)] {
                assert!(!goes_bare(layout, 77, header));
            }
        }
    }

    #[test]
    fn credit_drops_an_alias_too_large_for_the_tag() {
        for (alias, heard) in [(5, 5), (1 << 24, NO_ALIAS)] {
            let credit = |alias| Grant {
                giver: Name(9),
                alias,
                credit: Credit {
                    consumed: u32::MAX,
                    asks: heard == 5,
                },
            };
            let (tag, bytes) = credit(alias).seal();
            assert_eq!(LONG.open(tag, &bytes), Some(Envelope::Grant(credit(heard))));
            assert_eq!(LONG.open(tag, &bytes[1..]), None);
        }
    }
}

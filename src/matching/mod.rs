//! Posted and unexpected queues over a key and a mask. They know nothing of messages or MPI.
//!
//! Both are plain lists until a search has to skip more than a few entries. That search files
//! what it skips in a hash table (such entries are "on file"), so in-order traffic never hashes at
//! any depth, and other traffic pays for each entry once per mask.
#![forbid(unsafe_code)]

mod arena;
mod chain;
mod posted;
mod unexpected;

pub use posted::Posted;
pub use unexpected::Unexpected;

/// Skipping this many entries costs about as much as filing one and looking it up.
const SHORT_WALK: usize = 8;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Key {
    /// The context in the high half, and the source in the low half.
    pub context_source: u64,
    pub tag: u64,
}

impl Key {
    /// The mask that compares every bit.
    pub const EXACT: Self = Self {
        context_source: u64::MAX,
        tag: u64::MAX,
    };

    #[inline]
    pub fn new(context: u32, source: u32, tag: u64) -> Self {
        Self {
            context_source: u64::from(context) << 32 | u64::from(source),
            tag,
        }
    }

    #[inline]
    pub fn context(self) -> u32 {
        (self.context_source >> 32) as u32
    }

    #[inline]
    pub fn source(self) -> u32 {
        self.context_source as u32
    }
}

/// A pattern accepts the keys that equal `key` in every bit that `mask` has set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub key: Key,
    pub mask: Key,
}

impl Pattern {
    #[inline]
    pub fn accepts(&self, key: Key) -> bool {
        let context_source =
            (self.key.context_source ^ key.context_source) & self.mask.context_source;
        let tag = (self.key.tag ^ key.tag) & self.mask.tag;
        context_source | tag == 0
    }

    /// Use its high bits. Consecutive tags spread evenly over them, so chains stay short.
    #[inline]
    fn hash(&self) -> u32 {
        let salt = self.mask.context_source.rotate_left(17) ^ self.mask.tag;
        let context_source = (self.key.context_source & self.mask.context_source ^ salt)
            .wrapping_mul(0xD6E8_FEB8_6659_FD93);
        let mixed =
            (context_source ^ context_source >> 32).wrapping_add(self.key.tag & self.mask.tag);
        (mixed.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as u32
    }
}

/// A handle names an entry while that is queued. Afterwards it may name another, or none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Handle(pub u32);

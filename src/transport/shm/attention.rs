//! Tells a receiver which of the rings that it does not poll have something new.

use crate::sys::sync::primitives::{AtomicU64, Ordering};

/// A bit for each link, and one for each word of those. Valid when zeroed. A sender that stops
/// between the two delays nobody else, as each sets both.
#[repr(C, align(128))]
pub struct Attention<const WORDS: usize> {
    summary: AtomicU64,
    words: [AtomicU64; WORDS],
}

impl<const WORDS: usize> Attention<WORDS> {
    /// Call after publishing a record.
    #[inline]
    pub fn raise(&self, link: usize) {
        let word = link / 64 % WORDS;
        // Both pair with the swaps in `take`.
        self.words[word].fetch_or(1 << (link % 64), Ordering::Release);
        self.summary.fetch_or(1 << word, Ordering::Release);
    }

    #[inline(always)]
    pub fn is_raised(&self) -> bool {
        self.summary.load(Ordering::Relaxed) != 0
    }

    /// Lowers the bits, and names their links.
    pub fn take(&self, mut visit: impl FnMut(usize)) {
        for word in bits(self.summary.swap(0, Ordering::Acquire)) {
            let links = self.words[word % WORDS].swap(0, Ordering::Acquire);
            bits(links).for_each(|bit| visit(64 * word + bit));
        }
    }
}

fn bits(mut word: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let bit = (word != 0).then(|| word.trailing_zeros() as usize);
        word &= word.wrapping_sub(1);
        bit
    })
}

impl<const WORDS: usize> Default for Attention<WORDS> {
    fn default() -> Self {
        Self {
            summary: AtomicU64::default(),
            words: std::array::from_fn(|_| AtomicU64::default()),
        }
    }
}

//! Divides one large transfer between its two sides, so that either can finish it alone.
//!
//! The payload is cut into units. The sender claims them from the front, and stages or pushes
//! them; the receiver claims them from the back, and pulls them. A copy that the kernel refuses
//! gives its units back.

use std::ops::Range;

use crate::sys::sync::primitives::{AtomicU32, AtomicU64, Ordering};

pub const MOST_UNITS: u64 = (1 << 20) - 1;

// The word holds, from the bottom: the front, the back, three flags and the generation.
const BACK: u32 = 20;
const PUSHING: u64 = 1 << 40;
const PULLING: u64 = 1 << 41;
const WITHDRAWN: u64 = 1 << 42;
const GENERATION: u32 = 43;

/// What the receiver asks of the sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CopyMode {
    /// Stage it. The receiver pulls if nothing comes.
    Stage,
    /// Push it. The receiver pulls too, or is away.
    Push,
    /// Stage it, even from the helper: the receiver cannot pull. A push is allowed.
    StageAlone,
    /// The same, and no push is allowed.
    StageOnly,
}

/// How far a transfer has got, as its sender sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlotState {
    Unclaimed,
    /// All is claimed, but the receiver may yet give some back.
    BeingPulled,
    /// The sender's buffer is free.
    Taken,
    Withdrawn,
}

/// One transfer's state, valid when zeroed. The receiver opens it again only after a transfer has
/// arrived whole, so a sender that finds a later generation knows that its own is over.
#[derive(Default)]
#[repr(C, align(64))]
pub struct TransferSlot {
    word: AtomicU64,
    /// The receive buffer's address.
    into: AtomicU64,
    pushed_units: AtomicU64,
    mode: AtomicU32,
}

fn front(word: u64) -> u64 {
    word & MOST_UNITS
}

fn back(word: u64) -> u64 {
    word >> BACK & MOST_UNITS
}

fn is_of(word: u64, generation: u64) -> bool {
    word >> GENERATION == generation << GENERATION >> GENERATION
}

/// The receiver's side.
impl TransferSlot {
    pub fn open(&self, generation: u64, units: u64, into: u64, mode: CopyMode) {
        self.into.store(into, Ordering::Relaxed);
        self.pushed_units.store(0, Ordering::Relaxed);
        self.set_mode(mode);
        (self.word).store(generation << GENERATION | units << BACK, Ordering::Release);
    }

    pub fn set_mode(&self, mode: CopyMode) {
        self.mode.store(mode as u32, Ordering::Relaxed);
    }

    /// `end_pull` must follow.
    pub fn begin_pull(&self, most: u64) -> Option<Range<u64>> {
        let count = |word| back(word).saturating_sub(front(word)).min(most);
        let take = |word| (count(word) > 0).then(|| (word - (count(word) << BACK)) | PULLING);
        let word = (self.word).fetch_update(Ordering::Acquire, Ordering::Relaxed, take);
        word.ok().map(|word| back(word) - count(word)..back(word))
    }

    pub fn end_pull(&self, units_given_back: u64) {
        let change = (units_given_back << BACK).wrapping_sub(PULLING);
        // Pairs with the load in `state`: our reads come before the sender's reuse.
        self.word.fetch_add(change, Ordering::Release);
    }

    /// How many units the sender has written into the buffer. `None` while it may be writing.
    pub fn pushed_units(&self) -> Option<u64> {
        let units = self.pushed_units.load(Ordering::Acquire);
        // A slot must not be opened again under a sender that has yet to clear its flag.
        (!self.is_being_pushed()).then_some(units)
    }

    pub fn is_being_pushed(&self) -> bool {
        self.word.load(Ordering::Acquire) & PUSHING != 0
    }

    /// Lets the sender claim no more.
    pub fn withdraw(&self) {
        self.word.fetch_or(WITHDRAWN, Ordering::AcqRel);
    }
}

/// The sender's side.
impl TransferSlot {
    pub fn state(&self, generation: u64) -> SlotState {
        match self.word.load(Ordering::Acquire) {
            word if !is_of(word, generation) => SlotState::Taken,
            word if word & WITHDRAWN != 0 => SlotState::Withdrawn,
            word if front(word) < back(word) => SlotState::Unclaimed,
            word if word & PULLING != 0 => SlotState::BeingPulled,
            _ => SlotState::Taken,
        }
    }

    pub fn mode(&self) -> CopyMode {
        let all = [CopyMode::Stage, CopyMode::Push, CopyMode::StageAlone];
        let mode = self.mode.load(Ordering::Relaxed) as usize;
        all.get(mode).copied().unwrap_or(CopyMode::StageOnly)
    }

    /// Claims one unit, which the caller must then send as a record.
    pub fn claim_for_staging(&self, generation: u64) -> Option<u64> {
        self.claim_front(generation, 1, 0).map(|units| units.start)
    }

    /// Also returns the buffer's address. `end_push` must follow.
    pub fn begin_push(&self, generation: u64, most: u64) -> Option<(Range<u64>, u64)> {
        let units = self.claim_front(generation, most, PUSHING)?;
        Some((units, self.into.load(Ordering::Relaxed)))
    }

    pub fn end_push(&self, units: u64, is_written: bool) {
        if is_written {
            self.pushed_units.fetch_add(units, Ordering::Release);
        }
        let given_back = if is_written { 0 } else { units };
        self.word.fetch_sub(PUSHING + given_back, Ordering::Release);
    }

    fn claim_front(&self, generation: u64, most: u64, flag: u64) -> Option<Range<u64>> {
        let count = |word| back(word).saturating_sub(front(word)).min(most);
        let take = |word| {
            let is_open = is_of(word, generation) && word & WITHDRAWN == 0;
            (is_open && count(word) > 0).then(|| (word + count(word)) | flag)
        };
        let word = (self.word).fetch_update(Ordering::Acquire, Ordering::Relaxed, take);
        word.ok().map(|word| front(word)..front(word) + count(word))
    }
}

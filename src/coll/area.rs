//! The shared area: what the algorithms ask of it, and where everything lies.
//!
//! ```text
//! | failure | member 0: done, watchers, cells | member 1 ... | region 0: slots | region 1 ... |
//! ```
//!
//! A cell is a stamp, a length and a little payload. Longer payload goes in the slots.

/// Data is cut at multiples of this, so that no two members write one cache line.
pub const LINE: usize = 64;

/// Processors fetch lines in pairs, so words with different writers lie this far apart.
const CELL_LEN: usize = 2 * LINE;
const HEADER_LEN: usize = 16;
/// The payload that a cell holds.
pub(super) const INLINE: usize = CELL_LEN - HEADER_LEN;
pub(super) const MOST_SLOTS: usize = 16;
const PAGE: usize = 4096;

/// Memory that starts as zeroes, and that all members of a group share. Offsets are in bytes.
pub trait Area {
    const SHAPE: Shape;

    /// An acquiring load of the word at `at`.
    fn load(&self, at: usize) -> u64;
    /// A releasing store.
    fn store(&self, at: usize, value: u64);
    fn set_bits(&self, at: usize, bits: u64);
    /// Clears the word, and returns what it held.
    fn take_bits(&self, at: usize) -> u64;

    /// # Safety
    /// No member may write these bytes meanwhile.
    unsafe fn read(&self, at: usize, len: usize, reader: impl FnOnce(&[u8]));
    /// # Safety
    /// No member may read or write these bytes meanwhile.
    unsafe fn write(&self, at: usize, len: usize, writer: impl FnOnce(&mut [u8]));

    fn prefetch_to_read(&self, _at: usize) {}
    fn prefetch_to_write(&self, _at: usize) {}
}

/// The sizes of an area's parts. Tests shrink them, so that a few bytes go round every ring.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// For each member. A root may be this many steps ahead of its readers.
    pub cells: usize,
    /// In each member's region: an even number, up to 16.
    pub slots: usize,
    /// A multiple of `LINE`, with room for the payload of `flat` cells.
    pub slot_len: usize,
    /// Up to this many members all read each other's stamps. More form a tree of this radix.
    pub flat: usize,
}

impl Shape {
    pub const REAL: Self = Self {
        cells: 32,
        slots: 16,
        slot_len: 32 << 10,
        flat: 16,
    };

    /// An exchange needs a line for each pair of members.
    pub const fn most_members(self) -> usize {
        self.half_len() / LINE
    }

    /// Whether an all-to-all of `len` bytes a block is better done here than with messages. Here a
    /// member reads a line from each other one. Bruck's algorithm needs fewer for very short blocks.
    pub const fn suits_alltoall(self, members: usize, len: usize) -> bool {
        members <= 2 * self.flat || len >= LINE || len * members.ilog2() as usize >= 3 * LINE / 2
    }

    pub const fn area_len(self, members: usize) -> usize {
        self.first_region(members) + members * self.region_len()
    }

    pub(super) const fn half_len(self) -> usize {
        self.region_len() / 2
    }

    pub(super) const fn region_len(self) -> usize {
        self.slots * self.slot_len
    }

    pub(super) const fn first_region(self, members: usize) -> usize {
        self.done(members).next_multiple_of(PAGE)
    }

    /// Set by the first member whose call fails.
    pub(super) const fn failure(self) -> usize {
        0
    }

    /// The last step that the member has finished.
    #[inline(always)]
    pub(super) const fn done(self, member: usize) -> usize {
        CELL_LEN + member * (1 + self.cells) * CELL_LEN
    }

    /// A bit for each member, modulo 64, that may be asleep until this one moves.
    #[inline(always)]
    pub(super) const fn watchers(self, member: usize) -> usize {
        self.done(member) + 8
    }

    #[inline(always)]
    pub(super) const fn stamp(self, member: usize, step: u64) -> usize {
        self.done(member) + (1 + step as usize % self.cells) * CELL_LEN
    }

    #[inline(always)]
    pub(super) const fn length(self, member: usize, step: u64) -> usize {
        self.stamp(member, step) + 8
    }

    #[inline(always)]
    pub(super) const fn payload(self, member: usize, step: u64) -> usize {
        self.stamp(member, step) + HEADER_LEN
    }
}

//! Numbered entries that stay where they are. Unlike a slab it moves nothing out on removal, and
//! does not check for vacancy as a chain is followed. Those were a fifth of the cost of matching.

use std::ops::{Deref, DerefMut};

use super::chain::{Link, NONE};
use crate::sys::heap::{Mapped, MappedVec};

/// A table of entries that keep their numbers. It derefs to all of them, and a vacant one keeps
/// what it had, but for its link.
pub struct Arena<N> {
    entries: MappedVec<N>,
    vacant: u32,
    taken: usize,
    /// The most entries that there had been when they were last cleared.
    touched: usize,
}

impl<N: AsMut<Link>> Arena<N> {
    pub fn new() -> Self {
        Self {
            entries: MappedVec::new_in(Mapped),
            vacant: NONE,
            taken: 0,
            touched: 0,
        }
    }

    #[inline(always)]
    pub fn taken(&self) -> usize {
        self.taken
    }

    #[inline(always)]
    pub fn insert(&mut self, entry: N) -> u32 {
        self.taken += 1;
        let id = self.vacant;
        match self.entries.get_mut(id as usize) {
            Some(place) => {
                self.vacant = place.as_mut().next;
                *place = entry;
                id
            }
            None => {
                self.entries.push(entry);
                self.entries.len() as u32 - 1
            }
        }
    }

    /// It overwrites the entry's link, so no chain may be followed through the entry afterwards.
    #[inline(always)]
    pub fn vacate(&mut self, id: u32) {
        self.entries[id as usize].as_mut().next = self.vacant;
        (self.vacant, self.taken) = (id, self.taken - 1);
    }

    /// Forgets the shuffled order of vacating, so that new entries lie side by side.
    #[inline(always)]
    pub fn tidy_if_empty(&mut self) {
        if self.taken == 0 {
            self.touched = self.touched();
            self.entries.clear();
            self.vacant = NONE;
        }
    }

    /// How many entries take up memory.
    #[inline(always)]
    pub fn touched(&self) -> usize {
        self.touched.max(self.entries.len())
    }

    /// Frees the vacant entries, which must all lie after the others.
    pub fn shrink(&mut self) {
        self.entries.truncate(self.taken);
        self.entries.shrink_to_fit();
        (self.vacant, self.touched) = (NONE, 0);
    }
}

impl<N> Deref for Arena<N> {
    type Target = [N];

    #[inline(always)]
    fn deref(&self) -> &[N] {
        &self.entries
    }
}

impl<N> DerefMut for Arena<N> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [N] {
        &mut self.entries
    }
}

//! Messages that wait for a receive: one list in order of arrival, and an index for each mask
//! that has needed one. An index holds the oldest entries, as far as its searches have gone.

use super::arena::Arena;
use super::chain::{Chain, Link, NONE, Table};
use super::{Handle, Key, Pattern, SHORT_WALK};
use crate::sys::heap::{Mapped, MappedVec};

/// Every removal visits each index. MPI needs four; past this many, the stalest is dropped.
const MOST_INDEXES: usize = 8;

/// The queue of messages that wait for a receive.
pub struct Unexpected<T> {
    arena: Arena<UnexpectedEntry<T>>,
    list: Chain,
    indexes: Vec<Index>,
    /// Counts searches.
    clock: u64,
}

struct UnexpectedEntry<T> {
    key: Key,
    link: Link,
    value: Option<T>,
}

impl<T> AsMut<Link> for UnexpectedEntry<T> {
    fn as_mut(&mut self) -> &mut Link {
        &mut self.link
    }
}

struct Index {
    mask: Key,
    table: Table,
    links: MappedVec<Filed>,
    /// The youngest entry on file, or `NONE`.
    last: u32,
    used_at: u64,
}

/// An entry's place in one index.
#[derive(Clone, Copy)]
struct Filed {
    link: Link,
    /// Odd if the entry is on file, and else 0. The table uses only the high bits.
    hash: u32,
}

impl AsMut<Link> for Filed {
    fn as_mut(&mut self) -> &mut Link {
        &mut self.link
    }
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        Self {
            arena: Arena::new(),
            list: Chain::EMPTY,
            indexes: Vec::new(),
            clock: 0,
        }
    }
}

impl<T> Unexpected<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.arena.taken()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    pub fn push(&mut self, key: Key, value: T) -> Handle {
        let id = self.arena.insert(UnexpectedEntry {
            key,
            link: self.list.last_link(),
            value: Some(value),
        });
        self.list.append(&mut self.arena, id);
        Handle(id)
    }

    /// The oldest entry that `pattern` accepts.
    #[inline(always)]
    pub fn find(&mut self, pattern: &Pattern) -> Option<Handle> {
        let head = self.list.head;
        if pattern.accepts(self.arena.get(head as usize)?.key) {
            return Some(Handle(head));
        }
        self.search(pattern.key, pattern.mask)
    }

    #[inline]
    pub fn get(&self, handle: Handle) -> Option<(Key, &T)> {
        let entry = self.arena.get(handle.0 as usize)?;
        Some((entry.key, entry.value.as_ref()?))
    }

    #[inline(always)]
    pub fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        self.arena.get_mut(handle.0 as usize)?.value.as_mut()
    }

    #[inline(always)]
    pub fn remove(&mut self, Handle(id): Handle) -> Option<(Key, T)> {
        let entry = self.arena.get_mut(id as usize)?;
        let (key, link, value) = (entry.key, entry.link, entry.value.take()?);
        self.list.unlink(&mut self.arena, link);
        self.arena.vacate(id);
        for index in &mut self.indexes {
            if let Some(filed) = index
                .links
                .get_mut(id as usize)
                .filter(|filed| filed.hash != 0)
            {
                let (filed_link, hash) = (filed.link, std::mem::take(&mut filed.hash));
                (index.table).remove(&mut index.links, filed_link, hash);
                if index.last == id {
                    index.last = link.previous;
                }
            }
        }
        self.arena.tidy_if_empty();
        Some((key, value))
    }

    /// Every entry, oldest first.
    pub fn entries(&self) -> impl Iterator<Item = (Handle, Key, &T)> {
        let mut id = self.list.head;
        std::iter::from_fn(move || {
            let entry = self.arena.get(id as usize)?;
            let handle = Handle(std::mem::replace(&mut id, entry.link.next));
            Some((handle, entry.key, entry.value.as_ref()?))
        })
    }

    /// Visits every entry, oldest first.
    pub fn for_each_mut(&mut self, mut visit: impl FnMut(&mut T)) {
        let mut id = self.list.head;
        while let Some(entry) = self.arena.get_mut(id as usize) {
            entry.value.iter_mut().for_each(&mut visit);
            id = entry.link.next;
        }
    }

    /// The memory in use, with what earlier entries have left behind.
    pub fn footprint(&self) -> usize {
        let indexes = self.indexes.iter();
        let indexes = indexes.map(|index| size_of_val(&index.links[..]) + index.table.footprint());
        self.arena.touched() * size_of::<UnexpectedEntry<T>>() + indexes.sum::<usize>()
    }

    /// The least that `compact` would free.
    pub fn vacant_bytes(&self) -> usize {
        (self.arena.touched() - self.len()) * size_of::<UnexpectedEntry<T>>()
    }

    /// Frees what earlier entries have left behind, and the indexes. `moved` hears of each entry
    /// that gets a new handle.
    pub fn compact(&mut self, mut moved: impl FnMut(Handle, &T)) {
        self.indexes.clear();
        let mut hole = 0;
        for id in self.len()..self.arena.len() {
            let Some(value) = &self.arena[id].value else {
                continue;
            };
            while self.arena[hole].value.is_some() {
                hole += 1;
            }
            moved(Handle(hole as u32), value);
            self.arena.swap(hole, id);
            let link = self.arena[hole].link;
            self.list.renumber(&mut self.arena, link, hole as u32);
        }
        self.arena.shrink();
    }

    /// Takes the pattern in halves, which travel in registers.
    #[inline(never)]
    fn search(&mut self, key: Key, mask: Key) -> Option<Handle> {
        let pattern = &Pattern { key, mask };
        let known = self
            .indexes
            .iter()
            .position(|index| index.mask == pattern.mask);
        let mut first = self.list.head;
        if let Some(index) = known.map(|at| &mut self.indexes[at])
            && index.last != NONE
        {
            self.clock += 1;
            index.used_at = self.clock;
            let mut id = index.table.head(pattern.hash());
            while let Some(entry) = self.arena.get(id as usize) {
                if pattern.accepts(entry.key) {
                    return Some(Handle(id));
                }
                id = index.links[id as usize].link.next;
            }
            first = self.arena[index.last as usize].link.next;
        }
        let mut id = first;
        for _ in 0..=SHORT_WALK {
            let entry = self.arena.get(id as usize)?;
            if pattern.accepts(entry.key) {
                return Some(Handle(id));
            }
            id = entry.link.next;
        }
        let at = known.unwrap_or_else(|| self.add_index(pattern.mask));
        self.file_until_match(at, first, pattern)
    }

    fn file_until_match(&mut self, at: usize, mut id: u32, pattern: &Pattern) -> Option<Handle> {
        let (index, arena) = (&mut self.indexes[at], &*self.arena);
        if index.links.len() < arena.len() {
            let (link, hash) = (Link::LOOSE, 0);
            index.links.resize(arena.len(), Filed { link, hash });
        }
        self.clock += 1;
        index.used_at = self.clock;
        loop {
            let entry = arena.get(id as usize)?;
            if pattern.accepts(entry.key) {
                return Some(Handle(id));
            }
            let (key, mask) = (entry.key, pattern.mask);
            let hash = Pattern { key, mask }.hash() | 1;
            index.links[id as usize].hash = hash;
            let rehash = |links: &[Filed], id: u32| links[id as usize].hash;
            index.table.insert(&mut index.links, id, hash, rehash);
            index.last = id;
            id = entry.link.next;
        }
    }

    #[cold]
    fn add_index(&mut self, mask: Key) -> usize {
        if self.indexes.len() == MOST_INDEXES {
            self.indexes
                .sort_by_key(|index| std::cmp::Reverse(index.used_at));
            self.indexes.pop();
        }
        self.indexes.push(Index {
            mask,
            table: Table::new(),
            links: MappedVec::new_in(Mapped),
            last: NONE,
            used_at: 0,
        });
        self.indexes.len() - 1
    }
}

//! Messages that wait for a receive: one list in order of arrival, and an index for each mask
//! that has needed one. An index holds the oldest entries, up to a point of its own.

use super::arena::Arena;
use super::chain::{Chain, Link, NONE, Table};
use super::{Handle, Key, Pattern, SHORT_WALK};

/// Every removal visits each index. MPI needs four; past this many, the stalest is dropped.
const MOST_INDEXES: usize = 8;

pub struct Unexpected<T> {
    workers: Arena<Worker<T>>,
    list: Chain,
    indexes: Vec<Index>,
    /// Counts arrivals and searches.
    clock: u64,
}

struct Worker<T> {
    key: Key,
    link: Link,
    number: u64,
    value: Option<T>,
}

impl<T> AsMut<Link> for Worker<T> {
    fn as_mut(&mut self) -> &mut Link {
        &mut self.link
    }
}

struct Index {
    mask: Key,
    table: Table,
    links: Vec<Filed>,
    /// The youngest entry on file, or `NONE`.
    last: u32,
    /// Entries are on file exactly if their number is no greater than this.
    filed_through: u64,
    used_at: u64,
}

/// An entry's place in one index.
#[derive(Clone, Copy)]
struct Filed {
    link: Link,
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
            workers: Arena::new(),
            list: Chain::EMPTY,
            indexes: Vec::new(),
            clock: 0,
        }
    }
}

impl<T> Unexpected<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.workers.taken()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    pub fn push(&mut self, key: Key, value: T) -> Handle {
        self.clock += 1;
        let id = self.workers.insert(Worker {
            key,
            link: self.list.last_link(),
            number: self.clock,
            value: Some(value),
        });
        self.list.append(&mut self.workers, id);
        Handle(id)
    }

    /// The oldest entry that `pattern` accepts.
    #[inline(always)]
    pub fn find(&mut self, pattern: &Pattern) -> Option<Handle> {
        let head = self.list.head;
        if pattern.accepts(self.workers.get(head as usize)?.key) {
            return Some(Handle(head));
        }
        self.search(pattern.key, pattern.mask)
    }

    #[inline]
    pub fn get(&self, handle: Handle) -> Option<(Key, &T)> {
        let worker = self.workers.get(handle.0 as usize)?;
        Some((worker.key, worker.value.as_ref()?))
    }

    #[inline(always)]
    pub fn get_mut(&mut self, handle: Handle) -> Option<&mut T> {
        self.workers.get_mut(handle.0 as usize)?.value.as_mut()
    }

    #[inline(always)]
    pub fn remove(&mut self, Handle(id): Handle) -> Option<(Key, T)> {
        let worker = self.workers.get_mut(id as usize)?;
        let (key, link, number, value) =
            (worker.key, worker.link, worker.number, worker.value.take()?);
        self.list.unlink(&mut self.workers, link);
        self.workers.vacate(id);
        for index in &mut self.indexes {
            if number <= index.filed_through {
                let filed = index.links[id as usize];
                (index.table).remove(&mut index.links, filed.link, filed.hash);
                if index.last == id {
                    index.last = link.previous;
                }
            }
        }
        self.workers.tidy_if_empty();
        Some((key, value))
    }

    /// Every entry, oldest first.
    pub fn entries(&self) -> impl Iterator<Item = (Handle, Key, &T)> {
        let mut id = self.list.head;
        std::iter::from_fn(move || {
            let worker = self.workers.get(id as usize)?;
            let handle = Handle(std::mem::replace(&mut id, worker.link.next));
            Some((handle, worker.key, worker.value.as_ref()?))
        })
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
            while let Some(worker) = self.workers.get(id as usize) {
                if pattern.accepts(worker.key) {
                    return Some(Handle(id));
                }
                id = index.links[id as usize].link.next;
            }
            first = self.workers[index.last as usize].link.next;
        }
        let mut id = first;
        for _ in 0..=SHORT_WALK {
            let worker = self.workers.get(id as usize)?;
            if pattern.accepts(worker.key) {
                return Some(Handle(id));
            }
            id = worker.link.next;
        }
        let at = known.unwrap_or_else(|| self.add_index(pattern.mask));
        self.file_until_match(at, first, pattern)
    }

    fn file_until_match(&mut self, at: usize, mut id: u32, pattern: &Pattern) -> Option<Handle> {
        let (index, workers) = (&mut self.indexes[at], &*self.workers);
        if index.links.len() < workers.len() {
            let (link, hash) = (Link::LOOSE, 0);
            index.links.resize(workers.len(), Filed { link, hash });
        }
        index.used_at = self.clock;
        loop {
            let worker = workers.get(id as usize)?;
            if pattern.accepts(worker.key) {
                return Some(Handle(id));
            }
            let (key, mask) = (worker.key, pattern.mask);
            let hash = Pattern { key, mask }.hash();
            index.links[id as usize].hash = hash;
            let rehash = |links: &[Filed], id: u32| links[id as usize].hash;
            index.table.insert(&mut index.links, id, hash, rehash);
            (index.last, index.filed_through) = (id, worker.number);
            id = worker.link.next;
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
            links: Vec::new(),
            last: NONE,
            filed_through: 0,
            used_at: 0,
        });
        self.indexes.len() - 1
    }
}

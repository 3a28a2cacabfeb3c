//! Doubly linked lists with 32-bit links, and a hash table made of them.

use crate::sys::heap::{Mapped, MappedVec};

pub const NONE: u32 = u32::MAX;

/// An entry's two neighbours in a chain.
#[derive(Clone, Copy)]
pub struct Link {
    pub previous: u32,
    pub next: u32,
}

impl Link {
    pub const LOOSE: Self = Self {
        previous: NONE,
        next: NONE,
    };
}

#[inline(always)]
fn link_of(entries: &mut [impl AsMut<Link>], id: u32) -> &mut Link {
    entries[id as usize].as_mut()
}

/// The ends of a doubly linked list of an arena's entries.
#[derive(Clone, Copy)]
pub struct Chain {
    pub head: u32,
    tail: u32,
}

impl Chain {
    pub const EMPTY: Self = Self {
        head: NONE,
        tail: NONE,
    };

    /// The link that the next entry to be appended must have.
    #[inline(always)]
    pub fn last_link(&self) -> Link {
        Link {
            previous: self.tail,
            next: NONE,
        }
    }

    /// Appends an entry whose link is already `last_link`.
    #[inline(always)]
    pub fn append(&mut self, links: &mut [impl AsMut<Link>], id: u32) {
        match self.tail {
            NONE => self.head = id,
            tail => link_of(links, tail).next = id,
        }
        self.tail = id;
    }

    #[inline(always)]
    pub fn push(&mut self, links: &mut [impl AsMut<Link>], id: u32) {
        *link_of(links, id) = self.last_link();
        self.append(links, id);
    }

    /// Takes note that the entry with this link now has the number `id`.
    pub fn renumber(
        &mut self,
        links: &mut [impl AsMut<Link>],
        Link { previous, next }: Link,
        id: u32,
    ) {
        match previous {
            NONE => self.head = id,
            _ => link_of(links, previous).next = id,
        }
        match next {
            NONE => self.tail = id,
            _ => link_of(links, next).previous = id,
        }
    }

    /// Takes out the entry that has, or had, this link.
    #[inline(always)]
    pub fn unlink(&mut self, links: &mut [impl AsMut<Link>], Link { previous, next }: Link) {
        match previous {
            NONE => self.head = next,
            _ => link_of(links, previous).next = next,
        }
        match next {
            NONE => self.tail = previous,
            _ => link_of(links, next).previous = previous,
        }
    }
}

/// A hash table of chains. Each chain keeps its entries in the order filed, so the first that fits
/// is the oldest.
pub struct Table {
    chains: MappedVec<Chain>,
    /// A hash shifted right by this is the number of its chain.
    shift: u32,
    len: usize,
    grow_at: usize,
}

fn empty_chains(count: usize) -> MappedVec<Chain> {
    let mut chains = MappedVec::with_capacity_in(count, Mapped);
    chains.resize(count, Chain::EMPTY);
    chains
}

impl Table {
    const FIRST_BITS: u32 = 6;
    /// A table of this many chains lets them grow longer, so that it costs each entry 4 bytes at most.
    const DENSE_FROM: usize = 1 << 16;

    pub fn new() -> Self {
        Self {
            chains: empty_chains(1 << Self::FIRST_BITS),
            shift: u32::BITS - Self::FIRST_BITS,
            len: 0,
            grow_at: 1 << (Self::FIRST_BITS - 1),
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn footprint(&self) -> usize {
        size_of_val(&self.chains[..])
    }

    #[inline(always)]
    pub fn head(&self, hash: u32) -> u32 {
        self.chains[(hash >> self.shift) as usize].head
    }

    /// `rehash` gives any entry's hash, in case the table must grow.
    #[inline(always)]
    pub fn insert<L: AsMut<Link>>(
        &mut self,
        links: &mut [L],
        id: u32,
        hash: u32,
        rehash: impl Fn(&[L], u32) -> u32,
    ) {
        if self.len >= self.grow_at {
            self.grow(links, &rehash);
        }
        self.len += 1;
        self.chains[(hash >> self.shift) as usize].push(links, id);
    }

    #[inline(always)]
    pub fn remove(&mut self, links: &mut [impl AsMut<Link>], link: Link, hash: u32) {
        self.len -= 1;
        self.chains[(hash >> self.shift) as usize].unlink(links, link);
    }

    /// Each chain splits in two, which keeps the order within it.
    #[cold]
    fn grow<L: AsMut<Link>>(&mut self, links: &mut [L], hash: &impl Fn(&[L], u32) -> u32) {
        let doubled = empty_chains(self.chains.len() * 2);
        self.shift -= 1;
        self.grow_at = match doubled.len() {
            chains @ ..Self::DENSE_FROM => chains / 2,
            chains => chains * 4,
        };
        for chain in std::mem::replace(&mut self.chains, doubled) {
            let mut id = chain.head;
            while id != NONE {
                let next = link_of(links, id).next;
                self.chains[(hash(links, id) >> self.shift) as usize].push(links, id);
                id = next;
            }
        }
    }
}

//! Doubly linked lists with 32-bit links, and a hash table made of them.

use std::ops::IndexMut;

pub const NONE: u32 = u32::MAX;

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

impl AsMut<Link> for Link {
    fn as_mut(&mut self) -> &mut Link {
        self
    }
}

/// Wherever the links of numbered entries are kept.
pub trait Links {
    fn link(&mut self, id: u32) -> &mut Link;
}

impl<S: IndexMut<usize, Output: AsMut<Link>>> Links for S {
    #[inline]
    fn link(&mut self, id: u32) -> &mut Link {
        self[id as usize].as_mut()
    }
}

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
    #[inline]
    pub fn last_link(&self) -> Link {
        Link {
            previous: self.tail,
            next: NONE,
        }
    }

    /// Appends an entry whose link is already `last_link`.
    #[inline]
    pub fn append(&mut self, links: &mut impl Links, id: u32) {
        match self.tail {
            NONE => self.head = id,
            tail => links.link(tail).next = id,
        }
        self.tail = id;
    }

    #[inline]
    pub fn push(&mut self, links: &mut impl Links, id: u32) {
        *links.link(id) = self.last_link();
        self.append(links, id);
    }

    /// Takes out the entry that has, or had, this link.
    #[inline]
    pub fn unlink(&mut self, links: &mut impl Links, Link { previous, next }: Link) {
        match previous {
            NONE => self.head = next,
            _ => links.link(previous).next = next,
        }
        match next {
            NONE => self.tail = previous,
            _ => links.link(next).previous = previous,
        }
    }
}

/// Each chain keeps its entries in the order filed, so the first that fits is the oldest.
pub struct Table {
    chains: Vec<Chain>,
    /// Leaves the high bits of a hash.
    shift: u32,
    len: usize,
}

impl Table {
    const FIRST_BITS: u32 = 6;

    pub fn new() -> Self {
        Self {
            chains: vec![Chain::EMPTY; 1 << Self::FIRST_BITS],
            shift: u64::BITS - Self::FIRST_BITS,
            len: 0,
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub fn head(&self, hash: u64) -> u32 {
        self.chains[(hash >> self.shift) as usize].head
    }

    /// `rehash` gives any entry's hash, in case the table must grow.
    #[inline(always)]
    pub fn insert<L: Links>(
        &mut self,
        links: &mut L,
        id: u32,
        hash: u64,
        rehash: impl Fn(&L, u32) -> u64,
    ) {
        if self.len * 2 >= self.chains.len() {
            self.grow(links, &rehash);
        }
        self.len += 1;
        self.chains[(hash >> self.shift) as usize].push(links, id);
    }

    #[inline]
    pub fn remove(&mut self, links: &mut impl Links, link: Link, hash: u64) {
        self.len -= 1;
        self.chains[(hash >> self.shift) as usize].unlink(links, link);
    }

    /// Each chain splits in two, which keeps the order within it.
    #[cold]
    fn grow<L: Links>(&mut self, links: &mut L, hash: &impl Fn(&L, u32) -> u64) {
        let doubled = vec![Chain::EMPTY; self.chains.len() * 2];
        self.shift -= 1;
        for chain in std::mem::replace(&mut self.chains, doubled) {
            let mut id = chain.head;
            while id != NONE {
                let next = links.link(id).next;
                self.chains[(hash(links, id) >> self.shift) as usize].push(links, id);
                id = next;
            }
        }
    }
}

//! Receives that wait for a message. An entry is either filed or in the list, and every filed
//! entry is older than every listed one.

use slab::Slab;

use super::chain::{Chain, Link, NONE, Table};
use super::{Handle, Key, Pattern, SHORT_WALK};

/// An arrival makes one look-up per mask on file. MPI has four; past this many, filing pauses.
const MOST_MASKS: usize = 64;

pub struct Posted<T> {
    nodes: Slab<Node<T>>,
    listed: Chain,
    filed: Table,
    /// Each mask on file, and how many entries have it.
    masks: Vec<(Key, usize)>,
    posts: u64,
}

struct Node<T> {
    pattern: Pattern,
    link: Link,
    number: u64,
    is_filed: bool,
    value: T,
}

impl<T> AsMut<Link> for Node<T> {
    fn as_mut(&mut self) -> &mut Link {
        &mut self.link
    }
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self {
            nodes: Slab::new(),
            listed: Chain::EMPTY,
            filed: Table::new(),
            masks: Vec::new(),
            posts: 0,
        }
    }
}

impl<T> Posted<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, value: T) -> Handle {
        self.posts += 1;
        let id = self.nodes.insert(Node {
            pattern,
            link: self.listed.last_link(),
            number: self.posts,
            is_filed: false,
            value,
        }) as u32;
        self.listed.append(&mut self.nodes, id);
        Handle(id)
    }

    /// Removes the oldest entry that accepts `key`.
    #[inline(always)]
    pub fn take(&mut self, key: Key) -> Option<T> {
        let head = self.listed.head;
        if self.filed.is_empty() && self.nodes.get(head as usize)?.pattern.accepts(key) {
            return Some(self.take_listed(head));
        }
        // A lone entry that is not on file has just been tried.
        if self.nodes.len() == 1 && self.filed.is_empty() {
            return None;
        }
        self.search(key)
    }

    pub fn get(&self, handle: Handle) -> Option<&T> {
        self.nodes.get(handle.0 as usize).map(|node| &node.value)
    }

    pub fn remove(&mut self, Handle(id): Handle) -> Option<T> {
        Some(match self.nodes.get(id as usize)?.is_filed {
            true => self.take_filed(id),
            false => self.take_listed(id),
        })
    }

    /// Every entry, oldest first.
    pub fn entries(&self) -> Vec<(Handle, Pattern, &T)> {
        let mut nodes: Vec<_> = self.nodes.iter().collect();
        nodes.sort_unstable_by_key(|(_, node)| node.number);
        let nodes = nodes.into_iter();
        nodes
            .map(|(id, node)| (Handle(id as u32), node.pattern, &node.value))
            .collect()
    }

    #[inline(never)]
    fn search(&mut self, key: Key) -> Option<T> {
        if let Some(id) = self.oldest_filed(key) {
            return Some(self.take_filed(id));
        }
        let mut id = self.listed.head;
        for _ in 0..=SHORT_WALK {
            let node = self.nodes.get(id as usize)?;
            if node.pattern.accepts(key) {
                return Some(self.take_listed(id));
            }
            id = node.link.next;
        }
        id = self.file_until_match(key);
        // Only if filing has paused is there further to go.
        while !self.nodes.get(id as usize)?.pattern.accepts(key) {
            id = self.nodes[id as usize].link.next;
        }
        Some(self.take_listed(id))
    }

    #[inline]
    fn oldest_filed(&self, key: Key) -> Option<u32> {
        let (mut oldest, mut oldest_number) = (None, u64::MAX);
        for &(mask, _) in &self.masks {
            let mut id = self.filed.head(Pattern { key, mask }.hash());
            while let Some(node) = self.nodes.get(id as usize) {
                if node.pattern.accepts(key) {
                    if node.number < oldest_number {
                        (oldest, oldest_number) = (Some(id), node.number);
                    }
                    break;
                }
                id = node.link.next;
            }
        }
        oldest
    }

    /// Returns the new head of the list.
    fn file_until_match(&mut self, key: Key) -> u32 {
        let mut id = self.listed.head;
        while let Some(node) = self.nodes.get_mut(id as usize)
            && !node.pattern.accepts(key)
        {
            match self
                .masks
                .iter()
                .position(|(mask, _)| *mask == node.pattern.mask)
            {
                Some(at) => self.masks[at].1 += 1,
                None if self.masks.len() < MOST_MASKS => self.masks.push((node.pattern.mask, 1)),
                None => break,
            }
            node.is_filed = true;
            let (next, hash) = (node.link.next, node.pattern.hash());
            let rehash = |nodes: &Slab<Node<T>>, id: u32| nodes[id as usize].pattern.hash();
            self.filed.insert(&mut self.nodes, id, hash, rehash);
            id = next;
        }
        self.listed.unlink(
            &mut self.nodes,
            Link {
                previous: NONE,
                next: id,
            },
        );
        id
    }

    #[inline(always)]
    fn take_listed(&mut self, id: u32) -> T {
        let node = self.nodes.remove(id as usize);
        self.listed.unlink(&mut self.nodes, node.link);
        node.value
    }

    #[inline(always)]
    fn take_filed(&mut self, id: u32) -> T {
        let node = self.nodes.remove(id as usize);
        self.filed
            .remove(&mut self.nodes, node.link, node.pattern.hash());
        if let Some(at) = self
            .masks
            .iter()
            .position(|(mask, _)| *mask == node.pattern.mask)
        {
            self.masks[at].1 -= 1;
            if self.masks[at].1 == 0 {
                self.masks.swap_remove(at);
            }
        }
        if self.nodes.is_empty() {
            // Forgets the shuffled order of freeing, so that new entries lie side by side.
            self.nodes.clear();
        }
        node.value
    }
}

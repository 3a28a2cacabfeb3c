//! Receives that wait for a message. An entry is either filed or in the list, and every filed
//! entry is older than every listed one.

use super::arena::Arena;
use super::chain::{Chain, Link, NONE, Table};
use super::{Handle, Key, Pattern, SHORT_WALK};

/// An arrival makes one look-up per mask on file. MPI has four; past this many, filing pauses.
const MOST_MASKS: usize = 64;

/// The queue of receives that wait for a message.
pub struct Posted<T> {
    arena: Arena<PostedEntry<T>>,
    listed: Chain,
    filed: Table,
    /// Each mask on file, and how many entries have it. Entries name a mask by its position.
    masks: Vec<(Key, usize)>,
    posts: u64,
}

#[repr(align(64))]
struct PostedEntry<T> {
    pattern: Pattern,
    link: Link,
    number: u64,
    /// If it is on file, its mask's place in `masks`, and its hash.
    mask: Option<u8>,
    hash: u32,
    value: Option<T>,
}

impl<T> AsMut<Link> for PostedEntry<T> {
    fn as_mut(&mut self) -> &mut Link {
        &mut self.link
    }
}

impl<T> Default for Posted<T> {
    fn default() -> Self {
        Self {
            arena: Arena::new(),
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
        self.arena.taken()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    pub fn push(&mut self, pattern: Pattern, value: T) -> Handle {
        self.posts += 1;
        let id = self.arena.insert(PostedEntry {
            pattern,
            link: self.listed.last_link(),
            number: self.posts,
            mask: None,
            hash: 0,
            value: Some(value),
        });
        self.listed.append(&mut self.arena, id);
        Handle(id)
    }

    /// Removes the oldest entry that accepts `key`.
    #[inline(always)]
    pub fn take(&mut self, key: Key) -> Option<T> {
        if !self.filed.is_empty() {
            return self.search_all(key);
        }
        let head = self.listed.head;
        if self.arena.get(head as usize)?.pattern.accepts(key) {
            return self.take_listed(head);
        }
        match self.len() {
            1 => None,
            _ => self.search_list(key),
        }
    }

    pub fn get(&self, handle: Handle) -> Option<&T> {
        self.arena.get(handle.0 as usize)?.value.as_ref()
    }

    pub fn remove(&mut self, handle: Handle) -> Option<T> {
        self.get(handle)?;
        match self.arena[handle.0 as usize].mask {
            Some(mask) => self.take_filed(handle.0, mask.into()),
            None => self.take_listed(handle.0),
        }
    }

    /// Frees the memory that more than `entries` have left behind, if none is left.
    pub fn shrink_if_empty(&mut self, entries: usize) {
        if self.is_empty() && self.arena.touched() > entries {
            self.arena.shrink();
            self.filed = Table::new();
        }
    }

    /// Every entry's value, in no order.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.arena.iter().filter_map(|entry| entry.value.as_ref())
    }

    /// Every entry, oldest first.
    pub fn entries(&self) -> Vec<(Handle, Pattern, &T)> {
        let mut arena: Vec<_> = self.arena.iter().zip(0..).collect();
        arena.sort_unstable_by_key(|(entry, _)| entry.number);
        let arena = arena.into_iter();
        arena
            .filter_map(|(entry, id)| Some((Handle(id), entry.pattern, entry.value.as_ref()?)))
            .collect()
    }

    #[inline(never)]
    fn search_all(&mut self, key: Key) -> Option<T> {
        let found = match self.masks[..] {
            [(mask, _)] => self.first_filed(key, mask).map(|id| (id, 0)),
            _ => self.oldest_filed(key),
        };
        match found {
            Some((id, mask)) => self.take_filed(id, mask),
            None => self.search_list(key),
        }
    }

    #[inline(never)]
    fn search_list(&mut self, key: Key) -> Option<T> {
        let mut id = self.listed.head;
        for _ in 0..=SHORT_WALK {
            let entry = self.arena.get(id as usize)?;
            if entry.pattern.accepts(key) {
                return self.take_listed(id);
            }
            id = entry.link.next;
        }
        id = self.file_until_match(key);
        // Only if filing has paused is there further to go.
        while !self.arena.get(id as usize)?.pattern.accepts(key) {
            id = self.arena[id as usize].link.next;
        }
        self.take_listed(id)
    }

    /// The oldest that accepts `key` in the chain for this mask. It may have another mask.
    #[inline(always)]
    fn first_filed(&self, key: Key, mask: Key) -> Option<u32> {
        let mut id = self.filed.head(Pattern { key, mask }.hash());
        loop {
            let entry = self.arena.get(id as usize)?;
            if entry.pattern.accepts(key) {
                return Some(id);
            }
            id = entry.link.next;
        }
    }

    /// The oldest entry on file that accepts `key`, and its mask's position in `masks`.
    #[inline(never)]
    fn oldest_filed(&self, key: Key) -> Option<(u32, usize)> {
        let in_use = self.masks.iter().filter(|&&(_, count)| count > 0);
        let id = in_use
            .filter_map(|&(mask, _)| self.first_filed(key, mask))
            .min_by_key(|&id| self.arena[id as usize].number)?;
        Some((id, self.arena[id as usize].mask?.into()))
    }

    /// Files entries from the head of the list until one accepts `key`. Returns the new head.
    fn file_until_match(&mut self, key: Key) -> u32 {
        let (mut id, mut at) = (self.listed.head, 0);
        let arena = &mut *self.arena;
        while let Some(entry) = arena.get_mut(id as usize)
            && !entry.pattern.accepts(key)
        {
            let mask = entry.pattern.mask;
            if self.masks.get(at).is_none_or(|known| known.0 != mask) {
                let Some(place) = place_for(&mut self.masks, mask) else {
                    break;
                };
                at = place;
            }
            self.masks[at].1 += 1;
            let (next, hash) = (entry.link.next, entry.pattern.hash());
            (entry.mask, entry.hash) = (Some(at as u8), hash);
            self.filed
                .insert(arena, id, hash, |arena, id| arena[id as usize].hash);
            id = next;
        }
        let filed = Link {
            previous: NONE,
            next: id,
        };
        self.listed.unlink(arena, filed);
        id
    }

    #[inline(always)]
    fn take_listed(&mut self, id: u32) -> Option<T> {
        let entry = &mut self.arena[id as usize];
        let (link, value) = (entry.link, entry.value.take());
        self.arena.vacate(id);
        self.listed.unlink(&mut self.arena, link);
        value
    }

    #[inline(always)]
    fn take_filed(&mut self, id: u32, mask: usize) -> Option<T> {
        let entry = &mut self.arena[id as usize];
        let (link, hash, value) = (entry.link, entry.hash, entry.value.take());
        self.filed.remove(&mut self.arena, link, hash);
        self.arena.vacate(id);
        self.masks[mask].1 -= 1;
        if self.masks[mask].1 == 0 {
            self.drop_unused_masks();
        }
        value
    }

    #[cold]
    fn drop_unused_masks(&mut self) {
        while self.masks.pop_if(|&mut (_, count)| count == 0).is_some() {}
        self.arena.tidy_if_empty();
    }
}

/// `None` if too many masks are in use.
#[cold]
fn place_for(masks: &mut Vec<(Key, usize)>, mask: Key) -> Option<usize> {
    let known = masks.iter().position(|known| known.0 == mask);
    let unused = || masks.iter().position(|known| known.1 == 0);
    let at = known.or_else(unused).unwrap_or(masks.len());
    match masks.get_mut(at) {
        Some(known) => known.0 = mask,
        None if at < MOST_MASKS => masks.push((mask, 0)),
        None => return None,
    }
    Some(at)
}

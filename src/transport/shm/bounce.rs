//! Buffers that go back and forth with the payload: whoever has read one may write it next.
//!
//! A line that has just been read from another core is the quickest to write, so a reply does best
//! in the buffer that the request came in. A sender that holds none uses its staging area, so
//! traffic in one direction merely moves them all to one end.

use super::layout::{BOUNCE_BUFFERS, FRAGMENT_LEN};

const MOST_HELD: usize = 32;

/// One bounce buffer, named by where it lies.
#[derive(Clone, Copy)]
pub struct Bounce {
    pub offset: u32,
    /// Whether it lies in our own segment, or in the peer's.
    pub is_ours: bool,
}

/// The offsets of our buffers that no link has been given.
pub fn all() -> Vec<u32> {
    let offsets = (0..BOUNCE_BUFFERS).map(|index| (index * FRAGMENT_LEN) as u32);
    offsets.rev().collect()
}

/// The bounce buffers at one end of one link.
#[derive(Default)]
pub struct LinkBounces {
    /// The one read last is the warmest, and is on top.
    held: Vec<Bounce>,
    /// Ours that this link has, until its peer has gone.
    pub given: Vec<u32>,
}

impl LinkBounces {
    /// Takes one to write in, giving the link another from `spare` while it has fewer than `most`.
    #[inline]
    pub fn take(&mut self, spare: &mut Vec<u32>, most: usize) -> Option<Bounce> {
        self.held.pop().or_else(|| {
            let offset = spare.pop_if(|_| self.given.len() < most)?;
            self.given.push(offset);
            let is_ours = true;
            Some(Bounce { offset, is_ours })
        })
    }

    /// Call once its payload has been read.
    #[inline]
    pub fn keep(&mut self, bounce: Bounce) {
        let offset = bounce.offset as usize;
        let is_whole =
            offset.is_multiple_of(FRAGMENT_LEN) && offset < BOUNCE_BUFFERS * FRAGMENT_LEN;
        if is_whole && self.held.len() < MOST_HELD {
            self.held.push(bounce);
        }
    }
}

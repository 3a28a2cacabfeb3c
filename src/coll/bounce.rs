//! Buffers that go back and forth with the posts: whoever has read one may write it next.
//!
//! A line that has just been read from another core is the quickest to write, so an answer does
//! best in the buffer that the question came in. A writer that holds none uses its ring.

use std::cell::{Cell, RefCell};

use super::board::{BOUNCE_BUFFERS, Place};

/// One that would make more is forgotten, as are those of a partner that has gone.
const MOST_HELD: usize = 64;

/// Bounces are the buffers that this process may write, on its own board or on a partner's.
#[derive(Default)]
pub struct Bounces {
    /// Each with the partner that it is shared with. The one read last is the warmest, and is last.
    held: RefCell<Vec<(u64, Place)>>,
    /// How many of our own have ever been handed to a partner.
    given: Cell<usize>,
}

impl Bounces {
    /// A buffer for a post that only this partner will read.
    #[inline]
    pub fn take(&self, partner: u64) -> Option<Place> {
        let mut held = self.held.borrow_mut();
        if let Some(at) = held.iter().rposition(|&(other, _)| other == partner) {
            return Some(held.remove(at).1);
        }
        let fresh = self.given.get();
        (fresh < BOUNCE_BUFFERS).then(|| {
            self.given.set(fresh + 1);
            Place::writers_bounce(fresh)
        })
    }

    /// Call once the partner's post in that buffer has been read.
    #[inline]
    pub fn keep(&self, partner: u64, place: Place) {
        let mut held = self.held.borrow_mut();
        if held.len() == MOST_HELD {
            held.remove(0);
        }
        held.push((partner, place.reversed()));
    }
}

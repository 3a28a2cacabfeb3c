//! Buffers that go back and forth with the payload: whoever has read one may write it next.
//!
//! A line that has just been read from another core is the quickest to write, so a reply does best
//! in the buffer that the request came in. A sender that holds no bounce buffer uses its staging area,
//! so traffic in one direction merely moves them all to one end.

use std::ptr::NonNull;

use super::ring::Body;
use super::segment::Layout;
use super::{LinkId, Shm, cell};
use crate::copy;
use crate::engine::Header;

pub const BOUNCE_LEN: usize = 32 << 10;
/// In one segment. Each stays with the first link that needs it, until that peer has gone.
pub const BOUNCE_BUFFERS: usize = 128;
/// What each end gives a link. Any more would have left the cache before the reply.
const MOST_GIVEN: usize = 16;

/// Less than this is as quick through the staging area, which holds more of it.
pub fn shortest(is_oversubscribed: bool) -> usize {
    match (is_oversubscribed, copy::is_amd()) {
        (true, _) => usize::MAX,
        (false, true) => 1 << 10,
        (false, false) => 8 << 10,
    }
}

#[derive(Clone, Copy)]
pub struct Bounce {
    pub index: u8,
    /// Whether it lies in our own segment, or in the peer's.
    pub is_ours: bool,
}

/// One end of one link.
#[derive(Default)]
pub struct Dock {
    /// The one read last is the warmest, and is on top.
    held: Vec<Bounce>,
    pub given: Vec<u8>,
}

impl Bounce {
    /// `None` if there is no such bounce buffer, or it is too short.
    #[inline]
    pub fn span(self, ours: &Layout, theirs: &Layout, len: usize) -> Option<NonNull<[u8]>> {
        let home = if self.is_ours { ours } else { theirs };
        let start = NonNull::new(home.bounce_buffers.get(usize::from(self.index))?.get())?;
        (len <= BOUNCE_LEN).then(|| NonNull::slice_from_raw_parts(start.cast(), len))
    }
}

impl Dock {
    /// Call once its payload has been read.
    #[inline]
    pub fn keep(&mut self, bounce: Bounce) {
        if self.held.len() < 2 * MOST_GIVEN {
            self.held.push(bounce);
        }
    }
}

impl Shm {
    /// Whether `len` bytes should go by `send_by_bounce`.
    #[inline(always)]
    pub(super) fn has_bounce(&mut self, id: LinkId, len: usize) -> bool {
        len >= self.shortest_bounced && self.find_bounce(id).is_some()
    }

    #[inline(never)]
    fn find_bounce(&mut self, id: LinkId) -> Option<()> {
        let link = self.links[id.index()].as_mut()?;
        let dock = &mut link.dock;
        link.outlet.has_fast_box().then_some(())?;
        if dock.held.is_empty() && dock.given.len() < MOST_GIVEN {
            let index = self.free_bounce_buffers.pop()?;
            dock.given.push(index);
            dock.held.reserve(2 * MOST_GIVEN);
            dock.held.push(Bounce {
                index,
                is_ours: true,
            });
        }
        (!dock.held.is_empty()).then_some(())
    }

    /// `None` if the fast box is full.
    #[inline(never)]
    pub(super) fn send_by_bounce(
        &mut self,
        id: LinkId,
        header: Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Option<()> {
        let link = self.links[id.index()].as_mut()?;
        let &bounce = link.dock.held.last()?;
        let mut space = bounce.span(self.segment.layout(), link.segment.layout(), len)?;
        let write = |body: &mut Body| {
            // SAFETY: the peer leaves a bounce buffer alone from sending it until it comes back.
            let len = fill(unsafe { space.as_mut() });
            cell::bounced(body, header, bounce, len)
        };
        link.write(self.worker, &mut self.is_suspicious, write)?;
        link.dock.held.pop().map(drop)
    }
}

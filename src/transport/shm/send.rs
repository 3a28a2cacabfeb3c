//! Writing records into a peer's rings.

use std::ptr::NonNull;
use std::sync::atomic::Ordering;

use super::cell::{self, INLINE, JOIN_FAST_BOX, LEAVE_FAST_BOX};
use super::distance::Distance;
use super::ring::{Body, FastBoxWriter};
use super::segment::{FastBox, Layout};
use super::staging::{Mark, Pins};
use super::{Link, LinkId, Shm};
use crate::copy::{self, copy, copy_past_cache, prefetch};
use crate::engine::Header;
use crate::transport::WorkerId;

/// A fast box unused for this many rounds of upkeep goes back to its owner.
const IDLE_ROUNDS: u32 = 10;

/// From this length, payload for a distant core goes through memory.
const THROUGH_MEMORY: usize = 4 << 10;
/// Up to this length, a send starts fetching the staging that the next one will need.
const WARMED: usize = 4 << 10;

/// Our way into one peer's segment.
#[derive(Default)]
pub struct Outlet {
    fast_box: Option<OwnFastBox>,
    /// The peer's number for us, once it has mapped us.
    name: Option<u16>,
    pins: Pins,
    distance: Distance,
    /// The fast box's position at the last upkeep, and for how many rounds it has stood there.
    idle: (u64, u32),
}

/// The fast box that the peer has granted us.
struct OwnFastBox {
    ring: NonNull<FastBox>,
    writer: FastBoxWriter,
}

impl OwnFastBox {
    #[inline(always)]
    fn ring(&self) -> &FastBox {
        // SAFETY: it lies in the segment of the link that holds this, and keeps that mapped.
        unsafe { self.ring.as_ref() }
    }

    /// Returns the position after the record, or `None` if full.
    #[inline(always)]
    fn write(&mut self, fill: impl FnOnce(&mut Body) -> u64) -> Option<u64> {
        // SAFETY: as above.
        let is_written = self.writer.write(unsafe { self.ring.as_ref() }, fill);
        is_written.then(|| self.writer.position())
    }
}

impl Shm {
    /// The common case alone: a fast box with room.
    #[inline(always)]
    pub fn inject(&mut self, id: LinkId, header: Header, bytes: &[u8]) -> Option<()> {
        let (len, mut offset) = (bytes.len(), 0);
        if len > INLINE {
            if self.has_bounce(id, len) {
                return self.send_by_bounce(id, header, len, |space| {
                    copy(space, bytes);
                    len
                });
            }
            offset = self
                .peek_staging(id, len)
                .or_else(|| self.make_room(id, len))?;
        }
        let link = self.links.get_mut(id.index())?.as_mut()?;
        if link.has_helper | link.segment.layout().liveness.has_stopped() {
            return None;
        }
        let fast_box = link.outlet.fast_box.as_mut()?;
        if len <= INLINE {
            fast_box.write(
                #[inline(always)]
                move |body| {
                    copy(&mut body.payload[..len], bytes);
                    cell::inline(body, header, len)
                },
            )?;
        } else {
            let mut space = self.segment.staging().span(offset as u32, len as u32)?;
            let through_memory = len >= THROUGH_MEMORY && link.outlet.distance.is_far();
            let position = fast_box.write(
                #[inline(always)]
                move |body| {
                    // SAFETY: no unread record lies in this part of our own staging area.
                    let space = unsafe { space.as_mut() };
                    if through_memory {
                        copy_past_cache(space, bytes)
                    } else {
                        copy(space, bytes)
                    }
                    cell::staged(body, header, offset, len)
                },
            )?;
            link.outlet.pins.last_record = Some(Mark::FastBox(position));
            self.staging.advance(len);
            if len <= WARMED && !through_memory {
                // The next message is likely to be as long, and will go just behind this one.
                let next = space
                    .cast::<u8>()
                    .as_ptr()
                    .wrapping_add(len.next_multiple_of(64));
                (0..len)
                    .step_by(64)
                    .for_each(|at| prefetch::to_write(next.wrapping_add(at)));
            }
        }
        // Not the very next cell, which the reader is watching.
        prefetch::to_write(fast_box.ring().address(fast_box.writer.position() + 1));
        Some(())
    }

    /// As `Wire::send`, but returns whether it was sent.
    #[inline(always)]
    pub fn send(
        &mut self,
        id: LinkId,
        header: Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> bool {
        if len > INLINE {
            return self.send_staged(id, header, len, fill);
        }
        let Some(link) = &mut self.links[id.index()] else {
            return false;
        };
        let write = |body: &mut Body| {
            let len = fill(&mut body.payload[..len]);
            cell::inline(body, header, len)
        };
        link.write(self.worker, &mut self.is_suspicious, write)
            .is_some()
    }

    #[inline(never)]
    fn send_staged(
        &mut self,
        id: LinkId,
        header: Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> bool {
        if self.has_bounce(id, len) {
            return self.send_by_bounce(id, header, len, fill).is_some();
        }
        let offset = self
            .peek_staging(id, len)
            .or_else(|| self.make_room(id, len));
        let (Some(offset), Some(link)) = (offset, &mut self.links[id.index()]) else {
            return false;
        };
        let Some(mut space) = self.segment.staging().span(offset as u32, len as u32) else {
            return false;
        };
        let write = |body: &mut Body| {
            // SAFETY: no unread record lies in this part of our own staging area.
            let len = fill(unsafe { space.as_mut() });
            cell::staged(body, header, offset, len)
        };
        let Some(mark) = link.write(self.worker, &mut self.is_suspicious, write) else {
            return false;
        };
        link.outlet.pins.last_record = Some(mark);
        self.staging.advance(len);
        true
    }

    #[inline(always)]
    fn peek_staging(&self, id: LinkId, len: usize) -> Option<usize> {
        self.staging
            .peek(&self.links[id.index()].as_ref()?.outlet.pins, len)
    }

    /// Looks at the peers' positions only when it must, as each look costs a cache miss.
    #[cold]
    fn make_room(&mut self, id: LinkId, len: usize) -> Option<usize> {
        let pins = &mut self.links[id.index()].as_mut()?.outlet.pins;
        if !self.staging.make_room(pins, len, false) {
            self.links[id.index()].as_mut()?.measure_distance();
            for link in self
                .links
                .iter_mut()
                .flatten()
                .filter(|link| !link.outlet.pins.is_empty())
            {
                link.reclaim(&mut self.staging);
            }
            let link = self.links[id.index()].as_mut()?;
            self.is_suspicious |= link.segment.layout().liveness.has_stopped();
            self.staging.make_room(&mut link.outlet.pins, len, true);
        }
        self.peek_staging(id, len)
    }

    pub(super) fn leave_idle_fast_boxes(&mut self) {
        for link in self.links.iter_mut().flatten() {
            link.leave_if_idle(&mut self.staging);
        }
    }
}

impl Link {
    #[inline(always)]
    pub(super) fn write(
        &mut self,
        us: WorkerId,
        is_suspicious: &mut bool,
        fill: impl FnOnce(&mut Body) -> u64,
    ) -> Option<Mark> {
        let theirs = self.segment.layout();
        if theirs.liveness.has_stopped() {
            *is_suspicious = true;
            return None;
        }
        let mark = match &mut self.outlet.fast_box {
            Some(fast_box) => Mark::FastBox(fast_box.write(fill)?),
            None => self.outlet.write_to_inbox(theirs, us, fill)?,
        };
        if self.has_helper {
            theirs.doorbell.ring();
        }
        Some(mark)
    }

    fn measure_distance(&mut self) {
        if let Some(fast_box) = self.outlet.fast_box.as_ref().filter(|_| copy::is_amd()) {
            fast_box.ring().touch_page();
            self.outlet.distance.sample(|| fast_box.ring().consumed());
        }
    }

    fn reclaim(&mut self, staging: &mut super::Staging) {
        let fast_box =
            (self.outlet.fast_box.as_ref()).map_or(0, |fast_box| fast_box.ring().consumed());
        self.outlet.distance.note(fast_box);
        staging.reclaim(&mut self.outlet.pins, |mark| match mark {
            Mark::FastBox(position) => position <= fast_box,
            Mark::Inbox(position) => position <= self.segment.layout().inbox.consumed(),
        });
    }

    pub(super) fn unpin_all(&mut self, staging: &mut super::Staging) {
        staging.reclaim(&mut self.outlet.pins, |_| true);
    }

    fn leave_if_idle(&mut self, staging: &mut super::Staging) -> Option<()> {
        let name = self.outlet.name?;
        if self.segment.layout().known[usize::from(name)]
            .fast_box
            .load(Ordering::Relaxed)
            == 0
        {
            return None;
        }
        let fast_box = self.outlet.fast_box.as_ref();
        let position = fast_box.map_or(0, |fast_box| fast_box.writer.position());
        let is_drained = fast_box.is_none_or(|fast_box| fast_box.ring().consumed() == position);
        let (last, rounds) = self.outlet.idle;
        self.outlet.idle = (
            position,
            if position == last {
                rounds.saturating_add(1)
            } else {
                0
            },
        );
        if self.outlet.idle.1 < IDLE_ROUNDS || !is_drained {
            return None;
        }
        // Marks in the fast box would mean nothing afterwards.
        self.reclaim(staging);
        let theirs = self.segment.layout();
        self.outlet.pins.is_empty().then_some(())?;
        theirs.inbox.write(name, |body| {
            theirs.known[usize::from(name)]
                .fast_box
                .store(0, Ordering::Relaxed);
            cell::inline(
                body,
                Header {
                    kind: LEAVE_FAST_BOX,
                    ..Header::default()
                },
                0,
            )
        })?;
        (self.outlet.fast_box, self.outlet.idle) = (None, (0, 0));
        Some(())
    }
}

impl Outlet {
    pub fn has_fast_box(&self) -> bool {
        self.fast_box.is_some()
    }

    #[inline(never)]
    fn write_to_inbox(
        &mut self,
        theirs: &Layout,
        us: WorkerId,
        fill: impl FnOnce(&mut Body) -> u64,
    ) -> Option<Mark> {
        if self.name.is_none() {
            let workers = theirs
                .known
                .iter()
                .map(|known| known.worker.load(Ordering::Acquire));
            let found = workers
                .take_while(|&worker| worker != 0)
                .position(|worker| worker == us.0);
            self.name = found.map(|index| index as u16);
        }
        let name = self.name?;
        let position = theirs.inbox.write(name, fill)?;
        self.join_fast_box(theirs, name);
        Some(Mark::Inbox(position + 1))
    }

    /// The marker goes through the inbox, so the reader turns to the fast box in the right order.
    fn join_fast_box(&mut self, theirs: &Layout, name: u16) -> Option<()> {
        let granted = theirs.known[usize::from(name)]
            .fast_box
            .load(Ordering::Acquire);
        let fast_box = theirs.fast_boxes.get(granted.checked_sub(1)? as usize)?;
        let marker = Header {
            kind: JOIN_FAST_BOX,
            ..Header::default()
        };
        theirs
            .inbox
            .write(name, |body| cell::inline(body, marker, 0))?;
        // SAFETY: its owner grants a fast box to one peer at a time, and only when it is drained.
        let writer = unsafe { FastBoxWriter::new(fast_box) };
        self.fast_box = Some(OwnFastBox {
            ring: fast_box.into(),
            writer,
        });
        Some(())
    }
}

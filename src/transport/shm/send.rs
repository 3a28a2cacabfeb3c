//! Writing records into a peer's ring, and placing their payload.

use std::ptr::NonNull;
use std::sync::atomic::Ordering;

use super::cell::{self, Area, INLINE};
use super::layout::Head;
use super::link::Outlet;
use super::ring::Body;
use super::{LinkId, Shm};
use crate::engine::{Header, Injection};
use crate::sys::copy::{Stores, prefetch};

/// From this length, payload for a distant core goes through memory.
const THROUGH_MEMORY: usize = 4 << 10;
/// Up to this length, a send starts fetching the staging that the next one will need.
const WARMED: usize = 4 << 10;

/// Room for one record's payload, which nobody else uses until the record has been read.
struct Place {
    area: Area,
    offset: u32,
    space: NonNull<[u8]>,
}

impl Shm {
    #[inline(always)]
    pub fn inject(&mut self, id: LinkId, header: Header, bytes: &[u8]) -> Injection {
        let is_sent = self.post(
            id.index(),
            bytes.len(),
            #[inline(always)]
            move |space, stores| {
                stores.copy(space, bytes);
                (header, bytes.len())
            },
        );
        is_sent.into()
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
        self.post(id.index(), len, move |space, _| (header, fill(space)))
    }

    /// Lends `len` bytes to `fill`, which returns the header and how many it wrote.
    #[inline(always)]
    pub(super) fn post(
        &mut self,
        id: usize,
        len: usize,
        fill: impl FnOnce(&mut [u8], Stores) -> (Header, usize),
    ) -> bool {
        let (outlet, theirs) = loop {
            if let Some(link) = self.links.get_mut(id)
                && !link.has_ended()
                && let Some(outlet) = &mut link.outlet
            {
                break (outlet, link.segment.head());
            }
            if !self.open_outlet(id) {
                return false;
            }
        };
        if !outlet.writer.has_room(&outlet.window.ring) {
            return false;
        }
        if len <= INLINE {
            outlet.publish(
                theirs,
                #[inline(always)]
                move |body| {
                    let (header, len) = fill(&mut body.payload[..len], Stores::Cached);
                    cell::inline(body, header, len)
                },
            );
            return true;
        }
        let (Some(mut place), Some(link)) = (self.place(id, len), self.links.get_mut(id)) else {
            return false;
        };
        let Some(outlet) = &mut link.outlet else {
            return false;
        };
        let is_staged = place.area == Area::Staging;
        let stores = match is_staged && len >= THROUGH_MEMORY && outlet.distance.is_far() {
            true => Stores::PastCache,
            false => Stores::Cached,
        };
        // SAFETY: the place is mapped, and no unread record lies in it.
        let (header, written) = fill(unsafe { place.space.as_mut() }, stores);
        outlet.publish(
            link.segment.head(),
            #[inline(always)]
            |body| cell::outside(body, header, place.area, place.offset, written),
        );
        if is_staged && len <= WARMED && stores == Stores::Cached {
            // The next message is likely to be as long, and will go just behind this one.
            let next = (place.space.cast::<u8>().as_ptr()).wrapping_add(len.next_multiple_of(64));
            (0..len)
                .step_by(64)
                .for_each(|at| prefetch::to_write(next.wrapping_add(at)));
        }
        true
    }

    /// Returns whether the link can now be written.
    #[cold]
    fn open_outlet(&mut self, id: usize) -> bool {
        let Some(link) = self.links.get_mut(id) else {
            return false;
        };
        link.find_window(self.worker, self.tuning.measures_distance);
        let (is_lost, is_open) = (
            link.has_ended() || link.fault.is_some(),
            link.outlet.is_some(),
        );
        if is_lost {
            self.suspect_departures();
        }
        is_open && !is_lost
    }

    /// Finds room for the payload of the link's next record, which must then be written.
    #[inline(always)]
    fn place(&mut self, id: usize, len: usize) -> Option<Place> {
        let link = self.links.get_mut(id)?;
        let outlet = link.outlet.as_mut()?;
        // Bounce buffers are few, and go to the busiest links.
        let (area, view, offset) = if len >= self.tuning.shortest_bounced
            && outlet.is_polled()
            && let Some(bounce) =
                (link.bounces).take(&mut self.spare_bounces, self.tuning.bounces_per_link)
        {
            let (area, home) = match bounce.is_ours {
                true => (Area::SenderBounce, &self.segment),
                false => (Area::ReceiverBounce, &link.segment),
            };
            (area, home.head().bounce_buffers.view(), bounce.offset)
        } else if let Some(offset) = self.staging.take(&outlet.entry, len) {
            outlet.staged_until = outlet.writer.position() + 1;
            (Area::Staging, self.segment.staging(), offset as u32)
        } else {
            return self.place_in_next_block_or_reserve(id, len);
        };
        let space = view.span(offset, len as u32)?;
        Some(Place {
            area,
            offset,
            space,
        })
    }

    #[cold]
    fn place_in_next_block_or_reserve(&mut self, id: usize, len: usize) -> Option<Place> {
        let entry = self.staging.make_room(id, len, &mut self.links);
        let outlet = self.links.get_mut(id)?.outlet.as_mut()?;
        let position = outlet.writer.position();
        let (area, view, offset) = match entry {
            Some(entry) => {
                (outlet.entry, outlet.staged_until) = (entry, position + 1);
                let offset = self.staging.take(&outlet.entry, len)?;
                (Area::Staging, self.segment.staging(), offset as u32)
            }
            None => {
                let consumed = outlet.look();
                let offset = outlet.reserve.take(len, position, consumed)?;
                (Area::Reserve, outlet.window.reserve.view(), offset as u32)
            }
        };
        let space = view.span(offset, len as u32)?;
        Some(Place {
            area,
            offset,
            space,
        })
    }
}

impl Outlet {
    #[inline(always)]
    fn is_polled(&self) -> bool {
        self.window.is_polled.load(Ordering::Relaxed) != 0
    }

    /// Writes a record, for which there must be room, and makes sure that its reader will see it.
    #[inline(always)]
    fn publish(&mut self, theirs: &Head, fill: impl FnOnce(&mut Body) -> u64) {
        self.writer.write(&self.window.ring, fill);
        // A stop between these loads and the store must not leave the record unannounced.
        crate::sys::sync::primitives::light_fence();
        if !self.is_polled() {
            theirs.attention.raise(self.name);
        }
        theirs.presence.waiters.ring_unfenced();
        prefetch::to_write(self.writer.ahead(&self.window.ring));
    }
}

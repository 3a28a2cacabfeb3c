//! Writing records into a peer's ring, and where their payload lies.

use std::ptr::NonNull;

use super::bounce::{self, Bounce};
use super::cell::{self, Area, INLINE, Payload};
use super::layout::Head;
use super::link::LocalLink;
use super::peers::Peers;
use super::ring::Body;
use super::staging::StagingArea;
use super::tuning::Tuning;
use crate::engine::Header;
use crate::sys::copy::{Stores, prefetch};

/// From this length, payload for a distant core goes through memory.
const THROUGH_MEMORY: usize = 4 << 10;
/// Up to this length, a send starts fetching the staging that the next one will need.
const WARMED: usize = 4 << 10;

/// The room in our segment for payload that does not fit its cell.
pub struct Payloads {
    staging: StagingArea,
    /// The offsets of our bounce buffers that no link has been given.
    spare_bounces: Vec<u32>,
    shortest_bounced: usize,
    bounces_per_link: usize,
}

/// Room for one record's payload, which nobody else uses until the record has been read.
struct PayloadRoom {
    area: Area,
    offset: u32,
    space: NonNull<[u8]>,
}

impl Payloads {
    pub fn new(tuning: &Tuning) -> Self {
        Self {
            staging: StagingArea::new(tuning.staging_len),
            spare_bounces: bounce::all(),
            shortest_bounced: tuning.shortest_bounced,
            bounces_per_link: tuning.bounces_per_link,
        }
    }

    /// Lends `len` bytes to `fill`, which returns the header and how many it wrote, and sends the
    /// record. Returns false, without calling `fill`, if there is no room.
    #[inline(always)]
    pub fn post(
        &mut self,
        peers: &mut Peers,
        id: usize,
        len: usize,
        fill: impl FnOnce(&mut [u8], Stores) -> (Header, usize),
    ) -> bool {
        let (end, theirs) = loop {
            if let Some(link) = peers.get_mut(id)
                && !link.has_ended()
                && let Some(end) = &mut link.send_end
            {
                break (end, link.segment.head());
            }
            if !peers.open_send_end(id) {
                return false;
            }
        };
        if !end.writer.has_room(&end.mailbox.ring) {
            return false;
        }
        if len <= INLINE {
            end.publish(
                theirs,
                #[inline(always)]
                move |body| {
                    let (header, len) = fill(&mut body.payload[..len], Stores::Cached);
                    cell::inline(body, header, len)
                },
            );
            return true;
        }
        let (Some(mut room), Some(link)) = (self.find_room(peers, id, len), peers.get_mut(id))
        else {
            return false;
        };
        let Some(end) = &mut link.send_end else {
            return false;
        };
        let is_staged = room.area == Area::Staging;
        let stores = match is_staged && len >= THROUGH_MEMORY && end.distance.is_far() {
            true => Stores::PastCache,
            false => Stores::Cached,
        };
        // SAFETY: the room is mapped, and no unread record lies in it.
        let (header, written) = fill(unsafe { room.space.as_mut() }, stores);
        end.publish(
            link.segment.head(),
            #[inline(always)]
            |body| cell::outside(body, header, room.area, room.offset, written),
        );
        if is_staged && len <= WARMED && stores == Stores::Cached {
            // The next message is likely to be as long, and will go just behind this one.
            let next = (room.space.cast::<u8>().as_ptr()).wrapping_add(len.next_multiple_of(64));
            (0..len)
                .step_by(64)
                .for_each(|at| prefetch::to_write(next.wrapping_add(at)));
        }
        true
    }

    /// Finds room for the payload of the link's next record, which must then be written.
    #[inline(always)]
    fn find_room(&mut self, peers: &mut Peers, id: usize, len: usize) -> Option<PayloadRoom> {
        let (link, ours) = peers.get_with_ours(id)?;
        let end = link.send_end.as_mut()?;
        // Bounce buffers are few, and go to the busiest links.
        let (area, view, offset) = if len >= self.shortest_bounced
            && end.is_polled()
            && let Some(bounce) =
                (link.bounces).take(&mut self.spare_bounces, self.bounces_per_link)
        {
            let (area, home) = match bounce.is_ours {
                true => (Area::SenderBounce, ours),
                false => (Area::ReceiverBounce, link.segment.head()),
            };
            (area, home.bounce_buffers.view(), bounce.offset)
        } else if let Some(offset) = self.staging.take(&end.turn, len) {
            end.staged_until = end.writer.position() + 1;
            (Area::Staging, peers.ours().staging(), offset as u32)
        } else {
            return self.find_room_in_next_block_or_reserve(peers, id, len);
        };
        let space = view.span(offset, len as u32)?;
        Some(PayloadRoom {
            area,
            offset,
            space,
        })
    }

    #[cold]
    fn find_room_in_next_block_or_reserve(
        &mut self,
        peers: &mut Peers,
        id: usize,
        len: usize,
    ) -> Option<PayloadRoom> {
        let turn = self.staging.make_room(id, len, peers);
        let end = peers.get_mut(id)?.send_end.as_mut()?;
        let position = end.writer.position();
        let (area, view, offset) = match turn {
            Some(turn) => {
                (end.turn, end.staged_until) = (turn, position + 1);
                let offset = self.staging.take(&end.turn, len)?;
                (Area::Staging, peers.ours().staging(), offset as u32)
            }
            None => {
                let consumed = end.look();
                let offset = end.reserve.take(len, position, consumed)?;
                (Area::Reserve, end.mailbox.reserve.view(), offset as u32)
            }
        };
        let space = view.span(offset, len as u32)?;
        Some(PayloadRoom {
            area,
            offset,
            space,
        })
    }

    /// Call when a link is retired, as its number may be used again.
    pub fn forget(&mut self, id: usize) {
        self.staging.forget(id);
    }

    /// Takes back bounce buffers that no peer can write any more.
    pub fn take_back(&mut self, bounce_buffers: Vec<u32>) {
        self.spare_bounces.extend(bounce_buffers);
    }
}

/// The payload of a record that is being read from `link`, which keeps its bounce buffer if it
/// came in one. `None` if the record is corrupt.
#[inline(always)]
pub fn locate<'a>(
    link: &'a mut LocalLink,
    ours: &'a Head,
    control: u64,
    body: &'a Body,
) -> Option<&'a [u8]> {
    let (area, offset, len) = match cell::payload(control, body) {
        Payload::Inline(bytes) => return Some(bytes),
        Payload::Outside { area, offset, len } => (area, offset, len),
        Payload::Corrupt => return None,
    };
    let view = match area {
        Area::Staging => link.segment.staging(),
        Area::Reserve => link.mailbox.reserve.view(),
        Area::SenderBounce => link.segment.head().bounce_buffers.view(),
        Area::ReceiverBounce => ours.bounce_buffers.view(),
    };
    if matches!(area, Area::SenderBounce | Area::ReceiverBounce) {
        let is_ours = area == Area::ReceiverBounce;
        link.bounces.keep(Bounce { offset, is_ours });
    }
    // SAFETY: the link keeps it mapped. Its sender leaves it alone until the cell is consumed, and
    // a bounce buffer until we send that back, which needs the link that is borrowed here.
    view.span(offset, len).map(|span| unsafe { span.as_ref() })
}

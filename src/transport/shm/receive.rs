//! Reading our own rings, and noticing peers that have gone.

use std::ptr::NonNull;
use std::sync::atomic::Ordering;

use super::cell::{self, INLINE, JOIN_FAST_BOX, LEAVE_FAST_BOX};
use super::ring::{Body, FastBoxReader};
use super::segment::{FastBox, Segment, StagingView};
use super::{Link, LinkId, Shm};
use crate::copy::prefetch;
use crate::engine::{Flow, Listener, Loss, PeerId};

/// Records read from one ring before the others, and the caller, get a turn.
const BATCH: usize = 64;

/// A sender gets a fast box after this many records, which spares those that only pass by.
const RECORDS_FOR_A_FAST_BOX: u32 = 8;

type Links = Vec<Option<Link>>;

/// A fast box in use. It is dropped before its link, whose staging area it points into.
pub struct Reader {
    fast_box: NonNull<FastBox>,
    position: FastBoxReader,
    staging: StagingView,
    peer: PeerId,
    link: LinkId,
}

impl Shm {
    /// Whether `poll` would find anything.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.readers.iter().any(Reader::is_ready) || self.has_other_work()
    }

    #[inline(always)]
    fn has_other_work(&self) -> bool {
        self.inbox.is_ready(&self.segment.layout().inbox)
            | self.is_suspicious
            | !self.copies.is_empty()
    }

    #[inline(always)]
    pub fn poll(&mut self, listener: &mut impl Listener) {
        for reader in &mut self.readers {
            reader.drain(&self.segment, &mut self.links, listener);
        }
        if self.has_other_work() {
            self.poll_the_rest(listener);
        }
    }

    #[inline(never)]
    fn poll_the_rest(&mut self, listener: &mut impl Listener) {
        for _ in 0..BATCH {
            if self.read_inbox(listener) != Some(Flow::Continue) {
                break;
            }
        }
        self.poll_copies(listener);
        if std::mem::take(&mut self.is_suspicious) {
            self.drop_departed(listener);
        }
    }

    /// Call a few times a second.
    pub fn upkeep(&mut self, listener: &mut impl Listener) {
        self.drop_departed(listener);
        self.leave_idle_fast_boxes();
    }

    #[inline(never)]
    fn read_inbox(&mut self, listener: &mut impl Listener) -> Option<Flow> {
        let (id, kind, flow) =
            self.inbox
                .read(&self.segment.layout().inbox, |writer, control, body| {
                    let Some(Some(link)) = self.links.get(usize::from(writer)) else {
                        return (LinkId(writer), None, Flow::Continue);
                    };
                    // SAFETY: the link keeps its peer's segment mapped.
                    let payload = unsafe { cell::payload(control, body, link.segment.staging()) };
                    let header = cell::header(control, body);
                    let flow = match payload {
                        Some(_) if header.kind >= JOIN_FAST_BOX => Flow::Continue,
                        Some(payload) => listener.record(link.peer, header, payload),
                        None => corrupt(link.peer, listener),
                    };
                    (LinkId(writer), payload.map(|_| header.kind), flow)
                })?;
        match kind {
            Some(JOIN_FAST_BOX) => _ = self.start_reading(id),
            Some(LEAVE_FAST_BOX) => self.free_fast_box(id),
            Some(_) => _ = self.grant_fast_box(id),
            None => {}
        }
        Some(flow)
    }

    fn grant_fast_box(&mut self, id: LinkId) -> Option<()> {
        let link = self.links[id.index()]
            .as_mut()
            .filter(|link| link.fast_box.is_none())?;
        link.inbox_records = link.inbox_records.saturating_add(1);
        if link.inbox_records >= RECORDS_FOR_A_FAST_BOX {
            let fast_box = self.free_fast_boxes.pop()?;
            link.fast_box = Some(fast_box);
            self.segment.layout().known[id.index()]
                .fast_box
                .store(u32::from(fast_box) + 1, Ordering::Release);
        }
        Some(())
    }

    fn start_reading(&mut self, id: LinkId) -> Option<()> {
        let link = self.links[id.index()].as_ref()?;
        let fast_box = &self.segment.layout().fast_boxes[usize::from(link.fast_box?)];
        self.readers.retain(|reader| reader.link.0 != id.0);
        self.readers.push(Reader {
            fast_box: fast_box.into(),
            // SAFETY: the fast box is this link's alone, and any earlier reader has just gone.
            position: unsafe { FastBoxReader::new(fast_box) },
            staging: link.segment.staging(),
            peer: link.peer,
            link: id,
        });
        Some(())
    }

    fn free_fast_box(&mut self, id: LinkId) {
        self.readers.retain(|reader| reader.link.0 != id.0);
        if let Some(link) = &mut self.links[id.index()] {
            link.inbox_records = 0;
            self.free_fast_boxes.extend(link.fast_box.take());
        }
    }

    /// Reports each peer that has gone, once all that it sent has been read.
    fn drop_departed(&mut self, listener: &mut impl Listener) {
        for id in (0..self.links.len()).map(|index| LinkId(index as u16)) {
            if has_departed(&self.links, id.0) && self.drain_departed(id, listener) {
                self.free_fast_box(id);
                self.fail_copies(id, listener);
                let Some(mut link) = self.links[id.index()].take() else {
                    continue;
                };
                link.unpin_all(&mut self.staging);
                self.free_bounce_buffers.append(&mut link.dock.given);
                let loss = match link.segment.layout().liveness.has_closed() {
                    true => Loss::Closed,
                    false => Loss::Failed("its process has died".into()),
                };
                listener.lost(link.peer, loss);
            }
        }
    }

    /// Returns false if a living writer's unfinished slot is in the way.
    fn drain_departed(&mut self, id: LinkId, listener: &mut impl Listener) -> bool {
        while self.inbox.holds_from(&self.segment.layout().inbox, id.0) {
            let is_dead = |writer| has_departed(&self.links, writer);
            if !self
                .inbox
                .skip_abandoned(&self.segment.layout().inbox, is_dead)
                && self.read_inbox(listener).is_none()
            {
                self.is_suspicious = true;
                return false;
            }
        }
        for reader in self
            .readers
            .iter_mut()
            .filter(|reader| reader.link.0 == id.0)
        {
            while reader.is_ready() {
                reader.drain_rarely(&self.segment, &mut self.links, listener);
            }
        }
        true
    }
}

fn has_departed(links: &Links, writer: u16) -> bool {
    let link = links.get(usize::from(writer)).and_then(Option::as_ref);
    link.is_some_and(|link| link.segment.layout().liveness.has_stopped())
}

impl Reader {
    #[inline(always)]
    fn is_ready(&self) -> bool {
        // SAFETY: the fast box lies in our own segment, which outlives every reader.
        self.position.is_ready(unsafe { self.fast_box.as_ref() })
    }

    #[cold]
    fn drain_rarely(&mut self, ours: &Segment, links: &mut Links, listener: &mut impl Listener) {
        self.drain(ours, links, listener);
    }

    #[inline(always)]
    fn drain(&mut self, ours: &Segment, links: &mut Links, listener: &mut impl Listener) {
        // SAFETY: the fast box lies in our own segment, which outlives every reader.
        let fast_box = unsafe { self.fast_box.as_ref() };
        let (peer, link, staging, mut count) = (self.peer, self.link, self.staging, 0);
        while let Some((flow, len)) = self.position.read(
            fast_box,
            #[inline(always)]
            |control, body| {
                // SAFETY: the link that keeps the staging area mapped outlives its reader.
                match unsafe { cell::payload(control, body, staging) } {
                    Some(payload) => {
                        let header = cell::header(control, body);
                        (listener.record(peer, header, payload), payload.len())
                    }
                    None => {
                        let flow = unload(control, body, ours, &mut links[link.index()], listener);
                        (flow.unwrap_or_else(|| corrupt(peer, listener)), 0)
                    }
                }
            },
        ) {
            count += 1;
            // The sender of a long message is waiting for the room.
            if len > 64 * INLINE {
                self.position.publish(fast_box);
            }
            if flow == Flow::Enough || count == BATCH {
                break;
            }
            prefetch::to_read(fast_box.address(self.position.position() + 1));
        }
        if count > 0 {
            self.position.publish(fast_box);
        }
    }
}

/// Delivers a record that came by bounce buffer. `None` if the cell names no such thing.
#[inline(never)]
fn unload(
    control: u64,
    body: &Body,
    ours: &Segment,
    link: &mut Option<Link>,
    listener: &mut impl Listener,
) -> Option<Flow> {
    let (link, (bounce, len)) = (link.as_mut()?, cell::bounce(control, body)?);
    let span = bounce.span(ours.layout(), link.segment.layout(), len)?;
    // SAFETY: both segments are mapped, and the bounce buffer is now ours until we send it back.
    let flow = listener.record(link.peer, cell::header(control, body), unsafe {
        span.as_ref()
    });
    link.dock.keep(bounce);
    Some(flow)
}

#[cold]
fn corrupt(peer: PeerId, listener: &mut impl Listener) -> Flow {
    let cause = "its shared memory is corrupt; check the program for stray writes";
    listener.lost(peer, Loss::Failed(cause.into()));
    Flow::Continue
}

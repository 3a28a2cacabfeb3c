//! Noticing peers that have gone, and taking back what they had.

use std::sync::atomic::Ordering;

use super::Shm;
use super::link::Link;
use crate::engine::{Listener, Loss, Moved};

impl Shm {
    /// Call a few times a second.
    pub fn upkeep(&mut self) {
        let is_lost = |link: &Link| link.has_ended() || link.fault.is_some();
        if self.links.0.iter().flatten().any(is_lost) {
            self.suspect_departures();
        }
        self.demote_idle();
        self.recycle();
    }

    pub(super) fn suspect_departures(&mut self) {
        (self.is_suspicious, self.has_chores) = (true, true);
    }

    /// Returns whether anything was read or reported.
    pub(super) fn drop_departed(&mut self, listener: &mut impl Listener) -> bool {
        let mut has_moved = false;
        for id in 0..self.links.0.len() {
            let link = self.links.get_mut(id);
            let Some(link) = link.filter(|link| link.has_ended() || link.fault.is_some()) else {
                continue;
            };
            if !std::mem::replace(&mut link.is_drained, true) {
                // The engine must get to act on the last records, which may finish a send, before
                // it hears of the loss. So that waits for the next poll.
                let has_ended = link.has_ended();
                while has_ended && self.drain_link(id, listener) {}
                (self.is_suspicious, has_moved) = (true, true);
                continue;
            }
            self.finish_transfers(id, listener);
            // A buffer that it may be writing is not returned before the whole process has gone.
            let is_free = |link: &mut Link| !link.withdraw() || link.process.is_gone();
            if let Some(link) = self.links.0[id].take_if(is_free) {
                self.retire(id, link, listener);
                has_moved = true;
            }
        }
        has_moved
    }

    fn retire(&mut self, id: usize, link: Link, listener: &mut impl Listener) {
        self.polled.retain(|inlet| inlet.link != id);
        self.staging.forget(id);
        let loss = match link.fault {
            Some(cause) => Loss::Failed(cause),
            None if link.segment.head().liveness.has_closed() => Loss::Closed,
            None => {
                listener.exited(link.peer);
                Loss::Failed("its process has died".into())
            }
        };
        let has_closed = loss == Loss::Closed;
        listener.lost(link.peer, loss);
        for incoming in link.incoming {
            self.inflow -= incoming.into.region.size();
            listener.bulk_received(incoming.id, Moved::Failed);
        }
        for outgoing in link.outgoing {
            listener.bulk_sent(outgoing.id, Moved::Failed);
        }
        let writer = (!has_closed).then_some(link.process);
        self.retired.push((id, writer, link.bounces.given));
        self.departed.push((link.peer, super::LinkId(id as u16)));
    }

    /// Frees the windows and bounce buffers that their last peers can no longer write.
    pub(super) fn recycle(&mut self) {
        self.retired.retain_mut(|(id, writer, bounces)| {
            let is_free = writer.as_ref().is_none_or(|process| process.is_gone())
                && self.file.clear_window(*id).is_ok();
            if is_free {
                self.segment.head().known[*id].store(0, Ordering::Relaxed);
                self.spare_bounces.append(bounces);
                self.spare_links.push(*id);
            }
            !is_free
        });
    }

    /// Stops peers from starting on any more of our buffers.
    pub fn withdraw(&mut self) {
        for link in self.links.0.iter().flatten() {
            link.withdraw();
        }
    }
}

impl Link {
    /// Returns whether the peer is in the middle of writing to one of our buffers.
    fn withdraw(&self) -> bool {
        self.incoming.iter().fold(false, |is_writing, incoming| {
            let claims = &self.window.claims[incoming.ticket.slot()];
            claims.withdraw();
            is_writing | claims.is_being_pushed()
        })
    }
}

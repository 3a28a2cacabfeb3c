//! Reading the rings in our own segment.
//!
//! Every poll reads the few busiest. The senders of all others raise attention, so a poll costs
//! the same however many ranks there are.

use std::sync::atomic::Ordering;

use super::cell::{self, Area, Payload};
use super::link::ReceiveEnd;
use super::peers::Peers;
use super::ring::Body;
use crate::engine::{Flow, Header, Listener};
use crate::sys::copy::prefetch;

/// Records read from one ring before the others, and the caller, get a turn.
const BATCH: usize = 64;
/// The sender of a longer payload may be waiting for its room.
const LONG: usize = 2560;

const MOST_POLLED: usize = 16;
/// A ring is polled after this many records, which spares those whose senders only pass by.
const RECORDS_TO_BE_POLLED: u64 = 8;
/// It stops being polled after this many rounds of upkeep without one.
const IDLE_ROUNDS: u32 = 5;

/// The rings that a poll must read. Short, plain records go straight to the listener. Each call
/// gives the others to `deliver`, with their link's number, and returns whether there were any.
#[derive(Default)]
pub struct Rings {
    /// Those that every poll reads.
    polled: Vec<ReceiveEnd>,
    /// Links that have raised attention, and are not yet drained.
    raised: Vec<usize>,
}

impl Rings {
    /// Whether a polled ring has a record.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.polled.iter().any(ReceiveEnd::is_ready)
    }

    pub fn has_raised(&self) -> bool {
        !self.raised.is_empty()
    }

    #[inline(always)]
    pub fn read_polled<L: Listener>(
        &mut self,
        listener: &mut L,
        mut deliver: impl FnMut(usize, u64, &Body, &mut L) -> Flow,
    ) -> bool {
        let mut has_moved = false;
        for end in &mut self.polled {
            has_moved |= drain(end, listener, Flow::Enough, &mut deliver);
        }
        has_moved
    }

    pub fn read_raised<L: Listener>(
        &mut self,
        peers: &mut Peers,
        listener: &mut L,
        mut deliver: impl FnMut(&mut Peers, usize, u64, &Body, &mut L) -> Flow,
    ) -> bool {
        let attention = &peers.ours().head().attention;
        if attention.is_raised() {
            attention.take(|id| self.raised.push(id));
        }
        let (mut raised, mut has_moved) = (std::mem::take(&mut self.raised), false);
        raised.retain(|&id| {
            has_moved |= self.read(peers, id, listener, &mut deliver);
            self.promote_if_busy(peers, id);
            let end = peers.get(id).and_then(|link| link.receive_end.as_ref());
            end.is_some_and(ReceiveEnd::is_ready)
        });
        raised.sort_unstable();
        raised.dedup();
        self.raised = raised;
        has_moved
    }

    /// Reads a batch from one link, polled or not. `deliver` must not retire that link.
    pub fn read<L: Listener>(
        &mut self,
        peers: &mut Peers,
        id: usize,
        listener: &mut L,
        deliver: &mut impl FnMut(&mut Peers, usize, u64, &Body, &mut L) -> Flow,
    ) -> bool {
        let mut unpolled = peers.get_mut(id).and_then(|link| link.receive_end.take());
        let end = (unpolled.as_mut()).or_else(|| self.polled.iter_mut().find(|it| it.link == id));
        let has_moved = end.is_some_and(|end| {
            drain(
                end,
                listener,
                Flow::Continue,
                &mut |id, control, body, to| deliver(peers, id, control, body, to),
            )
        });
        if let Some(link) = peers.get_mut(id) {
            link.receive_end = unpolled;
        }
        has_moved
    }

    fn promote_if_busy(&mut self, peers: &mut Peers, id: usize) {
        let is_busy =
            |end: &mut ReceiveEnd| end.reader.position() >= end.mark + RECORDS_TO_BE_POLLED;
        if self.polled.len() < MOST_POLLED
            && let Some(link) = peers.get_mut(id)
            && let Some(mut end) = link.receive_end.take_if(is_busy)
        {
            link.mailbox.is_polled.store(1, Ordering::Relaxed);
            (end.mark, end.idle_rounds) = (end.reader.position(), 0);
            self.polled.push(end);
        }
    }

    /// Stops polling quiet rings, which needs nothing of their senders.
    pub fn demote_idle(&mut self, peers: &mut Peers) {
        let is_over = |end: &mut ReceiveEnd| {
            let is_idle = std::mem::replace(&mut end.mark, end.reader.position()) == end.mark;
            end.idle_rounds = if is_idle { end.idle_rounds + 1 } else { 0 };
            let is_polled = u32::from(end.idle_rounds < IDLE_ROUNDS);
            if end.mailbox().is_polled.load(Ordering::Relaxed) != is_polled {
                end.mailbox().is_polled.store(is_polled, Ordering::Relaxed);
            }
            // A sender reads the flag without a fence, so we poll for one round after lowering it.
            end.idle_rounds > IDLE_ROUNDS && !end.is_ready()
        };
        for end in self.polled.extract_if(.., is_over) {
            if let Some(link) = peers.get_mut(end.link) {
                link.receive_end = Some(end);
            }
        }
    }

    /// Call before a link is retired.
    pub fn forget(&mut self, id: usize) {
        self.polled.retain(|end| end.link != id);
    }
}

/// With `Flow::Enough`, it stops when the listener says that.
#[inline(always)]
fn drain<L: Listener>(
    end: &mut ReceiveEnd,
    listener: &mut L,
    on: Flow,
    deliver: &mut impl FnMut(usize, u64, &Body, &mut L) -> Flow,
) -> bool {
    let (ring, mut count) = (&end.mailbox().ring, 0);
    while let Some((flow, is_long)) = end.reader.read(
        ring,
        #[inline(always)]
        |control, body| {
            let payload = match cell::payload(control, body) {
                Payload::Inline(bytes) => Some(bytes),
                Payload::Outside {
                    area: Area::Staging,
                    offset,
                    len,
                } if len as usize <= LONG => {
                    let span = end.staging.span(offset, len);
                    // SAFETY: it is mapped, and left alone until the cell is consumed.
                    span.map(|span| unsafe { span.as_ref() })
                }
                _ => None,
            };
            match payload.filter(|_| cell::is_plain(control)) {
                Some(payload) => {
                    let header = Header::plain(body.first, body.second);
                    (listener.record(end.peer, header, payload), false)
                }
                None => (deliver(end.link, control, body, listener), true),
            }
        },
    ) {
        count += 1;
        if is_long {
            end.reader.publish(ring);
        }
        if flow == Flow::Enough && on == Flow::Enough || count == BATCH {
            break;
        }
        prefetch::to_read(end.reader.ahead(ring));
    }
    if count > 0 {
        end.reader.publish(ring);
        let sender = end.sender();
        if sender.presence.waiters.is_armed() && sender.presence.has_backlog() {
            // It may be asleep for want of the room that we have just made.
            sender.presence.waiters.ring_unfenced();
        }
    }
    count > 0
}

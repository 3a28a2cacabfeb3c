//! Reading the rings in our own segment.
//!
//! Every poll reads the few busiest. The senders of all others raise attention, so a poll costs
//! the same however many ranks there are.

use std::sync::atomic::Ordering;

use super::Shm;
use super::bounce::Bounce;
use super::cell::{self, Area, FRAGMENT, Payload};
use super::layout::{Head, Window};
use super::link::{Inlet, Link};
use super::ring::Body;
use super::transfer::Ticket;
use crate::engine::{Flow, Header, Listener, Loss};
use crate::sys::copy::{Stores, prefetch};

/// Records read from one ring before the others, and the caller, get a turn.
const BATCH: usize = 64;
/// The sender of a longer payload may be waiting for its room.
const LONG: usize = 2560;

const MOST_POLLED: usize = 16;
/// A ring is polled after this many records, which spares those whose senders only pass by.
const RECORDS_TO_BE_POLLED: u64 = 8;
/// It stops being polled after this many rounds of upkeep without one.
const IDLE_ROUNDS: u32 = 5;

impl Shm {
    /// Whether `poll` could find anything.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.polled.iter().any(Inlet::is_ready) || self.has_other_work()
    }

    #[inline(always)]
    fn has_other_work(&self) -> bool {
        self.has_chores || self.segment.head().attention.is_raised()
    }

    /// Returns whether anything moved.
    #[inline(always)]
    pub fn poll(&mut self, listener: &mut impl Listener) -> bool {
        let mut has_moved = false;
        for inlet in &mut self.polled {
            has_moved |= inlet.drain(
                listener,
                Flow::Enough,
                #[inline(always)]
                |link, control, body, listener| {
                    self.odometer += 1;
                    let link = self.links.get_mut(link)?;
                    Some(link.deliver(self.segment.head(), self.stores, control, body, listener))
                },
            );
        }
        if self.has_other_work() {
            has_moved |= self.poll_the_rest(listener);
        }
        has_moved
    }

    #[inline(never)]
    fn poll_the_rest(&mut self, listener: &mut impl Listener) -> bool {
        let mut has_moved = false;
        let attention = &self.segment.head().attention;
        if attention.is_raised() {
            attention.take(|link| self.raised.push(link));
        }
        let mut raised = std::mem::take(&mut self.raised);
        raised.retain(|&link| {
            has_moved |= self.drain_link(link, listener);
            self.promote_if_busy(link);
            let inlet = self.links.get(link).and_then(|link| link.inlet.as_ref());
            inlet.is_some_and(Inlet::is_ready)
        });
        raised.sort_unstable();
        raised.dedup();
        self.raised = raised;
        has_moved |= self.move_transfers(listener);
        if std::mem::take(&mut self.is_suspicious) {
            has_moved |= self.drop_departed(listener);
        }
        self.has_chores = self.is_suspicious || !self.moving.is_empty() || !self.raised.is_empty();
        has_moved
    }

    /// Reads a batch from one link, polled or not. Returns whether there was anything.
    pub(super) fn drain_link(&mut self, id: usize, listener: &mut impl Listener) -> bool {
        let Some(link) = self.links.get_mut(id) else {
            return false;
        };
        let mut unpolled = link.inlet.take();
        let inlet = (unpolled.as_mut()).or_else(|| self.polled.iter_mut().find(|it| it.link == id));
        let has_moved = inlet.is_some_and(|inlet| {
            inlet.drain(listener, Flow::Continue, |_, control, body, listener| {
                self.odometer += 1;
                Some(link.deliver(self.segment.head(), self.stores, control, body, listener))
            })
        });
        link.inlet = unpolled;
        has_moved
    }

    fn promote_if_busy(&mut self, id: usize) {
        let is_busy =
            |inlet: &mut Inlet| inlet.reader.position() >= inlet.mark + RECORDS_TO_BE_POLLED;
        if self.polled.len() < MOST_POLLED
            && let Some(link) = self.links.get_mut(id)
            && let Some(mut inlet) = link.inlet.take_if(is_busy)
        {
            link.window.is_polled.store(1, Ordering::Relaxed);
            (inlet.mark, inlet.idle_rounds) = (inlet.reader.position(), 0);
            self.polled.push(inlet);
        }
    }

    /// Stops polling quiet rings, which needs nothing of their senders.
    pub(super) fn demote_idle(&mut self) {
        let is_over = |inlet: &mut Inlet| {
            let is_idle = std::mem::replace(&mut inlet.mark, inlet.reader.position()) == inlet.mark;
            inlet.idle_rounds = if is_idle { inlet.idle_rounds + 1 } else { 0 };
            let is_polled = u32::from(inlet.idle_rounds < IDLE_ROUNDS);
            if inlet.window().is_polled.load(Ordering::Relaxed) != is_polled {
                inlet.window().is_polled.store(is_polled, Ordering::Relaxed);
            }
            // A sender reads the flag without a fence, so we poll for one round after lowering it.
            inlet.idle_rounds > IDLE_ROUNDS && !inlet.is_ready()
        };
        for inlet in self.polled.extract_if(.., is_over) {
            if let Some(link) = self.links.get_mut(inlet.link) {
                link.inlet = Some(inlet);
            }
        }
    }
}

impl Inlet {
    #[inline(always)]
    fn window<'a>(&self) -> &'a Window {
        // SAFETY: its link keeps it mapped, and outlives the inlet and every call on that.
        unsafe { self.window.as_ref() }
    }

    #[inline(always)]
    fn sender<'a>(&self) -> &'a Head {
        // SAFETY: as above.
        unsafe { self.sender.as_ref() }
    }

    #[inline(always)]
    fn is_ready(&self) -> bool {
        self.reader.is_ready(&self.window().ring)
    }

    /// With `Flow::Enough`, it stops when the listener says that. All but short, plain records go
    /// to `deliver`, with their link's number.
    #[inline(always)]
    fn drain<L: Listener>(
        &mut self,
        listener: &mut L,
        on: Flow,
        mut deliver: impl FnMut(usize, u64, &Body, &mut L) -> Option<Flow>,
    ) -> bool {
        let (window, mut count) = (self.window(), 0);
        while let Some((flow, is_long)) = self.reader.read(
            &window.ring,
            #[inline(always)]
            |control, body| {
                let payload = match cell::payload(control, body) {
                    Payload::Inline(bytes) => Some(bytes),
                    Payload::Outside {
                        area: Area::Staging,
                        offset,
                        len,
                    } if len as usize <= LONG => {
                        let span = self.staging.span(offset, len);
                        // SAFETY: it is mapped, and left alone until the cell is consumed.
                        span.map(|span| unsafe { span.as_ref() })
                    }
                    _ => None,
                };
                match payload.filter(|_| cell::is_plain(control)) {
                    Some(payload) => {
                        let header = Header::plain(body.first, body.second);
                        (listener.record(self.peer, header, payload), false)
                    }
                    None => {
                        let flow = deliver(self.link, control, body, listener);
                        (flow.unwrap_or(Flow::Continue), true)
                    }
                }
            },
        ) {
            count += 1;
            if is_long {
                self.reader.publish(&window.ring);
            }
            if flow == Flow::Enough && on == Flow::Enough || count == BATCH {
                break;
            }
            prefetch::to_read(self.reader.ahead(&window.ring));
        }
        if count > 0 {
            self.reader.publish(&window.ring);
            let sender = self.sender();
            if sender.presence.waiters.is_armed() && sender.presence.has_backlog() {
                // It may be asleep for want of the room that we have just made.
                sender.presence.waiters.ring_unfenced();
            }
        }
        count > 0
    }
}

impl Link {
    /// Delivers a record of any kind, wherever its payload is.
    #[inline(never)]
    fn deliver(
        &mut self,
        ours: &Head,
        stores: Stores,
        control: u64,
        body: &Body,
        listener: &mut impl Listener,
    ) -> Flow {
        let payload = match cell::payload(control, body) {
            Payload::Inline(bytes) => Some(bytes),
            Payload::Outside { area, offset, len } => {
                let view = match area {
                    Area::Staging => self.segment.staging(),
                    Area::Reserve => self.window.reserve.view(),
                    Area::SenderBounce => self.segment.head().bounce_buffers.view(),
                    Area::ReceiverBounce => ours.bounce_buffers.view(),
                };
                if matches!(area, Area::SenderBounce | Area::ReceiverBounce) {
                    let is_ours = area == Area::ReceiverBounce;
                    self.bounces.keep(Bounce { offset, is_ours });
                }
                // SAFETY: the link keeps it mapped. Its sender leaves it alone until the cell is
                // consumed, and a bounce buffer until we send that back, which no listener can.
                view.span(offset, len).map(|span| unsafe { span.as_ref() })
            }
            Payload::Corrupt => None,
        };
        let header = cell::header(control, body);
        ours.presence.beat();
        let flow = payload.and_then(|payload| match header.kind {
            FRAGMENT => {
                let ticket = Ticket(header.first);
                self.store_fragment(ticket, header.second, payload, stores)
            }
            _ => Some(listener.record(self.peer, header, payload)),
        });
        flow.unwrap_or_else(|| {
            let cause = "its shared memory is corrupt; check the program for stray writes";
            // The engine must take nothing that follows the record that is missing.
            listener.lost(self.peer, Loss::Failed(cause.into()));
            self.fault = Some(cause.into());
            Flow::Continue
        })
    }
}

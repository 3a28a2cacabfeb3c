//! The transports `psm2` and `psm`: records as eager messages into receives kept posted.

mod address;
mod arrivals;
mod bulk;
mod depth;
mod envelope;
mod library;
mod life;
mod link;
mod window;

use std::fmt::Display;
use std::mem;
use std::time::{Duration, Instant};

use slab::Slab;

use self::address::Address;
use self::arrivals::Arrivals;
use self::bulk::Transfer;
use self::depth::Depth;
use self::envelope::{Credit, PAYLOAD_AT};
use self::library::{Calls, Event, Finished, Queue};
pub use self::library::{Psm, Psm2};
pub use self::life::open;
use self::link::Links;
use super::{Contact, Frame, Network, Priority};
use crate::engine::{Flow, Handoff, Header, Injection, Limits, Listener, Loss, PeerId, TransferId};
use crate::region::Region;
use crate::transport::{Fault, WorkerId};

/// With its prefix, a fragment fits one slot of PSM2's shm device and one Omni-Path packet.
const FRAGMENT: usize = 8064;
/// About where the libraries themselves turn to rendezvous on the wire.
const EAGER: usize = 64 << 10;
/// Through PSM's small shm slots, 64 KiB took half as long again as records as it did in bulk.
const STAGED_EAGER: usize = 16 << 10;
/// The most requests that one poll takes, so that other transports get their turn.
const BATCH: usize = 128;
const SPARE_BUFFERS: usize = 64;

struct PsmNetwork<C: Calls> {
    queue: Queue<C, Note>,
    fabric: String,
    /// Boxed, as it is also the landmark that local peers try to read.
    worker: Box<WorkerId>,
    address: Address,
    connect_timeout: Duration,
    single_copy: bool,
    eager: usize,

    links: Links,
    arrivals: Arrivals,
    depth: Depth,

    /// The buffer that `reserve` lends.
    outgoing: Vec<u8>,
    spare: Vec<Vec<u8>>,
    held_records: usize,

    transfers: Slab<Transfer>,
    tickets: u64,
    /// News for the next listener.
    ended: Vec<usize>,
    losses: Vec<(PeerId, String)>,
}

/// What a request is for.
#[derive(Clone, Copy)]
enum Note {
    /// A record's peer and sequence number.
    Record(PeerId, u32),
    Credit(PeerId),
    /// A transfer's key, and the fragment's length.
    Fragment(usize, u32),
}

impl Note {
    fn transfer(&self) -> Option<usize> {
        match *self {
            Self::Fragment(key, _) => Some(key),
            _ => None,
        }
    }
}

impl<C: Calls> Network for PsmNetwork<C> {
    fn fabric(&self) -> &str {
        &self.fabric
    }

    fn priority(&self) -> Priority {
        Priority::Native
    }

    fn address(&self) -> Vec<u8> {
        self.address.encode(*self.worker)
    }

    fn limits(&self) -> Limits {
        Limits {
            short: FRAGMENT,
            fragment: FRAGMENT,
            eager: self.eager,
        }
    }

    fn connect(&mut self, contacts: &[Contact<'_>]) -> Result<(), (PeerId, Fault)> {
        self.add_links(contacts)
    }

    fn reserve(&mut self, peer: PeerId, len: usize) -> Option<&mut [u8]> {
        let has_room = self.links.live(peer)?.allowance.has_room();
        has_room.then(|| &mut self.outgoing[PAYLOAD_AT..PAYLOAD_AT + len])
    }

    fn commit(&mut self, peer: PeerId, header: Header, len: usize) -> Handoff {
        let Some(link) = self.links.live(peer) else {
            return Handoff::Pending;
        };
        let sequence = link.sequence;
        let frame = Frame {
            sender: *self.worker,
            sequence,
            header,
        };
        let (tag, span) = envelope::seal(frame, link.alias, &mut self.outgoing, len);
        link.sequence = sequence.wrapping_add(1);
        link.allowance.spend(Self::cost(span.len()));
        let (buffer, note) = (&mut self.outgoing, Note::Record(peer, sequence));
        // With credit, one slot of the shm device is free and is filled at once. On an adapter a
        // blocking send may wait for an acknowledgement.
        let sent = if link.is_local && span.len() <= C::GENERATION.shm_slot {
            let sent = self.queue.send_blocking(link.remote, tag, &buffer[span]);
            sent.map(|()| true)
        } else {
            self.queue.send(link.remote, tag, buffer, span, note)
        };
        match sent {
            Ok(true) => return Handoff::Inline,
            Ok(false) => {
                link.held.push(sequence);
                self.held_records += 1;
                self.replace_outgoing();
            }
            Err(error) => self.lose(peer, &error),
        }
        Handoff::Pending
    }

    fn inject(&mut self, peer: PeerId, header: Header, bytes: &[u8]) -> Injection {
        self.send_unprefixed(peer, bytes, |alias, sequence| {
            envelope::kind_tag(alias, sequence, header)
        })
        .is_some()
        .into()
    }

    fn inject_plain(&mut self, peer: PeerId, first: u64, second: u64, bytes: &[u8]) -> Injection {
        self.send_unprefixed(peer, bytes, |alias, sequence| {
            envelope::bare_tag(alias, sequence, first, second)
        })
        .is_some()
        .into()
    }

    fn receive_bulk(&mut self, peer: PeerId, transfer: TransferId, into: Region) -> Option<u64> {
        self.post_bulk(peer, transfer, into)
    }

    fn send_bulk(&mut self, peer: PeerId, transfer: TransferId, from: Region, ticket: u64) {
        self.queue_bulk(peer, transfer, from, ticket);
    }

    fn poll(&mut self, listener: &mut dyn Listener) -> bool {
        self.arrivals.intake.release(listener);
        let (mut found, mut is_in_run) = (false, false);
        for _ in 0..BATCH {
            // Posting waits for the end of a run, and so often until the program has its news.
            if !is_in_run && let Err(error) = self.queue.refill(self.depth.wanted()) {
                self.lose_all(&error);
            }
            let event = match is_in_run {
                true => self.queue.next_arrival(),
                false => self.queue.peek(),
            };
            let was_in_run =
                mem::replace(&mut is_in_run, matches!(event, Some(Event::Arrival(..))));
            found |= event.is_some();
            match event {
                Some(Event::Arrival(tag, bytes)) => {
                    let (links, slot) = (&mut self.links, C::GENERATION.shm_slot);
                    let flow = self.arrivals.accept(links, (tag, bytes), slot, listener);
                    self.depth.note_arrival();
                    if self.arrivals.owed.is_some() {
                        self.give_owed_credit();
                    }
                    if flow == Flow::Enough {
                        break;
                    }
                }
                Some(Event::Other) => self.finish(listener),
                None if was_in_run => {}
                None => {
                    self.depth.note_pause();
                    break;
                }
            }
        }
        if let Some(fault) = self.queue.endpoint().take_failure() {
            self.lose_all(&fault);
        }
        if !self.ended.is_empty() || !self.losses.is_empty() {
            self.report(listener);
            found = true;
        }
        found || self.is_busy()
    }

    fn close(self: Box<Self>, deadline: Instant) -> bool {
        self.drain_and_close(deadline)
    }
}

impl<C: Calls> PsmNetwork<C> {
    #[inline]
    fn cost(len: usize) -> u32 {
        window::cost(len, C::GENERATION.shm_slot)
    }

    fn is_busy(&self) -> bool {
        self.held_records > 0 || !self.transfers.is_empty()
    }

    /// Sends straight from the user's buffer. With credit, the shm device has room for it all.
    #[inline(always)]
    fn send_unprefixed(
        &mut self,
        peer: PeerId,
        bytes: &[u8],
        tag_of: impl FnOnce(u32, u32) -> Option<u64>,
    ) -> Option<()> {
        let link = self.links.live(peer)?;
        if !link.is_local || !link.allowance.has_room() || !link.held.is_empty() {
            return None;
        }
        let tag = tag_of(link.alias?, link.sequence)?;
        link.sequence = link.sequence.wrapping_add(1);
        link.allowance.spend(Self::cost(bytes.len()));
        let sent = self.queue.send_blocking(link.remote, tag, bytes);
        sent.map_err(|error| self.lose(peer, &error)).ok()
    }

    #[inline(never)]
    fn finish(&mut self, listener: &mut dyn Listener) {
        let Some(Finished { note, buffer, len }) = self.queue.take_finished() else {
            return tracing::debug!("dropped a message that did not arrive whole");
        };
        let succeeded = len.is_some();
        let peer = match note {
            Note::Fragment(key, wanted) => {
                self.fragment_finished(key, wanted, len);
                return self.report_bulk(listener);
            }
            Note::Record(peer, sequence) => {
                self.held_records -= 1;
                if succeeded
                    && let Some(link) = self.links.live(peer)
                    && let count @ 1.. = link.held.finish(sequence)
                {
                    listener.settled(peer, count);
                }
                peer
            }
            Note::Credit(peer) => peer,
        };
        if !succeeded {
            self.lose(peer, &"a send did not complete");
        }
        if self.spare.len() < SPARE_BUFFERS {
            self.spare.push(buffer);
        }
    }

    #[inline(never)]
    fn give_owed_credit(&mut self) {
        if let Some((peer, consumed)) = self.arrivals.owed.take() {
            self.give_credit(peer, consumed);
        }
    }

    fn give_credit(&mut self, peer: PeerId, consumed: u32) {
        let Some(link) = self.links.live(peer) else {
            return;
        };
        let credit = Credit {
            giver: *self.worker,
            alias: Some(peer.0),
            consumed,
        };
        let (buffer, note) = (&mut self.outgoing, Note::Credit(peer));
        let (tag, span) = credit.seal(buffer);
        match self.queue.send(link.remote, tag, buffer, span, note) {
            Ok(true) => {}
            Ok(false) => self.replace_outgoing(),
            Err(error) => self.lose(peer, &error),
        }
    }

    fn replace_outgoing(&mut self) {
        self.outgoing = self.spare.pop().unwrap_or_else(send_buffer);
    }

    #[cold]
    fn lose(&mut self, peer: PeerId, error: &dyn Display) {
        let Some(link) = self.links.live(peer) else {
            return;
        };
        link.is_lost = true;
        let outbox = mem::take(&mut link.outbox);
        self.fail_bulk(peer, outbox);
        let kind = C::GENERATION.kind;
        let text = format!("{kind} failed ({error}); check the peer's host and the fabric");
        self.losses.push((peer, text));
    }

    #[cold]
    fn lose_all(&mut self, error: &dyn Display) {
        for peer in self.arrivals.intake.peers().collect::<Vec<_>>() {
            self.lose(peer, error);
        }
    }

    #[cold]
    fn report(&mut self, listener: &mut dyn Listener) {
        for (peer, text) in self.losses.drain(..) {
            listener.lost(peer, Loss::Failed(text));
        }
        self.report_bulk(listener);
    }
}

fn send_buffer() -> Vec<u8> {
    vec![0; PAYLOAD_AT + FRAGMENT]
}

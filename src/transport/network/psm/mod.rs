//! The transports `psm2` and `psm`: records as eager messages into receives kept posted.

mod address;
mod bulk;
mod envelope;
mod life;
mod link;
mod window;

use std::collections::HashMap;
use std::fmt::Display;
use std::mem;
use std::time::{Duration, Instant};

use slab::Slab;

use self::address::Address;
use self::bulk::Transfer;
use self::envelope::{BULK, Credit, Envelope, PAYLOAD_AT};
pub use self::life::open;
use self::link::Links;
use self::window::Tally;
use super::{Contact, FRAME_LEN, Frame, Grade, Intake, Network};
use crate::engine::{Flow, Handoff, Header, Limits, Listener, Loss, PeerId, TransferId};
use crate::psm::{Calls, Error, Finished, Queue};
use crate::region::Region;
use crate::transport::{Fault, NodeId};

/// With its prefix, a piece fits one slot of PSM2's shm device and one Omni-Path packet.
const PIECE: usize = 8064;
/// About where the libraries themselves turn to rendezvous on the wire.
const EAGER: usize = 64 << 10;
/// Through PSM's small shm slots, 64 KiB took half as long again as records as it did in bulk.
const STAGED_EAGER: usize = 16 << 10;
/// PSM2 starts hashing its posted receives at 65, which slows every message.
const POSTED: usize = 48;
/// The most requests that one poll takes, so that other transports get their turn.
const BATCH: usize = 128;
const SPARE_BUFFERS: usize = 64;

struct PsmNetwork<C: Calls> {
    queue: Queue<C, Note>,
    fabric: String,
    /// Boxed, as it is also the landmark that local peers try to read.
    node: Box<NodeId>,
    address: Address,
    connect_timeout: Duration,
    single_copy: bool,
    eager: usize,

    links: Links,
    peers: HashMap<NodeId, PeerId>,
    /// What was received from peers before they were connected.
    strangers: HashMap<NodeId, Tally>,
    intake: Intake,

    /// The buffer that `reserve` lends.
    outgoing: Vec<u8>,
    spare: Vec<Vec<u8>>,
    /// Receive buffers to post again.
    emptied: Vec<Vec<u8>>,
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
    Arrival,
    /// A record's peer and sequence number.
    Record(PeerId, u32),
    Credit(PeerId),
    /// A transfer's key, and the piece's length.
    Piece(usize, u32),
}

impl Note {
    fn transfer(&self) -> Option<usize> {
        match *self {
            Self::Piece(key, _) => Some(key),
            _ => None,
        }
    }
}

impl<C: Calls> Network for PsmNetwork<C> {
    fn fabric(&self) -> &str {
        &self.fabric
    }

    fn grade(&self) -> Grade {
        Grade::Native
    }

    fn address(&self) -> Vec<u8> {
        self.address.encode(*self.node)
    }

    fn limits(&self) -> Limits {
        Limits {
            whole: PIECE,
            piece: PIECE,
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
            return Handoff::Held;
        };
        let sequence = link.sequence;
        let frame = Frame {
            sender: *self.node,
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
            Ok(true) => return Handoff::Gone,
            Ok(false) => {
                link.held.push(sequence);
                self.held_records += 1;
                self.replace_outgoing();
            }
            Err(error) => self.lose(peer, &error),
        }
        Handoff::Held
    }

    /// Sends straight from the user's buffer. With credit, the shm device has room for it all.
    fn express(&mut self, peer: PeerId, header: Header, bytes: &[u8]) -> Option<()> {
        let link = self.links.live(peer)?;
        if !link.is_local || !link.allowance.has_room() || !link.held.is_empty() {
            return None;
        }
        let frame = Frame {
            sender: *self.node,
            sequence: link.sequence,
            header,
        };
        let tag = envelope::bare_tag(frame, link.alias?)?;
        link.sequence = link.sequence.wrapping_add(1);
        link.allowance.spend(Self::cost(bytes.len()));
        let sent = self.queue.send_blocking(link.remote, tag, bytes);
        sent.map_err(|error| self.lose(peer, &error)).ok()
    }

    fn receive_bulk(&mut self, peer: PeerId, transfer: TransferId, into: Region) -> Option<u64> {
        self.post_bulk(peer, transfer, into)
    }

    fn send_bulk(&mut self, peer: PeerId, transfer: TransferId, from: Region, ticket: u64) {
        self.queue_bulk(peer, transfer, from, ticket);
    }

    fn poll(&mut self, listener: &mut dyn Listener) -> bool {
        self.intake.release(listener);
        let mut found = false;
        for _ in 0..BATCH {
            // Posting comes first so that the last record's news does not wait for it.
            if let Err(error) = self.post_receives() {
                self.lose_all(&error);
            }
            let Some(finished) = self.queue.peek() else {
                break;
            };
            found = true;
            if self.finish(finished, listener) == Flow::Enough {
                break;
            }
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

    #[inline(always)]
    fn post_receives(&mut self) -> Result<(), Error> {
        while let Some(buffer) = self.emptied.pop() {
            self.queue.receive(0, BULK, buffer, Note::Arrival)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn finish(&mut self, finished: Finished<Note>, listener: &mut dyn Listener) -> Flow {
        let succeeded = finished.succeeded();
        let peer = match finished.note {
            Note::Arrival => {
                let bytes = finished.buffer.get(..finished.len).filter(|_| succeeded);
                let flow = bytes.and_then(|bytes| self.arrive(finished.tag, bytes, listener));
                self.emptied.push(finished.buffer);
                return flow.unwrap_or_else(|| {
                    tracing::debug!(tag = finished.tag, "dropped a message from no live peer");
                    Flow::Continue
                });
            }
            Note::Piece(key, len) => {
                self.piece_finished(key, len, succeeded.then_some(finished.len));
                self.report_bulk(listener);
                return Flow::Continue;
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
            self.spare.push(finished.buffer);
        }
        Flow::Continue
    }

    /// `None` if the message is malformed, or its sender lost.
    #[inline(always)]
    fn arrive(&mut self, tag: u64, bytes: &[u8], listener: &mut dyn Listener) -> Option<Flow> {
        let cost = Self::cost(bytes.len());
        let (peer, sequence, header, payload) = match Envelope::open(tag, bytes)? {
            Envelope::Bare {
                alias,
                low_sequence,
                header,
            } => {
                let arrived = self.links.live(PeerId(alias))?.tally.records;
                let sequence = envelope::widen(low_sequence, arrived);
                (PeerId(alias), sequence, header, bytes)
            }
            Envelope::Brief {
                alias,
                sequence,
                header,
                payload,
            } => (PeerId(alias), sequence, header, payload),
            Envelope::Full(frame, payload) => match self.peers.get(&frame.sender) {
                Some(&peer) => (peer, frame.sequence, frame.header, payload),
                None => {
                    self.strangers
                        .entry(frame.sender)
                        .or_default()
                        .consume(cost);
                    return Some(self.intake.accept(frame, payload, listener));
                }
            },
            Envelope::Credit(credit) => {
                let link = self.links.live(*self.peers.get(&credit.giver)?)?;
                link.alias = credit.alias;
                link.allowance.renew(credit.consumed);
                return Some(Flow::Continue);
            }
        };
        let link = self.links.live(peer)?;
        let frame = Frame {
            sender: link.node,
            sequence,
            header,
        };
        link.tally.consume(cost);
        if let Some(consumed) = link.tally.due(self.address.window) {
            self.give_credit(peer, consumed);
        }
        Some(self.intake.accept(frame, payload, listener))
    }

    #[inline(never)]
    fn give_credit(&mut self, peer: PeerId, consumed: u32) {
        let Some(link) = self.links.live(peer) else {
            return;
        };
        let credit = Credit {
            giver: *self.node,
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
    fn lose_all(&mut self, error: &Error) {
        for peer in self.peers.values().copied().collect::<Vec<_>>() {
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
    vec![0; PAYLOAD_AT + PIECE]
}

fn receive_buffer() -> Vec<u8> {
    vec![0; FRAME_LEN + PIECE]
}

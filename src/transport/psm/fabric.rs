//! Sends, receives and polls through a matched queue.

mod connection;

use std::mem;
use std::time::Instant;

use self::connection::Connector;
use super::address::Address;
use super::depth::Depth;
use super::device::{CHUNK_ROOM, Device, SMALLEST_TRANSFER};
use super::envelope::{self, CHUNK, Credit, Name};
use super::library::{Calls, Event, Finished, Queue};
use super::link::Links;
use crate::engine::{Flow, Header, PeerId};
use crate::transport::network::Contact;
use crate::transport::network::{Abilities, Chunk, Events, Fabric, Injected, Refusal, Sent, Token};
use crate::transport::{Fault, WorkerId};

/// The most requests that one poll takes, so that other transports get their turn.
const BATCH: usize = 128;
/// The most packets that the library may be sending from our buffers. It has 4,096 descriptors
/// for all peers, and spins when they run out.
const MOST_PENDING: usize = 2048;

pub struct PsmFabric<C: Calls> {
    queue: Queue<C, Note>,
    abilities: Abilities,
    /// Boxed, as it is also the landmark that local peers try to read.
    worker: Box<WorkerId>,
    address: Address,
    adapter: Device,
    shm: Device,
    single_copy: bool,
    connector: Connector,
    links: Links,
    depth: Depth,
    pending: usize,
    /// Work for the next poll.
    cancelled: Vec<Token>,
    broken: Vec<(PeerId, Fault)>,
}

/// What a request is for.
#[derive(Clone, Copy)]
struct Note {
    token: Token,
    task: Task,
}

#[derive(Clone, Copy)]
enum Task {
    Packet,
    SendChunk { weight: usize },
    ReceiveChunk { len: usize },
}

impl<C: Calls> Fabric for PsmFabric<C> {
    fn abilities(&self) -> Abilities {
        self.abilities.clone()
    }

    fn address(&self) -> Vec<u8> {
        self.address.encode()
    }

    fn add_peers(&mut self, contacts: &[Contact<'_>]) -> Result<(), (PeerId, Fault)> {
        self.add_links(contacts)
    }

    /// Sends straight from the user's buffer. On an adapter the blocking call copies the packet and
    /// returns, whereas the other would wait for the peer's acknowledgement.
    #[inline(always)]
    fn inject(&mut self, to: PeerId, sequence: u32, header: Header, bytes: &[u8]) -> Injected {
        if !self.connector.is_busy()
            && self.links.has_bounce_buffers()
            && let Some(link) = self.links.get_mut(to)
            && link.pending == 0
            && bytes.len() <= link.device.eager
            && let Some(alias) = link.alias
            && let Some(tag) = envelope::record_tag(alias, sequence, header)
            && let Some(remote) = self.links.spend(to, bytes.len())
        {
            match self.queue.send_blocking(remote, tag, bytes) {
                Ok(()) => return Injected::Yes,
                Err(error) => self.break_link(to, &error),
            }
        }
        Injected::No
    }

    fn send(
        &mut self,
        to: PeerId,
        packet: &mut Vec<u8>,
        len: usize,
        token: Token,
    ) -> Result<Sent, Refusal> {
        let link = self.links.get(to).ok_or(Refusal::Again)?;
        let has_bounce_buffers = self.links.has_bounce_buffers();
        let may_block = has_bounce_buffers && len <= link.device.eager;
        if self.connector.is_busy() || (!may_block && self.pending >= MOST_PENDING) {
            return Err(Refusal::Again);
        }
        let remote = self.links.spend(to, len).ok_or(Refusal::Again)?;
        let tag = Name::of(*self.worker).packet_tag();
        let task = Task::Packet;
        let is_done = match may_block {
            true => (self.queue.send_blocking(remote, tag, &packet[..len])).map(|()| true),
            false => (self.queue).send(remote, tag, packet, len, Note { token, task }),
        };
        let is_done = is_done.map_err(|error| Refusal::Failed(Self::fault(&error)))?;
        if !has_bounce_buffers && let Some(creditor) = self.links.next_creditor() {
            self.give_credit(creditor, true);
        }
        match self.links.get_mut(to) {
            Some(link) if !is_done => {
                link.pending += 1;
                self.pending += 1;
                Ok(Sent::Pending)
            }
            _ => Ok(Sent::Done),
        }
    }

    fn chunk_len(&self, peer: PeerId, remaining: usize) -> usize {
        let device = self
            .links
            .get(peer)
            .map_or(&self.adapter, |link| &link.device);
        device.chunking.next_len(remaining)
    }

    fn post_chunk(&mut self, chunk: Chunk) -> Result<(), Refusal> {
        let (token, len) = (chunk.token, chunk.region.size());
        let is_small = matches!(token, Token::Chunk(.., 0)) && len < SMALLEST_TRANSFER;
        let link = self.links.get(chunk.peer);
        if is_small || self.connector.is_busy() || !link.is_some_and(|link| link.takes_chunks) {
            return Err(Refusal::CannotRegister);
        }
        let task = Task::ReceiveChunk { len };
        (self.queue)
            .receive_region(CHUNK | chunk.tag, chunk.region, Note { token, task })
            .map_err(|_| Refusal::CannotRegister)
    }

    fn send_chunk(&mut self, chunk: Chunk) -> Result<(), Refusal> {
        let link = self.links.get_mut(chunk.peer).ok_or(Refusal::Again)?;
        let weight = link.device.chunking.weight(chunk.region.size());
        let has_room = link.load + weight <= CHUNK_ROOM && !self.connector.is_busy();
        let remote = link.remote.filter(|_| has_room).ok_or(Refusal::Again)?;
        let (token, task) = (chunk.token, Task::SendChunk { weight });
        (self.queue)
            .send_region(
                remote,
                CHUNK | chunk.tag,
                chunk.region,
                Note { token, task },
            )
            .map_err(|error| Refusal::Failed(Self::fault(&error)))?;
        link.load += weight;
        Ok(())
    }

    fn cancel(&mut self, token: Token) {
        self.cancelled.push(token);
    }

    /// The library cannot be made to give up on one peer, so this only stops our own messages.
    fn disconnect(&mut self, peer: PeerId) {
        if let Some(link) = self.links.get_mut(peer) {
            link.remote = None;
        }
    }

    #[inline]
    fn poll(&mut self, events: &mut impl Events) -> bool {
        if self.connector.is_busy() {
            return self.poll_connector(events);
        }
        let (mut found, mut is_in_run) = (false, false);
        for _ in 0..BATCH {
            // Posting waits for the end of a run, and so often until the program has its news.
            if !is_in_run && let Err(error) = self.queue.refill(self.depth.wanted()) {
                events.failed(connection::no_receive(&error));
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
                    let flow = self.links.accept(tag, bytes, events);
                    self.depth.note_arrival();
                    if !self.links.owed.is_empty() {
                        self.give_owed_credit();
                    }
                    if flow == Flow::Enough {
                        return true;
                    }
                }
                Some(Event::Other) => self.finish(events),
                None if was_in_run => {}
                None => {
                    self.depth.note_pause();
                    break;
                }
            }
        }
        if let Some(fault) = self.queue.endpoint().take_failure() {
            events.failed(fault);
        }
        let has_news = !self.cancelled.is_empty() || !self.broken.is_empty();
        if has_news {
            self.report(events);
        }
        found || has_news
    }

    fn has_unfinished(&self) -> bool {
        self.connector.is_busy() || !self.cancelled.is_empty() || !self.broken.is_empty()
    }

    fn close(self, deadline: Instant) -> bool {
        self.close_endpoint(deadline)
    }
}

impl<C: Calls> PsmFabric<C> {
    #[inline(never)]
    fn finish(&mut self, events: &mut impl Events) {
        let Some(Finished { note, buffer, len }) = self.queue.take_finished() else {
            return events.dropped();
        };
        // The token may soon name another chunk.
        self.cancelled.retain(|&token| token != note.token);
        let link = self.links.get_mut(note.token.peer());
        let link = link.expect("only a peer that was added has requests");
        let mut is_whole = len.is_some();
        match note.task {
            Task::Packet => {
                link.pending -= 1;
                self.pending -= 1;
                events.recycle(buffer);
            }
            Task::SendChunk { weight } => link.load -= weight,
            Task::ReceiveChunk { len: wanted } => {
                is_whole = len == Some(wanted);
                // PSM2 leaves its word to the sender for the next poll, which may be long in coming.
                self.queue.poll();
            }
        }
        let outcome = match is_whole {
            true => Ok(()),
            false => Err(Self::fault(&"a message did not get through whole")),
        };
        events.completed(note.token, outcome);
    }

    #[inline(never)]
    fn give_owed_credit(&mut self) {
        while let Some(peer) = self.links.owed.pop() {
            self.give_credit(peer, false);
        }
    }

    /// Credit travels in a packet's header, so it needs no bounce buffer.
    fn give_credit(&mut self, peer: PeerId, asks: bool) {
        let Some(link) = self.links.get_mut(peer) else {
            return;
        };
        let Some(remote) = link.remote else {
            return;
        };
        let credit = Credit {
            giver: Name::of(*self.worker),
            alias: Some(peer.0),
            consumed: link.tally.announce(),
            asks,
        };
        let (tag, bytes) = credit.seal();
        if let Err(error) = self.queue.send_blocking(remote, tag, &bytes) {
            self.break_link(peer, &error);
        }
    }

    #[cold]
    fn break_link(&mut self, peer: PeerId, error: &dyn std::fmt::Display) {
        self.disconnect(peer);
        self.broken.push((peer, Self::fault(error)));
    }

    /// A chunk that has been matched cannot be withdrawn, and completes in its own time.
    #[cold]
    fn report(&mut self, events: &mut impl Events) {
        for (peer, fault) in self.broken.drain(..) {
            events.broken(peer, fault);
        }
        let cancelled = mem::take(&mut self.cancelled);
        for note in self.queue.cancel(|note| cancelled.contains(&note.token)) {
            events.completed(note.token, Err(Self::fault(&"it was cancelled")));
        }
    }

    #[cold]
    fn fault(error: &dyn std::fmt::Display) -> Fault {
        let cause = format!("{} failed ({error})", C::GENERATION.kind);
        Fault::new(cause, "check the peer's host and the fabric")
    }
}

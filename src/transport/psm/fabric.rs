//! Sends, receives and polls through a matched queue.

mod chunks;
mod connection;

use std::time::Instant;

use self::connection::Connector;
use super::address::Address;
use super::depth::Depth;
use super::device::{Device, MOST_CHUNKS, SMALLEST_TRANSFER};
use super::envelope::{Grant, Layout, NO_ALIAS, Name, PACKET, chunk_tag, of_offer, offer_tag};
use super::library::{Calls, Error, Event, Finished, Queue, Remote};
use super::link::{PsmLink, PsmLinks};
use crate::engine::{Flow, Header, Offer, OfferKey, PeerId, Taking};
use crate::transport::network::{Abilities, Chunk, Events, Fabric, Injected, Refusal, Sent, Token};
use crate::transport::network::{Contact, Credit, CreditTerms, Offering, PoolSizes};
use crate::transport::{Fault, WorkerId};

/// The most requests that one poll takes, so that other transports get their turn.
const BATCH: usize = 128;

/// An offer this recent is taken without a system call to see that its sender is still there.
const FRESH_MILLISECONDS: u64 = 10;

/// The fabric over one endpoint of PSM2 or PSM.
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
    pools: PoolSizes,
    links: PsmLinks,
    depth: Depth,
    /// The offers that were refused while the library was connecting.
    refused: Vec<(PeerId, u64)>,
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
    SendChunk,
    Offer,
    ReceiveChunk {
        len: usize,
        /// The staging slots that are kept for it.
        slots: usize,
    },
    /// A receive of no bytes, which ends a refused offer. Its token names only the peer.
    Discard,
}

/// What one look at the queue came to.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Taken {
    Nothing,
    Arrival,
    /// An arrival that was all that the program awaited.
    Enough,
    Other,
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
        let Some((remote, link)) = self.remote(to) else {
            return Injected::No;
        };
        let tag = Self::LAYOUT.seal(link.alias, sequence, header);
        let Some(tag) = tag.filter(|_| bytes.len() <= link.device.eager.into()) else {
            return Injected::No;
        };
        self.depth.note_send();
        if let Err(error) = self.queue.send_blocking(remote, tag, bytes) {
            self.break_link(to, error);
            return Injected::No;
        }
        Injected::Yes
    }

    fn send(
        &mut self,
        to: PeerId,
        packet: &mut Vec<u8>,
        len: usize,
        token: Token,
    ) -> Result<Sent, Refusal> {
        let (remote, link) = self.remote(to).ok_or(Refusal::Again)?;
        let task = Task::Packet;
        let is_done = match len <= link.device.eager.into() {
            true => (self.queue.send_blocking(remote, PACKET, &packet[..len])).map(|()| true),
            false => (self.queue).send(remote, PACKET, packet, len, Note { token, task }),
        };
        match is_done.map_err(|error| Refusal::Failed(Self::fault(&error)))? {
            true => Ok(Sent::Done),
            false => Ok(Sent::Pending),
        }
    }

    fn credit_terms(&self, peer: PeerId) -> Option<CreditTerms> {
        Some(self.links.get(peer)?.device.terms)
    }

    fn pool_sizes(&self) -> PoolSizes {
        self.pools
    }

    /// It travels in a packet's header, so it needs no bounce buffer.
    fn send_credit(&mut self, to: PeerId, credit: Credit) -> Result<(), Refusal> {
        let (remote, _) = self
            .remote(to)
            .ok_or_else(|| match self.connector.is_busy() {
                true => Refusal::Again,
                false => Refusal::Failed(Self::fault(&"it is not connected")),
            })?;
        let grant = Grant {
            giver: Name::of(*self.worker),
            alias: to.0,
            credit,
        };
        let (tag, bytes) = grant.seal();
        (self.queue.send_blocking(remote, tag, &bytes))
            .map_err(|error| Refusal::Failed(Self::fault(&error)))
    }

    fn chunk_len(&self, peer: PeerId, remaining: usize) -> usize {
        let device = self
            .links
            .get(peer)
            .map_or(&self.adapter, |link| &link.device);
        device.chunking.next_len(remaining)
    }

    fn post_chunk(&mut self, chunk: Chunk) -> Result<(), Refusal> {
        let len = chunk.region.size();
        let is_small = matches!(chunk.token, Token::Chunk(.., 0)) && len < SMALLEST_TRANSFER;
        let is_able = !is_small && !self.connector.is_busy();
        let link = self.links.get(chunk.peer);
        link.filter(|it| is_able && it.takes_chunks)
            .ok_or(Refusal::CannotRegister)?;
        self.post_or_stage(chunk)
            .map_err(|_| Refusal::CannotRegister)
    }

    fn send_chunk(&mut self, chunk: Chunk) -> Result<(), Refusal> {
        let link = self.links.get_mut(chunk.peer).ok_or(Refusal::Again)?;
        let has_room = link.chunks < MOST_CHUNKS && !self.connector.is_busy();
        let remote = link.remote.filter(|_| has_room).ok_or(Refusal::Again)?;
        let (tag, token, task) = (chunk_tag(chunk.tag), chunk.token, Task::SendChunk);
        (self.queue)
            .send_region(remote, tag, chunk.region, false, Note { token, task })
            .map_err(|error| Refusal::Failed(Self::fault(&error)))?;
        link.chunks += 1;
        Ok(())
    }

    /// The key is the time.
    fn offer(&mut self, chunk: Chunk) -> Option<Offering> {
        let (
            remote,
            &PsmLink {
                alias,
                takes_chunks,
                ..
            },
        ) = self.remote(chunk.peer)?;
        if !takes_chunks || !C::GENERATION.has_long_tags && alias == NO_ALIAS {
            return None;
        }
        let (tag, key) = (
            offer_tag(C::GENERATION, Name::of(*self.worker), alias, chunk.tag),
            OfferKey::new(milliseconds())?,
        );
        let (token, task) = (chunk.token, Task::Offer);
        let sent = (self.queue).send_region(remote, tag, chunk.region, true, Note { token, task });
        sent.ok().map(|()| Offering::Sent(key))
    }

    fn take(&mut self, chunk: Chunk, offer: Offer) -> Option<Taking> {
        let link = self.links.get(chunk.peer);
        let link = link.filter(|link| link.takes_chunks && !self.connector.is_busy())?;
        // The shm device aborts if it cannot read the sender, which may have left since.
        let is_stale = milliseconds().wrapping_sub(offer.key.get()) > FRESH_MILLISECONDS;
        let reads_sender = !link.device.terms.is_pooled && C::GENERATION.shm_reads_sender;
        if is_stale && reads_sender && !link.address.is_readable(link.worker) {
            return None;
        }
        let tag = of_offer(chunk.tag);
        (self.post_or_stage(Chunk { tag, ..chunk }).ok()).map(|()| Taking::WithSender)
    }

    fn refuse(&mut self, peer: PeerId, tag: u64) {
        self.refused.push((peer, tag));
        self.discard_refused();
    }

    fn cancel(&mut self, token: Token) {
        self.cancelled.push(token);
    }

    /// Only the first request is taken in line, as it is usually the one that the program awaits.
    #[inline(always)]
    fn poll(&mut self, events: &mut impl Events) -> bool {
        if self.connector.is_busy() {
            return self.poll_connector(events);
        }
        match self.take_next(false, events) {
            Taken::Enough => true,
            Taken::Nothing => self.pause(events),
            Taken::Arrival => self.poll_on(true, events),
            Taken::Other => self.poll_on(false, events),
        }
    }

    fn has_unfinished(&self) -> bool {
        self.connector.is_busy() || !self.cancelled.is_empty() || !self.broken.is_empty()
    }

    fn close(self, deadline: Instant) -> bool {
        self.close_endpoint(deadline)
    }
}

impl<C: Calls> PsmFabric<C> {
    const LAYOUT: Layout = Layout::of(C::GENERATION);

    /// `None` while nothing can be sent to the peer.
    #[inline(always)]
    fn remote(&self, peer: PeerId) -> Option<(Remote, &PsmLink)> {
        let link = self.links.get(peer).filter(|_| !self.connector.is_busy())?;
        Some((link.remote?, link))
    }

    /// Posting waits for the end of a run of arrivals, and so often until the program has its news.
    #[inline(always)]
    fn take_next(&mut self, is_in_run: bool, events: &mut impl Events) -> Taken {
        let event = match is_in_run {
            true => self.queue.next_arrival(),
            false => {
                if let Err(error) = self.queue.refill(self.depth.spare()) {
                    events.failed(connection::no_receive(error));
                }
                self.queue.peek()
            }
        };
        match event {
            Some(Event::Arrival(tag, bytes)) => {
                self.depth.note_arrival();
                match self.links.accept(Self::LAYOUT, tag, bytes, events) {
                    Flow::Enough => Taken::Enough,
                    Flow::Continue => Taken::Arrival,
                }
            }
            Some(Event::Other) => {
                self.finish(events);
                Taken::Other
            }
            None => Taken::Nothing,
        }
    }

    #[inline(never)]
    fn poll_on(&mut self, mut is_in_run: bool, events: &mut impl Events) -> bool {
        for _ in 0..BATCH {
            let taken = self.take_next(is_in_run, events);
            match taken {
                Taken::Enough => return true,
                Taken::Nothing if !is_in_run => {
                    self.depth.note_pause();
                    break;
                }
                _ => is_in_run = taken == Taken::Arrival,
            }
        }
        self.report(events);
        true
    }

    /// Ends a poll that has found nothing.
    #[inline(always)]
    fn pause(&mut self, events: &mut impl Events) -> bool {
        self.depth.note_pause();
        self.report(events)
    }

    /// Returns whether there was anything to tell.
    #[inline(always)]
    fn report(&mut self, events: &mut impl Events) -> bool {
        let has_news = self.queue.endpoint().may_have_failed()
            || !self.cancelled.is_empty()
            || !self.broken.is_empty();
        has_news && self.report_news(events)
    }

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
            Task::Packet => events.recycle(buffer),
            Task::SendChunk => link.chunks -= 1,
            Task::Offer => {}
            Task::Discard => return,
            Task::ReceiveChunk { len: wanted, slots } => {
                is_whole = len == Some(wanted);
                self.post_staged(note.token.peer(), slots);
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

    #[cold]
    fn break_link(&mut self, peer: PeerId, error: Error) {
        if let Some(link) = self.links.get_mut(peer) {
            link.remote = None;
        }
        self.broken.push((peer, Self::fault(&error)));
    }

    /// A chunk that has been matched cannot be withdrawn, and completes in its own time.
    #[cold]
    fn report_news(&mut self, events: &mut impl Events) -> bool {
        if let Some(fault) = self.queue.endpoint().take_failure() {
            events.failed(fault);
        }
        let has_news = !self.cancelled.is_empty() || !self.broken.is_empty();
        for (peer, fault) in self.broken.drain(..) {
            events.broken(peer, fault);
        }
        for token in self.withdraw_cancelled() {
            events.completed(token, Err(Self::fault(&"it was cancelled")));
        }
        has_news
    }

    #[cold]
    fn fault(error: &dyn std::fmt::Display) -> Fault {
        let cause = format!("{} failed ({error})", C::GENERATION.kind);
        Fault::new(cause, "check the peer's host and the fabric")
    }
}

/// On a clock that the processes of a host share.
fn milliseconds() -> u64 {
    let now = rustix::time::clock_gettime(rustix::time::ClockId::MonotonicCoarse);
    now.tv_sec as u64 * 1000 + now.tv_nsec as u64 / 1_000_000
}

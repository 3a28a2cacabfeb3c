//! Joins a worker to its links.

use std::collections::HashMap;
use std::time::{Duration, Instant};
use std::{mem, thread};

use super::bell::{Bell, Rung};
use super::context::Devices;
use super::link::{Posted, UcxLink};
use super::offers::Offers;
use super::request::outcome;
use super::shortage::Shortages;
use super::worker::{Announcement, Recipient, Worker};
use crate::engine::{Header, Offer, OfferKey, PeerId, Taking};
use crate::transport::network::{
    Abilities, Chunk, Events, Fabric, Packing, Refusal, Sent, Token, Wiring,
};
use crate::transport::network::{Contact, Frame, Injected, Offering, Priority, Wakeup};
use crate::transport::{Fault, WorkerId};

/// With the headers, a packet fills one of UCX's segments: 64 KiB over TCP and 8 KiB on
/// InfiniBand. A longer one would be reassembled in a buffer from `malloc`.
const TCP_PACKET: usize = (64 << 10) - 216;
const RDMA_PACKET: usize = (8 << 10) - 88;

/// About the most that adapters take inline, which is all that UCX sends without a request.
const LONGEST_INJECTED: usize = 256;

/// Any socket has room for this many bytes, and UCX reads them in one go.
const ALWAYS_FITS: usize = 32 << 10;

const CHOOSE_DEVICE: &str = "set UCX_NET_DEVICES to a device that joins both hosts";

/// How long closing waits for a peer that cannot lose anything by our leaving.
const COURTESY: Duration = Duration::from_millis(100);

/// The fabric over one worker.
pub struct UcxFabric {
    /// Dropped first, as UCX may point into the links' buffers until then.
    worker: Worker,
    id: WorkerId,
    devices: Devices,
    address: Vec<u8>,
    links: UcxLinks,
    shortages: Shortages,
    joined: [u8; LONGEST_INJECTED],
    /// News for the next poll.
    cancelled: Vec<Token>,
    broken: Vec<(PeerId, Fault)>,
    /// Whether something was started since the last poll, for which no event may come.
    is_poll_due: bool,
}

// SAFETY: the worker allows any thread so long as calls do not overlap, and nothing that it
// shares with its callbacks or its registrations is reachable from outside this structure.
unsafe impl Send for UcxFabric {}

#[derive(Default)]
struct UcxLinks {
    /// Indexed by peer, with gaps for peers on other routes.
    all: Vec<Option<Box<UcxLink>>>,
    by_worker: HashMap<WorkerId, PeerId>,
    /// Those that the next poll visits, and an empty list to swap for them.
    rung: Rung,
    spare: Vec<PeerId>,
    /// How many have work under way.
    busy: usize,
    /// By tag.
    posted: HashMap<u64, Posted>,
    offers: Offers,
}

impl UcxFabric {
    pub fn new(worker: Worker, devices: Devices, id: WorkerId) -> Result<Self, Fault> {
        Ok(Self {
            address: worker.address()?,
            worker,
            id,
            devices,
            links: UcxLinks::default(),
            shortages: Shortages::new(),
            joined: [0; LONGEST_INJECTED],
            cancelled: Vec::new(),
            broken: Vec::new(),
            is_poll_due: false,
        })
    }
}

impl Fabric for UcxFabric {
    fn abilities(&self) -> Abilities {
        let (priority, packet_size, eager, packing) = match self.devices.has_rdma {
            true => (Priority::Rdma, RDMA_PACKET, 64 << 10, Packing::WhenBlocked),
            false => (Priority::Sockets, TCP_PACKET, 256 << 10, Packing::InBursts),
        };
        let (wiring, remedy) = match (self.devices.has_rdma, self.devices.only_address) {
            (true, _) => (
                Wiring::Apart(None),
                format!("{CHOOSE_DEVICE}, or UCX_TLS to tcp"),
            ),
            (false, Some(address)) => (Wiring::Ip(address), CHOOSE_DEVICE.into()),
            (false, None) => (Wiring::Apart(None), CHOOSE_DEVICE.into()),
        };
        Abilities {
            name: "ucx".into(),
            priority,
            packet_size,
            eager,
            packing,
            window: 64,
            tag_bits: u64::BITS - 1,
            wiring,
            connects_on_first_use: true,
            needs_goodbye: true,
            hides_resets: false,
            has_slow_packets: false,
            remedy,
        }
    }

    /// UCX parses an address without knowing its length, so ours has that before it.
    fn address(&self) -> Vec<u8> {
        let len = (self.address.len() as u32).to_le_bytes();
        [&len[..], &[self.devices.has_rdma.into()], &self.address].concat()
    }

    fn add_peers(&mut self, contacts: &[Contact<'_>]) -> Result<(), (PeerId, Fault)> {
        for contact in contacts {
            let link = match contact.address.split_first_chunk() {
                Some((&len, [has_rdma, address @ ..]))
                    if address.len() == u32::from_le_bytes(len) as usize && !address.is_empty() =>
                {
                    let is_tcp = !self.devices.has_rdma || *has_rdma == 0;
                    UcxLink::new(
                        self.id,
                        address,
                        is_tcp,
                        Bell::new(contact.peer, &self.links.rung),
                    )
                }
                _ => {
                    let remedy = "run the same build of tagmq on every host";
                    return Err((
                        contact.peer,
                        Fault::new("its UCX address is damaged", remedy),
                    ));
                }
            };
            let (all, index) = (&mut self.links.all, contact.peer.index());
            all.resize_with(all.len().max(index + 1), || None);
            all[index] = Some(Box::new(link));
            self.links.by_worker.insert(contact.worker, contact.peer);
        }
        Ok(())
    }

    /// Only an endpoint of our own hears of the peer's death.
    fn open_link(&mut self, peer: PeerId) {
        self.is_poll_due = true;
        if let Err(fault) = self.links.get(peer).open(&self.worker) {
            self.broken.push((peer, fault));
        }
    }

    #[inline(always)]
    fn inject(&mut self, to: PeerId, sequence: u32, header: Header, bytes: &[u8]) -> Injected {
        let frame = Frame {
            sender: self.id,
            sequence,
            header,
        };
        if let Some(endpoint) = self.links.get(to).injector()
            && let Some(packet) = frame.join(bytes, &mut self.joined)
            && endpoint.inject(packet)
        {
            return Injected::Yes;
        }
        Injected::No
    }

    #[inline]
    fn send(
        &mut self,
        to: PeerId,
        packet: &mut Vec<u8>,
        len: usize,
        token: Token,
    ) -> Result<Sent, Refusal> {
        let sent = self.links.get(to).send(&self.worker, packet, len, token);
        if sent == Ok(Sent::Pending) {
            self.is_poll_due = true;
            self.links.list(to);
        }
        sent.map_err(Refusal::Failed)
    }

    /// If a socket takes only part of a message, UCX keeps the rest until its next poll.
    fn sure_room(&self, peer: PeerId) -> Option<usize> {
        let link = self.links.all[peer.index()].as_ref()?;
        link.is_tcp.then_some(ALWAYS_FITS)
    }

    fn post_chunk(&mut self, chunk: Chunk) -> Result<(), Refusal> {
        let (token, memory) = (chunk.token, self.worker.register(chunk.region)?);
        self.links
            .posted
            .insert(chunk.tag, Posted { token, memory });
        Ok(())
    }

    fn send_chunk(&mut self, chunk: Chunk) -> Result<(), Refusal> {
        self.start_rendezvous(chunk, false)
    }

    fn offer(&mut self, chunk: Chunk) -> Option<Offering> {
        self.start_rendezvous(chunk, true)
            .ok()
            .map(|()| Offering::Sent(OfferKey::UNUSED))
    }

    fn take(&mut self, chunk: Chunk, _: Offer) -> Option<Taking> {
        let (token, memory) = (chunk.token, self.worker.register(chunk.region).ok()?);
        let both = self.links.offers.take(chunk.tag, Posted { token, memory });
        if let Some((mut request, posted)) = both {
            self.is_poll_due = true;
            (self.links.list(chunk.peer)).receive(&self.worker, &mut request, posted);
        }
        Some(Taking::WithSender)
    }

    fn refuse(&mut self, peer: PeerId, tag: u64) {
        self.links.offers.refuse(&self.worker, peer, tag);
        self.is_poll_due = true;
    }

    fn cancel(&mut self, token: Token) {
        let withdrawn = self
            .links
            .posted
            .extract_if(|_, posted| posted.token == token);
        self.cancelled
            .extend(withdrawn.map(|(_, posted)| posted.token));
        self.is_poll_due = true;
    }

    fn forget(&mut self, peer: PeerId) -> bool {
        let is_listed = self.links.rung.borrow().contains(&peer)
            || self.broken.iter().any(|&(other, _)| other == peer)
            || self.cancelled.iter().any(|token| token.peer() == peer);
        if is_listed || !self.links.get(peer).is_spent() {
            return false;
        }
        self.links.all[peer.index()] = None;
        self.links.by_worker.retain(|_, other| *other != peer);
        true
    }

    fn disconnect(&mut self, peer: PeerId) {
        let waiting = self.links.offers.forget(&self.worker, |it| it == peer);
        self.cancelled.extend(waiting.iter().map(|it| it.token));
        self.links.list(peer).disconnect();
        // An offer that is on its way must not start a transfer on a closed endpoint.
        let withdrawn = (self.links.posted).extract_if(|_, posted| posted.token.peer() == peer);
        self.cancelled
            .extend(withdrawn.map(|(_, posted)| posted.token));
        self.is_poll_due = true;
    }

    #[inline]
    fn poll(&mut self, events: &mut impl Events) -> bool {
        self.is_poll_due = false;
        let mut arrivals = Arrivals {
            worker: &self.worker,
            links: &mut self.links,
            events,
            has_any: false,
        };
        let found = self.worker.progress(&mut arrivals);
        let mut has_moved = arrivals.has_any;
        if !self.links.rung.borrow().is_empty() {
            has_moved |= self.links.visit(&self.worker, events);
        }
        if let Err(fault) = (self.shortages).check(has_moved, self.links.busy > 0) {
            events.failed(fault);
        }
        while let Some((endpoint, failure)) = self.worker.next_broken() {
            let mut links = self.links.all.iter_mut().zip(0..);
            let peer = links.find(|(link, _)| link.iter().any(|link| link.uses(endpoint)));
            if let Some((Some(link), peer)) = peer {
                link.was_reached |= events.has_reached(PeerId(peer));
                self.broken
                    .push((PeerId(peer), link.explain(&self.worker, failure)));
            }
        }
        let has_news = !self.broken.is_empty() || !self.cancelled.is_empty();
        if has_news {
            self.report(events);
        }
        found || has_moved || has_news
    }

    fn arm(&mut self) -> Wakeup {
        match self.is_poll_due {
            true => Wakeup::Busy,
            false => self.worker.arm(),
        }
    }

    /// A peer that does not answer the flush is only busy, since it has been handed everything.
    fn close(mut self, deadline: Instant) -> bool {
        let soon = deadline.min(Instant::now() + COURTESY);
        let links = self.links.all.iter().flatten();
        let mut flushes = Vec::from_iter(links.filter_map(|link| link.flush()));
        self.links.posted.clear();
        while !flushes.is_empty() {
            self.worker.progress(&mut Nobody);
            let is_early = Instant::now() < soon;
            flushes.retain(|flush| outcome(flush).is_none() && is_early);
            thread::yield_now();
        }
        true
    }
}

impl UcxFabric {
    fn start_rendezvous(&mut self, chunk: Chunk, is_offer: bool) -> Result<(), Refusal> {
        (self.links.get(chunk.peer)).send_chunk(&self.worker, chunk, is_offer)?;
        self.is_poll_due = true;
        self.links.list(chunk.peer);
        Ok(())
    }

    #[cold]
    fn report(&mut self, events: &mut impl Events) {
        for (peer, fault) in self.broken.drain(..) {
            events.broken(peer, fault);
        }
        for token in self.cancelled.drain(..) {
            let fault = Fault::new(
                "its transfer was cancelled",
                "see the error before this one",
            );
            events.completed(token, Err(fault));
        }
    }
}

impl Drop for UcxFabric {
    /// Endpoints, requests and registrations must go before the worker, and buffers after it.
    fn drop(&mut self) {
        self.links.posted.clear();
        self.links.offers.forget(&self.worker, |_| true);
        for link in self.links.all.iter_mut().flatten() {
            link.disconnect();
            link.give_up(&mut Vec::new());
        }
    }
}

impl UcxLinks {
    #[inline]
    fn get(&mut self, peer: PeerId) -> &mut UcxLink {
        let link = self.all[peer.index()].as_deref_mut();
        link.expect("only peers that were added are named")
    }

    /// Has the next poll visit a link that is being given work, which may have ended at once.
    /// After that, only the end of a request calls for a visit.
    fn list(&mut self, peer: PeerId) -> &mut UcxLink {
        self.busy += usize::from(!mem::replace(&mut self.get(peer).is_counted, true));
        let link = self.get(peer);
        link.bell.ring();
        link
    }

    fn visit(&mut self, worker: &Worker, events: &mut impl Events) -> bool {
        let mut rung = self.rung.replace(mem::take(&mut self.spare));
        let mut has_moved = false;
        for peer in rung.drain(..) {
            let link = self.get(peer);
            has_moved |= link.visit(worker, events);
            let is_idle = !link.is_busy() && mem::take(&mut link.is_counted);
            self.busy -= usize::from(is_idle);
        }
        self.spare = rung;
        has_moved
    }
}

/// What one poll delivers to.
struct Arrivals<'a, E> {
    worker: &'a Worker,
    links: &'a mut UcxLinks,
    events: &'a mut E,
    has_any: bool,
}

impl<E: Events> Recipient for Arrivals<'_, E> {
    fn packet(&mut self, bytes: &[u8]) {
        self.has_any = true;
        self.events.packet(bytes);
    }

    fn announcement(&mut self, header: &[[u8; 8]], offer: &mut Announcement) {
        let links = &mut *self.links;
        let posted = match *header {
            [tag] => links.posted.remove(&u64::from_le_bytes(tag)),
            [tag, sender] => {
                let from = links.by_worker.get(&WorkerId(u64::from_le_bytes(sender)));
                let from = from.copied().filter(|&it| !links.get(it).is_closed());
                from.and_then(|from| links.offers.arrive(from, u64::from_le_bytes(tag), offer))
            }
            _ => None,
        };
        if let Some(posted) = posted {
            let link = self.links.list(posted.token.peer());
            link.receive(self.worker, offer, posted);
        }
    }
}

/// Takes what arrives while the fabric closes.
struct Nobody;

impl Recipient for Nobody {
    fn packet(&mut self, _: &[u8]) {}
    fn announcement(&mut self, _: &[[u8; 8]], _: &mut Announcement) {}
}

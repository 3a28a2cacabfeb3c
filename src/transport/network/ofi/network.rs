//! Joins one endpoint to its peers.

use std::net::SocketAddr;
use std::time::Instant;

use super::bulk::{Plan, Transfers};
use super::door::{Door, socket_address};
use super::endpoint::{Endpoint, Outcome, Refusal, remedy};
use super::inbox::Inbox;
use super::outbox::{Burst, Outbox, Spares};
use super::watch::{Health, Patients, Watch};
use super::{Task, choice, sys};
use crate::engine::{Handoff, Header, Limits, Listener, Loss, PeerId, TransferId};
use crate::region::Region;
use crate::transport::network::{Contact, Deaf, FRAME_LEN, Frame, Intake, Network, Priority};
use crate::transport::{Fault, Opening, WorkerId};

/// `ofi_rxm` sends no more than this without a rendezvous of its own.
const PACKET_SIZE: usize = 16 << 10;
/// Straight over TCP, copying this much costs less than the round trip of a rendezvous.
const TCP_PACKET_SIZE: usize = (64 << 10) + FRAME_LEN;
const EAGER: usize = 64 << 10;
const LARGEST_CHUNK: usize = 1 << 30;

/// A packet that is half sent holds a receive, so each peer in use adds one. Fewer stay warmer.
const FEWEST_RECEIVES: usize = 8;
const MOST_RECEIVES: usize = 128;
/// Providers search tagged receives one by one. Further transfers go as records.
const MOST_BULK_RECEIVES: usize = 128;

pub struct Ofi {
    // First, so that it closes before any buffer is freed, and before the door.
    endpoint: Endpoint<Task>,
    fabric: String,
    priority: Priority,
    /// Whether `ofi_rxd` makes the endpoint reliable. It takes sends for any address at all, and
    /// never gives back a buffer whose peer has died.
    is_emulated: bool,
    /// Whether the provider writes straight to sockets. It ends all operations when one closes.
    is_plain_tcp: bool,
    worker: WorkerId,
    packet_size: usize,
    chunk_size: usize,
    door_port: u16,
    links: Links,
    /// The peers that have packets still to post.
    waiting: Vec<PeerId>,
    /// How many sound peers have records that have not settled.
    sending: usize,
    spares: Spares,
    burst: Burst,
    inbox: Inbox,
    intake: Intake,
    transfers: Transfers,
    watch: Watch,
    done: Vec<(Task, Outcome)>,
}

/// Indexed by peer.
struct Links(Vec<Option<Link>>);

struct Link {
    outbox: Outbox,
    health: Health,
    chunk_size: usize,
    is_waiting: bool,
}

impl Ofi {
    pub fn new(endpoint: Endpoint<Task>, opening: &Opening<'_>) -> Self {
        let offer = endpoint.offer();
        let (provider, attributes) = (offer.provider(), offer.endpoint());
        let priority = choice::priority(&provider);
        let is_plain_tcp = matches!(&*provider, "net" | "tcp");
        let is_emulated = attributes.protocol == sys::FI_PROTO_RXD;
        let packet_size = if is_plain_tcp {
            TCP_PACKET_SIZE
        } else if is_emulated {
            // Longer messages overflow the socket, and `ofi_rxd` can then stall in resending their parts.
            offer.inject_size().clamp(256, PACKET_SIZE)
        } else {
            PACKET_SIZE.min(attributes.max_msg_size)
        };
        let own = socket_address(offer.address_format(), endpoint.name());
        // A firewall would hide a door, so peers are sent to the provider's own port instead.
        let (door, door_port) = if choice::has_port_range(&provider) {
            (None, own.map(|own| own.port()))
        } else {
            let door = own.and_then(|own| Door::open(own.ip()).ok());
            let port = door.as_ref().and_then(Door::port);
            (door, port)
        };
        tracing::debug!(
            provider,
            device = offer.device(),
            ?own,
            door_port,
            "opened libfabric"
        );
        let bulk_receives = MOST_BULK_RECEIVES.min(offer.receive_depth() / 2);
        let mut network = Self {
            fabric: format!("ofi/{provider}"),
            priority,
            is_emulated,
            is_plain_tcp,
            worker: opening.worker,
            packet_size,
            chunk_size: LARGEST_CHUNK.min(attributes.max_msg_size),
            door_port: door_port.unwrap_or(0),
            links: Links(Vec::new()),
            waiting: Vec::new(),
            sending: 0,
            spares: Spares::new(packet_size),
            burst: Burst::default(),
            inbox: Inbox::new(packet_size),
            intake: Intake::default(),
            transfers: Transfers::new(bulk_receives, attributes.mem_tag_format),
            watch: Watch::new(door, opening.settings.connect_timeout),
            done: Vec::new(),
            endpoint,
        };
        network.size_inbox();
        network
    }

    /// The inverse of [`Network::address`].
    fn link_to(&mut self, contact: &Contact<'_>) -> Option<Link> {
        let (chunk_size, rest) = contact.address.split_first_chunk()?;
        let (door_port, name) = rest.split_first_chunk()?;
        let chunk_size = self
            .chunk_size
            .min(u32::from_le_bytes(*chunk_size) as usize);
        let door_port = u16::from_le_bytes(*door_port);
        let door = socket_address(self.endpoint.offer().address_format(), name)
            .filter(|_| door_port != 0)
            .map(|own| SocketAddr::new(own.ip(), door_port));
        (chunk_size >= self.packet_size).then_some(())?;
        Some(Link {
            outbox: Outbox::new(contact.peer, self.endpoint.insert(name)?),
            health: Health::new(door, self.priority != Priority::Rdma),
            chunk_size,
            is_waiting: false,
        })
    }

    fn size_inbox(&mut self) {
        let most = MOST_RECEIVES.min(self.endpoint.offer().receive_depth().div_ceil(2));
        self.inbox
            .grow_to(most.min(FEWEST_RECEIVES + self.watch.watched()));
        self.inbox.refill(&mut self.endpoint);
    }

    /// Posts a peer's packets, or has a later poll do it.
    #[inline]
    fn flush(&mut self, peer: PeerId) {
        let link = self.links.get(peer);
        if !link.health.is_sound() {
            return;
        }
        let flushed = link.outbox.flush(&mut self.endpoint);
        if link.outbox.has_posted() && !self.is_emulated {
            link.health.reach();
        }
        match flushed {
            Ok(()) => {}
            Err(Refusal::Later) => self.flush_later(peer),
            Err(Refusal::Error(error)) => self.break_off(peer, error),
        }
    }

    #[inline]
    fn flush_later(&mut self, peer: PeerId) {
        if !std::mem::replace(&mut self.links.get(peer).is_waiting, true) {
            self.waiting.push(peer);
        }
    }

    #[inline]
    fn flush_waiting(&mut self) {
        let count = self.waiting.len();
        for index in 0..count {
            let peer = self.waiting[index];
            self.links.get(peer).is_waiting = false;
            self.flush(peer);
        }
        self.waiting.drain(..count);
    }

    /// Something for the peer may be missing, so nothing after it can be trusted to arrive.
    #[cold]
    fn break_off(&mut self, peer: PeerId, error: i32) {
        let reason = self.endpoint.library().describe(error);
        let advice = match error {
            libc::EMFILE | libc::ENFILE | libc::ENOMEM => remedy(error),
            _ => "see whether its process has ended, and check the network",
        };
        let why = format!("the connection to it failed ({reason}); {advice}");
        self.links.health(peer).condemn(why);
    }

    #[inline]
    fn arrived(&mut self, index: usize, len: usize, listener: &mut dyn Listener) {
        let mut packet = self.inbox.take(index, len);
        while let Some((frame, payload, rest)) = Frame::decode_first(packet) {
            if let Some(peer) = self.intake.peer(frame.sender) {
                let health = self.links.health(peer);
                if health.is_lost() {
                    return;
                }
                health.hear();
                self.watch.include(peer, health);
            }
            self.intake.accept(frame, payload, listener);
            packet = rest;
        }
        if !packet.is_empty() {
            tracing::debug!(bytes = packet.len(), "dropped a malformed record");
        }
    }

    #[inline]
    fn sent(&mut self, peer: PeerId, number: usize, listener: &mut dyn Listener) {
        let link = self.links.get(peer);
        let records = link.outbox.sent(number, &mut self.spares);
        link.health.reach();
        if records > 0 && !link.health.is_lost() {
            self.sending -= usize::from(link.outbox.is_empty());
            listener.settled(peer, records);
        }
    }

    #[cold]
    fn check_peers(&mut self, listener: &mut dyn Listener) {
        self.size_inbox();
        for (peer, why) in self.watch.tick(&mut self.links) {
            self.sending -= usize::from(!self.links.get(peer).outbox.is_empty());
            // Other providers would wait for a dead peer's part of their own protocol for ever.
            let write_off = !self.is_plain_tcp && !self.links.health(peer).may_return();
            self.transfers.abandon(peer, write_off, &mut self.endpoint);
            listener.lost(peer, Loss::Failed(why));
        }
    }

    fn plan(&mut self, peer: PeerId, id: TransferId, buffer: Region) -> Plan {
        let link = self.links.get(peer);
        self.watch.include(peer, &mut link.health);
        Plan {
            peer,
            id,
            buffer,
            chunk_size: link.chunk_size,
        }
    }

    /// Whether a peer that is still there is owed anything.
    fn owes(&self) -> bool {
        let is_sound = |link: &Link| link.health.is_sound();
        let mut links = self.links.0.iter().flatten();
        (self.sending > 0 && links.any(|link| is_sound(link) && !link.outbox.is_empty()))
            || (self.transfers)
                .is_sending_to(|peer| self.links.0[peer.index()].iter().any(is_sound))
    }
}

impl Network for Ofi {
    fn fabric(&self) -> &str {
        &self.fabric
    }

    fn priority(&self) -> Priority {
        self.priority
    }

    fn address(&self) -> Vec<u8> {
        let chunk_size = (self.chunk_size as u32).to_le_bytes();
        [
            &chunk_size[..],
            &self.door_port.to_le_bytes(),
            self.endpoint.name(),
        ]
        .concat()
    }

    fn limits(&self) -> Limits {
        let fragment = self.packet_size - FRAME_LEN;
        Limits {
            short: fragment,
            fragment,
            eager: EAGER,
        }
    }

    fn connect(&mut self, contacts: &[Contact<'_>]) -> Result<(), (PeerId, Fault)> {
        for contact in contacts {
            let link = self.link_to(contact).ok_or_else(|| {
                let cause = format!("its address does not suit this host's {}", self.fabric);
                let remedy = "use the same libfabric and the same version of IP on every host";
                (contact.peer, Fault::new(cause, remedy))
            })?;
            let index = contact.peer.index();
            if self.links.0.len() <= index {
                self.links.0.resize_with(index + 1, || None);
            }
            self.links.0[index] = Some(link);
            self.intake.add(contact.worker, contact.peer);
        }
        Ok(())
    }

    fn reserve(&mut self, peer: PeerId, len: usize) -> Option<&mut [u8]> {
        let link = self.links.get(peer);
        link.health.is_sound().then_some(())?;
        link.outbox.reserve(len, &mut self.spares)
    }

    fn commit(&mut self, peer: PeerId, header: Header, len: usize) -> Handoff {
        let link = self.links.get(peer);
        self.watch.include(peer, &mut link.health);
        self.sending += usize::from(link.outbox.is_empty());
        let has_full_packet = link.outbox.commit(self.worker, header, len);
        // Only a whole message has a request that is sure to be waited for. An adapter takes
        // small messages as fast as they come.
        let may_wait = header.kind == 0 && self.priority != Priority::Rdma;
        if may_wait && self.burst.includes(peer) && !has_full_packet {
            self.flush_later(peer);
        } else {
            self.flush(peer);
        }
        if may_wait {
            self.burst.note(peer);
        }
        Handoff::Pending
    }

    fn receive_bulk(&mut self, peer: PeerId, transfer: TransferId, into: Region) -> Option<u64> {
        if self.is_emulated || !self.links.health(peer).is_sound() {
            return None;
        }
        let plan = self.plan(peer, transfer, into);
        self.transfers.receive(plan, &mut self.endpoint)
    }

    fn send_bulk(&mut self, peer: PeerId, transfer: TransferId, from: Region, ticket: u64) {
        let plan = self.plan(peer, transfer, from);
        let link = self.links.get(peer);
        let to = link.outbox.address();
        match link.health.is_sound() {
            true => self.transfers.send(plan, to, ticket, &mut self.endpoint),
            false => self.transfers.refuse(plan, to),
        }
    }

    fn poll(&mut self, listener: &mut dyn Listener) -> bool {
        self.intake.release(listener);
        self.burst.end();
        self.flush_waiting();
        self.endpoint.poll(&mut self.done);
        let found = self.done.len();
        for index in 0..found {
            match self.done[index] {
                (Task::Arrival(buffer), len) => self.arrived(buffer, len.unwrap_or(0), listener),
                (Task::Packet(peer, number), Ok(_)) => self.sent(peer, number, listener),
                (Task::Packet(peer, _), Err(error)) => self.break_off(peer, error),
                (Task::Chunk(key, len), outcome) => self.transfers.completed(key, len, outcome),
            }
        }
        self.done.clear();
        self.inbox.refill(&mut self.endpoint);
        if self.watch.is_due() {
            self.check_peers(listener);
        }
        self.transfers.poll(&mut self.endpoint, listener);
        while let Some((peer, error)) = self.transfers.broken.pop() {
            self.break_off(peer, error);
        }
        found > 0 || self.sending > 0 || !self.transfers.is_empty()
    }

    fn close(mut self: Box<Self>, deadline: Instant) -> bool {
        self.watch.hurry();
        // Even a forced close takes the completions that are ready, so as to judge fairly.
        self.poll(&mut Deaf);
        while self.owes() && Instant::now() < deadline {
            std::thread::yield_now();
            self.poll(&mut Deaf);
        }
        !self.owes()
    }
}

impl Links {
    #[inline]
    fn get(&mut self, peer: PeerId) -> &mut Link {
        self.0[peer.index()]
            .as_mut()
            .expect("the peer was connected")
    }
}

impl Patients for Links {
    #[inline]
    fn health(&mut self, peer: PeerId) -> &mut Health {
        &mut self.get(peer).health
    }
}

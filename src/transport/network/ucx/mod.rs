//! The transport over UCX. A record is an eager active message, and a direct transfer is a
//! rendezvous one whose header is the receiver's ticket.

mod address;
mod context;
mod inbox;
mod library;
mod link;
mod log;
mod request;
mod tail;
mod tuning;
mod worker;

use std::time::{Duration, Instant};

use self::address::Address;
use self::context::Context;
use self::inbox::{GOODBYE, Inbox, PREFIX_LEN, Peers, Sorter};
use self::library::Ucx;
use self::link::Link;
use self::request::outcome;
use self::worker::Worker;
use super::{Contact, Deaf, Frame, Intake, Network, Priority};
use crate::engine::{Handoff, Header, Limits, Listener, PeerId, TransferId};
use crate::os::start_library;
use crate::region::Region;
use crate::transport::{Fault, Opening, WorkerId};

/// With our frame and UCX's headers, a fragment fills one of UCX's segments: 64 KiB over TCP and
/// 8 KiB on InfiniBand. A longer one would be reassembled in a buffer from `malloc`.
const SOCKET_FRAGMENT: usize = (64 << 10) - 256;
const RDMA_FRAGMENT: usize = (8 << 10) - 128;

/// Buffers kept for reuse.
const SPARE_BUFFERS: usize = 64;

/// How long closing waits for a peer that cannot lose anything by our leaving.
const COURTESY: Duration = Duration::from_millis(100);

pub fn open(opening: &Opening<'_>) -> Result<Vec<Box<dyn Network>>, Fault> {
    let ucx = Ucx::load()?;
    let context = Context::open(ucx, opening)?;
    let priority = match context.devices.has_rdma {
        true => Priority::Rdma,
        false => Priority::Sockets,
    };
    let (rdma, timeout) = (
        context.devices.rdma_interfaces,
        opening.settings.connect_timeout,
    );
    let variables = tuning::for_worker(rdma, context.locked_memory, timeout)?;
    let worker = start_library(variables, || {
        ucx.with_cache(context.hooks, || Worker::open(context))
    })?;
    Ok(vec![Box::new(UcxNetwork {
        address: worker.address()?,
        worker,
        priority,
        id: opening.worker,
        peers: Peers::default(),
        intake: Intake::default(),
        record: Vec::new(),
        spare: Vec::new(),
        // A stranger cannot guess a ticket.
        next_ticket: WorkerId::random().0,
    })])
}

struct UcxNetwork {
    /// Dropped first, as UCX may point into the links' buffers until then.
    worker: Worker,
    address: Vec<u8>,
    priority: Priority,
    id: WorkerId,
    peers: Peers,
    intake: Intake,
    /// The buffer that `reserve` lends.
    record: Vec<u8>,
    spare: Vec<Vec<u8>>,
    next_ticket: u64,
}

// SAFETY: the worker allows any thread so long as calls do not overlap, and nothing that it
// shares with its callbacks is reachable from outside this structure.
unsafe impl Send for UcxNetwork {}

impl Network for UcxNetwork {
    fn fabric(&self) -> &str {
        "ucx"
    }

    fn priority(&self) -> Priority {
        self.priority
    }

    fn address(&self) -> Vec<u8> {
        self.address.clone()
    }

    fn limits(&self) -> Limits {
        let (fragment, eager) = match self.priority {
            Priority::Sockets => (SOCKET_FRAGMENT, 256 << 10),
            _ => (RDMA_FRAGMENT, 64 << 10),
        };
        Limits {
            short: fragment,
            fragment,
            eager,
        }
    }

    fn connect(&mut self, contacts: &[Contact<'_>]) -> Result<(), (PeerId, Fault)> {
        for contact in contacts {
            let peer = contact.peer;
            let address = Address::unseal(contact.address).ok_or_else(|| {
                let remedy = "run the same build of tagmq on every host";
                (peer, Fault::new("its UCX address is damaged", remedy))
            })?;
            let links = &mut self.peers.links;
            links.resize_with(links.len().max(peer.index() + 1), || None);
            links[peer.index()] = Some(Box::new(Link::new(
                peer,
                address,
                self.priority == Priority::Sockets,
            )));
            self.intake.add(contact.worker, peer);
        }
        Ok(())
    }

    fn reserve(&mut self, peer: PeerId, len: usize) -> Option<&mut [u8]> {
        if self.peers.link(peer).is_full() {
            return None;
        }
        if self.record.is_empty() {
            self.record = self.spare.pop().unwrap_or_default();
        }
        let end = PREFIX_LEN + len;
        self.record.resize(self.record.len().max(end), 0);
        Some(&mut self.record[PREFIX_LEN..end])
    }

    fn commit(&mut self, peer: PeerId, header: Header, len: usize) -> Handoff {
        let link = self.peers.link(peer);
        let frame = Frame {
            sender: self.id,
            sequence: link.sequence,
            header,
        };
        link.sequence = link.sequence.wrapping_add(1);
        let (received, framed) = self.record[..PREFIX_LEN].split_at_mut(size_of::<u64>());
        received.copy_from_slice(&link.received.to_le_bytes());
        framed.copy_from_slice(&frame.encode(len));
        let handoff = link.send_record(&self.worker, &mut self.record, PREFIX_LEN + len);
        if handoff == Handoff::Pending {
            self.peers.list(peer);
        }
        handoff
    }

    fn receive_bulk(&mut self, peer: PeerId, transfer: TransferId, into: Region) -> Option<u64> {
        if into.size() == 0 {
            return None;
        }
        self.next_ticket = self.next_ticket.wrapping_add(1);
        let posted = (peer, transfer, into);
        self.peers.posted.insert(self.next_ticket, posted);
        self.peers.list(peer);
        Some(self.next_ticket)
    }

    fn send_bulk(&mut self, peer: PeerId, transfer: TransferId, from: Region, ticket: u64) {
        let link = self.peers.list(peer);
        link.send_bulk(&self.worker, transfer, from, ticket);
    }

    fn poll(&mut self, listener: &mut dyn Listener) -> bool {
        let mut inbox = Inbox {
            worker: &self.worker,
            intake: &mut self.intake,
            sorter: Sorter {
                peers: &mut self.peers,
                listener,
                confirmed: 0,
            },
        };
        inbox.intake.release(&mut inbox.sorter);
        let found = self.worker.progress(&mut inbox);
        while let Some((endpoint, failure)) = self.worker.next_broken() {
            let link = self.peers.all().find(|link| link.uses(endpoint));
            if let Some(peer) = link.map(|link| link.peer) {
                self.peers.list(peer).fail(&self.worker, failure);
            }
        }
        let has_work = !self.peers.listed.is_empty();
        if has_work {
            self.visit_links(!found, listener);
        }
        found || has_work || !self.peers.posted.is_empty()
    }

    fn close(mut self: Box<Self>, deadline: Instant) -> bool {
        let is_done = |network: &mut Self| {
            let mut links = network.peers.all();
            !links.any(|link| link.is_open() && link.has_traffic())
        };
        let is_graceful = self.poll_until(deadline, is_done);
        self.say_goodbye(deadline);
        is_graceful
    }
}

impl UcxNetwork {
    fn visit_links(&mut self, is_drained: bool, listener: &mut dyn Listener) {
        let mut listed = std::mem::take(&mut self.peers.listed);
        listed.retain(|&peer| {
            let link = self.peers.link(peer);
            let stays = link.visit(&self.worker, is_drained, &mut self.spare, listener);
            link.is_listed = stays;
            if link.is_lost() {
                self.peers.withdraw(peer, listener);
            }
            stays
        });
        self.peers.listed = listed;
        self.spare.truncate(SPARE_BUFFERS);
    }

    /// Tells each peer that this is no crash, and flushes. A peer that does not answer is only
    /// busy, since it has been handed everything.
    fn say_goodbye(&mut self, deadline: Instant) {
        let is_ready = |link: &&mut Link| link.is_connected() && !link.has_traffic();
        let ready: Vec<_> = self
            .peers
            .all()
            .filter(is_ready)
            .map(|link| link.peer)
            .collect();
        let goodbye = Header {
            kind: GOODBYE,
            ..Header::default()
        };
        let soon = deadline.min(Instant::now() + COURTESY);
        let mut flushes = Vec::new();
        for peer in ready {
            self.reserve(peer, 0);
            self.commit(peer, goodbye, 0);
            let link = self.peers.link(peer);
            // Of a long tail, the peer would lose the rest if it answered the first part.
            let until = if link.tail.is_short() { soon } else { deadline };
            flushes.extend(link.flush().map(|flush| (peer, flush, until)));
        }
        for (peer, flush, until) in flushes {
            self.poll_until(until, |network| {
                outcome(&flush).is_some() || !network.peers.link(peer).is_open()
            });
        }
    }

    fn poll_until(&mut self, deadline: Instant, is_done: impl Fn(&mut Self) -> bool) -> bool {
        while !is_done(self) {
            if Instant::now() >= deadline {
                return false;
            }
            self.poll(&mut Deaf);
            std::thread::yield_now();
        }
        true
    }
}

impl Drop for UcxNetwork {
    fn drop(&mut self) {
        self.peers.all().for_each(Link::disconnect);
    }
}

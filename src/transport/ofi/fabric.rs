//! The [`Fabric`] over one endpoint.

mod buffers;

use serde::{Deserialize, Serialize};

use super::bounce::Bounces;
use super::endpoint::{Endpoint, Outcome, Slot, Verb, shortage_remedy};
use super::library::Library;
use super::profile::Profile;
use super::resend::{self, Resends};
use super::sys::fi_addr_t;
use crate::engine::{Header, Offer, OfferKey, PeerId, Taking};
use crate::sys::region::Region;
use crate::transport::network::{Abilities, Chunk, Events, Fabric, Refusal, Sent, Token};
use crate::transport::network::{Contact, Frame, Injected, Offering, Wakeup};
use crate::transport::{Fault, WorkerId};

/// The longest packet that is put together here for `fi_inject`. Its form for two pieces is no way
/// round that copy: `ofi_rxm` ignores `FI_INJECT` there, and reads them after it has returned.
const LONGEST_JOINED: usize = 256;

/// The fabric over one endpoint of a provider.
pub struct Ofi {
    /// `None` once shut down. First, so that it closes before any buffer is freed.
    endpoint: Option<Endpoint>,
    library: &'static Library,
    profile: Profile,
    name: Vec<u8>,
    worker: WorkerId,
    joined: [u8; LONGEST_JOINED],
    /// By peer.
    remotes: Vec<Remote>,
    /// By slot.
    operations: Vec<Operation>,
    free: Vec<Slot>,
    /// The slots of the receives for packets that the provider does not have.
    unposted: Vec<Slot>,
    receives: usize,
    chunk_receives: usize,
    bounces: Bounces,
    /// `None` unless an inject may need more polling.
    resends: Option<Resends>,
    done: Vec<(Option<Slot>, Outcome)>,
}

#[derive(Clone, Copy, Default)]
struct Remote {
    address: fi_addr_t,
    chunk_size: usize,
    /// Whether both ends can read each other's memory.
    can_read: bool,
}

enum Operation {
    Idle,
    /// A receive for anyone's packet. It keeps its slot, buffer and registration for good.
    Arrival(Vec<u8>),
    Packet(Token, Vec<u8>),
    /// A bounce buffer, which lasts likewise. While it is in use, it has its packet's token if any.
    Bounce(Option<Option<Token>>, Vec<u8>),
    /// A chunk that is being sent, or an offer that is being read.
    Chunk(Token),
    Exposed(Token),
    /// With the length that must come.
    ChunkReceive(Token, usize),
}

#[derive(Serialize, Deserialize)]
struct Address<'a> {
    packet_size: usize,
    chunk_size: usize,
    can_read: bool,
    name: &'a [u8],
}

/// Which step of starting an operation failed, with the error number.
enum Failure {
    Register(i32),
    Post(i32),
}

impl Ofi {
    pub fn new(endpoint: Endpoint, profile: Profile, worker: WorkerId) -> Result<Self, Fault> {
        let mut fabric = Self {
            library: endpoint.offer().library(),
            name: endpoint.name().into(),
            endpoint: Some(endpoint),
            resends: (profile.inject_size > 0 && !profile.is_posting_enough).then(Resends::default),
            profile,
            worker,
            joined: [0; LONGEST_JOINED],
            remotes: Vec::new(),
            operations: Vec::new(),
            free: Vec::new(),
            unposted: Vec::new(),
            receives: 0,
            chunk_receives: 0,
            bounces: Bounces::new(),
            done: Vec::new(),
        };
        fabric.add_receives(fabric.profile.fewest_receives);
        let started = fabric.set_aside_buffers();
        started.map_err(|error| {
            let name = &fabric.profile.abilities.name;
            let reason = fabric.library.describe(error);
            let other = "run with FI_LOG_LEVEL=warn to see why";
            let remedy = shortage_remedy(error).unwrap_or(other);
            Fault::new(
                format!("{name} cannot set up its buffers ({reason})"),
                remedy,
            )
        })?;
        Ok(fabric)
    }

    #[inline]
    fn endpoint(&mut self) -> &mut Endpoint {
        self.endpoint.as_mut().expect("nothing follows a shutdown")
    }

    #[inline]
    fn take_slot(&mut self) -> Slot {
        self.free.pop().unwrap_or_else(|| {
            self.operations.push(Operation::Idle);
            self.endpoint().add_slot()
        })
    }

    #[inline]
    fn release(&mut self, slot: Slot) -> Operation {
        self.endpoint().unregister(slot);
        self.free.push(slot);
        std::mem::replace(&mut self.operations[slot], Operation::Idle)
    }

    /// # Safety
    /// As for [`Endpoint::post`].
    #[inline]
    unsafe fn start(&mut self, slot: Slot, verb: Verb, buffer: Region) -> Result<(), Failure> {
        let endpoint = self.endpoint();
        // SAFETY: the caller's promise. A slot is unregistered when its buffer is given back.
        unsafe {
            (endpoint.register(slot, verb, buffer)).map_err(Failure::Register)?;
            endpoint.post(slot, verb, buffer).map_err(Failure::Post)
        }
    }

    fn start_chunk(&mut self, verb: Verb, chunk: Chunk, task: Operation) -> Result<(), Refusal> {
        let slot = self.take_slot();
        // SAFETY: the slot is idle, and the channel keeps the region lent until its token completes.
        let Err(failure) = (unsafe { self.start(slot, verb, chunk.region) }) else {
            self.operations[slot] = task;
            return Ok(());
        };
        self.release(slot);
        Err(match failure {
            // A provider that registers for itself fails in the same ways.
            Failure::Register(error)
            | Failure::Post(error @ (libc::ENOMEM | libc::EFAULT | libc::EPERM | libc::EACCES)) => {
                tracing::debug!(error, "cannot register a buffer, so it is copied");
                Refusal::CannotRegister
            }
            Failure::Post(error) => self.refusal(error),
        })
    }

    #[inline]
    fn refusal(&self, error: i32) -> Refusal {
        match error {
            libc::EAGAIN => Refusal::Again,
            _ => Refusal::Failed(self.fault(error)),
        }
    }

    #[cold]
    fn fault(&self, error: i32) -> Fault {
        let reason = self.library.describe(error);
        let other = "see whether its process has ended, and check the network";
        Fault::new(
            format!("the connection to it failed ({reason})"),
            shortage_remedy(error).unwrap_or(other),
        )
    }

    #[inline]
    fn finish(&mut self, slot: Slot, outcome: Outcome, events: &mut impl Events) {
        match &mut self.operations[slot] {
            Operation::Arrival(buffer) => {
                self.unposted.push(slot);
                match outcome.ok().and_then(|len| buffer.get(..len)) {
                    Some(packet) => _ = events.packet(packet),
                    None => events.dropped(),
                }
                return;
            }
            Operation::Bounce(sending, _) => {
                let Some(token) = sending.take() else {
                    return;
                };
                self.bounces.free.push(slot);
                match (token, outcome.map(drop).map_err(|it| self.fault(it))) {
                    (Some(token), outcome) => events.completed(token, outcome),
                    (None, Ok(())) => {}
                    (None, Err(_)) => events.dropped(),
                }
                return;
            }
            // A provider may report one failure twice.
            Operation::Idle | Operation::Exposed(_) => return,
            _ => {}
        }
        let (token, outcome) = match self.release(slot) {
            Operation::Packet(token, buffer) => {
                events.recycle(buffer);
                (token, outcome)
            }
            Operation::Chunk(token) => (token, outcome),
            Operation::ChunkReceive(token, len) => {
                self.chunk_receives -= 1;
                let is_whole = |received| received == len;
                (
                    token,
                    outcome.and_then(|it| is_whole(it).then_some(it).ok_or(libc::EMSGSIZE)),
                )
            }
            _ => unreachable!("they were dealt with above"),
        };
        events.completed(token, outcome.map(drop).map_err(|error| self.fault(error)));
    }
}

impl Fabric for Ofi {
    fn abilities(&self) -> Abilities {
        self.profile.abilities.clone()
    }

    fn address(&self) -> Vec<u8> {
        let address = Address {
            packet_size: self.profile.abilities.packet_size,
            chunk_size: self.profile.chunk_size,
            can_read: self.profile.can_read,
            name: &self.name,
        };
        postcard::to_stdvec(&address).expect("a vector has room")
    }

    fn add_peers(&mut self, contacts: &[Contact<'_>]) -> Result<(), (PeerId, Fault)> {
        let Abilities {
            name, packet_size, ..
        } = self.abilities();
        let unsuited = |place: usize| {
            let cause = format!("its address does not suit this host's {name}");
            let remedy = "use the same libfabric, settings and version of IP on every host";
            (contacts[place].peer, Fault::new(cause, remedy))
        };
        let mut theirs = Vec::new();
        for (place, contact) in contacts.iter().enumerate() {
            let address = postcard::from_bytes::<Address<'_>>(contact.address).ok();
            let suits = |it: &Address<'_>| it.packet_size == packet_size && it.chunk_size > 0;
            theirs.push(address.filter(suits).ok_or_else(|| unsuited(place))?);
        }
        let names = Vec::from_iter(theirs.iter().map(|address| address.name));
        let addresses = self.endpoint().insert(&names).map_err(unsuited)?;
        for ((contact, theirs), address) in contacts.iter().zip(theirs).zip(addresses) {
            let index = contact.peer.index();
            let len = self.remotes.len().max(index + 1);
            self.remotes.resize(len, Remote::default());
            self.remotes[index] = Remote {
                address,
                chunk_size: self.profile.chunk_size.min(theirs.chunk_size),
                can_read: self.profile.can_read && theirs.can_read,
            };
        }
        Ok(())
    }

    fn forget(&mut self, peer: PeerId) -> bool {
        let names_it = |operation: &Operation| match operation {
            Operation::Idle | Operation::Arrival(_) => false,
            // One that is in use without a token may be for anyone.
            Operation::Bounce(sending, _) => {
                sending.is_some_and(|token| token.is_none_or(|it| it.peer() == peer))
            }
            Operation::Packet(token, _)
            | Operation::Chunk(token)
            | Operation::Exposed(token)
            | Operation::ChunkReceive(token, _) => token.peer() == peer,
        };
        if self.operations.iter().any(names_it) {
            return false;
        }
        let address = std::mem::take(&mut self.remotes[peer.index()]).address;
        // A later process may listen where this one did, and so have the same entry.
        let mut others = self.remotes.iter().filter(|other| other.chunk_size > 0);
        if others.all(|other| other.address != address) {
            self.endpoint().remove(address);
        }
        true
    }

    fn open_link(&mut self, _: PeerId) {
        self.add_receives(1);
    }

    /// Declines on any error, which `send` then meets and reports.
    #[inline(always)]
    fn inject(&mut self, to: PeerId, sequence: u32, header: Header, bytes: &[u8]) -> Injected {
        if (self.resends.as_ref()).is_some_and(|it| !it.is_helper_told(resend::now())) {
            return Injected::No;
        }
        let (profile, sender) = (&self.profile, self.worker);
        let frame = Frame {
            sender,
            sequence,
            header,
        };
        let room = &mut self.joined[..profile.inject_size.min(LONGEST_JOINED)];
        let (to, Some(endpoint)) = (self.remotes[to.index()].address, &mut self.endpoint) else {
            return Injected::No;
        };
        let is_sent = match frame.join(bytes, room) {
            Some(packet) => endpoint.inject(to, packet).is_ok(),
            None => {
                profile.is_posting_enough
                    && endpoint.needs_registration()
                    && self.bounces.has_plenty()
                    && (self.send_bounced(to, [&frame.encode(bytes.len()), bytes], None)).is_ok()
            }
        };
        if is_sent { Injected::Yes } else { Injected::No }
    }

    #[inline]
    fn send(
        &mut self,
        to: PeerId,
        packet: &mut Vec<u8>,
        len: usize,
        token: Token,
    ) -> Result<Sent, Refusal> {
        let (to, bytes) = (self.remotes[to.index()].address, &packet[..len]);
        if len <= self.profile.inject_size {
            self.resends
                .iter_mut()
                .for_each(|it| it.note_inject(resend::now()));
            let injected = self.endpoint().inject(to, bytes);
            return injected.map(|()| Sent::Done).map_err(|it| self.refusal(it));
        }
        if self.endpoint().needs_registration() {
            let sent = self.send_bounced(to, [bytes, &[]], Some(token));
            return sent.map(|()| Sent::Pending).map_err(|it| self.refusal(it));
        }
        let slot = self.take_slot();
        // SAFETY: the slot is idle, and keeps the buffer untouched until it completes.
        match unsafe { self.start(slot, Verb::Send(to), Region::new(bytes.as_ptr(), len)) } {
            Ok(()) => {
                self.operations[slot] = Operation::Packet(token, std::mem::take(packet));
                Ok(Sent::Pending)
            }
            Err(Failure::Register(error) | Failure::Post(error)) => {
                self.release(slot);
                Err(self.refusal(error))
            }
        }
    }

    fn chunk_len(&self, peer: PeerId, remaining: usize) -> usize {
        remaining.min(self.remotes[peer.index()].chunk_size)
    }

    fn post_chunk(&mut self, chunk: Chunk) -> Result<(), Refusal> {
        if self.chunk_receives == self.profile.most_chunk_receives {
            return Err(Refusal::Again);
        }
        let task = Operation::ChunkReceive(chunk.token, chunk.region.size());
        self.start_chunk(Verb::ReceiveTagged(chunk.tag), chunk, task)?;
        self.chunk_receives += 1;
        Ok(())
    }

    fn send_chunk(&mut self, chunk: Chunk) -> Result<(), Refusal> {
        let verb = Verb::SendTagged(self.remotes[chunk.peer.index()].address, chunk.tag);
        self.start_chunk(verb, chunk, Operation::Chunk(chunk.token))
    }

    /// A tagged send before its receive would be buffered, beyond the reach of credit.
    fn offer(&mut self, chunk: Chunk) -> Option<Offering> {
        if !self.remotes[chunk.peer.index()].can_read {
            return None;
        }
        let slot = self.take_slot();
        // SAFETY: the channel keeps the region lent until it is revoked, or its peer has gone.
        let key = unsafe { self.endpoint().expose(slot, chunk.region) };
        let key = key.ok().and_then(OfferKey::new);
        match key {
            Some(_) => self.operations[slot] = Operation::Exposed(chunk.token),
            None => _ = self.release(slot),
        }
        key.map(Offering::Exposed)
    }

    fn take(&mut self, chunk: Chunk, offer: Offer) -> Option<Taking> {
        let remote = Some(self.remotes[chunk.peer.index()]).filter(|it| it.can_read)?;
        let verb = Verb::Read(remote.address, offer.address, offer.key.get());
        let started = self.start_chunk(verb, chunk, Operation::Chunk(chunk.token));
        started.ok().map(|()| Taking::Alone)
    }

    fn revoke(&mut self, token: Token) {
        let is_it = |it: &Operation| matches!(it, Operation::Exposed(its) if *its == token);
        if let Some(slot) = self.operations.iter().position(is_it) {
            self.release(slot);
        }
    }

    fn cancel(&mut self, token: Token) {
        let is_it = |it: &Operation| matches!(it, Operation::ChunkReceive(its, _) if *its == token);
        if let Some(slot) = self.operations.iter().position(is_it) {
            self.endpoint().cancel(slot);
        }
    }

    /// A reliable endpoint has no call that breaks one connection.
    fn shut_down(&mut self) -> bool {
        self.endpoint = None;
        true
    }

    #[inline]
    fn poll(&mut self, events: &mut impl Events) -> bool {
        let mut done = std::mem::take(&mut self.done);
        self.endpoint().poll(&mut done);
        let found = !done.is_empty();
        for (slot, outcome) in done.drain(..) {
            match slot {
                Some(slot) => self.finish(slot, outcome, events),
                None => events.dropped(),
            }
        }
        self.done = done;
        // All were used at once, so more may have come unexpected, which costs an adapter dear.
        if self.unposted.len() == self.receives && self.profile.inject_size > 0 && found {
            self.add_receives(self.receives);
        }
        if let Err(error) = self.post_receives()
            && error != libc::EAGAIN
            && self.unposted.len() == self.receives
        {
            events.failed(self.fault(error));
        }
        found
    }

    fn has_unfinished(&self) -> bool {
        (self.resends.as_ref()).is_some_and(|it| it.are_possible(resend::now()))
    }

    fn arm(&mut self) -> Wakeup {
        match self.unposted.is_empty() {
            true => self.endpoint().arm(),
            false => Wakeup::None,
        }
    }
}

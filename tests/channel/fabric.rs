//! One process's fabric and operating system.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::MutexGuard;
use std::time::Duration;

use tagmq::internals::Region;
use tagmq::internals::engine::{Header, Offer, OfferKey, PeerId, Taking};
use tagmq::internals::transport::Fault;
use tagmq::internals::transport::network::{
    Abilities, Access, Answer, Chunk, Contact, Credit, CreditTerms, Events, FRAME_LEN, Fabric,
    Host, Injected, Offering, PoolSizes, Priority, Refusal, Sent, Token, Wakeup, Wiring,
};

use crate::world::{
    FIRST_NEIGHBOUR, Injects, Item, LettingGo, Offers, Probe, Shared, World, peer, rank, wire_fault,
};

#[derive(Clone)]
pub struct Process {
    pub world: Shared,
    pub rank: usize,
}

impl Process {
    fn enter(&self) -> MutexGuard<'_, World> {
        let mut world = self.world.lock();
        world.node(self.rank).counts.calls += 1;
        world
    }

    /// For a call that names a peer.
    fn enter_for(&self, peer: PeerId) -> (MutexGuard<'_, World>, usize) {
        let mut world = self.enter();
        assert!(
            world.node(self.rank).known.contains(&rank(peer)),
            "it has no address"
        );
        (world, rank(peer))
    }

    fn ip(&self) -> Ipv4Addr {
        let host = self.rank % FIRST_NEIGHBOUR / self.world.lock().ranks_per_host;
        Ipv4Addr::from_bits(0x0a00_0001 + host as u32)
    }

    /// Moves the bytes only now, so that a buffer that was given back too soon shows.
    fn land(&self, world: &mut World, from: usize, sent: Chunk) {
        let is_held = !world.node(from).is_dead && world.node(from).lent.contains_key(&sent.token);
        if is_held && self.fill(world, from, sent.tag, &read(sent.region)) {
            world.post(from, Item::Completion(sent.token, Ok(())));
        }
    }

    /// Returns whether a posted chunk took the bytes.
    fn fill(&self, world: &mut World, from: usize, tag: u64, bytes: &[u8]) -> bool {
        let posted = &mut world.node(self.rank).posted;
        let Some(place) = posted.iter().position(|chunk| chunk.tag == tag) else {
            return false;
        };
        let into = posted.swap_remove(place);
        assert_eq!(into.peer, peer(from));
        write(into.region, bytes);
        world.post(self.rank, Item::Completion(into.token, Ok(())));
        true
    }

    /// Returns the offer's buffer, if its sender can be reached and still lends it.
    fn spend_offer(&self, world: &mut World, from: usize, tag: u64) -> Option<Region> {
        let is_open = world.is_path_open(self.rank, from);
        let sender = world.node(from);
        let offer = sender.offers.remove(&(self.rank, tag))?;
        let is_lent =
            sender.lent.get(&offer.token).map(|it| it.address()) == Some(offer.region.address());
        if is_open && is_lent && world.traits.offers == Offers::Sent {
            world.post(from, Item::Completion(offer.token, Ok(())));
        }
        (is_open && is_lent).then_some(offer.region)
    }

    fn fetch(&self, world: &mut World, from: usize, into: Chunk) {
        let is_ours = |it: &Region| it.address() == into.region.address();
        if world
            .node(self.rank)
            .lent
            .get(&into.token)
            .is_some_and(is_ours)
            && let Some(source) = self.spend_offer(world, from, into.tag)
        {
            write(into.region, &read(source));
            world.post(self.rank, Item::Completion(into.token, Ok(())));
        }
    }

    fn take_due(&self) -> Option<Item> {
        let mut world = self.world.lock();
        let now = world.now;
        let inbox = &mut world.node(self.rank).inbox;
        let place = inbox.iter().position(|(due, _)| *due <= now)?;
        Some(inbox.remove(place).1)
    }
}

impl Fabric for Process {
    fn abilities(&self) -> Abilities {
        let (ip, traits) = (self.ip().into(), self.enter().traits);
        Abilities {
            name: "simulated".into(),
            priority: Priority::Rdma,
            packet_size: traits.packet_size,
            eager: traits.eager,
            packing: traits.packing,
            window: traits.window,
            tag_bits: 64,
            wiring: match traits.is_ip {
                true => Wiring::Ip(ip),
                false => Wiring::Apart(None),
            },
            connects_on_first_use: traits.credit.is_none(),
            needs_goodbye: traits.needs_goodbye,
            hides_resets: traits.hides_resets,
            has_slow_packets: false,
            remedy: "use another fabric".into(),
        }
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn add_peers(&mut self, contacts: &[Contact<'_>]) -> Result<(), (PeerId, Fault)> {
        let ranks = contacts.iter().map(|contact| rank(contact.peer));
        self.enter().node(self.rank).known.extend(ranks);
        Ok(())
    }

    fn open_link(&mut self, peer: PeerId) {
        drop(self.enter_for(peer));
    }

    fn inject(&mut self, to: PeerId, sequence: u32, header: Header, bytes: &[u8]) -> Injected {
        let (mut world, to) = self.enter_for(to);
        let traits = world.traits;
        let is_bare = header.is_plain() || (header.word, header.first, header.second) == (0, 0, 0);
        let (frame, copied) = match traits.injects {
            Injects::Bare if is_bare => (0, 0),
            Injects::Copied(room) if FRAME_LEN + bytes.len() <= room => (FRAME_LEN, bytes.len()),
            _ => return Injected::No,
        };
        if world.is_unconnected || world.happens(traits.chance_of_again) {
            return Injected::No;
        }
        world.assert_room(self.rank, to, bytes.len());
        let counts = &mut world.node(self.rank).counts;
        counts.injects += 1;
        counts.bytes += frame + bytes.len();
        counts.copied += copied;
        if world.is_path_open(self.rank, to) {
            world.post(to, Item::Record(self.rank, sequence, header, bytes.into()));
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
        let (mut world, to) = self.enter_for(to);
        let traits = world.traits;
        assert!(len <= traits.packet_size);
        world.node(self.rank).counts.send_attempts += 1;
        if world.is_unconnected || world.happens(traits.chance_of_again) {
            return Err(Refusal::Again);
        }
        world.assert_room(self.rank, to, len);
        world.node(self.rank).counts.packets += 1;
        world.node(self.rank).counts.bytes += len;
        let is_done = len <= traits.inject_size;
        let bytes = match is_done {
            true => packet[..len].to_vec(),
            false => std::mem::take(packet)[..len].to_vec(),
        };
        let mut token = (!is_done).then_some(token);
        let is_garbled = world.packets_to_garble > 0;
        if let Some(token) = token.take_if(|_| is_garbled || !traits.acknowledges_when_polled) {
            world.post(self.rank, Item::Completion(token, Ok(())));
        }
        if is_garbled {
            world.packets_to_garble -= 1;
            world.post(to, Item::Garbled);
        } else if world.is_path_open(self.rank, to) {
            world.transmit(self.rank, to, Item::Packet(self.rank, bytes, token));
        }
        Ok(if is_done { Sent::Done } else { Sent::Pending })
    }

    fn sure_room(&self, _: PeerId) -> Option<usize> {
        self.enter().traits.sure_room
    }

    fn credit_terms(&self, _: PeerId) -> Option<CreditTerms> {
        self.enter().traits.credit
    }

    fn pool_sizes(&self) -> PoolSizes {
        self.enter().traits.pools
    }

    fn send_credit(&mut self, to: PeerId, credit: Credit) -> Result<(), Refusal> {
        let (mut world, to) = self.enter_for(to);
        let chance = world.traits.chance_of_again;
        if world.is_unconnected || world.happens(chance) {
            return Err(Refusal::Again);
        }
        world.node(self.rank).counts.credits += 1;
        if world.is_path_open(self.rank, to) {
            world.post(to, Item::Credit(self.rank, credit));
        }
        Ok(())
    }

    fn chunk_len(&self, _: PeerId, remaining: usize) -> usize {
        remaining.min(self.enter().traits.chunk_size)
    }

    fn post_chunk(&mut self, chunk: Chunk) -> Result<(), Refusal> {
        let mut world = self.enter();
        if world.node(self.rank).posted.len() >= world.traits.slots {
            return Err(Refusal::Again);
        }
        lend(&mut world, self.rank, chunk)?;
        let posted = &mut world.node(self.rank).posted;
        assert!(posted.iter().all(|other| other.tag != chunk.tag));
        posted.push(chunk);
        Ok(())
    }

    fn send_chunk(&mut self, chunk: Chunk) -> Result<(), Refusal> {
        let (mut world, to) = self.enter_for(chunk.peer);
        lend(&mut world, self.rank, chunk)?;
        if world.node(self.rank).has_bad_buffers {
            world.post(self.rank, Item::Completion(chunk.token, Err(wire_fault())));
        } else if world.is_path_open(self.rank, to) && !world.traits.acknowledges_when_polled {
            world.transmit(
                self.rank,
                to,
                Item::Payload(self.rank, chunk.tag, read(chunk.region)),
            );
            world.post(self.rank, Item::Completion(chunk.token, Ok(())));
        } else if world.is_path_open(self.rank, to) {
            world.post(to, Item::Chunk(self.rank, chunk));
        }
        Ok(())
    }

    fn offer(&mut self, chunk: Chunk) -> Option<Offering> {
        let mut world = self.enter();
        let offering = match world.traits.offers {
            Offers::Never => return None,
            Offers::Sent => Offering::Sent(OfferKey::UNUSED),
            Offers::Exposed => Offering::Exposed(OfferKey::UNUSED),
        };
        lend(&mut world, self.rank, chunk).ok()?;
        let offers = &mut world.node(self.rank).offers;
        offers.insert((rank(chunk.peer), chunk.tag), chunk);
        Some(offering)
    }

    fn take(&mut self, chunk: Chunk, _: Offer) -> Option<Taking> {
        let mut world = self.enter();
        lend(&mut world, self.rank, chunk).ok()?;
        world.post(self.rank, Item::Fetched(rank(chunk.peer), chunk));
        match world.traits.offers {
            Offers::Exposed => Some(Taking::Alone),
            _ => Some(Taking::WithSender),
        }
    }

    fn refuse(&mut self, from: PeerId, tag: u64) {
        self.spend_offer(&mut self.enter(), rank(from), tag);
    }

    fn revoke(&mut self, token: Token) {
        assert!(self.enter().node(self.rank).lent.remove(&token).is_some());
    }

    fn cancel(&mut self, token: Token) {
        let mut world = self.enter();
        let posted = &mut world.node(self.rank).posted;
        if let Some(place) = posted.iter().position(|chunk| chunk.token == token) {
            posted.swap_remove(place);
            world.post(self.rank, Item::Completion(token, Err(wire_fault())));
        }
    }

    fn disconnect(&mut self, lost: PeerId) {
        let (mut world, _) = self.enter_for(lost);
        if world.traits.letting_go == LettingGo::Disconnect {
            let tokens = world.node(self.rank).lent.keys().copied();
            let mut tokens = Vec::from_iter(tokens.filter(|token| token.peer() == lost));
            tokens.sort_by_key(|token| format!("{token:?}"));
            for token in tokens {
                world.post(self.rank, Item::Completion(token, Err(wire_fault())));
            }
        }
    }

    fn shut_down(&mut self) -> bool {
        let mut world = self.enter();
        let is_able = world.traits.letting_go == LettingGo::Shutdown;
        if is_able {
            let node = world.node(self.rank);
            (node.lent, node.posted, node.inbox) = Default::default();
        }
        is_able
    }

    fn poll(&mut self, events: &mut impl Events) -> bool {
        self.enter().release_tails(self.rank, |_| true);
        let mut found = false;
        for item in std::iter::from_fn(|| self.take_due()).take(16) {
            found = true;
            match item {
                Item::Packet(from, bytes, token) => {
                    events.packet(&bytes);
                    let completion = token.map(|token| Item::Completion(token, Ok(())));
                    completion
                        .into_iter()
                        .for_each(|it| self.world.lock().post(from, it));
                }
                Item::Record(from, sequence, header, bytes) => {
                    events.record(peer(from), sequence, u32::BITS, header, &bytes);
                }
                Item::Credit(from, credit) => events.credit(peer(from), credit),
                Item::Garbled => events.dropped(),
                Item::Chunk(from, chunk) => self.land(&mut self.world.lock(), from, chunk),
                Item::Fetched(from, into) => self.fetch(&mut self.world.lock(), from, into),
                Item::Payload(from, tag, bytes) => {
                    self.fill(&mut self.world.lock(), from, tag, &bytes);
                }
                Item::Completion(token @ Token::Packet(..), outcome) => {
                    events.recycle(vec![0xee; 100]);
                    events.completed(token, outcome);
                }
                Item::Completion(token, outcome) => {
                    let was_lent = self.world.lock().node(self.rank).lent.remove(&token);
                    if was_lent.is_some() {
                        events.completed(token, outcome);
                    }
                }
                Item::Broken(peer) => events.broken(peer, wire_fault()),
                Item::AdapterDied => events.failed(Fault::new("the adapter died", "replace it")),
            }
        }
        found
    }

    fn arm(&mut self) -> Wakeup {
        let mut world = self.enter();
        match world.node(self.rank).inbox.is_empty() {
            _ if !world.traits.has_wait_object => Wakeup::None,
            true => Wakeup::Descriptor(0),
            false => Wakeup::Busy,
        }
    }
}

fn read(region: Region) -> Vec<u8> {
    // SAFETY: the job keeps every buffer until it is dropped.
    unsafe { std::slice::from_raw_parts(region.start(), region.size()) }.to_vec()
}

fn write(into: Region, bytes: &[u8]) {
    assert_eq!(into.size(), bytes.len());
    // SAFETY: the job keeps every buffer until it is dropped, and they do not overlap.
    unsafe { std::ptr::copy_nonoverlapping(bytes.as_ptr(), into.start(), bytes.len()) };
}

fn lend(world: &mut World, rank: usize, chunk: Chunk) -> Result<(), Refusal> {
    let traits = world.traits;
    if world.happens(traits.chance_of_no_registration) {
        return Err(Refusal::CannotRegister);
    }
    if world.happens(traits.chance_of_again) {
        return Err(Refusal::Again);
    }
    let node = world.node(rank);
    node.counts.chunks += 1;
    assert!(node.lent.insert(chunk.token, chunk.region).is_none());
    Ok(())
}

impl Host for Process {
    fn now(&self) -> Duration {
        self.enter().now
    }

    fn coarse_now(&self) -> Duration {
        self.enter().now
    }

    fn relax(&mut self) {
        self.enter().now += Duration::from_millis(1);
    }

    fn probe_port(&self) -> Option<SocketAddr> {
        Some((self.ip(), self.rank as u16).into())
    }

    fn network_namespace(&self) -> u64 {
        self.ip().to_bits().into()
    }

    fn probe(&mut self, peer: PeerId, port: SocketAddr, patience: Duration) {
        let mut world = self.enter();
        let mut probe = Probe {
            peer,
            to: port.port().into(),
            began: world.now,
            patience,
            tries: 0,
            answer: None,
        };
        world.advance(self.rank, &mut probe);
        let node = world.node(self.rank);
        node.counts.probes += 1;
        node.probes.push(probe);
    }

    fn answers(&mut self) -> Vec<(PeerId, Answer)> {
        let (mut world, mut answers) = (self.enter(), Vec::new());
        for mut probe in std::mem::take(&mut world.node(self.rank).probes) {
            match world.advance(self.rank, &mut probe) {
                Some(answer) => answers.push((probe.peer, answer)),
                None => world.node(self.rank).probes.push(probe),
            }
        }
        answers
    }

    fn silence_of(&mut self, _: IpAddr) -> Option<Duration> {
        self.enter().is_trickling.then_some(Duration::ZERO)
    }

    fn close_probe_port(&mut self) {
        self.enter().node(self.rank).has_closed_port = true;
    }

    fn has_spare_descriptor(&self) -> bool {
        !self.enter().node(self.rank).has_no_descriptor
    }

    fn is_accessible(&self, _: Region, _: Access) -> bool {
        !self.enter().node(self.rank).has_bad_buffers
    }

    fn warn(&mut self, text: &str) {
        self.enter().node(self.rank).warnings.push(text.into());
    }

    fn abort(&mut self, text: &str) -> ! {
        panic!("the job was ended: {text}")
    }
}

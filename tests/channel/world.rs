//! The hosts and wires that simulated fabrics share.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use fastrand::Rng;
use tagmq::internals::Region;
use tagmq::internals::engine::{Header, PeerId};
use tagmq::internals::transport::Fault;
use tagmq::internals::transport::network::{
    Answer, Chunk, Credit, CreditTerms, Packing, PoolSizes, Token,
};

const PACKET_SIZE: usize = 1024;
/// From here on, each rank shares the host of the one that is this much lower.
pub const FIRST_NEIGHBOUR: usize = 1 << 15;

/// How the fabric behaves. Chances are in hundredths.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    pub packet_size: usize,
    pub eager: usize,
    pub packing: Packing,
    pub window: usize,
    /// Packets up to this size are done at once.
    pub inject_size: usize,
    pub injects: Injects,
    pub chunk_size: usize,
    /// How many chunks may be posted at once.
    pub slots: usize,
    /// Whether a chunk waits for a round trip of the library's own.
    pub has_rendezvous: bool,
    pub offers: Offers,
    pub has_wait_object: bool,
    /// With more unread bytes than this, it keeps its last message until its next poll or send.
    pub sure_room: Option<usize>,
    /// The queues that a send would block on, which the world then checks are never overrun.
    pub credit: Option<CreditTerms>,
    pub pools: PoolSizes,
    /// Each packet and completion is late by a random part of this, which reorders them.
    pub delay: Duration,
    /// Whether a send completes only once the receiver has polled.
    pub acknowledges_when_polled: bool,
    pub chance_of_again: u8,
    pub chance_of_no_registration: u8,
    /// Whether its packets meet the same firewalls as a probe.
    pub is_ip: bool,
    pub needs_goodbye: bool,
    pub hides_resets: bool,
    pub letting_go: LettingGo,
}

/// The records that the fabric takes straight from the user's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Injects {
    None,
    /// Those whose header fits a tag, as PSM does.
    Bare,
    /// Those that it can copy, with a frame, into this many bytes.
    Copied(usize),
}

/// What the fabric does with a payload whose receive is not known yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offers {
    Never,
    Sent,
    Exposed,
}

/// What makes the fabric give back a chunk that it is sending.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LettingGo {
    Disconnect,
    Shutdown,
    Nothing,
}

#[derive(Clone)]
pub struct Shared(Arc<Mutex<World>>);

pub struct World {
    pub traits: Traits,
    pub random: Rng,
    pub now: Duration,
    pub ranks_per_host: usize,
    /// What a firewall says to every probe.
    pub firewall: Option<Answer>,
    /// What a queue adds to each trip. It keeps the order.
    pub latency: Duration,
    /// Whether the kernel sees bytes coming in, though the fabric has nothing whole to report.
    pub is_trickling: bool,
    /// Whether the fabric refuses every send, as one that never connects does.
    pub is_unconnected: bool,
    /// How many of the coming packets reach their receiver unreadable.
    pub packets_to_garble: usize,
    pub nodes: HashMap<usize, Node>,
}

/// One process, as the fabric and its kernel see it.
#[derive(Default)]
pub struct Node {
    /// The ranks whose addresses its fabric has been given.
    pub known: Vec<usize>,
    pub is_dead: bool,
    pub is_cut_off: bool,
    pub has_closed_port: bool,
    pub has_no_descriptor: bool,
    pub has_bad_buffers: bool,
    /// Each with when it may be found.
    pub inbox: Vec<(Duration, Item)>,
    /// What it has called sent and still holds, with the receiver.
    pub tails: Vec<(usize, Item)>,
    pub posted: Vec<Chunk>,
    /// By receiver and tag.
    pub offers: HashMap<(usize, u64), Chunk>,
    /// The chunks whose tokens have not completed.
    pub lent: HashMap<Token, Region>,
    pub probes: Vec<Probe>,
    pub warnings: Vec<String>,
    pub counts: Counts,
}

/// A connection to a probe port, which the kernel tries again after 1, 3, 7 and more seconds.
pub struct Probe {
    pub peer: PeerId,
    pub to: usize,
    pub began: Duration,
    pub patience: Duration,
    pub tries: u32,
    /// With when it gets back.
    pub answer: Option<(Duration, Answer)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Of any method of the fabric or the host.
    pub calls: usize,
    pub send_attempts: usize,
    pub packets: usize,
    pub injects: usize,
    /// Of both of those, on the wire.
    pub bytes: usize,
    /// The payload that the fabric has copied in order to inject it.
    pub copied: usize,
    pub credits: usize,
    pub chunks: usize,
    pub probes: usize,
}

pub enum Item {
    /// With the sender, and the token that is completed on arrival.
    Packet(usize, Vec<u8>, Option<Token>),
    Record(usize, u32, Header, Vec<u8>),
    Credit(usize, Credit),
    Garbled,
    Chunk(usize, Chunk),
    /// The payload of that rank's offer, with where it goes.
    Fetched(usize, Chunk),
    /// A chunk that the kernel has copied, with its sender and tag.
    Payload(usize, u64, Vec<u8>),
    Completion(Token, Result<(), Fault>),
    Broken(PeerId),
    AdapterDied,
}

impl Traits {
    pub const RDMA: Self = Self {
        packet_size: PACKET_SIZE,
        eager: 4 * PACKET_SIZE,
        packing: Packing::WhenBlocked,
        window: 8,
        inject_size: 256,
        injects: Injects::None,
        slots: usize::MAX,
        has_rendezvous: false,
        offers: Offers::Never,
        has_wait_object: true,
        sure_room: None,
        credit: None,
        pools: PoolSizes {
            descriptors: 64,
            buffers: 32,
        },
        chunk_size: 4096,
        delay: Duration::ZERO,
        acknowledges_when_polled: true,
        chance_of_again: 0,
        chance_of_no_registration: 0,
        is_ip: false,
        needs_goodbye: false,
        hides_resets: false,
        letting_go: LettingGo::Disconnect,
    };

    pub const TCP: Self = Self {
        packing: Packing::InBursts,
        window: 64,
        inject_size: 0,
        acknowledges_when_polled: false,
        is_ip: true,
        hides_resets: true,
        ..Self::RDMA
    };

    /// As PSM is, with small limits.
    pub const fn blocking(window: u32, is_pooled: bool) -> Self {
        Self {
            packing: Packing::Never,
            inject_size: PACKET_SIZE,
            injects: Injects::Bare,
            credit: Some(CreditTerms {
                outgoing: window,
                incoming: window,
                inline: 64,
                slot_bits: 8,
                slot_cost: 1,
                is_pooled,
            }),
            ..Self::RDMA
        }
    }

    pub fn any(random: &mut Rng) -> Self {
        let any = Self::any_without_credit(random);
        let blocking = Self::blocking([4, 16, 48][random.usize(..3)], random.bool());
        match random.u8(..4) {
            0 => Self {
                packing: Packing::Never,
                sure_room: None,
                credit: blocking.credit,
                ..any
            },
            _ => any,
        }
    }

    fn any_without_credit(random: &mut Rng) -> Self {
        let injects = [Injects::None, Injects::Bare, Injects::Copied(104)][random.usize(..3)];
        Self {
            injects,
            sure_room: (injects == Injects::None && random.bool()).then_some(3000),
            packing: [Packing::Never, Packing::WhenBlocked, Packing::InBursts][random.usize(..3)],
            window: [2, 8, 64][random.usize(..3)],
            inject_size: [0, 100, PACKET_SIZE][random.usize(..3)],
            slots: [3, usize::MAX][random.usize(..2)],
            offers: [Offers::Never, Offers::Sent, Offers::Exposed][random.usize(..3)],
            chunk_size: [700, 4096, 1 << 30][random.usize(..3)],
            delay: Duration::from_micros([0, 50, 5000][random.usize(..3)]),
            acknowledges_when_polled: random.bool(),
            chance_of_again: [0, 10, 70][random.usize(..3)],
            chance_of_no_registration: [0, 15, 60][random.usize(..3)],
            is_ip: random.bool(),
            needs_goodbye: random.bool(),
            hides_resets: true,
            ..Self::RDMA
        }
    }
}

impl Shared {
    pub fn new(traits: Traits, seed: u64) -> Self {
        Self(Arc::new(Mutex::new(World {
            traits,
            random: Rng::with_seed(seed),
            now: Duration::ZERO,
            ranks_per_host: 1,
            firewall: None,
            latency: Duration::ZERO,
            is_trickling: false,
            is_unconnected: false,
            packets_to_garble: 0,
            nodes: HashMap::new(),
        })))
    }

    pub fn lock(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap_or_else(|error| error.into_inner())
    }
}

impl World {
    pub fn node(&mut self, rank: usize) -> &mut Node {
        self.nodes.entry(rank).or_default()
    }

    pub fn happens(&mut self, chance: u8) -> bool {
        self.random.u8(..100) < chance
    }

    /// Has `to` find the item after a while.
    pub fn post(&mut self, to: usize, item: Item) {
        let flights = match item {
            Item::Completion(..) => 0,
            Item::Fetched(..) => 2,
            Item::Chunk(..) if self.traits.has_rendezvous => 3,
            _ => 1,
        };
        let delay = self.random.u64(..=self.traits.delay.as_nanos() as u64);
        let due = self.now + flights * self.latency + Duration::from_nanos(delay);
        self.node(to).inbox.push((due, item));
    }

    /// Fails where a library with [`CreditTerms`] would block on a message of `len` bytes.
    pub fn assert_room(&self, from: usize, to: usize, len: usize) {
        let Some(terms) = self.traits.credit else {
            return;
        };
        let unread = |node: &Node| -> Vec<usize> {
            let lengths = node.inbox.iter().filter_map(|(_, item)| match item {
                Item::Packet(it, bytes, _) | Item::Record(it, .., bytes) => {
                    (*it == from).then_some(bytes.len())
                }
                _ => None,
            });
            lengths.collect()
        };
        let cost = |all: &[usize]| all.iter().map(|&len| terms.cost(len)).sum::<u32>();
        let queued = self.nodes.get(&to).map(unread).unwrap_or_default();
        let fits = cost(&queued) + terms.cost(len) <= terms.outgoing;
        assert!(fits || queued.is_empty(), "it would block on the queue");
        if terms.is_pooled {
            let mut all = Vec::from_iter(self.nodes.values().flat_map(unread).chain([len]));
            assert!(
                cost(&all) <= self.traits.pools.descriptors,
                "it would block for a descriptor"
            );
            all.retain(|&len| len > terms.inline);
            assert!(
                cost(&all) <= self.traits.pools.buffers,
                "it would block for a buffer"
            );
        }
    }

    /// As `post`, for a message that the fabric may hold back.
    pub fn transmit(&mut self, from: usize, to: usize, item: Item) {
        self.release_tails(from, |it| it == to);
        let len = |item: &Item| match item {
            Item::Packet(it, bytes, _) | Item::Payload(it, _, bytes) if *it == from => bytes.len(),
            _ => 0,
        };
        let unread: usize = self.node(to).inbox.iter().map(|it| len(&it.1)).sum();
        match self.traits.sure_room {
            Some(room) if unread + len(&item) > room => self.node(from).tails.push((to, item)),
            _ => self.post(to, item),
        }
    }

    pub fn release_tails(&mut self, from: usize, is_for: impl Fn(usize) -> bool) {
        for (to, item) in Vec::from_iter(self.node(from).tails.extract_if(.., |it| is_for(it.0))) {
            self.post(to, item);
        }
    }

    /// Loses all that is on its way from one rank to another, and tells neither. A packet that was
    /// not yet acknowledged fails, as its sender still has it.
    pub fn reset(&mut self, from: usize, to: usize) {
        let is_lost = |(_, item): &mut (Duration, Item)| {
            use Item::{Chunk, Fetched, Packet, Payload, Record};
            matches!(item, Packet(it, ..) | Record(it, ..) | Chunk(it, _) | Fetched(it, _) | Payload(it, ..) if *it == from)
        };
        for (_, item) in Vec::from_iter(self.node(to).inbox.extract_if(.., is_lost)) {
            if let Item::Packet(.., Some(token)) = item {
                self.post(from, Item::Completion(token, Err(wire_fault())));
            }
        }
    }

    /// Returns the probe's outcome, once it has one.
    pub fn advance(&mut self, from: usize, probe: &mut Probe) -> Option<Answer> {
        let (now, to) = (self.now, probe.to);
        let next_try = probe.began + Duration::from_secs((1 << probe.tries) - 1);
        if probe.answer.is_none() && next_try <= now {
            probe.tries += 1;
            let firewall = self.firewall;
            let answer = match firewall {
                _ if self.node(from).has_no_descriptor => Answer::NoDescriptor,
                Some(answer) => answer,
                None if self.node(from).is_cut_off
                    || self.node(to % FIRST_NEIGHBOUR).is_cut_off =>
                {
                    Answer::Silence
                }
                None if self.node(to).is_dead || self.node(to).has_closed_port => Answer::Refused,
                None => Answer::Accepted,
            };
            probe.answer = (answer != Answer::Silence).then_some((now + 2 * self.latency, answer));
        }
        let answer = probe.answer.filter(|&(due, _)| due <= now).map(|it| it.1);
        answer.or((probe.began + probe.patience <= now).then_some(Answer::Silence))
    }

    pub fn is_path_open(&mut self, from: usize, to: usize) -> bool {
        !self.node(from).is_cut_off && !self.node(to).is_cut_off && !self.node(to).is_dead
    }
}

pub fn peer(rank: usize) -> PeerId {
    PeerId(rank as u32 + 1)
}

pub fn rank(peer: PeerId) -> usize {
    peer.index() - 1
}

pub fn wire_fault() -> Fault {
    Fault::new("the wire broke", "mend it")
}

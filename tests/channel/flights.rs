//! Counts what one message costs between two real engines, for the abilities of each fabric.
//!
//! The table in `docs/transports.md` comes from these figures.

use std::time::Duration;

use rstest::rstest;
use tagmq::internals::Region;
use tagmq::internals::engine::{
    Client, Engine, Envelope, Handoff, Header, Injection, Mode, Offer, OfferKey, Outcome, Path,
    PeerId, Sink, Source, Started, Taking, TransferId, Wire,
};
use tagmq::internals::matching::{Key, Pattern};
use tagmq::internals::transport::network::{Contact, CreditTerms, Network, Packing, PoolSizes};

use crate::job::{Rank, pattern, worker};
use crate::world::{Injects, Offers, Shared, Traits, peer};

const FLIGHT: Duration = Duration::from_micros(10);
const KIB: usize = 1 << 10;

const PSM2: Traits = Traits {
    packet_size: 8104,
    eager: 64 * KIB,
    packing: Packing::Never,
    window: 48,
    inject_size: 8104,
    injects: Injects::Bare,
    chunk_size: 1 << 30,
    has_rendezvous: true,
    offers: Offers::Sent,
    credit: Some(CreditTerms {
        outgoing: 48,
        incoming: 48,
        inline: 128,
        slot_bits: 13,
        slot_cost: 1,
        is_pooled: true,
    }),
    pools: PoolSizes {
        descriptors: 3072,
        buffers: 896,
    },
    ..Traits::RDMA
};
const UCX: Traits = Traits {
    credit: None,
    packing: Packing::WhenBlocked,
    window: 64,
    injects: Injects::Copied(256),
    ..PSM2
};
const VERBS: Traits = Traits {
    packet_size: 16 * KIB,
    inject_size: 16 * KIB,
    injects: Injects::Copied(16 * KIB),
    offers: Offers::Exposed,
    ..UCX
};
const EFA: Traits = Traits {
    injects: Injects::Copied(256),
    ..VERBS
};
const CXI: Traits = Traits {
    offers: Offers::Never,
    ..EFA
};
const TCP: Traits = Traits {
    packet_size: 64 * KIB + 40,
    eager: 64 * KIB,
    chunk_size: 1 << 30,
    ..Traits::TCP
};

/// One-way trips until the receive ends, the sender's packets, the bytes in them beyond the
/// payload, and the copies that tagmq makes at both ends, in hundredths of the payload.
type Cost = (u32, usize, usize, usize);

#[rstest]
#[case::psm_and_psm2(PSM2, [(1, 1, 0, 100), (1, 1, 0, 100), (1, 9, 40, 111), (3, 1, 64, 0)])]
#[case::ucx(UCX, [(1, 1, 40, 200), (1, 1, 40, 200), (1, 9, 360, 200), (3, 1, 64, 0)])]
#[case::verbs(VERBS, [(1, 1, 40, 200), (1, 1, 40, 200), (1, 5, 200, 200), (3, 1, 64, 0)])]
#[case::efa(EFA, [(1, 1, 40, 200), (1, 1, 40, 200), (1, 5, 200, 200), (3, 1, 64, 0)])]
#[case::cxi(CXI, [(1, 1, 40, 200), (1, 1, 40, 200), (1, 5, 200, 200), (5, 1, 64, 0)])]
#[case::tcp(TCP, [(1, 1, 40, 200), (1, 1, 40, 200), (1, 1, 40, 200), (3, 1, 64, 0)])]
fn a_message_costs_what_the_manual_says(#[case] traits: Traits, #[case] expected: [Cost; 4]) {
    let mut pair = Pair::new(traits);
    let costs = [8, 8000, 64 * KIB, 1024 * KIB].map(|len| pair.measure(len, Layout::Contiguous));
    assert_eq!(costs, expected);
}

#[rstest]
fn a_refused_offer_adds_no_flight(#[values(PSM2, UCX, VERBS)] traits: Traits) {
    let offers = Offers::Never;
    let [offered, plain] = [traits, Traits { offers, ..traits }]
        .map(|traits| Pair::new(traits).measure(80 * KIB, Layout::Scattered));
    assert_eq!((offered, offered.0), (plain, 3));
}

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Contiguous,
    Scattered,
}

struct Pair {
    world: Shared,
    ends: [(Engine<Ledger>, Port); 2],
}

/// The requests that have come back.
#[derive(Default)]
struct Ledger(Vec<Buffer>);

struct Buffer {
    bytes: Vec<u8>,
    layout: Layout,
    copied: usize,
}

struct Port(Box<dyn Network>);

impl Pair {
    fn new(traits: Traits) -> Self {
        let world = Shared::new(traits, 1);
        world.lock().latency = FLIGHT;
        let ends = [0, 1].map(|index| {
            let mut engine = Engine::new(Ledger::default(), 64 << 20, 2);
            let mut network = Rank::open(&world, index).network;
            // The engine must number its peer as the simulated fabric does.
            for _ in 0..=1 - index {
                engine.add_peer(network.limits(), engine.first_credit());
            }
            let contact = Contact {
                peer: peer(1 - index),
                worker: worker(1 - index),
                address: &Rank::open(&world, 1 - index).network.address(),
            };
            network.connect(&[contact]).unwrap();
            (engine, Port(network))
        });
        let mut pair = Self { world, ends };
        // Links open on first use.
        pair.ends.swap(0, 1);
        pair.pass(peer(0), 8, Layout::Contiguous);
        pair.ends.swap(0, 1);
        pair.pass(peer(1), 8, Layout::Contiguous);
        pair
    }

    fn measure(&mut self, len: usize, layout: Layout) -> Cost {
        let counts = |pair: &Self| pair.world.lock().node(0).counts;
        let before = counts(self);
        let (flights, copied) = self.pass(peer(1), len, layout);
        let after = counts(self);
        let (bytes, copied) = (
            after.bytes - before.bytes,
            copied + after.copied - before.copied,
        );
        let packets = after.packets + after.injects - before.packets - before.injects;
        let overhead = if bytes < len { bytes } else { bytes - len };
        (flights, packets, overhead, 100 * copied / len)
    }

    /// Sends to a posted receive. Returns the flights that it took, and the bytes that engines copied.
    fn pass(&mut self, to: PeerId, len: usize, layout: Layout) -> (u32, usize) {
        let buffer = |bytes, layout| Buffer {
            bytes,
            layout,
            copied: 0,
        };
        let (key, payload) = (Key::new(1, 0, 5), pattern(len, len));
        let [(sender, port), (receiver, _)] = &mut self.ends;
        receiver.receive(Pattern { key, mask: key }, buffer(vec![0; len], layout));
        let send = buffer(payload.clone(), Layout::Contiguous);
        if sender.inject(port, to, key, &payload).is_sent() {
            sender.client.0.push(send);
        } else if let Started::Finished(send) = sender.send(port, to, key, Mode::Standard, send) {
            sender.client.0.push(send);
        }
        let mut flights = 0;
        for _ in 0..20 {
            for (engine, port) in &mut self.ends {
                while port.0.poll(engine) | engine.resume(port) {}
            }
            flights += u32::from(self.ends[1].0.client.0.is_empty());
            self.world.lock().now += FLIGHT;
        }
        let [sent, received] = [0, 1].map(|end| self.ends[end].0.client.0.pop().unwrap());
        assert!(received.bytes == payload);
        (flights, sent.copied + received.copied)
    }
}

impl Client for Ledger {
    type Send = Buffer;
    type Receive = Buffer;

    fn sent(&mut self, send: Buffer, outcome: Outcome) {
        assert_eq!(outcome, Outcome::Done);
        self.0.push(send);
    }

    fn received(&mut self, receive: Buffer, _: Envelope, outcome: Outcome) {
        self.sent(receive, outcome);
    }
}

impl Source for Buffer {
    fn size(&self) -> usize {
        self.bytes.len()
    }

    fn read(&mut self, offset: usize, into: &mut [u8]) -> usize {
        into.copy_from_slice(&self.bytes[offset..][..into.len()]);
        self.copied += into.len();
        into.len()
    }

    fn bytes(&self) -> Option<&[u8]> {
        Some(&self.bytes)
    }

    fn region(&self) -> Option<Region> {
        // SAFETY: the bytes stay in place for as long as the request.
        Some(unsafe { Region::new(self.bytes.as_ptr(), self.bytes.len()) })
    }
}

impl Sink for Buffer {
    fn capacity(&self) -> usize {
        self.bytes.len()
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
        self.copied += bytes.len();
    }

    fn region(&mut self) -> Option<Region> {
        // SAFETY: the bytes stay in place for as long as the request.
        let whole = unsafe { Region::new(self.bytes.as_mut_ptr(), self.bytes.len()) };
        (self.layout == Layout::Contiguous).then_some(whole)
    }
}

impl Wire for Port {
    fn send(
        &mut self,
        to: PeerId,
        header: Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Option<Handoff> {
        let len = fill(self.0.reserve(to, len)?);
        Some(self.0.commit(to, header, len))
    }

    fn inject(&mut self, to: PeerId, header: Header, bytes: &[u8]) -> Injection {
        self.0.inject(to, header, bytes)
    }

    fn receive_bulk(&mut self, from: PeerId, id: TransferId, into: Region, _: u64) -> Path {
        (self.0.receive_bulk(from, id, into)).map_or(Path::Stream, Path::Direct)
    }

    fn send_bulk(&mut self, to: PeerId, id: TransferId, from: Region, ticket: u64) {
        self.0.send_bulk(to, id, from, ticket);
    }

    fn offer(&mut self, to: PeerId, send: TransferId, from: Region) -> Option<OfferKey> {
        self.0.offer(to, send, from)
    }

    fn take_offer(
        &mut self,
        from: PeerId,
        id: TransferId,
        into: Region,
        it: Offer,
    ) -> Option<Taking> {
        self.0.take_offer(from, id, into, it)
    }

    fn refuse_offer(&mut self, from: PeerId, send: TransferId) {
        self.0.refuse_offer(from, send);
    }

    fn end_offer(&mut self, to: PeerId, send: TransferId, is_answered: bool) {
        self.0.end_offer(to, send, is_answered);
    }
}

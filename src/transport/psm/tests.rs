//! What only an adapter can show, on a model of one.

use std::collections::HashMap;
use std::time::Duration;

use super::address::Address;
use super::fabric::PsmFabric;
use super::library::adapter_model::{Model, UNREACHABLE};
use crate::engine::{Flow, Header, PeerId};
use crate::settings::Settings;
use crate::sys::region::Region;
use crate::transport::network::Contact;
use crate::transport::network::{Chunk, Events, Fabric, Injected, Refusal, Sent, Token};
use crate::transport::{Fault, Opening, WorkerId};

/// Its number is its worker's id, and every other rank's number for it.
struct Rank {
    number: u32,
    fabric: PsmFabric<Model>,
    sent: HashMap<u32, u32>,
    heard: Heard,
}

#[derive(Default)]
struct Heard {
    /// The first byte of each message. A test with records has only one sender of them.
    messages: Vec<u8>,
    completed: Vec<(Token, bool)>,
    broken: Vec<(PeerId, Fault)>,
}

impl Rank {
    fn open(model: &Model, number: u32) -> Self {
        Self::open_in(model, number, [3; 16])
    }

    fn open_in(model: &Model, number: u32, job_key: [u8; 16]) -> Self {
        let opening = Opening {
            settings: &Settings::default(),
            worker: WorkerId(number.into()),
            job_key,
            ranks: 1,
            local_rank: 0,
            local_ranks: 1,
            is_oversubscribed: false,
        };
        Self {
            number,
            fabric: PsmFabric::open(model.library(), &opening).unwrap(),
            sent: HashMap::new(),
            heard: Heard::default(),
        }
    }

    fn add(&mut self, peers: &[(u32, Vec<u8>)]) -> Result<(), (PeerId, Fault)> {
        let contacts = peers.iter().map(|(number, address)| Contact {
            peer: PeerId(*number),
            worker: WorkerId((*number).into()),
            address,
        });
        self.fabric.add_peers(&Vec::from_iter(contacts))
    }

    fn contact(&self) -> (u32, Vec<u8>) {
        (self.number, self.fabric.address())
    }

    /// As a channel does: the short cut first, and otherwise a packet.
    fn send(&mut self, to: u32, len: usize) -> Result<Sent, Refusal> {
        let (peer, sequence) = (PeerId(to), self.sent.entry(to).or_default());
        let mut bytes = vec![*sequence as u8; len];
        let token = Token::Packet(peer, *sequence);
        let sent = match (self.fabric).inject(peer, *sequence, Header::plain(0, 0), &bytes) {
            Injected::Yes => Sent::Done,
            Injected::No => self.fabric.send(peer, &mut bytes, len, token)?,
        };
        *sequence += 1;
        Ok(sent)
    }

    fn poll(&mut self) {
        while self.fabric.poll(&mut self.heard) {}
    }
}

/// Rank 1, and `count` others that are connected to it.
fn star(model: &Model, count: u32) -> (Rank, Vec<Rank>) {
    let mut hub = Rank::open(model, 1);
    let mut others = Vec::from_iter((2..2 + count).map(|number| Rank::open(model, number)));
    hub.add(&Vec::from_iter(others.iter().map(Rank::contact)))
        .unwrap();
    for other in &mut others {
        other.add(&[hub.contact()]).unwrap();
    }
    (hub, others)
}

#[test]
fn sends_to_a_sleeper_need_no_acknowledgement_and_stop_short_of_the_flows_limit() {
    for len in [4, 64, 8000] {
        let (mut hub, mut others) = star(&Model::default(), 1);
        for _ in 0..3 {
            let sent = Vec::from_iter((0..200).map_while(|_| hub.send(2, len).ok()));
            assert!(sent.len() >= 36 && sent.iter().all(|&sent| sent == Sent::Done));
            assert_eq!(hub.send(2, len), Err(Refusal::Again));
            others[0].poll();
            hub.poll();
        }
        let expected = (0..hub.sent[&2]).map(|sequence| sequence as u8);
        assert_eq!(others[0].heard.messages, Vec::from_iter(expected));
    }
}

#[test]
fn many_sleepers_leave_the_library_room_for_a_peer_that_runs() {
    for len in [8, 1000] {
        let (mut hub, mut others) = star(&Model::default(), 60);
        for peer in 3..62 {
            while hub.send(peer, len).is_ok() {}
        }
        for _ in 0..100 {
            assert_eq!(hub.send(2, len), Ok(Sent::Done));
            others[0].poll();
            hub.poll();
        }
    }
}

#[test]
fn once_sleepers_have_every_buffer_only_long_messages_wait() {
    let (mut hub, mut others) = star(&Model::default(), 200);
    for peer in 3..202 {
        while hub.send(peer, 1000).is_ok() {}
    }
    assert_eq!(hub.send(2, 1000), Err(Refusal::Again));
    assert_eq!(hub.send(2, 128), Ok(Sent::Done));
    others.iter_mut().for_each(Rank::poll);
    hub.poll();
    assert_eq!(hub.send(2, 1000), Ok(Sent::Done));
    for other in &others[1..] {
        let sent = hub.sent[&other.number];
        assert_eq!(other.heard.messages.len(), sent as usize);
    }
}

#[test]
fn no_send_waits_for_credit_that_hundreds_of_quiet_peers_withhold() {
    for len in [8, 1000] {
        let (mut hub, mut others) = star(&Model::default(), 400);
        for _ in 0..12 {
            for peer in 2..402 {
                assert_eq!(hub.send(peer, len), Ok(Sent::Done));
            }
            others.iter_mut().for_each(Rank::poll);
            hub.poll();
        }
    }
}

#[test]
fn jobs_with_different_keys_do_not_take_each_other_for_reachable() {
    let model = Model::default();
    let name = |key| Rank::open_in(&model, 1, key).fabric.abilities().name;
    assert_eq!(name([3; 16]), name([3; 16]));
    assert_ne!(name([3; 16]), name([4; 16]));
}

#[test]
fn offers_to_a_sleeper_stop_short_of_the_flows_limit_and_go_on_once_it_polls() {
    let (mut hub, mut others) = star(&Model::default(), 1);
    let (from, mut tags) = (vec![7_u8; 100_000], 0..);
    for _ in 0..3 {
        let mut offer = |tag: u32| {
            let chunk = Chunk {
                peer: PeerId(2),
                tag: tag.into(),
                // SAFETY: the model copies the bytes within the call.
                region: unsafe { Region::new(from.as_ptr(), from.len()) },
                token: Token::Chunk(PeerId(2), tag, 0),
            };
            hub.fabric.offer(chunk).is_some() && hub.send(2, 56) == Ok(Sent::Done)
        };
        let offered = tags.by_ref().take_while(|&tag| offer(tag)).count();
        assert!((12..=24).contains(&offered), "{offered}");
        while hub.send(2, 8).is_ok() {}
        others[0].poll();
        hub.poll();
    }
}

#[test]
fn a_chunk_lands_in_place_and_an_unsent_one_can_be_withdrawn() {
    let (mut hub, mut others) = star(&Model::default(), 1);
    let (from, mut into) = (vec![7_u8; 1 << 20], vec![0_u8; 1 << 20]);
    // SAFETY: every chunk has completed before its buffer is read or freed.
    let regions = [from.as_ptr(), into.as_mut_ptr()].map(|at| unsafe { Region::new(at, 1 << 20) });
    let chunk = |peer, tag, region| Chunk {
        peer: PeerId(peer),
        tag,
        region,
        token: Token::Chunk(PeerId(peer), tag as u32, 0),
    };
    let [unsent, posted] = [5, 6].map(|tag| chunk(1, tag, regions[1]));
    let receiver = &mut others[0];
    receiver.fabric.post_chunk(unsent).unwrap();
    receiver.fabric.post_chunk(posted).unwrap();
    hub.fabric.send_chunk(chunk(2, 6, regions[0])).unwrap();
    receiver.fabric.cancel(unsent.token);
    receiver.poll();
    hub.poll();
    let expected = [(posted.token, true), (unsent.token, false)];
    assert_eq!(receiver.heard.completed, expected);
    assert!(matches!(hub.heard.completed[..], [(_, true)]));
    assert!(from == into);
}

#[test]
fn a_large_job_gets_as_long_to_connect_as_under_open_mpis_own_mtl() {
    let model = Model::default();
    let peer = |number: u32| {
        let address = Address {
            endpoint: number.into(),
            window: 32,
            process: 0,
            landmark: 0,
        };
        (number, address.encode())
    };
    Rank::open(&model, 1)
        .add(&Vec::from_iter((2..4098).map(peer)))
        .unwrap();
    let timeout = Duration::from_nanos(model.wire().connect_timeout_ns as u64);
    assert_eq!(timeout, Duration::from_secs(2048));
}

#[test]
fn a_peer_on_the_same_adapter_is_explained() {
    let model = Model::default();
    model.wire().connect_code = UNREACHABLE;
    let (mut rank, other) = (Rank::open(&model, 1), Rank::open(&model, 2));
    let (_, fault) = rank.add(&[other.contact()]).unwrap_err();
    assert!(fault.remedy.contains("shm,psm2"), "{fault}");
}

#[test]
fn a_slow_new_peer_does_not_hold_up_a_running_rank() {
    for code in [0, UNREACHABLE] {
        let model = Model::default();
        let (mut hub, _others) = star(&model, 1);
        let late = Rank::open(&model, 3);
        model.wire().connect_code = code;
        let gate = model.gate.lock().unwrap();
        hub.add(&[late.contact()]).unwrap();
        hub.poll();
        assert_eq!(
            [2, 3].map(|to| hub.send(to, 8)),
            [2, 3].map(|_| Err(Refusal::Again))
        );
        drop(gate);
        while hub.fabric.has_unfinished() {
            hub.poll();
        }
        assert_eq!(hub.send(2, 8), Ok(Sent::Done));
        assert_eq!(hub.send(3, 8).is_ok(), code == 0);
        assert_eq!(matches!(hub.heard.broken[..], [(PeerId(3), _)]), code != 0);
    }
}

impl Events for Heard {
    fn packet(&mut self, bytes: &[u8]) -> Flow {
        self.messages.push(bytes[0]);
        Flow::Continue
    }

    fn record(&mut self, _: PeerId, sequence: u32, bits: u32, _: Header, bytes: &[u8]) -> Flow {
        assert_eq!(
            sequence.wrapping_sub(self.messages.len() as u32) % (1 << bits),
            0
        );
        self.packet(bytes)
    }

    fn dropped(&mut self) {
        panic!("a message was dropped");
    }

    fn completed(&mut self, token: Token, outcome: Result<(), Fault>) {
        self.completed.push((token, outcome.is_ok()));
    }

    fn recycle(&mut self, _: Vec<u8>) {}

    fn broken(&mut self, peer: PeerId, fault: Fault) {
        self.broken.push((peer, fault));
    }

    fn failed(&mut self, fault: Fault) {
        panic!("{fault}");
    }
}

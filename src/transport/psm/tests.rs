//! What only an adapter can show, on a model of one.

use std::time::Duration;

use super::address::Address;
use super::fabric::PsmFabric;
use super::library::adapter_model::{Model, UNREACHABLE};
use crate::engine::{Flow, Handoff, Header, Listener, Loss, Moved, PeerId, TransferId};
use crate::settings::Settings;
use crate::sys::region::Region;
use crate::transport::channel::Channel;
use crate::transport::network::{Chunk, Contact, Events, Fabric, Timeless};
use crate::transport::network::{Network, Refusal, Sent, Token};
use crate::transport::{Fault, Opening, WorkerId};

/// Its number is its worker's id, and every other rank's number for it.
struct Rank {
    number: u32,
    network: Channel<PsmFabric<Model>, Timeless>,
    /// To all peers together.
    sent: usize,
    heard: Heard,
}

#[derive(Default)]
struct Heard {
    /// The first byte of each message.
    messages: Vec<u8>,
    completed: Vec<(Token, bool)>,
    broken: Vec<(PeerId, Fault)>,
}

fn opening(settings: &Settings, number: u32, job_key: [u8; 16]) -> Opening<'_> {
    Opening {
        settings,
        worker: WorkerId(number.into()),
        job_key,
        ranks: 1,
        local_rank: 0,
        local_ranks: 1,
        is_oversubscribed: false,
    }
}

fn fabric(model: &Model, number: u32, job_key: [u8; 16]) -> PsmFabric<Model> {
    let settings = Settings::default();
    PsmFabric::open(model.library(), &opening(&settings, number, job_key)).unwrap()
}

fn contact(number: u32, address: &[u8]) -> Contact<'_> {
    Contact {
        peer: PeerId(number),
        worker: WorkerId(number.into()),
        address,
    }
}

/// The fabrics 1 and 2, which are connected.
fn pair(model: &Model) -> [PsmFabric<Model>; 2] {
    let [mut one, mut other] = [1, 2].map(|number| fabric(model, number, KEY));
    one.add_peers(&[contact(2, &other.address())]).unwrap();
    other.add_peers(&[contact(1, &one.address())]).unwrap();
    [one, other]
}

const KEY: [u8; 16] = [3; 16];

impl Rank {
    fn open(model: &Model, number: u32) -> Self {
        let settings = Settings::default();
        let opening = opening(&settings, number, KEY);
        Self {
            number,
            network: Channel::new(fabric(model, number, KEY), Timeless, &opening),
            sent: 0,
            heard: Heard::default(),
        }
    }

    fn connect(&mut self, others: &[Self]) {
        let addresses = Vec::from_iter(others.iter().map(|it| (it.number, it.network.address())));
        let contacts = Vec::from_iter(addresses.iter().map(|(number, it)| contact(*number, it)));
        self.network.connect(&contacts).unwrap();
    }

    /// Returns whether the message has left. The first that cannot waits in the channel.
    fn send(&mut self, to: u32, len: usize) -> bool {
        let Some(room) = self.network.reserve(PeerId(to), len) else {
            return false;
        };
        room.fill(self.sent as u8);
        self.sent += 1;
        self.network.commit(PeerId(to), Header::plain(0, 0), len) == Handoff::Inline
    }

    fn poll(&mut self) {
        while self.network.poll(&mut self.heard) {}
    }
}

/// Rank 1, and `count` others that have had a message from it.
fn star(model: &Model, count: u32) -> (Rank, Vec<Rank>) {
    let mut hub = Rank::open(model, 1);
    let mut others = Vec::from_iter((2..2 + count).map(|number| Rank::open(model, number)));
    hub.connect(&others);
    for other in &mut others {
        other.connect(std::slice::from_ref(&hub));
        assert!(hub.send(other.number, 1));
        other.poll();
    }
    hub.poll();
    (hub, others)
}

#[test]
fn sends_to_a_sleeper_need_no_acknowledgement_and_stop_short_of_the_flows_limit() {
    for len in [4, 64, 8000] {
        let (mut hub, mut others) = star(&Model::default(), 1);
        for _ in 0..3 {
            let sent = (0..200).take_while(|_| hub.send(2, len)).count();
            assert!((36..=48).contains(&sent), "{sent}");
            others[0].poll();
            hub.poll();
        }
        others[0].poll();
        let expected = (0..hub.sent).map(|sequence| sequence as u8);
        assert_eq!(others[0].heard.messages, Vec::from_iter(expected));
    }
}

#[test]
fn many_sleepers_leave_the_library_room_for_a_peer_that_runs() {
    for len in [8, 1000] {
        let (mut hub, mut others) = star(&Model::default(), 60);
        for peer in 3..62 {
            while hub.send(peer, len) {}
        }
        for _ in 0..100 {
            assert!(hub.send(2, len));
            others[0].poll();
            hub.poll();
        }
    }
}

#[test]
fn once_sleepers_have_every_buffer_only_long_messages_wait() {
    let (mut hub, mut others) = star(&Model::default(), 200);
    for peer in 3..202 {
        while hub.send(peer, 1000) {}
    }
    assert!(hub.send(2, 128));
    assert!(!hub.send(2, 1000));
    for _ in 0..3 {
        others.iter_mut().for_each(Rank::poll);
        hub.poll();
    }
    assert!(!hub.network.has_unfinished());
    let heard = others.iter().map(|other| other.heard.messages.len());
    assert_eq!(heard.sum::<usize>(), hub.sent);
}

#[test]
fn no_send_waits_for_credit_that_hundreds_of_quiet_peers_withhold() {
    for len in [8, 1000] {
        let (mut hub, mut others) = star(&Model::default(), 400);
        for _ in 0..12 {
            for peer in 2..402 {
                assert!(hub.send(peer, len));
            }
            others.iter_mut().for_each(Rank::poll);
            hub.poll();
        }
    }
}

#[test]
fn jobs_with_different_keys_do_not_take_each_other_for_reachable() {
    let model = Model::default();
    let name = |key| fabric(&model, 1, key).abilities().name;
    assert_eq!(name([3; 16]), name([3; 16]));
    assert_ne!(name([3; 16]), name([4; 16]));
}

#[test]
fn offers_to_a_sleeper_stop_short_of_the_flows_limit_and_go_on_once_it_polls() {
    let (mut hub, mut others) = star(&Model::default(), 1);
    assert!(others[0].send(1, 8));
    hub.poll();
    let (from, mut tags) = (vec![7_u8; 100_000], 0..);
    for _ in 0..2 {
        // Half of the window, so that the channel's own limit on offers is not the first one met.
        assert!((0..26).all(|_| hub.send(2, 8)));
        let mut offer = |tag: u32| {
            // SAFETY: the model copies the bytes within the call.
            let region = unsafe { Region::new(from.as_ptr(), from.len()) };
            let key = hub.network.offer(PeerId(2), TransferId(tag), region);
            key.is_some() && hub.send(2, 56)
        };
        let offered = tags.by_ref().take_while(|&tag| offer(tag)).count();
        assert!((4..=11).contains(&offered), "{offered}");
        while hub.send(2, 8) {}
        others[0].poll();
        hub.poll();
    }
}

#[test]
fn a_chunk_lands_in_place_and_an_unsent_one_can_be_withdrawn() {
    let [mut sender, mut receiver] = pair(&Model::default());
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
    receiver.post_chunk(unsent).unwrap();
    receiver.post_chunk(posted).unwrap();
    sender.send_chunk(chunk(2, 6, regions[0])).unwrap();
    receiver.cancel(unsent.token);
    let expected = [(posted.token, true), (unsent.token, false)];
    assert_eq!(drain(&mut receiver).completed, expected);
    assert!(matches!(drain(&mut sender).completed[..], [(_, true)]));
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
    let peers = Vec::from_iter((2..4098).map(peer));
    let contacts = Vec::from_iter(peers.iter().map(|(number, it)| contact(*number, it)));
    fabric(&model, 1, KEY).add_peers(&contacts).unwrap();
    let timeout = Duration::from_nanos(model.wire().connect_timeout_ns as u64);
    assert_eq!(timeout, Duration::from_secs(2048));
}

#[test]
fn a_peer_on_the_same_adapter_is_explained() {
    let model = Model::default();
    model.wire().connect_code = UNREACHABLE;
    let [mut one, other] = [1, 2].map(|number| fabric(&model, number, KEY));
    let (_, fault) = one.add_peers(&[contact(2, &other.address())]).unwrap_err();
    assert!(fault.remedy.contains("shm,psm2"), "{fault}");
}

#[test]
fn a_slow_new_peer_does_not_hold_up_a_running_rank() {
    for code in [0, UNREACHABLE] {
        let model = Model::default();
        let [mut hub, _other] = pair(&model);
        let late = fabric(&model, 3, KEY).address();
        model.wire().connect_code = code;
        let gate = model.gate.lock().unwrap();
        hub.add_peers(&[contact(3, &late)]).unwrap();
        drain(&mut hub);
        let send = |hub: &mut PsmFabric<Model>, to| {
            hub.send(PeerId(to), &mut vec![0; 8], 8, Token::Packet(PeerId(to), 0))
        };
        assert_eq!(send(&mut hub, 2), Err(Refusal::Again));
        assert_eq!(send(&mut hub, 3), Err(Refusal::Again));
        drop(gate);
        let mut heard = Heard::default();
        while hub.has_unfinished() {
            hub.poll(&mut heard);
        }
        assert_eq!(send(&mut hub, 2), Ok(Sent::Done));
        assert_eq!(send(&mut hub, 3).is_ok(), code == 0);
        assert_eq!(matches!(heard.broken[..], [(PeerId(3), _)]), code != 0);
    }
}

fn drain(fabric: &mut PsmFabric<Model>) -> Heard {
    let mut heard = Heard::default();
    while fabric.poll(&mut heard) {}
    heard
}

impl Listener for Heard {
    fn record(&mut self, _: PeerId, _: Header, bytes: &[u8]) -> Flow {
        self.packet(bytes)
    }

    fn settled(&mut self, _: PeerId, _: usize) {}
    fn bulk_sent(&mut self, _: TransferId, _: Moved) {}
    fn bulk_received(&mut self, _: TransferId, _: Moved) {}

    fn lost(&mut self, _: PeerId, loss: Loss) {
        panic!("{loss:?}");
    }
}

impl Events for Heard {
    fn packet(&mut self, bytes: &[u8]) -> Flow {
        self.messages.push(bytes[0]);
        Flow::Continue
    }

    fn record(&mut self, _: PeerId, _: u32, _: u32, _: Header, bytes: &[u8]) -> Flow {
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

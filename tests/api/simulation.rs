//! Seeded programs on three domains in one thread, checked against the model.
//!
//! Tagged messages go round a ring, and requests go from every domain to every domain. Which domain
//! makes progress, and when, is up to the seed.

use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use fastrand::Rng;
use rstest::rstest;
use tagmq::{ActiveMessage, Closing, Domain, Endpoint, Error, Memory, MemoryKey, Peer, Request};

use crate::model::{Mailbox, stir};
use crate::pair::{EXACT, PATIENCE, endpoint};

const NODES: usize = 3;
const STEPS: usize = 250;

/// The last is too long to leave before it has matched.
const LENS: [usize; 6] = [8, 8, 40, 3000, 70_000, 270_000];
const LONGEST: usize = LENS[5];

/// Handlers. The first three stir, and two of them go on to wait for their sender, or to panic.
const STIR: u32 = 0;
const STIR_AND_WAIT: u32 = 1;
const STIR_AND_PANIC: u32 = 2;
const IGNORE: u32 = 3;

/// The tags of the ring are below this, which marks that all before it have arrived.
const MARK: u64 = 4;
const NEVER: u64 = 5;

struct Node {
    endpoint: Endpoint,
    peers: [Peer; NODES],
    memory: Arc<Memory>,
    /// By sender: the words that its active messages found, and those that they should find.
    found: Arc<Mutex<[Vec<u64>; NODES]>>,
    expected: [Vec<u64>; NODES],
    words: [u64; NODES],
    mailbox: Mailbox,
    receives: Vec<Request>,
}

struct World {
    nodes: Vec<Node>,
    domains: Vec<Domain>,
    /// Each with the word that its buffer must start with.
    unfinished: Vec<(Request, u64)>,
    random: Rng,
}

struct Expected;

#[rstest]
#[case::roomy("256M", 0)]
#[case::tight("300K", 100)]
#[case::no_credit("0", 200)]
fn seeded_programs_do_what_the_model_does(#[case] limit: &str, #[case] first_seed: u64) {
    let seeds = std::env::var("TAGMQ_TEST_SEEDS").map_or(8, |count| count.parse().unwrap());
    for seed in first_seed..first_seed + seeds {
        println!("seed {seed}");
        let mut world = World::new(limit, seed);
        (0..STEPS).for_each(|_| world.step());
        world.drain();
        world.leave_in_turn();
    }
}

impl World {
    fn new(limit: &str, seed: u64) -> Self {
        let copies = if seed.is_multiple_of(2) { "on" } else { "off" };
        let changes = [
            ("unexpected_limit", limit),
            ("single_copy", copies),
            ("helper", "0"),
        ];
        let endpoints = [(); NODES].map(|()| endpoint(&changes));
        let domains = Vec::from_iter(endpoints.iter().map(|it| it.domain().clone()));
        let memories = (endpoints.each_ref())
            .map(|it| Arc::new(it.register(vec![0; NODES * LONGEST]).unwrap()));
        let keys = memories.each_ref().map(|memory| memory.key());
        let node = |(ours, memory): (&Endpoint, Arc<Memory>)| Node {
            peers: (endpoints.each_ref()).map(|it| ours.connect(&it.address()).unwrap()),
            endpoint: ours.clone(),
            memory,
            found: Arc::default(),
            expected: Default::default(),
            words: [0; NODES],
            mailbox: Mailbox::default(),
            receives: Vec::new(),
        };
        let nodes = Vec::from_iter(endpoints.iter().zip(memories).map(node));
        nodes.iter().for_each(|it| it.set_handlers(keys, &domains));
        Self {
            nodes,
            domains,
            unfinished: Vec::new(),
            random: Rng::with_seed(seed),
        }
    }

    fn step(&mut self) {
        let (from, to) = (self.random.usize(..NODES), self.random.usize(..NODES));
        let len = LENS[self.random.usize(..LENS.len())];
        let (tag, mask) = (self.random.u64(..MARK), !self.random.u64(..MARK));
        let receives = self.nodes[to].receives.len();
        let index = self.random.usize(..receives.max(1));
        match self.random.u8(..20) {
            0..3 => self.send(to, tag, len),
            3..6 => self.receive(to, tag, mask),
            6..8 if receives > 0 => self.drop_receive(to, index),
            8 if receives > 0 => self.finish_receive(to, index),
            9 => {
                self.deliver_envelopes(to);
                let node = &self.nodes[to];
                let found = retry(|| node.endpoint.probe(None, tag, mask)).unwrap();
                let expected = node.mailbox.probe(tag, mask).map(|it| (it.tag, it.len));
                assert_eq!(found.map(|status| (status.tag, status.len)), expected);
            }
            10..17 => self.request(from, to, len),
            _ => _ = progress(&self.domains[to]),
        }
    }

    fn send(&mut self, to: usize, tag: u64, len: usize) {
        let message = self.nodes[to].mailbox.send(tag, len);
        let sender = &self.nodes[before(to)];
        let request = sender.endpoint.send(sender.peers[to], tag, message.bytes());
        self.unfinished.push((request, message.number));
    }

    fn receive(&mut self, at: usize, tag: u64, mask: u64) {
        let node = &mut self.nodes[at];
        let from = self.random.bool().then_some(node.peers[before(at)]);
        node.mailbox.receive(tag, mask);
        node.receives.push(match self.random.bool() {
            true => node.endpoint.receive_vec(from, tag, mask),
            false => node.endpoint.receive(from, tag, mask, vec![0; LONGEST]),
        });
    }

    /// The model has no messages in flight. Their payload may still be.
    fn deliver_envelopes(&mut self, to: usize) {
        let sender = &self.nodes[before(to)];
        _ = sender.endpoint.send(sender.peers[to], MARK, Vec::new());
        let mark = self.nodes[to].endpoint.receive_vec(None, MARK, EXACT);
        let is_here = || retry(|| mark.test());
        until(&self.domains, || is_here() || is_here());
        mark.wait().unwrap();
    }

    fn drop_receive(&mut self, at: usize, index: usize) {
        self.deliver_envelopes(at);
        self.nodes[at].receives.remove(index);
        self.nodes[at].mailbox.drop_receive(index);
    }

    fn finish_receive(&mut self, at: usize, index: usize) {
        let expected = self.nodes[at].mailbox.receives.remove(index).message;
        if expected.is_none() {
            self.deliver_envelopes(at);
            self.nodes[at].receives[index].cancel();
        }
        let request = self.nodes[at].receives.remove(index);
        until(&self.domains, || retry(|| request.test()));
        match (request.wait(), expected) {
            (Ok((status, bytes)), Some(message)) => {
                assert_eq!((status.tag, status.len), (message.tag, message.len));
                assert_eq!(word(&bytes), message.number);
                assert!(bytes[..status.len] == message.bytes());
            }
            (Err(failure), None) => assert_eq!(failure.error, Error::Cancelled),
            (result, _) => panic!("{:?}, not {expected:?}", result.map(|it| it.0)),
        }
    }

    fn request(&mut self, from: usize, to: usize, len: usize) {
        let (endpoint, peer) = (
            self.nodes[from].endpoint.clone(),
            self.nodes[from].peers[to],
        );
        let (target, argument) = (&mut self.nodes[to], self.random.u64(..));
        let (key, offset) = (target.memory.key(), from * LONGEST);
        let mut bytes = vec![0; len];
        bytes[..8].copy_from_slice(&argument.to_le_bytes());
        self.unfinished.push(match self.random.u32(..7) {
            0..2 => (endpoint.get(peer, key, offset, bytes), target.words[from]),
            2..4 => {
                target.words[from] = argument;
                (endpoint.put(peer, key, offset, bytes), argument)
            }
            other => {
                target.expect_stir(from, argument);
                (endpoint.send_active(peer, other - 4, bytes), argument)
            }
        });
    }

    /// Receives every message, and waits for every request.
    fn drain(&mut self) {
        for at in 0..NODES {
            while !self.nodes[at].mailbox.unmatched.is_empty() {
                self.receive(at, 0, !(MARK - 1));
            }
            while let Some(last) = self.nodes[at].receives.len().checked_sub(1) {
                self.finish_receive(at, last);
            }
        }
        for (request, expected) in self.unfinished.drain(..) {
            until(&self.domains, || retry(|| request.test()));
            assert_eq!(word(&request.wait().unwrap().1), expected);
        }
        until(&self.domains, || self.nodes.iter().all(Node::has_found_all));
        while self.domains.iter().filter(|it| progress(it)).count() > 0 {}
    }

    /// Each leaves with active messages under way in both directions, and none may be lost.
    fn leave_in_turn(mut self) {
        while self.nodes.len() > 1 {
            let leaver = self.nodes.len() - 1;
            for _ in 0..self.random.usize(..200) {
                let other = self.random.usize(..leaver);
                let (from, to) = if self.random.bool() {
                    (leaver, other)
                } else {
                    (other, leaver)
                };
                self.nodes[to].expect_stir(from, 1);
                let sender = &self.nodes[from];
                let sent = (sender.endpoint).send_active(
                    sender.peers[to],
                    STIR,
                    1_u64.to_le_bytes().into(),
                );
                until(&self.domains, || sent.test());
            }
            let Node {
                endpoint,
                found,
                expected,
                ..
            } = self.nodes.pop().unwrap();
            let domain = self.domains.pop().unwrap();
            let kept = self.random.bool().then_some(endpoint);
            assert_eq!((domain.close(), domain.discarded()), (Closing::Graceful, 0));
            assert_eq!(*found.lock().unwrap(), expected);
            drop(kept);
            for Node {
                endpoint,
                peers,
                found,
                expected,
                ..
            } in &self.nodes
            {
                let peer = Some(peers[leaver]);
                match self.random.bool() {
                    true => until(&[], || endpoint.probe(peer, NEVER, EXACT).is_err()),
                    false => _ = endpoint.receive_vec(peer, NEVER, EXACT).wait().unwrap_err(),
                }
                assert_eq!(found.lock().unwrap()[leaver], expected[leaver]);
            }
        }
        assert_eq!(self.domains[0].close(), Closing::Graceful);
    }
}

impl Node {
    fn expect_stir(&mut self, from: usize, argument: u64) {
        self.expected[from].push(self.words[from]);
        self.words[from] = stir(self.words[from], argument);
    }

    fn has_found_all(&self) -> bool {
        let found = self.found.lock().unwrap();
        let pairs = || found.iter().zip(&self.expected);
        assert!(pairs().all(|(found, expected)| expected.starts_with(found)));
        pairs().all(|(found, expected)| found.len() == expected.len())
    }

    fn set_handlers(&self, keys: [MemoryKey; NODES], domains: &[Domain]) {
        self.endpoint.set_handler(IGNORE, drop);
        for id in [STIR, STIR_AND_WAIT, STIR_AND_PANIC] {
            let (memory, found, peers) = (self.memory.clone(), self.found.clone(), self.peers);
            let domains = domains.to_vec();
            self.endpoint.set_handler(id, move |message| {
                let from = peers.iter().position(|&it| it == message.peer).unwrap();
                let (mut before, argument) = ([0; 8], word(&message.data));
                memory.read(from * LONGEST, &mut before).unwrap();
                found.lock().unwrap()[from].push(word(&before));
                if id == STIR_AND_WAIT {
                    let request = errand(&message, keys[from]);
                    until(&domains, || request.test());
                    request.wait().unwrap();
                }
                let after = stir(word(&before), argument).to_le_bytes();
                memory.write(from * LONGEST, &after).unwrap();
                if id == STIR_AND_PANIC {
                    panic::resume_unwind(Box::new(Expected));
                }
            });
        }
    }
}

/// Something for a handler to wait for, which touches no word that is checked.
fn errand(message: &ActiveMessage, key: MemoryKey) -> Request {
    match word(&message.data) % 3 {
        0 => message.endpoint.get(message.peer, key, 8, vec![0; 8]),
        1 => message.endpoint.put(message.peer, key, 8, vec![0; 8]),
        _ => message.reply(IGNORE, vec![0; LONGEST]),
    }
}

fn before(node: usize) -> usize {
    (node + NODES - 1) % NODES
}

fn word(bytes: &[u8]) -> u64 {
    u64::from_le_bytes(*bytes.first_chunk().unwrap())
}

/// Repeats a call that a handler's planned panic has ended.
fn retry<T>(call: impl Fn() -> T) -> T {
    loop {
        match panic::catch_unwind(AssertUnwindSafe(&call)) {
            Ok(result) => return result,
            Err(payload) if payload.is::<Expected>() => {}
            Err(payload) => panic::resume_unwind(payload),
        }
    }
}

fn progress(domain: &Domain) -> bool {
    retry(|| domain.progress())
}

#[track_caller]
fn until(domains: &[Domain], mut is_so: impl FnMut() -> bool) {
    let start = Instant::now();
    while !is_so() {
        assert!(start.elapsed() < PATIENCE, "it never happened");
        domains.iter().for_each(|domain| _ = progress(domain));
    }
}

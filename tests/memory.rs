//! The memory that a flooded engine really takes, as the kernel counts it.
//!
//! It is one test, in a program of its own, because the figures are the whole process's.

use std::collections::VecDeque;
use std::time::Duration;

use tagmq::internals::Region;
use tagmq::internals::engine::{
    Client, Engine, Envelope, Handoff, Header, Limits, Listener, Mode, Outcome, Path, PeerId, Sink,
    Source, Started, TransferId, Wire,
};
use tagmq::internals::matching::{Key, Pattern};

const LIMIT: usize = 24 << 20;
const PEER: PeerId = PeerId(1);
const LIMITS: Limits = Limits {
    short: 16 << 10,
    fragment: 32 << 10,
    eager: 256 << 10,
};

#[test]
fn a_flood_stays_within_the_limit_and_gives_its_memory_back() {
    let mut pair = Pair::new();
    let before = resident();
    let assert_bounded = |what: &str| {
        let grown = resident().saturating_sub(before);
        assert!(grown <= LIMIT + LIMIT / 10, "{what}: grew by {grown}");
    };
    // Each flood follows the last at once, so it meets whatever that left behind.
    for len in [0, 131_073, 17, 4097, 300] {
        let count = pair.flood(len);
        assert!(count >= LIMIT / (len + 128), "only {count} of {len} bytes");
        pair.search_with_every_mask();
        assert_bounded(&format!("{len} bytes"));
        pair.receive(count, |_| true);
    }

    let count = pair.flood(5000);
    pair.receive(count, |tag| tag % 4 > 0);
    let more = pair.flood(70_000);
    assert_bounded("with holes");
    pair.receive(count + more, |tag| tag >= count as u64 || tag % 4 == 0);

    // A message that stays must not keep the memory around it.
    for len in [0, 2000] {
        pair.tags = 0;
        let count = pair.flood(len);
        pair.receive(count, |tag| tag != count as u64 - 9);
        pair.sleep(Duration::from_secs(1));
        let kept = resident().saturating_sub(before);
        assert!(kept < LIMIT / 8, "kept {kept} of messages of {len} bytes");
        pair.receive(count, |tag| tag == count as u64 - 9);
    }

    let mut round = || {
        let (faults, count) = (page_faults(), pair.send(200_000, 80));
        pair.receive(count, |_| true);
        pair.sleep(Duration::from_millis(300));
        page_faults() - faults
    };
    let (first, later) = (round(), [(); 5].map(|()| round()));
    assert!(
        later.iter().all(|&faults| faults < 100),
        "{first} {later:?}"
    );
}

fn resident() -> usize {
    let text = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
    let line = text.lines().find(|line| line.starts_with("Anonymous:"));
    let kib = line.unwrap().split_whitespace().nth(1).unwrap();
    kib.parse::<usize>().unwrap() << 10
}

fn page_faults() -> usize {
    let text = std::fs::read_to_string("/proc/self/stat").unwrap();
    let mut fields = text.rsplit(')').next().unwrap().split_whitespace();
    fields.nth(7).unwrap().parse().unwrap()
}

/// Engine 0 sends to engine 1. Tags count up from 0 whenever everything has been received.
struct Pair {
    engines: [Engine<Ended>; 2],
    wires: [Queue; 2],
    tags: u64,
    now: Duration,
}

impl Pair {
    fn new() -> Self {
        // Huge pages would round every figure up by more than a limit this small allows.
        // SAFETY: this option takes plain numbers.
        unsafe { libc::prctl(libc::PR_SET_THP_DISABLE, 1, 0, 0, 0) };
        let open = || {
            let mut engine = Engine::new(Ended(0), LIMIT, 2);
            engine.add_peer(LIMITS, engine.first_credit());
            engine
        };
        Self {
            engines: [open(), open()],
            wires: Default::default(),
            tags: 0,
            now: Duration::ZERO,
        }
    }

    /// Sends, as `MPI_Send` would, until one has to wait. Returns how many were started.
    fn flood(&mut self, len: usize) -> usize {
        self.send(len, usize::MAX)
    }

    fn send(&mut self, len: usize, most: usize) -> usize {
        for count in 1..=most {
            let (key, ended) = (Key::new(0, 0, self.tags), self.engines[0].client.0);
            let (wire, message) = (&mut self.wires[0], Message(len, self.tags as u8));
            self.tags += 1;
            let started = self.engines[0].send(wire, PEER, key, Mode::Standard, message);
            self.settle();
            if matches!(started, Started::Pending(_)) && self.engines[0].client.0 == ended {
                return count;
            }
        }
        most
    }

    fn search_with_every_mask(&mut self) {
        for (source, tag) in [(0, 0), (0, u64::MAX), (u32::MAX, 0), (u32::MAX, u64::MAX)] {
            let (key, mask) = (Key::new(1, 0, 0), Key::new(u32::MAX, source, tag));
            assert!(self.engines[1].probe(Pattern { key, mask }).is_none());
        }
    }

    fn receive(&mut self, count: usize, is_wanted: impl Fn(u64) -> bool) {
        for tag in (0..count as u64).filter(|&tag| is_wanted(tag)) {
            let (key, mask) = (Key::new(0, 0, tag), Key::EXACT);
            let room = Message(usize::MAX, tag as u8);
            assert!(
                self.engines[1]
                    .receive(Pattern { key, mask }, room)
                    .is_none()
            );
        }
        self.settle();
        if self.engines[1].counters().unexpected_depth == 0 {
            self.tags = 0;
        }
    }

    fn sleep(&mut self, time: Duration) {
        self.now += time;
        self.engines[1].upkeep(self.now);
        self.settle();
    }

    fn settle(&mut self) {
        while self.engines.iter().any(Engine::has_work)
            || self.wires.iter().any(|wire| !wire.0.is_empty())
        {
            for side in 0..2 {
                self.engines[side].resume(&mut self.wires[side]);
                for (header, payload) in self.wires[side].0.drain(..) {
                    self.engines[1 - side].record(PEER, header, &payload);
                }
            }
        }
    }
}

/// A length, and the byte that fills it.
struct Message(usize, u8);

impl Source for Message {
    fn size(&self) -> usize {
        self.0
    }

    fn read(&mut self, _: usize, into: &mut [u8]) -> usize {
        into.fill(self.1);
        into.len()
    }

    fn bytes(&self) -> Option<&[u8]> {
        None
    }

    fn region(&self) -> Option<Region> {
        None
    }
}

impl Sink for Message {
    fn capacity(&self) -> usize {
        self.0
    }

    fn write(&mut self, _: usize, bytes: &[u8]) {
        let mut ends = bytes.first().into_iter().chain(bytes.last());
        assert!(ends.all(|&byte| byte == self.1));
    }

    fn region(&mut self) -> Option<Region> {
        None
    }
}

/// Counts the requests that have ended.
struct Ended(usize);

impl Client for Ended {
    type Send = Message;
    type Receive = Message;

    fn sent(&mut self, _: Message, outcome: Outcome) {
        assert_eq!(outcome, Outcome::Done);
        self.0 += 1;
    }

    fn received(&mut self, message: Message, _: Envelope, outcome: Outcome) {
        self.sent(message, outcome);
    }
}

#[derive(Default)]
struct Queue(VecDeque<(Header, Vec<u8>)>);

impl Wire for Queue {
    fn send(
        &mut self,
        _: PeerId,
        header: Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Option<Handoff> {
        if self.0.len() == 2 {
            return None;
        }
        let mut payload = vec![0; len];
        fill(&mut payload);
        self.0.push_back((header, payload));
        Some(Handoff::Inline)
    }

    fn receive_bulk(&mut self, _: PeerId, _: TransferId, _: Region, _: u64) -> Path {
        Path::Stream
    }

    fn send_bulk(&mut self, _: PeerId, _: TransferId, _: Region, _: u64) {}
}

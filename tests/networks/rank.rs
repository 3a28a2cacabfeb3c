//! One process of a test: an open network, and a listener that checks all that it hears.

use std::collections::HashMap;
use std::time::{Duration, Instant};
use std::{fs, thread};

use tagmq::Settings;
use tagmq::internals::Region;
use tagmq::internals::engine::{Flow, Handoff, Header, Listener, Loss, Moved, PeerId, TransferId};
use tagmq::internals::transport::network::{self, Contact, Network};
use tagmq::internals::transport::{Fault, Opening, WorkerId};

use crate::job::{Board, Fabric, PATIENCE};

pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// How long a network may refuse or hold records before it counts as stalled.
const STALL: Duration = Duration::from_millis(100);

pub struct Rank {
    pub index: usize,
    pub fabric: Fabric,
    pub network: Box<dyn Network>,
    pub board: Board,
    pub log: Log,
    size: usize,
    sent_to: Vec<usize>,
}

/// What the network has said, by rank or by transfer.
#[derive(Default)]
pub struct Log {
    pub sent: HashMap<usize, Moved>,
    pub received: HashMap<usize, Moved>,
    pub lost: HashMap<usize, Loss>,
    sizes: Vec<Vec<usize>>,
    greeted: usize,
    held: Vec<usize>,
}

impl Rank {
    pub fn open(fabric: Fabric, index: usize, size: usize) -> Self {
        let mut settings = Settings::default();
        let timeout = CONNECT_TIMEOUT.as_secs_f64().to_string();
        settings.set("connect_timeout", &timeout).unwrap();
        for (name, value) in fabric.settings {
            settings.set(name, value).unwrap();
        }
        let opening = Opening {
            settings: &settings,
            worker: worker(index),
            job_key: job_key(),
            ranks: size as u32,
            local_rank: index as u32,
            local_ranks: size as u32,
            is_oversubscribed: false,
        };
        let before = handlers_and_affinity();
        let network = network::open(fabric.kind, &opening).unwrap().remove(0);
        assert_eq!(handlers_and_affinity(), before);
        let board = Board::of_this_job();
        board.post(&format!("address-{index}"), &network.address());
        Self {
            index,
            fabric,
            network,
            board,
            log: Log {
                sizes: vec![Vec::new(); size],
                held: vec![0; size],
                ..Log::default()
            },
            size,
            sent_to: vec![0; size],
        }
    }

    pub fn try_connect(&mut self, others: &[usize]) -> Result<(), (PeerId, Fault)> {
        let address = |other| self.board.wait(&format!("address-{other}"));
        let addresses: Vec<_> = others.iter().map(address).collect();
        let contacts = others.iter().zip(&addresses);
        let contacts = contacts.map(|(&other, address)| Contact {
            peer: peer(other),
            worker: worker(other),
            address,
        });
        self.network.connect(&Vec::from_iter(contacts))
    }

    pub fn connect(&mut self, others: &[usize]) {
        self.try_connect(others).unwrap();
    }

    pub fn connect_all(&mut self) -> Vec<usize> {
        let others = Vec::from_iter((0..self.size).filter(|&other| other != self.index));
        self.connect(&others);
        // PSM's connect is answered only by a peer that polls.
        self.meet("connected");
        others
    }

    /// Returns the other rank of two.
    pub fn connect_pair(&mut self) -> usize {
        self.connect_all()[0]
    }

    /// Connects in earnest, by exchanging a record with everyone. `heard` leaves those out.
    pub fn greet_all(&mut self) {
        let others = self.connect_all();
        others.iter().for_each(|&other| self.send(other, 0));
        for other in others {
            self.until("a greeting", |rank| !rank.heard(other).is_empty());
        }
        self.log.greeted = 1;
        self.settle();
        self.meet("greeted");
    }

    /// Sends the next record in this rank's pattern, unless the network is full.
    pub fn try_send(&mut self, to: usize, size: usize) -> bool {
        let number = self.sent_to[to];
        // Every other record leaves some of its room unused.
        let room = (size + number % 2).min(self.network.limits().fragment);
        let Some(space) = self.network.reserve(peer(to), room) else {
            return false;
        };
        assert_eq!(space.len(), room);
        space[..size].copy_from_slice(&pattern(number, size));
        let handoff = self.network.commit(peer(to), header(number), size);
        self.log.held[to] += usize::from(handoff == Handoff::Pending);
        self.sent_to[to] += 1;
        true
    }

    pub fn send(&mut self, to: usize, size: usize) {
        self.until("room to send", |rank| rank.try_send(to, size));
    }

    /// Sends to a rank that is not polling until the network stays full. Returns how many it took.
    pub fn fill(&mut self, to: usize) -> usize {
        let fragment = self.network.limits().fragment;
        let mut taken = 0;
        while self.within(STALL, |rank| rank.try_send(to, fragment)) {
            taken += 1;
            assert!(taken * fragment < 256 << 20, "the network never says full");
        }
        taken
    }

    /// The sizes of the records from a rank, whose contents have been checked.
    pub fn heard(&self, from: usize) -> &[usize] {
        let sizes = &self.log.sizes[from];
        &sizes[self.log.greeted.min(sizes.len())..]
    }

    /// Posts the ticket for `from`, if there is one. `into` must outlive the transfer.
    pub fn receive_bulk(&mut self, from: usize, transfer: usize, into: &mut [u8]) -> bool {
        // SAFETY: each scenario keeps the buffer, unread, until it hears of the transfer's end.
        let into = unsafe { Region::new(into.as_mut_ptr(), into.len()) };
        let id = TransferId(transfer as u32);
        let ticket = self.network.receive_bulk(peer(from), id, into);
        let note = format!("ticket-{from}-{}-{transfer}", self.index);
        ticket
            .inspect(|ticket| self.board.post(&note, &ticket.to_le_bytes()))
            .is_some()
    }

    /// `from` must outlive the transfer.
    pub fn send_bulk(&mut self, to: usize, transfer: usize, from: &[u8]) {
        let note = self.until_posted(&format!("ticket-{}-{to}-{transfer}", self.index));
        let ticket = u64::from_le_bytes(note.try_into().unwrap());
        // SAFETY: each scenario keeps the buffer until it hears of the transfer's end.
        let from = unsafe { Region::new(from.as_ptr(), from.len()) };
        let id = TransferId(transfer as u32);
        self.network.send_bulk(peer(to), id, from, ticket);
    }

    pub fn poll(&mut self) -> bool {
        self.network.poll(&mut self.log)
    }

    pub fn poll_for(&mut self, time: Duration) {
        self.within(time, |_| false);
    }

    #[track_caller]
    pub fn until(&mut self, what: &str, is_done: impl FnMut(&mut Self) -> bool) {
        let is_done = self.within(PATIENCE, is_done);
        assert!(is_done, "waited in vain for {what}: {:?}", self.log.lost);
    }

    #[track_caller]
    pub fn until_posted(&mut self, name: &str) -> Vec<u8> {
        self.until(name, |rank| rank.board.read(name).is_some());
        self.board.wait(name)
    }

    pub fn settle(&mut self) {
        self.until("held records to settle", |rank| rank.is_settled());
    }

    pub fn settles_soon(&mut self) -> bool {
        self.within(STALL, |rank| rank.is_settled())
    }

    /// Polls until every rank has come this far.
    pub fn meet(&mut self, name: &str) {
        self.board.post(&format!("{name}-{}", self.index), &[]);
        for other in 0..self.size {
            self.until_posted(&format!("{name}-{other}"));
        }
    }

    /// Ends a scenario in which nothing went wrong.
    pub fn finish(mut self) {
        self.settle();
        assert!(self.log.lost.is_empty(), "{:?}", self.log.lost);
        self.meet("finished");
        assert!(self.close(PATIENCE));
    }

    pub fn close(self, grace: Duration) -> bool {
        self.network.close(Instant::now() + grace)
    }

    fn is_settled(&self) -> bool {
        self.log.held.iter().all(|&count| count == 0)
    }

    fn within(&mut self, time: Duration, mut is_done: impl FnMut(&mut Self) -> bool) -> bool {
        let start = Instant::now();
        while !is_done(self) {
            match start.elapsed() {
                waited if waited > time => return false,
                // Tests run side by side, with more ranks than cores.
                waited if waited.as_millis() > 0 => thread::sleep(Duration::from_micros(100)),
                _ => thread::yield_now(),
            }
            self.poll();
        }
        true
    }
}

impl Listener for Log {
    fn record(&mut self, peer: PeerId, got: Header, payload: &[u8]) -> Flow {
        assert!(!self.lost.contains_key(&index(peer)), "a record after loss");
        let sizes = &mut self.sizes[index(peer)];
        assert_eq!(got, header(sizes.len()));
        assert!(payload == pattern(sizes.len(), payload.len()));
        sizes.push(payload.len());
        match sizes.len() % 3 {
            0 => Flow::Enough,
            _ => Flow::Continue,
        }
    }

    fn settled(&mut self, peer: PeerId, count: usize) {
        let held = &mut self.held[index(peer)];
        *held = held.checked_sub(count).expect("no more than were held");
    }

    fn bulk_sent(&mut self, transfer: TransferId, moved: Moved) {
        assert_eq!(self.sent.insert(transfer.0 as usize, moved), None);
    }

    fn offer_ended(&mut self, send: TransferId, moved: Moved) {
        self.bulk_sent(send, moved);
    }

    fn bulk_received(&mut self, transfer: TransferId, moved: Moved) {
        assert_eq!(self.received.insert(transfer.0 as usize, moved), None);
    }

    fn lost(&mut self, peer: PeerId, loss: Loss) {
        assert_eq!(self.lost.insert(index(peer), loss), None);
    }
}

/// Leaves gaps, as the peers on other routes do.
pub fn peer(index: usize) -> PeerId {
    PeerId(2 * index as u32 + 1)
}

pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    // A prime period shows up bytes that land a power of two away.
    let mut period = [0; 251];
    fastrand::Rng::with_seed(seed as u64).fill(&mut period);
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

fn index(peer: PeerId) -> usize {
    peer.index() / 2
}

fn worker(index: usize) -> WorkerId {
    WorkerId(fastrand::Rng::with_seed(job_seed() ^ index as u64).u64(1..))
}

fn job_key() -> [u8; 16] {
    fastrand::Rng::with_seed(job_seed()).u128(..).to_le_bytes()
}

fn job_seed() -> u64 {
    use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
    BuildHasherDefault::<DefaultHasher>::new().hash_one(Board::of_this_job())
}

/// Mostly whole messages, as in a job.
fn header(number: usize) -> Header {
    let mut random = fastrand::Rng::with_seed(number as u64);
    let is_whole = random.u8(..8) > 0;
    Header {
        kind: if is_whole { 0 } else { random.u8(..32) },
        word: if is_whole { 0 } else { random.u32(..) },
        first: random.u64(..),
        second: random.u64(..),
    }
}

/// The standard signals that are caught, ignored or blocked, and this thread's processors.
fn handlers_and_affinity() -> (Vec<u32>, Option<String>) {
    let status = fs::read_to_string("/proc/thread-self/status").unwrap();
    let field = |name: &str| status.lines().find_map(|line| line.strip_prefix(name));
    // The C library takes real-time signals for itself when a thread starts.
    let signals = |name| u64::from_str_radix(field(name).unwrap().trim(), 16).unwrap() as u32;
    let signals = ["SigCgt:", "SigIgn:", "SigBlk:"].map(|name| signals(name) << 1);
    (signals.into(), field("Cpus_allowed:").map(String::from))
}

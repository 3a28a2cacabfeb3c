//! Ranks that use channels as the engine does, and check all that they hear.

use std::collections::HashMap;
use std::task::Poll;
use std::time::Duration;

use tagmq::Settings;
use tagmq::internals::Region;
use tagmq::internals::engine::{
    Flow, Handoff, Header, Listener, Loss, Moved, Offer, OfferKey, PeerId, Taking, TransferId,
};
use tagmq::internals::transport::channel::Channel;
use tagmq::internals::transport::network::{Contact, Network};
use tagmq::internals::transport::{Opening, WorkerId};

use crate::fabric::Process;
use crate::world::{Counts, FIRST_NEIGHBOUR, Shared, Traits, peer, rank};

pub const TIMEOUT: Duration = Duration::from_secs(10);
pub const SECOND: Duration = Duration::from_secs(1);
const STEP: Duration = Duration::from_millis(20);

pub struct Job {
    pub world: Shared,
    pub ranks: Vec<Rank>,
    /// By transfer.
    pub transfers: Vec<Transfer>,
    /// The offers that are being read, whose senders have yet to be told.
    reading: Vec<usize>,
}

pub struct Transfer {
    pub from: usize,
    pub to: usize,
    pub source: Vec<u8>,
    pub target: Vec<u8>,
    pub ticket: u64,
}

pub struct Rank {
    pub network: Box<dyn Network>,
    pub log: Log,
    /// It does not poll, though its kernel answers.
    pub is_stopped: bool,
    /// The peers that it has posted a receive for.
    pub awaits: Vec<usize>,
}

pub struct Log {
    process: Process,
    /// By peer: the records given, heard and not yet settled.
    pub given: HashMap<usize, usize>,
    pub heard: HashMap<usize, usize>,
    pub unsettled: HashMap<usize, usize>,
    /// By transfer: the peer and our buffer's address, while it is lent.
    pub lent: HashMap<u32, (usize, Region)>,
    pub moved: HashMap<u32, Moved>,
    /// By peer, with the time.
    pub lost: HashMap<usize, (Loss, Duration)>,
    pub exited: Vec<usize>,
    /// Whether its peers have said that they are closing.
    pub is_parting: bool,
}

impl Job {
    /// Nobody is connected yet.
    pub fn open(world: Shared, size: usize) -> Self {
        let ranks = (0..size).map(|index| Rank::open(&world, index)).collect();
        Self {
            world,
            ranks,
            transfers: Vec::new(),
            reading: Vec::new(),
        }
    }

    pub fn new(traits: Traits, size: usize) -> Self {
        Self::open(Shared::new(traits, 1), size).connected()
    }

    pub fn connected(mut self) -> Self {
        let size = self.ranks.len();
        for index in 0..size {
            self.connect(index, (0..size).filter(|&other| other != index));
        }
        self
    }

    /// The others need not be ranks of this job: those that are not just never poll.
    pub fn connect(&mut self, index: usize, others: impl IntoIterator<Item = usize>) {
        let address = |other| (other, Rank::open(&self.world, other).network.address());
        let addresses = Vec::from_iter(others.into_iter().map(address));
        let contacts = addresses.iter().map(|(other, address)| Contact {
            peer: peer(*other),
            worker: worker(*other),
            address,
        });
        let network = &mut self.ranks[index].network;
        network.connect(&Vec::from_iter(contacts)).unwrap();
    }

    /// Tells a rank of another, whose address it can look up from `ready_at` on. That one's neighbour is
    /// connected at once, and never polls.
    pub fn connect_later(&mut self, index: usize, other: usize, ready_at: Duration) {
        let (world, neighbour) = (self.world.clone(), other + FIRST_NEIGHBOUR);
        self.connect(index, [neighbour]);
        let address = self.ranks[other].network.address();
        let lookup = Box::new(move || match world.lock().now >= ready_at {
            true => Poll::Ready(Ok(address.clone())),
            false => Poll::Pending,
        });
        let network = &mut self.ranks[index].network;
        network.connect_later(peer(other), worker(other), peer(neighbour), lookup);
    }

    pub fn knows(&self, index: usize, other: usize) -> bool {
        self.world.lock().node(index).known.contains(&other)
    }

    /// The receiver posts a buffer. `None` if it would have the payload sent as records.
    pub fn post(&mut self, from: usize, to: usize, len: usize) -> Option<usize> {
        let number = self.transfers.len();
        let mut target = vec![0; len];
        // SAFETY: the job keeps the buffer, and reads it only once the transfer has ended.
        let into = unsafe { Region::new(target.as_mut_ptr(), len) };
        let (receiver, id) = (&mut self.ranks[to], TransferId(number as u32));
        let ticket = receiver.network.receive_bulk(peer(from), id, into)?;
        receiver.log.lent.insert(id.0, (from, into));
        self.transfers.push(Transfer {
            from,
            to,
            source: pattern(number, len),
            target,
            ticket,
        });
        Some(number)
    }

    /// The sender starts a transfer that has been posted.
    pub fn start(&mut self, number: usize) {
        let (transfer, id) = (&self.transfers[number], TransferId(number as u32));
        // SAFETY: the job keeps the buffer unchanged.
        let from = unsafe { Region::new(transfer.source.as_ptr(), transfer.source.len()) };
        let sender = &mut self.ranks[transfer.from];
        sender.log.lent.insert(id.0, (transfer.to, from));
        (sender.network).send_bulk(peer(transfer.to), id, from, transfer.ticket);
    }

    /// The sender offers a payload. `None` if the channel would not.
    pub fn offer(&mut self, from: usize, to: usize, len: usize) -> Option<usize> {
        let number = self.transfers.len();
        let source = pattern(number, len);
        // SAFETY: the job keeps the buffer unchanged.
        let region = unsafe { Region::new(source.as_ptr(), len) };
        let (sender, id) = (&mut self.ranks[from], TransferId(number as u32));
        let ticket = sender.network.offer(peer(to), id, region)?.get();
        sender.log.lent.insert(id.0, (to, region));
        let target = vec![0; len];
        self.transfers.push(Transfer {
            from,
            to,
            source,
            target,
            ticket,
        });
        Some(number)
    }

    /// The receiver tries to take an offer, or refuses it.
    pub fn answer(&mut self, number: usize, wants: bool) {
        let (transfer, send) = (&mut self.transfers[number], TransferId(number as u32));
        let (from, receiver) = (transfer.from, &mut self.ranks[transfer.to]);
        // SAFETY: the job keeps the buffer, and reads it only once the transfer has ended.
        let into = unsafe { Region::new(transfer.target.as_mut_ptr(), transfer.target.len()) };
        let (address, key) = (0, OfferKey::new(transfer.ticket).unwrap());
        let offer = Offer { send, address, key };
        let taking = wants.then(|| receiver.network.take_offer(peer(from), send, into, offer));
        match taking.flatten() {
            Some(_) => _ = receiver.log.lent.insert(send.0, (from, into)),
            None => receiver.network.refuse_offer(peer(from), send),
        }
        match taking.flatten() {
            Some(Taking::Alone) => self.reading.push(number),
            _ => self.tell_sender(number),
        }
    }

    fn tell_sender(&mut self, number: usize) {
        let Transfer { from, to, .. } = self.transfers[number];
        let network = &mut self.ranks[from].network;
        network.end_offer(peer(to), TransferId(number as u32), true);
    }

    /// Has two ranks exchange a record each way, and lets their probes finish.
    pub fn greet(&mut self, one: usize, other: usize) {
        self.ranks[one].send(other, 8).unwrap();
        self.ranks[other].send(one, 8).unwrap();
        self.run_for(SECOND);
    }

    pub fn run_for(&mut self, time: Duration) {
        for _ in 0..time.div_duration_f64(STEP) as usize {
            self.step(STEP);
        }
    }

    /// Every running rank polls until it finds nothing.
    pub fn step(&mut self, time: Duration) {
        self.world.lock().now += time;
        for rank in self.ranks.iter_mut().filter(|rank| !rank.is_stopped) {
            for &awaited in &rank.awaits {
                rank.network.watch(peer(awaited));
            }
            while rank.poll() {}
        }
        for number in std::mem::take(&mut self.reading) {
            let moved = &self.ranks[self.transfers[number].to].log.moved;
            match moved.get(&(number as u32)) {
                Some(Moved::Whole) => self.tell_sender(number),
                _ => self.reading.push(number),
            }
        }
    }

    pub fn kill(&mut self, index: usize) {
        self.ranks[index].is_stopped = true;
        self.world.lock().node(index).is_dead = true;
    }

    pub fn now(&self) -> Duration {
        self.world.lock().now
    }

    pub fn counts(&self, index: usize) -> Counts {
        self.world.lock().node(index).counts
    }

    /// Why `index` reported `other` as failed, and when.
    #[track_caller]
    pub fn failure(&self, index: usize, other: usize) -> (&str, Duration) {
        match self.ranks[index].log.lost.get(&other) {
            Some((Loss::Failed(why), when)) => (why, *when),
            loss => panic!("rank {index} has {loss:?} for rank {other}"),
        }
    }

    #[track_caller]
    pub fn assert_no_loss(&self) {
        for rank in &self.ranks {
            assert_eq!(rank.log.lost, HashMap::new());
        }
    }
}

impl Rank {
    pub fn open(world: &Shared, index: usize) -> Self {
        let mut settings = Settings::default();
        (settings.set("connect_timeout", &TIMEOUT.as_secs().to_string())).unwrap();
        settings.set("unexpected_limit", "64M").unwrap();
        let opening = Opening {
            settings: &settings,
            worker: worker(index),
            job_key: [0; 16],
            ranks: 2,
            local_rank: 0,
            local_ranks: 1,
            is_oversubscribed: false,
        };
        let process = Process {
            world: world.clone(),
            rank: index,
        };
        Self {
            network: Box::new(Channel::new(process.clone(), process.clone(), &opening)),
            log: Log {
                process,
                given: HashMap::new(),
                heard: HashMap::new(),
                unsettled: HashMap::new(),
                lent: HashMap::new(),
                moved: HashMap::new(),
                lost: HashMap::new(),
                exited: Vec::new(),
                is_parting: false,
            },
            is_stopped: false,
            awaits: Vec::new(),
        }
    }

    /// Sends the next record for `to`. `None` if the channel is full.
    pub fn send(&mut self, to: usize, len: usize) -> Option<Handoff> {
        let given = self.log.given.entry(to).or_default();
        let (header, bytes) = (header(*given), pattern(*given, len));
        let handoff = if self.network.inject(peer(to), header, &bytes).is_sent() {
            Handoff::Inline
        } else {
            self.network.reserve(peer(to), len)?.copy_from_slice(&bytes);
            self.network.commit(peer(to), header, len)
        };
        *given += 1;
        *self.log.unsettled.entry(to).or_default() += usize::from(handoff == Handoff::Pending);
        Some(handoff)
    }

    pub fn poll(&mut self) -> bool {
        self.network.poll(&mut self.log)
    }

    pub fn heard(&self, from: usize) -> usize {
        self.log.heard.get(&from).copied().unwrap_or(0)
    }

    pub fn given(&self, to: usize) -> usize {
        self.log.given.get(&to).copied().unwrap_or(0)
    }

    pub fn unsettled(&self, to: usize) -> usize {
        self.log.unsettled.get(&to).copied().unwrap_or(0)
    }
}

impl Log {
    fn end(&mut self, TransferId(id): TransferId, moved: Moved) {
        let (other, buffer) = self.lent.remove(&id).expect("a transfer ends once");
        let is_explained = self.lost.contains_key(&other);
        assert!(moved == Moved::Whole || is_explained, "no loss came first");
        let mut world = self.process.world.lock();
        let span = buffer.address()..buffer.address() + buffer.size() as u64;
        let mut lent = world.node(self.process.rank).lent.values();
        let is_held = lent.any(|region| span.contains(&region.address()));
        assert!(!is_held || world.node(other).is_dead, "the fabric has it");
        self.moved.insert(id, moved);
    }
}

impl Listener for Log {
    fn record(&mut self, from: PeerId, got: Header, payload: &[u8]) -> Flow {
        assert!(!self.lost.contains_key(&rank(from)), "a record after loss");
        let heard = self.heard.entry(rank(from)).or_default();
        assert_eq!(got, header(*heard));
        assert!(payload == pattern(*heard, payload.len()));
        *heard += 1;
        Flow::Continue
    }

    fn settled(&mut self, to: PeerId, count: usize) {
        assert!(!self.lost.contains_key(&rank(to)), "settling after loss");
        let unsettled = self.unsettled.entry(rank(to)).or_default();
        *unsettled = unsettled.checked_sub(count).expect("they were pending");
    }

    fn bulk_sent(&mut self, transfer: TransferId, moved: Moved) {
        self.end(transfer, moved);
    }

    fn offer_ended(&mut self, send: TransferId, moved: Moved) {
        self.end(send, moved);
    }

    fn bulk_received(&mut self, transfer: TransferId, moved: Moved) {
        self.end(transfer, moved);
    }

    fn lost(&mut self, peer: PeerId, loss: Loss) {
        let now = self.process.world.lock().now;
        assert_eq!(self.lost.insert(rank(peer), (loss, now)), None);
    }

    fn exited(&mut self, peer: PeerId) {
        self.exited.push(rank(peer));
    }

    fn needs_delivery(&self, _: PeerId) -> bool {
        !self.is_parting
    }
}

pub fn worker(index: usize) -> WorkerId {
    WorkerId((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15))
}

/// Mostly whole messages, as in a job.
fn header(number: usize) -> Header {
    Header {
        kind: if number % 128 == 127 { 31 } else { 0 },
        ..Header::plain(number as u64, !(number as u64))
    }
}

pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let period: [u8; 13] = std::array::from_fn(|at| ((seed + at) % 251) as u8 + 1);
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

//! Workers in one process, joined by the real shared-memory transport and polled in turn.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use fastrand::Rng;
use rstest::rstest;
use tagmq::Settings;
use tagmq::internals::Region;
use tagmq::internals::engine::{Client, Envelope, Mode, Outcome, PeerId, Sink, Source, Started};
use tagmq::internals::matching::{Key, Pattern};
use tagmq::internals::worker::{Job, Worker};

#[rstest]
fn steady_traffic_allocates_nothing(
    #[values(8, 1000, 40 << 10, 1 << 20)] len: usize,
    #[values("off", "on")] single_copy: &str,
) {
    let mut ranks = Ranks::open(2, single_copy);
    let bytes = noise(len);
    let mut burst = || {
        for mode in [Mode::Standard, Mode::Synchronous] {
            for is_posted in [true, false] {
                if is_posted {
                    (0..4).for_each(|_| ranks.receive(1, 0, bytes));
                }
                (0..4).for_each(|_| ranks.send(0, 1, mode, bytes));
                if !is_posted {
                    ranks
                        .poll_until(|workers| workers[1].engine().counters().unexpected_depth == 4);
                    (0..4).for_each(|_| ranks.receive(1, 0, bytes));
                }
                ranks.finish(0..2);
            }
        }
    };
    // Enough for credit to be topped up, and for the staging area to be reused.
    let bursts = (16 << 20) / (16 * (len + 128)) + 2;
    (0..bursts).for_each(|_| burst());
    let before = ALLOCATIONS.get();
    (0..bursts).for_each(|_| burst());
    assert!(before > 0, "allocations are not being counted");
    assert_eq!(ALLOCATIONS.get(), before);
}

#[test]
fn more_senders_than_polled_rings_keep_their_order() {
    const RANKS: usize = 20;
    let (mut ranks, mut rng) = (Ranks::open(RANKS, "auto"), Rng::with_seed(1));
    let (bytes, mut sent) = (noise(400 << 10), Vec::new());
    for _ in 0..20_000 {
        let (from, to) = (rng.usize(..RANKS), rng.usize(..3));
        let longest = bytes.len() >> [0, 4, 7, 7, 13, 13, 13, 13][rng.usize(..8)];
        let len = rng.usize(..=longest).min(rng.usize(..=longest));
        let message = &bytes[rng.usize(..=bytes.len() - len)..][..len];
        ranks.send(from, to, Mode::Standard, message);
        sent.push((to, from, message));
        if rng.u8(..100) == 0 {
            sent.drain(..)
                .for_each(|(to, from, message)| ranks.receive(to, from, message));
        }
        ranks.workers[rng.usize(..RANKS)].progress();
    }
    for (to, from, message) in sent {
        ranks.receive(to, from, message);
    }
    ranks.finish(0..RANKS);
}

/// Replies reuse their peer's buffers. Rank 0 has more links than buffers, and gets some back only
/// as peers leave.
#[test]
fn replies_overwrite_nothing_unread() {
    const RANKS: usize = 13;
    let (mut ranks, mut rng) = (Ranks::open(RANKS, "off"), Rng::with_seed(3));
    let bytes = noise(300 << 10);
    for count in (2..=RANKS).rev() {
        let mut sent = Vec::new();
        for _ in 0..400 {
            let mut ends = [0, rng.usize(1..count)];
            rng.shuffle(&mut ends);
            let len = rng.usize(..bytes.len()) >> rng.usize(..8);
            let message = &bytes[rng.usize(..=bytes.len() - len)..][..len];
            ranks.send(ends[0], ends[1], Mode::Standard, message);
            sent.push((ends, message));
            if rng.bool() {
                ranks.workers[ends[1]].progress();
            }
        }
        for ([from, to], message) in sent {
            ranks.receive(to, from, message);
        }
        ranks.finish(0..count);
        ranks.workers.pop();
        ranks.workers[0].take_losses();
        ranks.poll_until(|workers| workers[0].has_losses());
    }
}

#[test]
fn peers_that_never_poll_do_not_hold_up_the_rest() {
    let (mut ranks, bytes) = (Ranks::open(8, "off"), noise(200 << 10));
    for to in 2..8 {
        (0..20).for_each(|_| ranks.send(0, to, Mode::Standard, bytes));
    }
    let mut stalled = ranks.workers.split_off(2);
    for _ in 0..40 {
        ranks.send(0, 1, Mode::Standard, bytes);
        ranks.receive(1, 0, bytes);
    }
    ranks.finish(1..2);
    ranks.workers.append(&mut stalled);
    for to in 2..8 {
        (0..20).for_each(|_| ranks.receive(to, 0, bytes));
    }
    ranks.finish(0..8);
}

#[test]
fn what_a_peer_sent_outlives_it() {
    let (mut ranks, bytes) = (Ranks::open(2, "auto"), noise(20_000));
    let messages = (0..50).map(|n| &bytes[n..][..n * n * 7]);
    for message in messages.clone() {
        ranks.send(1, 0, Mode::Standard, message);
    }
    assert_eq!(ranks.workers.pop().unwrap().client().unfinished, 0);
    ranks.poll_until(|workers| workers[0].has_losses());
    messages.for_each(|message| ranks.receive(0, 1, message));
    ranks.finish(0..1);
}

#[rstest]
fn either_side_finishes_a_matched_transfer_alone(
    #[values(0, 1)] present: usize,
    #[values("auto", "on")] single_copy: &str,
    #[values(300_001, 9 << 20)] len: usize,
) {
    let (mut ranks, bytes) = (Ranks::open(2, single_copy), noise(len));
    for _ in 0..3 {
        (0..2).for_each(|_| ranks.send(0, 1, Mode::Standard, bytes));
        ranks.poll_until(|workers| workers[1].engine().counters().unexpected_depth == 2);
        (0..2).for_each(|_| ranks.receive(1, 0, bytes));
        ranks.workers[1].flush();
        ranks.finish_alone(present);
        ranks.finish(0..2);
    }
}

#[rstest]
fn a_transfer_that_was_finished_alone_outlives_that_side(#[values(0, 1)] present: usize) {
    let (mut ranks, bytes) = (Ranks::open(2, "auto"), noise(5 << 20));
    ranks.send(0, 1, Mode::Standard, bytes);
    ranks.poll_until(|workers| workers[1].engine().counters().unexpected_depth == 1);
    ranks.receive(1, 0, bytes);
    ranks.workers[1].flush();
    ranks.finish_alone(present);
    ranks.workers.remove(present);
    ranks.finish(0..1);
}

/// A checkpointer or a garbage collector keeps a buffer read-only until it is touched.
#[test]
fn a_refused_push_does_not_strand_a_receive_from_the_same_peer() {
    let (mut ranks, bytes) = (Ranks::open(2, "auto"), noise(4 << 20));
    let room = vec![0; bytes.len()];
    let pages = room.as_ptr().map_addr(|at| at.next_multiple_of(1 << 16));
    let (pages, len) = (pages.cast_mut().cast(), bytes.len() - (1 << 16));
    // SAFETY: the pages lie within the vector, and are writable again before that is used.
    let protect = |access| unsafe { libc::mprotect(pages, len, access) };
    assert_eq!(protect(libc::PROT_READ), 0);
    ranks.workers[1].client_mut().spare.push(room);
    ranks.receive(1, 0, bytes);
    ranks.send(1, 0, Mode::Standard, bytes);
    ranks.send(0, 1, Mode::Standard, bytes);
    ranks.workers[0].progress();
    // The helper asks for a push, which is refused just after the receive has asked for staging.
    ranks.workers[1].helper_turn(|| false);
    ranks.receive(0, 1, bytes);
    ranks.workers[0].flush();
    ranks.workers[0].progress();
    ranks.workers[0].progress();
    assert_eq!(protect(libc::PROT_READ | libc::PROT_WRITE), 0);
    let is_received = (0..1000).any(|_| {
        ranks.workers[1].helper_turn(|| false);
        ranks.workers[0].progress();
        !ranks.workers[0].engine().has_matched_receives()
    });
    assert!(is_received);
    ranks.finish(0..2);
}

#[test]
fn a_full_ring_from_one_rank_leaves_another_its_way_in() {
    let (mut ranks, bytes) = (Ranks::open(3, "auto"), noise(8));
    ranks.send(0, 1, Mode::Synchronous, bytes);
    (0..2000).for_each(|_| ranks.send(2, 0, Mode::Standard, bytes));
    ranks.receive(1, 0, bytes);
    ranks.finish_alone(1);
    (0..2000).for_each(|_| ranks.receive(0, 2, bytes));
    let absent = ranks.workers.remove(1);
    ranks.finish(0..2);
    drop(absent);
}

#[test]
fn a_process_meets_more_peers_in_turn_than_it_has_windows() {
    let (mut server, bytes) = (Ranks::worker(0, 2, "auto"), noise(100));
    for _ in 0..4200 {
        let mut client = Ranks::worker(1, 2, "auto");
        let to_client = server
            .connect(&[client.address().clone()], |_| false)
            .unwrap();
        let to_server = client
            .connect(&[server.address().clone()], |_| false)
            .unwrap();
        let mut ranks = Ranks {
            workers: vec![server, client],
            peers: vec![vec![PeerId::SELF, to_client[0]], to_server],
        };
        ranks.send(1, 0, Mode::Standard, bytes);
        ranks.receive(0, 1, bytes);
        ranks.finish(0..2);
        ranks.workers.pop();
        // Sending shows at once that it has gone.
        assert!(
            !ranks.workers[0]
                .inject(to_client[0], Key::default(), bytes)
                .is_sent()
        );
        ranks.poll_until(|workers| workers[0].has_losses());
        server = ranks.workers.remove(0);
        server.take_losses();
    }
}

fn noise(len: usize) -> &'static [u8] {
    let bytes = vec![0; len].leak();
    Rng::with_seed(2).fill(bytes);
    bytes
}

struct Ranks {
    workers: Vec<Worker<Checker>>,
    /// Each rank's number for each other.
    peers: Vec<Vec<PeerId>>,
}

impl Ranks {
    fn worker(rank: usize, count: usize, single_copy: &str) -> Worker<Checker> {
        let mut settings = Settings::default();
        settings.set("single_copy", single_copy).unwrap();
        let job = Job {
            key: [1; 16],
            ranks: count as u32,
            local_rank: rank as u32,
            local_ranks: count as u32,
            is_oversubscribed: false,
            spans_hosts: false,
        };
        Worker::open(Checker::default(), &settings, job).unwrap()
    }

    fn open(count: usize, single_copy: &str) -> Self {
        let open = |rank| Self::worker(rank, count, single_copy);
        let mut workers: Vec<_> = (0..count).map(open).collect();
        let addresses: Vec<_> = workers
            .iter()
            .map(|worker| worker.address().clone())
            .collect();
        let connect = |worker: &mut Worker<_>| worker.connect(&addresses, |_| true).unwrap();
        let peers = workers.iter_mut().map(connect).collect();
        Self { workers, peers }
    }

    fn send(&mut self, from: usize, to: usize, mode: Mode, bytes: &'static [u8]) {
        let (worker, key) = (&mut self.workers[from], Key::new(0, from as u32, 0));
        let peer = self.peers[from][to];
        if mode == Mode::Standard && worker.inject(peer, key, bytes).is_sent() {
            return;
        }
        worker.client_mut().unfinished += 1;
        if let Started::Finished(_) = worker.send(peer, key, mode, Message(bytes)) {
            worker.client_mut().unfinished -= 1;
        }
    }

    fn receive(&mut self, rank: usize, from: usize, expected: &'static [u8]) {
        let worker = &mut self.workers[rank];
        let (key, mask) = (Key::new(0, from as u32, 0), Key::EXACT);
        let mut bytes = worker.client_mut().spare.pop().unwrap_or_default();
        if bytes.len() < expected.len() {
            bytes = vec![0; expected.len()];
        }
        worker.client_mut().unfinished += 1;
        worker.receive(Pattern { key, mask }, Room { bytes, expected });
    }

    fn finish(&mut self, ranks: std::ops::Range<usize>) {
        let is_idle = |worker: &Worker<Checker>| worker.client().unfinished == 0;
        self.poll_until(|workers| workers[ranks.clone()].iter().all(is_idle));
    }

    /// No other rank polls meanwhile.
    fn finish_alone(&mut self, rank: usize) {
        let all = std::mem::take(&mut self.workers);
        let mut others = all.into_iter();
        let before = Vec::from_iter(others.by_ref().take(rank));
        self.workers.extend(others.next());
        self.finish(0..1);
        self.workers.splice(0..0, before);
        self.workers.extend(others);
    }

    fn poll_until(&mut self, is_over: impl Fn(&[Worker<Checker>]) -> bool) {
        let mut empty_rounds = 0;
        while !is_over(&self.workers) {
            if self.workers.iter_mut().map(Worker::progress).max() == Some(false) {
                empty_rounds += 1;
                // A departure is noticed by the clock.
                std::thread::sleep(std::time::Duration::from_micros(empty_rounds / 100 * 100));
                assert!(empty_rounds < 3000, "nothing moves");
            }
        }
    }
}

#[derive(Default)]
struct Checker {
    unfinished: usize,
    spare: Vec<Vec<u8>>,
}

impl Client for Checker {
    type Send = Message;
    type Receive = Room;

    fn sent(&mut self, _: Message, outcome: Outcome) {
        assert_eq!(outcome, Outcome::Done);
        self.unfinished -= 1;
    }

    fn received(&mut self, mut room: Room, envelope: Envelope, outcome: Outcome) {
        assert_eq!(outcome, Outcome::Done);
        assert!(room.bytes[..envelope.len] == *room.expected, "wrong bytes");
        // SAFETY: the slice has just been found to be this long. `fill` is slow unoptimised.
        unsafe { room.bytes.as_mut_ptr().write_bytes(0, envelope.len) };
        self.spare.push(room.bytes);
        self.unfinished -= 1;
    }
}

struct Message(&'static [u8]);

impl Source for Message {
    fn size(&self) -> usize {
        self.0.len()
    }

    fn read(&mut self, offset: usize, into: &mut [u8]) -> usize {
        into.copy_from_slice(&self.0[offset..][..into.len()]);
        into.len()
    }

    fn bytes(&self) -> Option<&[u8]> {
        Some(self.0)
    }

    fn region(&self) -> Option<Region> {
        // SAFETY: the bytes are never freed or changed.
        Some(unsafe { Region::new(self.0.as_ptr(), self.0.len()) })
    }
}

struct Room {
    bytes: Vec<u8>,
    expected: &'static [u8],
}

impl Sink for Room {
    fn capacity(&self) -> usize {
        self.bytes.len()
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn region(&mut self) -> Option<Region> {
        // SAFETY: the engine owns the vector until the receive is over.
        Some(unsafe { Region::new(self.bytes.as_mut_ptr(), self.bytes.len()) })
    }
}

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: it passes everything on. Growing and zeroing go through `alloc` by default.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(start, layout) }
    }
}

//! A peer that runs the engine, but not the library's protocol.

use tagmq::internals::Region;
use tagmq::internals::engine::{Client, Envelope, Mode, Outcome, PeerId, Sink, Source};
use tagmq::internals::matching::Key;
use tagmq::internals::worker::{Job, Worker, WorkerAddress};
use tagmq::{Endpoint, Error, MemoryKey, Peer};

use crate::pair::{Pair, end, endpoint, pattern, settings, until};

const SERVICE: u64 = 1;
const ANSWER: u64 = 2;

/// A message's first bytes, and its length. The rest is never asked for.
struct Bytes(Vec<u8>, usize);

impl Source for Bytes {
    fn size(&self) -> usize {
        self.1
    }
    fn read(&mut self, offset: usize, into: &mut [u8]) -> usize {
        into.copy_from_slice(&self.0[offset..][..into.len()]);
        into.len()
    }
    fn bytes(&self) -> Option<&[u8]> {
        None
    }
    fn region(&self) -> Option<Region> {
        None
    }
}

struct Deaf;

impl Sink for Deaf {
    fn capacity(&self) -> usize {
        0
    }
    fn write(&mut self, _: usize, _: &[u8]) {}
    fn region(&mut self) -> Option<Region> {
        None
    }
}

impl Client for Deaf {
    type Send = Bytes;
    type Receive = Deaf;
    fn sent(&mut self, _: Bytes, _: Outcome) {}
    fn received(&mut self, _: Deaf, _: Envelope, _: Outcome) {}
}

struct Babbler {
    worker: Worker<Deaf>,
    listener: Endpoint,
    /// What the listener calls it.
    name: Peer,
}

impl Babbler {
    fn new() -> Self {
        let job = Job {
            key: [0; 16],
            ranks: 2,
            local_rank: 0,
            local_ranks: 2,
            is_oversubscribed: false,
            spans_hosts: false,
        };
        let mut worker = Worker::open(Deaf, &settings(&[]), job).unwrap();
        let listener = endpoint(&[("close_timeout", "0")]);
        let address = listener.address();
        let (address, first_endpoint) = address.split_at(address.len() - 8);
        let address = WorkerAddress::decode(address).unwrap();
        worker.connect(&[address], |_| false).unwrap();
        let name = listener.connect(&[&worker.address().encode(), first_endpoint].concat());
        Self {
            worker,
            name: name.unwrap(),
            listener,
        }
    }

    /// From its first endpoint to the listener's.
    fn say(&mut self, channel: u64, tag: u64, message: Bytes) {
        let context_source = channel << 62 | 1 << 42 | 1 << 22;
        self.say_under(
            Key {
                context_source,
                tag,
            },
            message,
        );
    }

    fn say_under(&mut self, key: Key, message: Bytes) {
        let _ = self.worker.send(PeerId(1), key, Mode::Standard, message);
        until(&[], || {
            !(self.listener.domain().progress() | self.worker.progress_fully())
        });
    }
}

#[test]
fn random_messages_break_nothing() {
    let (mut babbler, mut random) = (Babbler::new(), fastrand::Rng::with_seed(4));
    let memory = babbler.listener.register(pattern(64)).unwrap();
    let key = u64::from_le_bytes(memory.key().to_bytes());
    babbler
        .listener
        .set_handler(0, |message| _ = message.reply(0, Vec::new()));
    drop(babbler.listener.domain().endpoint());
    for _ in 0..3000 {
        let mut number = || random.u64(..) >> random.u32(..64);
        let (tag, context_source) = (number(), number().reverse_bits());
        // No access that starts here is in range.
        let words = [key, number() | 128, number(), number()];
        let mut bytes = words.map(u64::to_le_bytes).concat();
        bytes.truncate(random.usize(..40));
        let len = bytes.len();
        match random.bool() {
            true => babbler.say(random.u64(..4), tag, Bytes(bytes, len)),
            false => babbler.say_under(
                Key {
                    context_source,
                    tag,
                },
                Bytes(bytes, len),
            ),
        }
    }
    // An active message, a put and a get that no memory could hold.
    for tag in 0..3 {
        babbler.say(SERVICE, tag, Bytes(Vec::new(), isize::MAX as usize));
    }
    let pair = Pair::of(endpoint(&[]), babbler.listener.clone());
    let got = pair.a.get(pair.to_b, memory.key(), 0, vec![0; 64]);
    assert_eq!(pair.bytes(got), pattern(64));
}

#[test]
fn a_senseless_answer_fails_the_access() {
    let mut babbler = Babbler::new();
    let (done, no_room, unknown) = (0, 4, 7);
    for (ticket, verdict, len) in [(1, done, 3), (2, done, 5), (3, unknown, 4), (4, no_room, 0)] {
        let key = MemoryKey::from_bytes([0; 8]);
        let got = babbler.listener.get(babbler.name, key, 0, vec![0; 4]);
        babbler.say(ANSWER, ticket << 3 | verdict, Bytes(vec![1; len], len));
        match end(got).unwrap_err() {
            Error::PeerFailed { .. } => assert_ne!(verdict, no_room),
            error => assert_eq!((error, verdict), (Error::PeerOutOfMemory, no_room)),
        }
    }
}

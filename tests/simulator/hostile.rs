//! One engine with requests under way, and peers that send it anything. The fuzzer shares this.

use std::time::Duration;

#[path = "hostile_network.rs"]
mod network;

use tagmq::internals::Region;
use tagmq::internals::engine::{
    Client, Engine, Envelope, Handoff, Header, Limits, Listener, Mode, Moved, Outcome, Path,
    PeerId, Sink, Source, Started, TransferId, Wire,
};
use tagmq::internals::matching::{Handle, Key, Pattern};
use tagmq::internals::transport::WorkerId;
use tagmq::internals::transport::network::Frame;

const UNEXPECTED_LIMIT: usize = 32 << 10;
const LIMITS: Limits = Limits {
    short: 64,
    fragment: 128,
    eager: 256,
};
static ZEROES: [u8; 1024] = [0; 1024];

/// Reads `script` as operations. Panics if the engine oversteps a buffer or its limit, or does
/// not give back each request once.
pub fn play(script: &[u8]) {
    let (mut script, mut wire) = (Script(script), Drain::default());
    let mut engine = Engine::new(Tally(0), UNEXPECTED_LIMIT, 2);
    let mut inlet = network::Inlet::new((0..PEERS).map(|_| engine.add_peer(LIMITS, 1000)));
    while !script.0.is_empty() {
        match script.byte() % 8 {
            0..4 => act(&mut engine, &mut wire, &mut script),
            4 => wire.poll(&mut engine, script.byte()),
            5 | 6 => {
                let (peer, header) = (script.peer(), script.header());
                engine.record(peer, header, &script.payload());
            }
            _ => inlet.accept(script.frame(), &mut engine),
        }
        assert!(engine.counters().held_peak <= UNEXPECTED_LIMIT);
    }
    engine.fingerprint();
    let (sends, receives) = engine.abandon();
    assert_eq!(engine.client.0, sends.len() + receives.len());
}

const PEERS: u8 = 8;

fn act(engine: &mut Engine<Tally>, wire: &mut Drain, script: &mut Script<'_>) {
    let (peer, buffer) = (script.peer(), Buffer(usize::from(script.byte())));
    let (key, handle) = (script.key(), Handle(script.number() as u32));
    let mask = script.key();
    let pattern = Pattern { key, mask };
    match script.byte() {
        choice @ ..80 => {
            let mode = [Mode::Standard, Mode::Synchronous][usize::from(choice % 2)];
            let peer = if choice < 8 { PeerId::SELF } else { peer };
            engine.client.0 += 1;
            if let Started::Finished(_) = engine.send(wire, peer, key, mode, buffer) {
                engine.client.0 -= 1;
            }
        }
        80..130 => {
            engine.client.0 += 1;
            engine.receive(pattern, buffer);
        }
        130..150 => {
            if let Some((claim, _)) = engine.claim(pattern) {
                engine.client.0 += 1;
                engine.receive_claimed(claim, buffer);
            }
        }
        150..180 => engine.cancel_send(handle, |_| true),
        180..190 => engine.cancel_receive(handle, |_| true),
        190 => engine.begin_close(),
        191..195 => engine.upkeep(Duration::from_secs(handle.0.into())),
        195..210 => engine.flush(wire),
        _ => _ = engine.resume(wire),
    }
}

/// Favours the small numbers that name live requests, and the large ones that overflow.
struct Script<'a>(&'a [u8]);

impl Script<'_> {
    fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    fn number(&mut self) -> u64 {
        match self.byte() {
            byte @ ..200 => u64::from(byte % 4),
            200..230 => u64::from(self.byte()) * 2,
            230..240 => u64::from(self.byte() % 4) << 32 | u64::from(self.byte() % 4),
            240..250 => u64::MAX >> (self.byte() % 64),
            _ => u64::from_le_bytes([(); 8].map(|()| self.byte())),
        }
    }

    /// Most traffic is with the first, as each is cut off at its first offence.
    fn peer(&mut self) -> PeerId {
        PeerId(1 + self.byte().trailing_zeros() % u32::from(PEERS))
    }

    fn key(&mut self) -> Key {
        let (context_source, tag) = (self.number(), self.number());
        Key {
            context_source,
            tag,
        }
    }

    fn header(&mut self) -> Header {
        Header {
            kind: self.byte() % 21,
            word: self.number() as u32,
            first: self.number(),
            second: self.number(),
        }
    }

    fn payload(&mut self) -> Vec<u8> {
        match self.byte() {
            ..128 => [self.number(), self.number()]
                .map(u64::to_le_bytes)
                .concat(),
            _ => vec![0; self.number() as usize % 512],
        }
    }

    /// A record as a network carries it, sometimes from a stranger, early or damaged.
    fn frame(&mut self) -> Vec<u8> {
        let frame = Frame {
            sender: WorkerId(self.number()),
            sequence: self.number() as u32,
            header: self.header(),
        };
        let payload = self.payload();
        let mut bytes = [&frame.encode(payload.len()), &payload[..]].concat();
        if let Some(byte) = bytes.get_mut(usize::from(self.byte())) {
            *byte = self.byte();
        }
        bytes
    }
}

/// Counts the requests that the engine has.
struct Tally(usize);

impl Client for Tally {
    type Send = Buffer;
    type Receive = Buffer;

    fn sent(&mut self, _: Buffer, _: Outcome) {
        self.0 = self.0.checked_sub(1).expect("a request ended twice");
    }

    fn received(&mut self, buffer: Buffer, _: Envelope, outcome: Outcome) {
        self.sent(buffer, outcome);
    }
}

/// Half the sizes are scattered.
struct Buffer(usize);

impl Source for Buffer {
    fn size(&self) -> usize {
        self.0 * self.0 / 64
    }

    fn read(&mut self, offset: usize, into: &mut [u8]) -> usize {
        assert!(offset + into.len() <= self.size());
        into.len()
    }

    fn bytes(&self) -> Option<&[u8]> {
        (self.0 & 1 == 0).then(|| &ZEROES[..self.size()])
    }

    fn region(&self) -> Option<Region> {
        // SAFETY: the bytes are static, and `Drain` never looks inside a region.
        self.bytes()
            .map(|bytes| unsafe { Region::new(bytes.as_ptr(), bytes.len()) })
    }
}

impl Sink for Buffer {
    fn capacity(&self) -> usize {
        self.size()
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= self.size());
    }

    fn region(&mut self) -> Option<Region> {
        Source::region(self)
    }
}

/// Discards what it is given. The bits of `mood` choose how.
#[derive(Default)]
struct Drain {
    mood: u8,
    held: Vec<PeerId>,
    sending: Vec<TransferId>,
    receiving: Vec<TransferId>,
}

impl Drain {
    fn poll(&mut self, listener: &mut impl Listener, mood: u8) {
        self.mood = mood;
        let moved = [Moved::Whole, Moved::Failed][usize::from(mood >> 5) % 2];
        self.held
            .drain(..)
            .for_each(|peer| listener.settled(peer, 1));
        self.sending
            .drain(..)
            .for_each(|id| listener.bulk_sent(id, moved));
        self.receiving
            .drain(..)
            .for_each(|id| listener.bulk_received(id, moved));
    }
}

impl Wire for Drain {
    fn send(
        &mut self,
        peer: PeerId,
        _: Header,
        len: usize,
        fill: impl FnOnce(&mut [u8]) -> usize,
    ) -> Option<Handoff> {
        let handoff =
            [Some(Handoff::Inline), Some(Handoff::Pending), None][usize::from(self.mood & 3) % 3]?;
        fill(&mut [0; LIMITS.fragment][..len]);
        self.held
            .extend((handoff == Handoff::Pending).then_some(peer));
        Some(handoff)
    }

    fn receive_bulk(&mut self, _: PeerId, id: TransferId, _: Region, _: u64) -> Path {
        let path = [Path::Stream, Path::Direct(0)][usize::from(self.mood >> 2 & 1)];
        self.receiving.extend((path != Path::Stream).then_some(id));
        path
    }

    fn send_bulk(&mut self, _: PeerId, id: TransferId, _: Region, _: u64) {
        self.sending.push(id);
    }
}

//! A channel whose fabric brings it any packet at all, and takes whatever it sends.

use std::sync::mpsc::{Receiver, Sender, channel};

use tagmq::Settings;
use tagmq::internals::engine::{Listener, PeerId};
use tagmq::internals::transport::channel::Channel;
use tagmq::internals::transport::network::{
    Abilities, Chunk, Contact, Events, Fabric, Network, Packing, Priority, Refusal, Sent, Timeless,
    Token, Wiring,
};
use tagmq::internals::transport::{Fault, Opening, WorkerId};

pub struct Inlet(Channel<Feed, Timeless>, Sender<Vec<u8>>);

struct Feed(Receiver<Vec<u8>>);

impl Inlet {
    /// Each peer's worker has the peer's number.
    pub fn new(peers: impl Iterator<Item = PeerId>) -> Self {
        let opening = Opening {
            settings: &Settings::default(),
            worker: WorkerId(u64::MAX),
            job_key: [0; 16],
            ranks: 2,
            local_rank: 0,
            local_ranks: 1,
            is_oversubscribed: false,
        };
        let (sender, receiver) = channel();
        let mut channel = Channel::new(Feed(receiver), Timeless, &opening);
        let address = &channel.address();
        let contacts = peers.map(|peer| Contact {
            peer,
            worker: WorkerId(peer.0.into()),
            address,
        });
        channel.connect(&Vec::from_iter(contacts)).unwrap();
        Self(channel, sender)
    }

    pub fn accept(&mut self, packet: Vec<u8>, listener: &mut dyn Listener) {
        self.1.send(packet).unwrap();
        self.0.poll(listener);
    }
}

impl Fabric for Feed {
    fn abilities(&self) -> Abilities {
        Abilities {
            name: "feed".into(),
            priority: Priority::Sockets,
            packet_size: 256,
            eager: 256,
            packing: Packing::Never,
            window: 1,
            tag_bits: 0,
            wiring: Wiring::Apart(None),
            hides_resets: true,
            connects_on_first_use: true,
            has_slow_packets: false,
            needs_goodbye: false,
            remedy: String::new(),
        }
    }
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }
    fn add_peers(&mut self, _: &[Contact<'_>]) -> Result<(), (PeerId, Fault)> {
        Ok(())
    }
    fn send(&mut self, _: PeerId, _: &mut Vec<u8>, _: usize, _: Token) -> Result<Sent, Refusal> {
        Ok(Sent::Done)
    }
    fn post_chunk(&mut self, _: Chunk) -> Result<(), Refusal> {
        Err(Refusal::CannotRegister)
    }
    fn send_chunk(&mut self, _: Chunk) -> Result<(), Refusal> {
        Err(Refusal::CannotRegister)
    }
    fn cancel(&mut self, _: Token) {}
    fn poll(&mut self, events: &mut impl Events) -> bool {
        self.0.try_recv().map(|it| events.packet(&it)).is_ok()
    }
}

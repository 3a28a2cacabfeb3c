//! What the engine asks of the layer above it: buffers, and somewhere to report.

use super::PeerId;
use crate::matching::Key;
use crate::sys::region::Region;

/// The bytes of a send.
pub trait Source {
    fn size(&self) -> usize;

    /// Fills `into` from `offset`, and returns how much of it was filled. Offsets follow on from
    /// each other unless there is a region. It may stop up to 32 bytes short, except at the end.
    fn read(&mut self, offset: usize, into: &mut [u8]) -> usize;

    /// All the bytes, if they are contiguous.
    fn bytes(&self) -> Option<&[u8]>;

    /// The same, to lend to a transport.
    fn region(&self) -> Option<Region>;
}

/// The buffer of a receive.
pub trait Sink {
    /// Called once, when it has matched and before anything else is asked of it. `number` is the
    /// message's place among those from its sender.
    #[inline(always)]
    fn matched(&mut self, _envelope: Envelope, _number: impl FnOnce() -> u64) {}

    fn capacity(&self) -> usize;

    /// The bytes always fit. Offsets follow on from each other.
    fn write(&mut self, offset: usize, bytes: &[u8]);

    /// The same, for part of more payload than any cache would hold.
    #[inline]
    fn write_past_cache(&mut self, offset: usize, bytes: &[u8]) {
        self.write(offset, bytes);
    }

    /// Stores a whole message that lies in this core's cache.
    #[inline(always)]
    fn write_warm(&mut self, bytes: &[u8]) {
        self.write(0, bytes);
    }

    /// The whole buffer, if it is contiguous.
    fn region(&mut self) -> Option<Region>;

    /// The one peer whose message it waits for, if it names one. A pattern does not tell.
    fn source(&self) -> Option<PeerId> {
        None
    }
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Done,
    Cancelled,
    /// The peer died, closed, or could not be reached.
    Failed,
}

/// A message, without its payload.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    pub key: Key,
    /// As sent. More than the receive's capacity means that it was truncated.
    pub len: usize,
}

/// The name of a message that a matched probe has taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim(pub u32);

/// The layer above the engine, which gets each request back when it is over. It cannot call the
/// engine from there, so it queues what it must.
pub trait Client {
    type Send: Source;
    type Receive: Sink;

    /// Whether a peer's clean close fails the receives that name it, as its death does. If not,
    /// they stay posted, and can be cancelled.
    const CLOSE_FAILS_RECEIVES: bool = true;

    fn sent(&mut self, send: Self::Send, outcome: Outcome);

    /// The envelope means nothing if the receive never matched.
    fn received(&mut self, receive: Self::Receive, envelope: Envelope, outcome: Outcome);

    /// What a peer gave to `Engine::send_note`.
    fn note(&mut self, _from: PeerId, _note: Vec<u8>) {}

    /// The key to match an arrival by. A client that knows a sender only by its `PeerId` adds that.
    #[inline]
    fn localize(key: Key, _from: PeerId) -> Key {
        key
    }
}

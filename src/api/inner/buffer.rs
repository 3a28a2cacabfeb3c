//! Buffers while the engine owns them, and the queue that it gives them back through.

use std::collections::VecDeque;

use bytes::Bytes;

use super::wire;
use crate::engine::{Client, Envelope, Outcome, PeerId, Sink, Source};
use crate::matching::Key;
use crate::sys::copy::copy;
use crate::sys::region::Region;

/// A buffer is the bytes of one operation, in the form that the program gave them.
pub enum Buffer {
    Whole(Vec<u8>),
    Parts(Vec<Vec<u8>>),
    /// Dropping it may run the program's code.
    Shared(Bytes),
}

/// The engine holds this for a send.
pub struct Outgoing {
    pub operation: usize,
    pub buffer: Buffer,
    len: usize,
    /// The part that the last read ended in, and that part's offset in the message.
    cursor: (usize, usize),
}

/// The engine holds this for a receive.
pub struct Incoming {
    pub operation: usize,
    pub room: Vec<u8>,
    /// Whether the room is made when the message's length is known.
    pub is_elastic: bool,
    pub source: Option<PeerId>,
    pub message: Option<Message>,
}

/// This names the message that a receive has matched.
#[derive(Clone, Copy)]
pub struct Message {
    pub envelope: Envelope,
    /// Its place among those from its sender's domain.
    pub number: u64,
}

/// An event is what the engine has given back.
pub enum Event {
    Sent(Outgoing, Outcome),
    Received(Incoming, Outcome),
    Note(PeerId, Vec<u8>),
}

/// The engine's client only queues, since it cannot call the engine.
#[derive(Default)]
pub struct Events(pub VecDeque<Event>);

impl Buffer {
    #[inline]
    pub fn len(&self) -> usize {
        match self {
            Self::Whole(bytes) => bytes.len(),
            Self::Parts(parts) => parts.iter().map(Vec::len).sum(),
            Self::Shared(bytes) => bytes.len(),
        }
    }

    /// All the bytes, if they are contiguous.
    #[inline]
    pub fn as_slice(&self) -> Option<&[u8]> {
        match self {
            Self::Whole(bytes) => Some(bytes),
            Self::Parts(_) => None,
            Self::Shared(bytes) => Some(bytes),
        }
    }

    #[inline]
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Whole(Vec::new()))
    }

    /// The user's bytes, without any header that was put before them.
    #[inline]
    pub fn into_whole(self) -> Vec<u8> {
        match self {
            Self::Whole(bytes) => bytes,
            Self::Parts(mut parts) => parts.pop().unwrap_or_default(),
            Self::Shared(bytes) => bytes.into(),
        }
    }

    pub fn into_parts(self) -> Vec<Vec<u8>> {
        match self {
            Self::Parts(parts) => parts,
            _ => Vec::new(),
        }
    }

    pub fn into_shared(self) -> Bytes {
        match self {
            Self::Shared(bytes) => bytes,
            _ => Bytes::new(),
        }
    }
}

/// Empty room for `len` bytes. A peer chooses the length, so running out of memory must not abort.
pub fn reserve(len: usize) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).ok().map(|()| bytes)
}

/// The same, filled with zeroes.
pub fn zeroes(len: usize) -> Option<Vec<u8>> {
    let mut bytes = reserve(len)?;
    bytes.resize(len, 0);
    Some(bytes)
}

impl Outgoing {
    pub fn new(operation: usize, buffer: Buffer) -> Self {
        Self {
            operation,
            len: buffer.len(),
            buffer,
            cursor: (0, 0),
        }
    }
}

impl Source for Outgoing {
    fn size(&self) -> usize {
        self.len
    }

    #[inline]
    fn read(&mut self, offset: usize, into: &mut [u8]) -> usize {
        let wanted = into.len().min(self.len - offset);
        match &self.buffer {
            Buffer::Whole(bytes) => copy(&mut into[..wanted], &bytes[offset..][..wanted]),
            Buffer::Shared(bytes) => copy(&mut into[..wanted], &bytes[offset..][..wanted]),
            Buffer::Parts(parts) => gather(parts, &mut self.cursor, offset, &mut into[..wanted]),
        }
        wanted
    }

    fn bytes(&self) -> Option<&[u8]> {
        self.buffer.as_slice()
    }

    fn region(&self) -> Option<Region> {
        // SAFETY: the bytes neither move nor change while the buffer lives, and the engine owns the
        // buffer until the send is over.
        let lend = |bytes: &[u8]| unsafe { Region::new(bytes.as_ptr(), bytes.len()) };
        self.bytes().map(lend)
    }
}

fn gather(parts: &[Vec<u8>], cursor: &mut (usize, usize), offset: usize, into: &mut [u8]) {
    let (mut index, mut start) = if offset < cursor.1 { (0, 0) } else { *cursor };
    let mut filled = 0;
    while filled < into.len() {
        let rest = parts[index].get(offset + filled - start..).unwrap_or(&[]);
        if rest.is_empty() {
            (index, start) = (index + 1, start + parts[index].len());
        }
        let len = rest.len().min(into.len() - filled);
        into[filled..][..len].copy_from_slice(&rest[..len]);
        filled += len;
    }
    *cursor = (index, start);
}

impl Sink for Incoming {
    #[inline]
    fn matched(&mut self, envelope: Envelope, number: u64) {
        self.message = Some(Message { envelope, number });
        if self.is_elastic {
            self.room = zeroes(envelope.len).unwrap_or_default();
        }
    }

    fn source(&self) -> Option<PeerId> {
        self.source
    }

    fn capacity(&self) -> usize {
        self.room.len()
    }

    #[inline]
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        copy(&mut self.room[offset..][..bytes.len()], bytes);
    }

    fn region(&mut self) -> Option<Region> {
        // SAFETY: the room is on the heap, and the engine alone has it until the receive is over.
        Some(unsafe { Region::new(self.room.as_mut_ptr(), self.room.len()) })
    }
}

impl Client for Events {
    type Send = Outgoing;
    type Receive = Incoming;

    fn sent(&mut self, send: Outgoing, outcome: Outcome) {
        self.0.push_back(Event::Sent(send, outcome));
    }

    #[inline]
    fn received(&mut self, receive: Incoming, _: Envelope, outcome: Outcome) {
        self.0.push_back(Event::Received(receive, outcome));
    }

    fn note(&mut self, from: PeerId, note: Vec<u8>) {
        self.0.push_back(Event::Note(from, note));
    }

    #[inline]
    fn localize(key: Key, from: PeerId) -> Key {
        wire::stamp(key, from)
    }
}

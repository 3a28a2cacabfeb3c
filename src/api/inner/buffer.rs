//! Buffers while the engine owns them, and the queue that it gives them back through.

use std::collections::VecDeque;

use super::wire;
use crate::engine::{Client, Envelope, Outcome, PeerId, Sink, Source};
use crate::matching::Key;
use crate::sys::copy::copy;
use crate::sys::region::Region;

pub enum Buffer {
    Whole(Vec<u8>),
    Parts(Vec<Vec<u8>>),
}

pub struct Outgoing {
    pub operation: usize,
    pub buffer: Buffer,
    len: usize,
    /// The part that the last read ended in, and that part's offset in the message.
    cursor: (usize, usize),
}

pub struct Incoming {
    pub operation: usize,
    pub room: Vec<u8>,
}

pub enum Event {
    Sent(Outgoing, Outcome),
    Received(Incoming, Envelope, Outcome),
}

#[derive(Default)]
pub struct Events(pub VecDeque<Event>);

impl Buffer {
    pub fn len(&self) -> usize {
        match self {
            Self::Whole(bytes) => bytes.len(),
            Self::Parts(parts) => parts.iter().map(Vec::len).sum(),
        }
    }

    pub fn take(&mut self) -> Self {
        std::mem::replace(self, Self::Whole(Vec::new()))
    }

    /// The user's bytes, without any header that was put before them.
    pub fn into_whole(self) -> Vec<u8> {
        match self {
            Self::Whole(bytes) => bytes,
            Self::Parts(mut parts) => parts.pop().unwrap_or_default(),
        }
    }

    pub fn into_parts(self) -> Vec<Vec<u8>> {
        match self {
            Self::Whole(_) => Vec::new(),
            Self::Parts(parts) => parts,
        }
    }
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
            Buffer::Parts(parts) => gather(parts, &mut self.cursor, offset, &mut into[..wanted]),
        }
        wanted
    }

    fn bytes(&self) -> Option<&[u8]> {
        match &self.buffer {
            Buffer::Whole(bytes) => Some(bytes),
            Buffer::Parts(_) => None,
        }
    }

    fn region(&self) -> Option<Region> {
        // SAFETY: the bytes are on the heap, and the engine owns them until the send is over.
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

    fn received(&mut self, receive: Incoming, envelope: Envelope, outcome: Outcome) {
        (self.0).push_back(Event::Received(receive, envelope, outcome));
    }

    #[inline]
    fn localize(key: Key, from: PeerId) -> Key {
        wire::stamp(key, from)
    }
}

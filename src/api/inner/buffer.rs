//! Buffers while the engine owns them, and the queue that it gives them back through.

use std::alloc::{self, Layout};
use std::collections::VecDeque;
use std::ptr::NonNull;

use bytes::Bytes;

use super::wire;
use crate::engine::{Client, Envelope, Outcome, PeerId, Sink, Source};
use crate::matching::Key;
use crate::sys::copy::{copy, copy_warm};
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

/// The engine holds this for a receive. It is boxed, so that it travels in a register, and the box
/// stays with the operation's slot.
#[derive(Default)]
pub struct Incoming {
    pub room: Vec<u8>,
    pub operation: usize,
    pub length: Length,
    pub source: Option<PeerId>,
    pub message: Option<Message>,
}

/// This says who chooses the length of a receive's room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Length {
    #[default]
    Given,
    OfMessage,
}

/// This names the message that a receive has matched.
#[derive(Clone, Copy)]
pub struct Message {
    pub envelope: Envelope,
    /// Its place among those from its sender's domain.
    pub number: u64,
}

/// The engine's client only queues what it is given, since it cannot call the engine.
#[derive(Default)]
pub struct Events {
    pub sent: VecDeque<(Outgoing, Outcome)>,
    pub received: VecDeque<(Box<Incoming>, Outcome)>,
    pub notes: Vec<(PeerId, Vec<u8>)>,
}

impl Events {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.sent.is_empty() & self.received.is_empty() & self.notes.is_empty()
    }
}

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

    /// Replaces an empty buffer, which need not be dropped.
    #[inline(always)]
    pub fn fill(&mut self, buffer: Self) {
        debug_assert!(matches!(self, Self::Whole(bytes) if bytes.capacity() == 0));
        std::mem::forget(std::mem::replace(self, buffer));
    }

    /// The user's bytes, without any header that was put before them.
    #[inline(always)]
    pub fn into_whole(self) -> Vec<u8> {
        match self {
            Self::Whole(bytes) => bytes,
            other => other.into_last_part(),
        }
    }

    #[inline(never)]
    fn into_last_part(self) -> Vec<u8> {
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
#[inline(never)]
pub fn zeroes(len: usize) -> Option<Vec<u8>> {
    let layout = Layout::array::<u8>(len).ok()?;
    if len == 0 {
        return Some(Vec::new());
    }
    // SAFETY: the size is not zero. Unlike filling a vector, this leaves fresh pages untouched.
    let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) })?;
    // SAFETY: the global allocator has just given these `len` bytes, all initialised.
    Some(unsafe { Vec::from_raw_parts(start.as_ptr(), len, len) })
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

impl Sink for Box<Incoming> {
    #[inline(always)]
    fn matched(&mut self, envelope: Envelope, number: impl FnOnce() -> u64) {
        self.message = Some(Message {
            envelope,
            number: number(),
        });
        if self.length == Length::OfMessage {
            self.room = zeroes(envelope.len).unwrap_or_default();
        }
    }

    fn source(&self) -> Option<PeerId> {
        self.source
    }

    #[inline]
    fn capacity(&self) -> usize {
        self.room.len()
    }

    #[inline(always)]
    fn write(&mut self, offset: usize, bytes: &[u8]) {
        copy(&mut self.room[offset..][..bytes.len()], bytes);
    }

    #[inline(always)]
    fn write_warm(&mut self, bytes: &[u8]) {
        copy_warm(&mut self.room[..bytes.len()], bytes);
    }

    fn region(&mut self) -> Option<Region> {
        // SAFETY: the room is on the heap, and the engine alone has it until the receive is over.
        Some(unsafe { Region::new(self.room.as_mut_ptr(), self.room.len()) })
    }
}

impl Client for Events {
    type Send = Outgoing;
    type Receive = Box<Incoming>;

    fn sent(&mut self, send: Outgoing, outcome: Outcome) {
        self.sent.push_back((send, outcome));
    }

    #[inline(always)]
    fn received(&mut self, receive: Box<Incoming>, _: Envelope, outcome: Outcome) {
        self.received.push_back((receive, outcome));
    }

    fn note(&mut self, from: PeerId, note: Vec<u8>) {
        self.notes.push((from, note));
    }

    #[inline]
    fn localize(key: Key, from: PeerId) -> Key {
        wire::stamp(key, from)
    }
}

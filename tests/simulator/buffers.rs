//! A program's buffers, which are as awkward as the engine's traits allow, and no more lenient.

use tagmq::internals::Region;
use tagmq::internals::engine::{Sink, Source};

const BLANK: u8 = 0xDD;

/// Differs for every message, and at every offset.
pub fn payload(id: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(id as u64).fill(&mut bytes);
    bytes
}

pub struct Outgoing {
    pub id: usize,
    bytes: Vec<u8>,
    /// Scattered data can only be read in order, and in whole elements of this size.
    element: Option<usize>,
    next: usize,
}

impl Outgoing {
    pub fn new(id: usize, len: usize, element: Option<usize>) -> Self {
        Self {
            id,
            bytes: payload(id, len),
            element,
            next: 0,
        }
    }

    pub fn spoil(&mut self) {
        self.bytes.fill(0);
    }
}

impl Source for Outgoing {
    fn size(&self) -> usize {
        self.bytes.len()
    }

    fn read(&mut self, offset: usize, into: &mut [u8]) -> usize {
        let mut len = into.len();
        if let Some(element) = self.element {
            assert_eq!(offset, self.next, "scattered data was read out of order");
            if offset + len != self.bytes.len() {
                len -= len % element;
            }
            self.next += len;
        }
        into[..len].copy_from_slice(&self.bytes[offset..][..len]);
        len
    }

    fn bytes(&self) -> Option<&[u8]> {
        self.element.is_none().then_some(&self.bytes)
    }

    fn region(&self) -> Option<Region> {
        // SAFETY: the ledger keeps every buffer until the simulation ends.
        self.bytes()
            .map(|bytes| unsafe { Region::new(bytes.as_ptr(), bytes.len()) })
    }
}

pub struct Room {
    pub id: usize,
    bytes: Vec<u8>,
    is_scattered: bool,
    next: usize,
}

impl Room {
    pub fn new(id: usize, capacity: usize, is_scattered: bool) -> Self {
        Self {
            id,
            bytes: vec![BLANK; capacity],
            is_scattered,
            next: 0,
        }
    }

    /// As much of `sent` as fits, and nothing after it.
    pub fn assert_holds(&self, sent: &[u8]) {
        let mut expected = sent.to_vec();
        expected.resize(self.bytes.len(), BLANK);
        assert!(
            self.bytes == expected,
            "receive {} has wrong bytes",
            self.id
        );
    }

    pub fn wipe(&mut self) {
        self.bytes.fill(BLANK);
    }
}

impl Sink for Room {
    fn capacity(&self) -> usize {
        self.bytes.len()
    }

    fn write(&mut self, offset: usize, bytes: &[u8]) {
        assert_eq!(offset, self.next, "a receive was written out of order");
        self.next += bytes.len();
        self.bytes[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn region(&mut self) -> Option<Region> {
        // SAFETY: the ledger keeps every buffer until the simulation ends.
        (!self.is_scattered)
            .then(|| unsafe { Region::new(self.bytes.as_mut_ptr(), self.bytes.len()) })
    }
}

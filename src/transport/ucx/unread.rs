//! Tells when the kernel really has what UCX calls sent over TCP.
//!
//! If a socket takes only part of a message, UCX completes the send and keeps the rest until its
//! next poll. That cannot happen while the peer has read nearly everything, which each packet's
//! [`Receipt`] tells. Otherwise we send an empty message: UCX starts no message before the last has
//! left, so once that one is complete, the earlier ones are safe.

use crate::transport::WorkerId;

/// Any socket has room for this many bytes, and UCX reads them in one go.
const ALWAYS_FITS: u64 = 32 << 10;

/// The header of a packet over TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Receipt {
    pub sender: WorkerId,
    /// The bytes that the sender has given to this connection, with this packet.
    sent: u64,
    /// The latest such count that it has seen from the receiver.
    read: u64,
}

impl Receipt {
    pub fn encode(self) -> [[u8; 8]; 3] {
        [self.sender.0, self.sent, self.read].map(u64::to_le_bytes)
    }

    pub fn decode(header: &[u8]) -> Option<Self> {
        let words: [[u8; 8]; 3] = header.as_chunks().0.try_into().ok()?;
        let [sender, sent, read] = words.map(u64::from_le_bytes);
        let sender = WorkerId(sender);
        Some(Self { sender, sent, read })
    }
}

/// The byte counts of one connection.
#[derive(Default)]
pub struct Unread {
    sent: u64,
    read_by_peer: u64,
    read_by_us: u64,
}

impl Unread {
    pub fn add(&mut self, len: usize) {
        self.sent += len as u64;
    }

    pub fn receipt(&self, sender: WorkerId) -> Receipt {
        Receipt {
            sender,
            sent: self.sent,
            read: self.read_by_us,
        }
    }

    pub fn note(&mut self, theirs: Receipt) {
        self.read_by_us = self.read_by_us.max(theirs.sent);
        self.read_by_peer = self.read_by_peer.max(theirs.read);
    }

    /// Whether the socket must have had room for everything.
    pub fn is_little(&self) -> bool {
        self.sent.saturating_sub(self.read_by_peer) <= ALWAYS_FITS
    }
}

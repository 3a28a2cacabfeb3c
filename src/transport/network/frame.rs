//! The prefix that names a record's sender and its place in line.

use crate::engine::Header;
use crate::transport::NodeId;

/// Bytes before a record's payload.
pub const FRAME_LEN: usize = 40;

/// Changes with the layout, and tells our records from stray traffic.
const MARK: [u8; 3] = *b"tq1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    pub sender: NodeId,
    /// Counts the records from this sender to this receiver, from 0, and wraps.
    pub sequence: u32,
    pub header: Header,
}

impl Frame {
    /// The frame for a payload of `len` bytes.
    #[inline]
    pub fn encode(&self, len: usize) -> [u8; FRAME_LEN] {
        let mut bytes = [0; FRAME_LEN];
        bytes[..3].copy_from_slice(&MARK);
        bytes[3] = self.header.kind;
        bytes[4..8].copy_from_slice(&self.header.word.to_le_bytes());
        bytes[8..16].copy_from_slice(&self.header.first.to_le_bytes());
        bytes[16..24].copy_from_slice(&self.header.second.to_le_bytes());
        bytes[24..32].copy_from_slice(&self.sender.0.to_le_bytes());
        bytes[32..36].copy_from_slice(&self.sequence.to_le_bytes());
        bytes[36..].copy_from_slice(&(len as u32).to_le_bytes());
        bytes
    }

    /// Splits a record into its frame and payload. `None` if it is not a whole record of ours.
    #[inline]
    pub fn decode(record: &[u8]) -> Option<(Self, &[u8])> {
        let (bytes, payload) = record.split_first_chunk::<FRAME_LEN>()?;
        let word = |at: usize| bytes[at..].first_chunk().copied().map(u32::from_le_bytes);
        let long = |at: usize| bytes[at..].first_chunk().copied().map(u64::from_le_bytes);
        let frame = Self {
            sender: NodeId(long(24)?),
            sequence: word(32)?,
            header: Header {
                kind: bytes[3],
                word: word(4)?,
                first: long(8)?,
                second: long(16)?,
            },
        };
        (bytes[..3] == MARK && word(36)? as usize == payload.len()).then_some((frame, payload))
    }
}

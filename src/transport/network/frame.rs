//! The prefix that names a record's sender and its place in line.

use crate::engine::Header;
use crate::transport::WorkerId;

/// Bytes before a record's payload.
pub const FRAME_LEN: usize = 40;

/// Changes with the layout, and tells our records from stray traffic.
const MARK: [u8; 3] = *b"tq1";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    pub sender: WorkerId,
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

    /// Lays the frame and its payload end to end in `room`. `None` if they do not fit.
    #[inline(always)]
    pub fn join<'a>(&self, payload: &[u8], room: &'a mut [u8]) -> Option<&'a [u8]> {
        let record = room.get_mut(..FRAME_LEN + payload.len())?;
        record[..FRAME_LEN].copy_from_slice(&self.encode(payload.len()));
        record[FRAME_LEN..].copy_from_slice(payload);
        Some(record)
    }

    /// Splits a record into its frame and payload. `None` if it is not a whole record of ours.
    #[inline]
    pub fn decode(record: &[u8]) -> Option<(Self, &[u8])> {
        let (frame, payload, rest) = Self::decode_first(record)?;
        rest.is_empty().then_some((frame, payload))
    }

    /// The frame and payload of the first of several records laid end to end, and what follows.
    #[inline]
    pub fn decode_first(records: &[u8]) -> Option<(Self, &[u8], &[u8])> {
        let (bytes, rest) = records.split_first_chunk::<FRAME_LEN>()?;
        let word = |at: usize| bytes[at..].first_chunk().copied().map(u32::from_le_bytes);
        let long = |at: usize| bytes[at..].first_chunk().copied().map(u64::from_le_bytes);
        let frame = Self {
            sender: WorkerId(long(24)?),
            sequence: word(32)?,
            header: Header {
                kind: bytes[3],
                word: word(4)?,
                first: long(8)?,
                second: long(16)?,
            },
        };
        let (payload, rest) = rest.split_at_checked(word(36)? as usize)?;
        (bytes[..3] == MARK).then_some((frame, payload, rest))
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn record() -> impl Strategy<Value = (Frame, Vec<u8>, Vec<u8>)> {
        let fields = any::<(u64, u32, u8, u32, u64, u64)>();
        (fields, vec(any::<u8>(), 0..100)).prop_map(|(fields, payload)| {
            let (sender, sequence, kind, word, first, second) = fields;
            let frame = Frame {
                sender: WorkerId(sender),
                sequence,
                header: Header {
                    kind,
                    word,
                    first,
                    second,
                },
            };
            let bytes = [&frame.encode(payload.len()), &payload[..]].concat();
            (frame, payload, bytes)
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_record_decodes_to_what_was_encoded((frame, payload, bytes) in record()) {
            prop_assert_eq!(Frame::decode(&bytes), Some((frame, &payload[..])));
        }

        #[test]
        fn a_record_cut_short_is_refused((_, _, bytes) in record()) {
            for len in 0..bytes.len() {
                prop_assert_eq!(Frame::decode_first(&bytes[..len]), None);
            }
        }

        #[test]
        fn a_record_without_the_mark_is_refused((_, _, mut bytes) in record(), at in 0..MARK.len()) {
            bytes[at] ^= 1;
            prop_assert_eq!(Frame::decode_first(&bytes), None);
        }

        #[test]
        fn only_decode_first_allows_more_to_follow(
            (frame, payload, bytes) in record(),
            rest in vec(any::<u8>(), 1..50),
        ) {
            let both = [&bytes[..], &rest].concat();
            prop_assert_eq!(Frame::decode(&both), None);
            prop_assert_eq!(Frame::decode_first(&both), Some((frame, &payload[..], &rest[..])));
        }
    }
}

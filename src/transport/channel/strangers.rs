//! Keeps the records of senders that are not connected yet.

use std::collections::HashMap;

use super::control::Control;
use crate::engine::PeerId;
use crate::transport::WorkerId;
use crate::transport::network::{FRAME_LEN, Frame};

/// One sender's payload may take this much. The engine's first credit is less, so a correct sender
/// waits before it gets there.
pub const LIMIT: usize = 64 << 20;
/// A record of this length may be only the envelope of a long message, which needs no credit.
const LONGEST_ENVELOPE: usize = 64;
/// More senders than this are not a job, so the rest are forgotten.
const MOST_SENDERS: usize = 1 << 20;

/// The records of all such senders.
#[derive(Default)]
pub struct Strangers {
    by_worker: HashMap<WorkerId, Waiting>,
    introduced: Vec<(PeerId, Waiting)>,
}

/// What one sender has sent.
#[derive(Default)]
pub struct Waiting {
    pub records: Vec<(Frame, Vec<u8>)>,
    payload: usize,
    /// Whether a record found no room, so that the sender must be reported lost.
    pub has_overflowed: bool,
}

impl Strangers {
    #[cold]
    pub fn keep(&mut self, frame: Frame, payload: &[u8]) {
        if self.by_worker.len() >= MOST_SENDERS && !self.by_worker.contains_key(&frame.sender) {
            return;
        }
        let waiting = self.by_worker.entry(frame.sender).or_default();
        if payload.len() > LONGEST_ENVELOPE {
            waiting.payload += payload.len();
        }
        waiting.has_overflowed |= waiting.payload > LIMIT;
        if !waiting.has_overflowed {
            waiting.records.push((frame, payload.to_vec()));
        }
    }

    /// The address that a sender began with, once all of it has come.
    pub fn address_of(&self, worker: WorkerId) -> Option<Vec<u8>> {
        let (records, mut address) = (&self.by_worker.get(&worker)?.records, Vec::new());
        for sequence in 0.. {
            let (len, part) =
                records
                    .iter()
                    .find_map(|(frame, part)| match Control::decode(frame.header)? {
                        Control::Call { len } if frame.sequence == sequence => Some((len, part)),
                        _ => None,
                    })?;
            address.extend_from_slice(part);
            if address.len() as u64 >= len {
                break;
            }
        }
        Some(address)
    }

    pub fn introduce(&mut self, worker: WorkerId, peer: PeerId) {
        let waiting = self.by_worker.remove(&worker);
        self.introduced.extend(waiting.map(|it| (peer, it)));
    }

    pub fn has_introductions(&self) -> bool {
        !self.introduced.is_empty()
    }

    pub fn take_introduced(&mut self) -> Option<(PeerId, Waiting)> {
        self.introduced.pop()
    }
}

/// The memory that keeping a record takes.
pub fn cost(payload: &[u8]) -> usize {
    2 * FRAME_LEN + payload.len()
}

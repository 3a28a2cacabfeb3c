//! Keeps the records of senders that are not connected yet.

use std::collections::HashMap;

use super::control::Control;
use crate::engine::PeerId;
use crate::transport::WorkerId;
use crate::transport::network::{FRAME_LEN, Frame};

/// The least that may wait, whatever `unexpected_limit` says.
const SMALLEST_LIMIT: usize = 64 << 20;
/// More senders than this are not a job, so the rest are forgotten.
const MOST_SENDERS: usize = 1 << 20;

/// The records of all such senders.
pub struct Strangers {
    by_worker: HashMap<WorkerId, Waiting>,
    introduced: Vec<(PeerId, Waiting)>,
    bytes: usize,
    limit: usize,
}

/// What one sender has sent.
#[derive(Default)]
pub struct Waiting {
    pub records: Vec<(Frame, Vec<u8>)>,
    /// Whether a record found no room, so that the sender must be reported lost.
    pub has_overflowed: bool,
}

impl Strangers {
    pub fn new(unexpected_limit: usize) -> Self {
        Self {
            by_worker: HashMap::new(),
            introduced: Vec::new(),
            bytes: 0,
            limit: unexpected_limit.max(SMALLEST_LIMIT),
        }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    #[cold]
    pub fn keep(&mut self, frame: Frame, payload: &[u8]) {
        if self.by_worker.len() >= MOST_SENDERS && !self.by_worker.contains_key(&frame.sender) {
            return;
        }
        let waiting = self.by_worker.entry(frame.sender).or_default();
        waiting.has_overflowed |= self.bytes + cost(payload) > self.limit;
        if !waiting.has_overflowed {
            self.bytes += cost(payload);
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
        let (peer, waiting) = self.introduced.pop()?;
        let costs = waiting.records.iter().map(|(_, payload)| cost(payload));
        self.bytes -= costs.sum::<usize>();
        Some((peer, waiting))
    }
}

/// The memory that keeping a record takes.
pub fn cost(payload: &[u8]) -> usize {
    2 * FRAME_LEN + payload.len()
}

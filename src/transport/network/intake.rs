//! Turns records as a library completes them into records in order, from known peers only.

use std::collections::HashMap;

use super::frame::{FRAME_LEN, Frame};
use crate::engine::{Flow, Header, Listener, PeerId};
use crate::transport::NodeId;

/// A peer may send before this side has been told of it, but a stranger must not fill memory.
const PARKED_LIMIT: usize = 64 << 20;

#[derive(Default)]
pub struct Intake {
    senders: Vec<Sender>,
    by_node: HashMap<NodeId, usize>,
    /// Where the last record's sender is, which saves hashing in a run from one peer.
    latest: usize,
    parked: Vec<(Frame, Vec<u8>)>,
    parked_bytes: usize,
    newly_known: bool,
}

struct Sender {
    node: NodeId,
    peer: PeerId,
    next: u32,
    early: HashMap<u32, (Header, Vec<u8>)>,
}

impl Intake {
    pub fn add(&mut self, node: NodeId, peer: PeerId) {
        self.by_node.insert(node, self.senders.len());
        self.senders.push(Sender {
            node,
            peer,
            next: 0,
            early: HashMap::new(),
        });
        self.newly_known = true;
    }

    /// Delivers the records that came before their sender was added. Call it in every poll.
    #[inline]
    pub fn release(&mut self, listener: &mut dyn Listener) {
        if self.newly_known {
            self.newly_known = false;
            self.parked_bytes = 0;
            for (frame, payload) in std::mem::take(&mut self.parked) {
                self.accept(frame, &payload, listener);
            }
        }
    }

    /// Takes one record as it came from the library, and drops it if it is malformed.
    #[inline]
    pub fn accept_bytes(&mut self, record: &[u8], listener: &mut dyn Listener) -> Flow {
        let Some((frame, payload)) = Frame::decode(record) else {
            tracing::debug!(bytes = record.len(), "dropped a malformed record");
            return Flow::Continue;
        };
        self.accept(frame, payload, listener)
    }

    #[inline]
    pub fn accept(&mut self, frame: Frame, payload: &[u8], listener: &mut dyn Listener) -> Flow {
        if self.senders.get(self.latest).map(|sender| sender.node) != Some(frame.sender) {
            match self.by_node.get(&frame.sender) {
                Some(&index) => self.latest = index,
                None => return self.park(frame, payload),
            }
        }
        let sender = &mut self.senders[self.latest];
        if frame.sequence != sender.next {
            sender.keep_early(frame, payload);
            return Flow::Continue;
        }
        sender.next = sender.next.wrapping_add(1);
        let mut flow = listener.record(sender.peer, frame.header, payload);
        while !sender.early.is_empty()
            && let Some((header, payload)) = sender.early.remove(&sender.next)
        {
            sender.next = sender.next.wrapping_add(1);
            flow = listener.record(sender.peer, header, &payload);
        }
        flow
    }

    #[cold]
    fn park(&mut self, frame: Frame, payload: &[u8]) -> Flow {
        let bytes = 2 * FRAME_LEN + payload.len();
        if self.parked_bytes + bytes <= PARKED_LIMIT {
            self.parked_bytes += bytes;
            self.parked.push((frame, payload.to_vec()));
        } else {
            tracing::debug!(sender = frame.sender.0, "dropped a stranger's record");
        }
        Flow::Continue
    }
}

impl Sender {
    #[cold]
    fn keep_early(&mut self, frame: Frame, payload: &[u8]) {
        let is_repeat = frame.sequence.wrapping_sub(self.next) > u32::MAX / 2;
        if !is_repeat {
            self.early
                .insert(frame.sequence, (frame.header, payload.to_vec()));
        }
    }
}

//! Turns records as a library completes them into records in order, from known peers only.

use std::collections::HashMap;

use super::frame::{FRAME_LEN, Frame};
use crate::engine::{Flow, Header, Listener, PeerId};
use crate::transport::WorkerId;

/// A peer may send before this side has been told of it, but a stranger must not fill memory.
const PARKED_LIMIT: usize = 64 << 20;

#[derive(Default)]
pub struct Intake {
    senders: Vec<Sender>,
    by_worker: HashMap<WorkerId, usize>,
    /// Where the last record's sender is, which saves hashing in a run from one peer.
    latest: usize,
    parked: Vec<(Frame, Vec<u8>)>,
    parked_bytes: usize,
    newly_known: bool,
}

#[derive(Clone, Copy)]
pub struct SenderId(usize);

struct Sender {
    worker: WorkerId,
    peer: PeerId,
    next: u32,
    early: HashMap<u32, (Header, Vec<u8>)>,
}

impl Intake {
    pub fn add(&mut self, worker: WorkerId, peer: PeerId) -> SenderId {
        self.by_worker.insert(worker, self.senders.len());
        self.senders.push(Sender {
            worker,
            peer,
            next: 0,
            early: HashMap::new(),
        });
        self.newly_known = true;
        SenderId(self.senders.len() - 1)
    }

    /// A short cut past `accept`. After true, the caller must deliver that record itself.
    #[inline(always)]
    pub fn admit_next(&mut self, SenderId(index): SenderId, sequence: u32) -> bool {
        let sender = &mut self.senders[index];
        let is_next = sequence == sender.next && sender.early.is_empty();
        if is_next {
            sender.next = sequence.wrapping_add(1);
        }
        is_next
    }

    /// The peer that `worker` was added as.
    #[inline]
    pub fn peer(&mut self, worker: WorkerId) -> Option<PeerId> {
        self.sender(worker).map(|sender| sender.peer)
    }

    pub fn peers(&self) -> impl Iterator<Item = PeerId> {
        self.senders.iter().map(|sender| sender.peer)
    }

    /// Delivers the records that came before their sender was added. Call it in every poll.
    #[inline(always)]
    pub fn release(&mut self, listener: &mut dyn Listener) {
        if self.newly_known {
            self.release_parked(listener);
        }
    }

    #[cold]
    fn release_parked(&mut self, listener: &mut dyn Listener) {
        self.newly_known = false;
        self.parked_bytes = 0;
        for (frame, payload) in std::mem::take(&mut self.parked) {
            self.accept(frame, &payload, listener);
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

    #[inline(always)]
    pub fn accept(&mut self, frame: Frame, payload: &[u8], listener: &mut dyn Listener) -> Flow {
        let Some(sender) = self.sender(frame.sender) else {
            return self.park(frame, payload);
        };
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

    #[inline]
    fn sender(&mut self, worker: WorkerId) -> Option<&mut Sender> {
        if self.senders.get(self.latest).map(|sender| sender.worker) != Some(worker) {
            self.latest = *self.by_worker.get(&worker)?;
        }
        self.senders.get_mut(self.latest)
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::{Loss, Moved, TransferId};

    const FRIEND: WorkerId = WorkerId(11);
    const OTHER: WorkerId = WorkerId(22);

    /// Each record's peer and sequence number.
    #[derive(Default)]
    struct Heard(Vec<(u32, u32)>);

    impl Listener for Heard {
        fn record(&mut self, peer: PeerId, header: Header, payload: &[u8]) -> Flow {
            assert_eq!(payload[..4], header.word.to_le_bytes());
            self.0.push((peer.0, header.word));
            Flow::Continue
        }
        fn settled(&mut self, _: PeerId, _: usize) {}
        fn bulk_sent(&mut self, _: TransferId, _: Moved) {}
        fn bulk_received(&mut self, _: TransferId, _: Moved) {}
        fn lost(&mut self, _: PeerId, _: Loss) {}
    }

    fn record(sender: WorkerId, sequence: u32, len: usize) -> Vec<u8> {
        let header = Header {
            word: sequence,
            ..Header::default()
        };
        let mut bytes = Frame {
            sender,
            sequence,
            header,
        }
        .encode(len)
        .to_vec();
        bytes.extend(sequence.to_le_bytes());
        bytes.extend_from_slice(&vec![0; len - 4]);
        bytes
    }

    fn with_friend() -> (Intake, Heard) {
        let mut intake = Intake::default();
        intake.add(FRIEND, PeerId(1));
        (intake, Heard::default())
    }

    #[test]
    fn shuffled_and_repeated_records_come_out_once_each_in_order() {
        let (mut intake, mut heard) = with_friend();
        intake.add(OTHER, PeerId(2));
        let mut arrivals =
            Vec::from_iter((0..200).flat_map(|n| [(FRIEND, n), (OTHER, n)].repeat(2)));
        fastrand::Rng::with_seed(1).shuffle(&mut arrivals);
        for (sender, sequence) in arrivals {
            intake.accept_bytes(&record(sender, sequence, 4), &mut heard);
        }
        for peer in [1, 2] {
            let from_peer = heard.0.iter().filter(|record| record.0 == peer);
            assert!(from_peer.map(|record| record.1).eq(0..200));
        }
        assert!(intake.senders.iter().all(|sender| sender.early.is_empty()));
    }

    #[test]
    fn order_survives_the_sequence_wrapping() {
        let (mut intake, mut heard) = with_friend();
        intake.senders[0].next = u32::MAX;
        for sequence in [1, 0, u32::MAX] {
            intake.accept_bytes(&record(FRIEND, sequence, 4), &mut heard);
        }
        assert_eq!(heard.0, [(1, u32::MAX), (1, 0), (1, 1)]);
    }

    #[test]
    fn records_wait_for_their_sender_and_keep_their_place() {
        let (mut intake, mut heard) = with_friend();
        intake.accept_bytes(&record(OTHER, 0, 4), &mut heard);
        intake.release(&mut heard);
        assert_eq!((intake.peer(OTHER), heard.0.len()), (None, 0));
        intake.add(OTHER, PeerId(2));
        intake.accept_bytes(&record(OTHER, 1, 4), &mut heard);
        intake.release(&mut heard);
        assert_eq!(heard.0, [(2, 0), (2, 1)]);
        assert_eq!(intake.peer(OTHER), Some(PeerId(2)));
    }

    #[test]
    fn a_malformed_record_does_not_take_a_good_ones_place() {
        let (mut intake, mut heard) = with_friend();
        let good = record(FRIEND, 0, 8);
        intake.accept_bytes(&good[..good.len() - 1], &mut heard);
        assert_eq!(heard.0, []);
        intake.accept_bytes(&good, &mut heard);
        assert_eq!(heard.0, [(1, 0)]);
    }

    #[test]
    fn a_stranger_cannot_fill_memory() {
        let (mut intake, mut heard) = with_friend();
        let large = record(OTHER, 0, PARKED_LIMIT / 8);
        for _ in 0..10 {
            intake.accept_bytes(&large, &mut heard);
        }
        let held: usize = intake.parked.iter().map(|parked| parked.1.len()).sum();
        assert!(held <= PARKED_LIMIT);
        assert_eq!(heard.0, []);
    }
}

//! Tells when the kernel really has what a fabric calls sent.
//!
//! If a socket takes only part of a message, UCX completes the send and keeps the rest until its
//! next poll. That cannot happen while the peer has read nearly everything, which a count on each
//! of its packets tells. Otherwise the next packet is the proof, since no message starts before the
//! last has left. If there is no next packet, the channel sends one for the purpose.

use super::control::is_after;

/// The accounts of one such link. Positions count the bytes given to the fabric.
pub struct Tail {
    /// The socket is sure to take this many unread bytes.
    room: u64,
    sent: u64,
    read: u64,
    /// An old packet and the latest: how many records had been numbered, and where each ended.
    marks: [Option<(u32, u64)>; 2],
    /// How many of the peer's records we have told it that we have.
    pub acknowledged: u32,
    /// The chunks and offers that may put any number of bytes in the socket at any time.
    pub rendezvous: usize,
    /// The latest packet to complete, which is the proof of all before it.
    latest: Option<u32>,
    /// What has completed and waits for proof, each with the first packet that would be one.
    unproven: Vec<(u32, Unproven)>,
}

/// Something that the fabric has let go of, but may not have wholly sent.
#[derive(Clone, Copy)]
pub enum Unproven {
    Packet(u32),
    /// The transfer's key, and the length.
    Chunk(usize, usize),
}

impl Tail {
    pub fn new(room: usize) -> Self {
        Self {
            room: room as u64,
            sent: 0,
            read: 0,
            marks: [None; 2],
            acknowledged: 0,
            rendezvous: 0,
            latest: None,
            unproven: Vec::new(),
        }
    }

    /// `records` is a count that the peer cannot reach without reading all that came before.
    pub fn note_posted(&mut self, len: usize, records: Option<u32>) {
        self.sent += len as u64;
        if let Some(records) = records {
            self.marks[usize::from(self.marks[0].is_some())] = Some((records, self.sent));
        }
    }

    pub fn note_read(&mut self, records: u32) {
        for mark in &mut self.marks {
            if let Some((_, end)) = mark.take_if(|mark| !is_after(mark.0, records)) {
                self.read = self.read.max(end);
            }
        }
    }

    /// Whether the socket must have had room for everything.
    pub fn is_short(&self) -> bool {
        self.sent - self.read <= self.room && self.rendezvous == 0
    }

    pub fn complete_packet(&mut self, number: u32, needs_proof: bool) {
        let is_overtaken = self.latest.is_some_and(|latest| is_after(latest, number));
        let is_sure = is_overtaken || !needs_proof || self.is_short();
        self.latest = self.latest.filter(|_| is_overtaken).or(Some(number));
        let proof = number.wrapping_add((!is_sure).into());
        self.unproven.push((proof, Unproven::Packet(number)));
    }

    /// Something that is now known to have left.
    pub fn take_proved(&mut self) -> Option<Unproven> {
        let latest = self.latest?;
        let place = self
            .unproven
            .iter()
            .position(|it| !is_after(it.0, latest))?;
        Some(self.unproven.remove(place).1)
    }

    /// `next_packet` is the first that the fabric has not been given.
    pub fn complete_chunk(&mut self, key: usize, len: usize, next_packet: u32) {
        self.sent += len as u64;
        self.unproven.push((next_packet, Unproven::Chunk(key, len)));
    }

    /// Whether no packet before `next_packet` can be the proof of something that needs one.
    pub fn lacks_proof(&self, next_packet: u32) -> bool {
        self.unproven.iter().any(|it| it.0 == next_packet)
    }
}

//! The records on their way to one peer, packed end to end into packets.
//!
//! A record normally leaves at once, in a packet of its own. Records share a packet when they
//! cannot leave yet, or when they come in a burst.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Task;
use super::endpoint::{Endpoint, Refusal, Verb};
use super::sys::fi_addr_t;
use crate::engine::{Header, PeerId};
use crate::region::Region;
use crate::transport::WorkerId;
use crate::transport::network::{FRAME_LEN, Frame};

/// What one peer may have unsettled. The count is a small part of any provider's send queue,
/// which all peers share.
const WINDOW_PACKETS: usize = 64;
const WINDOW_BYTES: usize = 512 << 10;

/// Messages are a burst when more than this many follow each other this closely, with no poll
/// between. Their sender is about to wait for them, and a system call costs more than the gap.
const BURST_START: u32 = 3;
const BURST_GAP: Duration = Duration::from_micros(2);

pub struct Outbox {
    peer: PeerId,
    address: fi_addr_t,
    sequence: u32,
    /// Oldest first. The provider has the first `posted`, which must not change.
    packets: VecDeque<Packet>,
    posted: usize,
    /// How many packets have left the front, which makes a packet's number last.
    retired: usize,
    bytes: usize,
}

#[derive(Default)]
struct Packet {
    buffer: Vec<u8>,
    len: usize,
    records: usize,
    is_sent: bool,
}

/// Buffers that all peers share, so that an idle peer holds none.
pub struct Spares {
    buffers: Vec<Vec<u8>>,
    packet_size: usize,
}

/// Tells a burst of messages to one peer from messages that come alone.
#[derive(Default)]
pub struct Burst {
    latest: Option<(PeerId, Instant)>,
    length: u32,
}

impl Outbox {
    pub fn new(peer: PeerId, address: fi_addr_t) -> Self {
        Self {
            peer,
            address,
            sequence: 0,
            packets: VecDeque::new(),
            posted: 0,
            retired: 0,
            bytes: 0,
        }
    }

    pub fn address(&self) -> fi_addr_t {
        self.address
    }

    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    #[inline]
    pub fn reserve(&mut self, len: usize, spares: &mut Spares) -> Option<&mut [u8]> {
        if self.bytes >= WINDOW_BYTES.min(WINDOW_PACKETS / 2 * spares.packet_size) {
            return None;
        }
        let fits = |packet: &Packet| packet.len + FRAME_LEN + len <= spares.packet_size;
        if self.posted == self.packets.len() || !self.packets.back().is_some_and(fits) {
            let buffer = spares.buffers.pop().unwrap_or_default();
            self.packets.push_back(Packet {
                buffer,
                ..Packet::default()
            });
        }
        let packet = self.packets.back_mut()?;
        let start = packet.len + FRAME_LEN;
        if packet.buffer.len() < start + len {
            packet.buffer.resize(start + len, 0);
        }
        Some(&mut packet.buffer[start..start + len])
    }

    /// Returns whether a packet ahead of this record's own is still to be posted.
    #[inline]
    pub fn commit(&mut self, sender: WorkerId, header: Header, len: usize) -> bool {
        let sequence = self.sequence;
        let packet = self.packets.back_mut().expect("space was reserved");
        let frame = Frame {
            sender,
            sequence,
            header,
        }
        .encode(len);
        packet.buffer[packet.len..][..FRAME_LEN].copy_from_slice(&frame);
        packet.len += FRAME_LEN + len;
        packet.records += 1;
        self.bytes += FRAME_LEN + len;
        self.sequence = sequence.wrapping_add(1);
        self.posted + 1 < self.packets.len()
    }

    /// Posts the packets that are waiting, in order, until one is refused.
    #[inline]
    pub fn flush(&mut self, endpoint: &mut Endpoint<Task>) -> Result<(), Refusal> {
        while let Some(packet) = self
            .packets
            .get(self.posted)
            .filter(|packet| packet.len > 0)
        {
            if self.posted == WINDOW_PACKETS {
                return Err(Refusal::Later);
            }
            let task = Task::Packet(self.peer, self.retired + self.posted);
            // SAFETY: a posted packet's buffer is left alone until `sent` hears of it, and
            // outboxes outlive the endpoint.
            unsafe {
                let bytes = Region::new(packet.buffer.as_ptr(), packet.len);
                endpoint.post(Verb::Send(self.address), bytes, task)?;
            }
            self.posted += 1;
        }
        Ok(())
    }

    /// Whether the provider has ever taken a packet.
    pub fn has_posted(&self) -> bool {
        self.retired + self.posted > 0
    }

    /// Takes a packet back from the provider. Returns how many of the oldest records that settles.
    #[inline]
    pub fn sent(&mut self, number: usize, spares: &mut Spares) -> usize {
        self.packets[number - self.retired].is_sent = true;
        let mut records = 0;
        while self.packets.front().is_some_and(|packet| packet.is_sent)
            && let Some(packet) = self.packets.pop_front()
        {
            self.posted -= 1;
            self.retired += 1;
            self.bytes -= packet.len;
            records += packet.records;
            if spares.buffers.len() < WINDOW_PACKETS {
                spares.buffers.push(packet.buffer);
            }
        }
        records
    }
}

impl Spares {
    pub fn new(packet_size: usize) -> Self {
        Self {
            buffers: Vec::new(),
            packet_size,
        }
    }
}

impl Burst {
    /// Whether a message committed now may wait for the next poll, in the hope of company.
    #[inline]
    pub fn includes(&mut self, peer: PeerId) -> bool {
        let follows = |(latest, at): (PeerId, Instant)| latest == peer && at.elapsed() < BURST_GAP;
        self.length = if self.latest.is_some_and(follows) {
            self.length + 1
        } else {
            0
        };
        self.length >= BURST_START
    }

    /// Starts timing the gap. Call it after posting, which takes longer than the gap.
    #[inline]
    pub fn note(&mut self, peer: PeerId) {
        self.latest = Some((peer, Instant::now()));
    }

    #[inline]
    pub fn end(&mut self) {
        self.latest = None;
    }
}

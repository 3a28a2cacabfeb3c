//! The packets on their way to one peer, each holding records laid end to end.

use std::collections::VecDeque;
use std::time::Duration;

use super::control::Control;
use crate::engine::PeerId;
use crate::transport::network::{Abilities, Packing};
use crate::transport::network::{FRAME_LEN, Frame};

/// The most bytes that one peer may have unsettled.
const WINDOW_BYTES: usize = 512 << 10;
const SPARE_BUFFERS: usize = 64;

/// Messages are a burst when more than this many follow each other this closely, with no poll
/// between. Their sender is about to wait for them, and a system call costs more than the gap.
const BURST_START: u32 = 3;
const BURST_GAP: Duration = Duration::from_micros(2);

/// One peer's packets that have not settled.
#[derive(Default)]
pub struct Outbox {
    /// Oldest first. The fabric has been given the first `posted`.
    packets: VecDeque<Packet>,
    posted: usize,
    /// The number of the oldest packet.
    first: u32,
    bytes: usize,
}

/// Records that the fabric is given together.
#[derive(Default)]
pub struct Packet {
    pub buffer: Vec<u8>,
    pub len: usize,
    /// How many of its records the listener waits to see settled.
    pub records: usize,
    /// The copied transfer that ends when this packet settles.
    pub ends: Option<usize>,
    /// The count of records up to its last numbered one, if it has any.
    pub numbered: Option<u32>,
    is_sent: bool,
}

/// Buffers that all peers share, so that an idle peer holds none.
#[derive(Default)]
pub struct Spares(Vec<Vec<u8>>);

/// Tells a burst of messages to one peer from messages that come alone.
#[derive(Default)]
pub struct Burst {
    latest: Option<(PeerId, Duration)>,
    length: u32,
}

impl Packet {
    pub fn new(buffer: Vec<u8>) -> Self {
        Self {
            buffer,
            ..Self::default()
        }
    }

    /// Room for the payload of one more record.
    #[inline]
    pub fn room(&mut self, len: usize) -> &mut [u8] {
        payload_room(&mut self.buffer, self.len, len)
    }

    /// Completes the record whose `len` bytes were written into `room`.
    #[inline]
    pub fn seal(&mut self, frame: Frame, len: usize) {
        self.buffer[self.len..][..FRAME_LEN].copy_from_slice(&frame.encode(len));
        self.len += FRAME_LEN + len;
        if !Control::is_one(frame.header)
            || Control::decode(frame.header).is_some_and(Control::is_numbered)
        {
            self.numbered = Some(frame.sequence.wrapping_add(1));
        }
    }
}

/// Room for the payload of a record that starts at `at`.
#[inline]
pub fn payload_room(buffer: &mut Vec<u8>, at: usize, len: usize) -> &mut [u8] {
    let start = at + FRAME_LEN;
    if buffer.len() < start + len {
        buffer.resize(start + len, 0);
    }
    &mut buffer[start..start + len]
}

impl Outbox {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    /// Whether it holds any of the listener's records.
    pub fn has_records(&self) -> bool {
        self.packets.iter().any(|packet| packet.records > 0)
    }

    /// How many packets the fabric has yet to be given.
    #[inline]
    pub fn unposted(&self) -> usize {
        self.packets.len() - self.posted
    }

    #[inline]
    pub fn has_room(&self, abilities: &Abilities) -> bool {
        match abilities.packing {
            Packing::Never => self.unposted() == 0 && self.posted < abilities.window,
            _ => self.bytes < WINDOW_BYTES.min(abilities.window * abilities.packet_size / 2),
        }
    }

    /// Whether a record of `len` bytes can join the newest packet.
    #[inline]
    pub fn can_share(&self, len: usize, packet_size: usize) -> bool {
        let fits = |packet: &Packet| packet.len + FRAME_LEN + len <= packet_size;
        self.unposted() > 0 && self.packets.back().is_some_and(fits)
    }

    /// Call it only after `can_share`.
    #[inline]
    pub fn shared_room(&mut self, len: usize) -> Option<&mut [u8]> {
        Some(self.packets.back_mut()?.room(len))
    }

    /// Completes a record that was written into `shared_room`.
    #[inline]
    pub fn seal_shared(&mut self, frame: Frame, len: usize) {
        let packet = self.packets.back_mut().expect("room was reserved");
        packet.seal(frame, len);
        packet.records += 1;
        self.bytes += FRAME_LEN + len;
    }

    #[inline]
    pub fn push(&mut self, packet: Packet) {
        self.bytes += packet.len;
        self.packets.push_back(packet);
    }

    /// The number of the first packet that the fabric has not been given.
    #[inline]
    pub fn next_number(&self) -> u32 {
        self.first.wrapping_add(self.posted as u32)
    }

    /// Adds a record with no payload to the next packet to post. Returns whether it had room.
    pub fn append_to_next(&mut self, frame: Frame, packet_size: usize) -> bool {
        let next = self.packets.get_mut(self.posted);
        let Some(packet) = next.filter(|it| it.len + FRAME_LEN <= packet_size) else {
            return false;
        };
        packet.room(0);
        packet.seal(frame, 0);
        self.bytes += FRAME_LEN;
        true
    }

    /// Whether this posted packet has a record that must not be lost.
    pub fn matters(&self, number: u32) -> bool {
        let packet = self.packets.get(number.wrapping_sub(self.first) as usize);
        packet.is_some_and(|packet| packet.numbered.is_some())
    }

    /// The next packet to post and its number, if the window has room.
    #[inline]
    pub fn next(&mut self, window: usize) -> Option<(u32, &mut Packet)> {
        let number = self.next_number();
        let packet = self.packets.get_mut(self.posted)?;
        (self.posted < window).then_some((number, packet))
    }

    #[inline]
    pub fn note_posted(&mut self) {
        self.posted += 1;
    }

    /// Ignores a packet that has been discarded.
    #[inline]
    pub fn note_sent(&mut self, number: u32) {
        let place = number.wrapping_sub(self.first) as usize;
        if place < self.posted {
            self.packets[place].is_sent = true;
        }
    }

    /// The oldest packet, if it has been sent. Packets settle in order.
    #[inline]
    pub fn take_settled(&mut self) -> Option<Packet> {
        self.packets.front().filter(|packet| packet.is_sent)?;
        self.take_oldest()
    }

    /// Whatever its state. A buffer that the fabric is using is not in the packet.
    #[inline]
    pub fn take_oldest(&mut self) -> Option<Packet> {
        let packet = self.packets.pop_front()?;
        self.posted = self.posted.saturating_sub(1);
        self.first = self.first.wrapping_add(1);
        self.bytes -= packet.len;
        Some(packet)
    }
}

impl Spares {
    #[inline]
    pub fn take(&mut self) -> Vec<u8> {
        self.0.pop().unwrap_or_default()
    }

    #[inline]
    pub fn give(&mut self, buffer: Vec<u8>) {
        if !buffer.is_empty() && self.0.len() < SPARE_BUFFERS {
            self.0.push(buffer);
        }
    }
}

impl Burst {
    /// Whether a message committed now may wait for the next poll, in the hope of company.
    #[inline]
    pub fn includes(&mut self, peer: PeerId, now: impl FnOnce() -> Duration) -> bool {
        let follows = |(latest, at)| latest == peer && now() - at < BURST_GAP;
        self.length = match self.latest.is_some_and(follows) {
            true => self.length + 1,
            false => 0,
        };
        self.length >= BURST_START
    }

    /// Starts timing the gap. Call it after posting, which takes longer than the gap.
    #[inline]
    pub fn note(&mut self, peer: PeerId, now: Duration) {
        self.latest = Some((peer, now));
    }

    #[inline]
    pub fn end(&mut self) {
        self.latest = None;
    }
}

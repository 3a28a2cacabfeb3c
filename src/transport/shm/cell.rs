//! How a record lies in a ring's cell.

use super::ring::Body;
use crate::engine::Header;

/// Payload up to this long shares the cell's cache line.
pub const INLINE: usize = 40;

/// The transport's own kind, above the engine's: part of a transfer. The header's `first` is the
/// transfer's ticket, and its `second` the offset.
pub const FRAGMENT: u8 = 0xFF;

/// Where payload waits that is too long for its cell. The cell has this in place of a length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Area {
    /// The sender's staging area.
    Staging = 0xFF,
    /// The reserve in the pair's window.
    Reserve = 0xFE,
    SenderBounce = 0xFD,
    ReceiverBounce = 0xFC,
}

/// Where a record's payload is, as its cell says.
pub enum Payload<'a> {
    Inline(&'a [u8]),
    Outside { area: Area, offset: u32, len: u32 },
    Corrupt,
}

/// From the top: the header's word, the length or area, the kind, and the ring's stamp.
#[inline(always)]
fn control(body: &mut Body, header: Header, len: u8) -> u64 {
    (body.first, body.second) = (header.first, header.second);
    u64::from(header.word) << 32 | u64::from(len) << 24 | u64::from(header.kind) << 16
}

/// For a payload of `len` bytes that is already in the cell.
#[inline(always)]
pub fn inline(body: &mut Body, header: Header, len: usize) -> u64 {
    control(body, header, len as u8)
}

#[inline(always)]
pub fn outside(body: &mut Body, header: Header, area: Area, offset: u32, len: usize) -> u64 {
    body.payload[..8].copy_from_slice(&((len as u64) << 32 | u64::from(offset)).to_ne_bytes());
    control(body, header, area as u8)
}

/// Whether the header's kind and word are 0.
#[inline(always)]
pub fn is_plain(control: u64) -> bool {
    control & 0xFFFF_FFFF_00FF_0000 == 0
}

#[inline(always)]
pub fn header(control: u64, body: &Body) -> Header {
    Header {
        kind: (control >> 16) as u8,
        word: (control >> 32) as u32,
        first: body.first,
        second: body.second,
    }
}

#[inline(always)]
pub fn payload(control: u64, body: &Body) -> Payload<'_> {
    let len = (control >> 24) as u8;
    if let Some(bytes) = body.payload.get(..len.into()) {
        return Payload::Inline(bytes);
    }
    let area = match len {
        0xFF => Area::Staging,
        0xFE => Area::Reserve,
        0xFD => Area::SenderBounce,
        0xFC => Area::ReceiverBounce,
        _ => return Payload::Corrupt,
    };
    let place = u64::from_ne_bytes(std::array::from_fn(|at| body.payload[at]));
    Payload::Outside {
        area,
        offset: place as u32,
        len: (place >> 32) as u32,
    }
}

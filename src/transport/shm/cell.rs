//! How a record lies in a ring's cell.

use super::bounce::Bounce;
use super::ring::Body;
use super::segment::StagingView;
use crate::engine::Header;

/// Payload up to this long shares the cell's cache line.
pub const INLINE: usize = 40;

/// The transport's own kinds, above the engine's. The sender has moved to its fast box, or left it.
pub const JOIN_FAST_BOX: u8 = 0xFE;
pub const LEAVE_FAST_BOX: u8 = 0xFF;

/// In place of a length: the cell holds an offset and a length in the sender's staging area.
const STAGED: u8 = 0xFF;
/// Likewise: it holds a length, and names a bounce buffer. Only fast boxes carry these.
const BOUNCED: u8 = 0xFE;

/// From the top: the header's word, a spare byte, the length, the kind, and the ring's stamp.
#[inline(always)]
fn control(body: &mut Body, header: Header, len: u8) -> u64 {
    (body.first, body.second) = (header.first, header.second);
    u64::from(header.word) << 32 | u64::from(len) << 16 | u64::from(header.kind) << 8
}

/// For a payload of `len` bytes that is already in the cell.
#[inline(always)]
pub fn inline(body: &mut Body, header: Header, len: usize) -> u64 {
    control(body, header, len as u8)
}

#[inline(always)]
pub fn staged(body: &mut Body, header: Header, offset: usize, len: usize) -> u64 {
    body.payload[..8].copy_from_slice(&((len as u64) << 32 | offset as u64).to_ne_bytes());
    control(body, header, STAGED)
}

#[inline(always)]
pub fn bounced(body: &mut Body, header: Header, bounce: Bounce, len: usize) -> u64 {
    let place = (len as u64) << 32 | u64::from(bounce.is_ours) << 8 | u64::from(bounce.index);
    body.payload[..8].copy_from_slice(&place.to_ne_bytes());
    control(body, header, BOUNCED)
}

#[inline(always)]
pub fn header(control: u64, body: &Body) -> Header {
    Header {
        kind: (control >> 8) as u8,
        word: (control >> 32) as u32,
        first: body.first,
        second: body.second,
    }
}

/// `None` if it is in a bounce buffer, or the cell points outside its sender's memory.
///
/// # Safety
/// `staging` must be the sender's, and stay mapped while `body` is borrowed.
#[inline(always)]
pub unsafe fn payload(control: u64, body: &Body, staging: StagingView) -> Option<&[u8]> {
    match (control >> 16) as u8 {
        STAGED => {
            let place = u64::from_ne_bytes(*body.payload.first_chunk()?);
            // SAFETY: it is mapped, and its sender leaves it alone until the cell is consumed.
            Some(unsafe { staging.span(place as u32, (place >> 32) as u32)?.as_ref() })
        }
        len => body.payload.get(..len.into()),
    }
}

/// The bounce buffer as the receiver names it, and the length of the payload in it.
#[inline]
pub fn bounce(control: u64, body: &Body) -> Option<(Bounce, usize)> {
    let place = u64::from_ne_bytes(*body.payload.first_chunk()?);
    let bounce = Bounce {
        index: place as u8,
        is_ours: place >> 8 & 1 == 0,
    };
    ((control >> 16) as u8 == BOUNCED).then_some((bounce, (place >> 32) as usize))
}

//! What lies where in a segment. Any bytes are a valid value of each type here.
//!
//! A segment is a [`Head`], its owner's staging area, and then a [`PeerMailbox`] for each link.

use std::cell::UnsafeCell;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64};

use super::attention::Attention;
use super::liveness::Liveness;
use super::ring::Ring;
use super::slot::TransferSlot;
use crate::sys::sync::Presence;

/// Local peers at one time.
pub const MOST_LINKS: usize = 4096;
pub const MOST_CELLS: usize = 512;
/// The longest payload of a record.
pub const FRAGMENT_LEN: usize = 32 << 10;
pub const BOUNCE_BUFFERS: usize = 128;
pub const BOARD_LEN: usize = 2432 << 10;
/// Large transfers under way from one peer. Any more are streamed by the engine.
pub const TRANSFER_SLOTS: usize = 128;
/// Each part of a segment starts at a multiple of this, which is the largest size of a page.
pub const GRANULE: usize = 64 << 10;
pub const MAILBOX_LEN: usize = 2 * GRANULE;

/// The start of a segment, which every local peer maps.
#[repr(C, align(4096))]
pub struct Head {
    pub bounce_buffers: Bytes<{ BOUNCE_BUFFERS * FRAGMENT_LEN }>,
    /// For the collectives, which alone look inside. The owner and its peers all write it.
    pub board: Bytes<BOARD_LEN>,
    pub worker: AtomicU64,
    /// How many cells of each ring are used.
    pub cells: AtomicU32,
    /// How many entries of `known` have ever been used.
    pub links: AtomicU32,
    pub liveness: Liveness,
    pub presence: Presence,
    pub attention: Attention<{ MOST_LINKS / 64 }>,
    /// By link: the worker that may write to that mailbox, whose segment the owner has mapped.
    pub known: [AtomicU64; MOST_LINKS],
}

/// All that one sender writes for one receiver, so no third rank can fill or block any of it.
#[repr(C, align(4096))]
pub struct PeerMailbox {
    /// For payload that finds no room in the sender's staging area.
    pub reserve: Bytes<{ 2 * FRAGMENT_LEN }>,
    /// Nonzero while the receiver polls the ring, so that the sender need not raise attention.
    pub is_polled: AtomicU32,
    pub ring: Ring<MOST_CELLS>,
    pub slots: [TransferSlot; TRANSFER_SLOTS],
}

/// Tells layouts apart. The protocol's version includes it.
pub const VERSION: u8 = 5;

// Change `VERSION` with any of these.
const _: () = {
    use std::mem::offset_of;
    assert!(VERSION == 5);
    assert!(size_of::<Head>() == (4 << 20) + BOARD_LEN + (36 << 10));
    assert!(offset_of!(Head, presence) == (4 << 20) + BOARD_LEN + 256);
    assert!(offset_of!(Head, attention) == (4 << 20) + BOARD_LEN + 768);
    assert!(offset_of!(Head, known) == (4 << 20) + BOARD_LEN + 1408);
    assert!(offset_of!(PeerMailbox, ring) == (64 << 10) + 128);
    assert!(offset_of!(PeerMailbox, slots) == (96 << 10) + 384);
    assert!(size_of::<PeerMailbox>() == 108 << 10 && size_of::<PeerMailbox>() <= MAILBOX_LEN);
};

/// Shared bytes that are reached only through a [`View`].
#[repr(transparent)]
pub struct Bytes<const LEN: usize>(UnsafeCell<[u8; LEN]>);

impl<const LEN: usize> Bytes<LEN> {
    #[inline(always)]
    pub fn view(&self) -> View {
        View {
            start: NonNull::from(&self.0).cast(),
            len: LEN,
        }
    }
}

/// Room for payload. It is valid only while its segment is mapped.
#[derive(Clone, Copy)]
pub struct View {
    pub start: NonNull<u8>,
    pub len: usize,
}

impl View {
    /// `None` if the span is not all inside.
    #[inline(always)]
    pub fn span(self, offset: u32, len: u32) -> Option<NonNull<[u8]>> {
        let (offset, len) = (offset as usize, len as usize);
        // SAFETY: the offset has just been found to lie within the mapping.
        (offset + len <= self.len)
            .then(|| NonNull::slice_from_raw_parts(unsafe { self.start.add(offset) }, len))
    }
}

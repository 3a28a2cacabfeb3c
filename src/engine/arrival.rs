//! A message that has not met its receive.

use std::num::NonZeroU32;

use super::store::Span;
use super::{Claim, OfferKey, PeerId};
use crate::matching::Handle;

/// Payload up to this size lies in the queue's own entry.
pub const SMALL_BODY: usize = 16;

/// A payload that lies in its queue's entry. It is aligned, so that it moves as whole words.
#[repr(align(8))]
pub struct Small(pub [u8; SMALL_BODY]);

/// A message that has come before its receive.
pub struct Arrival {
    pub peer: PeerId,
    /// Its place among the messages from this peer.
    pub number: u64,
    pub len: usize,
    /// The sender's request, if that waits for the match.
    pub send: Option<SendId>,
    pub body: Body,
}

// With its key, its links and four indexes, it must fit what credit charges for an entry.
const _: () = assert!(size_of::<Option<Arrival>>() <= 48);

/// A send's number at its sender, stored so that an `Option` of it is no larger.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SendId(NonZeroU32);

/// Where an arrival's payload is.
// With a tag of one byte, it would move in unaligned pieces, each of which stalls.
#[repr(u32)]
pub enum Body {
    Small(Small),
    Buffered(Span),
    /// Still arriving, into its peer's `Incoming` for this carrier.
    Arriving(Carrier),
    /// Still with its sender, at this address unless that is 0. `is_starved` if it would have been
    /// sent eagerly, had there been credit.
    AtSender {
        is_starved: bool,
        address: u64,
        offer: Option<OfferKey>,
    },
    /// Its sender has gone, or been told that we are closing.
    Unavailable,
}

/// What brings a payload that no receive has asked for. A peer has one of each under way at most.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Carrier {
    /// `EagerMore` records.
    Eager,
    /// `Data` records, for a starved message that we have found room for.
    Fetch,
}

/// Where the rest of such a payload goes.
#[derive(Default)]
pub enum Incoming {
    #[default]
    Nothing,
    Receive(u32),
    Buffer {
        place: Place,
        span: Span,
        filled: usize,
        len: usize,
    },
}

/// Where an arrival is kept.
#[derive(Clone, Copy)]
pub enum Place {
    Unexpected(Handle),
    Claimed(Claim),
}

impl Arrival {
    pub fn is_starved(&self) -> bool {
        self.send.is_some()
            && matches!(
                self.body,
                Body::AtSender {
                    is_starved: true,
                    ..
                }
            )
    }
}

impl SendId {
    /// `None` for `u32::MAX`, which no send has.
    #[inline]
    pub fn new(id: u32) -> Option<Self> {
        NonZeroU32::new(!id).map(Self)
    }

    #[inline]
    pub fn get(self) -> u32 {
        !self.0.get()
    }
}

impl Incoming {
    pub fn is_expected(&self) -> bool {
        !matches!(self, Self::Nothing)
    }
}

//! The messages that collectives send, and their tags.
//!
//! ```text
//! | 1 | lane: 2 | kind: 5 | number: 24 | 1 | detail: 13 | is post | flag | round or check: 16 |
//! ```
//!
//! Messages between two members keep their order, so the fields may wrap.

use super::buffers::Span;
use super::team::{Failure, Kind, Lane};

/// Set in every tag. No tag of MPI's has the high bit, and `MPI_ANY_TAG` passes over the low one.
pub const TAG_MARK: u64 = 1 << 63 | 1 << 31;

/// No lane has a call of this kind.
const NOTICE: u64 = TAG_MARK | 0x7F << 56;

/// A post that found no room on the board. Its flag says that it is a shared one.
pub const IS_POST: u64 = 1 << 17;
pub const FLAG: u64 = 1 << 16;
pub const LOW_BITS: u64 = FLAG - 1;

/// A ticket names a send or a receive that has not been seen to end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(pub usize);

/// An arrival is a message that has come. One that was cut short counts as longer than its room.
#[derive(Clone, Copy, Debug, Default)]
pub struct Arrival {
    /// The low half.
    pub tag: u32,
    pub len: usize,
}

/// Mail carries messages between the ranks of one communicator. No method blocks or polls.
pub trait Mail {
    /// `None` if the send has already ended well.
    fn send(&self, to: usize, tag: u64, bytes: Span) -> Option<Ticket>;
    /// Takes the first message whose tag agrees in the bits of `mask`.
    fn receive(&self, from: Option<usize>, tag: u64, mask: u64, room: Span) -> Ticket;
    /// The message that such a receive would get.
    fn probe(&self, from: Option<usize>, tag: u64, mask: u64) -> Option<Arrival>;
    /// Once it has given an answer, the ticket is spent and the bytes are ours again.
    fn test(&self, ticket: Ticket) -> Option<Result<Arrival, Failure>>;
    /// Asks for an early end, which `test` reports like any other.
    fn cancel(&self, ticket: Ticket);
}

/// A label tells apart the calls of one lane and kind.
#[derive(Clone, Copy)]
pub struct Label {
    pub number: u32,
    /// The root, or which of several edges between two neighbours this is.
    pub detail: u32,
}

pub fn tag(lane: Lane, kind: Kind, label: Label) -> u64 {
    TAG_MARK
        | (lane as u64) << 61
        | (kind as u64) << 56
        | u64::from(label.number & 0xFF_FFFF) << 32
        | u64::from((label.detail ^ label.detail >> 13) & 0x1FFF) << 18
}

/// Of the message by which a member says that it has given up. The low bits say why.
pub fn notice_tag(team: u64) -> u64 {
    NOTICE | team >> 8 & !LOW_BITS
}

/// Such a message is left unreceived, so that every later call finds it too.
pub fn is_notice(tag: u64) -> bool {
    tag & NOTICE == NOTICE
}

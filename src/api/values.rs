//! The plain values that calls take and return.

use crate::engine::PeerId;
use crate::transport::WorkerId;

/// An endpoint of some domain. Endpoints are numbered from 1, and no number is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndpointId {
    pub worker: PeerId,
    pub endpoint: u32,
}

/// An endpoint, as one domain knows it. Every endpoint of that domain may use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    pub(super) domain: WorkerId,
    pub(super) name: EndpointId,
    /// How many earlier domains have had the number in `name`.
    pub(super) generation: u32,
}

/// Describes a message, or a put or get.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The other side.
    pub peer: Peer,
    /// The message's tag. It is 0 for operations that have none.
    pub tag: u64,
    /// The number of bytes.
    pub len: usize,
}

/// How a domain closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Closing {
    /// Every transfer under way was delivered, or refused by a peer that had itself gone.
    Graceful,
    /// A peer could not answer, or `close_timeout` passed. What was unfinished was dropped.
    Forced,
}

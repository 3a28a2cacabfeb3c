//! The plain values that calls take and return.

use crate::engine::PeerId;
use crate::transport::WorkerId;

/// This names an endpoint of some domain. Endpoints are numbered from 1, and no number is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EndpointId {
    pub worker: PeerId,
    pub endpoint: u32,
}

/// A peer is an endpoint, as one domain knows it. Every endpoint of that domain may use it.
///
/// The order of peers means nothing, but is fixed, so that they can be keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Peer {
    pub(super) domain: WorkerId,
    pub(super) name: EndpointId,
    /// How many earlier domains have had the number in `name`.
    pub(super) generation: u32,
}

/// A status describes a message, or a put or get.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Status {
    /// The other side.
    pub peer: Peer,
    /// The message's tag. It is 0 for operations that have none.
    pub tag: u64,
    /// The number of bytes.
    pub len: usize,
}

/// This says how a domain closed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Closing {
    /// Every transfer under way was delivered, or refused by a peer that had itself gone, and
    /// every active message that had arrived for a handler was handled.
    Graceful,
    /// A peer could not answer, `close_timeout` passed, or handlers could not be run.
    /// [`Domain::discarded`](crate::Domain::discarded) counts what was given up.
    Forced,
}

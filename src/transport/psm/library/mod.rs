//! Safe owners of a PSM2 or PSM library, an endpoint and its matched queue.
//!
//! Each owns the one before it, so they are released in the reverse of the order taken. All are
//! generic over [`Calls`], the table of functions loaded from either generation of the library.

#[cfg(test)]
pub mod adapter_model;
mod calls;
mod complaint;
mod endpoint;
mod files;
mod generation;
mod inbox;
mod process;
mod queue;
mod tables;
#[cfg(test)]
mod tests;
mod units;

pub use calls::{Calls, SendPools, Tag, Trouble};
pub use endpoint::{Closing, Endpoint, Options, Remote};
pub use files::Naming;
pub use generation::Generation;
pub use inbox::{INBOX_BUFFERS, INBOX_BYTES};
pub use process::{Error, Library, Shared};
pub use queue::{Event, Finished, Queue};
pub use tables::psm::Table as Psm;
pub use tables::psm2::Table as Psm2;

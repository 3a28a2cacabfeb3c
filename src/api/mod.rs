//! The public library. The files here are its handles and their documentation, and `inner` is
//! what they share.

mod active;
mod counter;
mod domain;
mod endpoint;
mod error;
mod inner;
mod memory;
mod request;
mod values;

pub use active::ActiveMessage;
pub use counter::Counter;
pub use domain::Domain;
pub use endpoint::Endpoint;
pub use error::{Error, Failure};
pub use memory::{Memory, MemoryKey};
pub use request::Request;
pub use values::{Closing, Peer, Status};

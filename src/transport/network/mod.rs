//! What every fabric library's transport provides, and the parts that they share.

pub(super) mod adapters;
mod credit;
mod fabric;
pub(super) mod frame;
mod host;
mod interface;
mod selection;
mod sockets;
pub(super) mod system;
#[cfg(any(test, feature = "internals"))]
mod timeless;

pub use credit::{Credit, CreditTerms, PoolSizes};
pub use fabric::{
    Abilities, Chunk, Events, Fabric, Injected, Offering, Packing, Refusal, Sent, Token, Wiring,
};
pub use frame::{FRAME_LEN, Frame};
pub use host::{Access, Answer, Host};
pub use interface::{Contact, Deaf, Lookup, Network, Priority, Wakeup};
pub use selection::{open, open_best, open_between_hosts};
pub use system::{end_job_with, over};
#[cfg(any(test, feature = "internals"))]
pub use timeless::Timeless;

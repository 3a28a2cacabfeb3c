//! Joins an engine to its transports: opening, addresses, routes, progress and closing.

mod address;
mod counters;
mod node;
mod pace;
mod place;
mod router;
mod sleeper;

pub use address::{AddressError, Card};
pub use counters::{Counter, counters};
pub use node::{Closing, Job, Node, OpenError, Unreachable};
pub use sleeper::{Pause, Sleeper};

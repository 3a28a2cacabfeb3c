//! Joins an engine to its transports: opening, addresses, routes, progress and closing.

mod address;
mod counters;
mod helper;
mod pace;
mod place;
mod router;
mod worker;

pub use address::{AddressError, WorkerAddress};
pub use counters::{Counter, counters};
pub use helper::{Helper, Pause};
pub use worker::{Closing, Job, OpenError, Unreachable, Worker};

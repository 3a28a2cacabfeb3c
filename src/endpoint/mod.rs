//! Joins an engine to its transports: opening, addresses, routes, progress and closing.

mod address;
mod counters;
mod crowding;
mod helper;
mod pace;
mod place;
mod router;
mod waiter;
mod watcher;
mod worker;

pub use address::{AddressError, WorkerAddress};
pub use counters::{Counter, counters};
pub use helper::{Helper, Turn};
pub use waiter::{Pause, Waiter};
pub use worker::{Closing, Job, Linger, OpenError, Unreachable, Worker};

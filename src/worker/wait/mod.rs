//! When a rank polls, yields or sleeps, and the threads that stand in for it.

mod crowding;
mod helper;
mod linger;
mod pace;
mod waiter;

pub use crowding::Crowding;
pub use helper::{Helper, Turn};
pub use linger::Linger;
pub use pace::Pace;
pub use waiter::{Pause, Waiter};

//! When a rank polls, yields or sleeps, and the threads that stand in for it.

mod closing;
mod crowding;
mod helper;
mod linger;
mod pace;
mod waiter;

pub use closing::{CloseStep, CloseWait, Outstanding, PATIENCE, Prospect};
pub use crowding::Crowding;
pub use helper::{Helper, Turn};
pub use linger::Linger;
pub use pace::Pace;
pub use waiter::{Pause, Waiter};

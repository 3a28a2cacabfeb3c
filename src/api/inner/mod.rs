//! The library's workings: one [`state::State`] behind the lock in [`Shared`].
//!
//! No code of the user's runs under that lock, and nothing of the user's that could call back is
//! dropped under it.

mod buffer;
mod departure;
mod job;
mod operation;
mod service;
mod shared;
mod state;
mod tally;
pub mod wire;

pub use buffer::Buffer;
pub use departure::say;
pub use operation::{Action, Operation};
pub use service::{Area, Handler};
pub use shared::{Effort, Shared};
pub use tally::Tally;
pub use wire::{Access, Name};

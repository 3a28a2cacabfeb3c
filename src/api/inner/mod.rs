//! The library's workings: one [`state::State`] behind the lock in [`Shared`].
//!
//! No code of the user's runs under that lock, and nothing of the user's that could call back is
//! dropped under it.
//!
//! Each file uses only those before it in this order. The data: `say`, `wire`, `job`, `buffer`, `count`,
//! `operation`, `service`, `state`. What is done with it: `launch`, `departure`, `serve`,
//! `progress`, `close`, `shared`.

mod buffer;
mod close;
mod count;
mod departure;
mod job;
mod launch;
mod operation;
mod progress;
mod say;
mod serve;
mod service;
mod shared;
mod state;
pub mod wire;

pub use buffer::Buffer;
pub use count::Count;
pub use operation::{Action, Operation};
pub use progress::Effort;
pub use say::say;
pub use service::{Area, Handler};
pub use shared::Shared;
pub use wire::Access;

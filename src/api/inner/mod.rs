//! The library's workings: one [`state::State`] behind the lock in [`Shared`].
//!
//! No code of the user's runs under that lock, and nothing of the user's that could call back is
//! dropped under it.
//!
//! | Files | Their job |
//! |---|---|
//! | `wire`, `job`, `buffer`, `count`, `operation`, `service`, `state` | The data. |
//! | `launch`, `receive`, `departure`, `serve`, `progress`, `close` | What is done under the lock. |
//! | `shared`, `waiting`, `background`, `ending` | The lock, and what is done around it. |

mod background;
mod buffer;
mod close;
mod count;
mod departure;
mod ending;
mod job;
mod launch;
mod operation;
mod progress;
mod receive;
mod say;
mod serve;
mod service;
mod shared;
mod state;
mod waiting;
pub mod wire;

pub use buffer::Buffer;
pub use count::Count;
pub use launch::Ending;
pub use operation::{Action, Operation};
pub use service::{Area, Handler, Keeper};
pub use shared::Shared;
pub use wire::Access;

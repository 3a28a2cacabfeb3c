//! The library's workings: one [`state::State`] behind the lock in [`Shared`].
//!
//! No code of the user's runs under that lock, and nothing of the user's that could call back is
//! dropped under it.
//!
//! | Files | Their job |
//! |---|---|
//! | `wire`, `job`, `lock`, `buffer`, `count`, `operation`, `service`, `state` | The data. |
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
mod lock;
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

pub use buffer::{Buffer, Length};
pub use count::Count;
pub use launch::Counting;
pub use operation::Action;
pub use service::{Area, Handler, Keeper};
pub use shared::{Handle, Shared};
pub use state::State;
pub use wire::Access;

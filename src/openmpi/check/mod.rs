//! The plugin's half of `tagmq run --check`. The rules are in `diagnose::check`.
//!
//! Only the program's own calls are checked. Open MPI's traffic for windows, files and
//! communicators comes through the same entries, and is told apart by the stack.

mod buffers;
mod calls;
mod checker;
mod collectives;
mod datatypes;
mod ending;
mod operations;
mod queries;

pub use calls::Checked;
pub use checker::{serve, start};
pub use collectives::Collective;
pub use ending::{after_close, before_close};

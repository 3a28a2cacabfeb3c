//! What several layers need of the operating system.

mod signals;

pub use signals::{SavedProcess, with_signals_blocked};

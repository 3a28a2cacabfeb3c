//! What several layers need of the operating system.

mod loading;
pub mod memory_hooks;
mod signals;

pub use loading::{Variables, start_library};
pub use signals::with_signals_blocked;

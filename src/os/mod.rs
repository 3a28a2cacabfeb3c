//! What several layers need of the operating system.

mod loading;
mod locked_memory;
pub mod memory_hooks;
mod signals;

pub use loading::{Variables, start_library};
pub use locked_memory::locked_memory_limit;
pub use signals::with_signals_blocked;

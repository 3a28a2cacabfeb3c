//! What several layers need of the operating system.

pub mod copy;
mod credentials;
mod events;
pub mod heap;
mod loading;
mod locked_memory;
pub mod memory_hooks;
pub mod proc;
pub mod region;
mod scheduling;
mod signals;
pub mod sync;
mod thread;

pub use credentials::check_same_user;
pub use events::{EventThread, Task, Wake};
pub use loading::{Variables, start_library};
pub use locked_memory::locked_memory_limit;
pub use scheduling::{ask_for_short_slices, cpu_quota, preemptions};
pub use signals::{SignalMask, unblock_faults, with_signals_blocked};
pub use thread::{Stack, Thread};

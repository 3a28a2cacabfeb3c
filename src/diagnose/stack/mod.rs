//! Leads from a thread inside MPI to lines of the user's code.
//!
//! A [`Tracer`] finds the [`Call`] that the calling thread is in. That is plain data, which can be
//! sent to another rank. [`Sources`] turns it into lines, there or in the `tagmq` program.
//!
//! Tracing takes no lock of the loader's or of Python's, and lets the kernel check every address
//! that could be wrong. So it cannot crash or block, whatever the stack holds.

mod call;
mod elf;
mod imports;
mod memory;
mod python;
mod source;
mod threads;
mod tracer;
mod unwind;

pub use call::{Call, Frame, Site};
pub use imports::{Detour, Imports};
pub use python::find_interpreter;
pub use source::Sources;
pub use threads::Threads;
pub use tracer::{CallId, Tracer};

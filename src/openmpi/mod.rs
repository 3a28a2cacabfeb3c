//! The Open MPI plugin. Start at `mtl.rs`, which is what Open MPI loads.
//!
//! | Folder | Its job |
//! |---|---|
//! | `abi` | Knows how each release lays out its structures, and finds its symbols. |
//! | `objects` | Wraps communicators, datatypes, buffers and requests. |
//! | `p2p` | Sends, receives, probes and waits. |
//! | `coll` | The collectives. |
//! | `observe` | What `tagmq why` and the report learn of a rank. |
//! | `check` | What `tagmq run --check` learns of the program's calls. |
//! | `output` | What the user reads on standard error. |
//!
//! Every entry point is `extern "C"`, so a panic aborts the process rather than unwind into C.

mod abi;
mod check;
mod coll;
mod connect;
#[cfg(test)]
mod fake;
mod fetcher;
mod lifecycle;
mod lock;
mod modex;
mod mtl;
mod objects;
mod observe;
mod output;
mod p2p;
mod plugin;
mod preload;
mod tables;
mod variables;
mod windows;

pub use abi::releases;

//! The Open MPI plugin. It translates between pml/cm and a worker, and nothing more.
//!
//! Every entry point is `extern "C"`, so a panic aborts the process rather than unwind into C.
//! Open MPI vouches for the pointers that it passes to them.

mod buffer;
mod buffered;
mod component;
mod datatype;
mod entries;
mod envelope;
mod launcher;
mod lifecycle;
mod light;
mod live;
mod lock;
mod log;
mod names;
mod peers;
mod plugin;
mod report;
mod requests;
mod sending;
mod shortcut;
mod stall;
mod turns;
mod variables;

#[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
mod ffi {
    include!(concat!(env!("OUT_DIR"), "/openmpi.rs"));
}

const SUCCESS: std::ffi::c_int = ffi::OPAL_SUCCESS;

//! All that is compiled once for each layout. Each group uses only those above it.

// Open MPI's objects.
mod any_request;
mod buffer;
mod comm;
mod datatype;
mod memory;
mod modex;
mod object;

// Requests, and the state that holds them.
mod client;
mod lock;
mod names;
mod plugin;
mod report;
mod request;
mod why;
mod why_state;

// What is done with them.
mod completion;
mod probe;
mod receive;
mod send;
mod wait;
mod why_watch;

// The tables that Open MPI calls.
mod adapter;
mod coll;
pub mod component;
mod lifecycle;
mod pml;
mod profile;
mod variables;
mod wait_calls;
mod why_strict;

use super::{ffi, series};

const SUCCESS: std::ffi::c_int = ffi::OPAL_SUCCESS;

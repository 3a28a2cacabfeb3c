//! Open MPI's objects, behind types whose makers vouch for their pointers.

pub mod any_request;
pub mod buffer;
pub mod comm;
pub mod datatype;
pub mod framework;
pub mod handles;
pub mod memory;
pub mod object;
pub mod process;
pub mod threads;

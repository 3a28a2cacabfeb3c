//! Collects what the `report` setting writes.
//!
//! From the end of `MPI_Init` to the start of `MPI_Finalize`, timed entries stand in Open MPI's
//! tables in front of the real ones. Without the setting they are never installed.

mod account;
mod calls;
mod job;

pub use account::{Timer, waiting_for};
pub use job::prepare;

use super::{
    SUCCESS, any_request, buffer, client, comm, ffi, lock, modex, pml, request, series, wait,
};

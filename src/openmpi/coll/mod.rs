//! The `coll` component: barrier, bcast, reduce, allreduce, allgather and alltoall, for a
//! communicator that lies on one host. The algorithms are in `crate::coll`.
//!
//! Whether a call is ours or Open MPI's must depend only on what all members know alike. So a
//! datatype's layout, or a buffer's being on a device, is dealt with locally and never decides it.

mod buffers;
mod calls;
mod component;
mod members;
mod module;
mod reduction;

pub use component::offer;

//! The `coll` component: every collective of an intracommunicator. The algorithms are in
//! `crate::coll`, and are polled only under the plugin's lock.
//!
//! No call goes back to Open MPI, so nothing that differs between members, such as a datatype's
//! layout or a buffer's being on a device, can lead them different ways.

mod agreement;
mod arguments;
mod blocking;
mod buffers;
mod checking;
mod component;
mod entries;
mod group;
mod names;
mod neighbours;
mod operation;
mod plan;
mod port;
mod record;
pub mod requests;
mod state;
mod step;
mod trouble;

pub use component::offer;
pub use state::Collectives;

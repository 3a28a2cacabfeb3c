//! The report of where a job's time went. It knows nothing of MPI: each rank's [`Recorder`] yields
//! a [`Profile`], and a [`Destination`] writes them all, as a page or as JSON.

mod charts;
mod destination;
mod page;
mod profile;
mod recorder;
mod summary;
#[cfg(test)]
mod tests;
mod units;

pub use destination::Destination;
pub use profile::{Profile, Report};
pub use recorder::{Activity, Recorder};

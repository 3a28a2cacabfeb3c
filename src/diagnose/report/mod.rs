//! The report of where a job's time went.
//!
//! Each rank's [`Recorder`] yields an [`Account`], and a [`Collector`] brings them together in a
//! [`Snapshot`]. That becomes a [`Report`], which a [`Destination`] writes as a page or as JSON.

mod charts;
mod collector;
mod destination;
mod job;
mod merged;
mod page;
mod profile;
mod recorder;
mod summary;
mod terminal;
#[cfg(test)]
mod tests;
mod timeline;
mod units;
mod writer;

pub use collector::{Collector, Lease, Profiled};
pub use destination::Destination;
pub use job::{Job, Usage};
pub use merged::{Extent, Report};
pub use profile::{Account, Profile, Snapshot};
pub use recorder::{Activity, Entry, Recorder, Span};
pub use terminal::{overview, waits};
pub use writer::Writer;

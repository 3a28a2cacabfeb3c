//! Explains what a job is waiting for. It knows nothing of Open MPI.
//!
//! Each rank has an [`Agent`], which exchanges notes with the others. One of them gathers every
//! rank's [`RankState`] twice into a [`Survey`]. [`analyse`] is a pure function from that to a
//! [`Finding`], which [`text`] prints.

mod agent;
mod analysis;
mod chase;
mod gather;
mod graph;
mod near_miss;
mod note;
mod phrases;
mod ranks;
pub mod socket;
#[cfg(feature = "mtl")]
mod source;
#[cfg(feature = "mtl")]
mod stack;
mod state;
#[cfg(feature = "mtl")]
mod station;
mod survey;
mod text;

pub use agent::{Agent, Host, Idle, Policy};
pub use analysis::{Cause, Finding, Verdict, analyse};
pub use near_miss::{Field, NearMiss};
pub use note::Glance;
pub use phrases::{clip, headline};
pub use ranks::{Rank, RankSet};
#[cfg(feature = "mtl")]
pub use source::Sources;
#[cfg(feature = "mtl")]
pub use stack::Stack;
pub use state::{
    Action, Activity, Call, Comm, Hold, Link, Message, Need, Party, RankState, Site, Until, Wait,
};
#[cfg(feature = "mtl")]
pub use station::{Station, Subject};
pub use survey::{Absence, Seen, Survey};
pub use text::{MOST_LINES, text};

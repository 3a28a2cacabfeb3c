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
mod stack;
mod state;
mod station;
mod survey;
mod text;

pub use agent::{Agent, Host, Idle, Policy};
pub use analysis::{Cause, Finding, Verdict, analyse};
pub use near_miss::{Field, NearMiss};
pub use note::Glance;
pub use phrases::{clip, headline};
pub use ranks::{Rank, RankSet};
pub use stack::Stack;
pub use state::{Action, Activity, Comm, Hold, Link, Message, Need, Party, RankState, Until, Wait};
pub use station::{Station, Subject};
pub use survey::{Absence, Seen, Survey};
pub use text::{MOST_LINES, text};

pub use super::stack::{Call, Site, Sources};

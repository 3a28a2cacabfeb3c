//! Explains what a job is waiting for.
//!
//! Each rank has an [`Agent`], which exchanges notes with the others. One of them gathers every
//! rank's [`RankState`] twice into a [`Survey`]. [`analyse`] is a pure function from that to a
//! [`Finding`], which [`text`] prints.

mod agent;
mod analysis;
mod edge_chase;
mod gather;
mod graph;
mod host;
mod near_miss;
mod note;
mod phrases;
mod quiet;
mod ranks;
mod state;
mod survey;
mod text;
mod trim;
mod wrong_root;

pub use agent::Agent;
pub use analysis::{Cause, Finding, Verdict, analyse};
pub use host::{Host, Idle, Policy, Sequel};
pub use near_miss::{Field, NearMiss};
pub use note::WaitsFor;
pub use phrases::{headline, shorten};
pub use ranks::{Rank, RankSet};
pub use state::{
    Action, Activity, Comm, Hold, Link, Message, Need, Party, RankState, RootedCall, Until, Wait,
};
pub use survey::{Absence, Seen, Survey};
pub use text::{MOST_LINES, text};
pub use wrong_root::WrongRoot;

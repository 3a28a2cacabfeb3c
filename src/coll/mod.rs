//! Collectives among the processes of one host, through one shared area for each group.
//!
//! A member writes its part once, and the others read it in place. The algorithms know nothing of
//! MPI or of the operating system, so the simulator and loom run the real ones.

mod area;
mod group;
mod mapping;
mod movement;
mod reduction;
mod sum;

pub use area::{Area, LINE, Shape};
pub use group::{Failure, Group, Scheduler};
pub use mapping::{Handle, Mapping};
pub use movement::Blocks;
pub use reduction::Operation;
pub use sum::Sum;

//! Explains a job to its user. Nothing here knows Open MPI.

#[cfg(any(plugin, all(test, feature = "mtl")))]
pub mod report;
pub mod stack;
pub mod why;

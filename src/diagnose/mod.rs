//! Explains a job to its user. Nothing here knows Open MPI.

pub mod report;
pub mod stack;
pub mod why;

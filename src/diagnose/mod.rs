//! Explains a job to its user. Nothing here sees Open MPI's types.
//!
//! [`why`] says what a stuck job waits for, and [`report`] where a slow one's time goes. Both lead
//! to the user's own lines through [`stack`]. In each rank a [`Driver`] runs them, and answers the
//! `tagmq` program on a [`socket`]. [`check`] finds the mistakes that give wrong answers.

pub mod check;
mod driver;
pub mod report;
pub mod socket;
pub mod stack;
pub mod why;

pub use driver::{Driver, Subject};

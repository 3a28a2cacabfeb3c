//! What the user reads on standard error.

pub mod log;
pub mod names;
pub mod say;

//! Requests and protocols. No I/O and no clock, so that a simulator can drive it.
#![forbid(unsafe_code)]

mod wire;

pub use wire::*;

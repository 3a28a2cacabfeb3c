//! Point-to-point calls: their requests, their entries in Open MPI's tables, and how they wait.

pub mod adapter;
pub mod attached;
pub mod client;
pub mod completion;
pub mod losses;
pub mod observer;
pub mod pml;
pub mod pool;
pub mod probe;
pub mod progress;
pub mod receive;
pub mod request;
pub mod send;
mod staging;
#[cfg(test)]
mod tests;
pub mod trail;
pub mod wait;
pub mod wait_calls;

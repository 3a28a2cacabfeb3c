//! Runs the network protocol, seeded and on a simulated clock, over a fabric that fails, reorders,
//! completes late, acknowledges only when polled and refuses to register.

mod chaos;
mod costs;
mod fabric;
mod job;
mod liveness;
mod loss;
mod world;

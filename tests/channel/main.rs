//! Runs the network protocol, seeded and on a simulated clock, over a fabric that fails, reorders,
//! completes late, acknowledges only when polled and refuses to register.

mod chaos;
mod costs;
mod credit;
mod fabric;
mod first_use;
mod flights;
mod job;
mod liveness;
mod loss;
mod offers;
mod world;

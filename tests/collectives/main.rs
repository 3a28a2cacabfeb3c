//! Runs the real collectives on simulated hosts, against answers that each member works out.
//!
//! `SEEDS` in the environment sets the number of random programs.

mod cases;
mod costs;
mod kernels;
mod mistakes;
mod network;
mod programs;
mod world;

//! The `tagmq` program as a user meets it, with the real mpirun.
//!
//! Most jobs here only print their environment. Those that exchange messages are in `mpi-tests/`.

mod commands;
mod hosts;
mod launch;
mod packaging;
mod unpacking;
mod user;

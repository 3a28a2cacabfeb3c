//! Explaining a job, with no MPI: agents on a model that knows the truth, what the user reads,
//! and the socket.

mod answers;
mod model;
mod program;
mod socket;
mod stacks;
mod truth;

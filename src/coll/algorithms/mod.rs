//! The algorithms, and the choice among them.
//!
//! A choice may depend only on what all members know alike: the topology, the lengths in bytes, the
//! root and whether the operation commutes. So the order of a reduction never varies.

mod across;
mod allgather;
mod alltoall;
mod bcast;
mod fold;
mod gather;
mod pairs;
mod reduce;
mod reduce_scatter;
mod scan;
mod shapes;

use super::call::{Call, Outcome};
use super::task::Task;
use super::team::Kind;

/// Carries out the call. Poll it to its end, since until then a transport may hold its memory.
pub async fn run(call: &Call<'_>) -> Outcome {
    let outcome = match call.team.failure.get() {
        Some(failure) => Err(failure),
        None => match *call.task {
            Task::Barrier => reduce::barrier(call).await,
            Task::Bcast { data, root } => bcast::bcast(call, data, root).await,
            Task::Reduce {
                input,
                output,
                ref operation,
                root,
            } => reduce::reduce(call, operation, input, output, root).await,
            Task::ReduceScatter {
                input,
                output,
                ref operation,
            } => reduce_scatter::reduce_scatter(call, operation, input, output).await,
            Task::Scan {
                input,
                output,
                ref operation,
            } => scan::scan(call, operation, input, output, call.kind == Kind::Scan).await,
            Task::Gather {
                sent,
                received,
                root,
            } => gather::gather(call, sent, received, root).await,
            Task::Scatter {
                sent,
                received,
                root,
            } => gather::scatter(call, sent, received, root).await,
            Task::Allgather { sent, received } => allgather::allgather(call, sent, received).await,
            Task::Alltoall {
                sent,
                received,
                is_in_place,
            } => alltoall::alltoall(call, sent, received, is_in_place).await,
            Task::Neighbours {
                sent,
                received,
                outgoing,
                incoming,
            } => pairs::among_neighbours(call, [sent, received], outgoing, incoming).await,
        },
    };
    match call.end_at_once(outcome) {
        Some(outcome) => outcome,
        None => call.end(outcome).await,
    }
}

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
mod verbs;

use self::verbs::Call;
use super::{awaited, in_each_form, until};
use crate::coll::call::{self, Outcome};
use crate::coll::task::Task;
use crate::coll::team::Kind;

/// Carries out the call. Poll a future to its end, since until then a transport may hold its memory.
#[in_each_form]
#[cfg_attr(not(debug_assertions), inline(always))]
pub async fn run(call: &call::Call<'_>, task: &Task<'_>) -> Outcome {
    use Kind::*;
    let Task {
        kind,
        sent,
        received,
        is_in_place,
        root,
        operation,
        edges,
    } = *task;
    let (call, unless_in_place) = (Call(call), |blocks| (!is_in_place).then_some(blocks));
    let outcome = match call.team.failure.get() {
        Some(failure) => Err(failure),
        None => match kind {
            Barrier => reduce::barrier(call).await,
            Bcast => bcast::bcast(call, received, root).await,
            Reduce | Allreduce => {
                let ((input, output), root) = (task.arrays(), (kind == Reduce).then_some(root));
                reduce::reduce(call, &operation, input, output, root).await
            }
            ReduceScatter | ReduceScatterBlock => {
                reduce_scatter::reduce_scatter(call, &operation, sent, task.arrays().1).await
            }
            Scan | Exscan => {
                let (input, output) = task.arrays();
                scan::scan(call, &operation, input, output, kind == Scan).await
            }
            Gather | Gatherv => gather::gather(call, unless_in_place(sent), received, root).await,
            Scatter | Scatterv => {
                gather::scatter(call, sent, unless_in_place(received), root).await
            }
            Allgather | Allgatherv => {
                allgather::allgather(call, unless_in_place(sent), received).await
            }
            Alltoall | Alltoallv | Alltoallw => {
                alltoall::alltoall(call, sent, received, is_in_place).await
            }
            NeighborAllgather | NeighborAllgatherv | NeighborAlltoall | NeighborAlltoallv
            | NeighborAlltoallw => pairs::among_neighbours(call, [sent, received], edges).await,
        },
    };
    match call.end_at_once(outcome) {
        Some(outcome) => outcome,
        None => call.end(outcome).await,
    }
}

//! Describes a call's arguments to the checker.

use super::arguments::{Arguments, Buffer, Numbers, Shape};
use super::group::Group;
use super::names::name;
use super::plan::Plan;
use crate::coll::{Edge, Kind, Lane};
use crate::openmpi::abi::{ffi, symbols};
use crate::openmpi::check::{Checked, Collective};
use crate::openmpi::objects::buffer::Data;
use crate::openmpi::objects::framework;

/// `None` unless the job is being checked. Call it, and drop the result, with the lock free.
///
/// # Safety
/// The arguments must be those that MPI has passed for the group's communicator.
#[inline(always)]
pub unsafe fn begin(
    group: &Group,
    arguments: &Arguments,
    plan: &Plan,
    lane: Lane,
) -> Option<Box<Checked>> {
    // Open MPI passes an empty call on in some members only. The copy leaves the entry its own
    // arguments in registers.
    // SAFETY: the caller's promise is the same.
    (Checked::is_on() && !plan.is_empty())
        .then(|| unsafe { describe(group, &{ *arguments }, lane) })
}

/// # Safety
/// As for `begin`.
#[cold]
unsafe fn describe(group: &Group, arguments: &Arguments, lane: Lane) -> Box<Checked> {
    use Kind::*;
    let Arguments {
        kind,
        sent,
        received,
        ..
    } = arguments;
    let (comm, root) = (group.port.comm, arguments.root as usize);
    let (rank, size) = (comm.our_rank() as usize, comm.size());
    // SAFETY: each arm below looks only at blocks that MPI says are significant on this member.
    let blocks = |buffer: &Buffer, first, number| unsafe { blocks(buffer, first, number) };
    let block = |buffer, index| blocks(buffer, index, 1);
    let each = |buffer| Vec::from_iter((0..size).map(|rank| (rank, block(buffer, rank))));
    let lengths = |buffer| Vec::from_iter((0..size).map(|rank| block(buffer, rank).len()));
    let whole = |buffer: &Buffer| match buffer.shape {
        Shape::Varied(..) | Shape::Typed(..) => None,
        _ => Some(blocks(buffer, 0, size)),
    };
    let form = match lane {
        Lane::Blocking => 0,
        Lane::Persistent => 1,
        _ => 2,
    };
    let mut it = Collective {
        comm,
        name: name(*kind, lane),
        kind: (*kind as u16) << 2 | form,
        is_for_all: !kind.is_among_neighbours(),
        root: u32::try_from(arguments.root).ok(),
        // SAFETY: it is null or alive.
        operation: unsafe { arguments.op.as_ref() }.map(operation),
        common: None,
        lengths: Vec::new(),
        sent: Vec::new(),
        expected: Vec::new(),
        buffers: [None; 2],
    };
    let input = || (!sent.is_in_place()).then(|| block(sent, 0));
    match kind {
        Barrier => {}
        Bcast => {
            it.common = Some(block(received, 0));
            it.buffers[usize::from(rank != root)] = it.common;
        }
        Reduce | Allreduce | Scan | Exscan => {
            let has_result = (*kind != Reduce || rank == root) && (*kind != Exscan || rank > 0);
            it.common = Some(block(received, 0));
            it.buffers = [input(), it.common.filter(|_| has_result)];
        }
        ReduceScatter | ReduceScatterBlock => {
            (it.common, it.lengths) = (whole(sent), lengths(sent));
            let own = block(
                &Buffer {
                    shape: sent.shape,
                    ..*received
                },
                rank,
            );
            it.buffers = [it.common.filter(|_| !sent.is_in_place()), Some(own)];
        }
        Gather | Gatherv | Scatter | Scatterv => {
            let gathers = matches!(kind, Gather | Gatherv);
            let (part, all) = if gathers {
                (sent, received)
            } else {
                (received, sent)
            };
            let own = (!part.is_in_place()).then(|| block(part, 0));
            let (mut ours, mut roots) = (Vec::from_iter(own.map(|own| (root, own))), Vec::new());
            if rank == root {
                roots = each(all);
                roots.retain(|&(other, _)| other != rank || own.is_some());
            }
            if matches!(kind, Gather | Scatter) {
                it.common = if rank == root {
                    Some(block(all, 0))
                } else {
                    own
                };
                ours.retain(|&(other, _)| other == rank);
                roots.retain(|&(other, _)| other == rank);
            }
            let all = (rank == root && own.is_some())
                .then(|| whole(all))
                .flatten();
            (it.sent, it.expected, it.buffers) = match gathers {
                true => (ours, roots, [own, all]),
                false => (roots, ours, [all, own]),
            };
        }
        Allgather | Allgatherv | Alltoall => {
            it.common = Some(block(received, 0));
            if *kind == Allgatherv {
                it.lengths = lengths(received);
                it.common = (0..size)
                    .map(|rank| block(received, rank))
                    .find(|it| it.len() > 0);
            }
            if let Some(input) = input() {
                (it.sent, it.expected) = (vec![(rank, input)], vec![(rank, block(received, rank))]);
                it.buffers = [whole(sent), whole(received)];
            }
        }
        Alltoallv | Alltoallw => {
            it.sent = each(if sent.is_in_place() { received } else { sent });
            it.expected = each(received);
        }
        _ => {
            let along = |edges: &[Edge], buffer| {
                let mut edges = Vec::from_iter(edges);
                edges.sort_by_key(|edge| edge.name);
                let parts = edges
                    .iter()
                    .map(|edge| (edge.rank, block(buffer, edge.block)));
                // A member with nothing to exchange may not get here at all.
                Vec::from_iter(parts.filter(|(_, data)| data.len() > 0))
            };
            it.sent = along(&group.neighbours().outgoing.edges, sent);
            it.expected = along(&group.neighbours().incoming.edges, received);
        }
    }
    if lane == Lane::Persistent {
        it.buffers = [None; 2];
    }
    Box::new(Checked::of_collective(it))
}

/// Some blocks as one, placed at the buffer's start.
///
/// # Safety
/// The buffer must have them, and they must have one datatype.
unsafe fn blocks(buffer: &Buffer, first: usize, number: usize) -> Data {
    // SAFETY: the arrays have these entries.
    unsafe {
        let sum = |counts: Numbers| {
            (first..first + number)
                .map(|at| counts.at(at) as usize)
                .sum()
        };
        let (count, datatype) = match buffer.shape {
            Shape::Single(count, datatype) => (count, datatype),
            Shape::Even(count, datatype) => (count * number, datatype),
            Shape::Adjacent(counts, datatype) | Shape::Varied(counts, _, datatype) => {
                (sum(counts), datatype)
            }
            Shape::Typed(counts, _, datatypes) => (sum(counts), *datatypes.add(first)),
        };
        // With a count of 0, a program may give any datatype.
        let datatype = if count == 0 {
            symbols().ompi_mpi_byte
        } else {
            datatype
        };
        Data::new(buffer.base, count, datatype)
    }
}

/// The program's own operations cannot be told apart.
fn operation(op: &ffi::ompi_op_t) -> String {
    if op.o_flags & ffi::OMPI_OP_FLAGS_INTRINSIC == 0 {
        return "an operation of its own".into();
    }
    // SAFETY: its name is terminated.
    unsafe { framework::text(op.o_name.as_ptr()) }.replace("MPI_OP_", "MPI_")
}

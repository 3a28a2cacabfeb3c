//! The edges of a communicator's topology, in the order of the blocks of its neighbour calls.

use std::collections::HashMap;
use std::ffi::c_int;

use crate::coll::Edge;
use crate::openmpi::abi::{abi, ffi, symbols};
use crate::openmpi::objects::comm::Comm;

/// Edges are those of one direction. `MPI_PROC_NULL` has a block, but no edge.
pub struct Edges {
    pub edges: Vec<Edge>,
    pub blocks: usize,
}

/// Neighbours are the members that a topology joins this one to.
pub struct Neighbours {
    pub outgoing: Edges,
    pub incoming: Edges,
}

impl Edges {
    fn new(ranks: &[c_int], mut name_of: impl FnMut(usize) -> u32) -> Self {
        let blocks = ranks.iter().enumerate().filter(|(_, rank)| **rank >= 0);
        Self {
            edges: Vec::from_iter(
                blocks.map(|(at, &rank)| Edge::new(rank as usize, at, name_of(at))),
            ),
            blocks: ranks.len(),
        }
    }

    /// Where two members have several edges, the first of the one meets the first of the other.
    fn in_order(ranks: &[c_int]) -> Self {
        let mut counts = HashMap::new();
        Self::new(ranks, |at| {
            let count = counts.entry(ranks[at]).or_insert(0);
            *count += 1;
            *count - 1
        })
    }
}

impl Neighbours {
    /// Open MPI attaches a topology only after it has chosen the modules.
    pub fn of(comm: Comm) -> Self {
        let (calls, raw, rank) = (symbols(), comm.raw(), comm.our_rank());
        let room = |count: c_int| vec![0; count as usize];
        let (mut count, mut out_count, mut is_weighted) = (0, 0, 0);
        // SAFETY: the communicator is alive and has the topology that its flags name. Each list
        // has room for the number that we give with it.
        let (sources, destinations) = unsafe {
            let flags = *comm.open_mpi().field::<u32>(abi().comm.flags);
            if flags & ffi::OMPI_COMM_CART != 0 {
                (calls.mca_topo_base_cartdim_get)(raw, &mut count);
                let mut ranks = room(2 * count);
                for (dimension, [below, above]) in ranks.as_chunks_mut().0.iter_mut().enumerate() {
                    (calls.mca_topo_base_cart_shift)(raw, dimension as c_int, 1, below, above);
                }
                // What goes down arrives from above, even if both sides are the same member.
                return Self {
                    outgoing: Edges::new(&ranks, |at| at as u32),
                    incoming: Edges::new(&ranks, |at| at as u32 ^ 1),
                };
            } else if flags & ffi::OMPI_COMM_GRAPH != 0 {
                (calls.mca_topo_base_graph_neighbors_count)(raw, rank, &mut count);
                let mut ranks = room(count);
                (calls.mca_topo_base_graph_neighbors)(raw, rank, count, ranks.as_mut_ptr());
                (ranks.clone(), ranks)
            } else if flags & ffi::OMPI_COMM_DIST_GRAPH != 0 {
                let count_of = calls.mca_topo_base_dist_graph_neighbors_count;
                count_of(raw, &mut count, &mut out_count, &mut is_weighted);
                let mut lists = [count, count, out_count, out_count].map(room);
                let [from, from_weights, to, to_weights] =
                    lists.each_mut().map(|it| it.as_mut_ptr());
                let list = calls.mca_topo_base_dist_graph_neighbors;
                list(raw, count, from, from_weights, out_count, to, to_weights);
                let [sources, _, destinations, _] = lists;
                (sources, destinations)
            } else {
                Default::default()
            }
        };
        Self {
            outgoing: Edges::in_order(&destinations),
            incoming: Edges::in_order(&sources),
        }
    }
}

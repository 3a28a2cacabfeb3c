//! Says where one set of bindings keeps the collectives' functions. It is compiled once for each.

use std::mem::offset_of;

use super::ffi::{self, mca_coll_base_comm_coll_t as Table, mca_coll_base_module_t as Module};
use crate::coll::Kind;
use crate::openmpi::abi::interface::{CollLayout, Slot};

macro_rules! slots {
    ($($kind:ident: $($field:ident)*,)*) => {
        &[$((Kind::$kind, [$(Slot {
            in_module: offset_of!(Module, $field),
            in_table: offset_of!(Table, $field),
        }),*])),*]
    };
}

pub const COLL: CollLayout = CollLayout {
    version: match ffi::OMPI_MAJOR_VERSION {
        4 => (2, 0),
        5 => (2, 4),
        _ => (3, 0),
    },
    has_big_counts: ffi::OMPI_MAJOR_VERSION >= 6,
    installs_itself: ffi::OMPI_MAJOR_VERSION >= 6,
    slots: slots! {
        Barrier: coll_barrier coll_ibarrier coll_barrier_init,
        Bcast: coll_bcast coll_ibcast coll_bcast_init,
        Reduce: coll_reduce coll_ireduce coll_reduce_init,
        Allreduce: coll_allreduce coll_iallreduce coll_allreduce_init,
        ReduceScatter: coll_reduce_scatter coll_ireduce_scatter coll_reduce_scatter_init,
        ReduceScatterBlock:
            coll_reduce_scatter_block coll_ireduce_scatter_block coll_reduce_scatter_block_init,
        Scan: coll_scan coll_iscan coll_scan_init,
        Exscan: coll_exscan coll_iexscan coll_exscan_init,
        Gather: coll_gather coll_igather coll_gather_init,
        Gatherv: coll_gatherv coll_igatherv coll_gatherv_init,
        Scatter: coll_scatter coll_iscatter coll_scatter_init,
        Scatterv: coll_scatterv coll_iscatterv coll_scatterv_init,
        Allgather: coll_allgather coll_iallgather coll_allgather_init,
        Allgatherv: coll_allgatherv coll_iallgatherv coll_allgatherv_init,
        Alltoall: coll_alltoall coll_ialltoall coll_alltoall_init,
        Alltoallv: coll_alltoallv coll_ialltoallv coll_alltoallv_init,
        Alltoallw: coll_alltoallw coll_ialltoallw coll_alltoallw_init,
        NeighborAllgather:
            coll_neighbor_allgather coll_ineighbor_allgather coll_neighbor_allgather_init,
        NeighborAllgatherv:
            coll_neighbor_allgatherv coll_ineighbor_allgatherv coll_neighbor_allgatherv_init,
        NeighborAlltoall:
            coll_neighbor_alltoall coll_ineighbor_alltoall coll_neighbor_alltoall_init,
        NeighborAlltoallv:
            coll_neighbor_alltoallv coll_ineighbor_alltoallv coll_neighbor_alltoallv_init,
        NeighborAlltoallw:
            coll_neighbor_alltoallw coll_ineighbor_alltoallw coll_neighbor_alltoallw_init,
    },
};

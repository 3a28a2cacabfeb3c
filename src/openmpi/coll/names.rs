//! The names that MPI gives the collectives.

use crate::coll::{Kind, Lane};

macro_rules! names {
    ($($kind:ident $blocking:ident $nonblocking:ident,)*) => {
        pub fn name(kind: Kind, lane: Lane) -> &'static str {
            match (kind, lane) {
                $(
                    (Kind::$kind, Lane::Blocking) => stringify!($blocking),
                    (Kind::$kind, Lane::Persistent) => concat!(stringify!($blocking), "_init"),
                    (Kind::$kind, _) => stringify!($nonblocking),
                )*
            }
        }
    };
}

names! {
    Barrier MPI_Barrier MPI_Ibarrier,
    Bcast MPI_Bcast MPI_Ibcast,
    Reduce MPI_Reduce MPI_Ireduce,
    Allreduce MPI_Allreduce MPI_Iallreduce,
    ReduceScatter MPI_Reduce_scatter MPI_Ireduce_scatter,
    ReduceScatterBlock MPI_Reduce_scatter_block MPI_Ireduce_scatter_block,
    Scan MPI_Scan MPI_Iscan,
    Exscan MPI_Exscan MPI_Iexscan,
    Gather MPI_Gather MPI_Igather,
    Gatherv MPI_Gatherv MPI_Igatherv,
    Scatter MPI_Scatter MPI_Iscatter,
    Scatterv MPI_Scatterv MPI_Iscatterv,
    Allgather MPI_Allgather MPI_Iallgather,
    Allgatherv MPI_Allgatherv MPI_Iallgatherv,
    Alltoall MPI_Alltoall MPI_Ialltoall,
    Alltoallv MPI_Alltoallv MPI_Ialltoallv,
    Alltoallw MPI_Alltoallw MPI_Ialltoallw,
    NeighborAllgather MPI_Neighbor_allgather MPI_Ineighbor_allgather,
    NeighborAllgatherv MPI_Neighbor_allgatherv MPI_Ineighbor_allgatherv,
    NeighborAlltoall MPI_Neighbor_alltoall MPI_Ineighbor_alltoall,
    NeighborAlltoallv MPI_Neighbor_alltoallv MPI_Ineighbor_alltoallv,
    NeighborAlltoallw MPI_Neighbor_alltoallw MPI_Ineighbor_alltoallw,
}

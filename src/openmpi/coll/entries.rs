//! The entry points: three for each collective, which only gather their arguments.
#![allow(clippy::too_many_arguments, reason = "they are MPI's")]

use std::ffi::{c_int, c_void};
use std::ptr;

use super::arguments::{Arguments, Array, Buffer, Count, Datatype, Shape, Shape::*};
use super::group::Group;
use super::{blocking, requests};
use crate::coll::{Kind, Lane};
use crate::openmpi::abi::SUCCESS;
use crate::openmpi::abi::ffi::{ompi_communicator_t, ompi_op_t, ompi_request_t};

/// A module is Open MPI's object for one communicator, with our group behind it.
#[repr(C)]
pub struct Module {
    /// Room for a `mca_coll_base_module_t`, which later releases lengthen.
    pub base: [usize; 96],
    pub group: Group,
}

type Address = *const c_void;
type Op = *mut ompi_op_t;
type Datatypes = *const Datatype;

const NO_OP: Op = ptr::null_mut();
const NO_ROOT: c_int = -1;
const NO_BUFFER: (Address, Shape) = (ptr::null(), Single(0, ptr::null_mut()));

/// Each row has the arguments of the blocking form, up to the communicator, and then what they
/// mean: the buffer sent, the buffer received, the operation and the root.
macro_rules! entries {
    ($($($kind:ident)|+: $arguments:tt => $meaning:expr;)*) => {
        /// The blocking, nonblocking and persistent entry of a collective.
        pub fn entries(kind: Kind) -> [*const (); 3] {
            match kind {
                $($(Kind::$kind => entries!(@ $kind $arguments $meaning),)+)*
            }
        }
    };
    (@ $kind:ident ($($name:ident: $type:ty),*) $meaning:expr) => {{
        #[inline(always)]
        fn gather($($name: $type),*) -> Arguments {
            let (sent, received, op, root) = $meaning;
            let [sent, received] = [sent, received].map(|(base, shape)| Buffer { base, shape });
            Arguments { kind: Kind::$kind, sent, received, op, root }
        }
        unsafe extern "C" fn blocking($($name: $type,)* _: *mut ompi_communicator_t, module: *const Module) -> c_int {
            // SAFETY: Open MPI passes the communicator's module, and arguments that it has checked.
            unsafe { blocking::block(&(*module).group, &gather($($name),*)) }
        }
        unsafe extern "C" fn nonblocking(
            $($name: $type,)*
            _: *mut ompi_communicator_t,
            request: *mut *mut ompi_request_t,
            module: *const Module,
        ) -> c_int {
            // SAFETY: as above. The request holds the communicator, which holds the module.
            unsafe { *request = requests::create(&(*module).group, &gather($($name),*), Lane::Nonblocking) };
            SUCCESS
        }
        unsafe extern "C" fn persistent(
            $($name: $type,)*
            _: *mut ompi_communicator_t,
            _info: *mut c_void,
            request: *mut *mut ompi_request_t,
            module: *const Module,
        ) -> c_int {
            // SAFETY: as above.
            unsafe { *request = requests::create_persistent(&(*module).group, &gather($($name),*)) };
            SUCCESS
        }
        [blocking as *const (), nonblocking as *const (), persistent as *const ()]
    }};
}

entries! {
    Barrier: () => (NO_BUFFER, NO_BUFFER, NO_OP, NO_ROOT);
    Bcast: (data: Address, count: Count, datatype: Datatype, root: c_int)
        => (NO_BUFFER, (data, Single(count.get(), datatype)), NO_OP, root);
    Reduce: (from: Address, into: Address, count: Count, datatype: Datatype, op: Op, root: c_int)
        => ((from, Single(count.get(), datatype)), (into, Single(count.get(), datatype)), op, root);
    Allreduce | Scan | Exscan:
        (from: Address, into: Address, count: Count, datatype: Datatype, op: Op) => (
            (from, Single(count.get(), datatype)),
            (into, Single(count.get(), datatype)),
            op,
            NO_ROOT,
        );
    ReduceScatter: (from: Address, into: Address, counts: Array, datatype: Datatype, op: Op) => (
        (from, Adjacent(counts.ints(), datatype)),
        (into, Adjacent(counts.ints(), datatype)),
        op,
        NO_ROOT,
    );
    ReduceScatterBlock: (from: Address, into: Address, count: Count, datatype: Datatype, op: Op) => (
        (from, Even(count.get(), datatype)),
        (into, Single(count.get(), datatype)),
        op,
        NO_ROOT,
    );
    Gather: (
        from: Address, sent: Count, sent_type: Datatype,
        into: Address, count: Count, datatype: Datatype, root: c_int
    ) => ((from, Single(sent.get(), sent_type)), (into, Even(count.get(), datatype)), NO_OP, root);
    Gatherv: (
        from: Address, sent: Count, sent_type: Datatype,
        into: Address, counts: Array, places: Array, datatype: Datatype, root: c_int
    ) => (
        (from, Single(sent.get(), sent_type)),
        (into, Varied(counts.ints(), places.ints(), datatype)),
        NO_OP,
        root,
    );
    Scatter: (
        from: Address, sent: Count, sent_type: Datatype,
        into: Address, count: Count, datatype: Datatype, root: c_int
    ) => ((from, Even(sent.get(), sent_type)), (into, Single(count.get(), datatype)), NO_OP, root);
    Scatterv: (
        from: Address, sent: Array, sent_places: Array, sent_type: Datatype,
        into: Address, count: Count, datatype: Datatype, root: c_int
    ) => (
        (from, Varied(sent.ints(), sent_places.ints(), sent_type)),
        (into, Single(count.get(), datatype)),
        NO_OP,
        root,
    );
    Allgather | NeighborAllgather: (
        from: Address, sent: Count, sent_type: Datatype,
        into: Address, count: Count, datatype: Datatype
    ) => (
        (from, Single(sent.get(), sent_type)),
        (into, Even(count.get(), datatype)),
        NO_OP,
        NO_ROOT,
    );
    Allgatherv | NeighborAllgatherv: (
        from: Address, sent: Count, sent_type: Datatype,
        into: Address, counts: Array, places: Array, datatype: Datatype
    ) => (
        (from, Single(sent.get(), sent_type)),
        (into, Varied(counts.ints(), places.ints(), datatype)),
        NO_OP,
        NO_ROOT,
    );
    Alltoall | NeighborAlltoall: (
        from: Address, sent: Count, sent_type: Datatype,
        into: Address, count: Count, datatype: Datatype
    ) => ((from, Even(sent.get(), sent_type)), (into, Even(count.get(), datatype)), NO_OP, NO_ROOT);
    Alltoallv | NeighborAlltoallv: (
        from: Address, sent: Array, sent_places: Array, sent_type: Datatype,
        into: Address, counts: Array, places: Array, datatype: Datatype
    ) => (
        (from, Varied(sent.ints(), sent_places.ints(), sent_type)),
        (into, Varied(counts.ints(), places.ints(), datatype)),
        NO_OP,
        NO_ROOT,
    );
    Alltoallw: (
        from: Address, sent: Array, sent_places: Array, sent_types: Datatypes,
        into: Address, counts: Array, places: Array, datatypes: Datatypes
    ) => (
        (from, Typed(sent.ints(), sent_places.ints(), sent_types)),
        (into, Typed(counts.ints(), places.ints(), datatypes)),
        NO_OP,
        NO_ROOT,
    );
    NeighborAlltoallw: (
        from: Address, sent: Array, sent_places: Array, sent_types: Datatypes,
        into: Address, counts: Array, places: Array, datatypes: Datatypes
    ) => (
        (from, Typed(sent.ints(), sent_places.addresses(), sent_types)),
        (into, Typed(counts.ints(), places.addresses(), datatypes)),
        NO_OP,
        NO_ROOT,
    );
}

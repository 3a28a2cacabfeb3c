//! Makes the `Abi` of one set of bindings. It is compiled once for each.

use std::ffi::{c_int, c_void};
use std::mem::offset_of;

use super::ffi::{self, mca_pml_base_module_t as Pml, ompi_communicator_t as Comm};
use super::series;
use crate::openmpi::abi::interface::{Abi, CommOffsets, Convertor};
use crate::openmpi::abi::symbols;

/// Lists the offsets of some structures' fields, and then some other numbers.
macro_rules! numbers {
    ($($type:ident { $($($field:ident).+),* })* ; $($number:expr),* $(,)?) => {
        &[$($(offset_of!(ffi::$type, $($field).+) as isize,)*)* $($number as isize),*]
    };
}

pub const ABI: Abi = Abi {
    series: [ffi::OMPI_MAJOR_VERSION, ffi::OMPI_MINOR_VERSION],
    common: numbers! {
        opal_object_t { obj_class, obj_reference_count }
        opal_list_t { opal_list_sentinel.opal_list_next, opal_list_length }
        opal_pointer_array_t { size, number_free }
        mca_base_framework_t { framework_selection, framework_components }
        mca_base_component_list_item_t { cli_component }
        mca_base_pvar_t { ctx }
        ompi_hook_base_component_t { hookm_mpi_init_bottom }
        ompi_osc_base_component_t { osc_query, osc_select }
        mca_coll_base_module_t { coll_module_enable }
        ompi_op_t { op_type, o_flags, o_name }
        ompi_proc_t { super_.proc_name }
        ompi_group_t { grp_proc_count, grp_proc_pointers, grp_flags, grp_parent_group_ptr }
        ompi_request_t {
            req_type, req_status, req_complete, req_state, req_persistent, req_f_to_c_index,
            req_start, req_free, req_cancel, req_complete_cb, req_mpi_object
        }
        ompi_wait_sync_t { count, status, condition, lock, signaling }
        ompi_message_t { m_f_to_c_index, comm, req_ptr, peer, count }
        opal_datatype_t { flags, size, true_lb, true_ub, lb, ub, opt_desc.used, opt_desc.desc }
        opal_datatype_t { name, desc.used, desc.desc }
        ompi_datatype_t { args, pml_data, name }
        ddt_elem_desc { count, blocklen, extent, disp }
        ddt_loop_desc { loops, extent };
        size_of::<ffi::ompi_request_t>(),
        size_of::<ffi::ompi_message_t>(),
        size_of::<ffi::dt_elem_desc>(),
        size_of::<ffi::mca_mtl_base_module_t>(),
        offset_of!(Pml, pml_mrecv) - offset_of!(Pml, pml_irecv_init),
        ffi::OPAL_DATATYPE_FLAG_CONTIGUOUS,
        ffi::OPAL_DATATYPE_FLAG_NO_GAPS,
        ffi::OMPI_COMM_INTER,
        ffi::OMPI_COMM_INTRINSIC,
        ffi::OMPI_COMM_CART | ffi::OMPI_COMM_GRAPH << 8 | ffi::OMPI_COMM_DIST_GRAPH << 16,
        ffi::OMPI_OP_FLAGS_INTRINSIC | ffi::OMPI_OP_FLAGS_COMMUTE << 16,
        ffi::OMPI_OP_MINLOC,
        ffi::OMPI_GROUP_DENSE,
        ffi::OMPI_REQUEST_COMM,
        ffi::MCA_BASE_VAR_TYPE_STRING,
        ffi::MCA_BASE_VAR_TYPE_UNSIGNED_LONG_LONG,
        ffi::OMPI_MPI_STATE_FINALIZE_COMPLETED,
    },
    classes: &[
        (c"opal_object_t_class", size_of::<ffi::opal_object_t>()),
        (
            c"opal_pointer_array_t_class",
            size_of::<ffi::opal_pointer_array_t>(),
        ),
        (c"ompi_group_t_class", size_of::<ffi::ompi_group_t>()),
        (c"ompi_request_t_class", size_of::<ffi::ompi_request_t>()),
        (c"ompi_message_t_class", size_of::<ffi::ompi_message_t>()),
        (c"ompi_datatype_t_class", size_of::<ffi::ompi_datatype_t>()),
    ],
    comm: CommOffsets {
        len: size_of::<Comm>(),
        my_rank: offset_of!(Comm, c_my_rank),
        flags: offset_of!(Comm, c_flags),
        local_group: offset_of!(Comm, c_local_group),
        remote_group: offset_of!(Comm, c_remote_group),
        keyhash: offset_of!(Comm, c_keyhash),
        topo: offset_of!(Comm, c_topo),
        error_handler: offset_of!(Comm, error_handler),
        errhandler_type: offset_of!(Comm, errhandler_type),
        pml_comm: offset_of!(Comm, c_pml_comm),
        coll: offset_of!(Comm, c_coll),
    },
    convertor_len: size_of::<ffi::opal_convertor_t>(),
    pml_entries: offset_of!(Pml, pml_irecv_init),
    first_nonblocking_tag: ffi::MCA_COLL_BASE_TAG_NONBLOCKING_BASE as c_int,
    peer_failed: series::PEER_FAILED,
    mtl_flags: series::MTL_FLAGS,
    world_handles_collective_errors: ffi::OMPI_MAJOR_VERSION < 5,
    has_sessions: ffi::OMPI_MAJOR_VERSION >= 5,
    attaches_to_communicators: ffi::OMPI_MAJOR_VERSION >= 6,
    coll: super::coll_table::COLL,
    context: series::context,
    comm_name: series::comm_name,
    convertor,
    local_ranks,
    publish: series::publish,
    local_peers: series::local_peers,
    fetch: series::fetch,
    fetch_from_parent: series::fetch_from_parent,
    credential: series::credential,
    start_btls: series::start_btls,
    stop_btls: series::stop_btls,
    devices: series::devices,
};

unsafe fn convertor(convertor: *const c_void) -> Convertor {
    // SAFETY: pml/cm has passed it, and its memory is a whole convertor's.
    let convertor = unsafe { &*convertor.cast::<ffi::opal_convertor_t>() };
    Convertor {
        len: convertor.local_size,
        base: convertor.pBaseBuf,
        count: convertor.count,
        datatype: convertor.pDesc.cast(),
        is_prepared_to_send: convertor.flags & ffi::CONVERTOR_SEND != 0,
    }
}

fn local_ranks() -> (u32, u32) {
    let info = symbols::loaded()
        .opal_process_info
        .cast::<ffi::opal_process_info_t>();
    // SAFETY: the variable has this type, and these figures are in place before any MTL starts.
    let (rank, peers) = unsafe { ((*info).my_local_rank, (*info).num_local_peers) };
    (i64::from(rank) as u32, i64::from(peers) as u32 + 1)
}

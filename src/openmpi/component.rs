//! Checks that this layout is the running Open MPI's, and offers the MTL module.

use std::ffi::c_int;

use super::ffi::{self, mca_base_module_2_0_0_t, mca_mtl_base_module_t};
use super::{SUCCESS, adapter, comm, lifecycle, series, variables};
use crate::openmpi::log;

/// Above every stock layer, so that a site which installs the plugin gets it by default.
const PRIORITY: c_int = 100;

static mut MODULE: mca_mtl_base_module_t = mca_mtl_base_module_t {
    mtl_max_contextid: comm::FROM_GROUP as c_int - 1,
    mtl_max_tag: c_int::MAX,
    mtl_request_size: 0,
    // Knowing every peer from the start lets us refuse strangers, and report a missing route early.
    mtl_flags: ffi::MCA_MTL_BASE_FLAG_REQUIRE_WORLD | series::MTL_FLAGS,
    mtl_add_procs: Some(lifecycle::add_procs),
    mtl_del_procs: Some(lifecycle::del_procs),
    mtl_finalize: Some(lifecycle::finalize),
    mtl_send: Some(adapter::send),
    mtl_isend: Some(adapter::isend),
    mtl_irecv: Some(adapter::irecv),
    mtl_iprobe: Some(adapter::iprobe),
    mtl_imrecv: Some(adapter::imrecv),
    mtl_improbe: Some(adapter::improbe),
    mtl_cancel: Some(adapter::cancel),
    mtl_add_comm: Some(lifecycle::add_comm),
    mtl_del_comm: Some(lifecycle::del_comm),
};

/// Whether the classes that we read have the sizes that the bindings give them.
pub fn fits() -> bool {
    // SAFETY: a class's record is alike in every build, and its size never changes. `MPI_INT` is
    // static, and is read only once the size of its class agrees.
    unsafe {
        ffi::opal_object_t_class.cls_sizeof == size_of::<ffi::opal_object_t>()
            && ffi::ompi_communicator_t_class.cls_sizeof == size_of::<ffi::ompi_communicator_t>()
            && ffi::ompi_group_t_class.cls_sizeof == size_of::<ffi::ompi_group_t>()
            && ffi::ompi_request_t_class.cls_sizeof == size_of::<ffi::ompi_request_t>()
            && ffi::ompi_message_t_class.cls_sizeof == size_of::<ffi::ompi_message_t>()
            && ffi::ompi_datatype_t_class.cls_sizeof == size_of::<ffi::ompi_datatype_t>()
            && ffi::opal_pointer_array_t_class.cls_sizeof == size_of::<ffi::opal_pointer_array_t>()
            // A build with CUDA adds fields at the end, which we do not read.
            && ffi::opal_convertor_t_class.cls_sizeof >= size_of::<ffi::opal_convertor_t>()
            && ffi::ompi_mpi_int.dt.super_.size == size_of::<c_int>()
    }
}

/// Tools call this without ever opening the component, so it starts nothing.
///
/// # Safety
/// The component must be ours, and `fits` be true.
pub unsafe fn register(component: *mut ffi::mca_mtl_base_component_2_0_0_t) {
    /// 5.0 passes a third argument, which concerns only Open MPI's own packing.
    type Init = extern "C" fn(bool, bool) -> *mut mca_mtl_base_module_t;
    // SAFETY: the component is ours to fill in. C lets a function ignore its last arguments.
    unsafe {
        let header = &mut (*component).mtl_version;
        header.mca_project_major_version = ffi::OMPI_MAJOR_VERSION as c_int;
        header.mca_project_minor_version = ffi::OMPI_MINOR_VERSION as c_int;
        header.mca_query_component = Some(query);
        (&raw mut (*component).mtl_init).cast::<Init>().write(init);
        variables::register(&raw const (*component).mtl_version);
    }
}

unsafe extern "C" fn query(
    module: *mut *mut mca_base_module_2_0_0_t,
    priority: *mut c_int,
) -> c_int {
    // SAFETY: both are the caller's places for these results.
    unsafe { (*module, *priority) = ((&raw mut MODULE).cast(), PRIORITY) };
    SUCCESS
}

extern "C" fn init(_: bool, is_multiple: bool) -> *mut mca_mtl_base_module_t {
    if let Err(error) = lifecycle::start(is_multiple) {
        log::print(&error);
        // Declining would let this rank alone carry on with another layer, or bury the cause.
        // SAFETY: flushing all streams and leaving have no conditions.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(1);
        }
    }
    &raw mut MODULE
}

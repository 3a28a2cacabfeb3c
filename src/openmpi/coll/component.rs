//! Puts the component before Open MPI, and picks the communicators that get a module.

use std::ffi::{CStr, c_int};
use std::ptr;

use super::comm::Comm;
use super::ffi::{self, mca_coll_base_component_t, mca_coll_base_module_t, ompi_communicator_t};
use super::lock::lock;
use super::module::Module;
use super::{SUCCESS, calls, object, series};
use crate::coll::Shape;
use crate::openmpi::symbols::c_array;

/// Above `tuned` and `han`, and below `sync` and `cuda`, which wrap whatever lies beneath them.
const PRIORITY: c_int = 45;

// SAFETY: all zeroes are valid for this C structure, and mean "none" in each field.
static mut COMPONENT: mca_coll_base_component_t = unsafe { std::mem::zeroed() };

/// Adds the component to those that Open MPI has found, unless the user's `coll` list leaves it
/// out, and returns whether it did. Having no file of its own, it cannot be missing on some hosts.
///
/// # Safety
/// Call it only from the MTL's `init`. The framework is then open, and has yet to ask its
/// components whether they can run.
pub unsafe fn offer() -> bool {
    let (framework, component) = (&raw mut ffi::ompi_coll_base_framework, &raw mut COMPONENT);
    // SAFETY: no other thread uses the framework or our component during start-up. The selection
    // is null or terminated, the list is circular, and the framework frees its items.
    unsafe {
        let selection = (*framework).framework_selection.as_ref();
        let selection = selection.map(|text| CStr::from_ptr(text).to_string_lossy());
        let list = &raw mut (*framework).framework_components;
        let is_open = (*list).opal_list_length > 0;
        if !is_open || !is_selected(&selection.unwrap_or_default()) || !Module::fits() {
            return false;
        }
        let header = &mut (*component).collm_version;
        header.mca_major_version = ffi::MCA_BASE_VERSION_MAJOR as c_int;
        header.mca_minor_version = ffi::MCA_BASE_VERSION_MINOR as c_int;
        (header.mca_project_name, header.mca_type_name) = (c_array("ompi"), c_array("coll"));
        (header.mca_type_major_version, header.mca_type_minor_version) = series::COLL_VERSION;
        header.mca_component_name = c_array("tagmq");
        (*component).collm_init_query = Some(init_query);
        (*component).collm_comm_query = Some(comm_query);

        let class = &raw mut ffi::mca_base_component_list_item_t_class;
        let item = object::create(class).cast::<ffi::mca_base_component_list_item_t>();
        (*item).cli_component = component.cast();
        let (item, end) = (&raw mut (*item).super_, &raw mut (*list).opal_list_sentinel);
        ((*item).opal_list_prev, (*item).opal_list_next) = ((*end).opal_list_prev, end);
        (*(*end).opal_list_prev).opal_list_next = item;
        (*end).opal_list_prev = item;
        (*list).opal_list_length += 1;
    }
    true
}

/// Open MPI refuses a list that asks for a component with no file, so only exclusions admit us.
fn is_selected(selection: &str) -> bool {
    match selection.strip_prefix('^') {
        Some(excluded) => excluded.split(',').all(|name| name != "tagmq"),
        None => selection.is_empty(),
    }
}

/// Another PML may have been preferred after our MTL started.
extern "C" fn init_query(_: bool, _: bool) -> c_int {
    match lock().is_open() {
        true => SUCCESS,
        false => ffi::OPAL_ERR_NOT_AVAILABLE,
    }
}

/// It may run inside progress, for `MPI_Comm_idup`, so it does not communicate.
unsafe extern "C" fn comm_query(
    comm: *mut ompi_communicator_t,
    priority: *mut c_int,
) -> *mut mca_coll_base_module_t {
    // SAFETY: Open MPI has added the communicator to the MTL, and frees its modules before it.
    let comm = unsafe { Comm::new(comm) };
    if comm.is_inter() || !(2..=Shape::REAL.most_members()).contains(&comm.size()) {
        return ptr::null_mut();
    }
    let plugin = lock();
    if !comm
        .peers()
        .all(|peer| plugin.has_coll_here.contains(&peer))
    {
        return ptr::null_mut();
    }
    drop(plugin);
    let module = Module::create();
    // SAFETY: the module is new, and Open MPI gave us the place for the priority.
    unsafe {
        (*module).coll_allgather = Some(calls::allgather);
        (*module).coll_allreduce = Some(calls::allreduce);
        (*module).coll_alltoall = Some(calls::alltoall);
        (*module).coll_barrier = Some(calls::barrier);
        (*module).coll_bcast = Some(calls::bcast);
        (*module).coll_reduce = Some(calls::reduce);
        *priority = PRIORITY;
    }
    module
}

//! Puts the component before Open MPI, and picks the communicators that get a module.

use std::ffi::c_int;
use std::ptr;

use super::calls;
use super::module::Module;
use crate::coll::Shape;
use crate::openmpi::abi::ffi::{
    self, mca_coll_base_component_t, mca_coll_base_module_t, ompi_communicator_t,
};
use crate::openmpi::abi::{SUCCESS, abi, symbols};
use crate::openmpi::lock::{self, lock};
use crate::openmpi::objects::comm::Comm;
use crate::openmpi::objects::framework::{self, Framework};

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
    let component = &raw mut COMPONENT;
    // SAFETY: no other thread uses the framework or our component during start-up.
    unsafe {
        let framework = Framework::new(symbols().ompi_coll_base_framework);
        let is_open = !framework.components().is_empty();
        if !is_open || !framework.admits("tagmq") || !Module::fits() {
            return false;
        }
        (*component).collm_version = framework::header("coll", abi().coll_version);
        (*component).collm_init_query = Some(init_query);
        (*component).collm_comm_query = Some(comm_query);
        framework.add(component.cast());
    }
    true
}

/// Another PML may have been preferred after our MTL started.
extern "C" fn init_query(_: bool, _: bool) -> c_int {
    match lock::lock_if_open().is_some() {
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
        .iter()
        .all(|peer| plugin.has_coll_here.contains(peer))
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

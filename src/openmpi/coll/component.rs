//! Puts the component before Open MPI, and picks the communicators that get a module.

use std::ffi::c_int;
use std::ptr;

use super::agreement;
use super::entries::{Module, entries};
use super::operation;
use super::record::Record;
use crate::coll::Kind;
use crate::openmpi::abi::ffi::{
    self, mca_coll_base_component_t, mca_coll_base_module_t, ompi_communicator_t, opal_object_t,
};
use crate::openmpi::abi::{SUCCESS, Slot, abi, symbols};
use crate::openmpi::lock::{self, lock};
use crate::openmpi::objects::comm::{Comm, RawComm};
use crate::openmpi::objects::framework::{self, Framework};
use crate::openmpi::objects::object;

/// Above `tuned` and `han`, and below `sync` and `cuda`, which wrap whatever lies beneath them.
const PRIORITY: c_int = 45;

// SAFETY: all zeroes are valid for this C structure, and mean "none" in each field.
static mut COMPONENT: mca_coll_base_component_t = unsafe { std::mem::zeroed() };

static mut MODULE_CLASS: ffi::opal_class_t = ffi::opal_class_t {
    cls_name: c"mca_coll_tagmq_module_t".as_ptr(),
    cls_destruct: Some(destruct),
    cls_sizeof: size_of::<Module>(),
    // SAFETY: all zeroes are valid for this C structure, and Open MPI fills in the rest.
    ..unsafe { std::mem::zeroed() }
};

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
        let base = symbols().mca_coll_base_module_t_class;
        let fits = (*base).cls_sizeof <= std::mem::offset_of!(Module, group) && Record::fits();
        if !is_open || !framework.admits("tagmq") || !fits {
            return false;
        }
        MODULE_CLASS.cls_parent = base;
        operation::find_datatypes();
        agreement::find_bindings();
        (*component).collm_version = framework::header("coll", abi().coll.version);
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
    let plugin = &mut *lock();
    let group = (!comm.is_inter()).then(|| plugin.coll.make_group(&plugin.worker, comm));
    let Some(Some(group)) = group else {
        return ptr::null_mut();
    };
    // SAFETY: the class is that of a `Module`, whose base its parent constructs. The destructor
    // removes the group, and Open MPI gave us the place for the priority.
    unsafe {
        let module = object::create(&raw mut MODULE_CLASS).cast::<Module>();
        (&raw mut (*module).group).write(group);
        plugin.coll.add_group(&(*module).group);
        let base = module.cast::<mca_coll_base_module_t>();
        (*base).coll_module_enable = Some(enable);
        for (slot, entry) in slots() {
            base.byte_add(slot.in_module)
                .cast::<*const ()>()
                .write(entry);
        }
        *priority = PRIORITY;
        base
    }
}

fn slots() -> impl Iterator<Item = (Slot, *const ())> {
    (abi().coll.slots.iter()).flat_map(|&(kind, slots)| {
        let mut functions = entries(kind);
        if kind == Kind::Allreduce {
            functions[1] = agreement::entry as *const ();
        }
        slots.into_iter().zip(functions)
    })
}

/// Before 6.0, Open MPI copies the module's functions to the communicator's table once this is over.
unsafe extern "C" fn enable(
    module: *mut mca_coll_base_module_t,
    comm: *mut ompi_communicator_t,
) -> c_int {
    // SAFETY: the communicator is alive and has its table, where each function has its module next.
    unsafe {
        let table = *RawComm::new(comm).field::<*mut [*const (); 2]>(abi().comm.coll);
        for (slot, entry) in slots().take_while(|_| abi().coll.installs_itself) {
            table
                .byte_add(slot.in_table)
                .write([entry, module.cast_const().cast()]);
        }
    }
    SUCCESS
}

unsafe extern "C" fn destruct(module: *mut opal_object_t) {
    // The group shares counts of references with others, and those belong to the lock.
    let mut state = lock::lock_state();
    // SAFETY: this is the last use of the module.
    unsafe {
        let group = &raw mut (*module.cast::<Module>()).group;
        if let Some(plugin) = &mut state.plugin {
            plugin.coll.remove_group(&*group);
        }
        ptr::drop_in_place(group);
    }
}

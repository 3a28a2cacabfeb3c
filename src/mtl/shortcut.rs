//! Takes contiguous sends before pml/cm does.
//!
//! pml/cm builds a convertor for every send, and a pooled request for every nonblocking one,
//! which for a small message costs more than delivering it. So two entries of Open MPI's table of
//! PML functions are pointed here, and whatever does not qualify goes on to pml/cm unchanged.

use std::ffi::{CStr, c_int, c_void};

use super::buffer::Buffer;
use super::ffi::{
    self, mca_pml_base_module_isend_fn_t, mca_pml_base_module_send_fn_t,
    mca_pml_base_send_mode_t as SendMode, ompi_communicator_t as Comm, ompi_datatype_t,
    ompi_request_t,
};
use super::lock::lock;
use super::{SUCCESS, envelope, peers, sending};

/// pml/cm's own two functions. Written only while MPI starts or ends, when nobody sends.
static mut DISPLACED: (
    mca_pml_base_module_send_fn_t,
    mca_pml_base_module_isend_fn_t,
) = (None, None);

/// Does nothing if something else, such as monitoring, expects to see every send.
///
/// # Safety
/// The PML must have been chosen. The first call must come while MPI starts.
pub unsafe fn install() {
    // SAFETY: by the caller's promise, nobody else is using the table when we change it.
    unsafe {
        if matches!(DISPLACED, (None, _)) && is_plain_cm() && is_all_host_memory() {
            DISPLACED = (ffi::mca_pml.pml_send, ffi::mca_pml.pml_isend);
            ffi::mca_pml.pml_send = Some(send);
            ffi::mca_pml.pml_isend = Some(isend);
        }
    }
}

/// # Safety
/// MPI must be ending.
pub unsafe fn remove() {
    // SAFETY: nobody sends any more.
    unsafe {
        if matches!(DISPLACED, (Some(_), _)) {
            (ffi::mca_pml.pml_send, ffi::mca_pml.pml_isend) = DISPLACED;
            DISPLACED = (None, None);
        }
    }
}

/// A layer that wraps pml/cm replaces its functions, or renames it.
unsafe fn is_plain_cm() -> bool {
    // SAFETY: both are in place once the PML is chosen, and the name is terminated.
    unsafe {
        let name = &raw const ffi::mca_pml_base_selected_component
            .pmlm_version
            .mca_component_name;
        let add_procs = ffi::mca_pml
            .pml_add_procs
            .map(|function| function as *mut c_void);
        CStr::from_ptr(name.cast()) == c"cm" && add_procs == Some(symbol(c"mca_pml_cm_add_procs"))
    }
}

/// Only a convertor can tell that a buffer lies in a device, or needs its bytes swapped.
fn is_all_host_memory() -> bool {
    // This exists from 5.0 on, and begins as every component does.
    let accelerator =
        symbol(c"opal_accelerator_base_selected_component").cast::<ffi::mca_base_component_t>();
    // SAFETY: it is null or that component, whose name is terminated.
    let name = unsafe {
        accelerator
            .as_ref()
            .map(|chosen| CStr::from_ptr(chosen.mca_component_name.as_ptr()))
    };
    let has_none = if cfg!(ompi5) {
        name == Some(c"null")
    } else {
        ffi::OPAL_CUDA_SUPPORT == 0
    };
    has_none && ffi::OPAL_ENABLE_HETEROGENEOUS_SUPPORT == 0
}

fn symbol(name: &CStr) -> *mut c_void {
    // SAFETY: the name is terminated.
    unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }
}

unsafe extern "C" fn send(
    start: *const c_void,
    count: usize,
    datatype: *mut ompi_datatype_t,
    rank: c_int,
    tag: c_int,
    mode: SendMode,
    comm: *mut Comm,
) -> c_int {
    // SAFETY: Open MPI vouches for all of them, and `install` saved pml/cm's function.
    unsafe {
        match Buffer::contiguous(start, count, &(*datatype).super_) {
            Some(buffer) if mode != ffi::MCA_PML_BASE_SEND_BUFFERED => {
                sending::send_buffer(comm, rank, tag, buffer, mode)
            }
            _ => DISPLACED.0.unwrap_unchecked()(start, count, datatype, rank, tag, mode, comm),
        }
    }
}

/// A send that is already over gets the shared, finished request, as under Open MPI's own layer.
unsafe extern "C" fn isend(
    start: *const c_void,
    count: usize,
    datatype: *mut ompi_datatype_t,
    rank: c_int,
    tag: c_int,
    mode: SendMode,
    comm: *mut Comm,
    request: *mut *mut ompi_request_t,
) -> c_int {
    // SAFETY: Open MPI vouches for all of them, and `install` saved pml/cm's function.
    unsafe {
        if mode == ffi::MCA_PML_BASE_SEND_STANDARD
            && let Some(buffer) = Buffer::contiguous(start, count, &(*datatype).super_)
            && let Some(bytes) = buffer.bytes()
            && let Some(peer) = peers::connected(comm, rank)
            && lock()
                .node
                .express_locally(peer, envelope::key(&*comm, tag), bytes)
        {
            *request = &raw mut ffi::ompi_request_empty;
            return SUCCESS;
        }
        DISPLACED.1.unwrap_unchecked()(start, count, datatype, rank, tag, mode, comm, request)
    }
}

//! Takes contiguous messages before pml/cm does.
//!
//! pml/cm builds a convertor for every message, and a pooled request for every nonblocking one,
//! which for a small message costs more than delivering it. So five entries of Open MPI's table
//! of PML functions are pointed here, and whatever does not qualify goes on to pml/cm unchanged.

use std::ffi::{CStr, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::buffer::Buffer;
use super::ffi::{
    self, mca_mtl_request_t, mca_pml_base_send_mode_t as SendMode, ompi_communicator_t as Comm,
    ompi_datatype_t, ompi_request_t, ompi_status_public_t as Status,
};
use super::live::{Live, Request};
use super::lock::lock;
use super::{SUCCESS, buffered, entries, peers, sending};

/// A blocking receive polls by itself at first, as that loop is shorter than Open MPI's. It runs
/// Open MPI's progress after each round, and in the end waits as usual, which lets threads sleep.
const ROUNDS: u32 = 64;
const POLLS_PER_ROUND: u32 = 32;

struct Entries {
    send: ffi::mca_pml_base_module_send_fn_t,
    isend: ffi::mca_pml_base_module_isend_fn_t,
    isend_init: ffi::mca_pml_base_module_isend_init_fn_t,
    recv: ffi::mca_pml_base_module_recv_fn_t,
    irecv: ffi::mca_pml_base_module_irecv_fn_t,
}

/// Whichever five are not in the table: ours, or pml/cm's while ours are installed.
static mut SPARE: Entries = Entries {
    send: Some(send),
    isend: Some(isend),
    isend_init: Some(isend_init),
    recv: Some(recv),
    irecv: Some(irecv),
};
static mut IS_INSTALLED: bool = false;

/// Does nothing if something else, such as monitoring, expects to see every message.
///
/// # Safety
/// MPI must be starting, and have chosen its PML.
pub unsafe fn install() {
    // SAFETY: by the caller's promise, nobody else is using the table when we change it.
    unsafe {
        if is_plain_cm() && is_all_host_memory() {
            exchange();
        }
    }
}

/// # Safety
/// MPI must be ending.
pub unsafe fn remove() {
    // SAFETY: nobody uses the table any more.
    unsafe {
        if IS_INSTALLED {
            exchange();
        }
    }
}

unsafe fn exchange() {
    // SAFETY: our callers have the table to themselves.
    unsafe {
        ptr::swap(&raw mut SPARE.send, &raw mut ffi::mca_pml.pml_send);
        ptr::swap(&raw mut SPARE.isend, &raw mut ffi::mca_pml.pml_isend);
        ptr::swap(
            &raw mut SPARE.isend_init,
            &raw mut ffi::mca_pml.pml_isend_init,
        );
        ptr::swap(&raw mut SPARE.recv, &raw mut ffi::mca_pml.pml_recv);
        ptr::swap(&raw mut SPARE.irecv, &raw mut ffi::mca_pml.pml_irecv);
        IS_INSTALLED = !IS_INSTALLED;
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
            _ => SPARE.send.unwrap_unchecked()(start, count, datatype, rank, tag, mode, comm),
        }
    }
}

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
        if mode != ffi::MCA_PML_BASE_SEND_BUFFERED
            && let Some(buffer) = Buffer::contiguous(start, count, &(*datatype).super_)
            && let Some(peer) = peers::connected(comm, rank)
        {
            *request = sending::start_light(comm, peer, tag, buffer, mode);
            return SUCCESS;
        }
        SPARE.isend.unwrap_unchecked()(start, count, datatype, rank, tag, mode, comm, request)
    }
}

unsafe extern "C" fn isend_init(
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
        if mode != ffi::MCA_PML_BASE_SEND_BUFFERED {
            let theirs = SPARE.isend_init.unwrap_unchecked();
            return theirs(start, count, datatype, rank, tag, mode, comm, request);
        }
        let message = buffered::Message {
            start,
            count,
            datatype,
            rank,
            tag,
        };
        *request = buffered::make(comm, message);
    }
    SUCCESS
}

unsafe extern "C" fn irecv(
    start: *mut c_void,
    count: usize,
    datatype: *mut ompi_datatype_t,
    source: c_int,
    tag: c_int,
    comm: *mut Comm,
    handle: *mut *mut ompi_request_t,
) -> c_int {
    // SAFETY: Open MPI vouches for all of them, and `install` saved pml/cm's function.
    unsafe {
        let Some(buffer) = Buffer::contiguous(start, count, &(*datatype).super_) else {
            return SPARE.irecv.unwrap_unchecked()(
                start, count, datatype, source, tag, comm, handle,
            );
        };
        let mut plugin = lock();
        let (owner, request) = plugin.lights.start(comm);
        *handle = owner;
        entries::post(plugin, comm, source, tag, buffer, request);
    }
    SUCCESS
}

unsafe extern "C" fn recv(
    start: *mut c_void,
    count: usize,
    datatype: *mut ompi_datatype_t,
    source: c_int,
    tag: c_int,
    comm: *mut Comm,
    status: *mut Status,
) -> c_int {
    let (mut owner, mut request) = (
        MaybeUninit::<ompi_request_t>::uninit(),
        MaybeUninit::<Request>::uninit(),
    );
    let (owner, request) = (
        owner.as_mut_ptr(),
        request.as_mut_ptr().cast::<mca_mtl_request_t>(),
    );
    // SAFETY: Open MPI vouches for the arguments, and `install` saved pml/cm's function. As in
    // pml/cm, the request has only the fields that completing and waiting use, and outlives both.
    unsafe {
        let Some(buffer) = Buffer::contiguous(start, count, &(*datatype).super_) else {
            return SPARE.recv.unwrap_unchecked()(
                start, count, datatype, source, tag, comm, status,
            );
        };
        ((*owner).req_complete, (*owner).req_complete_cb) = (ptr::null_mut(), None);
        (*request).ompi_req = owner;
        (*request).completion_callback = Some(ffi::tagmq_request_complete);
        entries::post(lock(), comm, source, tag, buffer, Live::of_ours(request));
        wait(owner);
        let result = &(*owner).req_status;
        if !status.is_null() {
            ((*status).MPI_SOURCE, (*status).MPI_TAG) = (result.MPI_SOURCE, result.MPI_TAG);
            ((*status)._ucount, (*status)._cancelled) = (result._ucount, 0);
        }
        result.MPI_ERROR
    }
}

/// # Safety
/// The request must be alive, and nobody else waiting for it. No guard may be held.
#[inline(always)]
unsafe fn wait(request: *mut ompi_request_t) {
    // SAFETY: the caller vouches for all that. Open MPI too treats this field as an atomic.
    unsafe {
        let state = AtomicPtr::from_ptr(&raw mut (*request).req_complete);
        for _ in 0..ROUNDS {
            for _ in 0..POLLS_PER_ROUND {
                if !state.load(Ordering::Acquire).is_null() {
                    return;
                }
                entries::progress();
            }
            ffi::opal_progress();
        }
        ffi::tagmq_request_wait(request);
    }
}

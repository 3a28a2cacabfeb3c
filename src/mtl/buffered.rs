//! Requests of MPI_Bsend_init, for which each start is simply an MPI_Bsend.
//!
//! When restarted, pml/cm's own send their first data again, or read past the buffer if that is
//! still in flight.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use super::SUCCESS;
use super::ffi::{self, ompi_communicator_t, ompi_datatype_t, ompi_request_t};

#[derive(Clone, Copy)]
pub struct Message {
    pub start: *const c_void,
    pub count: usize,
    pub datatype: *mut ompi_datatype_t,
    pub rank: c_int,
    pub tag: c_int,
}

#[repr(C)]
struct Buffered {
    owner: MaybeUninit<ompi_request_t>,
    message: Message,
}

/// # Safety
/// The communicator and the datatype must be alive. The request keeps them so.
pub unsafe fn make(comm: *mut ompi_communicator_t, message: Message) -> *mut ompi_request_t {
    let owner = MaybeUninit::zeroed();
    let owner = Box::into_raw(Box::new(Buffered { owner, message })).cast::<ompi_request_t>();
    // SAFETY: the request is new, and the caller vouches for the rest.
    unsafe {
        ffi::tagmq_request_construct(owner);
        ffi::tagmq_request_start(owner, comm);
        ffi::tagmq_retain(message.datatype.cast());
        let request = &mut *owner;
        request.req_type = ffi::OMPI_REQUEST_PML;
        (request.req_persistent, request.req_state) = (true, ffi::OMPI_REQUEST_INACTIVE);
        // It never has anything to wait for.
        request.req_complete = ffi::ompi_request_empty.req_complete;
        request.req_start = Some(start);
        request.req_cancel = Some(cancel);
        request.req_free = Some(free);
    }
    owner
}

unsafe extern "C" fn start(count: usize, requests: *mut *mut ompi_request_t) -> c_int {
    for index in 0..count {
        // SAFETY: Open MPI passes only requests that have this function, and the program vouches
        // for their buffers.
        unsafe {
            let owner = *requests.add(index);
            let message = (*owner.cast::<Buffered>()).message;
            let result = ffi::mca_pml.pml_send.unwrap_unchecked()(
                message.start,
                message.count,
                message.datatype,
                message.rank,
                message.tag,
                ffi::MCA_PML_BASE_SEND_BUFFERED,
                (*owner).req_mpi_object.comm,
            );
            if result != SUCCESS {
                return result;
            }
            (*owner).req_state = ffi::OMPI_REQUEST_ACTIVE;
        }
    }
    SUCCESS
}

/// It is always too late.
extern "C" fn cancel(_: *mut ompi_request_t, _flag: c_int) -> c_int {
    SUCCESS
}

unsafe extern "C" fn free(handle: *mut *mut ompi_request_t) -> c_int {
    // SAFETY: Open MPI frees a request once, and calls this only for one that `make` boxed.
    unsafe {
        let owner = handle.replace((&raw mut ffi::ompi_request_null).cast());
        ffi::tagmq_request_end(owner);
        let request = Box::from_raw(owner.cast::<Buffered>());
        ffi::tagmq_release(request.message.datatype.cast());
    }
    SUCCESS
}

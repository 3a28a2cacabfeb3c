//! Room in the buffer that the program has attached for buffered sends.

use std::ffi::{c_int, c_void};
use std::mem::transmute;

use crate::openmpi::abi::ffi::ompi_communicator_t as RawComm;
use crate::openmpi::abi::{abi, symbols};
use crate::openmpi::objects::buffer::Span;
use crate::openmpi::objects::comm::Comm;

/// `None` if there is none. Open MPI then runs its progress, so the lock must be free.
pub fn take(comm: Comm, len: usize) -> Option<Span> {
    type Take = unsafe extern "C" fn(usize) -> *mut u8;
    type TakeFor = unsafe extern "C" fn(*mut RawComm, usize) -> *mut u8;
    let function = symbols().mca_pml_base_bsend_request_alloc_buf;
    // SAFETY: the function has that type in this series. Its result is null, or has that many
    // bytes which are ours until we free them.
    unsafe {
        let start = match abi().attaches_to_communicators {
            true => transmute::<*mut c_void, TakeFor>(function)(comm.raw(), len),
            false => transmute::<*mut c_void, Take>(function)(len),
        };
        (!start.is_null()).then(|| Span::new(start, len))
    }
}

/// It calls nothing of ours, so the lock may be held.
///
/// # Safety
/// The span must have come from `take` for this communicator, and be used no more.
pub unsafe fn free(comm: Comm, span: Span) {
    type Free = unsafe extern "C" fn(*mut u8) -> c_int;
    type FreeFor = unsafe extern "C" fn(*mut RawComm, *mut u8) -> c_int;
    let function = symbols().mca_pml_base_bsend_request_free;
    // SAFETY: the function has that type in this series.
    unsafe {
        match abi().attaches_to_communicators {
            true => transmute::<*mut c_void, FreeFor>(function)(comm.raw(), span.start()),
            false => transmute::<*mut c_void, Free>(function)(span.start()),
        }
    };
}

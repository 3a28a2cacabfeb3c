//! The setting `strict`: the program's standard sends become synchronous.
//!
//! It wraps whichever sends the PML table holds, so a job without it pays nothing.

use std::ffi::{c_int, c_void};
use std::sync::{PoisonError, RwLock};

use super::ffi::{
    self, mca_pml_base_module_t, mca_pml_base_send_mode_t as SendMode, ompi_communicator_t,
    ompi_datatype_t, ompi_request_t,
};

/// The table that ours wraps.
static INNER: RwLock<Option<mca_pml_base_module_t>> = RwLock::new(None);

/// # Safety
/// MPI must be starting, and have its final PML table.
pub unsafe fn install() {
    // SAFETY: nothing uses the table yet.
    unsafe {
        *INNER.write().unwrap_or_else(PoisonError::into_inner) = Some(ffi::mca_pml);
        ffi::mca_pml.pml_send = Some(send);
        ffi::mca_pml.pml_isend = Some(isend);
        ffi::mca_pml.pml_isend_init = Some(isend_init);
    }
}

/// # Safety
/// MPI must be ending, and nothing else have restored the table yet.
pub unsafe fn remove() {
    if let Some(inner) = INNER.write().unwrap_or_else(PoisonError::into_inner).take() {
        // SAFETY: nothing uses the table any more.
        unsafe { ffi::mca_pml = inner };
    }
}

macro_rules! wrapper {
    (fn $name:ident($($place:ident)?) => $entry:ident) => {
        unsafe extern "C" fn $name(
            base: *const c_void,
            count: usize,
            datatype: *mut ompi_datatype_t,
            rank: c_int,
            tag: c_int,
            mode: SendMode,
            comm: *mut ompi_communicator_t,
            $($place: *mut *mut ompi_request_t)?
        ) -> c_int {
            // Collectives have negative tags.
            let mode = match mode {
                ffi::MCA_PML_BASE_SEND_STANDARD if tag >= 0 => ffi::MCA_PML_BASE_SEND_SYNCHRONOUS,
                _ => mode,
            };
            let inner = INNER.read().unwrap_or_else(PoisonError::into_inner).and_then(|pml| pml.$entry);
            let inner = inner.expect("every PML has its sends");
            // SAFETY: the arguments are those that Open MPI gave for this entry.
            unsafe { inner(base, count, datatype, rank, tag, mode, comm, $($place)?) }
        }
    };
}

wrapper!(fn send() => pml_send);
wrapper!(fn isend(place) => pml_isend);
wrapper!(fn isend_init(place) => pml_isend_init);

//! Open MPI's tables of Fortran handles, which also show what kinds of object are alive.

use std::ffi::c_int;
use std::{mem, ptr};

use crate::openmpi::abi::ffi::{self, opal_pointer_array_t};
use crate::openmpi::abi::symbols;

/// A table gives each living object of one kind an index.
#[derive(Clone, Copy)]
pub struct HandleTable(*mut opal_pointer_array_t);

impl HandleTable {
    pub fn requests() -> Self {
        Self(symbols().ompi_request_f_to_c_table)
    }

    pub fn messages() -> Self {
        Self(symbols().ompi_message_f_to_c_table)
    }

    pub fn windows() -> Self {
        Self(symbols().ompi_mpi_windows)
    }

    pub fn files() -> Self {
        Self(symbols().ompi_file_f_to_c_table)
    }

    /// Whether it holds more than the null handle.
    pub fn has_objects(self) -> bool {
        // SAFETY: the table exists while MPI runs. A stale count only puts off the right answer.
        let (size, free) = unsafe {
            (
                (&raw const (*self.0).size).read_volatile(),
                (&raw const (*self.0).number_free).read_volatile(),
            )
        };
        size - free > 1
    }

    /// Frees an object's index, which it has only if Fortran has seen it.
    #[cold]
    pub fn remove(self, index: &mut c_int) {
        let index = mem::replace(index, ffi::MPI_UNDEFINED);
        // SAFETY: the table exists while MPI runs, and locks itself.
        unsafe { (symbols().opal_pointer_array_set_item)(self.0, index, ptr::null_mut()) };
    }
}

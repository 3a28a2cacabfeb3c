//! The names of Open MPI's processes.

use crate::openmpi::abi::ffi::ompi_proc_t;
use crate::openmpi::abi::{ProcessName, symbols};

impl ProcessName {
    pub fn ours() -> Self {
        // SAFETY: Open MPI makes the local process before it starts any MTL.
        unsafe { Self::of(*symbols().ompi_proc_local_proc) }
    }

    /// # Safety
    /// `process` must be alive, or be the odd value that stands in a group for one not yet made.
    pub unsafe fn of(process: *mut ompi_proc_t) -> Self {
        let word = process.addr() as u64;
        if word & 1 == 1 {
            return Self {
                job: (word as u32 & 0xFFFF_0000) | (word as u32 & 0xFFFF) >> 1,
                rank: (word >> 32) as u32,
            };
        }
        // SAFETY: it is alive. Its name comes before all that varies with Open MPI's configuration.
        let name = unsafe { (*process).super_.proc_name };
        Self {
            job: name.jobid,
            rank: name.vpid,
        }
    }
}

/// The number of processes in this job.
pub fn world_size() -> u32 {
    // SAFETY: it only reads a figure, which is in place before any MTL starts.
    unsafe { (symbols().ompi_proc_world_size)() as u32 }
}

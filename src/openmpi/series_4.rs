//! What Open MPI 4.1 does in its own way. `series_5.rs` has the same items.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::{mem, ptr, slice};

use super::ffi::{self, ompi_communicator_t, opal_process_name_t, opal_value_t};
use crate::openmpi::symbols;

pub const PEER_FAILED: c_int = ffi::MPI_ERR_OTHER as c_int;
pub const MTL_FLAGS: u32 = 0;

/// Open MPI passes over a `coll` component that has any other.
pub const COLL_VERSION: (c_int, c_int) = (2, 0);

/// A nonblocking collective's error goes to the handler of `MPI_COMM_WORLD`.
pub const WORLD_HANDLES_COLLECTIVE_ERRORS: bool = true;

/// Whether `MPI_THREAD_MULTIPLE` was switched on after the MTL started.
#[inline(always)]
pub fn has_gained_threads() -> bool {
    false
}

/// The number that all members have for a communicator.
///
/// # Safety
/// The communicator must be alive.
#[inline(always)]
pub unsafe fn context(comm: *const ompi_communicator_t, _from_group: u32) -> u32 {
    // SAFETY: it is alive, and this field no longer changes.
    unsafe { (*comm).c_contextid }
}

/// # Safety
/// The communicator must be alive.
pub unsafe fn name(comm: *const ompi_communicator_t) -> *const c_char {
    // SAFETY: it is alive.
    unsafe { (&raw const (*comm).c_name).cast() }
}

fn pmix() -> ffi::opal_pmix_base_module_t {
    let table = symbols::address(c"opal_pmix").expect("Open MPI 4.1 has this table");
    // SAFETY: the variable has this type, and is filled in before any MTL starts.
    unsafe { table.read() }
}

/// Returns whether the launcher took the value.
pub fn publish(key: &CStr, bytes: &[u8]) -> bool {
    // SAFETY: all zeroes are valid for a value, of which `put` reads and copies only these fields.
    unsafe {
        let mut value: opal_value_t = mem::zeroed();
        value.key = key.as_ptr().cast_mut();
        value.type_ = ffi::TAGMQ_BYTE_OBJECT as u8;
        value.data.bo = ffi::opal_byte_object_t {
            size: bytes.len() as i32,
            bytes: bytes.as_ptr().cast_mut(),
        };
        let result = (pmix().put).map(|put| put(ffi::OPAL_PMIX_GLOBAL, &mut value));
        result == Some(ffi::OPAL_SUCCESS)
    }
}

/// What a process has published. It may block.
pub fn fetch(process: opal_process_name_t, key: &CStr) -> Option<Vec<u8>> {
    let mut value: *mut opal_value_t = ptr::null_mut();
    // SAFETY: on success the value is null or ours alone, and its type says what its union holds.
    // Releasing the only reference runs its destructors and frees it.
    unsafe {
        let result = pmix().get?(&process, key.as_ptr(), ptr::null_mut(), &mut value);
        if result != ffi::OPAL_SUCCESS || value.is_null() {
            return None;
        }
        let held = ((*value).type_ == ffi::TAGMQ_BYTE_OBJECT as u8).then(|| (*value).data.bo);
        let bytes = (held.filter(|held| !held.bytes.is_null()))
            .map(|held| slice::from_raw_parts(held.bytes, held.size as usize).to_vec());
        let mut destructor = (*(*value).super_.super_.obj_class).cls_destruct_array;
        while let Some(destruct) = *destructor {
            destruct(value.cast());
            destructor = destructor.add(1);
        }
        libc::free(value.cast());
        bytes
    }
}

/// What the process that spawned this job has published. Its port is `JOB.RANK:TAG`.
pub fn fetch_from_parent(port: &str, key: &CStr) -> Option<Vec<u8>> {
    type Register = Option<unsafe extern "C" fn(u32, *const c_char)>;
    let (job, rank) = port.split_once(':')?.0.split_once('.')?;
    let (jobid, vpid, namespace) = (
        job.parse().ok()?,
        rank.parse().ok()?,
        CString::new(job).ok()?,
    );
    // SAFETY: `pmix.h` gives the entry this type, and it copies the name. `MPI_Init` makes the same
    // call later, when it connects to the parent.
    unsafe { mem::transmute::<u64, Register>(pmix().register_jobid)?(jobid, namespace.as_ptr()) };
    fetch(opal_process_name_t { jobid, vpid }, key)
}

/// The job's key, where the launcher gives it by some other way than the environment.
pub fn credential(_job: u32) -> Option<String> {
    None
}

/// Starts Open MPI's own transports, which windows need, and returns whether they are running.
pub fn start_btls(_is_multiple: bool) -> bool {
    true
}

pub fn stop_btls() {}

/// The way to a GPU's memory, in a build with CUDA.
pub struct Devices {
    check: unsafe extern "C" fn(*const c_void, *mut ffi::opal_convertor_t) -> bool,
    copy: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void,
}

impl Devices {
    pub fn find() -> Option<Self> {
        // SAFETY: `opal_datatype_cuda.h` declares them with the types of these fields.
        unsafe {
            Some(Self {
                check: symbols::function(c"opal_cuda_check_one_buf")?,
                copy: symbols::function(c"opal_cuda_memcpy_sync")?,
            })
        }
    }

    /// If so, and this thread has no context, it gets that of the memory.
    pub fn own(&self, address: *const u8) -> bool {
        // SAFETY: it only asks the driver about the address, and allows a null convertor.
        unsafe { (self.check)(address.cast(), ptr::null_mut()) }
    }

    /// Returns whether it succeeded. This series aborts by itself if it does not.
    ///
    /// # Safety
    /// Each side must have `len` bytes, on the host or on a device.
    pub unsafe fn copy(&self, into: *mut u8, from: *const u8, len: usize) -> bool {
        // SAFETY: both sides have that many bytes.
        unsafe { (self.copy)(into.cast(), from.cast(), len) };
        true
    }
}

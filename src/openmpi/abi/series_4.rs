//! What Open MPI 4.1 does in its own way. `Abi` describes these items.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::{mem, ptr, slice};

use super::ffi::{self, ompi_communicator_t, opal_process_name_t, opal_value_t};
use crate::openmpi::abi::interface::{Devices, ProcessName};
use crate::openmpi::abi::symbols;

pub const PEER_FAILED: c_int = ffi::MPI_ERR_OTHER as c_int;
pub const MTL_FLAGS: u32 = 0;

pub unsafe fn context(comm: *const c_void) -> u32 {
    // SAFETY: it is alive, and this field no longer changes.
    unsafe { (*comm.cast::<ompi_communicator_t>()).c_contextid }
}

pub unsafe fn comm_name(comm: *const c_void) -> *const c_char {
    (comm.wrapping_byte_add(mem::offset_of!(ompi_communicator_t, c_name))).cast()
}

fn pmix() -> &'static ffi::opal_pmix_base_module_t {
    static TABLE: OnceLock<ffi::opal_pmix_base_module_t> = OnceLock::new();
    let table = || symbols::address(c"opal_pmix").expect("Open MPI 4.1 has this table");
    // SAFETY: the variable has this type, and is filled in before any MTL starts.
    TABLE.get_or_init(|| unsafe { table().read() })
}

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

pub fn local_peers(job: u32) -> Option<String> {
    let key = CStr::from_bytes_with_nul(ffi::OPAL_PMIX_LOCAL_PEERS).ok()?;
    String::from_utf8(fetch(ProcessName::whole_job(job), key)?).ok()
}

/// A value that is bytes or a string.
pub fn fetch(ProcessName { job, rank }: ProcessName, key: &CStr) -> Option<Vec<u8>> {
    let process = opal_process_name_t {
        jobid: job,
        vpid: rank,
    };
    let mut value: *mut opal_value_t = ptr::null_mut();
    // SAFETY: on success the value is null or ours alone, and its type says what its union holds.
    // Releasing the only reference runs its destructors and frees it.
    unsafe {
        let result = pmix().get?(&process, key.as_ptr(), ptr::null_mut(), &mut value);
        if result != ffi::OPAL_SUCCESS || value.is_null() {
            return None;
        }
        let data = &(*value).data;
        let (start, len) = match (*value).type_.into() {
            ffi::TAGMQ_BYTE_OBJECT => (data.bo.bytes, data.bo.size as usize),
            ffi::TAGMQ_STRING if !data.string.is_null() => {
                (data.string.cast(), libc::strlen(data.string))
            }
            _ => (ptr::null_mut(), 0),
        };
        let bytes = (!start.is_null()).then(|| slice::from_raw_parts(start, len).to_vec());
        let mut destructor = (*(*value).super_.super_.obj_class).cls_destruct_array;
        while let Some(destruct) = *destructor {
            destruct(value.cast());
            destructor = destructor.add(1);
        }
        libc::free(value.cast());
        bytes
    }
}

/// The port is `JOB.RANK:TAG`.
pub fn fetch_from_parent(port: &str, key: &CStr) -> Option<Vec<u8>> {
    type Register = Option<unsafe extern "C" fn(u32, *const c_char)>;
    let (job, rank) = port.split_once(':')?.0.split_once('.')?;
    let (jobid, rank, namespace) = (
        job.parse().ok()?,
        rank.parse().ok()?,
        CString::new(job).ok()?,
    );
    // SAFETY: `pmix.h` gives the entry this type, and it copies the name. `MPI_Init` makes the same
    // call later, when it connects to the parent.
    unsafe { mem::transmute::<u64, Register>(pmix().register_jobid)?(jobid, namespace.as_ptr()) };
    fetch(ProcessName { job: jobid, rank }, key)
}

pub fn credential(_job: u32) -> Option<String> {
    None
}

pub fn start_btls(_is_multiple: bool) -> bool {
    true
}

pub fn stop_btls() {}

/// Open MPI's functions for a GPU's memory, in a build with CUDA.
struct Cuda {
    check: unsafe extern "C" fn(*const c_void, *mut ffi::opal_convertor_t) -> bool,
    copy: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void,
}

pub fn devices() -> Option<Box<dyn Devices>> {
    // SAFETY: `opal_datatype_cuda.h` declares them with the types of these fields.
    let cuda = unsafe {
        Cuda {
            check: symbols::function(c"opal_cuda_check_one_buf")?,
            copy: symbols::function(c"opal_cuda_memcpy_sync")?,
        }
    };
    start_cuda();
    Some(Box::new(cuda))
}

/// Open MPI takes all memory for the host's until a component has started its CUDA layer. Only
/// some BTLs do, and a site may have left those out. The layer counts its starts.
fn start_cuda() {
    const START: &CStr = c"mca_common_cuda_stage_one_init";
    if symbols::address::<c_void>(START).is_none() {
        for opal in symbols::loaded_libraries(&["libopen-pal"]) {
            let opal = opal.to_string_lossy();
            let folder = opal.rsplit_once('/').map_or(".", |(folder, _)| folder);
            let path = CString::new(format!("{folder}/libmca_common_cuda.so.40"));
            symbols::open(&path.unwrap_or_default(), libc::RTLD_GLOBAL);
        }
    }
    // SAFETY: that is its type, and pml/ucx calls it at this stage of start-up too.
    unsafe { symbols::function::<unsafe extern "C" fn() -> c_int>(START).map(|start| start()) };
}

impl Devices for Cuda {
    fn own(&self, address: *const u8) -> bool {
        // SAFETY: it only asks the driver about the address, and allows a null convertor.
        unsafe { (self.check)(address.cast(), ptr::null_mut()) }
    }

    /// This series aborts by itself if the copy fails.
    unsafe fn copy(&self, into: *mut u8, from: *const u8, len: usize) -> bool {
        // SAFETY: both sides have that many bytes.
        unsafe { (self.copy)(into.cast(), from.cast(), len) };
        true
    }
}

//! What Open MPI 5.0 and 6.0 do in their own way. `Abi` describes these items.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::{mem, ptr, slice};

use super::ffi::{self, ompi_communicator_t, pmix_info_t, pmix_proc_t, pmix_value_t};
use crate::openmpi::abi::interface::{Devices, FROM_GROUP, ProcessName};
use crate::openmpi::abi::symbols;

pub const PEER_FAILED: c_int = ffi::MPI_ERR_PROC_FAILED as c_int;
pub const MTL_FLAGS: u32 = ffi::MCA_MTL_BASE_FLAG_SUPPORTS_EXT_CID;

/// A communicator made from a group has a different index in each process, but the launcher gives
/// it a serial number. Up to 5.0.6, an intercommunicator shares that with the temporary one from
/// which it was made, and only the second half of its identity tells them apart.
pub unsafe fn context(comm: *const c_void) -> u32 {
    let comm = comm.cast::<ompi_communicator_t>();
    // SAFETY: it is alive, and its identity no longer changes. Any bits are a valid number.
    unsafe {
        if (*comm).c_flags & ffi::OMPI_COMM_GLOBAL_INDEX != 0 {
            return (*comm).c_index;
        }
        let id = (*comm).c_contextid;
        let is_derived = id.cid_sub.u64_ != 0;
        FROM_GROUP | ((id.cid_base << 1 | u64::from(is_derived)) as u32 % FROM_GROUP)
    }
}

pub unsafe fn comm_name(comm: *const c_void) -> *const c_char {
    // SAFETY: it is alive.
    unsafe { (*comm.cast::<ompi_communicator_t>()).c_name }
}

pub fn publish(key: &CStr, bytes: &[u8]) -> bool {
    type Put = unsafe extern "C" fn(u8, *const c_char, *mut pmix_value_t) -> c_int;
    // SAFETY: that is the function's type. All zeroes are valid for a value, which it only copies.
    unsafe {
        let mut value: pmix_value_t = mem::zeroed();
        value.type_ = ffi::PMIX_BYTE_OBJECT as u16;
        value.data.bo = ffi::pmix_byte_object {
            bytes: bytes.as_ptr().cast_mut().cast(),
            size: bytes.len(),
        };
        symbols::function::<Put>(c"PMIx_Put")
            .is_some_and(|put| put(ffi::PMIX_GLOBAL as u8, key.as_ptr(), &mut value) == 0)
    }
}

pub fn fetch(process: ProcessName, key: &CStr) -> Option<Vec<u8>> {
    get(&pmix_name(process)?, key, &[])
}

/// These series are not asked, so their spawned jobs always open the networks.
pub fn fetch_from_parent(_port: &str, _key: &CStr) -> Option<Vec<u8>> {
    None
}

pub fn credential(job: u32) -> Option<String> {
    text_of_job(job, ffi::PMIX_CREDENTIAL)
}

pub fn local_peers(job: u32) -> Option<String> {
    text_of_job(job, ffi::PMIX_LOCAL_PEERS)
}

fn text_of_job(job: u32, key: &[u8]) -> Option<String> {
    let key = CStr::from_bytes_with_nul(key).ok()?;
    let job = pmix_name(ProcessName::whole_job(job))?;
    String::from_utf8(get(&job, key, &[flag(ffi::PMIX_OPTIONAL)])?).ok()
}

/// A directive that is switched on.
fn flag(name: &[u8]) -> pmix_info_t {
    // SAFETY: all zeroes are valid for it.
    let mut info: pmix_info_t = unsafe { mem::zeroed() };
    for (place, &byte) in info.key.iter_mut().zip(name) {
        *place = byte as c_char;
    }
    (info.value.type_, info.value.data.flag) = (ffi::PMIX_BOOL as u16, true);
    info
}

fn pmix_name(name: ProcessName) -> Option<pmix_proc_t> {
    type Convert = unsafe extern "C" fn(*mut c_char, u32) -> c_int;
    static CONVERT: OnceLock<Option<Convert>> = OnceLock::new();
    let mut process = pmix_proc_t {
        nspace: [0; size_of::<ffi::pmix_nspace_t>()],
        rank: name.rank,
    };
    // SAFETY: that is the function's type, and it writes one namespace.
    unsafe {
        let convert = (*CONVERT.get_or_init(|| symbols::function(c"opal_pmix_convert_jobid")))?;
        convert(process.nspace.as_mut_ptr(), name.job);
    }
    Some(process)
}

/// The caller frees the value, and what it points to.
fn get_value(process: &pmix_proc_t, key: &CStr, info: &[pmix_info_t]) -> Option<*mut pmix_value_t> {
    type Get = unsafe extern "C" fn(
        *const pmix_proc_t,
        *const c_char,
        *const pmix_info_t,
        usize,
        *mut *mut pmix_value_t,
    ) -> c_int;
    static GET: OnceLock<Option<Get>> = OnceLock::new();
    let first = info.first().map_or(ptr::null(), ptr::from_ref);
    let mut value = ptr::null_mut();
    // SAFETY: that is the function's type, and it only reads the name, the key and the directives.
    let status = unsafe {
        let get = (*GET.get_or_init(|| symbols::function(c"PMIx_Get")))?;
        get(process, key.as_ptr(), first, info.len(), &mut value)
    };
    (status == 0 && !value.is_null()).then_some(value)
}

/// A value that is bytes or a string.
fn get(process: &pmix_proc_t, key: &CStr, info: &[pmix_info_t]) -> Option<Vec<u8>> {
    let value = get_value(process, key, info)?;
    // SAFETY: the value is ours to free, with what it points to, and its type says what that is.
    unsafe {
        let data = &(*value).data;
        let (start, len) = match u32::from((*value).type_) {
            ffi::PMIX_BYTE_OBJECT => (data.bo.bytes, data.bo.size),
            ffi::PMIX_STRING if !data.string.is_null() => (data.string, libc::strlen(data.string)),
            _ => (ptr::null_mut(), 0),
        };
        let bytes = (!start.is_null()).then(|| slice::from_raw_parts(start.cast(), len).to_vec());
        libc::free(start.cast());
        libc::free(value.cast());
        bytes
    }
}

/// Up to 5.0.9 only ob1 starts them, though windows need them under any layer.
pub fn start_btls(is_multiple: bool) -> bool {
    // SAFETY: that is the function's type. Their framework is open, and an MTL starts in time for
    // them to publish their addresses.
    unsafe {
        symbols::function::<unsafe extern "C" fn(bool, bool) -> c_int>(c"mca_bml_base_init")
            .is_some_and(|init| init(false, is_multiple) == ffi::OPAL_SUCCESS)
    }
}

pub fn stop_btls() {
    let bml = symbols::address::<ffi::mca_bml_base_module_t>(c"mca_bml");
    // SAFETY: the variable has this type. All windows are gone, as they are when ob1 does this.
    unsafe {
        if let Some(finalize) = bml.and_then(|bml| bml.read().bml_finalize) {
            finalize();
        }
    }
}

/// The accelerator component that Open MPI has selected.
struct Accelerator(ffi::opal_accelerator_base_module_t);

pub fn devices() -> Option<Box<dyn Devices>> {
    let chosen = symbols::address(c"opal_accelerator_base_selected_component")?;
    let module = symbols::address(c"opal_accelerator")?;
    // SAFETY: the first begins as every component does, with a terminated name, and the second
    // has this type. Both are filled in before any MTL starts.
    unsafe {
        let chosen: ffi::mca_base_component_t = chosen.read();
        let name = CStr::from_ptr(chosen.mca_component_name.as_ptr());
        (name != c"null" && !name.is_empty()).then(|| Box::new(Accelerator(module.read())) as _)
    }
}

impl Devices for Accelerator {
    fn own(&self, address: *const u8) -> bool {
        let (mut device, mut flags) = (0, 0);
        // SAFETY: it only asks the driver about the address.
        (self.0.check_addr)
            .is_some_and(|check| unsafe { check(address.cast(), &mut device, &mut flags) } > 0)
    }

    unsafe fn copy(&self, into: *mut u8, from: *const u8, len: usize) -> bool {
        const ANY_DEVICE: c_int = -1;
        let (into, from) = (into.cast::<c_void>(), from.cast::<c_void>());
        let direction = ffi::MCA_ACCELERATOR_TRANSFER_UNSPEC;
        // SAFETY: both sides have that many bytes.
        self.0.mem_copy.is_some_and(|copy| unsafe {
            copy(ANY_DEVICE, ANY_DEVICE, into, from, len, direction) == ffi::OPAL_SUCCESS
        })
    }
}

//! What goes through the launcher: addresses, and the job's key.

use std::ffi::CString;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{env, ptr, slice};

use super::SUCCESS;
use super::ffi::{self, ompi_proc_t};

/// How often MPI has started in this process. With sessions it can start again, which the
/// processes of one job do together.
static STARTS: AtomicU32 = AtomicU32::new(0);

/// Returns whether the launcher took the address. Call it once for each start.
pub fn publish(address: &[u8]) -> bool {
    let start = STARTS.fetch_add(1, Ordering::Relaxed) + 1;
    let publish = |key: CString| {
        let (key, bytes) = (key.as_ptr().cast_mut(), address.as_ptr().cast());
        // SAFETY: Open MPI only reads and copies both.
        unsafe { ffi::tagmq_publish(key, bytes, address.len()) == SUCCESS }
    };
    publish(key(1)) && (start == 1 || publish(key(start)))
}

/// The address that a process has published. It may block.
///
/// # Safety
/// The process must be alive.
pub unsafe fn fetch(process: *mut ompi_proc_t) -> Option<Vec<u8>> {
    let (mut bytes, mut len) = (ptr::null_mut(), 0);
    // SAFETY: the caller vouches for the process. On success the bytes are ours to free.
    unsafe {
        // The launcher may answer with a value that has since been replaced, so each start has a
        // key of its own. Another job's count is unknown, and the first key is the best we have.
        let is_ours = (*process).super_.proc_name.jobid == ffi::tagmq_job().id;
        let key = key(if is_ours {
            STARTS.load(Ordering::Relaxed)
        } else {
            1
        });
        let result = ffi::tagmq_fetch(process, key.as_ptr().cast_mut(), &mut bytes, &mut len);
        if result != SUCCESS || bytes.is_null() {
            return None;
        }
        let address = slice::from_raw_parts(bytes, len).to_vec();
        libc::free(bytes.cast());
        Some(address)
    }
}

/// Without a version in it, so that unlike builds meet and can say what is wrong.
fn key(start: u32) -> CString {
    CString::new(format!("mtl.tagmq.{start}")).expect("it has no zero byte")
}

/// The launcher's key, or else one that every rank can make from the job's number.
pub fn job_key(job: u32) -> [u8; 16] {
    let given = credential().or_else(|| env::var("OMPI_MCA_orte_precondition_transports").ok());
    let parsed = given.and_then(|text| u128::from_str_radix(&text.replace('-', ""), 16).ok());
    // The high half of the number is common to a job and those that it spawns.
    let made = u128::from(job >> 16) << 64
        | u128::from(rustix::process::getuid().as_raw()) << 32
        | 0x7461_676D;
    parsed.unwrap_or(made).to_be_bytes()
}

#[cfg(ompi5)]
fn credential() -> Option<String> {
    // SAFETY: the result is null, or a string that is ours to free.
    unsafe {
        let text = ptr::NonNull::new(ffi::tagmq_credential())?.as_ptr();
        let credential = std::ffi::CStr::from_ptr(text).to_string_lossy().into();
        libc::free(text.cast());
        Some(credential)
    }
}

#[cfg(not(ompi5))]
fn credential() -> Option<String> {
    None
}

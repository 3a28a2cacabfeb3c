//! Learns from a thread's return addresses which MPI call it is in, and who made the call.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use super::state::{Call, Site};
use crate::sys::proc::MemoryMapping;

/// Enough for a collective that a file or a window began.
const DEEPEST: usize = 64;
/// A few, as the nearest may be a library's that has no debug information.
const CALLERS: usize = 6;
/// How the names of Open MPI's files begin, the plugin's and the Fortran bindings' included.
const OPEN_MPI: [&str; 5] = ["libmpi", "libopen-", "libopen_mpi", "libmca_", "mca_"];

#[derive(Clone, Debug, Default)]
pub struct Stack {
    name: Option<String>,
    callers: Vec<usize>,
}

impl Stack {
    /// Of the calling thread.
    pub fn capture() -> Self {
        let mut frames = [ptr::null_mut(); DEEPEST];
        // SAFETY: it stores no more addresses than the array has room for.
        let depth = unsafe { libc::backtrace(frames.as_mut_ptr(), DEEPEST as c_int) };
        // A return address may already belong to the next line, or the next function.
        let calls = frames.iter().take(depth as usize);
        let mut calls = calls.map(|frame| frame.wrapping_byte_sub(1)).peekable();
        let mut name = None;
        while let Some((object, symbol)) = calls.peek().map(|&call| names_at(call)) {
            let symbol = symbol.strip_prefix('P').unwrap_or(&symbol);
            let file = object.rsplit('/').next().unwrap_or_default();
            // Open MPI makes some MPI calls itself, so the outermost is the program's.
            if symbol.starts_with("MPI_") && symbol.contains(char::is_lowercase) {
                name = name.filter(|_| !is_c_name(symbol)).or(Some(symbol.into()));
            } else if !OPEN_MPI.iter().any(|start| file.starts_with(start)) {
                break;
            }
            calls.next();
        }
        let callers = calls.take(CALLERS).map(|call| call.addr()).collect();
        Self { name, callers }
    }

    /// Turns addresses into places in files, which another process can look up.
    pub fn call(&self) -> Call {
        let maps = MemoryMapping::all().unwrap_or_default();
        let site = |&address: &usize| maps.iter().find_map(|it| site_in(it, address as u64));
        Call {
            name: self.name.clone(),
            callers: self.callers.iter().filter_map(site).collect(),
        }
    }
}

/// The Fortran bindings have aliases such as `MPI_Recv_f` and `MPI_Recv_f08`.
fn is_c_name(symbol: &str) -> bool {
    !symbol.ends_with("_f") && !symbol.contains("_f08")
}

/// The file and the exported function that hold an address. Either may be empty.
fn names_at(address: *mut c_void) -> (String, String) {
    // SAFETY: all zeroes are a valid `Dl_info`, which `dladdr` only writes. Its strings are null or
    // terminated, and last while their library is loaded, as one with a frame on our stack is.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        libc::dladdr(address, &mut info);
        let text = |text: *const c_char| match text.is_null() {
            true => String::new(),
            false => CStr::from_ptr(text).to_string_lossy().into_owned(),
        };
        (text(info.dli_fname), text(info.dli_sname))
    }
}

/// The kernel marks a file that has been replaced as deleted, so no stale line is ever shown.
fn site_in(mapping: &MemoryMapping, address: u64) -> Option<Site> {
    mapping.addresses.contains(&address).then(|| Site {
        offset: mapping.offset + (address - mapping.addresses.start),
        object: mapping.name.clone(),
    })
}

//! Timed stand-ins for the MPI functions that can spend their time without entering the plugin.

use std::ffi::c_int;
use std::mem::transmute;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::account::Timer;
use crate::diagnose::report::Activity;
use crate::diagnose::stack::{Detour, Imports};
use crate::openmpi::abi::SUCCESS;
use crate::openmpi::objects::buffer::Data;

/// Makes a detour for each name. All their arguments are integers or pointers. The first six travel
/// in registers, so a wrapper may pass on more of those than its function has.
///
/// `sized` is the place of a count, which its datatype follows.
macro_rules! detours {
    ($into:ident, $activity:ident, $more:tt, $sized:expr, $($name:literal)*) => {
        $(detours!(@one $into, $activity, $more, $sized, $name);)*
    };
    (@one $into:ident, $activity:ident, ($($more:ident)*), $sized:expr, $name:literal) => {{
        static REAL: AtomicUsize = AtomicUsize::new(0);
        type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize, $($more: usize),*) -> c_int;
        unsafe extern "C" fn wrapper(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize, $($more: usize),*) -> c_int {
            let timer = Timer::before(Activity::$activity, concat!("MPI_", $name));
            // SAFETY: `Imports` has stored the function, and the arguments are its caller's. Once it
            // has succeeded, they have been checked.
            unsafe {
                let real = transmute::<usize, Function>(REAL.load(Ordering::Acquire));
                let result = real(a, b, c, d, e, f, $($more),*);
                finish(timer, $sized.filter(|_| result == SUCCESS), [a, b, c, d, e]);
                result
            }
        }
        let wrapper = wrapper as Function as usize;
        $into.push(Detour { name: $name, wrapper, real: &REAL });
    }};
}

const UNSIZED: Option<usize> = None;

#[rustfmt::skip]
pub fn imports() -> Imports {
    let mut all = Vec::new();
    detours!(all, File, (), UNSIZED, "File_open" "File_close" "File_delete" "File_sync" "File_set_size"
        "File_preallocate" "File_set_view" "File_get_size" "File_seek_shared" "File_read_all_end"
        "File_write_all_end" "File_read_at_all_end" "File_write_at_all_end");
    detours!(all, File, (), Some(2), "File_read" "File_write" "File_read_all" "File_write_all"
        "File_read_shared" "File_write_shared" "File_read_ordered" "File_write_ordered" "File_iread"
        "File_iwrite" "File_iread_all" "File_iwrite_all" "File_read_all_begin" "File_write_all_begin"
        "File_read_ordered_begin" "File_write_ordered_begin");
    detours!(all, File, (), Some(3), "File_read_at" "File_write_at" "File_read_at_all" "File_write_at_all"
        "File_iread_at" "File_iwrite_at" "File_iread_at_all" "File_iwrite_at_all"
        "File_read_at_all_begin" "File_write_at_all_begin");
    detours!(all, Window, (), UNSIZED, "Win_create" "Win_allocate" "Win_allocate_shared" "Win_free"
        "Win_fence" "Win_start" "Win_complete" "Win_post" "Win_wait" "Win_lock" "Win_unlock"
        "Win_lock_all" "Win_unlock_all" "Win_flush" "Win_flush_all" "Win_flush_local"
        "Win_flush_local_all");
    detours!(all, Window, (g), UNSIZED, "Fetch_and_op" "Compare_and_swap");
    detours!(all, Window, (g h), Some(1), "Put" "Get");
    detours!(all, Window, (g h i), Some(1), "Accumulate" "Rput" "Rget");
    detours!(all, Window, (g h i j k l), UNSIZED, "Get_accumulate");
    // Open MPI waits for these in a loop of its own.
    detours!(all, Collective, (), UNSIZED, "Comm_dup" "Comm_create" "Comm_split" "Comm_split_type"
        "Cart_create");
    // SAFETY: each wrapper has its function's arguments, and the plugin is never unloaded.
    unsafe { Imports::new(all) }
}

/// # Safety
/// If there is a place, those two arguments must be a count and a committed datatype.
#[inline(never)]
unsafe fn finish(timer: Timer, place: Option<usize>, arguments: [usize; 5]) {
    if let Some(at) = place.filter(|_| timer.is_running()) {
        let (count, datatype) = (
            arguments[at] as u32,
            ptr::with_exposed_provenance(arguments[at + 1]),
        );
        // SAFETY: the caller vouches for the datatype, and no memory is touched.
        let len = unsafe { Data::new(ptr::null(), count as usize, datatype) }.len();
        timer.amend(|span| span.bytes = len as u64);
    }
}

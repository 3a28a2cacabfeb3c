//! Installs Open MPI's memory hooks.

use std::ffi::{c_int, c_void};

use libloading::os::unix::Library;

type Release = extern "C" fn(*mut c_void, usize, *mut c_void, bool);
type OpenFramework = unsafe extern "C" fn(*mut c_void, c_int) -> c_int;
type Register = unsafe extern "C" fn(Release, *mut c_void) -> c_int;

/// The framework stays open, as other components may come to rely on it. The callback is
/// registered each time, because ending a session forgets it.
pub fn install(may_patch: bool) -> Result<(), libloading::Error> {
    // Open MPI opens its components globally, and so its own libraries with them.
    let process = Library::this();
    // SAFETY: these have the same types in every series, and patching is asked for only while MPI
    // starts. The caller tries the hooks, so the two results say nothing more.
    unsafe {
        let framework = process.get::<*mut c_void>(b"opal_memory_base_framework")?;
        let open = process.get::<OpenFramework>(b"mca_base_framework_open")?;
        let register = process.get::<Register>(b"opal_mem_hooks_register_release")?;
        if may_patch {
            open(*framework, 0);
        }
        register(on_release, std::ptr::null_mut());
    }
    Ok(())
}

extern "C" fn on_release(start: *mut c_void, len: usize, _: *mut c_void, _from_alloc: bool) {
    super::unmapped(start, len);
}

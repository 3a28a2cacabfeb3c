//! The one symbol that Open MPI looks for, and the module that it leads to.

use std::ffi::{CStr, c_char, c_int};

use super::ffi::{
    self, mca_base_module_2_0_0_t, mca_mtl_base_component_2_0_0_t, mca_mtl_base_module_t,
};
use super::live::Request;
use super::{SUCCESS, entries, envelope, lifecycle, report, sending, variables};

/// Above every stock layer, so that a site which installs the plugin gets it by default.
const PRIORITY: c_int = 100;

#[cfg(ompi5)]
const SERIES_FLAGS: u32 = ffi::MCA_MTL_BASE_FLAG_SUPPORTS_EXT_CID;
#[cfg(not(ompi5))]
const SERIES_FLAGS: u32 = 0;

#[unsafe(no_mangle)]
static mut mca_mtl_tagmq_component: mca_mtl_base_component_2_0_0_t = {
    // SAFETY: all zeroes are valid for this C structure, and mean "none" in each field.
    let mut component: mca_mtl_base_component_2_0_0_t = unsafe { std::mem::zeroed() };
    let base = &mut component.mtl_version;
    base.mca_major_version = ffi::MCA_BASE_VERSION_MAJOR as c_int;
    base.mca_minor_version = ffi::MCA_BASE_VERSION_MINOR as c_int;
    base.mca_project_name = c_array("ompi");
    base.mca_project_major_version = ffi::OMPI_MAJOR_VERSION as c_int;
    base.mca_project_minor_version = ffi::OMPI_MINOR_VERSION as c_int;
    base.mca_project_release_version = ffi::OMPI_RELEASE_VERSION as c_int;
    base.mca_type_name = c_array("mtl");
    base.mca_type_major_version = 2;
    base.mca_component_name = c_array("tagmq");
    base.mca_component_major_version = number(env!("CARGO_PKG_VERSION_MAJOR"));
    base.mca_component_minor_version = number(env!("CARGO_PKG_VERSION_MINOR"));
    base.mca_component_release_version = number(env!("CARGO_PKG_VERSION_PATCH"));
    base.mca_register_component_params = Some(register);
    base.mca_query_component = Some(query);
    component.mtl_init = Some(init);
    component
};

static mut MODULE: mca_mtl_base_module_t = mca_mtl_base_module_t {
    mtl_max_contextid: envelope::FROM_GROUP as c_int - 1,
    mtl_max_tag: c_int::MAX,
    mtl_request_size: size_of::<Request>() - size_of::<ffi::mca_mtl_request_t>(),
    // Knowing every peer from the start lets us refuse strangers, and report a missing route early.
    mtl_flags: ffi::MCA_MTL_BASE_FLAG_REQUIRE_WORLD | SERIES_FLAGS,
    mtl_add_procs: Some(lifecycle::add_procs),
    mtl_del_procs: Some(lifecycle::del_procs),
    mtl_finalize: Some(lifecycle::finalize),
    mtl_send: Some(sending::send),
    mtl_isend: Some(sending::isend),
    mtl_irecv: Some(entries::irecv),
    mtl_iprobe: Some(entries::iprobe),
    mtl_imrecv: Some(entries::imrecv),
    mtl_improbe: Some(entries::improbe),
    mtl_cancel: Some(entries::cancel),
    mtl_add_comm: Some(lifecycle::add_comm),
    mtl_del_comm: Some(lifecycle::del_comm),
};

/// Open MPI's own version check passes for every series, although their structures differ.
extern "C" fn register() -> c_int {
    let series = format!("{}.{}", ffi::OMPI_MAJOR_VERSION, ffi::OMPI_MINOR_VERSION);
    let running = running_version();
    if !running.starts_with(&format!("{series}.")) {
        report::print(&format!(
            "this plugin was built for Open MPI {series}, but is being loaded by {running}; \
             build tagmq again with that Open MPI's mpicc first in PATH"
        ));
        return ffi::OPAL_ERR_NOT_AVAILABLE;
    }
    // SAFETY: it is our own component.
    unsafe { variables::register(&raw const mca_mtl_tagmq_component.mtl_version) };
    SUCCESS
}

fn running_version() -> String {
    let (mut text, mut len) = ([0_u8; 8192], 0);
    // SAFETY: the buffer is longer than MPI allows the text to be. The call is legal at any time.
    unsafe { ffi::PMPI_Get_library_version(text.as_mut_ptr().cast(), &mut len) };
    let text = CStr::from_bytes_until_nul(&text)
        .unwrap_or_default()
        .to_string_lossy();
    let version = text.split(',').next().unwrap_or_default();
    version.trim_start_matches("Open MPI v").into()
}

unsafe extern "C" fn query(
    module: *mut *mut mca_base_module_2_0_0_t,
    priority: *mut c_int,
) -> c_int {
    // SAFETY: Open MPI vouches for both.
    unsafe { (*module, *priority) = ((&raw mut MODULE).cast(), PRIORITY) };
    SUCCESS
}

extern "C" fn init(
    _: bool,
    is_multiple: bool,
    #[cfg(ompi5)] _accelerators: *mut bool,
) -> *mut mca_mtl_base_module_t {
    if let Err(error) = lifecycle::start(is_multiple) {
        report::print(&error);
        // Declining would let Open MPI carry on with another layer, or bury the cause.
        // SAFETY: flushing all streams and leaving have no conditions.
        unsafe {
            libc::fflush(std::ptr::null_mut());
            libc::_exit(1);
        }
    }
    &raw mut MODULE
}

const fn c_array<const N: usize>(text: &str) -> [c_char; N] {
    let (mut array, mut at) = ([0; N], 0);
    while at < text.len() {
        array[at] = text.as_bytes()[at] as c_char;
        at += 1;
    }
    array
}

const fn number(text: &str) -> c_int {
    match c_int::from_str_radix(text, 10) {
        Ok(number) => number,
        Err(_) => panic!("a version is made of numbers"),
    }
}

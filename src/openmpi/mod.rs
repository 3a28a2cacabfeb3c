//! The Open MPI plugin: its exported symbols, and the choice of a layout.
//!
//! Open MPI's internal structures differ between series, so the files listed in `modules.rs` are
//! compiled once for each set of bindings. Registration picks the copy that fits the running
//! Open MPI, and no other copy ever runs.
//!
//! Every entry point is `extern "C"`, so a panic aborts the process rather than unwind into C.
#![allow(clippy::duplicate_mod, reason = "each layout has its own copy")]

mod log;
mod symbols;

use std::ffi::{CStr, c_int};

use self::symbols::c_array;
use crate::layout::Layout;

#[path = "."]
mod openmpi_41 {
    #[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
    pub mod ffi {
        include!("../../bindings/openmpi-4.1.rs");
    }
    #[path = "series_4.rs"]
    mod series;

    #[path = "modules.rs"]
    pub mod modules;
}

#[path = "."]
mod openmpi_50 {
    #[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
    pub mod ffi {
        include!("../../bindings/openmpi-5.0.rs");
    }
    #[path = "series_5.rs"]
    mod series;

    #[path = "modules.rs"]
    pub mod modules;
}

#[cfg(any(site = "4", site = "5"))]
#[path = "."]
mod site {
    #[allow(warnings, clippy::all, clippy::undocumented_unsafe_blocks)]
    pub mod ffi {
        include!(concat!(env!("OUT_DIR"), "/openmpi.rs"));
    }
    #[cfg_attr(site = "4", path = "series_4.rs")]
    #[cfg_attr(site = "5", path = "series_5.rs")]
    mod series;

    #[path = "modules.rs"]
    pub mod modules;
}

/// Evaluates a path such as `component::fits()` in the modules of one layout.
macro_rules! in_layout {
    ($layout:expr, $($call:tt)+) => {
        match $layout {
            #[cfg(any(site = "4", site = "5"))]
            Layout::Site => site::modules::$($call)+,
            #[cfg(not(any(site = "4", site = "5")))]
            Layout::Site => unreachable!("this build read no headers"),
            Layout::OpenMpi41 => openmpi_41::modules::$($call)+,
            Layout::OpenMpi50 => openmpi_50::modules::$($call)+,
        }
    };
}

/// A component's header is alike in every series, and 5.0's MTL component is 4.1's with one more
/// field at its end.
use openmpi_50::ffi::{self, mca_base_component_t, mca_mtl_base_component_2_0_0_t};

#[unsafe(no_mangle)]
static mut mca_mtl_tagmq_component: mca_mtl_base_component_2_0_0_t = {
    // SAFETY: all zeroes are valid for this C structure, and mean "none" in each field.
    let mut component: mca_mtl_base_component_2_0_0_t = unsafe { std::mem::zeroed() };
    component.mtl_version = header("mtl", register_mtl);
    component
};

/// Open MPI's own check of versions passes for every series, although their structures differ.
extern "C" fn register_mtl() -> c_int {
    match chosen_layout() {
        Ok(layout) => {
            let component = &raw mut mca_mtl_tagmq_component;
            // SAFETY: it is our component, which Open MPI reads again only after this call.
            unsafe { in_layout!(layout, component::register(component.cast())) };
            ffi::OPAL_SUCCESS
        }
        Err(refusal) => {
            log::print(&refusal);
            ffi::OPAL_ERR_NOT_AVAILABLE
        }
    }
}

/// The layout that fits the running Open MPI, or why the plugin must decline.
fn chosen_layout() -> Result<Layout, String> {
    let version = running_version();
    Layout::for_version(&version).map_err(|unknown| unknown.to_string())?;
    let fits = |&layout: &Layout| in_layout!(layout, component::fits());
    let layout = Layout::candidates(&version).find(fits).ok_or_else(|| {
        format!(
            "the structures of this Open MPI {version} are not those that tagmq knows, as in a \
             debug build or one configured without ULFM; build tagmq with MPICC set to its mpicc, \
             which needs its internal headers, or use an ordinary build"
        )
    })?;
    // SAFETY: where this variable exists, it is a `bool` that start-up has already set.
    if symbols::address::<bool>(c"ompi_ftmpi_enabled").is_some_and(|is_on| unsafe { is_on.read() })
    {
        return Err(
            "fault tolerance (ULFM) is switched on, and Open MPI gives an MTL no part in \
                    it; run without --with-ft, or use mpirun with --mca pml ob1"
                .into(),
        );
    }
    Ok(layout)
}

fn running_version() -> String {
    let (mut text, mut len) = ([0_u8; 8192], 0);
    // SAFETY: the buffer is longer than MPI allows the text to be. The call is legal at any time.
    unsafe { ffi::PMPI_Get_library_version(text.as_mut_ptr().cast(), &mut len) };
    let text = CStr::from_bytes_until_nul(&text).unwrap_or_default();
    let text = text.to_string_lossy();
    let version = text.split(',').next().unwrap_or_default();
    version.trim_start_matches("Open MPI v").into()
}

/// What Open MPI reads of a component before registering it. The type's version is 2.0.0.
const fn header(framework: &str, register: extern "C" fn() -> c_int) -> mca_base_component_t {
    mca_base_component_t {
        mca_major_version: ffi::MCA_BASE_VERSION_MAJOR as c_int,
        mca_minor_version: ffi::MCA_BASE_VERSION_MINOR as c_int,
        mca_release_version: 0,
        mca_project_name: c_array("ompi"),
        mca_project_major_version: 0,
        mca_project_minor_version: 0,
        mca_project_release_version: 0,
        mca_type_name: c_array(framework),
        mca_type_major_version: 2,
        mca_type_minor_version: 0,
        mca_type_release_version: 0,
        mca_component_name: c_array("tagmq"),
        mca_component_major_version: number(env!("CARGO_PKG_VERSION_MAJOR")),
        mca_component_minor_version: number(env!("CARGO_PKG_VERSION_MINOR")),
        mca_component_release_version: number(env!("CARGO_PKG_VERSION_PATCH")),
        mca_open_component: None,
        mca_close_component: None,
        mca_query_component: None,
        mca_register_component_params: Some(register),
        mca_component_flags: 0,
        reserved: c_array(""),
    }
}

const fn number(text: &str) -> c_int {
    match c_int::from_str_radix(text, 10) {
        Ok(number) => number,
        Err(_) => panic!("a version is made of numbers"),
    }
}

//! Offers the component to an Open MPI that loads none from files, such as PyPI's.
//!
//! There the plugin is in `LD_PRELOAD`, so the linker gives it the call by which each framework
//! gathers its components. Nothing runs before that, so a process that uses no MPI is left alone,
//! and it does not matter when a program such as Python loads Open MPI.
#![allow(dead_code, reason = "the linker finds these by name")]

use std::ffi::{c_char, c_int};
use std::sync::OnceLock;

use super::abi::ffi::{self, mca_base_framework_t};
use super::abi::{self, symbols};
use super::mtl::{decline, mca_mtl_tagmq_component};
use super::objects::framework::{self, Framework};

type Find = unsafe extern "C" fn(*const c_char, *mut mca_base_framework_t, bool, bool) -> c_int;

/// # Safety
/// Only Open MPI may call it, as it would its own function of this name.
#[cfg_attr(plugin, unsafe(no_mangle))]
unsafe extern "C" fn mca_base_component_find(
    folder: *const c_char,
    framework: *mut mca_base_framework_t,
    takes_all: bool,
    opens_files: bool,
) -> c_int {
    static THEIRS: OnceLock<Option<Find>> = OnceLock::new();
    // SAFETY: the function has had this type in every release.
    let theirs =
        THEIRS.get_or_init(|| unsafe { symbols::hidden_function(c"mca_base_component_find") });
    // SAFETY: a framework's name is its second field in every release, and the arguments are
    // Open MPI's own.
    unsafe {
        if framework::text((*framework).framework_name) == "mtl" {
            offer(framework, takes_all);
        }
        theirs.map_or(ffi::OPAL_ERR_NOT_AVAILABLE, |find| {
            find(folder, framework, takes_all, opens_files)
        })
    }
}

/// Open MPI then registers the component as one of its own, and passes over a file of that name.
///
/// # Safety
/// It must be the MTL framework, about to gather its components.
unsafe fn offer(framework: *mut mca_base_framework_t, takes_all: bool) {
    if let Err(refusal) = abi::load() {
        return decline(&refusal);
    }
    // SAFETY: the layout is now known, the list has been made, and only this thread uses it.
    unsafe {
        let selection = framework::text((*framework).framework_selection);
        let is_named = !selection.starts_with('^') && selection.split(',').any(|it| it == "tagmq");
        let framework = Framework::new(framework);
        let is_wanted = takes_all || is_named || framework.admits("tagmq");
        if is_wanted
            && framework
                .components()
                .iter()
                .all(|(name, _)| name != "tagmq")
        {
            framework.add((&raw mut mca_mtl_tagmq_component).cast());
        }
    }
}

/// AddressSanitizer would stop a program in which any library comes before its own. This one
/// replaces none of the functions that it watches.
#[cfg_attr(plugin, unsafe(no_mangle))]
extern "C" fn __asan_default_options() -> *const c_char {
    c"verify_asan_link_order=0".as_ptr()
}

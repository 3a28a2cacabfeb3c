//! The MTL component that Open MPI loads, and its module.

use std::ffi::c_int;

use super::abi::ffi::{
    self, mca_base_component_data_t, mca_base_component_t, mca_base_module_2_0_0_t,
    mca_mtl_base_module_t,
};
use super::abi::{self, FROM_GROUP, SUCCESS, abi, symbols};
use super::objects::framework;
use super::output::log;
use super::p2p::adapter;
use super::{lifecycle, variables};

/// Above every stock layer, so that a site which installs the plugin gets it by default.
const PRIORITY: c_int = 100;

/// An MTL's component is laid out so in every series, except that 4.1's lacks the last field.
#[repr(C)]
pub struct Component {
    header: mca_base_component_t,
    data: mca_base_component_data_t,
    /// From 5.0 on it is passed a third argument, which concerns only Open MPI's own packing. The
    /// calling conventions of x86-64 and AArch64 let a function leave that out.
    init: extern "C" fn(bool, bool) -> *mut mca_mtl_base_module_t,
    accelerator_support: bool,
}

/// The symbol that Open MPI looks for in the file.
#[cfg_attr(plugin, unsafe(no_mangle))]
#[allow(
    dead_code,
    non_upper_case_globals,
    reason = "Open MPI finds it by name"
)]
pub static mut mca_mtl_tagmq_component: Component = Component {
    header: mca_base_component_t {
        mca_register_component_params: Some(register),
        mca_query_component: Some(query),
        ..framework::header("mtl", (2, 0))
    },
    data: mca_base_component_data_t {
        param_field: 0,
        reserved: [0; 32],
    },
    init,
    accelerator_support: false,
};

static mut MODULE: mca_mtl_base_module_t = mca_mtl_base_module_t {
    mtl_max_contextid: FROM_GROUP as c_int - 1,
    mtl_max_tag: c_int::MAX,
    mtl_request_size: 0,
    // Knowing every peer from the start lets us refuse strangers, and report a missing route early.
    mtl_flags: ffi::MCA_MTL_BASE_FLAG_REQUIRE_WORLD,
    mtl_add_procs: Some(lifecycle::add_procs),
    mtl_del_procs: Some(lifecycle::del_procs),
    mtl_finalize: Some(lifecycle::finalize),
    mtl_send: Some(adapter::send),
    mtl_isend: Some(adapter::isend),
    mtl_irecv: Some(adapter::irecv),
    mtl_iprobe: Some(adapter::iprobe),
    mtl_imrecv: Some(adapter::imrecv),
    mtl_improbe: Some(adapter::improbe),
    mtl_cancel: Some(adapter::cancel),
    mtl_add_comm: Some(lifecycle::add_comm),
    mtl_del_comm: Some(lifecycle::del_comm),
};

/// Open MPI's own check of versions passes for every series, although their structures differ.
/// Tools call this without ever opening the component, so it starts nothing.
extern "C" fn register() -> c_int {
    if let Err(refusal) = abi::load().and_then(|()| refuse_fault_tolerance()) {
        decline(&refusal);
        return ffi::OPAL_ERR_NOT_AVAILABLE;
    }
    let [major, minor] = abi().series.map(|number| number as c_int);
    // SAFETY: both are ours, and Open MPI reads them again only after this call.
    unsafe {
        let header = &raw mut mca_mtl_tagmq_component.header;
        (
            (*header).mca_project_major_version,
            (*header).mca_project_minor_version,
        ) = (major, minor);
        MODULE.mtl_flags |= abi().mtl_flags;
        variables::register(header);
    }
    SUCCESS
}

/// Says why the plugin cannot serve. A rank that may use no other layer ends here, because under
/// fault tolerance the launcher counts a rank's status as a failure, but not Open MPI's own abort.
pub fn decline(refusal: &str) {
    let is = |name, value: &str| {
        std::env::var(name)
            .is_ok_and(|it| it.split(',').all(|it| it == value || it == "monitoring"))
    };
    let is_rank = std::env::var_os("PMIX_RANK").is_some();
    if is_rank && is("OMPI_MCA_pml", "cm") && is("OMPI_MCA_mtl", "tagmq") {
        log::exit(refusal);
    }
    log::print(refusal);
}

fn refuse_fault_tolerance() -> Result<(), String> {
    // SAFETY: it is a `bool` that start-up has already set.
    let read = |is_on: std::ptr::NonNull<bool>| unsafe { is_on.read() };
    match symbols().ompi_ftmpi_enabled.map(read) {
        Some(true) => Err(
            "fault tolerance (ULFM) is switched on, and Open MPI gives an MTL no \
                           part in it; run without --with-ft, or use mpirun with --mca pml ob1"
                .into(),
        ),
        _ => Ok(()),
    }
}

unsafe extern "C" fn query(
    module: *mut *mut mca_base_module_2_0_0_t,
    priority: *mut c_int,
) -> c_int {
    // SAFETY: both are the caller's places for these results.
    unsafe { (*module, *priority) = ((&raw mut MODULE).cast(), PRIORITY) };
    SUCCESS
}

extern "C" fn init(_: bool, is_multiple: bool) -> *mut mca_mtl_base_module_t {
    // SAFETY: this is the MTL's `init`.
    if let Err(error) = unsafe { lifecycle::start(is_multiple) } {
        // Declining would let this rank alone carry on with another layer, or bury the cause.
        log::exit(&error);
    }
    &raw mut MODULE
}

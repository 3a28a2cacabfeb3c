//! The MTL's entries for messages. pml/cm calls them from those of its entries that `tables.rs`
//! leaves in place, and each of its requests is then served by one of ours.
//!
//! pml/cm keeps what it passes alive until a blocking call returns, or until the request's callback.

use std::ffi::c_int;
use std::ptr;

use super::completion;
use super::observer::Unobserved;
use super::probe::{self, Probe};
use super::receive::{self, Receive};
use super::request::{Owner, Send};
use super::send;
use crate::openmpi::abi::ffi::{
    mca_mtl_base_module_t as Module, mca_mtl_request_t, mca_pml_base_send_mode_t as SendMode,
    ompi_communicator_t, ompi_datatype_t, ompi_message_t, ompi_status_public_t as Status,
    opal_convertor_t,
};
use crate::openmpi::abi::{SUCCESS, abi, symbols};
use crate::openmpi::lock::lock;
use crate::openmpi::objects::buffer::Data;
use crate::openmpi::objects::comm::Comm;

/// # Safety
/// The convertor must be one that pml/cm has passed, for a send if `is_send`.
unsafe fn data(convertor: *mut opal_convertor_t, is_send: bool) -> Data {
    // SAFETY: with any length, its datatype and its count are filled in.
    unsafe {
        let convertor = (abi().convertor)(convertor.cast());
        if convertor.len == 0 {
            return Data::new(ptr::null(), 0, symbols().ompi_mpi_byte);
        }
        let datatype = convertor.datatype.cast::<ompi_datatype_t>();
        // Up to Open MPI 4.1.5, most contiguous sends get a half-built convertor, whose base
        // already includes the type's lower bound.
        let base = match is_send && !convertor.is_prepared_to_send {
            true => (convertor.base).wrapping_offset((*datatype).super_.true_lb.wrapping_neg()),
            false => convertor.base,
        };
        Data::new(base.cast(), convertor.count, datatype)
    }
}

pub unsafe extern "C" fn send(
    _: *mut Module,
    comm: *mut ompi_communicator_t,
    rank: c_int,
    tag: c_int,
    convertor: *mut opal_convertor_t,
    mode: SendMode,
) -> c_int {
    // SAFETY: pml/cm keeps both until we return.
    let (comm, data) = unsafe { (Comm::new(comm), data(convertor, true)) };
    let kind = send::kind(mode);
    Send {
        comm,
        rank,
        tag,
        kind,
        data,
    }
    .block(&mut Unobserved)
}

pub unsafe extern "C" fn isend(
    _: *mut Module,
    comm: *mut ompi_communicator_t,
    rank: c_int,
    tag: c_int,
    convertor: *mut opal_convertor_t,
    mode: SendMode,
    _blocking: bool,
    theirs: *mut mca_mtl_request_t,
) -> c_int {
    // SAFETY: pml/cm keeps both until the callback.
    let (comm, data) = unsafe { (Comm::new(comm), data(convertor, true)) };
    let kind = send::kind(mode);
    let send = Send {
        comm,
        rank,
        tag,
        kind,
        data,
    };
    let request = send.prepare();
    request.set_owner(Owner::Pml(theirs));
    send::start(request, &mut Unobserved);
    SUCCESS
}

pub unsafe extern "C" fn irecv(
    _: *mut Module,
    comm: *mut ompi_communicator_t,
    source: c_int,
    tag: c_int,
    convertor: *mut opal_convertor_t,
    theirs: *mut mca_mtl_request_t,
) -> c_int {
    // SAFETY: pml/cm keeps both until the callback.
    let (comm, data) = unsafe { (Comm::new(comm), data(convertor, false)) };
    let (plugin, request) = Receive {
        comm,
        source,
        tag,
        data,
    }
    .prepare();
    request.set_owner(Owner::Pml(theirs));
    receive::start(plugin, request);
    SUCCESS
}

pub unsafe extern "C" fn iprobe(
    module: *mut Module,
    comm: *mut ompi_communicator_t,
    source: c_int,
    tag: c_int,
    is_found: *mut c_int,
    status: *mut Status,
) -> c_int {
    // SAFETY: the arguments are the same, and no message asks for a plain probe.
    unsafe { improbe(module, comm, source, tag, is_found, ptr::null_mut(), status) }
}

pub unsafe extern "C" fn improbe(
    _: *mut Module,
    comm: *mut ompi_communicator_t,
    source: c_int,
    tag: c_int,
    is_found: *mut c_int,
    message: *mut *mut ompi_message_t,
    status: *mut Status,
) -> c_int {
    // SAFETY: the communicator is alive, and the places for results are the caller's.
    unsafe {
        let (comm, is_blocking) = (Comm::new(comm), false);
        Probe {
            comm,
            source,
            tag,
            is_blocking,
        }
        .run(is_found, message, status)
        .0
    }
}

pub unsafe extern "C" fn imrecv(
    _: *mut Module,
    convertor: *mut opal_convertor_t,
    message: *mut *mut ompi_message_t,
    theirs: *mut mca_mtl_request_t,
) -> c_int {
    // SAFETY: pml/cm keeps the convertor until the callback, and `improbe` made the message.
    unsafe {
        probe::receive_message(
            message,
            data(convertor, false),
            Owner::Pml(theirs),
            |_, _| (),
        )
    };
    SUCCESS
}

/// Their request may be complete or never have started, so nothing is read from it.
pub extern "C" fn cancel(_: *mut Module, theirs: *mut mca_mtl_request_t, _flag: c_int) -> c_int {
    let mut plugin = lock();
    let ours = (plugin.pool().active()).find(|request| request.owner() == Owner::Pml(theirs));
    if let Some(request) = ours {
        completion::cancel(plugin, request);
    }
    SUCCESS
}

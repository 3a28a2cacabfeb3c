//! The MTL's entries for messages. pml/cm calls them when our PML table is not installed, and
//! each of its requests is then served by one of ours.
//!
//! pml/cm keeps what it passes alive until a blocking call returns, or until the request's callback.

use std::ffi::c_int;
use std::ptr;

use super::any_request::status;
use super::buffer::Data;
use super::comm::Comm;
use super::datatype::Cursor;
use super::ffi::{
    self, mca_mtl_base_module_t as Module, mca_mtl_request_t, mca_pml_base_send_mode_t as SendMode,
    ompi_communicator_t, ompi_message_t, ompi_status_public_t as Status, opal_convertor_t,
};
use super::lock::lock;
use super::probe::{self, Probe};
use super::receive::{self, Receive};
use super::request::{Kind, Owner};
use super::send::{self, Send};
use super::{SUCCESS, completion, object};

/// # Safety
/// The convertor must be one that pml/cm has passed, for a send if `is_send`.
unsafe fn data(convertor: *mut opal_convertor_t, is_send: bool) -> Data {
    // SAFETY: these fields are filled in, and with any length so are the datatype and the count.
    unsafe {
        let convertor = &*convertor;
        if convertor.local_size == 0 {
            return Data::new(ptr::null(), 0, (&raw const ffi::ompi_mpi_byte).cast());
        }
        // Up to Open MPI 4.1.5, most contiguous sends get a half-built convertor. It lacks this
        // flag, and its base already includes the type's lower bound.
        let base = match is_send && convertor.flags & ffi::CONVERTOR_SEND == 0 {
            true => convertor
                .pBaseBuf
                .wrapping_offset((*convertor.pDesc).true_lb.wrapping_neg()),
            false => convertor.pBaseBuf,
        };
        Data::new(base.cast(), convertor.count, convertor.pDesc.cast())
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
    .block()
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
    if kind == Kind::BufferedSend && object::is_threaded() {
        send_copy(send, theirs);
    } else {
        let request = send.prepare();
        request.set_owner(Owner::Pml(theirs));
        send::start(request);
    }
    SUCCESS
}

/// pml/cm completes and frees a buffered send once we return, when another thread could be inside
/// its callback. So the callback runs now, and a copy is sent.
fn send_copy(send: Send, theirs: *mut mca_mtl_request_t) {
    let mut bytes = vec![0; send.data.len()];
    Cursor::new(send.data).pack(0, &mut bytes);
    let copy = send.request();
    copy.set_staging(bytes);
    copy.set_owner(Owner::Detached {
        is_in_attached_buffer: false,
    });
    drop(send::start(copy));
    completion::call_pml(
        theirs,
        status(send.comm.key(send.tag), send.data.len(), SUCCESS),
    );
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
    }
}

pub unsafe extern "C" fn imrecv(
    _: *mut Module,
    convertor: *mut opal_convertor_t,
    message: *mut *mut ompi_message_t,
    theirs: *mut mca_mtl_request_t,
) -> c_int {
    // SAFETY: pml/cm keeps the convertor until the callback, and `improbe` made the message.
    unsafe { probe::receive_message(message, data(convertor, false), Owner::Pml(theirs)) };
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

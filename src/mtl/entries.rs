//! The entry points that poll, receive, probe and cancel.

use std::ffi::c_int;

use super::buffer::Buffer;
use super::ffi::{
    self, mca_mtl_base_module_t as Module, mca_mtl_request_t, ompi_communicator_t as Comm,
    ompi_message_t, ompi_status_public_t as Status, opal_convertor_t as Convertor,
};
use super::live::{Live, PEER_FAILED};
use super::lock::{self, Guard, lock};
use super::requests::Waiter;
use super::{SUCCESS, envelope, turns};
use crate::engine::{Claim, Engine, Envelope, Outcome};
use crate::matching::Pattern;

/// Open MPI yields only when it knows of oversubscription. We do after this long in any case.
const POLLS_BEFORE_YIELDING: u32 = 8192;
const POLLS_PER_YIELD: u32 = 256;

pub extern "C" fn progress() -> c_int {
    let Some(mut plugin) = lock::try_lock() else {
        return 0;
    };
    plugin.polls = plugin.polls.wrapping_add(1);
    let is_active = plugin.worker.progress();
    plugin.attend_if_needed();
    if is_active || !plugin.worker.engine.client.finished.is_empty() {
        plugin.empty_polls = 0;
        plugin.run_callbacks();
        return 1;
    }
    plugin.empty_polls += 1;
    if plugin.empty_polls == POLLS_BEFORE_YIELDING {
        plugin.empty_polls -= POLLS_PER_YIELD;
        drop(plugin);
        std::thread::yield_now();
    }
    0
}

pub unsafe extern "C" fn irecv(
    _: *mut Module,
    comm: *mut Comm,
    source: c_int,
    tag: c_int,
    convertor: *mut Convertor,
    request: *mut mca_mtl_request_t,
) -> c_int {
    // SAFETY: Open MPI vouches for all of them until the callback.
    unsafe {
        let request = Live::of_pml(request);
        turns::adopt_receive(request);
        post(lock(), comm, source, tag, Buffer::whole(convertor), request);
    }
    SUCCESS
}

/// # Safety
/// The communicator must have that source, and stay alive until the callback.
#[inline(always)]
pub unsafe fn post(
    mut plugin: Guard,
    comm: *mut Comm,
    source: c_int,
    tag: c_int,
    buffer: Buffer,
    request: Live,
) {
    // SAFETY: the caller vouches for it.
    let pattern = envelope::pattern(unsafe { &*comm }, source, tag);
    if let Some(handle) = plugin
        .worker
        .engine
        .receive(pattern, request.into_receive(comm, buffer))
    {
        request.set_handle(handle);
        // SAFETY: as above.
        if !plugin.has_failed_peers || !unsafe { plugin.has_failed(comm, source) } {
            return;
        }
        plugin.worker.engine.end_receive(handle, Outcome::Failed);
    }
    plugin.leave();
}

/// Looks, and on a miss polls and looks again, as pml/cm runs no progress for a probe.
///
/// # Safety
/// The communicator must be alive, and `status` null or valid.
unsafe fn search<T>(
    (comm, source, tag): (*mut Comm, c_int, c_int),
    status: *mut Status,
    look: impl Fn(&mut Engine<super::requests::Requests>, Pattern) -> Option<(T, Envelope)>,
) -> Result<Option<(T, Envelope)>, c_int> {
    // SAFETY: the caller vouches for it.
    let pattern = envelope::pattern(unsafe { &*comm }, source, tag);
    let mut plugin = lock();
    let mut found = look(&mut plugin.worker.engine, pattern);
    if found.is_none() {
        drop(plugin);
        // SAFETY: we hold no guard.
        unsafe { ffi::opal_progress() };
        plugin = lock();
        found = look(&mut plugin.worker.engine, pattern);
    }
    plugin.stall.note_probe(found.is_none().then_some(pattern));
    match &found {
        // SAFETY: the caller vouches for it.
        Some((_, message)) if !status.is_null() => unsafe {
            envelope::describe(status, message.key, message.len)
        },
        // SAFETY: as above.
        None if plugin.has_failed_peers && unsafe { plugin.has_failed(comm, source) } => {
            plugin.tell_of_failures();
            return Err(PEER_FAILED);
        }
        _ => {}
    }
    Ok(found)
}

pub unsafe extern "C" fn iprobe(
    _: *mut Module,
    comm: *mut Comm,
    source: c_int,
    tag: c_int,
    is_found: *mut c_int,
    status: *mut Status,
) -> c_int {
    // SAFETY: Open MPI vouches for all of them until we return.
    unsafe {
        let result = search((comm, source, tag), status, |engine, pattern| {
            Some(((), engine.probe(pattern)?))
        });
        *is_found = matches!(result, Ok(Some(_))).into();
        result.err().unwrap_or(SUCCESS)
    }
}

pub unsafe extern "C" fn improbe(
    _: *mut Module,
    comm: *mut Comm,
    source: c_int,
    tag: c_int,
    is_found: *mut c_int,
    handle: *mut *mut ompi_message_t,
    status: *mut Status,
) -> c_int {
    // SAFETY: Open MPI vouches for all of them until we return, and a new message is ours to fill.
    unsafe {
        (*is_found, *handle) = (0, ffi::tagmq_message_null());
        let result = search((comm, source, tag), status, Engine::claim);
        let Ok(Some((Claim(claim), envelope))) = result else {
            return result.err().unwrap_or(SUCCESS);
        };
        let Some(message) = ffi::tagmq_message_alloc().as_mut() else {
            return ffi::MPI_ERR_NO_MEM as c_int;
        };
        (message.comm, message.peer, message.count) =
            (comm, envelope.key.source() as c_int, envelope.len);
        // The program may free the communicator before it receives the message.
        ffi::tagmq_retain(comm.cast());
        message.req_ptr = std::ptr::without_provenance_mut(claim as usize);
        (*is_found, *handle) = (1, message);
    }
    SUCCESS
}

pub unsafe extern "C" fn imrecv(
    _: *mut Module,
    convertor: *mut Convertor,
    handle: *mut *mut ompi_message_t,
    request: *mut mca_mtl_request_t,
) -> c_int {
    // SAFETY: Open MPI vouches for all of them, and `improbe` made the message. pml/cm leaves it
    // to us to free that and to clear the handle.
    let (claim, receive) = unsafe {
        let message = handle.replace(ffi::tagmq_message_null());
        let (claim, comm) = (Claim((*message).req_ptr.addr() as u32), (*message).comm);
        ffi::tagmq_message_return(message);
        // pml/cm's request holds it from here on.
        ffi::tagmq_release(comm.cast());
        let request = Live::of_pml(request);
        turns::adopt_receive(request);
        (claim, request.into_receive(comm, Buffer::whole(convertor)))
    };
    let mut plugin = lock();
    plugin.worker.engine.receive_claimed(claim, receive);
    plugin.leave();
    SUCCESS
}

/// The request may be of either kind, complete, or never started. Only one that the engine holds
/// under its own handle is touched.
pub unsafe extern "C" fn cancel(
    _: *mut Module,
    request: *mut mca_mtl_request_t,
    _flag: c_int,
) -> c_int {
    // SAFETY: its memory is valid, and we call back only if the engine still holds it.
    let request = unsafe { Live::new(request) };
    let mut plugin = lock();
    let (engine, handle) = (&mut plugin.worker.engine, request.handle());
    engine.cancel_receive(handle, |receive| receive.0 == request);
    engine.cancel_send(handle, |send| send.waiter == Waiter::Request(request));
    plugin.leave();
    SUCCESS
}

//! The entry points that send. Each tries the inject path first, before it builds a request.

use std::ffi::c_int;
use std::sync::atomic::{AtomicI32, Ordering};

use super::buffer::Buffer;
use super::ffi::{
    self, mca_mtl_base_module_t as Module, mca_mtl_request_t, mca_pml_base_send_mode_t as SendMode,
    ompi_communicator_t as Comm, opal_convertor_t as Convertor,
};
use super::live::{Live, PEER_FAILED};
use super::lock::{Guard, lock};
use super::requests::{Send, UNFINISHED, Waiter};
use super::{SUCCESS, envelope, peers, turns};
use crate::engine::{Mode, Outcome, PeerId, Started};
use crate::matching::Key;

/// A send that the inject path did not finish.
struct Unfinished {
    plugin: Guard,
    peer: PeerId,
    key: Key,
    buffer: Buffer,
    mode: Mode,
}

enum Attempt {
    Finished(Guard),
    Unfinished(Unfinished),
}

pub unsafe extern "C" fn send(
    _: *mut Module,
    comm: *mut Comm,
    rank: c_int,
    tag: c_int,
    convertor: *mut Convertor,
    mode: SendMode,
) -> c_int {
    // SAFETY: Open MPI vouches for all of them until we return.
    unsafe { send_buffer(comm, rank, tag, Buffer::to_send(convertor), mode) }
}

/// # Safety
/// The communicator must have that rank.
#[inline(always)]
pub unsafe fn send_buffer(
    comm: *mut Comm,
    rank: c_int,
    tag: c_int,
    buffer: Buffer,
    mode: SendMode,
) -> c_int {
    // SAFETY: the caller vouches for both.
    let Some(peer) = (unsafe { peers::resolve(comm, rank) }) else {
        return PEER_FAILED;
    };
    // SAFETY: as above.
    match attempt(unsafe { &*comm }, peer, tag, buffer, mode) {
        Attempt::Finished(_) => SUCCESS,
        Attempt::Unfinished(send) => send.wait(),
    }
}

pub unsafe extern "C" fn isend(
    _: *mut Module,
    comm: *mut Comm,
    rank: c_int,
    tag: c_int,
    convertor: *mut Convertor,
    mode: SendMode,
    _blocking: bool,
    request: *mut mca_mtl_request_t,
) -> c_int {
    let is_buffered = mode == ffi::MCA_PML_BASE_SEND_BUFFERED;
    // SAFETY: Open MPI vouches for all of them until the callback.
    let (attempt, request) = unsafe {
        let request = Live::of_pml(request);
        turns::adopt_send(request, is_buffered);
        let buffer = Buffer::to_send(convertor);
        let peer = peers::resolve(comm, rank);
        let attempt = peer.map(|peer| attempt(&*comm, peer, tag, buffer, mode));
        (attempt, request)
    };
    match attempt {
        Some(Attempt::Finished(plugin)) => plugin.leave_with(request, Outcome::Done),
        Some(Attempt::Unfinished(send)) => send.start(request, is_buffered),
        // An error returned from here would leak the request, so it is completed with one.
        None => fail(request),
    }
    SUCCESS
}

/// A send that is already over gets the shared, finished request, as under Open MPI's own layer.
///
/// # Safety
/// The communicator must be alive.
#[inline(always)]
pub unsafe fn start_light(
    comm: *mut Comm,
    peer: PeerId,
    tag: c_int,
    buffer: Buffer,
    mode: SendMode,
) -> *mut ffi::ompi_request_t {
    // SAFETY: the caller vouches for it.
    let Attempt::Unfinished(mut send) = attempt(unsafe { &*comm }, peer, tag, buffer, mode) else {
        return &raw mut ffi::ompi_request_empty;
    };
    // SAFETY: as above, and nobody else has the new request.
    let (owner, request) = unsafe {
        let (owner, request) = send.plugin.lights.start(comm);
        envelope::describe(&raw mut (*owner).req_status, send.key, buffer.len);
        (owner, request)
    };
    send.start(request, false);
    owner
}

#[inline(always)]
fn attempt(comm: &Comm, peer: PeerId, tag: c_int, buffer: Buffer, mode: SendMode) -> Attempt {
    let key = envelope::key(comm, tag);
    let mode = if mode == ffi::MCA_PML_BASE_SEND_SYNCHRONOUS {
        Mode::Synchronous
    } else {
        Mode::Standard
    };
    let mut plugin = lock();
    if mode == Mode::Standard
        && let Some(bytes) = buffer.bytes()
        && plugin.worker.inject(peer, key, bytes).is_sent()
    {
        return Attempt::Finished(plugin);
    }
    Attempt::Unfinished(Unfinished {
        plugin,
        peer,
        key,
        buffer,
        mode,
    })
}

#[cold]
fn fail(request: Live) {
    lock().leave_with(request, Outcome::Failed);
}

impl Unfinished {
    #[inline(always)]
    fn submit(&mut self, waiter: Waiter) -> Started<Send> {
        let request = Send {
            buffer: self.buffer,
            waiter,
            peer: self.peer,
        };
        self.plugin
            .worker
            .send(self.peer, self.key, self.mode, request)
    }

    #[inline(never)]
    fn start(mut self, request: Live, is_buffered: bool) {
        let waiter = if is_buffered {
            Waiter::Buffered(request)
        } else {
            Waiter::Request(request)
        };
        match self.submit(waiter) {
            Started::Finished(_) => self.plugin.leave_with(request, Outcome::Done),
            Started::Pending(handle) => {
                request.set_handle(handle);
                self.plugin.leave();
            }
        }
    }

    /// Collectives, one-sided calls and I/O all need Open MPI's whole progress meanwhile.
    #[inline(never)]
    fn wait(mut self) -> c_int {
        let result = AtomicI32::new(UNFINISHED);
        if let Started::Finished(_) = self.submit(Waiter::Blocking(&result)) {
            return SUCCESS;
        }
        self.plugin.leave();
        while result.load(Ordering::Acquire) == UNFINISHED {
            // SAFETY: we hold no guard.
            unsafe { ffi::opal_progress() };
        }
        let result = result.into_inner();
        if result != SUCCESS {
            // Another thread may have found the failure, and not yet have explained it.
            lock().leave();
        }
        result
    }
}

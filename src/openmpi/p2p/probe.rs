//! Probes, and the handles of the messages that matched probes take.

use std::ffi::c_int;
use std::{mem, ptr};

use super::receive::{self, Receive};
use super::request::{Owner, Request};
use super::wait::{self, Awaited};
use super::{completion, progress};
use crate::engine::{Claim, Envelope, PeerId};
use crate::matching::Pattern;
use crate::openmpi::abi::ffi::{self, ompi_message_t, ompi_status_public_t};
use crate::openmpi::abi::{SUCCESS, abi, symbols};
use crate::openmpi::lock::{Guard, lock};
use crate::openmpi::objects::any_request::{give_status, status};
use crate::openmpi::objects::buffer::Data;
use crate::openmpi::objects::comm::Comm;
use crate::openmpi::objects::handles::HandleTable;
use crate::openmpi::objects::object;
use crate::openmpi::plugin::Plugin;

/// This is a probe as its call describes it.
#[derive(Clone, Copy)]
pub struct Probe {
    pub comm: Comm,
    pub source: c_int,
    pub tag: c_int,
    pub is_blocking: bool,
}

type Found = (Option<Claim>, Envelope);

impl Probe {
    /// With a `message` it is a matched probe. A blocking one has no `is_found`. Returns the
    /// call's result, and the sender of what was found.
    ///
    /// # Safety
    /// Each pointer must be null or valid for writes.
    #[inline(always)]
    pub unsafe fn run(
        self,
        is_found: *mut c_int,
        message: *mut *mut ompi_message_t,
        into: *mut ompi_status_public_t,
    ) -> (c_int, Option<PeerId>) {
        let (mut plugin, result) = self.search(!message.is_null());
        let found = result.unwrap_or_default();
        let handle = match found {
            Some((Some(claim), envelope)) => new_message(&mut plugin, self.comm, claim, envelope),
            _ => null_message(),
        };
        // SAFETY: those that are not null are valid.
        unsafe {
            if !is_found.is_null() {
                *is_found = found.is_some().into();
            }
            if !message.is_null() {
                *message = handle;
            }
            if let Some((_, Envelope { key, len })) = found {
                give_status(into, status(key, len, SUCCESS));
            }
        }
        let source = found.and_then(|(_, it)| self.comm.source(it.key.source() as c_int));
        (result.err().unwrap_or(SUCCESS), source)
    }

    #[inline(always)]
    fn pattern(self) -> Pattern {
        self.comm.pattern(self.source, self.tag)
    }

    /// With `claims`, it takes the message that it finds.
    #[inline(always)]
    pub fn search(self, claims: bool) -> (Guard, Result<Option<Found>, c_int>) {
        let peer = self.comm.source(self.source);
        let (mut found, mut has_failed) = (None, false);
        // A copy of the pattern through the stack would wait for the stores of the last send.
        let mut is_over = |plugin: &mut Plugin| {
            found = look(plugin, self.pattern(), claims);
            plugin.why.missed_probe = found.is_none().then(|| (self.pattern(), peer));
            if let (None, Some(peer), true) = (found, peer, plugin.has_remote_peers) {
                plugin.worker.watch(peer);
            }
            has_failed = found.is_none()
                && plugin.losses.has_any()
                && plugin.losses.fails_probe(self.comm, peer, self.is_blocking);
            found.is_some() || has_failed
        };
        progress::count_call();
        let mut plugin = lock();
        if self.is_blocking {
            let (comm, source, tag) = (self.comm, self.source, self.tag);
            plugin = wait::until(plugin, Awaited::Probe { comm, source, tag }, is_over);
        } else if !is_over(&mut plugin) {
            plugin = plugin.unlocked(progress::run_open_mpi);
            is_over(&mut plugin);
        }
        if has_failed {
            plugin.explain_failure(peer);
            return (completion::report(plugin), Err(abi().peer_failed));
        }
        (plugin, Ok(found))
    }
}

#[inline(always)]
fn look(plugin: &mut Plugin, pattern: Pattern, claims: bool) -> Option<Found> {
    let worker = &mut plugin.worker;
    match claims {
        true => (worker.claim(pattern)).map(|(claim, envelope)| (Some(claim), envelope)),
        false => worker.probe(pattern).map(|envelope| (None, envelope)),
    }
}

fn null_message() -> *mut ompi_message_t {
    symbols().ompi_message_null
}

/// It holds its communicator, which the program may free before it receives the message.
#[inline(always)]
fn new_message(
    plugin: &mut Plugin,
    comm: Comm,
    claim: Claim,
    envelope: Envelope,
) -> *mut ompi_message_t {
    // SAFETY: all zeroes are valid for this C structure, and the box is new.
    let mut message = plugin.idle_messages.pop().unwrap_or_else(|| unsafe {
        let mut message: Box<ompi_message_t> = Box::new(mem::zeroed());
        object::construct((&raw mut *message).cast(), symbols().ompi_message_t_class);
        message
    });
    let holds_comm = comm.retain();
    message.req_ptr =
        ptr::without_provenance_mut((claim.0 as usize) << 1 | usize::from(holds_comm));
    (message.comm, message.count) = (comm.raw(), envelope.len);
    message.peer = envelope.key.source() as c_int;
    Box::into_raw(message)
}

/// Starts the receive of a message, and frees its handle. It shows the request to `made` first.
///
/// # Safety
/// The handle must be one that a matched probe of ours gave.
#[inline(always)]
pub unsafe fn receive_message(
    handle: *mut *mut ompi_message_t,
    data: Data,
    owner: Owner,
    made: impl FnOnce(&mut Plugin, &'static Request),
) -> (Guard, &'static Request) {
    // SAFETY: `new_message` boxed it, and it holds its communicator.
    let (comm, message) = unsafe {
        let mut message = Box::from_raw(handle.replace(null_message()));
        if message.m_f_to_c_index != ffi::MPI_UNDEFINED {
            HandleTable::messages().remove(&mut message.m_f_to_c_index);
        }
        (Comm::new(message.comm), message)
    };
    let (word, source, tag) = (message.req_ptr.addr(), message.peer, ffi::MPI_ANY_TAG);
    let (mut plugin, request) = Receive {
        comm,
        source,
        tag,
        data,
    }
    .prepare();
    plugin.idle_messages.push(message);
    if word & 1 == 1 {
        // SAFETY: this is the message's reference. The request has another, so no destructor runs.
        unsafe { object::release(comm.raw().cast()) };
    }
    if owner != Owner::Program {
        request.set_owner(owner);
    }
    made(&mut plugin, request);
    (
        receive::start_claimed(plugin, request, Claim((word >> 1) as u32)),
        request,
    )
}

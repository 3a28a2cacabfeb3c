//! Starting receives.

use std::ffi::c_int;

use super::request::{Kind, Operation, Request};
use super::{client, completion};
use crate::engine::Claim;
use crate::matching::{Handle, Pattern};
use crate::openmpi::lock::{Guard, lock};
use crate::openmpi::objects::buffer::Data;
use crate::openmpi::objects::comm::Comm;
use crate::openmpi::plugin::Plugin;

/// This is a receive as its call describes it.
#[derive(Clone, Copy)]
pub struct Receive {
    pub comm: Comm,
    pub source: c_int,
    pub tag: c_int,
    pub data: Data,
}

impl Receive {
    #[inline(always)]
    pub fn start(self) -> (Guard, &'static Request) {
        self.start_with(|_, _| ())
    }

    /// Shows its request to `made` first.
    #[inline(always)]
    pub fn start_with(
        self,
        made: impl FnOnce(&mut Plugin, &'static Request),
    ) -> (Guard, &'static Request) {
        let (mut plugin, request) = self.prepare();
        made(&mut plugin, request);
        let pattern = self.comm.pattern(self.source, self.tag);
        (post(plugin, request, pattern, self.tag), request)
    }

    /// A request for it, with its data, that has yet to start.
    #[inline(always)]
    pub fn prepare(self) -> (Guard, &'static Request) {
        let Some(span) = self.data.span() else {
            return prepare_indirect(self.comm, self.source, self.tag, &{ self.data });
        };
        let (plugin, request) = self.request();
        request.span.set(span);
        (plugin, request)
    }

    #[inline(always)]
    fn request(self) -> (Guard, &'static Request) {
        let peer = self.comm.source(self.source);
        let operation = Operation::new(Kind::Receive, peer, self.source, self.tag);
        let mut plugin = lock();
        let request = plugin.pool().take(self.comm, operation);
        (plugin, request)
    }
}

/// It takes the receive in parts, so that the quick path need not put one in memory.
#[cold]
#[inline(never)]
fn prepare_indirect(
    comm: Comm,
    source: c_int,
    tag: c_int,
    &data: &Data,
) -> (Guard, &'static Request) {
    let (plugin, request) = Receive {
        comm,
        source,
        tag,
        data,
    }
    .request();
    let is_packed_whole =
        (comm.source(source)).is_some_and(|peer| plugin.worker.packs_whole(peer, data.len()));
    (
        plugin.unlocked(|| request.set_data(data, is_packed_whole)),
        request,
    )
}

/// Starts a request that has its data.
#[inline(always)]
pub fn start(plugin: Guard, request: &'static Request) -> Guard {
    let Operation { rank, tag, .. } = request.operation.get();
    post(plugin, request, request.comm().pattern(rank, tag), tag)
}

#[inline(always)]
fn post(mut guard: Guard, request: &'static Request, pattern: Pattern, tag: c_int) -> Guard {
    let plugin = &mut *guard;
    request.activate();
    let posted = match plugin.may_end_at_once(tag) {
        true => plugin.worker.receive(pattern, request),
        false => post_to_end_later(plugin, request),
    };
    if let Some(handle) = posted {
        request.handle.set(handle);
        return guard;
    }
    completion::settle(guard)
}

#[cold]
fn post_to_end_later(plugin: &mut Plugin, request: &'static Request) -> Option<Handle> {
    let Operation { rank, tag, .. } = request.operation.get();
    let pattern = request.comm().pattern(rank, tag);
    client::deferred(&mut plugin.worker, |worker| {
        worker.receive(pattern, request)
    })
}

/// Starts a request for the message that a matched probe took.
#[inline(always)]
pub fn start_claimed(mut plugin: Guard, request: &'static Request, claim: Claim) -> Guard {
    request.activate();
    plugin.worker.receive_claimed(claim, request);
    completion::settle(plugin)
}

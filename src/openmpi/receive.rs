//! Starting receives.

use std::ffi::c_int;

use super::buffer::Data;
use super::comm::Comm;
use super::completion;
use super::lock::{Guard, lock};
use super::plugin::Plugin;
use super::request::{Kind, Operation, Request};
use crate::engine::{Claim, Outcome};
use crate::matching::{Handle, Pattern};

/// A receive, as its call describes it.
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
        let (plugin, request) = self.prepare();
        let pattern = self.comm.pattern(self.source, self.tag);
        (post(plugin, request, pattern, self.tag), request)
    }

    /// A request for it, with its data, that has yet to start.
    #[inline(always)]
    pub fn prepare(self) -> (Guard, &'static Request) {
        let operation = Operation {
            kind: Kind::Receive,
            peer: self.comm.source(self.source),
            rank: self.source,
            tag: self.tag,
        };
        let span = self.data.span();
        let mut plugin = lock();
        let request = plugin.pool().take(self.comm, operation);
        match span {
            Some(span) => request.span.set(span),
            None => plugin = set_indirect(plugin, request, self.data),
        }
        (plugin, request)
    }
}

#[inline(never)]
fn set_indirect(plugin: Guard, request: &Request, data: Data) -> Guard {
    plugin.unlocked(|| request.set_data(data))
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
        true => plugin.worker.engine.receive(pattern, request),
        false => post_to_end_later(plugin, request),
    };
    if let Some(handle) = posted {
        request.handle.set(handle);
        if !plugin.has_lost(request.operation.get().peer) {
            return guard;
        }
        plugin.worker.engine.end_receive(handle, Outcome::Failed);
    }
    completion::settle(guard)
}

#[cold]
fn post_to_end_later(plugin: &mut Plugin, request: &'static Request) -> Option<Handle> {
    let Operation { rank, tag, .. } = request.operation.get();
    let engine = &mut plugin.worker.engine;
    engine.client.must_queue = true;
    let posted = engine.receive(request.comm().pattern(rank, tag), request);
    engine.client.must_queue = false;
    posted
}

/// Starts a request for the message that a matched probe took.
#[inline(always)]
pub fn start_claimed(mut plugin: Guard, request: &'static Request, claim: Claim) -> Guard {
    request.activate();
    plugin.worker.engine.receive_claimed(claim, request);
    completion::settle(plugin)
}

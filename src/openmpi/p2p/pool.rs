//! The pool of requests. Its memory is never freed, so a stale reference is never a dangling one.

use super::request::{Methods, Operation, Request};
use crate::openmpi::abi::ffi;
use crate::openmpi::objects::buffer::Data;
use crate::openmpi::objects::comm::Comm;
use crate::openmpi::objects::object;

/// Requests are made this many at a time, so that they lie side by side.
const BATCH: usize = 32;

/// The pool owns every request, and lists those that nobody holds.
pub struct Pool {
    /// The first of a list.
    idle: Option<&'static Request>,
    batches: Vec<&'static [Request]>,
    methods: Methods,
}

/// These are what a recycled request held. Their destructors may call the plugin, so they are
/// released once the lock is free.
#[must_use]
pub struct References {
    comm: Option<*mut ffi::ompi_communicator_t>,
    data: Option<Data>,
}

impl Pool {
    pub const fn new() -> Self {
        Self {
            idle: None,
            batches: Vec::new(),
            methods: Methods {
                start: None,
                free: None,
                cancel: None,
            },
        }
    }

    /// Gives them to every request, made or yet to be.
    pub fn set_methods(&mut self, methods: Methods) {
        self.methods = methods;
        self.all().for_each(|request| request.set_methods(methods));
    }

    /// A request that the program holds, and that has yet to be given its data.
    #[inline(always)]
    pub fn take(&mut self, comm: Comm, operation: Operation) -> &'static Request {
        let request = match self.idle {
            Some(request) => request,
            None => self.grow(),
        };
        self.idle = request.next_idle.get();
        request.assign(comm, operation);
        request
    }

    /// Ends one hold, and recycles the request if that was the last.
    #[inline(always)]
    pub fn let_go(&mut self, request: &'static Request) -> Option<References> {
        if !request.end_hold() {
            return None;
        }
        request.next_idle.set(self.idle.replace(request));
        let (comm, data) = request.reset()?;
        Some(References { comm, data })
    }

    /// Every request whose operation has started and not been reported.
    pub fn active(&self) -> impl Iterator<Item = &'static Request> {
        self.all().filter(|request| request.is_active())
    }

    fn all(&self) -> impl Iterator<Item = &'static Request> {
        self.batches.iter().flat_map(|&batch| batch)
    }

    #[cold]
    fn grow(&mut self) -> &'static Request {
        let batch = Request::batch(BATCH, self.methods);
        self.batches.push(batch);
        for pair in batch.windows(2) {
            pair[0].next_idle.set(Some(&pair[1]));
        }
        &batch[0]
    }
}

impl References {
    #[inline(always)]
    pub fn release(self) {
        // SAFETY: the request had a reference to each, and has passed them to us.
        unsafe {
            if let Some(data) = self.data {
                object::release(data.datatype().cast());
            }
            if let Some(comm) = self.comm {
                object::release(comm.cast());
            }
        }
    }
}

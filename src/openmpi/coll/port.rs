//! The collectives' messages, which are the engine's own and never pass through Open MPI.

use std::cell::{Cell, RefCell};
use std::ffi::c_int;
use std::ptr;
use std::rc::Rc;

use crate::coll::{Arrival, Failure, Mail, Process, Span, Ticket};
use crate::engine::{Mode, Started};
use crate::matching::{Key, Pattern};
use crate::openmpi::abi::{SUCCESS, ffi};
use crate::openmpi::objects::buffer;
use crate::openmpi::objects::comm::Comm;
use crate::openmpi::p2p::client::Completions;
use crate::openmpi::p2p::pool::Pool;
use crate::openmpi::p2p::request::{Kind, Operation, Owner, Request};
use crate::worker::Worker;

/// This is what the collectives of all communicators share. It is used only under the lock.
pub struct Shared {
    pub process: Process,
    pool: RefCell<Pool>,
    /// Lent to the call that is running.
    worker: Cell<*mut Worker<Completions>>,
}

impl Shared {
    pub fn new(process: Process) -> Self {
        Self {
            process,
            pool: Pool::new().into(),
            worker: Cell::new(ptr::null_mut()),
        }
    }

    /// Call after taking the lock, before a port is used.
    ///
    /// # Safety
    /// Whenever a port is used from now on, the lock must be held and the worker not be in use.
    #[inline(always)]
    pub unsafe fn lend(&self, worker: &mut Worker<Completions>) {
        self.worker.set(worker);
    }
}

/// A port carries the messages of one communicator.
pub struct Port {
    pub shared: Rc<Shared>,
    pub comm: Comm,
}

impl Port {
    #[inline(always)]
    fn with_worker<T>(&self, work: impl FnOnce(&mut Worker<Completions>) -> T) -> T {
        // SAFETY: it is null, or is lent to us alone. Nothing that the worker calls comes back here.
        work(unsafe { self.shared.worker.get().as_mut() }.expect("the worker has been lent"))
    }

    #[inline(always)]
    fn pattern(&self, from: Option<usize>, tag: u64, mask: u64) -> Pattern {
        Pattern {
            key: Key::new(self.comm.context(), from.unwrap_or(0) as u32, tag),
            mask: Key::new(u32::MAX, from.map_or(0, |_| u32::MAX), mask),
        }
    }

    fn request(&self, kind: Kind, rank: Option<usize>, tag: u64, span: Span) -> &'static Request {
        let rank = rank.map_or(ffi::MPI_ANY_SOURCE, |rank| rank as c_int);
        let operation = Operation::new(kind, self.comm.source(rank), rank, tag as c_int);
        let request = self.shared.pool.borrow_mut().take(self.comm, operation);
        request.set_owner(Owner::Collective);
        // SAFETY: a call keeps its memory until it has seen every transfer end.
        (request.span).set(unsafe { buffer::Span::new(span.start(), span.len()) });
        request.activate();
        request
    }

    /// The call holds the communicator too, so this runs no destructor.
    fn recycle(&self, request: &'static Request) {
        request.deactivate();
        if let Some(references) = self.shared.pool.borrow_mut().let_go(request) {
            references.release();
        }
    }
}

fn ticket(request: &'static Request) -> Ticket {
    Ticket(ptr::from_ref(request).expose_provenance())
}

fn request_of(ticket: Ticket) -> &'static Request {
    // SAFETY: every ticket is made from a request, and those are never freed.
    unsafe { &*ptr::with_exposed_provenance(ticket.0) }
}

impl Mail for Port {
    fn send(&self, to: usize, tag: u64, bytes: Span) -> Option<Ticket> {
        let key = Key::new(self.comm.context(), self.comm.our_rank() as u32, tag);
        let peer = self.comm.peer(to as c_int);
        // SAFETY: the call lends us the bytes.
        let slice = unsafe { std::slice::from_raw_parts(bytes.start(), bytes.len()) };
        self.with_worker(|worker| {
            if worker.inject(peer, key, slice).is_sent() {
                return None;
            }
            let request = self.request(Kind::Send, Some(to), tag, bytes);
            let Started::Pending(handle) = worker.send(peer, key, Mode::Standard, request) else {
                self.recycle(request);
                return None;
            };
            request.handle.set(handle);
            worker.flush();
            Some(ticket(request))
        })
    }

    fn receive(&self, from: Option<usize>, tag: u64, mask: u64, room: Span) -> Ticket {
        let request = self.request(Kind::Receive, from, tag, room);
        self.with_worker(
            |worker| match worker.receive(self.pattern(from, tag, mask), request) {
                Some(handle) => request.handle.set(handle),
                None => worker.flush(),
            },
        );
        ticket(request)
    }

    fn probe(&self, from: Option<usize>, tag: u64, mask: u64) -> Option<Arrival> {
        let envelope = self.with_worker(|worker| worker.probe(self.pattern(from, tag, mask)))?;
        Some(Arrival {
            tag: envelope.key.tag as u32,
            len: envelope.len,
        })
    }

    fn test(&self, ticket: Ticket) -> Option<Result<Arrival, Failure>> {
        let request = Some(request_of(ticket)).filter(|request| !request.is_active())?;
        let status = request.view().status();
        self.recycle(request);
        let is_truncated = status.MPI_ERROR == ffi::MPI_ERR_TRUNCATE as c_int;
        let arrival = Arrival {
            tag: status.MPI_TAG as u32,
            len: status._ucount + usize::from(is_truncated),
        };
        Some(
            (status.MPI_ERROR == SUCCESS || is_truncated)
                .then_some(arrival)
                .ok_or(Failure::Death),
        )
    }

    fn cancel(&self, ticket: Ticket) {
        let request = request_of(ticket);
        let (handle, is_meant) = (request.handle.get(), |it: &&Request| ptr::eq(*it, request));
        self.with_worker(|worker| {
            match request.operation.get().kind {
                Kind::Receive => worker.cancel_receive(handle, is_meant),
                _ => worker.cancel_send(handle, is_meant),
            }
            worker.flush();
        });
    }
}

//! Starting sends. Each tries the inject path first, which needs no request.

use std::ffi::c_int;

use super::observer::{Form, Observer};
use super::request::{Kind, Operation, Owner, Request, Send};
use super::{attached, client, completion, wait};
use crate::engine::{Client, Mode, Outcome, PeerId, Started};
use crate::openmpi::abi::{SUCCESS, abi, ffi};
use crate::openmpi::lock::{Guard, lock};
use crate::openmpi::objects::any_request::status;
use crate::openmpi::objects::buffer::Span;
use crate::openmpi::objects::comm::Comm;
use crate::openmpi::objects::datatype::Cursor;

/// Other traffic may never pause, so a buffered send gives up looking for room after this many.
const MOST_POLLS_FOR_ROOM: u32 = 1000;

#[inline(always)]
pub fn kind(mode: ffi::mca_pml_base_send_mode_t) -> Kind {
    match mode {
        ffi::MCA_PML_BASE_SEND_STANDARD => Kind::Send,
        _ => rare_kind(mode),
    }
}

/// Out of line, so that a standard send pays for one comparison.
#[inline(never)]
fn rare_kind(mode: ffi::mca_pml_base_send_mode_t) -> Kind {
    match mode {
        ffi::MCA_PML_BASE_SEND_SYNCHRONOUS => Kind::SynchronousSend,
        ffi::MCA_PML_BASE_SEND_BUFFERED => Kind::BufferedSend,
        _ => Kind::Send,
    }
}

impl Send {
    /// What each start of a persistent buffered send sends.
    pub fn kept_in(request: &Request) -> Option<Self> {
        let Operation {
            kind, rank, tag, ..
        } = request.operation.get();
        let (comm, data) = (request.comm(), request.kept()?);
        Some(Self {
            comm,
            rank,
            tag,
            kind,
            data,
        })
    }

    /// Returns `None` if it is already over. A buffered send is taken for a standard one.
    #[inline(always)]
    fn start(
        self,
        observer: &mut impl Observer,
        will_wait: bool,
    ) -> Option<(Guard, &'static Request)> {
        let Some(span) = self.data.span() else {
            return Some(self.start_indirect(observer));
        };
        let (peer, key) = (self.comm.peer(self.rank), self.comm.key(self.tag));
        let mut plugin = lock();
        observer.departing(&mut plugin);
        let may_end = plugin.may_end_at_once(self.tag);
        if may_end
            && self.kind != Kind::SynchronousSend
            && plugin.worker.inject(peer, key, span.bytes()).is_sent()
        {
            return None;
        }
        let request = plugin.pool().take(self.comm, self.operation(peer));
        request.span.set(span);
        if will_wait {
            plugin.worker.begin_wait();
        }
        Some((submit(plugin, request, may_end), request))
    }

    #[inline(never)]
    fn start_indirect(self, observer: &mut impl Observer) -> (Guard, &'static Request) {
        let request = self.prepare();
        (start(request, observer), request)
    }

    /// The nonblocking form. Returns `None` if it is already over.
    #[inline(always)]
    pub fn begin(self, observer: &mut impl Observer) -> Option<&'static Request> {
        if !observer.keeps_request() {
            return self.start(observer, false).map(|(_, request)| request);
        }
        let request = self.prepare();
        observer.made_send(request, Form::Nonblocking);
        start(request, observer);
        Some(request)
    }

    /// A request for it, with its data, that has yet to start.
    pub fn prepare(self) -> &'static Request {
        let (plugin, request) = self.request();
        let is_packed_whole =
            (plugin.worker).packs_whole(self.comm.peer(self.rank), self.data.len());
        drop(plugin);
        request.set_data(self.data, is_packed_whole);
        request
    }

    pub fn request(self) -> (Guard, &'static Request) {
        let mut plugin = lock();
        let request = (plugin.pool()).take(self.comm, self.operation(self.comm.peer(self.rank)));
        (plugin, request)
    }

    #[inline(always)]
    fn operation(self, peer: PeerId) -> Operation {
        Operation::new(self.kind, Some(peer), self.rank, self.tag)
    }

    #[inline(always)]
    pub fn block(self, observer: &mut impl Observer) -> c_int {
        match self.start(observer, true) {
            Some((plugin, request)) => wait_for(plugin, request, observer),
            None => SUCCESS,
        }
    }

    /// Sends a copy from the attached buffer, unless the data can leave at once.
    #[inline(never)]
    pub fn buffer(self, observer: &mut impl Observer) -> c_int {
        let (peer, key, len) = (
            self.comm.peer(self.rank),
            self.comm.key(self.tag),
            self.data.len(),
        );
        let span = self.data.span();
        let mut plugin = lock();
        observer.departing(&mut plugin);
        if span.is_some_and(|span| plugin.worker.inject(peer, key, span.bytes()).is_sent()) {
            return SUCCESS;
        }
        if !plugin.worker.engine().is_open(peer) {
            plugin.attend();
            plugin.explain_failure(Some(peer));
            completion::report(plugin);
            return abi().peer_failed;
        }
        drop(plugin);
        let Some(copy) = (if len == 0 {
            Some(Span::EMPTY)
        } else {
            take_attached(self.comm, len)
        }) else {
            return ffi::MPI_ERR_BUFFER as c_int;
        };
        copy.fill(|room| Cursor::new(self.data).pack(0, room));
        let request = self.request().1;
        request.span.set(copy);
        request.set_owner(Owner::Detached);
        start(request, observer);
        SUCCESS
    }
}

/// Sends that have been received hold their room until this rank has heard so.
fn take_attached(comm: Comm, len: usize) -> Option<Span> {
    for _ in 0..MOST_POLLS_FOR_ROOM {
        if let Some(span) = attached::take(comm, len) {
            return Some(span);
        }
        let mut plugin = completion::take_arrivals(lock());
        let has_moved = plugin.worker.progress_fully();
        completion::report(plugin);
        if !has_moved {
            break;
        }
    }
    attached::take(comm, len)
}

#[inline(never)]
fn wait_for(plugin: Guard, request: &'static Request, observer: &mut impl Observer) -> c_int {
    wait::for_own(plugin, request, observer).MPI_ERROR
}

/// Starts a request that has its data.
#[inline(always)]
pub fn start(request: &'static Request, observer: &mut impl Observer) -> Guard {
    request.stage();
    let Operation {
        kind, rank, tag, ..
    } = request.operation.get();
    let (comm, span) = (request.comm(), request.span.get());
    let mut plugin = lock();
    observer.departing(&mut plugin);
    let may_end = plugin.may_end_at_once(tag);
    if may_end
        && kind != Kind::SynchronousSend
        && !request.is_walked.get()
        && (plugin
            .worker
            .inject(comm.peer(rank), comm.key(tag), span.bytes()))
        .is_sent()
    {
        request.activate();
        request
            .view()
            .set_status(status(comm.key(tag), span.len, SUCCESS));
        plugin.worker.client_mut().sent(request, Outcome::Done);
        return match plugin.has_news() {
            true => completion::settle(plugin),
            false => plugin,
        };
    }
    submit(plugin, request, may_end)
}

#[inline(never)]
fn submit(mut plugin: Guard, request: &'static Request, may_end: bool) -> Guard {
    let Operation {
        kind, rank, tag, ..
    } = request.operation.get();
    let (peer, key) = (request.comm().peer(rank), request.comm().key(tag));
    let mode = match kind {
        Kind::SynchronousSend => Mode::Synchronous,
        _ => Mode::Standard,
    };
    request.activate();
    request
        .view()
        .set_status(status(key, request.span.get().len, SUCCESS));
    client::deferred_unless(may_end, &mut plugin.worker, |worker| {
        match worker.send(peer, key, mode, request) {
            Started::Finished(_) => worker.client_mut().sent(request, Outcome::Done),
            Started::Pending(handle) => request.handle.set(handle),
        }
    });
    completion::settle(plugin)
}

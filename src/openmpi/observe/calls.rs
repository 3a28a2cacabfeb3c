//! The observer of a job that is being recorded, or has `strict` or `check`.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};

use super::account::{self, Timer};
use crate::diagnose::report::{Activity, Entry};
use crate::engine::PeerId;
use crate::openmpi::abi::{SUCCESS, ffi};
use crate::openmpi::check::Checked;
use crate::openmpi::objects::any_request::AnyRequest;
use crate::openmpi::objects::buffer::Data;
use crate::openmpi::objects::comm;
use crate::openmpi::p2p::observer::{Form, Observer};
use crate::openmpi::p2p::pml;
use crate::openmpi::p2p::request::{Kind, Request, Send};
use crate::openmpi::plugin::Plugin;

static IS_STRICT: AtomicBool = AtomicBool::new(false);

/// This observer times a call, and puts its waiting down to the peers that it needed.
pub struct Observed {
    timer: Timer,
    check: Option<Checked>,
}

impl Observed {
    /// Whether the program's standard sends become synchronous.
    pub fn set_strict(is_strict: bool) {
        IS_STRICT.store(is_strict, Ordering::Relaxed);
    }

    fn of(activity: Activity, check: impl FnOnce() -> Checked) -> Self {
        let timer = Timer::start(activity, || 0);
        let check = Checked::is_on().then(check);
        Self { timer, check }
    }

    fn check(&mut self, tell: impl FnOnce(&mut Checked)) {
        if let Some(check) = &mut self.check {
            tell(check);
        }
    }

    fn count_send(&self, peer: PeerId, len: usize) {
        account::sent(peer, len);
        self.timer
            .amend(|span| (span.entry, span.bytes) = (Entry::Send, span.bytes + len as u64));
    }
}

/// Open MPI's own messages have negative tags.
fn activity(tag: c_int) -> Activity {
    match tag {
        _ if !comm::is_internal(tag) => Activity::PointToPoint,
        _ if comm::is_nonblocking_collective(tag) => Activity::CollectiveRequest,
        _ => Activity::Collective,
    }
}

impl Observer for Observed {
    fn of_message(tag: c_int) -> Self {
        let observer = Self::of(activity(tag), || Checked::of_message(tag));
        observer.timer.amend(|span| span.entry = Entry::Receive);
        observer
    }

    /// The first request that says anything decides what kind of call this is.
    fn of_requests(requests: &[AnyRequest]) -> Self {
        let kind = |&request: &AnyRequest| match request.class().0 {
            ffi::OMPI_REQUEST_COLL => Some(Activity::CollectiveRequest),
            ffi::OMPI_REQUEST_IO => Some(Activity::File),
            ffi::OMPI_REQUEST_WIN => Some(Activity::Window),
            _ => pml::ours(request).map(|it| activity(it.operation.get().tag)),
        };
        let mut given = requests.iter().filter(|it| !it.raw().is_null());
        let activity = given.find_map(kind).unwrap_or(Activity::PointToPoint);
        Self::of(activity, || Checked::of_requests(requests))
    }

    fn readying(&mut self) {
        self.check(Checked::readying);
    }

    fn describing(&mut self, send: &mut Send) {
        self.check(|it| it.describing(send));
        if send.kind == Kind::Send
            && self.check.as_ref().is_none_or(Checked::is_standard_send)
            && !comm::is_internal(send.tag)
            && IS_STRICT.load(Ordering::Relaxed)
        {
            send.kind = Kind::SynchronousSend;
        }
    }

    fn sending(&mut self, send: Send) {
        self.count_send(send.comm.peer(send.rank), send.data.len());
        self.check(|it| it.sending(send));
    }

    fn keeps_request(&self) -> bool {
        self.check.as_ref().is_some_and(Checked::keeps_request)
    }

    fn made_send(&mut self, request: &'static Request, form: Form) {
        self.check(|it| it.made_send(request, form));
    }

    fn made_receive(
        &mut self,
        plugin: &mut Plugin,
        request: &'static Request,
        data: Data,
        form: Form,
    ) {
        self.check(|it| it.made_receive(plugin, request, data, form));
    }

    fn departing(&mut self, plugin: &mut Plugin) {
        self.check(|it| it.departing(plugin));
    }

    fn freeing(request: &'static Request) {
        Checked::freeing(request);
    }

    fn starting(&mut self, request: &'static Request) {
        self.check(|it| it.starting(request));
        let operation = request.operation.get();
        if let (Some(peer), true) = (operation.peer(), operation.kind != Kind::Receive) {
            let len = request
                .kept()
                .map_or(request.span.get().len, |data| data.len());
            self.count_send(peer, len);
        }
    }

    fn found(&mut self, peer: Option<PeerId>) {
        if let Some(peer) = peer.filter(|_| account::is_open()) {
            account::blame(peer);
        }
    }

    fn saw_end(&mut self, any: AnyRequest) {
        let Some(request) = pml::ours(any).filter(|_| any.has_ended()) else {
            return;
        };
        let (status, operation) = (any.status(), request.operation.get());
        if status.MPI_ERROR == SUCCESS && status._cancelled == 0 {
            if operation.kind == Kind::Receive {
                self.timer.amend(|span| span.bytes += status._ucount as u64);
            }
            self.found(
                operation
                    .peer()
                    .or_else(|| request.comm().source(status.MPI_SOURCE)),
            );
        }
    }
}

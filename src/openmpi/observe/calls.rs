//! The observer of a job that has `report` or `strict`.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use super::account::{self, NONBLOCKING, Timer, activity};
use crate::diagnose::report::Activity;
use crate::engine::PeerId;
use crate::openmpi::abi::{SUCCESS, ffi};
use crate::openmpi::objects::any_request::AnyRequest;
use crate::openmpi::objects::comm;
use crate::openmpi::p2p::observer::Observer;
use crate::openmpi::p2p::pml;
use crate::openmpi::p2p::request::{Kind, Request};
use crate::openmpi::p2p::send::Send;

static IS_STRICT: AtomicBool = AtomicBool::new(false);

/// This observer times a call, and puts its waiting down to the peers that it needed.
pub struct Observed {
    timer: Timer,
    /// The start of the time that no peer has been blamed for. `None` if no account is open.
    since: Option<Instant>,
}

impl Observed {
    /// Whether the program's standard sends become synchronous.
    pub fn set_strict(is_strict: bool) {
        IS_STRICT.store(is_strict, Ordering::Relaxed);
    }

    fn of(activity: Activity) -> Self {
        Self {
            timer: Timer::start(activity),
            since: account::is_open().then(Instant::now),
        }
    }

    fn blame(&mut self, peer: Option<PeerId>) {
        if let Some(since) = &mut self.since {
            account::waited(peer, std::mem::replace(since, Instant::now()));
        }
    }
}

impl Observer for Observed {
    fn of_message(tag: c_int) -> Self {
        Self::of(activity(tag))
    }

    /// The first request that says anything decides what kind of call this is.
    fn of_requests(requests: &[AnyRequest]) -> Self {
        let kind = |&request: &AnyRequest| match request.class().0 {
            ffi::OMPI_REQUEST_COLL => Some(NONBLOCKING),
            _ => pml::ours(request).map(|it| activity(it.operation.get().tag)),
        };
        let mut requests = requests.iter().filter(|it| !it.raw().is_null());
        Self::of(requests.find_map(kind).unwrap_or(Activity::PointToPoint))
    }

    fn describing(&mut self, send: &mut Send) {
        if send.kind == Kind::Send
            && !comm::is_internal(send.tag)
            && IS_STRICT.load(Ordering::Relaxed)
        {
            send.kind = Kind::SynchronousSend;
        }
    }

    fn sending(&mut self, send: Send) {
        account::sent(send.comm.peer(send.rank), send.data.len());
    }

    fn starting(&mut self, request: &'static Request) {
        let operation = request.operation.get();
        if let (Some(peer), true) = (operation.peer, operation.kind != Kind::Receive) {
            let len = request
                .kept()
                .map_or(request.span.get().len, |data| data.len());
            account::sent(peer, len);
        }
    }

    fn found(&mut self, peer: Option<PeerId>) {
        self.blame(peer);
    }

    fn saw_end(&mut self, any: AnyRequest) {
        let Some(request) = pml::ours(any).filter(|_| any.has_ended()) else {
            return;
        };
        let status = any.status();
        if status.MPI_ERROR == SUCCESS && status._cancelled == 0 {
            self.timer.activity = activity(status.MPI_TAG);
            let named = request.operation.get().peer;
            self.blame(named.or_else(|| request.comm().source(status.MPI_SOURCE)));
        }
    }
}

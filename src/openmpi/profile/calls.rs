//! Timed entries for Open MPI's tables of point-to-point calls, and of wait and test calls.
//!
//! Each passes the arguments that MPI has checked to the entry that it replaced.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::time::Instant;
use std::{mem, ptr, slice};

use super::account::{self, NONBLOCKING, Timer, activity};
use super::any_request::{AnyRequest, give_status};
use super::buffer::Data;
use super::client::has_any_failed;
use super::comm::Comm;
use super::ffi::{
    self, mca_pml_base_module_t, mca_pml_base_send_mode_t as SendMode, ompi_request_fns_t,
    ompi_status_public_t as Status,
};
use super::lock::lock;
use super::request::{Kind, Request};
use super::wait::{self, Awaited};
use super::{SUCCESS, pml};
use crate::diagnose::report::Activity;
use crate::engine::PeerId;

type Handle = *mut ffi::ompi_request_t;
type Communicator = *mut ffi::ompi_communicator_t;
type Datatype = *mut ffi::ompi_datatype_t;
type Message = *mut *mut ffi::ompi_message_t;

struct Tables {
    pml: mca_pml_base_module_t,
    requests: ompi_request_fns_t,
}

/// `MPI_Init` runs once in a process, so these are saved once.
static REAL: OnceLock<Tables> = OnceLock::new();

macro_rules! real {
    ($table:ident.$entry:ident) => {
        REAL.get()
            .and_then(|real| real.$table.$entry)
            .expect("a full table was saved")
    };
}

/// # Safety
/// No other thread may be in MPI.
pub unsafe fn install() {
    // SAFETY: nothing else uses the tables.
    unsafe {
        let (pml, requests) = (ffi::mca_pml, ffi::ompi_request_functions);
        REAL.get_or_init(|| Tables { pml, requests });
        ffi::mca_pml = mca_pml_base_module_t {
            pml_send: Some(send),
            pml_isend: Some(isend),
            pml_recv: Some(recv),
            pml_irecv: Some(irecv),
            pml_probe: Some(probe),
            pml_iprobe: Some(iprobe),
            pml_mprobe: Some(mprobe),
            pml_improbe: Some(improbe),
            pml_mrecv: Some(mrecv),
            pml_imrecv: Some(imrecv),
            ..pml
        };
        ffi::ompi_request_functions = ompi_request_fns_t {
            req_wait: Some(wait),
            req_wait_any: Some(wait_any),
            req_wait_all: Some(wait_all),
            req_wait_some: Some(wait_some),
            req_test: Some(test),
            req_test_any: Some(test_any),
            req_test_all: Some(test_all),
            req_test_some: Some(test_some),
        };
    }
}

/// # Safety
/// No other thread may be in MPI.
pub unsafe fn remove() {
    if let Some(real) = REAL.get() {
        // SAFETY: nothing else uses the tables.
        unsafe { (ffi::mca_pml, ffi::ompi_request_functions) = (real.pml, real.requests) };
    }
}

/// Declares an entry that only times the real one.
macro_rules! timed {
    ($name:ident($($argument:ident: $type:ty),*) => $table:ident.$entry:ident, $timer:expr) => {
        unsafe extern "C" fn $name($($argument: $type),*) -> c_int {
            // SAFETY: the arguments are the caller's, and are checked and alive.
            unsafe {
                let _timer = $timer;
                real!($table.$entry)($($argument),*)
            }
        }
    };
}

/// Declares an entry that blocks until a message has come, and blames its source for the wait.
macro_rules! awaiting {
    ($name:ident($($argument:ident: $type:ty),*) => $entry:ident, $comm:expr, $tag:expr) => {
        unsafe extern "C" fn $name($($argument: $type,)* into: *mut Status) -> c_int {
            let (_timer, start) = (Timer::start(activity($tag)), Instant::now());
            // SAFETY: the arguments are the caller's, and all zeroes are a valid status. Success
            // leaves a member's rank in it.
            unsafe {
                let mut status = into.as_ref().map_or(mem::zeroed(), |given| *given);
                let result = real!(pml.$entry)($($argument,)* &mut status);
                give_status(into, status);
                if result == SUCCESS {
                    account::waited(Comm::new($comm).source(status.MPI_SOURCE), start);
                }
                result
            }
        }
    };
}

unsafe extern "C" fn send(
    base: *const c_void,
    count: usize,
    datatype: Datatype,
    rank: c_int,
    tag: c_int,
    mode: SendMode,
    comm: Communicator,
) -> c_int {
    let _timer = Timer::start(activity(tag));
    // SAFETY: the arguments are the caller's, and are checked and alive.
    unsafe {
        let peer = Comm::new(comm).peer(rank);
        account::sent(peer, Data::new(base, count, datatype).len());
        account::waiting_for(peer, || {
            real!(pml.pml_send)(base, count, datatype, rank, tag, mode, comm)
        })
    }
}

timed!(isend(base: *const c_void, count: usize, datatype: Datatype, rank: c_int, tag: c_int,
    mode: SendMode, comm: Communicator, place: *mut Handle) => pml.pml_isend, {
    account::sent(Comm::new(comm).peer(rank), Data::new(base, count, datatype).len());
    Timer::start(activity(tag))
});
timed!(irecv(base: *mut c_void, count: usize, datatype: Datatype, source: c_int, tag: c_int,
    comm: Communicator, place: *mut Handle) => pml.pml_irecv, Timer::start(activity(tag)));
timed!(iprobe(source: c_int, tag: c_int, comm: Communicator, is_found: *mut c_int,
    status: *mut Status) => pml.pml_iprobe, Timer::start(activity(tag)));
timed!(improbe(source: c_int, tag: c_int, comm: Communicator, is_found: *mut c_int,
    message: Message, status: *mut Status) => pml.pml_improbe, Timer::start(activity(tag)));
timed!(mrecv(base: *mut c_void, count: usize, datatype: Datatype, message: Message,
    status: *mut Status) => pml.pml_mrecv, Timer::start(Activity::PointToPoint));
timed!(imrecv(base: *mut c_void, count: usize, datatype: Datatype, message: Message,
    place: *mut Handle) => pml.pml_imrecv, Timer::start(Activity::PointToPoint));

awaiting!(recv(base: *mut c_void, count: usize, datatype: Datatype, source: c_int, tag: c_int,
    comm: Communicator) => pml_recv, comm, tag);
awaiting!(probe(source: c_int, tag: c_int, comm: Communicator) => pml_probe, comm, tag);
awaiting!(mprobe(source: c_int, tag: c_int, comm: Communicator, message: Message)
    => pml_mprobe, comm, tag);

timed!(wait(array: *mut Handle, status: *mut Status)
    => requests.req_wait, await_each(requests(array, 1)));
timed!(wait_all(count: usize, array: *mut Handle, statuses: *mut Status)
    => requests.req_wait_all, await_each(requests(array, count)));
timed!(wait_any(count: usize, array: *mut Handle, index: *mut c_int, status: *mut Status)
    => requests.req_wait_any, await_any(requests(array, count)));
timed!(wait_some(count: usize, array: *mut Handle, found: *mut c_int, indices: *mut c_int,
    statuses: *mut Status) => requests.req_wait_some, await_any(requests(array, count)));
timed!(test(array: *mut Handle, is_over: *mut c_int, status: *mut Status)
    => requests.req_test, timer_for(requests(array, 1)));
timed!(test_all(count: usize, array: *mut Handle, is_over: *mut c_int, statuses: *mut Status)
    => requests.req_test_all, timer_for(requests(array, count)));
timed!(test_any(count: usize, array: *mut Handle, index: *mut c_int, is_over: *mut c_int,
    status: *mut Status) => requests.req_test_any, timer_for(requests(array, count)));
timed!(test_some(count: usize, array: *mut Handle, found: *mut c_int, indices: *mut c_int,
    statuses: *mut Status) => requests.req_test_some, timer_for(requests(array, count)));

/// `MPI_Start` calls a method of the request, so this goes into each of ours as it is made.
pub unsafe extern "C" fn start(count: usize, array: *mut Handle) -> c_int {
    // SAFETY: the arguments are the caller's.
    let requests = unsafe { requests(array, count) };
    let _timer = timer_for(requests);
    for request in requests
        .iter()
        .filter(|it| !it.raw().is_null())
        .filter_map(|&it| ours(it))
    {
        let operation = request.operation.get();
        let len = match operation.kind {
            Kind::Receive => continue,
            Kind::BufferedSend => request
                .cursor
                .borrow()
                .as_ref()
                .map_or(0, |it| it.data.len()),
            _ => request.span.get().len,
        };
        account::sent(request.comm().peer(operation.rank), len);
    }
    // SAFETY: the arguments are the caller's.
    unsafe { pml::METHODS.start.expect("our requests have one")(count, array) }
}

/// # Safety
/// The array must have that many handles, and none may be freed while the result is used.
unsafe fn requests<'a>(array: *mut Handle, count: usize) -> &'a [AnyRequest] {
    match count {
        0 => &[],
        // SAFETY: the caller vouches for it.
        _ => unsafe { slice::from_raw_parts(array.cast(), count) },
    }
}

/// With `shortcut` off, the requests are pml/cm's.
fn ours(request: AnyRequest) -> Option<&'static Request> {
    let start: unsafe extern "C" fn(usize, *mut Handle) -> c_int = start;
    // SAFETY: it is alive, and only ours have this method.
    unsafe {
        let is_ours = (*request.raw())
            .req_start
            .is_some_and(|it| ptr::fn_addr_eq(it, start));
        is_ours.then(|| Request::from_raw(request.raw()))
    }
}

fn is_pending(request: &AnyRequest) -> bool {
    !request.is_inactive() && !request.is_complete()
}

/// The first request that says anything decides what kind of call this is.
fn timer_for(requests: &[AnyRequest]) -> Timer {
    let kind = |&request: &AnyRequest| match request.class().0 {
        ffi::OMPI_REQUEST_COLL => Some(NONBLOCKING),
        _ => ours(request).map(|it| activity(it.operation.get().tag)),
    };
    let kind = requests
        .iter()
        .filter(|it| !it.raw().is_null())
        .find_map(kind);
    Timer::start(kind.unwrap_or(Activity::PointToPoint))
}

/// Does the waiting ahead of the real call, which would free the requests before they could be
/// asked for their peers. After any failure that is left to the real call.
fn await_each(requests: &[AnyRequest]) -> Timer {
    let mut timer = timer_for(requests);
    for request in requests.iter().filter(|it| is_pending(it)) {
        let (start, needs_all) = (Instant::now(), true);
        let awaited = Awaited::Requests {
            requests,
            needs_all,
        };
        drop(wait::until(lock(), awaited, |_| {
            request.is_complete() || has_any_failed()
        }));
        blame(*request, start, &mut timer);
    }
    timer
}

fn await_any(requests: &[AnyRequest]) -> Timer {
    let mut timer = timer_for(requests);
    let ended = || {
        requests
            .iter()
            .find(|it| !it.is_inactive() && it.is_complete())
    };
    if ended().is_none() && requests.iter().any(is_pending) {
        let (start, needs_all) = (Instant::now(), false);
        drop(wait::until(
            lock(),
            Awaited::Requests {
                requests,
                needs_all,
            },
            |_| ended().is_some(),
        ));
        ended()
            .into_iter()
            .for_each(|&request| blame(request, start, &mut timer));
    }
    timer
}

fn blame(request: AnyRequest, start: Instant, timer: &mut Timer) {
    if !request.is_complete() || request.class().0 != ffi::OMPI_REQUEST_PML {
        return;
    }
    let status = request.status();
    if status.MPI_ERROR == SUCCESS && status._cancelled == 0 {
        timer.activity = activity(status.MPI_TAG);
        let named = ours(request).and_then(|it| it.operation.get().peer);
        account::waited(named.or_else(|| source(request, status)), start);
    }
}

/// A send's status names this rank, which in an intercommunicator is not of the remote group.
fn source(request: AnyRequest, status: Status) -> Option<PeerId> {
    // SAFETY: a request of this type holds its communicator.
    let comm = unsafe { Comm::new((*request.raw()).req_mpi_object.comm) };
    (ours(request).is_some() || !comm.is_inter()).then(|| comm.source(status.MPI_SOURCE))?
}

//! The entries of Open MPI's PML table that carry messages, and the methods of their requests.
//!
//! pml/cm builds a convertor and a request of its own for every message, which for a small one
//! costs more than delivering it, and it has faults of its own. So these take its place.
//!
//! MPI's bindings have checked every argument. They keep communicators and datatypes alive until
//! the call returns, and the program leaves each buffer alone until its operation is over.

use std::ffi::{c_int, c_void};
use std::ptr;

use super::observer::{Form, Observer};
use super::probe::{self, Probe};
use super::receive::{self, Receive};
use super::request::{Kind, Methods, Owner, Request, Send};
use super::send;
use super::{completion, progress, wait};
use crate::openmpi::abi::ffi::{
    self, mca_pml_base_send_mode_t as SendMode, ompi_communicator_t, ompi_datatype_t,
    ompi_message_t, ompi_request_t, ompi_status_public_t as Status,
};
use crate::openmpi::abi::{SUCCESS, symbols};
use crate::openmpi::lock::{Guard, lock};
use crate::openmpi::objects::any_request::{AnyRequest, give_status};
use crate::openmpi::objects::buffer::Data;
use crate::openmpi::objects::comm::Comm;
use crate::openmpi::plugin::Plugin;

/// These are the PML's entries for messages, in the order that every release has them.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Entries {
    pub irecv_init: ffi::mca_pml_base_module_irecv_init_fn_t,
    pub irecv: ffi::mca_pml_base_module_irecv_fn_t,
    pub recv: ffi::mca_pml_base_module_recv_fn_t,
    pub isend_init: ffi::mca_pml_base_module_isend_init_fn_t,
    pub isend: ffi::mca_pml_base_module_isend_fn_t,
    pub send: ffi::mca_pml_base_module_send_fn_t,
    pub iprobe: ffi::mca_pml_base_module_iprobe_fn_t,
    pub probe: ffi::mca_pml_base_module_probe_fn_t,
    pub start: ffi::mca_pml_base_module_start_fn_t,
    pub improbe: ffi::mca_pml_base_module_improbe_fn_t,
    pub mprobe: ffi::mca_pml_base_module_mprobe_fn_t,
    pub imrecv: ffi::mca_pml_base_module_imrecv_fn_t,
    pub mrecv: ffi::mca_pml_base_module_mrecv_fn_t,
}

pub fn entries<O: Observer>() -> Entries {
    Entries {
        irecv_init: Some(irecv_init::<O>),
        irecv: Some(irecv::<O>),
        recv: Some(recv::<O>),
        isend_init: Some(isend_init::<O>),
        isend: Some(isend::<O>),
        send: Some(send::<O>),
        iprobe: Some(iprobe::<O>),
        probe: Some(probe::<O>),
        start: Some(start::<O>),
        improbe: Some(improbe::<O>),
        mprobe: Some(mprobe::<O>),
        imrecv: Some(imrecv::<O>),
        mrecv: Some(mrecv::<O>),
    }
}

pub fn methods<O: Observer>() -> Methods {
    Methods {
        start: Some(start::<O>),
        free: Some(free::<O>),
        cancel: CANCEL,
    }
}

/// A static, so that the function has one address however it is compiled.
static CANCEL: ffi::ompi_request_cancel_fn_t = Some(cancel);

/// `None` if it is some other layer's, as pml/cm's are.
#[inline(always)]
pub fn ours(request: AnyRequest) -> Option<&'static Request> {
    let address = |method: ffi::ompi_request_cancel_fn_t| method.map(|it| it as usize);
    // SAFETY: only ours have this method.
    (address(request.cancel_method()) == address(CANCEL))
        .then(|| unsafe { Request::from_raw(request.raw()) })
}

/// Declares an entry whose arguments begin with those of a send, and gives its body the `Send`.
macro_rules! send_entry {
    (fn $name:ident($send:ident, $observer:ident $(, $extra:ident: $type:ty)?) $body:block) => {
        unsafe extern "C" fn $name<O: Observer>(
            base: *const c_void,
            count: usize,
            datatype: *mut ompi_datatype_t,
            rank: c_int,
            tag: c_int,
            mode: SendMode,
            comm: *mut ompi_communicator_t,
            $($extra: $type)?
        ) -> c_int {
            // SAFETY: they are checked and alive. A request takes references of its own.
            let (comm, data) = unsafe { (Comm::new(comm), Data::new(base, count, datatype)) };
            let mut $send = Send { comm, rank, tag, kind: send::kind(mode), data };
            let mut $observer = O::of_message(tag);
            if mode == ffi::MCA_PML_BASE_SEND_READY {
                $observer.readying();
            }
            $observer.describing(&mut $send);
            $body
        }
    };
}

/// The same for a receive.
macro_rules! receive_entry {
    (fn $name:ident($receive:ident, $observer:ident, $extra:ident: $type:ty) $body:block) => {
        unsafe extern "C" fn $name<O: Observer>(
            base: *mut c_void,
            count: usize,
            datatype: *mut ompi_datatype_t,
            source: c_int,
            tag: c_int,
            comm: *mut ompi_communicator_t,
            $extra: $type,
        ) -> c_int {
            // SAFETY: they are checked and alive. A request takes references of its own.
            let (comm, data) = unsafe { (Comm::new(comm), Data::new(base, count, datatype)) };
            let $receive = Receive {
                comm,
                source,
                tag,
                data,
            };
            let mut $observer = O::of_message(tag);
            $body
        }
    };
}

/// The caller's place for the handle of a new request.
#[repr(transparent)]
struct NewHandle(*mut *mut ompi_request_t);

impl NewHandle {
    #[inline(always)]
    fn give(self, request: *mut ompi_request_t) -> c_int {
        // SAFETY: only Open MPI's callers supply one, and theirs are valid for writes.
        unsafe { self.0.write(request) };
        SUCCESS
    }
}

send_entry!(fn send(send, observer) {
    observer.sending(send);
    match send.kind {
        Kind::BufferedSend => send.buffer(&mut observer),
        _ => send.block(&mut observer),
    }
});

// A send that is already over gets the shared, complete request, as it does under ob1.
send_entry!(fn isend(send, observer, handle: *mut *mut ompi_request_t) {
    observer.sending(send);
    let started = match send.kind {
        Kind::BufferedSend => match send.buffer(&mut observer) {
            SUCCESS => None,
            error => return error,
        },
        _ => send.begin(&mut observer),
    };
    let request = started.map(Request::raw);
    NewHandle(handle).give(request.unwrap_or_else(|| symbols().ompi_request_empty))
});

send_entry!(fn isend_init(send, observer, handle: *mut *mut ompi_request_t) {
    let request = match send.kind {
        Kind::BufferedSend => {
            let request = send.request().1;
            request.keep(send.data);
            request
        }
        _ => send.prepare(),
    };
    request.set_persistent();
    observer.made_send(request, Form::Persistent);
    NewHandle(handle).give(request.raw())
});

receive_entry!(fn recv(receive, observer, into: *mut Status) {
    progress::count_call();
    let started = receive.start_with(made(&mut observer, receive.data, Form::Blocking));
    // SAFETY: it is `MPI_STATUS_IGNORE`, which is null, or the caller's status.
    unsafe { finish_receive(started, &mut observer, into) }
});

receive_entry!(fn irecv(receive, observer, handle: *mut *mut ompi_request_t) {
    let request = receive.start_with(made(&mut observer, receive.data, Form::Nonblocking)).1;
    NewHandle(handle).give(request.raw())
});

receive_entry!(fn irecv_init(receive, observer, handle: *mut *mut ompi_request_t) {
    let (mut plugin, request) = receive.prepare();
    observer.made_receive(&mut plugin, request, receive.data, Form::Persistent);
    drop(plugin);
    request.set_persistent();
    NewHandle(handle).give(request.raw())
});

#[inline(always)]
fn made(
    observer: &mut impl Observer,
    data: Data,
    form: Form,
) -> impl FnOnce(&mut Plugin, &'static Request) {
    move |plugin, request| {
        if matches!(form, Form::Blocking) {
            plugin.worker.begin_wait();
        }
        observer.made_receive(plugin, request, data, form);
    }
}

/// # Safety
/// `into` must be null or valid for writes.
#[inline(always)]
unsafe fn finish_receive(
    (plugin, request): (Guard, &'static Request),
    observer: &mut impl Observer,
    into: *mut Status,
) -> c_int {
    let status = wait::for_own(plugin, request, observer);
    // SAFETY: the condition is the same.
    unsafe { give_status(into, status) };
    status.MPI_ERROR
}

/// Declares a probe's entry. Each has those of the three results that it names.
macro_rules! probe_entry {
    (fn $name:ident($($result:ident: $type:ty),*) => $is_blocking:expr, $is_found:expr, $message:expr) => {
        unsafe extern "C" fn $name<O: Observer>(
            source: c_int,
            tag: c_int,
            comm: *mut ompi_communicator_t,
            $($result: $type,)*
            status: *mut Status,
        ) -> c_int {
            let mut observer = O::of_message(tag);
            // SAFETY: the communicator is alive, and the places for results are the caller's.
            let (result, found) = unsafe {
                let probe = Probe { comm: Comm::new(comm), source, tag, is_blocking: $is_blocking };
                probe.run($is_found, $message, status)
            };
            if $is_blocking {
                observer.found(found);
            }
            result
        }
    };
}

probe_entry!(fn probe() => true, ptr::null_mut(), ptr::null_mut());
probe_entry!(fn iprobe(is_found: *mut c_int) => false, is_found, ptr::null_mut());
probe_entry!(fn mprobe(message: *mut *mut ompi_message_t) => true, ptr::null_mut(), message);
probe_entry!(fn improbe(is_found: *mut c_int, message: *mut *mut ompi_message_t) => false, is_found, message);

unsafe extern "C" fn mrecv<O: Observer>(
    base: *mut c_void,
    count: usize,
    datatype: *mut ompi_datatype_t,
    message: *mut *mut ompi_message_t,
    into: *mut Status,
) -> c_int {
    let mut observer = O::of_message(ffi::MPI_ANY_TAG);
    // SAFETY: they are checked and alive, and one of our probes made the message.
    unsafe {
        let data = Data::new(base, count, datatype);
        let made = made(&mut observer, data, Form::Blocking);
        let started = probe::receive_message(message, data, Owner::Program, made);
        finish_receive(started, &mut observer, into)
    }
}

unsafe extern "C" fn imrecv<O: Observer>(
    base: *mut c_void,
    count: usize,
    datatype: *mut ompi_datatype_t,
    message: *mut *mut ompi_message_t,
    handle: *mut *mut ompi_request_t,
) -> c_int {
    let mut observer = O::of_message(ffi::MPI_ANY_TAG);
    // SAFETY: they are checked and alive, and one of our probes made the message.
    let (_, request) = unsafe {
        let data = Data::new(base, count, datatype);
        let made = made(&mut observer, data, Form::Nonblocking);
        probe::receive_message(message, data, Owner::Program, made)
    };
    NewHandle(handle).give(request.raw())
}

unsafe extern "C" fn start<O: Observer>(count: usize, handles: *mut *mut ompi_request_t) -> c_int {
    // SAFETY: the caller has that many. Open MPI may mix in null ones, and those of other types.
    let requests = unsafe { AnyRequest::array(handles, count) };
    let mut observer = O::of_requests(requests);
    for &any in requests.iter().filter(|any| !any.raw().is_null()) {
        let Some(request) = ours(any) else {
            match start_foreign(any) {
                SUCCESS => continue,
                error => return error,
            }
        };
        if request.is_active() {
            return ffi::MPI_ERR_REQUEST as c_int;
        }
        observer.starting(request);
        match request.operation.get().kind {
            Kind::Receive => drop(receive::start(lock(), request)),
            Kind::BufferedSend => start_buffered(request, &mut observer),
            _ => drop(send::start(request, &mut observer)),
        }
    }
    SUCCESS
}

/// With `shortcut` off, persistent receives are pml/cm's.
#[cold]
fn start_foreign(request: AnyRequest) -> c_int {
    let is_pmls = request.class().0 == ffi::OMPI_REQUEST_PML;
    let start = request.start_method().filter(|_| is_pmls);
    // SAFETY: it is the request's own method. pml/cm never replaces the handle of a receive.
    start.map_or(SUCCESS, |start| unsafe { start(1, &mut request.raw()) })
}

/// Each start is simply an `MPI_Bsend`, whose result is the request's.
#[inline(never)]
fn start_buffered(request: &'static Request, observer: &mut impl Observer) {
    let send = Send::kept_in(request).expect("it was given its data");
    let error = send.buffer(observer);
    let (mut plugin, key) = (lock(), send.comm.key(send.tag));
    request.activate();
    (plugin.worker.client_mut()).end_with(request, key, send.data.len(), error);
    completion::report(plugin);
}

unsafe extern "C" fn free<O: Observer>(handle: *mut *mut ompi_request_t) -> c_int {
    // SAFETY: Open MPI calls this once, with the caller's handle of one of ours.
    let request = unsafe { Request::from_raw(*handle) };
    let left = match request.needs_finishing.get().then(|| request.owner()) {
        Some(Owner::StandIn(original)) => original,
        _ => symbols().ompi_request_null,
    };
    O::freeing(request);
    completion::free(request);
    NewHandle(handle).give(left)
}

unsafe extern "C" fn cancel(request: *mut ompi_request_t, _flag: c_int) -> c_int {
    // SAFETY: Open MPI calls this only for one of ours.
    completion::cancel(lock(), unsafe { Request::from_raw(request) });
    SUCCESS
}

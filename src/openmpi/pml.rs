//! The entries of Open MPI's PML table that carry messages, and the methods of their requests.
//!
//! pml/cm builds a convertor and a request of its own for every message, which for a small one
//! costs more than delivering it, and it has faults of its own. So these take its place.
//!
//! MPI's bindings have checked every argument. They keep communicators and datatypes alive until
//! the call returns, and the program leaves each buffer alone until its operation is over.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Mutex;

use super::any_request::give_status;
use super::buffer::Data;
use super::comm::Comm;
use super::datatype::Cursor;
use super::ffi::{
    self, mca_pml_base_module_t, mca_pml_base_send_mode_t as SendMode, ompi_communicator_t,
    ompi_datatype_t, ompi_message_t, ompi_request_t, ompi_status_public_t as Status,
};
use super::lock::lock;
use super::probe::{self, Probe};
use super::receive::{self, Receive};
use super::request::{Kind, Methods, Operation, Owner, Request};
use super::send::{self, Send};
use super::{SUCCESS, completion, object, wait};
use crate::openmpi::symbols;

pub const METHODS: Methods = Methods {
    start: Some(start),
    free: Some(free),
    cancel: Some(cancel),
};

/// pml/cm's table, while ours is installed.
static ORIGINAL: Mutex<Option<mca_pml_base_module_t>> = Mutex::new(None);

/// Returns false, and does nothing, if a layer such as monitoring expects to see every message.
///
/// # Safety
/// MPI must be starting, and have chosen its PML.
pub unsafe fn install() -> bool {
    // SAFETY: both are in place and nothing else uses them yet. The name is terminated.
    let (original, name) = unsafe {
        let name = &raw const ffi::mca_pml_base_selected_component
            .pmlm_version
            .mca_component_name;
        (ffi::mca_pml, CStr::from_ptr(name.cast()))
    };
    // A layer that wraps pml/cm replaces its functions, or renames it.
    let add_procs = original
        .pml_add_procs
        .and_then(|add| NonNull::new(add as *mut c_void));
    if name != c"cm" || add_procs != symbols::address(c"mca_pml_cm_add_procs") {
        return false;
    }
    let ours = mca_pml_base_module_t {
        pml_send: Some(send),
        pml_isend: Some(isend),
        pml_isend_init: Some(isend_init),
        pml_recv: Some(recv),
        pml_irecv: Some(irecv),
        pml_irecv_init: Some(irecv_init),
        pml_start: Some(start),
        pml_probe: Some(probe),
        pml_iprobe: Some(iprobe),
        pml_mprobe: Some(mprobe),
        pml_improbe: Some(improbe),
        pml_mrecv: Some(mrecv),
        pml_imrecv: Some(imrecv),
        ..original
    };
    *ORIGINAL.lock().expect("no holder panics") = Some(original);
    // SAFETY: nothing uses the table yet.
    unsafe { ffi::mca_pml = ours };
    true
}

/// # Safety
/// MPI must be ending.
pub unsafe fn remove() {
    if let Some(original) = ORIGINAL.lock().expect("no holder panics").take() {
        // SAFETY: nothing uses the table any more.
        unsafe { ffi::mca_pml = original };
    }
}

/// Declares an entry whose arguments begin with those of a send, and gives its body the `Send`.
macro_rules! send_entry {
    (fn $name:ident($send:ident $(, $extra:ident: $type:ty)?) $body:block) => {
        unsafe extern "C" fn $name(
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
            let $send = Send { comm, rank, tag, kind: send::kind(mode), data };
            $body
        }
    };
}

/// The same for a receive.
macro_rules! receive_entry {
    (fn $name:ident($receive:ident, $extra:ident: $type:ty) $body:block) => {
        unsafe extern "C" fn $name(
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
            $body
        }
    };
}

/// The caller's place for the handle of a new request.
#[repr(transparent)]
struct Place(*mut *mut ompi_request_t);

impl Place {
    #[inline(always)]
    fn give(self, request: *mut ompi_request_t) -> c_int {
        // SAFETY: only Open MPI's callers supply one, and theirs are valid for writes.
        unsafe { self.0.write(request) };
        SUCCESS
    }
}

send_entry!(fn send(send) {
    match send.kind {
        Kind::BufferedSend => send.buffer(),
        _ => send.block(),
    }
});

// A send that is already over gets the shared, complete request, as it does under ob1.
send_entry!(fn isend(send, place: *mut *mut ompi_request_t) {
    let started = match send.kind {
        Kind::BufferedSend => match send.buffer() {
            SUCCESS => None,
            error => return error,
        },
        _ => send.start(),
    };
    Place(place).give(started.map_or(&raw mut ffi::ompi_request_empty, |(_, request)| request.raw()))
});

send_entry!(fn isend_init(send, place: *mut *mut ompi_request_t) {
    let request = match send.kind {
        Kind::BufferedSend => {
            let request = send.request();
            // SAFETY: the datatype is alive, and recycling releases that of the cursor.
            unsafe { object::retain(send.data.datatype().cast()) };
            request.cursor.replace(Some(Cursor::new(send.data)));
            request
        }
        _ => send.prepare(),
    };
    request.set_persistent();
    Place(place).give(request.raw())
});

receive_entry!(fn recv(receive, into: *mut Status) {
    let (plugin, request) = receive.start();
    let status = wait::for_own(plugin, request);
    // SAFETY: it is `MPI_STATUS_IGNORE`, which is null, or the caller's status.
    unsafe { give_status(into, status) };
    status.MPI_ERROR
});

receive_entry!(fn irecv(receive, place: *mut *mut ompi_request_t) {
    Place(place).give(receive.start().1.raw())
});

receive_entry!(fn irecv_init(receive, place: *mut *mut ompi_request_t) {
    let request = receive.prepare().1;
    request.set_persistent();
    Place(place).give(request.raw())
});

/// Declares a probe's entry. Each has those of the three results that it names.
macro_rules! probe_entry {
    (fn $name:ident($($result:ident: $type:ty),*) => $is_blocking:expr, $is_found:expr, $message:expr) => {
        unsafe extern "C" fn $name(
            source: c_int,
            tag: c_int,
            comm: *mut ompi_communicator_t,
            $($result: $type,)*
            status: *mut Status,
        ) -> c_int {
            // SAFETY: the communicator is alive, and the places for results are the caller's.
            unsafe {
                let probe = Probe { comm: Comm::new(comm), source, tag, is_blocking: $is_blocking };
                probe.run($is_found, $message, status)
            }
        }
    };
}

probe_entry!(fn probe() => true, ptr::null_mut(), ptr::null_mut());
probe_entry!(fn iprobe(is_found: *mut c_int) => false, is_found, ptr::null_mut());
probe_entry!(fn mprobe(message: *mut *mut ompi_message_t) => true, ptr::null_mut(), message);
probe_entry!(fn improbe(is_found: *mut c_int, message: *mut *mut ompi_message_t) => false, is_found, message);

unsafe extern "C" fn mrecv(
    base: *mut c_void,
    count: usize,
    datatype: *mut ompi_datatype_t,
    message: *mut *mut ompi_message_t,
    into: *mut Status,
) -> c_int {
    // SAFETY: they are checked and alive, and one of our probes made the message.
    unsafe {
        let data = Data::new(base, count, datatype);
        let (plugin, request) = probe::receive_message(message, data, Owner::Program);
        let status = wait::for_own(plugin, request);
        give_status(into, status);
        status.MPI_ERROR
    }
}

unsafe extern "C" fn imrecv(
    base: *mut c_void,
    count: usize,
    datatype: *mut ompi_datatype_t,
    message: *mut *mut ompi_message_t,
    place: *mut *mut ompi_request_t,
) -> c_int {
    // SAFETY: they are checked and alive, and one of our probes made the message.
    let (_, request) = unsafe {
        probe::receive_message(message, Data::new(base, count, datatype), Owner::Program)
    };
    Place(place).give(request.raw())
}

unsafe extern "C" fn start(count: usize, requests: *mut *mut ompi_request_t) -> c_int {
    // SAFETY: the caller has that many. Open MPI may mix in null ones, and those of other types.
    for &raw in unsafe { slice::from_raw_parts(requests, count) } {
        // SAFETY: it is null or alive. While our table is installed, all of this type are ours.
        let request = unsafe {
            if raw.is_null() || (*raw).req_type != ffi::OMPI_REQUEST_PML {
                continue;
            }
            Request::from_raw(raw)
        };
        if request.is_active.get() {
            return ffi::MPI_ERR_REQUEST as c_int;
        }
        match request.operation.get().kind {
            Kind::Receive => drop(receive::start(lock(), request)),
            Kind::BufferedSend => start_buffered(request),
            _ => drop(send::start(request)),
        }
    }
    SUCCESS
}

/// Each start is simply an `MPI_Bsend`, whose result is the request's.
#[inline(never)]
fn start_buffered(request: &'static Request) {
    let (
        Operation {
            kind, rank, tag, ..
        },
        comm,
    ) = (request.operation.get(), request.comm());
    let data = (request.cursor.borrow().as_ref())
        .expect("it was given a cursor")
        .data;
    let error = Send {
        comm,
        rank,
        tag,
        kind,
        data,
    }
    .buffer();
    let mut plugin = lock();
    request.activate();
    (plugin.worker.engine.client).end_with(request, comm.key(tag), data.len(), error);
    completion::report(plugin);
}

unsafe extern "C" fn free(handle: *mut *mut ompi_request_t) -> c_int {
    // SAFETY: Open MPI calls this once, with the caller's handle of one of ours.
    let request = unsafe { Request::from_raw(*handle) };
    let left = match request.needs_finishing.get().then(|| request.owner()) {
        Some(Owner::StandIn(original)) => original,
        _ => (&raw mut ffi::ompi_request_null).cast(),
    };
    completion::let_go_and_leave(lock(), request);
    Place(handle).give(left)
}

unsafe extern "C" fn cancel(request: *mut ompi_request_t, _flag: c_int) -> c_int {
    // SAFETY: Open MPI calls this only for one of ours.
    completion::cancel(lock(), unsafe { Request::from_raw(request) });
    SUCCESS
}

//! Requests, completion and waits, through the entries that Open MPI calls.

use std::ffi::c_int;
use std::{mem, ptr};

use super::observer::Unobserved;
use super::{adapter, pml, progress, wait_calls};
use crate::openmpi::abi::ffi::{self, ompi_request_t, ompi_status_public_t as Status};
use crate::openmpi::abi::{SUCCESS, abi, symbols};
use crate::openmpi::fake::{self, LOG, Rank};
use crate::openmpi::lock::lock;
use crate::openmpi::objects::any_request::AnyRequest;
use crate::openmpi::objects::object;

type Handle = *mut ompi_request_t;

const STANDARD: ffi::mca_pml_base_send_mode_t = ffi::MCA_PML_BASE_SEND_STANDARD;
const BUFFERED: ffi::mca_pml_base_send_mode_t = ffi::MCA_PML_BASE_SEND_BUFFERED;

/// Calls an entry of the PML's table, or of the waits', as MPI's bindings would.
macro_rules! call {
    (pml.$entry:ident($($argument:expr),*)) => {{
        // SAFETY: each test keeps its buffers and handles alive for as long as MPI asks.
        unsafe { pml::entries::<Unobserved>().$entry.unwrap()($($argument),*) }
    }};
    (waits.$entry:ident($($argument:expr),*)) => {{
        let entries = wait_calls::entries::<Unobserved>(fake::wait_calls());
        // SAFETY: as above.
        unsafe { entries.$entry.unwrap()($($argument),*) }
    }};
    ($handle:ident.$method:ident($($argument:expr),*)) => {{
        // SAFETY: the request is alive.
        unsafe { (*$handle).$method.unwrap()($($argument),*) }
    }};
}

fn byte() -> *mut ffi::ompi_datatype_t {
    symbols().ompi_mpi_byte
}

fn irecv(rank: &Rank, into: &mut [u8], source: c_int, tag: c_int) -> Handle {
    let (mut handle, comm, start) = (ptr::null_mut(), rank.comm.raw(), into.as_mut_ptr().cast());
    let result = call!(pml.irecv(start, into.len(), byte(), source, tag, comm, &mut handle));
    assert_eq!(result, SUCCESS);
    handle
}

fn recv(rank: &Rank, into: &mut [u8], source: c_int, tag: c_int) -> c_int {
    let (comm, start) = (rank.comm.raw(), into.as_mut_ptr().cast());
    call!(pml.recv(
        start,
        into.len(),
        byte(),
        source,
        tag,
        comm,
        ptr::null_mut()
    ))
}

fn send(rank: &Rank, bytes: &[u8], to: c_int, mode: ffi::mca_pml_base_send_mode_t) -> c_int {
    call!(pml.send(
        bytes.as_ptr().cast(),
        bytes.len(),
        byte(),
        to,
        0,
        mode,
        rank.comm.raw()
    ))
}

fn view(handle: Handle) -> AnyRequest {
    // SAFETY: the pool never frees a request.
    unsafe { AnyRequest::new(handle) }
}

fn blank() -> Status {
    // SAFETY: all zeroes are valid for it.
    unsafe { mem::zeroed() }
}

#[test]
fn a_wait_fills_the_status_and_recycles_the_request() {
    let (mut rank, mut room, mut status) = (Rank::start(), [0; 8], blank());
    let mut handle = irecv(&rank, &mut room, ffi::MPI_ANY_SOURCE, ffi::MPI_ANY_TAG);
    let first = handle;
    rank.arrive(7, b"hello");
    assert_eq!(call!(waits.req_wait(&mut handle, &mut status)), SUCCESS);
    assert_eq!(
        (status.MPI_SOURCE, status.MPI_TAG, status._ucount),
        (1, 7, 5)
    );
    assert_eq!(
        (&room[..5], handle),
        (&b"hello"[..], symbols().ompi_request_null)
    );
    assert_eq!(irecv(&rank, &mut room, 1, 0), first);
}

#[test]
fn a_freed_request_keeps_its_datatype_until_the_message_has_come() {
    let (mut rank, mut room, mut handle) = (Rank::start(), [0_u8; 5], ptr::null_mut());
    let datatype = fake::datatype(vec![fake::blocks(0, 1, 3, 2)], 3, 5);
    call!(pml.irecv(
        room.as_mut_ptr().cast(),
        1,
        datatype,
        1,
        0,
        rank.comm.raw(),
        &mut handle
    ));
    let request = handle;
    call!(request.req_free(&mut handle));
    // SAFETY: this is the reference that it was made with.
    unsafe { object::release(datatype.cast()) };
    assert_eq!(LOG.with_borrow(|log| log.destroyed.len()), 0);
    rank.arrive(0, b"abc");
    progress::callback();
    assert_eq!(&room, b"a\0b\0c");
    assert_eq!(
        LOG.with_borrow(|log| log.destroyed.clone()),
        [datatype.addr()]
    );
}

#[test]
fn a_callback_runs_once_with_the_lock_free() {
    extern "C" fn callback(_: Handle) -> c_int {
        drop(lock());
        LOG.with_borrow_mut(|log| log.raised.push(0));
        0
    }
    let mut rank = Rank::start();
    let handle = irecv(&rank, &mut [], 1, 0);
    // SAFETY: it is alive, and pending.
    unsafe { (*handle).req_complete_cb = Some(callback) };
    rank.arrive(0, &[]);
    lock().poll();
    assert!(!view(handle).is_complete());
    progress::callback();
    progress::callback();
    assert!(view(handle).is_complete());
    assert_eq!(LOG.with_borrow(|log| log.raised.len()), 1);
}

#[test]
fn waitall_returns_at_a_truncation_and_marks_the_rest_pending() {
    let (mut rank, mut short, mut statuses) = (Rank::start(), [0; 2], [blank(); 2]);
    let mut handles = [irecv(&rank, &mut [], 1, 1), irecv(&rank, &mut short, 1, 2)];
    rank.arrive(2, b"long");
    let result = call!(waits.req_wait_all(2, handles.as_mut_ptr(), statuses.as_mut_ptr()));
    let errors = [result, statuses[0].MPI_ERROR, statuses[1].MPI_ERROR].map(|it| it as u32);
    assert_eq!(
        errors,
        [
            ffi::MPI_ERR_IN_STATUS,
            ffi::MPI_ERR_PENDING,
            ffi::MPI_ERR_TRUNCATE
        ]
    );
    assert_eq!(&short, b"lo");
}

#[test]
fn each_start_of_a_buffered_send_sends_what_the_buffer_then_holds() {
    let (rank, mut value, mut handle) = (Rank::start(), [0_u8], ptr::null_mut());
    LOG.with_borrow_mut(|log| log.attached_room = 3);
    let start = value.as_mut_ptr();
    call!(pml.isend_init(
        start.cast(),
        1,
        byte(),
        0,
        0,
        BUFFERED,
        rank.comm.raw(),
        &mut handle
    ));
    for step in 1..=3 {
        // SAFETY: the request is inactive, so the buffer is ours.
        unsafe { *start = step };
        call!(pml.start(1, &mut handle));
        assert_eq!(
            call!(waits.req_wait_all(1, &mut handle, ptr::null_mut())),
            SUCCESS
        );
    }
    for step in 1..=3 {
        let mut got = [0];
        assert_eq!((recv(&rank, &mut got, 0, 0), got), (SUCCESS, [step]));
    }
}

#[test]
fn a_buffered_send_gets_the_room_of_one_that_has_been_received() {
    let (rank, long) = (Rank::start(), vec![1; 8 << 20]);
    LOG.with_borrow_mut(|log| log.attached_room = long.len());
    assert_eq!(send(&rank, &long, 0, BUFFERED), SUCCESS);
    assert_eq!(
        send(&rank, &long, 0, BUFFERED),
        ffi::MPI_ERR_BUFFER as c_int
    );
    let mut room = vec![0; long.len()];
    irecv(&rank, &mut room, 0, 0);
    assert_eq!(send(&rank, &long, 0, BUFFERED), SUCCESS);
    assert!(room == long);
}

#[test]
fn receives_that_never_wait_still_run_open_mpis_progress() {
    let mut rank = Rank::start();
    for _ in 0..640 {
        rank.arrive(0, &[]);
        assert_eq!(recv(&rank, &mut [], 1, 0), SUCCESS);
    }
    assert!(LOG.with_borrow(|log| log.progress_runs) >= 9);
}

#[test]
fn a_peers_clean_end_fails_only_the_calls_that_would_wait_for_it() {
    let (mut rank, mut is_found, mut status) = (Rank::start(), 1, blank());
    let (before, comm) = (irecv(&rank, &mut [], 1, 0), rank.comm.raw());
    rank.lose_peer();
    let after = irecv(&rank, &mut [], 1, 0);
    assert_eq!(
        call!(pml.iprobe(1, 0, comm, &mut is_found, &mut status)),
        SUCCESS
    );
    assert_eq!(is_found, 0);
    assert_eq!(call!(pml.probe(1, 0, comm, &mut status)), abi().peer_failed);
    assert_eq!(recv(&rank, &mut [], 1, 0), abi().peer_failed);

    // Another request can end this wait, so these two are spared.
    let (mut handles, mut index) = ([before, after, irecv(&rank, &mut [], 0, 0)], -1);
    assert_eq!(send(&rank, &[], 0, STANDARD), SUCCESS);
    let mut wait_any = || {
        let result = call!(waits.req_wait_any(3, handles.as_mut_ptr(), &mut index, &mut status));
        (result, index)
    };
    assert_eq!(wait_any(), (SUCCESS, 2));
    assert_eq!(wait_any(), (abi().peer_failed, 0));
    call!(after.req_cancel(after, 1));
    assert_eq!(
        (view(after).status()._cancelled, view(after).is_complete()),
        (1, true)
    );
}

#[test]
fn the_mtls_own_send_serves_a_request_of_pml_cm() {
    unsafe extern "C" fn finished(theirs: *mut ffi::mca_mtl_request_t) {
        // SAFETY: the test keeps both requests.
        unsafe { AnyRequest::new((*theirs).ompi_req).mark_complete() };
    }
    let (rank, mut bytes, mut room) = (Rank::start(), *b"data", [0; 4]);
    let (convertor, outer) = (fake::object::<ffi::opal_convertor_t>(), fake::object());
    let mut theirs = ffi::mca_mtl_request_t {
        ompi_req: outer,
        completion_callback: Some(finished),
    };
    // SAFETY: the convertor is new, and all outlive the send.
    unsafe {
        ((*convertor).pBaseBuf, (*convertor).pDesc) = (bytes.as_mut_ptr(), byte().cast());
        ((*convertor).count, (*convertor).local_size) = (4, 4);
        let mode = ffi::MCA_PML_BASE_SEND_SYNCHRONOUS;
        adapter::isend(
            ptr::null_mut(),
            rank.comm.raw(),
            0,
            3,
            convertor,
            mode,
            false,
            &mut theirs,
        );
    }
    assert!(!view(outer).is_complete());
    assert_eq!((recv(&rank, &mut room, 0, 3), room), (SUCCESS, bytes));
    progress::callback();
    assert!(view(outer).is_complete());
}

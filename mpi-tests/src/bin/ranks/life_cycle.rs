//! Forks, and the end of a job.

use std::ffi::{c_int, c_void};
use std::process::Command;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use mpi::ffi;
use mpi::topology::SimpleCommunicator;
use mpi::traits::AsRaw;

use crate::channel::channel;
use crate::faults::{process_of, signal, wait_until_stopped};
use crate::messages::ring;
use crate::payload::SIZES;
use crate::request::Request;
use crate::session::{self, last, neighbours, rank, world};

cases![
    fork_with_messages_in_flight,
    messages_from_inside_finalize,
    finalize_with_receives_pending,
    finalize_with_a_stopped_peer,
];

fn fork_with_messages_in_flight() {
    let (to, from) = neighbours();
    let mut receives = SIZES.map(|bytes| channel(from, 1).post(bytes));
    let start = |tag| SIZES.map(|bytes| channel(to, tag).start(bytes, tag as u64));
    let mut sends = [start(1), start(2)];
    // SAFETY: the child only exits, running the exit handlers as a C program's child would.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            libc::exit(0);
        }
        assert_eq!((libc::waitpid(child, &mut status, 0), status), (child, 0));
    }
    let inherited = Command::new("ls")
        .args(["-l", "/proc/self/fd"])
        .output()
        .unwrap();
    let inherited = String::from_utf8_lossy(&inherited.stdout);
    assert!(
        !inherited.contains("memfd:"),
        "a child could keep the job's memory:\n{inherited}"
    );
    for (receive, bytes) in receives.iter_mut().zip(SIZES) {
        receive.expect(bytes, 1);
        channel(from, 2).expect(bytes, 2);
    }
    sends.iter_mut().flatten().for_each(Request::finish);
    ring();
}

/// Libraries tidy up in the destructor of an attribute, which MPI_Finalize calls.
fn messages_from_inside_finalize() {
    static HAS_RUN: AtomicBool = AtomicBool::new(false);
    extern "C" fn destructor(_: ffi::MPI_Comm, _: c_int, _: *mut c_void, _: *mut c_void) -> c_int {
        ring();
        HAS_RUN.store(true, Ordering::Relaxed);
        0
    }
    world();
    let (alone, mut key) = (SimpleCommunicator::self_comm().as_raw(), 0);
    // SAFETY: the callbacks have MPI's signatures, and ignore their arguments.
    unsafe {
        let copy = ffi::OMPI_C_MPI_COMM_NULL_COPY_FN;
        ffi::MPI_Comm_create_keyval(Some(copy), Some(destructor), &mut key, null_mut());
        ffi::MPI_Comm_set_attr(alone, key, null_mut());
    }
    session::finalize();
    assert!(HAS_RUN.load(Ordering::Relaxed));
}

/// Programs often leave a listener posted. That is no reason to wait, or to complain.
fn finalize_with_receives_pending() {
    let (to, from) = neighbours();
    drop(channel(from, 1).post(1 << 20));
    std::mem::forget(channel(to, 2).post(8));
    ring();
    session::finalize();
}

/// Rank 0 owes the last rank data, and prints how long MPI_Finalize took.
fn finalize_with_a_stopped_peer() {
    let peer = process_of(last());
    if rank() == last() {
        signal(peer, libc::SIGSTOP);
        // The sender has given up by now, so this may never finish.
        drop(channel(0, 1).post(8 << 20));
    } else if rank() == 0 {
        wait_until_stopped(peer);
        drop(channel(last(), 1).start(8 << 20, 1));
        let start = Instant::now();
        session::finalize();
        println!("seconds to finalize = {}", start.elapsed().as_secs_f64());
        signal(peer, libc::SIGCONT);
    }
}

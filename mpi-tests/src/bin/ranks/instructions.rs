//! Traffic whose cost in instructions does not depend on timing.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use mpi::topology::Process;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};

use crate::session::{argument, rank, world};

cases![echoes];

/// Few enough that a ring holds them all.
const BATCH: u64 = 100;

/// Rank 0 sends back what rank 1 sends. They take turns through a `socket`, outside MPI, so that
/// each message is there before its receive and nobody polls in vain.
fn echoes() {
    const COUNTED_BATCHES: u64 = 50;
    let path = argument("socket", String::new());
    let listener = (rank() == 0).then(|| UnixListener::bind(&path).unwrap());
    let comm = world();
    comm.barrier();
    let mut socket = match listener {
        Some(listener) => listener.accept().unwrap().0,
        None => UnixStream::connect(&path).unwrap(),
    };
    let peer = comm.process_at_rank(1 - rank());
    // The first batch earns each side a ring of its own.
    for batch in 0..=COUNTED_BATCHES {
        if rank() == 0 {
            socket.read_exact(&mut [0]).unwrap();
            if batch == 0 {
                echo(&peer)
            } else {
                counted_echo(&peer)
            }
            socket.write_all(&[0]).unwrap();
        } else {
            (0..BATCH).for_each(|word| peer.send(&word));
            socket.write_all(&[0]).unwrap();
            socket.read_exact(&mut [0]).unwrap();
            (0..BATCH).for_each(|word| assert_eq!(peer.receive::<u64>().0, word));
        }
    }
    if rank() == 0 {
        println!("echoes = {}", COUNTED_BATCHES * BATCH);
    }
}

fn echo(peer: &Process<'_>) {
    (0..BATCH).for_each(|_| peer.send(&peer.receive::<u64>().0));
}

/// Callgrind knows it by name.
#[unsafe(no_mangle)]
#[inline(never)]
fn counted_echo(peer: &Process<'_>) {
    echo(peer);
    // Keeps it from being merged with `echo`.
    std::hint::black_box(peer);
}

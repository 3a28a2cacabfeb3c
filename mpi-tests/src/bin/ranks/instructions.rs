//! Traffic whose cost in instructions does not depend on timing.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};

use mpi::collective::SystemOperation;
use mpi::topology::Process;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Root, Source};

use crate::session::{argument, rank, world};

cases![echoes, collective_echoes];

/// Few enough that a ring holds them all, and a board too.
const BATCH: u64 = 100;
const COLLECTIVE_BATCH: u64 = 30;

/// Rank 0 sends back what rank 1 sends.
fn echoes() {
    take_turns(
        BATCH,
        |peer| (0..BATCH).for_each(|word| peer.send(&word)),
        |peer| (0..BATCH).for_each(|_| peer.send(&peer.receive::<u64>().0)),
        |peer| (0..BATCH).for_each(|word| assert_eq!(peer.receive::<u64>().0, word)),
    );
}

/// Rank 1 broadcasts some words, and is the root of their sums.
fn collective_echoes() {
    let (words, sum) = (|| 0..COLLECTIVE_BATCH, SystemOperation::sum);
    let comm = world();
    let root = comm.process_at_rank(1);
    take_turns(
        COLLECTIVE_BATCH,
        |_| words().for_each(|mut word| root.broadcast_into(&mut word)),
        |_| {
            let mut got = [0_u64; COLLECTIVE_BATCH as usize];
            got.iter_mut().for_each(|word| root.broadcast_into(word));
            got.iter().for_each(|word| root.reduce_into(word, sum()));
        },
        |_| {
            for word in words() {
                let mut total = 0;
                root.reduce_into_root(&1_u64, &mut total, sum());
                assert_eq!(total, word + 1);
            }
        },
    );
}

/// Rank 1 will `ask`, rank 0 `echo` and rank 1 `check`, again and again. They take turns through a
/// `socket`, outside MPI, so that everything is there before it is wanted and nobody polls in vain.
fn take_turns(
    batch_len: u64,
    ask: impl Fn(&Process<'_>),
    echo: impl Fn(&Process<'_>),
    check: impl Fn(&Process<'_>),
) {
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
                counted_echo(&peer, &echo)
            }
            socket.write_all(&[0]).unwrap();
        } else {
            ask(&peer);
            socket.write_all(&[0]).unwrap();
            socket.read_exact(&mut [0]).unwrap();
            check(&peer);
        }
    }
    if rank() == 0 {
        println!("echoes = {}", COUNTED_BATCHES * batch_len);
    }
}

/// Callgrind knows it by name.
#[unsafe(no_mangle)]
#[inline(never)]
fn counted_echo(peer: &Process<'_>, echo: &dyn Fn(&Process<'_>)) {
    echo(peer);
    // A jump to it would leave this function before the counting.
    std::hint::black_box(peer);
}

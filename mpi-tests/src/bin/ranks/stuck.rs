//! Faulty programs, for tagmq to explain.

use std::time::{Duration, Instant};

use mpi::traits::{Communicator, CommunicatorCollectives};

use crate::channel::{Channel, channel};
use crate::session::{argument, rank, world};

cases![slow_but_steady, fatal_truncation, messages_never_received,];

/// Not faulty: a receive stays posted for a second, and the ranks compute, while messages flow.
fn slow_but_steady() {
    let mut late = channel(1 - rank(), 1).post(8);
    for _ in 0..50 {
        let start = Instant::now();
        while rank() == 0 && start.elapsed() < Duration::from_millis(20) {}
        world().barrier();
    }
    std::thread::sleep(Duration::from_secs(1));
    channel(1 - rank(), 1).send(8, 0);
    late.expect(8, 0);
}

/// `bytes` with tag 42 meet room for 100, in MPI_Recv or, with `immediate=true`, in MPI_Wait.
fn fatal_truncation() {
    if rank() == 0 {
        channel(1, 42).send(argument("bytes", 0), 0);
    } else if argument("immediate", false) {
        channel(0, 42).post(100).expect(100, 0);
    } else {
        channel(0, 42).expect(100, 0);
    }
}

/// Rank 1 has seen the first, never looks for the second, and frees the third's communicator.
fn messages_never_received() {
    let comm = world().duplicate();
    if rank() == 0 {
        channel(1, 61).send(123, 0);
        Channel::on(&comm, 1, 63).send(345, 0);
        drop(channel(1, 64).start(3_000_000, 0));
    } else {
        channel(0, 61).probe();
    }
    world().barrier();
    if rank() == 0 {
        channel(1, 62).send(234, 0);
    }
}

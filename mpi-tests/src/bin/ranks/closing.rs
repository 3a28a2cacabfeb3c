//! A rank that finalizes while its peer is busy. The job needs `async_mpi_finalize`.

use std::thread::sleep;
use std::time::Duration;

use mpi::traits::CommunicatorCollectives;

use crate::channel::channel;
use crate::session::{self, argument, rank, world};

cases![finalize_with_a_busy_peer];

/// Rank 0 starts `messages` sends of `bytes` and finalizes. Rank 1 receives `seconds` later.
fn finalize_with_a_busy_peer() {
    let (messages, bytes) = (argument("messages", 1), argument("bytes", 1 << 20));
    world().barrier();
    if rank() == 0 {
        (0..messages).for_each(|seed| drop(channel(1, 1).start(bytes, seed)));
        session::finalize();
    } else if rank() == 1 {
        sleep(Duration::from_secs_f64(argument("seconds", 6.0)));
        (0..messages).for_each(|seed| _ = channel(0, 1).expect(bytes, seed));
    }
}

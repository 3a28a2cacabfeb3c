//! A rank that finalizes while its peer is busy or stopped. The job needs `async_mpi_finalize`.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use mpi::traits::CommunicatorCollectives;

use crate::channel::channel;
use crate::faults::{process_of, signal, wait_until_stopped};
use crate::session::{self, argument, rank, world};

cases![finalize_with_a_busy_peer, finalize_with_a_paused_peer];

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

/// The same, but rank 1 is stopped meanwhile, some time after it has read a long message.
fn finalize_with_a_paused_peer() {
    let (messages, bytes) = (argument("messages", 1), argument("bytes", 1 << 20));
    let receiver = process_of(1);
    if rank() == 0 {
        channel(1, 0).send(1 << 20, 0);
        wait_until_stopped(receiver);
        (0..messages).for_each(|seed| drop(channel(1, 1).start(bytes, seed)));
        session::finalize();
    } else if rank() == 1 {
        channel(0, 0).expect(1 << 20, 0);
        sleep(Duration::from_secs_f64(argument("lull", 0.0)));
        let script = format!("sleep {}; kill -CONT {receiver}", argument("seconds", 7.0));
        let mut alarm = Command::new("sh").args(["-c", &script]).spawn().unwrap();
        signal(receiver, libc::SIGSTOP);
        alarm.wait().unwrap();
        (0..messages).for_each(|seed| _ = channel(0, 1).expect(bytes, seed));
    }
}

//! Peers that die, and peers that only seem to.

use std::thread::sleep;
use std::time::{Duration, Instant};

use libc::pid_t;
use mpi::Rank;
use mpi::traits::{Communicator, CommunicatorCollectives, Root};

use crate::channel::{Mode, channel, errors_return};
use crate::messages::ring;
use crate::payload::{Layout, Payload};
use crate::session::{argument, last, proc_field, rank, wait_until, world};

cases![killed_peer, stopped_peer, wait_to_be_killed];

const LARGE: usize = 4 << 20;

/// The last rank dies. Rank 0 sees errors, and can still talk to rank 1.
fn killed_peer() {
    let _handled = errors_return(&world());
    ring();
    let victim = channel(last(), 1);
    if rank() == last() {
        channel(0, 2).send(8, 1);
        channel(0, 3).expect(0, 0);
        signal(std::process::id() as pid_t, libc::SIGKILL);
    } else if rank() == 0 {
        let payload = |bytes| Payload::filled(Layout::Plain, bytes, 0);
        let pending = [
            victim.post(8),
            victim.post(LARGE),
            victim.start(LARGE, 0),
            victim.start_as(Mode::Synchronous, payload(8)),
        ];
        channel(last(), 2).probe();
        channel(last(), 3).send(0, 0);
        for mut request in pending {
            assert_ne!(request.wait().error, 0);
        }
        assert_ne!(victim.receive_into(&mut payload(8)).error, 0);
        assert_ne!(victim.post(8).wait().error, 0);
        assert_ne!(victim.probe().error, 0);
        for bytes in [8, LARGE] {
            assert_ne!(victim.send_as(Mode::Standard, payload(bytes)), 0);
            assert_ne!(victim.start(bytes, 0).wait().error, 0);
        }
        // What had arrived whole is still good.
        channel(last(), 2).expect(8, 1);
        channel(1, 4).send(LARGE, 2);
        channel(1, 4).expect(8, 3);
        println!("the survivors talked");
    } else if rank() == 1 {
        channel(0, 4).expect(LARGE, 2);
        channel(0, 4).send(8, 3);
    }
    // Open MPI's MPI_Finalize would wait for the dead rank.
    std::process::exit(0);
}

/// The last rank is stopped, as by a debugger, for `seconds`, while rank 0 waits for it.
fn stopped_peer() {
    let peer = process_of(last());
    if rank() == last() {
        signal(peer, libc::SIGSTOP);
        channel(0, 1).expect(LARGE, 1);
        channel(0, 1).send(8, 2);
    } else if rank() == 0 {
        wait_until_stopped(peer);
        let mut send = channel(last(), 1).start(LARGE, 1);
        let mut receive = channel(last(), 1).post(8);
        let start = Instant::now();
        while start.elapsed().as_secs_f64() < argument("seconds", 1.0) {
            assert!(!send.is_complete() && !receive.is_complete());
        }
        signal(peer, libc::SIGCONT);
        send.finish();
        receive.expect(8, 2);
    }
}

/// Prints rank 0's process id once every path has been used.
fn wait_to_be_killed() {
    ring();
    world().barrier();
    if rank() == 0 {
        println!("process = {}\nwaiting", std::process::id());
    }
    sleep(Duration::from_secs(60));
}

/// Collective. The ranks must share a PID namespace.
pub fn process_of(rank: Rank) -> pid_t {
    let mut process = std::process::id() as pid_t;
    world().barrier();
    world().process_at_rank(rank).broadcast_into(&mut process);
    world().barrier();
    process
}

pub fn signal(process: pid_t, signal: i32) {
    // SAFETY: kill touches no memory, and the process is a rank of this job.
    assert_eq!(unsafe { libc::kill(process, signal) }, 0);
}

/// Keeps polling, in case the peer needs an answer before it gets that far.
pub fn wait_until_stopped(process: pid_t) {
    wait_until(|| {
        channel(rank(), 0).has_message();
        proc_field(format!("/proc/{process}/status"), "State").starts_with('T')
    });
}

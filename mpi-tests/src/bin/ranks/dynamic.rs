//! Jobs that meet after they have started.

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, mem, thread};

use mpi::ffi;
use mpi::topology::{InterCommunicator, MergeOrder};
use mpi::traits::{AsRaw, Communicator, CommunicatorCollectives, Root};

use crate::channel::{Channel, Mode};
use crate::collectives::check_collectives;
use crate::communicators::{exchange_with_remote_group, new_intercommunicator, split_off_rank_0};
use crate::messages::ring;
use crate::payload::{Layout, Payload};
use crate::session::{self, argument, rank, wait_until, world};

cases![
    spawn,
    spawned,
    connect_within_the_job,
    accept_another_job,
    connect_to_another_job
];

const PORT_BYTES: usize = ffi::MPI_MAX_PORT_NAME as usize;

/// Two broods in turn. Each has finalized and gone while the parents, outside MPI, run on.
fn spawn() {
    for brood in 0..2 {
        let finalized = env::current_dir()
            .unwrap()
            .join(format!("finalized-{brood}"));
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["spawned", &format!("finalized={}", finalized.display())]);
        let count = argument("children", 2);
        let children = world().process_at_rank(0).spawn(&child, count).unwrap();
        meet_and_part(children, MergeOrder::Low);
        wait_until(|| finalized.exists());
        ring();
    }
}

fn spawned() {
    ring();
    meet_and_part(world().parent().unwrap(), MergeOrder::High);
    session::finalize();
    // If a child exits at once, Debian's mpirun 4.1.4 may never answer the next brood's MPI_Init.
    thread::sleep(Duration::from_millis(300));
    fs::write(argument("finalized", String::new()), "").unwrap();
}

/// Ends with traffic that is owed as one side enters MPI_Comm_disconnect, which does not poll.
fn meet_and_part(other: InterCommunicator, order: MergeOrder) {
    exchange_with_remote_group(&other);
    let is_sender = matches!(order, MergeOrder::Low);
    check_collectives(&other.merge(order));
    let leader = Channel::on(&other, 0, 99);
    let mut sends = vec![(Mode::Standard, 2000); 300];
    sends.extend([(Mode::Standard, 300_000), (Mode::Synchronous, 8)]);
    for (seed, (mode, bytes)) in (0..).zip(sends).filter(|_| other.rank() == 0) {
        if is_sender {
            let payload = Payload::filled(Layout::Plain, bytes, seed);
            assert_eq!(leader.send_as(mode, payload), 0);
        } else {
            leader.expect(bytes, seed);
        }
    }
    let mut raw = other.as_raw();
    mem::forget(other);
    // SAFETY: the handle is valid, and its owner is gone.
    assert_eq!(unsafe { ffi::MPI_Comm_disconnect(&mut raw) }, 0);
}

fn connect_within_the_job() {
    let (half, _) = split_off_rank_0();
    let mut port = if rank() == 0 {
        open_port()
    } else {
        vec![0; PORT_BYTES]
    };
    world().process_at_rank(0).broadcast_into(&mut port[..]);
    join(&half, &port, rank() == 0);
    world().barrier();
}

/// Passes the port's name through the file `port=PATH`.
fn accept_another_job() {
    let mut port = vec![0; PORT_BYTES];
    if rank() == 0 {
        port = open_port();
        let path = argument("port", String::new());
        let draft = Path::new(&path).with_extension("draft");
        fs::write(&draft, &port).unwrap();
        fs::rename(draft, path).unwrap();
    }
    join(&world(), &port, true);
}

fn connect_to_another_job() {
    let path = argument("port", String::new());
    wait_until(|| Path::new(&path).exists());
    join(&world(), &fs::read(path).unwrap(), false);
}

fn open_port() -> Vec<u8> {
    let mut port = vec![0; PORT_BYTES];
    // SAFETY: the name has the room that MPI asks for.
    unsafe { ffi::MPI_Open_port(ffi::RSMPI_INFO_NULL, port.as_mut_ptr().cast()) };
    port
}

fn join(group: &impl Communicator, port: &[u8], accepts: bool) {
    let call = if accepts {
        ffi::MPI_Comm_accept
    } else {
        ffi::MPI_Comm_connect
    };
    let other = new_intercommunicator(|made| {
        // SAFETY: the name ends with a zero, the handles are valid and the result is writable.
        unsafe {
            call(
                port.as_ptr().cast(),
                ffi::RSMPI_INFO_NULL,
                0,
                group.as_raw(),
                made,
            )
        }
    });
    meet_and_part(
        other,
        if accepts {
            MergeOrder::Low
        } else {
            MergeOrder::High
        },
    );
}

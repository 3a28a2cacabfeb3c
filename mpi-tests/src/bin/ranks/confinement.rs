//! Hosts that refuse what tagmq would like to do, and jobs that share a host.

use std::io::Read;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::Path;

use mpi::traits::{Communicator, CommunicatorCollectives, Root};

use crate::channel::{ANY_SOURCE, ANY_TAG, channel};
use crate::request::Request;
use crate::session::{argument, last, neighbours, peak_kib, rank, wait_until, world};

cases![
    copies_refused_from_the_start,
    copies_refused_midway,
    flood_stays_within_the_limit,
    talk_beside_another_job,
    ask_for_memory,
];

const LARGE: usize = 2 << 20;

fn copies_refused_from_the_start() {
    refuse_copies();
    exchange_large_messages(|| ());
}

/// Only on rank `refuser`, which has transfers under way in both directions.
fn copies_refused_midway() {
    exchange_large_messages(|| ());
    exchange_large_messages(|| {
        if rank() == argument("refuser", 0) {
            refuse_copies();
        }
    });
    exchange_large_messages(|| ());
}

fn exchange_large_messages(midway: impl FnOnce()) {
    let (to, from) = neighbours();
    let mut receives: Vec<_> = (0..8).map(|_| channel(from, 0).post(LARGE)).collect();
    let mut sends: Vec<_> = (0..8)
        .map(|seed| channel(to, 0).start(LARGE, seed))
        .collect();
    channel(from, 1).has_message();
    midway();
    for (seed, receive) in (0..).zip(&mut receives) {
        receive.expect(LARGE, seed);
    }
    sends.iter_mut().for_each(Request::finish);
}

/// Does to this process what a container's seccomp profile does.
fn refuse_copies() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k, jt| libc::sock_filter {
        code: code as u16,
        jt,
        jf: 0,
        k,
    };
    let number = std::mem::offset_of!(libc::seccomp_data, nr) as u32;
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, number, 0),
        step(BPF_JMP | BPF_JEQ, libc::SYS_process_vm_readv as u32, 2),
        step(BPF_JMP | BPF_JEQ, libc::SYS_process_vm_writev as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
    ];
    let filter = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    let (mode, all_threads) = (
        libc::SECCOMP_SET_MODE_FILTER,
        libc::SECCOMP_FILTER_FLAG_TSYNC,
    );
    // SAFETY: the kernel copies the filter, and the refused copy names no memory.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
        assert_eq!(
            libc::syscall(libc::SYS_seccomp, mode, all_threads, &filter),
            0
        );
        let nothing = std::ptr::null();
        assert_eq!(
            libc::process_vm_readv(libc::getpid(), nothing, 0, nothing, 0, 0),
            -1
        );
    }
}

/// Every other rank offers the last 40 MB that it does not want yet. Prints what that cost it.
fn flood_stays_within_the_limit() {
    const FLOOD: u64 = 10_000;
    const BYTES: usize = 4000;
    world();
    let before = peak_kib();
    if rank() != last() {
        let start = |seed| channel(last(), 1).start(BYTES, seed);
        let mut sends: Vec<_> = (0..FLOOD).map(start).collect();
        channel(last(), 2).send(0, 0);
        sends.iter_mut().for_each(Request::finish);
        return;
    }
    for sender in 0..last() {
        channel(sender, 2).expect(0, 0);
    }
    println!("KiB held = {}", peak_kib() - before);
    for sender in 0..last() {
        for seed in 0..FLOOD {
            channel(sender, 1).expect(BYTES, seed);
        }
    }
}

/// Exchanges pattern `seed` under full wildcards, until the file `until=PATH` exists.
fn talk_beside_another_job() {
    let (seed, until) = (argument("seed", 0), argument("until", String::new()));
    let (to, _) = neighbours();
    let mut has_spoken = rank() != 0;
    wait_until(|| {
        for bytes in [8, 3000, 300_000] {
            let mut send = channel(to, 0).start(bytes, seed);
            channel(ANY_SOURCE, ANY_TAG).expect(bytes, seed);
            send.finish();
        }
        if !std::mem::replace(&mut has_spoken, true) {
            println!("talking");
        }
        let mut is_over = Path::new(&until).exists();
        world().process_at_rank(0).broadcast_into(&mut is_over);
        is_over
    });
    world().barrier();
    assert!(!channel(ANY_SOURCE, ANY_TAG).has_message());
}

/// Not an MPI job: asks a rank's `socket=NAME` for its memory, as a peer in a container would.
fn ask_for_memory() {
    let address = SocketAddr::from_abstract_name(argument("socket", String::new())).unwrap();
    let mut stream = UnixStream::connect_addr(&address).unwrap();
    // The descriptor travels with one byte.
    println!("descriptors = {}", stream.read(&mut [0]).unwrap());
    std::process::exit(0);
}

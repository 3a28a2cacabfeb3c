//! Measurements for `benches/scale.rs`. Each prints `NAME = NUMBER` lines.

use std::thread::sleep;
use std::time::{Duration, Instant};

use mpi::collective::SystemOperation;
use mpi::request::multiple_scope;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Source};

use crate::channel::channel;
use crate::messages::ring;
use crate::session::{argument, peak_kib, proc_field, rank, ranks, world};

cases![
    start_and_exit,
    all_to_all,
    outstanding_requests,
    local_round_trips
];

fn start_and_exit() {
    world().barrier();
}

/// `rounds` of `bytes` between each pair, and then the mean proportional set size.
fn all_to_all() {
    let (bytes, rounds) = (argument("bytes", 1024), argument("rounds", 10));
    let sent = vec![rank() as u8; bytes * ranks() as usize];
    let mut received = sent.clone();
    let mut exchange = || world().all_to_all_into(&sent[..], &mut received[..]);
    exchange();
    let start = Instant::now();
    (0..rounds).for_each(|_| exchange());
    world().barrier();
    let each = start.elapsed() / rounds;
    let mut pieces = received.chunks(bytes).enumerate();
    assert!(pieces.all(|(from, piece)| piece.iter().all(|&byte| byte == from as u8)));
    let own: u64 = proc_field("/proc/self/smaps_rollup", "Pss")
        .parse()
        .unwrap();
    let mut total = 0u64;
    world().all_reduce_into(&own, &mut total, SystemOperation::sum());
    if rank() == 0 {
        println!("microseconds = {}", each.as_secs_f64() * 1e6);
        println!("KiB = {}", total / ranks() as u64);
    }
}

/// Rank 0 has `requests` synchronous sends unfinished at once, and rank 1 as many receives.
/// With `late=true` every message has arrived before its receive is posted.
fn outstanding_requests() {
    let (count, is_late) = (argument("requests", 100_000), argument("late", false));
    let (comm, mut words) = (world(), (0..count as u64).collect::<Vec<_>>());
    let peer = comm.process_at_rank(1 - rank());
    if rank() == 1 {
        words.fill(0);
    }
    let (before, start) = (peak_kib(), Instant::now());
    multiple_scope(count, |scope, requests| {
        let goes_first = (rank() == 0) == is_late;
        if !goes_first {
            comm.barrier();
        }
        for (tag, word) in (0..).zip(&mut words) {
            requests.add(match rank() {
                0 => peer.immediate_synchronous_send_with_tag(scope, word, tag),
                _ => peer.immediate_receive_into_with_tag(scope, word, tag),
            });
        }
        if goes_first {
            comm.barrier();
        }
        requests.wait_all(&mut Vec::new());
    });
    let mut both = 0u64;
    comm.all_reduce_into(&(peak_kib() - before), &mut both, SystemOperation::sum());
    if rank() == 0 {
        println!(
            "nanoseconds = {}",
            start.elapsed().as_nanos() / count as u128
        );
        println!("bytes = {}", both * 1024 / count as u64);
    }
    assert!(words.into_iter().eq(0..count as u64));
}

/// The two ranks of rank 0's host play ping-pong. A rank elsewhere is talked to once, and sleeps.
fn local_round_trips() {
    const TRIPS: u32 = 50_000;
    ring();
    let host = world().split_shared(0);
    if host.size() == 1 {
        while !channel(0, 1).has_message() {
            sleep(Duration::from_millis(50));
        }
        channel(0, 1).expect(0, 0);
        return;
    }
    bind_to_processor(host.rank() as usize);
    let (peer, mut ball) = (host.process_at_rank(1 - host.rank()), 0u64);
    let mut time_trips = |_| {
        let start = Instant::now();
        for turn in 0..2 * TRIPS as i32 {
            match turn % 2 == host.rank() {
                true => peer.send(&ball),
                false => drop(peer.receive_into(&mut ball)),
            }
        }
        start.elapsed()
    };
    // Each batch is long enough to include its share of the polls of an idle network.
    let best = (0..40).map(&mut time_trips).min().unwrap();
    if rank() == 0 {
        println!(
            "nanoseconds = {}",
            best.as_secs_f64() * 1e9 / f64::from(2 * TRIPS)
        );
        if ranks() > 2 {
            channel(1, 1).send(0, 0);
        }
    }
}

/// To the `index`th of those allowed. mpirun cannot do it: the test hosts share their processors.
fn bind_to_processor(index: usize) {
    // SAFETY: a zeroed set is empty, and the calls are given its size.
    unsafe {
        let [mut allowed, mut chosen] = [std::mem::zeroed::<libc::cpu_set_t>(); 2];
        libc::sched_getaffinity(0, size_of_val(&allowed), &mut allowed);
        let all = 0..libc::CPU_SETSIZE as usize;
        let processor = all
            .filter(|&processor| libc::CPU_ISSET(processor, &allowed))
            .nth(index);
        libc::CPU_SET(processor.expect("this needs two processors"), &mut chosen);
        libc::sched_setaffinity(0, size_of_val(&chosen), &chosen);
    }
}

//! Cancelled sends, the program's threads, and tagmq's own thread.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;
use std::thread::sleep;
use std::time::Duration;

use mpi::traits::CommunicatorCollectives;

use crate::channel::{ANY_SOURCE, ANY_TAG, Mode, channel};
use crate::payload::{Layout, Payload, SIZES};
use crate::request::Request;
use crate::session::{self, last, neighbours, on_threads, proc_field, rank, wait_until, world};

cases![
    unmatched_sends_are_withdrawn,
    matched_sends_are_delivered,
    threads_share_a_stream,
    another_thread_finishes_requests,
    data_moves_outside_mpi,
    progress_thread_keeps_to_itself,
];

fn unmatched_sends_are_withdrawn() {
    for (to, from) in [neighbours(), (rank(), rank())] {
        for mode in [Mode::Synchronous, Mode::Standard] {
            for (bytes, has_arrived) in SIZES.into_iter().flat_map(|n| [(n, false), (n, true)]) {
                let payload = Payload::filled(Layout::Plain, bytes, 1);
                let mut send = channel(to, 1).start_as(mode, payload);
                if has_arrived {
                    assert_eq!(channel(from, 1).probe().bytes, bytes);
                    world().barrier();
                }
                send.cancel();
                let is_withdrawn = send.wait().cancelled;
                // A short standard send has finished as soon as it has started.
                assert!(is_withdrawn || (mode == Mode::Standard && bytes < SIZES[6]));
                let mut verdict = channel(to, 2).start(usize::from(is_withdrawn), 2);
                let mut peers_verdict = channel(from, 2).post(1);
                if peers_verdict.wait().bytes == 0 {
                    channel(from, 1).expect(bytes, 1);
                }
                verdict.finish();
                assert!(!channel(from, ANY_TAG).has_message());
                world().barrier();
            }
        }
    }
}

/// The cancel comes too late for a posted receive, a matched probe, or any buffered send.
fn matched_sends_are_delivered() {
    let (to, from) = neighbours();
    for bytes in SIZES {
        let start = |mode| channel(to, 1).start_as(mode, Payload::filled(Layout::Plain, bytes, 1));
        let mut posted = channel(from, 1).post(bytes);
        world().barrier();
        let mut sends = [Mode::Synchronous, Mode::Synchronous, Mode::Buffered].map(start);
        let (_, receive_claimed) = channel(from, 1).claim();
        world().barrier();
        sends.iter_mut().for_each(Request::cancel);
        world().barrier();
        posted.expect(bytes, 1);
        receive_claimed(Payload::blank(Layout::Plain, bytes)).expect(bytes, 1);
        channel(from, 1).expect(bytes, 1);
        sends.iter_mut().for_each(Request::finish);
    }
}

/// Threads send on one communicator while others claim from it. Each message arrives once.
fn threads_share_a_stream() {
    const THREADS: usize = 3;
    const EACH: usize = 60;
    let (to, _) = neighbours();
    let size = |tag: usize| SIZES[tag % 6];
    let seen = Mutex::new(BTreeSet::new());
    on_threads(2 * THREADS, |thread| {
        for tag in thread * EACH..(thread + 1) * EACH {
            if thread < THREADS {
                channel(to, tag as i32).send(size(tag), tag as u64);
            } else {
                let (status, receive) = channel(ANY_SOURCE, ANY_TAG).claim();
                let tag = status.tag as usize;
                receive(Payload::blank(Layout::Strided, size(tag))).expect(size(tag), tag as u64);
                assert!(seen.lock().unwrap().insert(tag));
            }
        }
    });
    assert!(seen.into_inner().unwrap().into_iter().eq(0..THREADS * EACH));
}

/// One thread's receives run the callbacks of the other's sends, just as that one returns from
/// starting them, frees them or restarts them. It needs a core for each.
fn another_thread_finishes_requests() {
    const BYTES: usize = 100;
    let rounds = session::argument("rounds", 100_000);
    let payload = || Payload::filled(Layout::Strided, BYTES, 1);
    let sends = || {
        let ours = channel(rank(), 1);
        let mut persistent = ours.persistent_send(Mode::Synchronous, payload());
        for _ in 0..rounds {
            ours.start_as(Mode::Buffered, payload()).finish();
            for mut send in [(); 2].map(|()| ours.start_as(Mode::Synchronous, payload())) {
                while !send.is_complete() {}
                send.finish();
            }
            for _ in 0..2 {
                persistent.start();
                while !persistent.is_complete() {}
                persistent.finish();
            }
        }
    };
    let receives = || {
        for _ in 0..5 * rounds {
            channel(rank(), 1).probe();
            channel(rank(), 1).expect(BYTES, 1);
        }
    };
    on_threads(2, |thread| if thread == 0 { sends() } else { receives() });
}

/// Between posting and waiting, the two ranks talk only through files.
fn data_moves_outside_mpi() {
    const BYTES: usize = 16 << 20;
    for layout in [Layout::Plain, Layout::Strided] {
        let [posted, landed] =
            ["posted", "landed"].map(|step| PathBuf::from(format!("{layout:?}-{step}")));
        if rank() == 0 {
            wait_until(|| posted.exists());
            let payload = Payload::filled(layout, BYTES, 1);
            let mut send = channel(last(), 1).start_as(Mode::Standard, payload);
            wait_until(|| landed.exists());
            send.finish();
        } else if rank() == last() {
            let mut receive = channel(0, 1).post_into(Payload::blank(layout, BYTES));
            fs::write(posted, "").unwrap();
            wait_until(|| receive.payload.difference(BYTES, 1).is_none());
            fs::write(landed, "").unwrap();
            receive.expect(BYTES, 1);
        }
    }
}

/// It takes no signal, sleeps while nothing happens, and is gone after MPI_Finalize.
fn progress_thread_keeps_to_itself() {
    world().barrier();
    let [thread] = &threads_named("tagmq-helper")[..] else {
        panic!("expected one progress thread");
    };
    let field = |name| proc_field(thread.join("status"), name);
    let blocked = u64::from_str_radix(&field("SigBlk"), 16).unwrap();
    for signal in [
        libc::SIGINT,
        libc::SIGTERM,
        libc::SIGALRM,
        libc::SIGUSR1,
        libc::SIGCHLD,
    ] {
        assert_eq!(
            blocked >> (signal - 1) & 1,
            1,
            "signal {signal} is not blocked"
        );
    }
    wait_until(|| field("State").starts_with('S'));
    let wakings = || field("voluntary_ctxt_switches").parse::<u64>().unwrap();
    sleep(Duration::from_millis(100));
    let before = wakings();
    sleep(Duration::from_millis(300));
    // A peer that has reached MPI_Finalize may wake it.
    assert!(
        wakings() - before < 10,
        "woken {} times",
        wakings() - before
    );
    session::finalize();
    wait_until(|| threads_named("tagmq").is_empty());
}

fn threads_named(prefix: &str) -> Vec<PathBuf> {
    let threads = fs::read_dir("/proc/self/task")
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let is_ours = |name: String| name.starts_with(prefix);
    threads
        .filter(|thread| fs::read_to_string(thread.join("comm")).is_ok_and(is_ours))
        .collect()
}

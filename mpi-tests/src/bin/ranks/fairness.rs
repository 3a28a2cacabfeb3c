//! Ranks that are stopped, as by a debugger, and the others' calls that must end all the same.

use std::thread::sleep;
use std::time::Duration;

use mpi::traits::CommunicatorCollectives;

use crate::channel::{ANY_SOURCE, ANY_TAG, Mode, channel};
use crate::faults::{process_of, signal, wait_until_stopped};
use crate::messages::ring;
use crate::payload::{Layout, Payload, SIZES};
use crate::request::Request;
use crate::session::{last, rank, ranks, world};

cases![
    stopped_sender_blocks_no_other,
    stopped_receivers_leave_room,
    acknowledgement_passes_a_flood,
    receiver_fetches_from_a_stopped_sender,
    segments_stay_out_of_core_files,
];

/// The last rank streams to rank 0 and is stopped at some point of that. Rank 1 must get through.
fn stopped_sender_blocks_no_other() {
    let (data, ping, end) = (1, 2, 3);
    let streamer = process_of(last());
    if rank() == 0 {
        let mut room = Payload::blank(Layout::Plain, 16_000);
        loop {
            match channel(ANY_SOURCE, ANY_TAG).receive_into(&mut room).tag {
                tag if tag == ping => channel(1, ping).send(0, 0),
                tag if tag == end => break,
                _ => {}
            }
        }
    } else if rank() == 1 {
        for _ in 0..20 {
            sleep(Duration::from_millis(3));
            signal(streamer, libc::SIGSTOP);
            wait_until_stopped(streamer);
            channel(0, ping).send(0, 0);
            channel(0, ping).expect(0, 0);
            signal(streamer, libc::SIGCONT);
        }
        channel(last(), end).send(0, 0);
    } else if rank() == last() {
        while !channel(1, end).has_message() {
            (0..20).for_each(|_| channel(0, data).send(16_000, 0));
        }
        channel(1, end).expect(0, 0);
        channel(0, end).send(0, 0);
    }
}

/// Rank 0 fills all that it can towards stopped ranks, and still has its way to rank 1.
fn stopped_receivers_leave_room() {
    let absent = Vec::from_iter((2..ranks()).map(|rank| (rank, process_of(rank))));
    let (count, bytes) = (200, 30_000);
    if rank() == 0 {
        let mut sends = Vec::new();
        for &(to, process) in &absent {
            signal(process, libc::SIGSTOP);
            wait_until_stopped(process);
            sends.extend((0..count).map(|seed| channel(to, 1).start(bytes, seed)));
        }
        for bytes in SIZES.repeat(10) {
            channel(1, 2).send(bytes, 3);
            channel(1, 2).expect(bytes, 4);
        }
        (absent.iter()).for_each(|&(_, process)| signal(process, libc::SIGCONT));
        sends.iter_mut().for_each(Request::finish);
    } else if rank() == 1 {
        for bytes in SIZES.repeat(10) {
            channel(0, 2).expect(bytes, 3);
            channel(0, 2).send(bytes, 4);
        }
    } else {
        (0..count).for_each(|seed| _ = channel(0, 1).expect(bytes, seed));
    }
}

/// Rank 2 floods rank 0 while that is stopped. Rank 1's receive from rank 0 ends meanwhile, and
/// rank 0 learns of it while rank 1 is stopped in turn.
fn acknowledgement_passes_a_flood() {
    let (sender, receiver) = (process_of(0), process_of(1));
    let count = 2000;
    if rank() == 0 {
        let payload = Payload::filled(Layout::Plain, 8, 1);
        let mut send = channel(1, 1).start_as(Mode::Synchronous, payload);
        signal(sender, libc::SIGSTOP);
        send.finish();
        signal(receiver, libc::SIGCONT);
        (0..count).for_each(|seed| _ = channel(2, 2).expect(8, seed));
    } else if rank() == 1 {
        channel(2, 3).expect(0, 0);
        channel(0, 1).expect(8, 1);
        signal(receiver, libc::SIGSTOP);
    } else if rank() == 2 {
        wait_until_stopped(sender);
        let mut sends = Vec::from_iter((0..count).map(|seed| channel(0, 2).start(8, seed)));
        channel(1, 3).send(0, 0);
        wait_until_stopped(receiver);
        signal(sender, libc::SIGCONT);
        sends.iter_mut().for_each(Request::finish);
    }
}

/// Not even the sender's helper runs, so the receiver must move every byte itself.
fn receiver_fetches_from_a_stopped_sender() {
    let (sender, bytes) = (process_of(0), 6 << 20);
    if rank() == 0 {
        let mut send = channel(1, 1).start(bytes, 1);
        signal(sender, libc::SIGSTOP);
        send.finish();
    } else if rank() == 1 {
        wait_until_stopped(sender);
        channel(0, 1).expect(bytes, 1);
        signal(sender, libc::SIGCONT);
    }
}

fn segments_stay_out_of_core_files() {
    ring();
    world().barrier();
    let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
    let segments = Vec::from_iter(maps.split("memfd:tagmq").skip(1));
    assert!(segments.len() >= ranks() as usize);
    for segment in segments {
        let flags = segment.lines().find(|line| line.starts_with("VmFlags"));
        assert!(flags.unwrap().contains(" dd"), "{segment:.200}");
    }
}

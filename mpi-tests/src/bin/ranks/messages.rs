//! Send modes, persistent requests, probes and order.

use mpi::traits::{Communicator, CommunicatorCollectives};

use crate::channel::{ANY_SOURCE, ANY_TAG, Channel, Mode, channel};
use crate::payload::{Layout, Payload, SIZES};
use crate::request::Request;
use crate::session::{last, neighbours, rank, ranks, world};

cases![
    ring,
    send_modes,
    persistent_requests,
    buffered_sends_restart,
    receive_cancel,
    freed_receives_still_land,
    probes,
    self_send_completes_its_receive,
    wildcard_order,
    wanted_message_behind_a_flood,
];

/// Every size goes once round the ranks.
pub fn ring() {
    let (to, from) = neighbours();
    for bytes in SIZES {
        let mut send = channel(to, 0).start(bytes, rank() as u64);
        channel(from, 0).expect(bytes, from as u64);
        send.finish();
    }
}

fn send_modes() {
    let modes = [
        Mode::Standard,
        Mode::Synchronous,
        Mode::Buffered,
        Mode::Ready,
    ];
    for (to, from) in [neighbours(), (rank(), rank())] {
        for mode in modes {
            for bytes in SIZES {
                let payload = |seed| Payload::filled(Layout::Plain, bytes, seed);
                let mut receives = [0, 1].map(|_| channel(from, 3).post(bytes));
                world().barrier();
                assert_eq!(channel(to, 3).send_as(mode, payload(0)), 0);
                channel(to, 3).start_as(mode, payload(1)).finish();
                for (seed, receive) in (0..).zip(&mut receives) {
                    let status = receive.expect(bytes, seed);
                    assert_eq!((status.source, status.tag), (from, 3));
                }
            }
        }
        // A buffered send needs no receive, however large it is.
        let payload = Payload::filled(Layout::Plain, 3 << 20, 2);
        assert_eq!(channel(to, 4).send_as(Mode::Buffered, payload), 0);
        world().barrier();
        channel(from, 4).expect(3 << 20, 2);
    }
}

/// Buffered mode is left out: pml/cm itself resends the old data when it is restarted.
fn persistent_requests() {
    let (to, from) = neighbours();
    for mode in [Mode::Standard, Mode::Synchronous, Mode::Ready] {
        for layout in [Layout::Plain, Layout::Offset, Layout::Records] {
            for bytes in [0, 40, 20_000, 300_000] {
                let blank = || Payload::blank(layout, bytes);
                let mut send = channel(to, 5).persistent_send(mode, blank());
                let mut receive = channel(ANY_SOURCE, ANY_TAG).persistent_receive(blank());
                for seed in 0..3 {
                    receive.start();
                    world().barrier();
                    send.payload.refill(seed);
                    send.start();
                    assert_eq!(receive.expect(bytes, seed).source, from);
                    send.finish();
                }
            }
        }
    }
}

/// Each start sends what the buffer holds then, although the earlier ones are still in flight.
fn buffered_sends_restart() {
    let (to, from) = neighbours();
    for layout in [Layout::Plain, Layout::Records, Layout::StridedBottom] {
        for bytes in SIZES {
            let payload = Payload::blank(layout, bytes);
            let mut send = channel(to, 5).persistent_send(Mode::Buffered, payload);
            for seed in 0..3 {
                send.payload.refill(seed);
                send.start();
                send.cancel();
                send.finish();
            }
            drop(send);
            (0..3).for_each(|seed| _ = channel(from, 5).expect(bytes, seed));
        }
    }
}

fn receive_cancel() {
    let (to, from) = neighbours();
    let blank = || Payload::blank(Layout::Plain, 8);
    let mut persistent = channel(from, 6).persistent_receive(blank());
    // pml/cm passes on the cancel of a request that was never started.
    persistent.cancel();
    persistent.start();
    let mut receives = [from, ANY_SOURCE, from].map(|source| channel(source, 6).post(8));
    for unmatched in [&mut receives[1], &mut persistent] {
        unmatched.cancel();
        assert!(unmatched.wait().cancelled);
    }
    persistent.start();
    world().barrier();
    (0..3).for_each(|seed| channel(to, 6).send(8, seed));
    persistent.expect(8, 2);
    persistent.cancel();
    for (seed, index) in [(0, 0), (1, 2)] {
        receives[index].cancel();
        receives[index].expect(8, seed);
    }
    receives[1].payload.assert_holds(0, 0);
}

/// A freed request's memory must not pass to a later one while it is still posted.
fn freed_receives_still_land() {
    let (to, from) = neighbours();
    for round in 0..4 {
        drop(channel(from, 8).post(8));
        let mut kept = channel(from, 8).post(8);
        world().barrier();
        channel(to, 8).send(8, 100);
        channel(to, 8).send(8, round);
        kept.expect(8, round);
    }
}

fn probes() {
    let (to, from) = neighbours();
    let comm = world().duplicate();
    let start = |bytes| Channel::on(&comm, to, 7).start(bytes, bytes as u64);
    let sends = SIZES.map(start);
    let any = Channel::on(&comm, ANY_SOURCE, ANY_TAG);
    // Nothing else polls here.
    while !any.has_message() {}
    let claimed = SIZES.map(|bytes| {
        let (seen, (status, receive)) = (any.probe(), any.claim());
        assert_eq!((seen.source, seen.tag, seen.bytes), (from, 7, bytes));
        assert_eq!((status.source, status.tag, status.bytes), (from, 7, bytes));
        (bytes, receive)
    });
    // A wildcard probe must not see a collective's messages.
    let barrier = (rank() == 0).then(|| comm.immediate_barrier());
    world().barrier();
    assert!(!any.has_message());
    barrier.unwrap_or_else(|| comm.immediate_barrier()).wait();
    for (bytes, receive) in claimed.into_iter().rev() {
        receive(Payload::blank(Layout::Strided, bytes)).expect(bytes, bytes as u64);
    }
    sends.into_iter().for_each(|mut send| send.finish());
}

/// MPI_Testsome looks before it polls, and mpi4py relies on what it sees.
fn self_send_completes_its_receive() {
    let alone = channel(rank(), 0);
    for bytes in SIZES {
        let mut receive = alone.post(bytes);
        alone.send(bytes, 1);
        assert!(receive.test_some());
        receive.payload.assert_holds(bytes, 1);
    }
}

/// Each sender's messages keep their order under wildcards, whichever way each sender is reached.
fn wildcard_order() {
    const EACH: usize = 60;
    let size = |index: usize| SIZES[index * 5 % 6];
    let seed = |sender, index| (sender as usize * EACH + index) as u64;
    for is_posted_first in [true, false] {
        let total = if rank() == 0 {
            EACH * ranks() as usize
        } else {
            0
        };
        let post = |index| channel(ANY_SOURCE, [ANY_TAG, 8][index % 2]).post(SIZES[5]);
        let post_all = || (0..total).map(post).collect::<Vec<_>>();
        let early = is_posted_first.then(post_all);
        world().barrier();
        let start = |index| channel(0, 8).start(size(index), seed(rank(), index));
        let mut sends: Vec<_> = (0..EACH).map(start).collect();
        world().barrier();
        let mut seen = vec![0; ranks() as usize];
        for mut receive in early.unwrap_or_else(post_all) {
            let status = receive.wait();
            let index = &mut seen[status.source as usize];
            status.assert_delivered(&receive.payload, size(*index), seed(status.source, *index));
            *index += 1;
        }
        sends.iter_mut().for_each(Request::finish);
        world().barrier();
    }
}

/// However little a rank may hold, it reaches the message that it wants, and then the rest in order.
fn wanted_message_behind_a_flood() {
    const FLOOD: u64 = 5000;
    let size = |seed| [8, 700, 0, 5000][seed as usize % 4];
    if rank() == 0 {
        let start = |seed| channel(last(), 9).start(size(seed), seed);
        let mut sends: Vec<_> = (0..FLOOD).map(start).collect();
        channel(last(), 10).send(100, 0);
        sends.iter_mut().for_each(Request::finish);
    } else if rank() == last() {
        channel(0, 10).expect(100, 0);
        for seed in 0..FLOOD {
            channel(ANY_SOURCE, ANY_TAG).expect(size(seed), seed);
        }
    }
}

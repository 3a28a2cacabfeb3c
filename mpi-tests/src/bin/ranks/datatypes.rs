//! Data that is not a plain array.

use mpi::ffi::MPI_ERR_TRUNCATE;
use mpi::traits::CommunicatorCollectives;

use crate::channel::{Mode, channel, errors_return};
use crate::payload::{Layout, Payload, SIZES};
use crate::session::{last, neighbours, rank, world};

cases![layouts, layouts_on_every_send_path, scattered_truncation];

/// Any layout can be received as any other, from a peer or from this rank, early or late.
fn layouts() {
    let mut seed = 0;
    for (to, from) in [neighbours(), (rank(), rank())] {
        for sent in Layout::ALL {
            for received in Layout::ALL {
                for bytes in [0, 40, 9001, 300_007] {
                    seed += 1;
                    let start = || {
                        let payload = Payload::filled(sent, bytes, seed);
                        channel(to, 0).start_as(Mode::Standard, payload)
                    };
                    // Room to spare shows a write past the message's end.
                    let post = || channel(from, 0).post_into(Payload::blank(received, bytes + 50));
                    let (mut receive, mut send);
                    if seed % 3 == 0 {
                        send = start();
                        assert_eq!(channel(from, 0).probe().bytes, bytes);
                        receive = post();
                    } else {
                        (receive, send) = (post(), start());
                    }
                    receive.expect(bytes, seed);
                    send.finish();
                }
            }
        }
    }
}

/// Open MPI describes a buffer differently to blocking, immediate, buffered and persistent sends.
fn layouts_on_every_send_path() {
    for layout in Layout::ALL {
        for bytes in [0, 48, 100_000] {
            for mode in [Mode::Standard, Mode::Synchronous, Mode::Buffered] {
                let payload = |seed| Payload::filled(layout, bytes, seed);
                if rank() == 0 {
                    let to = channel(last(), 0);
                    assert_eq!(to.send_as(mode, payload(0)), 0);
                    to.start_as(mode, payload(1)).finish();
                    let mut persistent = to.persistent_send(mode, payload(2));
                    persistent.start();
                    persistent.finish();
                } else if rank() == last() {
                    for seed in 0..3 {
                        let mut room = Payload::blank(layout, bytes);
                        let status = channel(0, 0).receive_into(&mut room);
                        status.assert_delivered(&room, bytes, seed);
                    }
                }
            }
        }
    }
}

/// A short buffer is filled and no more, whatever its layout, and the next message is whole.
fn scattered_truncation() {
    let _handled = errors_return(&world());
    let (to, from) = neighbours();
    let pairs = [
        (Layout::Plain, Layout::Plain),
        (Layout::Plain, Layout::Strided),
        (Layout::Records, Layout::Offset),
        (Layout::Backwards, Layout::Records),
    ];
    for (sent, received) in pairs {
        for bytes in SIZES.into_iter().filter(|&bytes| bytes > 0) {
            for (room, is_late) in [(0, true), (bytes / 3, false), (bytes - 1, true)] {
                let post = || channel(from, 1).post_into(Payload::blank(received, room));
                let early = (!is_late).then(post);
                world().barrier();
                let payload = Payload::filled(sent, bytes, 1);
                let sends = [
                    channel(to, 1).start_as(Mode::Standard, payload),
                    channel(to, 1).start(bytes, 2),
                ];
                let mut receive = early.unwrap_or_else(|| {
                    assert_eq!(channel(from, 1).probe().bytes, bytes);
                    post()
                });
                let status = receive.wait();
                assert_eq!(status.error, MPI_ERR_TRUNCATE as i32);
                assert_eq!((status.source, status.tag, status.bytes), (from, 1, room));
                receive.payload.assert_holds(room, 1);
                channel(from, 1).expect(bytes, 2);
                sends.into_iter().for_each(|mut send| send.finish());
            }
        }
    }
}

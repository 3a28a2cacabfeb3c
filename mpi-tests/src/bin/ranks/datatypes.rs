//! Data that is not a plain array.

use fastrand::Rng;
use mpi::datatype::{UncommittedDatatypeRef, UncommittedUserDatatype};
use mpi::ffi::{self, MPI_ERR_TRUNCATE};
use mpi::traits::{AsRaw, CommunicatorCollectives, Equivalence, FromRaw};
use mpi::{Address, Count};

use crate::channel::{Mode, channel, errors_return};
use crate::payload::{Layout, Payload, SIZES};
use crate::session::{last, neighbours, rank, world};

cases![
    layouts,
    layouts_on_every_send_path,
    scattered_truncation,
    evenly_spaced_blocks
];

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

/// tagmq copies these itself. Each goes to plain bytes and back, in whole and in part.
fn evenly_spaced_blocks() {
    let mut random = Rng::with_seed(1);
    for round in 0..300 {
        let (to, from) = [neighbours(), (rank(), rank())][round % 2];
        let shape = Spacing::draw(&mut random);
        let (datatype, places) = (shape.datatype().commit(), shape.places());
        let origin = places.iter().min().unwrap().unsigned_abs();
        let places: Vec<_> = (places.iter().map(|&at| origin.wrapping_add_signed(at))).collect();
        let mut spread = vec![0_u8; places.iter().max().unwrap() + 1];
        random.fill(&mut spread);
        let packed: Vec<u8> = places.iter().map(|&place| spread[place]).collect();
        let exchange = |sent: (*const u8, usize, _), room: (*mut u8, usize, _)| {
            // SAFETY: each triple describes one of this round's vectors.
            let error = unsafe {
                ffi::MPI_Sendrecv(
                    sent.0.cast(),
                    sent.1 as Count,
                    sent.2,
                    to,
                    0,
                    room.0.cast(),
                    room.1 as Count,
                    room.2,
                    from,
                    0,
                    world().as_raw(),
                    ffi::RSMPI_STATUS_IGNORE,
                )
            };
            assert_eq!(error, 0);
        };
        let (byte, count) = (u8::equivalent_datatype().as_raw(), shape.instances.0);

        let mut plain = vec![0; packed.len()];
        let base = spread.as_ptr().wrapping_add(origin);
        exchange(
            (base, count, datatype.as_raw()),
            (plain.as_mut_ptr(), plain.len(), byte),
        );
        assert!(plain == packed, "{shape:?}");

        let len = [packed.len(), random.usize(..=packed.len())][random.usize(..2)];
        let (mut room, mut expected) = (vec![0; spread.len()], vec![0; spread.len()]);
        places[..len]
            .iter()
            .for_each(|&place| expected[place] = spread[place]);
        let base = room.as_mut_ptr().wrapping_add(origin);
        exchange(
            (packed.as_ptr(), len, byte),
            (base, count, datatype.as_raw()),
        );
        assert!(room == expected, "{len} bytes into {shape:?}");
    }
}

/// Each level is a count, and a step in bytes.
#[derive(Debug)]
struct Spacing {
    start: isize,
    block: usize,
    blocks: (usize, isize),
    rows: (usize, isize),
    instances: (usize, isize),
}

impl Spacing {
    fn draw(random: &mut Rng) -> Self {
        let block = [4, 8, 16, random.usize(1..200), random.usize(1..40_000)][random.usize(..5)];
        let (mut span, mut most) = (block, 400_000 / block);
        let [blocks, rows, instances] = [true, true, false].map(|may_fall| {
            let count = [1, 2, random.usize(1..=most.min(100))][random.usize(..3)].min(most);
            let step = span + [0, 8, random.usize(..50)][random.usize(..3)];
            (span, most) = (step * count, most / count);
            let sign = if may_fall && random.u8(..4) == 0 {
                -1
            } else {
                1
            };
            (count, sign * step as isize)
        });
        let start = random.isize(-3..4) * 8;
        Self {
            start,
            block,
            blocks,
            rows,
            instances,
        }
    }

    fn datatype(&self) -> UncommittedUserDatatype {
        let (unit, units) = match self.block % 8 {
            0 => (u64::equivalent_datatype(), self.block / 8),
            _ => (u8::equivalent_datatype(), self.block),
        };
        let repeat = |(count, step): (usize, isize), inner: &UncommittedUserDatatype| {
            UncommittedUserDatatype::heterogeneous_vector(count as Count, 1, step as Address, inner)
        };
        let unit = [UncommittedDatatypeRef::from(unit)];
        let block =
            UncommittedUserDatatype::structured(&[units as Count], &[self.start as Address], &unit);
        let instance = repeat(self.rows, &repeat(self.blocks, &block));
        let mut resized = instance.as_raw();
        // SAFETY: the old handle is valid, and the new one has no other owner.
        unsafe {
            let extent = self.instances.1 as Address;
            ffi::MPI_Type_create_resized(instance.as_raw(), 0, extent, &mut resized);
            UncommittedUserDatatype::from_raw(resized)
        }
    }

    /// Of every byte, in the order in which they travel.
    fn places(&self) -> Vec<isize> {
        let levels = [self.instances, self.rows, self.blocks, (self.block, 1)];
        levels
            .into_iter()
            .fold(vec![self.start], |outer, (count, step)| {
                let within = |start| (0..count as isize).map(move |index| start + index * step);
                outer.into_iter().flat_map(within).collect()
            })
    }
}

//! The collectives' algorithms, on simulated members. A failure names its seed.

mod calls;
mod model;
mod world;

use std::cell::Cell;
use std::rc::Rc;

use calls::{Buffers, Call, Kind, Words};
use fastrand::Rng;
use tagmq::internals::coll::{Area, Failure, LINE, Mapping};
use world::{Real, Shaped, Tiny, run};

/// Calls of random kinds, with runs of one kind, and lengths spread over every power of two.
fn random_calls(seed: u64, size: usize, count: usize, longest: usize) -> Vec<Call> {
    let mut random = Rng::with_seed(seed);
    let mut call = Call::new(Kind::Barrier, 0);
    let next = |salt| {
        if random.u32(0..3) == 0 {
            call.kind = Kind::ALL[random.usize(..6)];
        }
        if random.bool() {
            call.root = random.usize(..size);
        }
        let most = (2 << random.u32(0..=longest.ilog2())).min(longest);
        call.len = random.usize(1..=most);
        if matches!(call.kind, Kind::Reduce | Kind::Allreduce) {
            call.len = call.len.next_multiple_of(8);
        }
        (call.is_in_place, call.salt) = (random.bool(), salt);
        call
    };
    (0..count as u64).map(next).collect()
}

fn run_random_calls<S: Shaped>(size: usize, seed: u64, count: usize, longest: usize) {
    println!("seed {seed}, {size} members");
    let calls = random_calls(seed, size, count, longest);
    let results = run::<S, _>(size, seed, move |group| {
        let me = group.scheduler.me;
        calls.iter().try_for_each(|call| call.make(group, me, size))
    });
    assert_eq!(results, vec![Some(Ok(())); size]);
}

#[test]
fn random_calls_give_right_results_as_small_rings_wrap() {
    for seed in 0..64 {
        run_random_calls::<Tiny>([2, 3, 2, 4, 5, 7, 9, 22][seed as usize % 8], seed, 30, 5000);
    }
}

#[test]
fn random_calls_give_right_results_with_the_real_sizes() {
    for (size, longest) in [(2, 600_000), (3, 300_000), (8, 40_000), (17, 20_000)] {
        run_random_calls::<Real>(size, size as u64, 40, longest);
    }
    run_random_calls::<Real>(130, 1, 20, 300);
}

#[test]
fn no_member_leaves_a_barrier_before_all_have_entered() {
    for (seed, size) in (2..24).enumerate() {
        let entered = Rc::new(Cell::new(0));
        let results = run::<Tiny, _>(size, seed as u64, move |group| {
            (1..=10).all(|round| {
                entered.update(|count| count + 1);
                group.barrier().is_ok() && entered.get() >= round * size
            })
        });
        assert_eq!(results, vec![Some(true); size]);
    }
}

#[test]
fn a_reduction_has_one_order_on_every_member_and_in_every_run() {
    // Any other order or grouping of the operands changes this one's result.
    const MIX: Words = Words(|from, into| (from.rotate_left(17) ^ into).wrapping_mul(0x9e37_79b9));
    for size in [2, 3, 4, 9] {
        for len in [8, 112, 120, 512, 5000] {
            let results = (0..4).flat_map(|seed| {
                run::<Tiny, _>(size, seed, move |group| {
                    let part = Call::new(Kind::Allreduce, len).block(group.scheduler.me, 0);
                    let (input, mut output) = ((seed % 2 == 0).then_some(&part[..]), part.clone());
                    group.allreduce(input, &mut output, &MIX).map(|()| output)
                })
            });
            let mut results = Vec::from_iter(results);
            results.dedup();
            assert!(
                matches!(results[..], [Some(Ok(_))]),
                "{size} members, {len} bytes"
            );
        }
    }
}

#[test]
fn members_in_different_calls_wait() {
    // The odd member out is the last, so that as a broadcast's reader or a reduce's root it waits.
    let call = |kind, size: usize| Call {
        root: if kind == Kind::Reduce { size - 1 } else { 0 },
        ..Call::new(kind, 8)
    };
    for size in [2, 3, 7] {
        for usual in Kind::ALL {
            for odd in Kind::ALL.into_iter().filter(|&odd| odd != usual) {
                let results = run::<Tiny, _>(size, 1, move |group| {
                    let me = group.scheduler.me;
                    call(if me == size - 1 { odd } else { usual }, size).make(group, me, size)
                });
                assert_eq!(results[size - 1], None, "{odd:?} among {usual:?}");
                if !matches!(usual, Kind::Bcast | Kind::Reduce) {
                    assert_eq!(results, vec![None; size], "{odd:?} among {usual:?}");
                }
            }
        }
    }
}

#[test]
fn a_reader_that_names_another_root_waits() {
    let results = run::<Tiny, _>(3, 1, |group| {
        let me = group.scheduler.me;
        let root = [0, 0, 1][me];
        let call = Call::new(Kind::Bcast, 8);
        Call { root, ..call }.make(group, me, 3)
    });
    assert_eq!(results, [Some(Ok(())), Some(Ok(())), None]);
}

#[test]
fn a_broadcast_of_another_length_gives_each_reader_what_fits() {
    let results = run::<Tiny, _>(3, 1, |group| {
        let me = group.scheduler.me;
        let room = [3000, 10, 4000][me];
        let mut data = Buffers::new(None, vec![vec![me as u8; room]], 0, 0);
        let len = group.bcast(&mut data, room, 0);
        let arrived = data.output[0].iter().filter(|&&byte| byte == 0).count();
        (
            len,
            arrived,
            Call::new(Kind::Allgather, 500).make(group, me, 3),
        )
    });
    assert_eq!(
        results,
        [3000, 10, 3000].map(|arrived| Some((Ok(3000), arrived, Ok(()))))
    );
}

#[test]
fn other_lengths_that_differ_fail_on_every_member() {
    for (seed, size) in [2, 3, 9].into_iter().enumerate() {
        for kind in [
            Kind::Reduce,
            Kind::Allreduce,
            Kind::Allgather,
            Kind::Alltoall,
        ] {
            for odd_len in [16, 4000] {
                let results = run::<Tiny, _>(size, seed as u64, move |group| {
                    let me = group.scheduler.me;
                    let call = Call::new(kind, if me == 1 { odd_len } else { 8 });
                    call.make(group, me, size).and_then(|()| group.barrier())
                });
                assert_eq!(results, vec![Some(Err(Failure::Length)); size], "{kind:?}");
            }
        }
    }
}

#[test]
fn a_death_fails_the_calls_of_the_others() {
    for seed in 0..40 {
        let size = 2 + seed as usize % 8;
        let (victim, calls) = (seed as usize / 8 % size, random_calls(seed, size, 8, 3000));
        let results = run::<Tiny, _>(size, seed, move |group| {
            let me = group.scheduler.me;
            for (index, call) in calls.iter().enumerate() {
                if me == victim && index == 4 {
                    group.scheduler.die();
                    return Err(Failure::Death);
                }
                call.make(group, me, size)?;
            }
            group.barrier()
        });
        assert_eq!(
            results,
            vec![Some(Err(Failure::Death)); size],
            "seed {seed}"
        );
    }
}

/// The lines of the area that the busiest member, and the average one, touch in a call. A short
/// stream is repeated until its ring has wrapped, when writers also read the readers' counters.
fn lines_touched(call: Call, size: usize) -> (usize, usize) {
    let is_short_stream = matches!(call.kind, Kind::Bcast | Kind::Reduce) && call.len <= LINE;
    let repeats = 1 + usize::from(is_short_stream) * Mapping::SHAPE.cells;
    let counts = run::<Real, _>(size, 1, move |group| {
        let port = group.scheduler;
        let count = |_| {
            call.make(group, port.me, size).unwrap();
            port.take_line_count()
        };
        (0..repeats).map(count).sum::<usize>().div_ceil(repeats)
    });
    let counts = Vec::from_iter(counts.into_iter().map(Option::unwrap));
    let most = counts.iter().copied().max().unwrap();
    (most, counts.iter().sum::<usize>().div_ceil(size))
}

/// The same for the busiest member under the best of the usual algorithms on messages: recursive
/// doubling, a binomial or pipelined binary tree, Rabenseifner's, Bruck's or pairwise exchange.
/// A message is a line for its envelope, and its payload unless that is short, on each side.
fn lines_by_messages(call: Call, size: usize) -> usize {
    let message = |len: usize| 1 + if len <= 40 { 0 } else { len.div_ceil(LINE) };
    let (len, rounds) = (call.len, size.ilog2() as usize);
    let halving = |len: usize| {
        (1..=rounds)
            .map(|round| message(len >> round))
            .sum::<usize>()
    };
    match call.kind {
        Kind::Barrier => 2 * rounds,
        Kind::Bcast | Kind::Reduce => rounds.min(3) * message(len),
        Kind::Allreduce => (2 * rounds * message(len)).min(4 * halving(len)),
        Kind::Allgather => 2 * halving(size * len),
        Kind::Alltoall => 2 * (rounds * message(size / 2 * len)).min((size - 1) * message(len)),
    }
}

#[test]
fn the_lines_that_a_member_touches_grow_no_faster_than_with_messages() {
    let flat = Mapping::SHAPE.flat;
    let calls = [
        (Kind::Barrier, 0),
        (Kind::Bcast, 8),
        (Kind::Bcast, 16 << 10),
        (Kind::Reduce, 8),
        (Kind::Reduce, 8 << 10),
        (Kind::Allreduce, 8),
        (Kind::Allreduce, 1 << 10),
        (Kind::Allreduce, 8 << 10),
        (Kind::Allgather, 8),
        (Kind::Allgather, 256),
        (Kind::Alltoall, 4),
        (Kind::Alltoall, 16),
        (Kind::Alltoall, 64),
    ];
    for size in [4, 16, 64, 256] {
        for call in calls.map(|(kind, len)| Call::new(kind, len)) {
            if call.kind == Kind::Alltoall && !Mapping::SHAPE.suits_alltoall(size, call.len) {
                continue;
            }
            let ((most, mean), by_messages) =
                (lines_touched(call, size), lines_by_messages(call, size));
            let name = format!("{:?} of {} bytes on {size} members", call.kind, call.len);
            println!("{name}: at most {most}, on average {mean}; by messages {by_messages}");
            // One level's stamps are fetched together, where each round of messages waits for the
            // last. Three lines hold our own progress and the failure, and stay in the cache.
            assert!(most <= by_messages + 2 * flat + 3, "{name}");
            if size > flat {
                assert!(mean <= by_messages + flat + 3, "{name}");
            }
        }
    }
}

#[test]
fn a_process_maps_a_bounded_number_of_areas_and_frees_them() {
    let (first, handle, file) = Mapping::create(4).unwrap();
    first.store(4096, 7);
    assert_eq!(Mapping::open(handle, 4).unwrap().load(4096), 7);
    assert!(Mapping::open(handle, 5).is_err());
    let more = std::iter::from_fn(|| Mapping::open(handle, 4).ok());
    let more = Vec::from_iter(more.take(1000));
    assert_eq!(more.len(), 255);
    assert!(Mapping::create(4).is_err());
    drop((more, file));
    assert!(Mapping::open(handle, 4).is_err());
    assert!(Mapping::create(4).is_ok());
}

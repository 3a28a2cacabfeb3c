//! Correct programs, which must end with right answers under any schedule.

use std::cell::RefCell;
use std::future::poll_fn;
use std::task::Poll;

use fastrand::Rng;
use tagmq::internals::coll::{
    Blocks, Element, Kernel, Kind, Lane, Operation, Operator, Scalar, Task,
};

use crate::cases::{Case, KINDS, edges};
use crate::network::span;
use crate::world::{Comm, Program, World, poll};

#[derive(Clone, Copy)]
struct Step {
    comm: usize,
    case: Case,
    lane: Lane,
    /// Whether all that has been started must end before the next step.
    waits: bool,
}

/// Polls all the calls, until the last has ended or, with `needs_all`, every one.
async fn wait(calls: &mut Vec<Program<'_>>, needs_all: bool) {
    let mut last = calls.pop();
    poll_fn(|_| {
        calls.retain_mut(|call| poll(call.as_mut()).is_pending());
        last.take_if(|call| poll(call.as_mut()).is_ready());
        match last.is_none() && (!needs_all || calls.is_empty()) {
            true => Poll::Ready(()),
            false => Poll::Pending,
        }
    })
    .await;
}

async fn follow(steps: &[Step], comms: &[Comm<'_>], process: usize) {
    let places = Vec::from_iter(comms.iter().map(|comm| {
        let rank = comm.processes.iter().position(|&it| it == process)?;
        Some((rank, edges(rank, comm.teams.len())))
    }));
    let mut calls: Vec<Program<'_>> = Vec::new();
    for &Step {
        comm,
        case,
        lane,
        waits,
    } in steps
    {
        let (comm, Some((rank, edges))) = (&comms[comm], &places[comm]) else {
            continue;
        };
        let mut turn = case.take_turn(comm, *rank, lane);
        calls.push(Box::pin(async move {
            for _ in 0..if lane == Lane::Persistent { 3 } else { 1 } {
                case.perform(comm, *rank, turn, edges).await.unwrap();
                turn.starts += 1;
            }
        }));
        match waits || lane == Lane::Blocking {
            true => wait(&mut calls, waits).await,
            false => calls.retain_mut(|call| poll(call.as_mut()).is_pending()),
        }
    }
    wait(&mut calls, true).await;
}

fn run(steps: &[Step], comms: &[Comm<'_>], rng: &mut Rng) {
    let world = comms[0].world;
    let program = |process| Box::pin(follow(steps, comms, process)) as Program<'_>;
    let programs = (0..world.processes.len()).map(program).collect();
    let hanging = world.run_at_random(programs, rng);
    assert!(hanging.is_empty(), "{hanging:?} hang");
    assert!(!world.network.borrow().has_messages() && !world.network.borrow().has_transfers());
}

fn blocking(case: Case) -> Step {
    Step {
        comm: 0,
        case,
        lane: Lane::Blocking,
        waits: false,
    }
}

#[test]
fn random_programs_get_right_answers() {
    let seeds = std::env::var("SEEDS").map_or(24, |seeds| seeds.parse().unwrap());
    for seed in 0..seeds {
        let rng = &mut Rng::with_seed(seed);
        let (size, hosts) = match seed % 6 {
            0 => (rng.usize(1..=4), 1),
            1 => (rng.usize(5..=40), 1),
            2 => (rng.usize(20..=45), 2),
            _ => (rng.usize(2..=14), rng.usize(2..=9)),
        };
        let mut host_of = Vec::from_iter((0..size).map(|_| rng.usize(..hosts)));
        if rng.bool() {
            host_of.sort();
        }
        println!("seed {seed}: {host_of:?}");
        let world = World::new(host_of);
        world.network.borrow_mut().longest_eager = [0, 256, 64 << 10][rng.usize(..3)];
        let mut some = Vec::from_iter(0..size);
        rng.shuffle(&mut some);
        some.truncate(rng.usize(1..=size));
        // The second time round, the communicators have the names of the first.
        for _ in 0..2 {
            let comms = [
                world.everybody(),
                world.comm(1, some.clone()),
                world.comm(2, Vec::from_iter(0..size)),
            ];
            let steps = Vec::from_iter((0..14).map(|_| {
                let (comm, lane) = (rng.usize(..comms.len()), rng.usize(..3));
                Step {
                    comm,
                    case: Case::random(rng, comms[comm].teams.len(), (1 << 20) / size),
                    lane: [Lane::Blocking, Lane::Nonblocking, Lane::Persistent][lane],
                    waits: rng.u8(..5) == 0,
                }
            }));
            run(&steps, &comms, rng);
        }
    }
}

/// Two members alone on a host post in each other's cells, of which there are too few for all.
#[test]
fn short_calls_in_pairs() {
    for (seed, size) in [2, 2, 2, 3, 4, 11].into_iter().enumerate() {
        let (world, rng) = (World::of(&[size]), &mut Rng::with_seed(seed as u64));
        let pairs = (0..size).flat_map(|one| (0..size).map(move |other| vec![one, other]));
        let pairs = Vec::from_iter(pairs.filter(|pair| pair[0] != pair[1]));
        for _ in 0..3 {
            let comms = (0..)
                .zip(&pairs)
                .map(|(at, pair)| world.comm(at, pair.clone()));
            let comms = Vec::from_iter(comms);
            let steps = Vec::from_iter((0..400).map(|_| Step {
                comm: rng.usize(..comms.len()),
                case: Case {
                    len: rng.usize(1..120),
                    ..Case::random(rng, 2, 120)
                },
                lane: [Lane::Blocking, Lane::Nonblocking, Lane::Persistent][rng.usize(..5) % 3],
                waits: rng.u8(..3) == 0,
            }));
            run(&steps, &comms, rng);
        }
    }
}

#[test]
fn sixty_short_calls_ahead_need_no_message() {
    for (kind, root) in [(Kind::Bcast, 0), (Kind::Reduce, 1), (Kind::Scan, 0)] {
        let (world, rng) = (World::of(&[3]), &mut Rng::with_seed(1));
        let comms = [world.everybody()];
        let steps = [blocking(Case {
            root,
            ..Case::new(kind, 8)
        }); 60];
        let mut programs = Vec::from_iter((0..3).map(|_| Box::pin(async {}) as Program<'_>));
        programs[0] = Box::pin(follow(&steps, &comms, 0));
        assert!(world.run_at_random(programs, rng).is_empty());
        assert_eq!(world.network.borrow().local_messages, 0);
    }
}

#[test]
fn long_data_goes_round_the_ring() {
    for widths in [&[3][..], &[2, 1, 1, 2]] {
        let (world, rng) = (World::of(widths), &mut Rng::with_seed(7));
        let steps = KINDS.map(|kind| {
            let len = match kind {
                Kind::Bcast | Kind::Allreduce | Kind::Gather | Kind::Scan => 1_300_000,
                _ => 150_000,
            };
            let case = Case::random(rng, 3, 3);
            blocking(Case {
                kind,
                len,
                commutes: true,
                ..case
            })
        });
        run(&steps, &[world.everybody()], rng);
        assert_eq!(world.network.borrow().local_messages, 0);
    }
}

#[test]
fn many_hosts_relay_short_blocks() {
    let (world, rng) = (World::of(&[1; 21]), &mut Rng::with_seed(3));
    let steps = KINDS.map(|kind| {
        blocking(Case {
            kind,
            len: 24,
            ..Case::random(rng, 21, 21)
        })
    });
    run(&steps, &[world.everybody()], rng);
}

#[test]
fn calls_that_outnumber_the_cells_travel_as_messages() {
    let (world, rng) = (World::of(&[3]), &mut Rng::with_seed(5));
    let steps = Vec::from_iter((0..150).map(|_| Step {
        lane: Lane::Nonblocking,
        ..blocking(Case::random(rng, 3, 60_000))
    }));
    run(&steps, &[world.everybody()], rng);
    assert!(world.network.borrow().local_messages > 0);
}

#[test]
fn a_root_or_a_leaf_runs_ahead_of_a_member_that_has_not_begun() {
    for (kind, root) in [(Kind::Bcast, 0), (Kind::Reduce, 1), (Kind::Gatherv, 1)] {
        let (world, rng) = (World::of(&[2]), &mut Rng::with_seed(1));
        world.network.borrow_mut().longest_eager = 64 << 10;
        let comms = [world.everybody()];
        let case = |seed| Case {
            root,
            seed,
            ..Case::new(kind, 8 << (seed % 12))
        };
        let steps = Vec::from_iter((0..200).map(case).map(blocking));
        for process in 0..2 {
            let mut programs: Vec<Program<'_>> = vec![Box::pin(async {}), Box::pin(async {})];
            programs[process] = Box::pin(follow(&steps, &comms, process));
            assert!(world.run_at_random(programs, rng).is_empty());
        }
    }
}

#[test]
fn calls_that_group_the_ranks_differently_follow_each_other_while_a_member_is_late() {
    let (world, rng) = (World::new(vec![0, 0, 1, 0, 1]), &mut Rng::with_seed(1));
    world.network.borrow_mut().longest_eager = 64 << 10;
    let comms = [world.everybody()];
    let cases =
        [(Kind::Bcast, 40), (Kind::Scan, 20)].map(|(kind, calls)| vec![Case::new(kind, 8); calls]);
    let steps = Vec::from_iter(cases.concat().into_iter().map(blocking));
    let (steps, comms, has_led) = (&steps, &comms, &std::cell::Cell::new(false));
    let program = |process| -> Program<'_> {
        Box::pin(async move {
            let may_begin = || {
                if process != 3 || has_led.get() {
                    Poll::Ready(())
                } else {
                    Poll::Pending
                }
            };
            poll_fn(|_| may_begin()).await;
            follow(steps, comms, process).await;
            has_led.set(has_led.get() || process == 0);
        })
    };
    assert!(
        world
            .run_at_random((0..5).map(program).collect(), rng)
            .is_empty()
    );
}

#[test]
fn a_sum_has_the_same_bits_on_every_member_and_in_every_form() {
    let operation = Operation {
        kernel: Kernel::new(Operator::Sum, Element::Scalar(Scalar::F64)),
        element_len: 8,
        commutes: true,
    };
    let shapes = [&[2][..], &[7], &[19], &[3, 1, 2], &[1; 6]];
    for (widths, count) in shapes.into_iter().flat_map(|it| [(it, 5), (it, 5000)]) {
        let (world, sums) = (World::of(widths), &RefCell::new(Vec::new()));
        let comm = &world.everybody();
        let program = |rank: usize| -> Program<'_> {
            Box::pin(async move {
                for lane in [Lane::Blocking, Lane::Nonblocking, Lane::Persistent] {
                    let value = |at: usize| match at % 5 {
                        0 => f64::from_bits(f64::NAN.to_bits() | (rank as u64) << 63 | rank as u64),
                        _ => 1.0 / (rank * 3 + at) as f64,
                    };
                    let mut part =
                        Vec::from_iter((0..count).flat_map(|at| value(at).to_ne_bytes()));
                    let mut sum = part.clone();
                    let output = span(&mut sum);
                    let input = if lane == Lane::Blocking {
                        output
                    } else {
                        span(&mut part)
                    };
                    let [input, output] = [input, output].map(Blocks::single);
                    let task = Task {
                        operation,
                        ..Task::new(Kind::Allreduce, input, output)
                    };
                    let turn = comm.teams[rank].take_turn(lane);
                    (comm.call(rank, turn, &task).await).unwrap();
                    sums.borrow_mut().push(sum);
                }
            })
        };
        let programs = (0..comm.teams.len()).map(program).collect();
        assert!(
            world
                .run_at_random(programs, &mut Rng::with_seed(2))
                .is_empty()
        );
        assert!(sums.borrow().windows(2).all(|two| two[0] == two[1]));
    }
}

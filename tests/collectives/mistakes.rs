//! Members that disagree, or die. A case panics if it ends well with another call's data.

use std::cell::RefCell;

use fastrand::Rng;
use tagmq::internals::coll::{Failure, Kind, Lane};

use crate::cases::{Case, edges};
use crate::world::{Comm, Program, World};

const SHAPES: [&[usize]; 4] = [&[3], &[18], &[2, 2], &[1, 1, 1]];

/// Each member makes its case's call and then a barrier. Returns the failures, and who hangs.
fn run(comm: &Comm<'_>, case_of: &dyn Fn(usize) -> Option<Case>) -> (Vec<Failure>, Vec<usize>) {
    let (size, failures) = (comm.teams.len(), &RefCell::new(Vec::new()));
    let program = |rank: usize| -> Program<'_> {
        Box::pin(async move {
            let (cases, edges) = (
                case_of(rank).map(|it| [it, Case::new(Kind::Barrier, 0)]),
                edges(rank, size),
            );
            for case in cases.into_iter().flatten() {
                let turn = case.take_turn(comm, rank, Lane::Blocking);
                let outcome = case.perform(comm, rank, turn, &edges).await;
                failures.borrow_mut().extend(outcome.err());
            }
        })
    };
    let programs = (0..size).map(program).collect();
    let hanging = comm.world.run_at_random(programs, &mut Rng::with_seed(9));
    (failures.take(), hanging)
}

#[test]
fn a_wrong_length_fails_every_member_and_spares_the_next_communicator() {
    let kinds = [
        Kind::Allreduce,
        Kind::Reduce,
        Kind::Allgather,
        Kind::Scan,
        Kind::ReduceScatterBlock,
    ];
    for widths in SHAPES {
        let world = World::of(widths);
        for kind in kinds {
            let right = Case {
                is_checked: false,
                ..Case::new(kind, 400)
            };
            let wrong = Case { len: 408, ..right };
            let case_of = |rank| Some(if rank == 1 { wrong } else { right });
            let (failures, hanging) = run(&world.everybody(), &case_of);
            assert!(hanging.is_empty(), "{kind:?} on {widths:?}");
            assert!(
                failures.len() >= world.processes.len(),
                "{kind:?} on {widths:?}"
            );
            assert!(failures.iter().all(|&it| it == Failure::Length));
            assert!(!world.network.borrow().has_transfers());
            // As Open MPI does when a communicator is freed.
            world.network.borrow_mut().forget_all_but_notices();
            let next = Case {
                seed: 1,
                ..Case::new(kind, 400)
            };
            assert_eq!(run(&world.everybody(), &|_| Some(next)), (vec![], vec![]));
        }
    }
}

#[test]
fn a_short_post_that_nobody_read_is_not_taken_on_the_next_communicator() {
    for (root, barriers) in [0, 1]
        .into_iter()
        .flat_map(|it| [(it, 1), (it, 2), (it, 3)])
    {
        let world = World::of(&[2]);
        let bcast = |seed| Case {
            root,
            seed,
            ..Case::new(Kind::Bcast, 8)
        };
        for _ in 0..barriers {
            run(&world.comm(1, vec![0, 1]), &|_| Some(bcast(0)));
        }
        run(&world.everybody(), &|rank| (rank == root).then(|| bcast(1)));
        let (comm, case) = (world.everybody(), bcast(2));
        let (failures, hanging) = run(&comm, &|rank| (rank != root).then_some(case));
        assert_eq!((failures, hanging), (vec![], vec![1 - root]));
    }
}

#[test]
fn a_member_that_names_another_root_or_call_takes_no_data() {
    for (widths, len) in SHAPES.into_iter().flat_map(|it| [(it, 8), (it, 200)]) {
        let right = Case::new(Kind::Bcast, len);
        for wrong in [
            Case { root: 1, ..right },
            Case { root: 2, ..right },
            Case::new(Kind::Scatter, len),
        ] {
            let world = World::of(widths);
            let wrong = Case { seed: 1, ..wrong };
            let case_of = |rank| Some(if rank == 1 { wrong } else { right });
            let (failures, hanging) = run(&world.everybody(), &case_of);
            assert_eq!(failures, []);
            assert!(wrong.root == 1 || hanging.contains(&1));
        }
    }
}

#[test]
fn a_short_buffer_is_truncated_and_the_rest_go_on() {
    for (widths, len) in SHAPES.into_iter().flat_map(|it| [(it, 40), (it, 70_000)]) {
        let case_of = |rank| Some(Case::new(Kind::Bcast, len - usize::from(rank == 2)));
        let world = World::of(widths);
        assert_eq!(
            run(&world.everybody(), &case_of),
            (vec![Failure::Truncated], vec![])
        );
    }
}

#[test]
fn one_member_that_learns_of_a_death_ends_the_waits_of_all() {
    for widths in SHAPES {
        let world = World::of(widths);
        let (comm, last) = (world.everybody(), world.processes.len() - 1);
        comm.teams[0].fail(Failure::Death);
        let case_of = |rank| (rank != last).then_some(Case::new(Kind::Allreduce, 4000));
        assert_eq!(
            run(&comm, &case_of),
            (vec![Failure::Death; 2 * last], vec![])
        );
    }
}

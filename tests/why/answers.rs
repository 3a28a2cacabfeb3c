//! What the user reads, for jobs in given states.

use tagmq::internals::stack::{Call, Frame};
use tagmq::internals::why::{
    Absence, Action, Activity, Comm, MOST_LINES, Message, Need, Party, Rank, RankState, RootedCall,
    Seen, Survey, Wait, analyse, text,
};

fn state(activity: Activity) -> RankState {
    RankState {
        host: "node7".into(),
        pid: 4242,
        activity,
        ..RankState::default()
    }
}

fn frame(line: u32) -> Frame {
    Frame {
        file: "/src/halo.c".into(),
        line: Some(line),
        function: None,
    }
}

fn called_from(mut state: RankState, lines: &[u32]) -> RankState {
    if let Activity::Blocked(wait) = &mut state.activity {
        wait.call.script.extend(lines.iter().copied().map(frame));
    }
    state
}

fn blocked(call: &str, line: u32, from: Rank, tag: i32) -> RankState {
    state(Activity::Blocked(Wait {
        call: Call {
            name: Some(call.into()),
            script: vec![frame(line)],
            ..Call::default()
        },
        needs: vec![Need {
            action: Action::Receive,
            peer: Party::Rank(from),
            context: 0,
            tag: Some(tag),
        }],
        ..Wait::default()
    }))
}

fn receiving(from: Rank, tag: i32) -> RankState {
    blocked("MPI_Recv", 88, from, tag)
}

fn collective(call: &str, from: Rank) -> RankState {
    blocked(call, 41, from, -10)
}

fn finalizing() -> RankState {
    state(Activity::Finalizing(Call::default()))
}

fn holding(mut state: RankState, senders: &[Rank], tag: i32) -> RankState {
    state.unmatched.extend(senders.iter().map(|&from| Message {
        from: Party::Rank(from),
        context: 0,
        tag,
        bytes: 800,
    }));
    state
}

fn survey(size: Rank, rank: impl Fn(Rank) -> RankState) -> Survey {
    let seen = (0..size).map(rank).map(|mut state| {
        state.comms.push(Comm {
            name: "MPI_COMM_WORLD".into(),
            members: (0..size).collect(),
            ..Comm::default()
        });
        state.trim();
        Seen::Steady(state)
    });
    Survey(seen.collect())
}

fn answer(survey: &Survey) -> String {
    text(survey, &analyse(survey), &mut |call| call.script.clone())
}

#[track_caller]
fn assert_cause(survey: &Survey, headline: &str, suspects: &[Rank]) {
    assert_eq!(answer(survey).lines().next(), Some(headline));
    assert_eq!(Vec::from_iter(analyse(survey).suspects.iter()), suspects);
}

#[test]
fn a_wrong_tag_among_many_ranks_takes_five_lines() {
    let mut survey = survey(64, |rank| match rank {
        4 => holding(receiving(3, 21), &[3], 12),
        _ => collective("MPI_Allreduce", rank ^ 1),
    });
    survey.0[2] = survey.0[5].clone();
    let due = "\
Deadlock: rank 3 sent tag 12, but rank 4 waits for tag 21.

  rank 4          MPI_Recv from 3, tag 21, on MPI_COMM_WORLD  halo.c:88
                  unmatched there: 800 bytes from 3, tag 12
  ranks 0-3,5-63  MPI_Allreduce on MPI_COMM_WORLD             halo.c:41
";
    assert_eq!(answer(&survey), due);
}

#[test]
fn a_bystander_s_early_message_is_not_the_cause() {
    let survey = survey(4, |rank| match rank {
        0 | 1 => receiving(1 - rank, 5),
        2 => holding(receiving(1, 5), &[3], 5),
        _ => finalizing(),
    });
    assert_cause(
        &survey,
        "Deadlock: ranks 0 and 1 wait for each other.",
        &[0, 1],
    );
}

#[test]
fn one_early_sender_is_a_near_miss_but_several_show_a_missing_one() {
    let gather = |senders: &[Rank]| {
        survey(4, |rank| match rank {
            0 => holding(receiving(1, 5), senders, 5),
            _ => finalizing(),
        })
    };
    let headline = "Deadlock: rank 2 sent to rank 0, but rank 0 waits for rank 1.";
    assert_cause(&gather(&[2]), headline, &[0, 2]);
    let headline = "Deadlock: rank 0 waits for rank 1, which is in MPI_Finalize.";
    assert_cause(&gather(&[2, 3]), headline, &[1]);
}

#[test]
fn the_odd_one_out_is_the_smaller_side() {
    let mixed = survey(5, |rank| match rank {
        0 => collective("MPI_Barrier", 1),
        _ => collective("MPI_Bcast", rank / 2),
    });
    let headline = "Deadlock: rank 0 is in MPI_Barrier on MPI_COMM_WORLD, but ranks 1-4 are in \
                    MPI_Bcast on MPI_COMM_WORLD.";
    assert_cause(&mixed, headline, &[0]);
    let alone = |call| {
        survey(4, |rank| match rank {
            0 => collective(call, 2),
            _ => finalizing(),
        })
    };
    assert_eq!(
        analyse(&alone("MPI_Barrier")).suspects.to_string(),
        "rank 0"
    );
    // The others may have done their part in this one.
    assert_eq!(analyse(&alone("MPI_Reduce")).suspects.to_string(), "rank 2");
}

#[test]
fn a_rank_outside_mpi_comes_with_its_gdb_line() {
    let mut survey = survey(4, |rank| match rank {
        0 | 3 => state(Activity::Outside),
        _ => receiving(rank + 1, 0),
    });
    assert_cause(
        &survey,
        "Waiting: ranks 1-2 wait for rank 3, which is outside MPI.",
        &[3],
    );
    assert!(
        answer(&survey).contains("pid 4242 on node7; to see where it is, run there: gdb -p 4242")
    );
    survey.0[3] = Seen::Absent {
        absence: Absence::Dead,
        host: "node7".into(),
        pid: None,
    };
    assert_cause(
        &survey,
        "Waiting: ranks 1-2 wait for rank 3, which is dead.",
        &[3],
    );
}

#[test]
fn threads_rule_out_a_proof_but_not_the_cause() {
    let survey = survey(2, |rank| RankState {
        has_active_threads: true,
        ..holding(receiving(1 - rank, 1), &[0][..rank as usize], 2)
    });
    let headline = "Waiting, and probably stuck: rank 0 sent tag 2, but rank 1 waits for tag 1.";
    assert_cause(&survey, headline, &[0, 1]);
    assert!(answer(&survey).contains("MPI_THREAD_MULTIPLE"));
}

#[test]
fn a_rank_that_gets_no_processor_rules_out_a_proof_but_not_the_cause() {
    let survey = survey(2, |rank| RankState {
        is_unconfirmed: rank == 0,
        ..receiving(1 - rank, 1)
    });
    let headline = "Waiting, and probably stuck: ranks 0 and 1 wait for each other.";
    assert_cause(&survey, headline, &[0, 1]);
}

#[test]
fn any_size_of_job_fits_a_screen() {
    let survey = survey(10_000, |rank| {
        let state = blocked("MPI_Recv", rank, (rank + 1) % 4, rank as i32);
        holding(called_from(state, &[1, 2, 3]), &[7; 20], 20_000)
    });
    let answer = answer(&survey);
    assert!(answer.lines().count() <= MOST_LINES, "{answer}");
    assert!(answer.starts_with("Deadlock: rank 0 waits for 1, which waits for 2,"));
    assert!(answer.contains(" more ranks; "), "{answer}");
}

#[test]
fn a_near_miss_survives_long_queues() {
    let survey = survey(3, |rank| match rank {
        0 => holding(holding(receiving(1, 5), &[2; 5000], 9), &[1], 6),
        _ => finalizing(),
    });
    assert!(survey.of(0).state().unwrap().unmatched.len() < 20);
    assert_cause(
        &survey,
        "Deadlock: rank 1 sent tag 6, but rank 0 waits for tag 5.",
        &[0, 1],
    );
    assert!(answer(&survey).contains("and 4999 more"));
}

#[test]
fn names_cannot_steer_the_terminal() {
    let survey = survey(1, |_| RankState {
        comms: vec![Comm {
            name: "a\n\x1b[2Jb".into(),
            ..Comm::default()
        }],
        ..receiving(0, 0)
    });
    assert!(answer(&survey).contains("on a??[2Jb"));
}

#[test]
fn ranks_with_one_stack_share_their_lines() {
    let survey = survey(5, |rank| match rank {
        0 => finalizing(),
        _ => called_from(receiving(0, 5), &[20 + rank % 2, 30]),
    });
    let due = "\
Deadlock: ranks 1-4 wait for rank 0, which is in MPI_Finalize.

  rank 0     MPI_Finalize
  ranks 1,3  MPI_Recv from 0, tag 5, on MPI_COMM_WORLD  halo.c:88
                                           called from  halo.c:21
                                           called from  halo.c:30
  ranks 2,4  MPI_Recv from 0, tag 5, on MPI_COMM_WORLD  halo.c:88
                                           called from  halo.c:20
                                           called from  halo.c:30
";
    assert_eq!(answer(&survey), due);
}

#[test]
fn a_wrong_root_blames_the_odd_rank_though_the_others_have_gone_on() {
    let with_roots = |size, odd_number| {
        let mut survey = survey(size, |rank| match rank {
            1 => collective("MPI_Bcast", 0),
            _ => collective("MPI_Allreduce", 1),
        });
        for (rank, seen) in survey.0.iter_mut().enumerate() {
            let (number, root) = if rank == 1 { (odd_number, 2) } else { (7, 0) };
            let name = "MPI_Bcast".into();
            if let Seen::Steady(state) = seen {
                state.comms[0].rooted = vec![RootedCall { number, name, root }];
            }
        }
        survey
    };
    let start = "Deadlock: rank 1 names root 2 in MPI_Bcast on MPI_COMM_WORLD, but";
    assert_cause(
        &with_roots(4, 7),
        &format!("{start} ranks 0,2-3 name root 0."),
        &[1],
    );
    assert_cause(
        &with_roots(2, 7),
        &format!("{start} rank 0 names root 0."),
        &[0, 1],
    );
    assert!(!answer(&with_roots(4, 8)).contains("names root"));
}

#[test]
fn a_rank_whose_link_was_lost_is_not_called_dead() {
    let mut survey = survey(2, |_| receiving(1, 0));
    survey.0[1] = Seen::Absent {
        absence: Absence::CutOff("it has not answered for 30 s".into()),
        host: "node8".into(),
        pid: None,
    };
    assert_cause(
        &survey,
        "Waiting: rank 0 waits for rank 1, which is cut off.",
        &[1],
    );
    assert!(answer(&survey).contains("may still be running: it has not answered for 30 s"));
}

//! Holds what the agents say against what the model's ranks go on to do.

use std::time::Duration;

use fastrand::Rng;
use tagmq::internals::why::{
    Cause, Finding, Host, MOST_LINES, Policy, RankSet, Sequel, Survey, Verdict, analyse, text,
};

use crate::model::Job;
use crate::program::{self, Step, Time, receive, send};

const DEFAULT: Policy = Policy {
    seeks_deadlock: true,
    aborts_deadlock: false,
    stall_limit: None,
    aborts_stall: false,
    last_minute: Duration::ZERO..Duration::ZERO,
};

fn job(programs: Vec<Vec<Step>>, policy: Policy) -> Job {
    Job::new(programs, policy, Rng::with_seed(0))
}

fn run_until(job: &mut Job, time: Time) {
    while job.now < time {
        job.tick();
    }
}

fn reports(job: &Job) -> Vec<&Finding> {
    let reports = job.ranks.iter().flat_map(|rank| &rank.reports);
    reports.map(|(_, finding)| finding).collect()
}

fn ask(job: &mut Job, rank: usize) -> (Survey, Finding) {
    job.ask(rank);
    let deadline = job.now + 5000;
    loop {
        job.tick();
        if let Some(survey) = job.agents[rank].take_answer() {
            return (survey.clone(), analyse(&survey));
        }
        assert!(job.now < deadline, "the answer is late");
    }
}

fn random_job(rng: &mut Rng, has_threads: bool) -> Job {
    let size = rng.u32(2..7);
    let mut programs = program::correct(rng, size, has_threads);
    (0..rng.u8(..3)).for_each(|_| program::add_bug(rng, &mut programs));
    Job::new(programs, DEFAULT, rng.fork())
}

#[test]
fn no_rank_of_a_proved_deadlock_ever_moves() {
    let (mut proofs, mut doubts) = (0, 0);
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let mut job = random_job(rng, true);
        job.delays = (rng.u64(..6000), rng.u64(..3) * 1200);
        let (start, size) = (rng.u64(..10_000), job.ranks.len());
        job.ranks[rng.usize(..size)].stopped = start..start + rng.u64(..2) * 6000;
        for rank in &mut job.ranks {
            let start = rng.u64(..10_000);
            rank.descheduled = start..start + rng.u64(..2) * 3000;
        }
        let mut condemned = Vec::new();
        while !job.has_ended() && job.now < job.last_change + 3000 {
            if rng.u8(..10) == 0 {
                job.ask(rng.usize(..size));
            }
            job.tick();
            let reported = job.ranks.iter_mut().flat_map(|rank| rank.reports.drain(..));
            let answers = job
                .agents
                .iter_mut()
                .filter_map(|agent| agent.take_answer());
            for survey in Vec::from_iter(answers.chain(reported.map(|(survey, _)| survey))) {
                let finding = analyse(&survey);
                assert!(text(&survey, &finding, &mut |_| Vec::new()).lines().count() <= MOST_LINES);
                doubts += usize::from(finding.verdict == Verdict::Waiting);
                if finding.verdict == Verdict::Deadlock {
                    assert!(!finding.suspects.is_empty(), "seed {seed}");
                    let stuck = finding.stuck.iter().map(|rank| rank as usize);
                    condemned.extend(stuck.map(|rank| (rank, job.ranks[rank].done)));
                }
            }
        }
        assert!(condemned.is_empty() || !job.has_ended(), "seed {seed}");
        for &(rank, done) in &condemned {
            assert_eq!(job.ranks[rank].done, done, "seed {seed}: rank {rank} moved");
        }
        proofs += usize::from(!condemned.is_empty());
    }
    assert!(proofs > 100 && doubts > 1000, "{proofs} and {doubts}");
}

#[test]
fn every_deadlock_is_reported_once_within_ten_seconds() {
    let mut deadlocks = 0;
    for seed in 0..400 {
        let rng = &mut Rng::with_seed(seed);
        let mut job = random_job(rng, seed % 2 == 0);
        job.delays = (rng.u64(..3000), 100);
        while !job.has_ended() && job.now < job.last_change + 10_000 {
            job.tick();
        }
        // A collective that is under way in MPI_Finalize rules out a proof.
        if job.ranks.iter_mut().any(|rank| rank.state().is_moving) {
            continue;
        }
        let due = usize::from(!job.has_ended());
        assert_eq!(reports(&job).len(), due, "seed {seed}");
        let later = job.now + 7000 * due as Time;
        run_until(&mut job, later);
        assert_eq!(reports(&job).len(), due, "seed {seed}");
        deadlocks += due;
    }
    assert!(deadlocks > 100, "{deadlocks}");
}

#[test]
fn a_rank_that_finalizes_after_an_hour_is_still_noticed_soon() {
    let mut job = job(
        vec![vec![receive(1, 0)], vec![Step::Compute(3_600_000)]],
        DEFAULT,
    );
    run_until(&mut job, 3_600_000);
    assert!(job.notes_sent < 40, "{}", job.notes_sent);
    run_until(&mut job, 3_605_000);
    assert_eq!(reports(&job)[0].suspects, RankSet::from_iter([1]));
}

#[test]
fn a_serial_part_costs_a_few_notes_for_each_rank() {
    let size = 200;
    let parents: [fn(u32) -> u32; 3] = [|_| 0, |rank| rank / 2, |rank| rank - 1];
    for parent in parents {
        let waiters = (1..size).map(|rank| vec![receive(parent(rank), 0)]);
        let programs = [vec![Step::Compute(100_000)]].into_iter().chain(waiters);
        let mut job = job(programs.collect(), DEFAULT);
        run_until(&mut job, 30_000);
        let each = job.notes_sent / size as usize;
        assert!(each < 150 && reports(&job).is_empty(), "{each}");
        assert!(job.ranks.iter().all(|rank| rank.walks == 0));
        assert_eq!(ask(&mut job, 7).1.suspects, RankSet::from_iter([0]));
    }
}

#[test]
fn a_stopped_rank_zero_is_named_and_hides_no_deadlock() {
    let mut programs = vec![vec![]; 9];
    for rank in 1..9 {
        programs[rank as usize] = vec![receive(rank % 8 + 1, 0)];
    }
    let aborts_deadlock = true;
    let mut job = job(
        programs,
        Policy {
            aborts_deadlock,
            ..DEFAULT
        },
    );
    job.ranks[0].stopped = 0..20_000;
    run_until(&mut job, 10_000);
    assert_eq!(reports(&job)[0].cause, Cause::Cycle(Vec::from_iter(1..9)));
    let (survey, finding) = ask(&mut job, 3);
    assert!(text(&survey, &finding, &mut |_| Vec::new()).contains("rank 0     not answering"));
    run_until(&mut job, 40_000);
    assert_eq!(reports(&job).len(), 1);
    assert_eq!(job.agents.iter().filter(|a| a.must_abort()).count(), 1);
}

#[test]
fn each_stall_is_reported_once() {
    let slow = (1..6).map(|rank| send(rank, 0));
    let slow = [Step::Compute(8000)].into_iter().chain(slow);
    let mut programs = vec![vec![receive(0, 0), receive(0, 0)]; 6];
    programs[0] = slow.clone().chain(slow).collect();
    let stall_limit = Some(Duration::from_secs(1));
    let mut job = job(
        programs,
        Policy {
            stall_limit,
            ..DEFAULT
        },
    );
    run_until(&mut job, 16_500);
    assert!(job.has_ended());
    let suspects = reports(&job).into_iter().map(|f| f.suspects.to_string());
    assert_eq!(Vec::from_iter(suspects), ["rank 0", "rank 0"]);
}

fn sequels(job: &Job) -> Vec<Sequel> {
    job.ranks
        .iter()
        .flat_map(|rank| rank.sequels.clone())
        .collect()
}

#[test]
fn a_stall_ends_the_job_only_once_every_rank_has_stood_still() {
    let policy = Policy {
        stall_limit: Some(Duration::from_secs(20)),
        aborts_stall: true,
        ..DEFAULT
    };
    let is_ended = |job: &Job| job.agents.iter().any(|agent| agent.must_abort());
    // Rank 0 waits all along for rank 1, which works with rank 2 for 100 s and then hangs.
    let work = |step: Step| (0..20).flat_map(move |_| [Step::Compute(5000), step.clone()]);
    let hanging = work(send(2, 0)).chain([Step::Compute(1_000_000)]);
    let programs = vec![
        vec![receive(1, 0)],
        hanging.collect(),
        work(receive(1, 0)).collect(),
    ];
    let mut busy = job(programs, policy.clone());
    run_until(&mut busy, 119_000);
    assert!(!is_ended(&busy));
    run_until(&mut busy, 125_000);
    assert!(is_ended(&busy));
    assert_eq!(sequels(&busy), [Sequel::Nothing, Sequel::AbortStall]);

    let mut deadlocked = job(vec![vec![receive(1, 0)], vec![receive(0, 0)]], policy);
    run_until(&mut deadlocked, 22_000);
    assert!(is_ended(&deadlocked));
    assert_eq!(sequels(&deadlocked), [Sequel::Nothing, Sequel::AbortStall]);
}

#[test]
fn a_stall_is_told_unasked_only_near_the_end_of_the_allocation() {
    let last_minute = Duration::from_secs(100)..Duration::from_secs(190);
    let programs = vec![vec![receive(1, 0)], vec![Step::Compute(1_000_000)]];
    let mut job = job(
        programs,
        Policy {
            last_minute,
            ..DEFAULT
        },
    );
    run_until(&mut job, 99_000);
    assert_eq!(sequels(&job), []);
    run_until(&mut job, 200_000);
    assert_eq!(sequels(&job), [Sequel::TimeLimit]);
}

#[test]
fn damaged_notes_harm_no_agent() {
    let (mut job, mut rng) = (
        job(vec![vec![receive(0, 0)]; 3], DEFAULT),
        Rng::with_seed(1),
    );
    for _ in 0..2000 {
        job.ask(0);
        job.tick();
        let now = Duration::from_millis(job.now);
        for _ in 0..20 {
            let note = Vec::from_iter((0..rng.usize(..40)).map(|_| rng.u8(..7) / rng.u8(1..8)));
            job.agents[0].on_note(now, rng.u32(1..5), &note, &mut job.ranks[0]);
        }
        job.agents[0]
            .take_answer()
            .inspect(|survey| _ = analyse(survey));
    }
    let later = job.now + 6000;
    run_until(&mut job, later);
    job.agents[0].take_answer();
    assert_eq!(ask(&mut job, 0).1.cause, Cause::Cycle(vec![0]));
}

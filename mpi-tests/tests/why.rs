//! What the user reads about a stuck or slow job: the cases of `c/why.c`.
//!
//! Blocked ranks sleep, so each test runs its jobs side by side.

mod asking;

use std::path::PathBuf;
use std::sync::OnceLock;
use std::thread::sleep;
use std::time::{Duration, SystemTime};

use asking::{aborted, answer, assert_line, assert_state, await_state, figure, let_go, local, run};
use rstest::rstest;
use serde_json::{Value, json};
use tagmq_mpi_tests::{Job, Outcome, Route, Running, compile, tagmq};

/// Long enough for every blocked rank to have made its own check.
const UNASKED_CHECK: Duration = Duration::from_secs(4);

struct Bug {
    case: &'static str,
    job: Job,
    headline: &'static str,
    suspects: &'static [u32],
    /// The parts of one further line. One that starts with `@` is a marked line of the source.
    line: &'static [&'static str],
}

#[rustfmt::skip]
fn bugs() -> Vec<Bug> {
    let bug = |case, job, headline, suspects, line| Bug { case, job, headline, suspects, line };
    vec![
        bug("wrong_tag", local(3), "rank 0 sent tag 12, but rank 1 waits for tag 21", &[0, 1],
            &["ranks 0,2", "MPI_Allreduce on MPI_COMM_WORLD", "@sum"]),
        bug("wrong_communicator", local(2), "rank 0 sent on solver, but rank 1 waits on MPI_COMM_WORLD", &[0, 1],
            &["unmatched there: 800 bytes from 0, tag 17, on solver"]),
        bug("wrong_source_in_a_split", local(6), "rank 5 sent to rank 1, but rank 1 waits for rank 3", &[1, 5],
            &["rank 1", "MPI_Recv from 3, tag 3, on half", "@take"]),
        bug("receives_first", local(3), "rank 0 waits for 1, which waits for 2, which waits for 0", &[0, 1, 2],
            &["rank 2", "MPI_Recv from 0, tag 0", "@take"]),
        bug("large_sends_first", local(2), "ranks 0 and 1 wait for each other", &[0, 1],
            &["rank 0", "MPI_Send to 1, tag 5, 4194304 bytes", "@exchange"]),
        bug("relies_on_buffering", local(2).set("strict", "1"), "ranks 0 and 1 wait for each other", &[0, 1],
            &["rank 1", "MPI_Send to 0, tag 5, 8 bytes", "@exchange"]),
        bug("synchronous_send_to_self", local(2), "rank 1 waits for itself", &[1],
            &["rank 1", "MPI_Ssend to 1"]),
        bug("flood", local(2).set("unexpected_limit", "1M"), "ranks 0 and 1 wait for each other", &[0, 1],
            &["unexpected_limit"]),
        bug("missing_send", local(3), "rank 0 waits for rank 2, which is in MPI_Finalize", &[2],
            &["rank 2", "MPI_Finalize", "@finalize"]),
        bug("wrong_destination", local(3), "rank 1 waits for rank 0, which is in MPI_Finalize", &[0],
            &["it sent 800 bytes, tag 9, to rank 2"]),
        bug("other_collective", local(4), "rank 2 is in MPI_Barrier on MPI_COMM_WORLD, but ranks 0-1,3 are in MPI_Allreduce", &[2],
            &["rank 2", "MPI_Barrier on MPI_COMM_WORLD", "@other_collective"]),
        bug("barrier_for_one", local(3).set("collectives", "0"), "rank 0 is in MPI_Barrier on MPI_COMM_WORLD, but ranks 1-2 are in MPI_Finalize", &[0],
            &["ranks 1-2", "MPI_Finalize"]),
        bug("skips_a_nonblocking_collective", local(4), "rank 3", &[3],
            &["MPI_Wait for a collective on MPI_COMM_WORLD"]),
        bug("probes_for_a_wrong_tag", local(2), "rank 0 sent tag 1, but rank 1 waits for tag 2", &[0, 1],
            &["MPI_Probe from any rank, tag 2"]),
        bug("waits_for_any_of_none", local(3), "rank 0 waits for ranks 1-2, which are in MPI_Finalize", &[1, 2],
            &["MPI_Waitany from 1, any tag"]),
        bug("long_queues", local(2), "rank 1 sent tag 0, but rank 0 waits for tag 5000", &[0, 1],
            &["unmatched there", "and 4998 more"]),
        bug("wrong_root", local(4), "rank 1 names root 2 in MPI_Bcast on MPI_COMM_WORLD, but ranks 0,2-3 name root 0", &[1],
            &["rank 1", "MPI_Bcast", "@wrong_root"]),
        bug("gathers_for_itself", local(4), "rank 1 names root 1 in MPI_Gather on MPI_COMM_WORLD, but ranks 0,2-3 name root 0", &[1],
            &["ranks 2-3", "MPI_Finalize"]),
        bug("skips_a_duplicate", local(3), "rank 1 is in MPI_Finalize, but ranks 0,2 are in MPI_Comm_dup", &[1],
            &["ranks 0,2", "MPI_Comm_dup on MPI_COMM_WORLD", "@duplicate"]),
        bug("skips_opening_a_file", local(2), "rank 0 waits for rank 1, which is in MPI_Finalize", &[1],
            &["rank 0", "MPI_File_open on MPI_COMM_WORLD"]),
        bug("part_of_a_job", local(4), "ranks 0 and 1 wait for each other", &[0, 1],
            &["ranks 2-3", "running"]),
    ]
}

#[test]
fn ordinary_bugs_are_reported_once_and_can_be_asked_about() {
    let running = bugs()
        .into_iter()
        .map(|bug| (start(&bug.job, &[bug.case]), bug));
    let mut running = Vec::from_iter(running);
    for (job, bug) in &mut running {
        let report = job.wait_for("tagmq: Deadlock: ");
        report.assert_says(&[bug.headline]);
    }
    // Each answer takes a pause between its two rounds.
    let pids = running.iter_mut().map(|(job, _)| figure(job, "launcher"));
    let answers = std::thread::scope(|scope| {
        let asking = pids.map(|pid| scope.spawn(move || (answer(&[&pid]), answer_in_json(&pid))));
        Vec::from_iter(
            Vec::from_iter(asking)
                .into_iter()
                .map(|ask| ask.join().unwrap()),
        )
    });
    for ((job, bug), (text, json)) in running.iter_mut().zip(answers) {
        assert!(
            text.starts_with("Deadlock: ") && text.contains(bug.headline),
            "{text}"
        );
        assert_has_line(&text, bug.line);
        assert_eq!(json["verdict"], "deadlock", "{json}");
        assert_eq!(json["suspects"], json!(bug.suspects), "{text}");
        let output = job.wait_for("");
        assert_eq!(output.lines_with(&["Deadlock"]), 1, "{output}");
        assert!(output.status.is_none(), "{output}");
    }
}

#[test]
fn one_wrong_tag_among_64_ranks_takes_nine_lines() {
    let mut job = start(&local(64).limit(180), &["wrong_tag"]);
    let _ = job.wait_for("tagmq: Deadlock: ");
    let pid = figure(&mut job, "pid");
    let text = answer(&[&pid]);
    assert!(text.starts_with("Deadlock: rank 3 sent tag 12, but rank 4 waits for tag 21.\n"));
    assert_has_line(&text, &["rank 4", "MPI_Recv from 3, tag 21", "@take"]);
    assert_has_line(&text, &["ranks 0-3,5-63", "MPI_Allreduce", "@sum"]);
    assert_eq!(text.lines().count(), 9, "{text}");
    let json = answer_in_json(&pid);
    assert_eq!(json["ranks"][0]["pid"].to_string(), pid);
    for (field, due) in [
        ("rank", json!(4)),
        ("state", json!("blocked")),
        ("call", json!("MPI_Recv")),
        ("waits_for", json!([3])),
    ] {
        assert_eq!(json["ranks"][4][field], due, "{json}");
    }
    job.kill();
    assert!(!run("why", &[&pid]).status.success());
}

#[rstest]
#[case::libfabric(
    Route::TwoHosts,
    "wrong_tag",
    "rank 0 sent tag 12, but rank 1 waits for tag 21"
)]
#[case::ucx(Route::TwoHostsUcx, "other_collective", "rank 2 is in MPI_Barrier")]
fn either_host_answers_for_both(#[case] route: Route, #[case] case: &str, #[case] cause: &str) {
    let Some(job) = Job::on(route) else { return };
    let script = r#""$@" & until [ -e go ]; do sleep 0.05; done
        on-host host2 "$0" why; "$0" why --json; echo asked; wait"#;
    let job = job.ranks(4).inside(["sh", "-c", script]).inside([tagmq()]);
    // The proof must then know every thread that tagmq has across hosts.
    let mut job = start(&job, &[case, "threads"]);
    let _ = job.wait_for("tagmq: Deadlock: ");
    let_go(&job);
    let outcome = job.wait_for("asked");
    assert_eq!(outcome.lines_with(&["Deadlock: ", cause]), 3, "{outcome}");
    outcome.assert_says(&[r#""rank":2,"host":"host1""#, r#""rank":3,"host":"host2""#]);
}

#[test]
fn a_deadlock_can_end_the_job_or_be_ignored() {
    let mut ignored = start(&local(2).set("on_deadlock", "ignore"), &["receives_first"]);
    await_state(&mut ignored, "Deadlock: ranks 0 and 1");
    let aborting = local(3).set("on_deadlock", "abort");
    let no_shm = Job::on(Route::Ofi("tcp")).map(|job| job.ranks(3).set("on_deadlock", "abort"));
    let jobs = [aborting.clone(), aborting.set("helper", "0")]
        .into_iter()
        .chain(no_shm);
    for job in Vec::from_iter(jobs.map(|job| start(&job, &["missing_send"]))) {
        let outcome = job.finish();
        assert_eq!(
            outcome.assert_stopped().lines_with(&["Deadlock", "rank 2"]),
            1
        );
    }
    ignored.wait_for("").assert_never_says("tagmq");
}

#[test]
fn what_cannot_be_proved_still_has_its_likely_cause() {
    let cause = "Waiting, and probably stuck: rank 0 sent tag";
    let mut threaded = start(&local(3), &["wrong_tag_beside_a_thread", "threads"]);
    let mut testing = start(&local(2), &["tests_for_a_wrong_tag"]);
    assert!(await_state(&mut threaded, cause).contains("MPI_THREAD_MULTIPLE"));
    let text = await_state(&mut testing, cause);
    assert_has_line(
        &text,
        &[
            "polling in MPI_Test from 0, tag 2",
            "@tests_for_a_wrong_tag",
        ],
    );
    let listed = run("why", &[]);
    let pid = figure(&mut testing, "pid");
    let list = String::from_utf8_lossy(&listed.stderr);
    assert_has_line(
        &list,
        &[&format!("tagmq why {pid}"), "-n 2", "tests_for_a_wrong_tag"],
    );
    assert!(!listed.status.success());
}

#[test]
fn slow_programs_are_explained_and_left_alone() {
    let aborting = |ranks| local(ranks).set("on_deadlock", "abort");
    let mut jobs = [
        start(&aborting(3), &["slow_rank"]),
        start(&aborting(3), &["stopped_rank"]),
        start(&aborting(3), &["busy"]),
        start(&aborting(14), &["slow_pairs"]),
        start(&aborting(2), &["another_thread", "threads"]),
        start(&aborting(2), &["slow_child"]),
        start(&aborting(2), &["slow_window"]),
    ];
    let [slow, stopped, busy, others @ ..] = &mut jobs;
    let on_a_window = "Waiting: rank 0 waits for rank 1, which is outside MPI.";
    let text = await_state(&mut others[3], on_a_window);
    assert_has_line(&text, &["rank 0", "polling in MPI_Win_lock"]);
    let text = await_state(
        slow,
        "Waiting: ranks 0,2 wait for rank 1, which is outside MPI.",
    );
    let pid = &answer_in_json(&figure(slow, "pid"))["ranks"][1]["pid"];
    assert_has_line(&text, &[&format!("gdb -p {pid}")]);
    let text = await_state(
        stopped,
        "Waiting: ranks 1-2 wait for rank 0, which is not answering.",
    );
    let pid = figure(stopped, "pid");
    assert_has_line(&text, &[&format!("gdb -p {pid}")]);
    await_state(busy, "Running: ");
    others
        .iter_mut()
        .for_each(|job| _ = await_state(job, "Waiting"));
    sleep(UNASKED_CHECK);
    others
        .iter_mut()
        .for_each(|job| _ = assert_state(job, "Waiting"));
    // SAFETY: kill touches no memory, and this process is a rank of our job.
    let status = unsafe { libc::kill(pid.parse().unwrap(), libc::SIGCONT) };
    assert_eq!(status, 0);
    jobs.iter().for_each(let_go);
    for job in jobs {
        job.finish().assert_succeeded().assert_never_says("tagmq");
    }
}

#[test]
fn stall_report_prints_the_same_single_answer() {
    let mut slow = start(&local(3).set("stall_report", "1"), &["slow_rank"]);
    let mut testing = start(
        &local(2).set("stall_report", "1"),
        &["tests_for_a_wrong_tag"],
    );
    let cause = "Waiting: ranks 0,2 wait for rank 1, which is outside MPI.";
    let _ = slow.wait_for(cause);
    let _ = testing.wait_for("rank 0 sent tag 1, but rank 1 waits for tag 2");
    let text = assert_state(&mut slow, cause);
    let_go(&slow);
    let outcome = slow.finish();
    assert_eq!(
        outcome.assert_succeeded().lines_with(&[cause]),
        1,
        "{outcome}"
    );
    text.lines()
        .for_each(|line| _ = outcome.assert_says(&["tagmq:", line]));
}

#[test]
fn a_stall_can_end_the_job_and_is_told_before_the_allocation_ends() {
    let end = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs() + 30;
    let allocated = local(2).env("SLURM_JOB_END_TIME", end.to_string());
    let mut allocated = start(&allocated, &["slow_rank"]);
    let aborting = local(2).set("stall_report", "1").set("on_stall", "abort");
    let stalled = [
        ("slow_rank", "rank 0 waits for rank 1, which is outside MPI"),
        ("tests_for_a_wrong_tag", "polling in MPI_Test from 0, tag 2"),
    ];
    for (job, cause) in stalled.map(|(case, cause)| (start(&aborting, &[case]), cause)) {
        let text = aborted(job);
        assert!(
            text.contains(cause) && text.contains("on_stall is abort"),
            "{text}"
        );
    }
    let outcome = allocated.wait_for("its allocation is about to end");
    assert_has_line(&outcome.output(), &["rank 0", "MPI_Allreduce", "@sum"]);
    let_go(&allocated);
    allocated.finish().assert_succeeded();
}

#[test]
fn buffering_and_unreceived_messages_are_faults_only_on_request() {
    let finish = |job: Job, case| -> Outcome { start(&job, &[case]).finish() };
    let buffered = finish(local(2), "relies_on_buffering");
    buffered.assert_succeeded().assert_never_says("tagmq");
    let silenced = local(2).set("warn_unreceived", "0");
    silenced
        .run(&["messages_never_received"])
        .assert_passed_quietly();
    let strict = local(2).set("strict", "1").set("on_deadlock", "abort");
    let outcome = finish(strict.set("shortcut", "0"), "strictly_correct");
    outcome.assert_succeeded().assert_never_says("tagmq");
}

fn start(job: &Job, arguments: &[&str]) -> Running {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    job.start_program(PROGRAM.get_or_init(|| compile("why", &[])), arguments)
}

fn answer_in_json(pid: &str) -> Value {
    serde_json::from_str(&answer(&[pid, "--json"])).unwrap()
}

#[track_caller]
fn assert_has_line(text: &str, parts: &[&str]) {
    assert_line(text, "c/why.c", parts);
}

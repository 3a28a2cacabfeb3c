//! The life of requests and messages: the cases of `c/requests.c`.

use std::path::PathBuf;
use std::sync::OnceLock;

use rstest::rstest;
use tagmq_mpi_tests::{Job, Outcome, compile, require, succeeds};

#[rstest]
fn passes_quietly(
    #[values(
        "claimed_message_outlives_its_communicator",
        "error_field_is_left_alone",
        "failed_persistent_request_is_reported_and_kept",
        "waitall_returns_at_a_failure",
        "threaded_waitall_returns_at_a_failure",
        "objects_made_each_step_are_freed"
    )]
    case: &str,
    #[values("1", "0")] shortcut: &str,
) {
    let outcome = run(&Job::local().set("shortcut", shortcut), case);
    assert_eq!(outcome.output(), "case passed\n", "{outcome}");
}

#[rstest]
fn a_closed_peer_fails_receives_and_probes(#[values("1", "0")] shortcut: &str) {
    let job = Job::local().set("shortcut", shortcut);
    let job = job.mca("async_mpi_finalize", "1");
    run(&job, "closed_peer_fails_receives").assert_says(&["tagmq: rank 0", "rank 1", "finalized"]);
}

#[test]
fn verbose_lines_say_which_rank_speaks_of_which() {
    let job = Job::local().ranks(3).set("verbose", "2");
    let outcome = run(&job, "error_field_is_left_alone");
    let is_signed = |line: &str| line.starts_with("tagmq: rank ");
    assert!(outcome.stderr.lines().all(is_signed), "{outcome}");
    for (speaker, peer) in [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)] {
        outcome.assert_says(&[&format!("tagmq: rank {speaker}: peer rank {peer}:"), "shm"]);
    }
}

#[rstest]
fn a_failed_buffered_send_calls_the_error_handler(#[values("1", "0")] shortcut: &str) {
    let job = Job::local().set("shortcut", shortcut);
    let job = job.mca("async_mpi_finalize", "1");
    run(&job, "failed_buffered_send_is_reported").assert_says(&["tagmq: rank 0", "finalized"]);
}

#[rstest]
fn callbacks_do_not_nest_without_bound(#[values("1", "0")] shortcut: &str) {
    let job = Job::local().set("shortcut", shortcut);
    let job = job.mca("coll_adapt_priority", "100");
    let job = job.mca("coll_adapt_bcast_segment_size", "512");
    let job = job.mca("coll_adapt_reduce_segment_size", "512");
    let _ = run(&job, "thousands_of_segments");
}

#[test]
fn valgrind_finds_nothing_in_a_correct_program() {
    if require(succeeds(["valgrind", "--version"]), "valgrind") {
        let job = Job::local().set("single_copy", "on").limit(120);
        run(
            &job.each_rank_inside(["valgrind", "-q"]),
            "into_fresh_memory",
        )
        .assert_never_says("mca_mtl_tagmq")
        .assert_never_says("into_fresh_memory");
    }
}

#[test]
fn address_sanitizer_reports_a_short_buffer_at_any_size() {
    let program = compile("requests", &["-fsanitize=address"]);
    for bytes in ["8", "2000", "1048576"] {
        let job = Job::local().env("ASAN_OPTIONS", "detect_leaks=0");
        let job = job.env("BYTES", bytes).set("single_copy", "on");
        let outcome = job.start_program(&program, &["short_allocation"]).finish();
        outcome.assert_says(&["heap-buffer-overflow"]);
    }
}

#[track_caller]
fn run(job: &Job, case: &str) -> Outcome {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let program = PROGRAM.get_or_init(|| compile("requests", &[]));
    let outcome = job.start_program(program, &[case]).finish();
    outcome.assert_succeeded().assert_says(&["case passed"]);
    outcome
}

//! Legal programs that lean on what ob1 does in passing: the cases of `c/legal.c`.

use std::path::PathBuf;
use std::sync::OnceLock;

use rstest::rstest;
use tagmq_mpi_tests::{Job, Outcome, compile, compile_in_conda, in_conda};

/// Each is given a one-sided component that needs its target to poll.
#[test]
fn open_mpi_advances_and_barriers_order_under_4_1() {
    let outcome = run(&Job::local().mca("osc", "pt2pt"), "progress_and_order");
    outcome.assert_never_says("tagmq:");
}

#[test]
fn open_mpi_advances_and_barriers_order_under_5_0() {
    let Some(job) = in_conda("ompi5") else { return };
    let job = job.mca("osc", "rdma").mca("btl", "self,tcp");
    let job = job.mca("btl_tcp_if_include", "lo");
    let program = compile_in_conda("ompi5", "legal");
    let outcome = job.start_program(program, &["progress_and_order"]).finish();
    outcome.assert_succeeded().assert_says(&["case passed"]);
    outcome.assert_never_says("tagmq:");
}

#[rstest]
fn a_finished_child_may_be_listened_to(#[values("1", "0")] shortcut: &str) {
    let job = Job::local().set("shortcut", shortcut);
    run(&job, "listening_to_finished_children").assert_never_says("tagmq:");
}

#[test]
fn with_no_btl_but_self_a_window_goes_through_messages() {
    let job = Job::local().mca("btl", "self");
    let outcome = run(&job, "a_window_works_or_is_refused");
    assert_eq!(outcome.lines_with(&["the window worked"]), 2, "{outcome}");
    assert_eq!(outcome.stderr, "");
}

#[rstest]
#[case::threaded(None, "a_threaded_window_works_or_is_refused")]
#[case::under_5_0(Some("ompi5"), "a_window_works_or_is_refused")]
fn a_window_that_needs_a_btl_is_refused(#[case] conda: Option<&str>, #[case] case: &str) {
    let Some(job) = conda.map_or(Some(Job::local()), in_conda) else {
        return;
    };
    run(&job.mca("btl", "self").mca("osc", "^ucx"), case)
        .assert_says(&["tagmq: this window cannot be made", "--mca btl"])
        .assert_never_says("the window worked");
}

#[track_caller]
fn run(job: &Job, case: &str) -> Outcome {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let program = PROGRAM.get_or_init(|| compile("legal", &[]));
    let outcome = job.start_program(program, &[case]).finish();
    outcome.assert_succeeded().assert_says(&["case passed"]);
    outcome
}

//! Programs that send far ahead of their receives: the cases of `c/buffering.c`.

use std::path::PathBuf;
use std::sync::OnceLock;

use rstest::rstest;
use tagmq_mpi_tests::{Job, Outcome, Route, compile};

#[rstest]
#[case::shm(Route::Shm, 8)]
#[case::ofi(Route::Ofi("net"), 3)]
fn blocking_sends_fill_the_limit(#[case] route: Route, #[case] ranks: usize) {
    let Some(job) = Job::on(route) else { return };
    let job = job.ranks(ranks).set("unexpected_limit", "8M");
    let outcome = run(&job, "blocking_sends_fill_the_limit");
    assert_eq!(outcome.output(), "case passed\n", "{outcome}");
}

#[test]
fn senders_wait_when_memory_runs_out() {
    let outcome = run(&Job::local(), "senders_wait_when_memory_runs_out");
    assert_eq!(outcome.output(), "case passed\n", "{outcome}");
}

#[test]
fn a_rank_that_cannot_go_on_names_itself_and_the_limits() {
    run(&Job::local(), "envelopes_outgrow_memory")
        .assert_says(&[
            "tagmq: rank 1: out of memory",
            "ulimit -v",
            "unexpected_limit",
        ])
        .assert_never_says("case passed");
}

fn run(job: &Job, case: &str) -> Outcome {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let program = PROGRAM.get_or_init(|| compile("buffering", &[]));
    job.start_program(program, &[case]).finish()
}

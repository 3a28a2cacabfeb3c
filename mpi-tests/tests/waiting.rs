//! Progress on demand, and waits that sleep: the cases of `c/waiting.c`.

use std::path::PathBuf;
use std::sync::OnceLock;

use rstest::rstest;
use tagmq_mpi_tests::{Job, compile};

#[rstest]
fn each_side_finishes_alone(
    #[values("", "membarrier", "copies", "membarrier copies")] refused: &str,
) {
    let job = Job::local().env("REFUSE", refused);
    passes(&job, "each_side_finishes_alone");
}

#[rstest]
#[case::through_pml_cm("shortcut", "0")]
#[case::sleeping_at_once("wait", "sleep")]
fn each_side_finishes_alone_with(#[case] setting: &str, #[case] value: &str) {
    let job = Job::local().set(setting, value);
    passes(&job, "each_side_finishes_alone");
}

#[rstest]
fn passes_with_default_settings(
    #[values(
        "threaded_each_side_finishes_alone",
        "every_blocking_call_sleeps",
        "threaded_every_blocking_call_sleeps",
        "cancel_needs_no_call_from_the_peer",
        "threaded_another_thread_ends_a_sleep",
        "a_wait_polls_only_while_there_is_a_window",
        "helper_rests_unless_a_peer_waits",
        "helper_survives_a_forked_child"
    )]
    case: &str,
) {
    passes(&Job::local(), case);
}

#[test]
fn the_helper_can_be_turned_off_unless_a_progress_thread_is_asked_for() {
    let job = Job::local().set("helper", "0");
    passes(&job, "no_helper");
    passes(&job.set("progress_thread", "1"), "each_side_finishes_alone");
}

#[track_caller]
fn passes(job: &Job, case: &str) {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let program = PROGRAM.get_or_init(|| compile("waiting", &[]));
    let outcome = job.start_program(program, &[case]).finish();
    outcome.assert_succeeded();
    assert_eq!(outcome.output(), "case passed\n", "{outcome}");
}

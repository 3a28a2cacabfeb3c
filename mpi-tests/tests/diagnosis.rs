//! What tagmq tells the user about a faulty program, and about its traffic.

use std::thread::sleep;
use std::time::Duration;

use rstest::rstest;
use tagmq_mpi_tests::{Job, Outcome};

/// All that a deadlocked job says in several periods of `stall_report`.
fn report_of(case: &str) -> Outcome {
    let mut job = Job::local().set("stall_report", "0.2").start(&[case]);
    let _ = job.wait_for("rank 0");
    let _ = job.wait_for("rank 1");
    sleep(Duration::from_millis(800));
    job.wait_for("")
}

#[test]
fn a_stuck_job_explains_itself_once() {
    let report = report_of("deadlock_over_a_tag");
    let send = ["MPI_COMM_WORLD", "to rank 1", "tag 71", "1234 bytes"];
    let receive = ["MPI_COMM_WORLD", "from rank 0", "tag 17", "4321 bytes"];
    let arrival = ["MPI_COMM_WORLD", "from rank 0", "tag 71", "1234 bytes"];
    report
        .assert_says(&send)
        .assert_says(&receive)
        .assert_says(&arrival);
    report.assert_says(&["differs", "tag"]);
    assert_eq!(report.lines_with(&send), 1, "{report}");
}

#[test]
fn a_near_miss_by_communicator_is_pointed_out() {
    let report = report_of("deadlock_over_a_communicator");
    report.assert_says(&["solver", "tag 17", "1234 bytes"]);
    report.assert_says(&["differs", "communicator"]);
}

#[test]
fn long_queues_are_summarised() {
    let report = report_of("deadlock_with_long_queues");
    report.assert_says(&["5000"]);
    assert!(report.output().lines().count() < 100, "{report}");
}

#[test]
fn a_job_that_moves_is_not_reported() {
    let job = Job::local().set("stall_report", "0.6");
    job.run(&["slow_but_steady"]).assert_passed_quietly();
}

/// `scattered_truncation`, which handles the error itself, shows that nothing is printed then.
#[rstest]
#[case::short_blocking(777, false)]
#[case::long_immediate(3_000_000, true)]
fn fatal_truncation_names_its_cause(#[case] bytes: usize, #[case] immediate: bool) {
    let arguments = [format!("bytes={bytes}"), format!("immediate={immediate}")];
    let outcome = Job::local().run(&[&arguments[0], &arguments[1], "fatal_truncation"]);
    outcome
        .assert_stopped()
        .assert_says(&["rank 0", "tag 42", &format!("{bytes} bytes"), "100"]);
}

#[test]
fn messages_never_received_are_reported() {
    let outcome = Job::local()
        .set("close_timeout", "600")
        .run(&["messages_never_received"]);
    outcome.assert_passed().assert_says(&["never received"]);
    for (tag, bytes) in [(61, 123), (62, 234), (63, 345), (64, 3_000_000)] {
        outcome.assert_says(&[
            "from rank 0",
            &format!("tag {tag}"),
            &format!("{bytes} bytes"),
        ]);
    }
}

//! What tagmq tells the user about a faulty program, and about its traffic.

use rstest::rstest;
use tagmq_mpi_tests::{Job, Route};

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

#[test]
fn tools_can_read_the_counters() {
    let outcome = Job::local().run(&["counted_traffic"]);
    outcome.assert_passed();
    let figures = [
        ("sender shm_eager_bytes", 10_000),
        ("sender shm_rendezvous_messages", 3),
        ("sender shm_rendezvous_bytes", 3_000_000),
        ("sender ofi_eager_messages", 0),
        ("sender credit_stalls", 0),
        ("waiting unexpected_depth", 103),
        ("waiting unexpected_bytes", 10_000),
        ("received shm_received_bytes", 3_010_000),
        ("received unexpected_bytes", 0),
        ("received posted_depth", 0),
    ];
    for (name, due) in figures {
        assert_eq!(outcome.figure(name), f64::from(due), "{name}\n{outcome}");
    }
    assert!(outcome.figure("received unexpected_peak") >= 103.0);
}

#[rstest]
#[case::shm(Route::Shm, "shm")]
#[case::two_hosts(Route::TwoHostsUcx, "ucx")]
fn stats_are_printed_by_transport(#[case] route: Route, #[case] transport: &str) {
    let Some(job) = Job::on(route) else { return };
    // Setting up the shared collectives would add a few bytes.
    let job = job.set("stats", "1").set("collectives", "0");
    let job = job.set("unexpected_limit", "0");
    let outcome = job.run(&["counted_traffic"]);
    outcome.assert_passed().assert_never_says("stats: psm");
    outcome.assert_says(&[&format!(
        "rank 0: stats: {transport}_rendezvous_bytes 3010000"
    )]);
    outcome.assert_says(&[&format!(
        "rank 1: stats: {transport}_received_bytes 3010000"
    )]);
    outcome.assert_says(&["rank 1: stats: unexpected_bytes_peak 0"]);
    assert!(outcome.figure("sender credit_stalls") > 0.0, "{outcome}");
}

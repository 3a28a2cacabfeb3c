//! A request that fails between two hosts comes with its true cause.

use std::path::PathBuf;
use std::sync::LazyLock;

use rstest::rstest;
use tagmq_mpi_tests::{Job, Outcome, Route, compile, require, scratch_folder, succeeds};

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| compile("network_faults", &[]));

fn run(route: Route, arguments: &[&str]) -> Option<Outcome> {
    let job = Job::on(route)?.set("connect_timeout", "1").limit(60);
    let outcome = job.start_program(&*PROGRAM, arguments).finish();
    outcome.assert_says(&["got an error"]);
    Some(outcome)
}

#[rstest]
fn a_host_that_falls_silent_gives_an_error(
    #[values(Route::TwoHosts, Route::TwoHostsUcx)] route: Route,
    #[values("silent_in_steady_traffic", "silent_in_one_transfer")] case: &str,
) {
    if require(succeeds(["nft", "--version"]), "nftables")
        && let Some(outcome) = run(route, &[case])
    {
        outcome.assert_says(&[
            "tagmq: rank 0",
            "rank 1",
            "has not answered",
            "connect_timeout",
        ]);
    }
}

#[rstest]
#[case("bad_send_buffer", "send buffer of 4194304 bytes")]
#[case("bad_receive_buffer", "receive buffer of 4194304 bytes")]
fn a_bad_buffer_is_not_blamed_on_the_peer(#[case] case: &str, #[case] cause: &str) {
    if let Some(outcome) = run(Route::TwoHosts, &[case]) {
        outcome.assert_says(&["tagmq:", cause, "count and datatype"]);
        outcome.assert_never_says("finalized");
    }
}

#[test]
fn a_receiver_that_cannot_accept_a_connection_names_the_limit() {
    let folder = scratch_folder();
    let signal = folder.path().join("ready");
    if let Some(outcome) = run(
        Route::TwoHosts,
        &["no_spare_descriptor", signal.to_str().unwrap()],
    ) {
        outcome.assert_says(&["tagmq: rank 0", "ulimit -n"]);
    }
}

#[rstest]
#[case(Route::TwoHosts, "lost_chunk")]
#[case(Route::TwoHosts, "lost_with_any_source")]
#[case(Route::TwoHostsUcx, "lost_with_any_source")]
fn what_a_reset_loses_is_an_error_that_names_the_peer(#[case] route: Route, #[case] case: &str) {
    let folder = scratch_folder();
    let signal = folder.path().join("sent");
    if require(succeeds(["nft", "--version"]), "nftables")
        && let Some(outcome) = run(route, &[case, signal.to_str().unwrap()])
    {
        outcome.assert_says(&["tagmq: rank 0", "rank 1", "host2"]);
    }
}

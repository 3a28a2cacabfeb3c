//! A live rank is not declared lost when probes of it fail.

use std::path::PathBuf;
use std::sync::LazyLock;

use rstest::rstest;
use tagmq_mpi_tests::{Job, Route, compile, require, succeeds};

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| compile("network_faults", &[]));

fn assert_no_error(job: Job, case: &str) {
    let job = job.set("connect_timeout", "1");
    let outcome = job.start_program(&*PROGRAM, &[case]).finish();
    outcome.assert_says(&["no error"]);
    outcome.assert_never_says("has not answered");
}

#[rstest]
fn a_slow_link_that_takes_no_new_connection_loses_nobody(
    #[values(Route::TwoHosts, Route::TwoHostsUcx)] route: Route,
) {
    if require(succeeds(["nft", "--version"]), "nftables")
        && let Some(job) = Job::on(route)
    {
        assert_no_error(job, "congested");
    }
}

#[test]
fn probes_do_not_fill_a_stopped_ranks_port_in_a_range() {
    if let Some(job) = Job::on(Route::TwoHosts) {
        let job = job.before_each_rank(
            "echo 1 >/proc/sys/net/core/somaxconn; \
             export FI_TCP_PORT_LOW_RANGE=20000 FI_TCP_PORT_HIGH_RANGE=20100 \
                    FI_NET_PORT_LOW_RANGE=20000 FI_NET_PORT_HIGH_RANGE=20100",
        );
        assert_no_error(job, "stopped");
    }
}

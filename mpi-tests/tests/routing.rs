//! Ranks that do not all have the same transports.

use rstest::rstest;
use tagmq_mpi_tests::{Job, Route, compile};

/// Even ranks are allowed the first list, and odd ranks the second.
fn with_transports(job: Job, even: &str, odd: &str) -> Job {
    job.before_each_rank(&format!(
        "export OMPI_MCA_mtl_tagmq_transports=$([ $((RANK % 2)) = 0 ] && echo {even} || echo {odd})"
    ))
}

#[rstest]
#[case::one_in_common("shm,ofi,ucx", "shm,ucx")]
#[case::opposite_orders("shm,ofi,ucx", "ucx,ofi,shm")]
fn hosts_agree_on_a_transport_that_both_have(#[case] host1: &str, #[case] host2: &str) {
    let Some(job) = Job::on(Route::TwoHostsUcx) else {
        return;
    };
    let job = with_transports(job.ranks(4), host1, host2).mca("mpi_yield_when_idle", "1");
    job.run(&["ring", "wildcard_order"]).assert_passed_quietly();
}

#[rstest]
#[case::different_networks("shm,ofi", "shm,ucx")]
#[case::no_network("shm", "shm")]
fn hosts_with_no_common_transport_are_named(#[case] host1: &str, #[case] host2: &str) {
    let Some(job) = Job::on(Route::TwoHostsUcx) else {
        return;
    };
    let outcome = with_transports(job, host1, host2).limit(20).run(&["ring"]);
    outcome
        .assert_stopped()
        .assert_says(&["rank 0", "rank 1", "host1", "host2", "transports"]);
}

/// With no provider, libfabric is as good as absent.
#[test]
fn hosts_with_different_libraries_use_one_that_they_share() {
    let Some(job) = Job::on(Route::TwoHostsUcx) else {
        return;
    };
    let job = job.ranks(4).set("transports", "auto").set("verbose", "1");
    let job = job.before_each_rank("[ $((RANK % 2)) = 0 ] || export FI_PROVIDER=none");
    let outcome = job.run(&["ring", "wildcard_order", "send_modes"]);
    assert_eq!(outcome.assert_passed().lines_with(&["reached by ucx"]), 8);
}

#[test]
fn a_job_on_one_host_spawns_onto_another() {
    let Some(job) = Job::on(Route::TwoHosts) else {
        return;
    };
    let program = compile("spawn_elsewhere", &[]);
    let outcome = job.ranks(1).start_program(program, &["host2:2"]).finish();
    outcome.assert_succeeded().assert_says(&["all 3 ranks met"]);
    outcome.assert_never_says("tagmq:");
}

#[test]
fn local_ranks_with_no_common_transport_are_named() {
    let Some(job) = Job::on(Route::Ucx) else {
        return;
    };
    let outcome = with_transports(job, "shm", "ucx").limit(20).run(&["ring"]);
    outcome
        .assert_stopped()
        .assert_says(&["rank 0", "rank 1", "transports"]);
}

#[rstest]
#[case::word_for_a_number("close_timeout", "soon", "seconds")]
#[case::unknown_transport("transports", "shm,myrinet", "psm2")]
fn a_bad_setting_stops_the_job(#[case] name: &str, #[case] value: &str, #[case] accepts: &str) {
    // Set behind the launcher's back, as a site's file of variables would do.
    let job = Job::local().before_each_rank(&format!("export OMPI_MCA_mtl_tagmq_{name}={value}"));
    job.run(&["ring"])
        .assert_stopped()
        .assert_says(&[name, value, accepts]);
}

#[test]
fn a_child_on_its_parents_host_opens_no_network() {
    let job = Job::local().set("verbose", "2");
    let outcome = job.run(&["children=1", "spawn"]);
    outcome.assert_passed().assert_says(&["opened shm"]);
    outcome.assert_never_says("opened ofi");
    outcome.assert_never_says("opened ucx");
}

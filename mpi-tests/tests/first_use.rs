//! A remote rank's address is fetched on first use, unless it is the first on its host.

use rstest::rstest;
use tagmq_mpi_tests::{Job, Route, compile, compile_in_conda, has_conda, rig};

const FETCH: &str = "fetched its address";

fn crowd(route: Route) -> Option<Job> {
    Some(
        Job::on(route)?
            .ranks(8)
            .set("verbose", "2")
            .mca("mpi_yield_when_idle", "1"),
    )
}

/// Without a full exchange at the start, a fetch asks the other host's daemon.
#[rstest]
#[case::libfabric(Route::TwoHosts, "1")]
#[case::ucx(Route::TwoHostsUcx, "1")]
#[case::with_no_full_exchange(Route::TwoHosts, "0")]
fn only_ranks_that_talk_fetch_each_other(#[case] route: Route, #[case] collects: &str) {
    let Some(job) = crowd(route) else {
        return;
    };
    let job = job.mca("pmix_base_collect_data", collects);
    let outcome = job
        .start_program(compile("last_two_ranks", &[]), &[])
        .finish();
    outcome.assert_succeeded().assert_says(&["ranks met"]);
    assert_eq!(outcome.lines_with(&[FETCH]), 2, "{}", outcome.output());
}

#[test]
fn they_do_so_under_open_mpi_5() {
    let Some(job) = crowd(Route::TwoHosts).filter(|_| has_conda("ompi5")) else {
        return;
    };
    let job = job.around([rig("in-conda").into_os_string(), "ompi5".into()]);
    let program = compile_in_conda("ompi5", "last_two_ranks");
    let outcome = job.start_program(program, &[]).finish();
    outcome.assert_succeeded().assert_says(&["ranks met"]);
    assert_eq!(outcome.lines_with(&[FETCH]), 2, "{}", outcome.output());
}

/// All must agree on who has our collectives, and each must know the others' first credit.
#[rstest]
#[case::no_collectives("collectives=0")]
#[case::less_memory("unexpected_limit=1M")]
#[case::another_network("transports=shm,ucx")]
fn a_rank_unlike_the_first_on_its_host_is_fetched_at_the_start(#[case] setting: &str) {
    let Some(job) = crowd(Route::TwoHostsUcx) else {
        return;
    };
    let job = job.ranks(4).set("transports", "shm,ofi,ucx");
    let job = job.before_each_rank(&format!(
        "[ $RANK != 3 ] || export OMPI_MCA_mtl_tagmq_{setting}"
    ));
    let outcome = job.run(&["all_to_all", "collectives"]);
    assert_eq!(
        outcome.assert_passed().lines_with(&[FETCH]),
        2,
        "{}",
        outcome.output()
    );
}

/// The first rank on its host waits for its card before the fence, and must not wait for ever.
#[test]
fn a_rank_that_runs_another_layer_stops_the_job() {
    let Some(job) = Job::on(Route::TwoHosts) else {
        return;
    };
    let job = job.ranks(4).limit(30);
    let job = job.before_each_rank("[ $RANK != 3 ] || export OMPI_MCA_pml=ob1");
    job.run(&["ring"])
        .assert_stopped()
        .assert_says(&["rank 3", "not running tagmq"]);
}

/// Open MPI 5 asks the other host's daemon for each address.
#[test]
fn a_daemon_that_is_stopped_holds_up_only_the_first_contact() {
    let Some(job) = Job::on(Route::TwoHosts).filter(|_| has_conda("ompi5")) else {
        return;
    };
    let job = job.around([rig("in-conda").into_os_string(), "ompi5".into()]);
    let job = job.ranks(4).mca("mpi_yield_when_idle", "1").limit(30);
    let program = compile_in_conda("ompi5", "stopped_daemon");
    let outcome = job.start_program(program, &[]).finish();
    outcome
        .assert_succeeded()
        .assert_says(&["the late message came"]);
}

//! Dead and stopped peers, killed jobs, and programs that leave MPI alone.

use std::fs;

use rstest::rstest;
use tagmq_mpi_tests::{Job, Route, may_unshare};

#[rstest]
#[case::shm(Route::Shm)]
#[case::ofi(Route::Ofi("net"))]
#[case::ucx(Route::Ucx)]
fn a_dead_peer_gives_errors(#[case] route: Route) {
    let Some(job) = Job::on(route) else { return };
    let outcome = job
        .ranks(3)
        .options(["--enable-recovery"])
        .limit(20)
        .run(&["killed_peer"]);
    outcome
        .assert_succeeded()
        .assert_never_says("panicked")
        .assert_says(&["the survivors talked"])
        .assert_says(&["tagmq: rank 0", "rank 2", "fail"]);
}

/// On shm, for longer than a dead peer may go unnoticed.
#[rstest]
#[case::shm(Route::Shm, "seconds=5.5")]
#[case::ofi(Route::Ofi("net"), "seconds=2")]
fn a_stopped_peer_is_not_declared_dead(#[case] route: Route, #[case] pause: &str) {
    let Some(job) = Job::on(route) else { return };
    let job = job.set("connect_timeout", "1");
    job.run(&[pause, "ring", "stopped_peer"])
        .assert_passed_quietly();
}

#[rstest]
#[case::shm(Route::Shm, 0.5)]
#[case::shm_at_once(Route::Shm, 0.0)]
#[case::psm2(Route::Psm2, 0.5)]
#[case::psm(Route::Psm, 0.5)]
#[case::ofi(Route::Ofi("net"), 0.5)]
#[case::ucx(Route::Ucx, 0.5)]
fn closing_is_forced_when_a_peer_has_stopped(#[case] route: Route, #[case] timeout: f64) {
    let Some(job) = Job::on(route) else { return };
    let job = job
        .set("close_timeout", &timeout.to_string())
        .mca("async_mpi_finalize", "1");
    let outcome = job.limit(20).run(&["finalize_with_a_stopped_peer"]);
    let forced = format!("forced after {timeout}");
    outcome.assert_passed().assert_says(&[&forced, "rank 1"]);
    let seconds = outcome.figure("seconds to finalize");
    assert!(seconds >= timeout, "{outcome}");
}

#[test]
fn a_killed_job_leaves_no_file() {
    if !may_unshare() {
        return;
    }
    let job = Job::local()
        .ranks(4)
        .private_dev_shm("64M")
        .mca("btl", "self");
    let mut job = job.start(&["wait_to_be_killed"]);
    let process = job.wait_for("waiting").figure("process");
    // An open folder outlives the namespace's processes.
    let dev_shm = fs::File::open(format!("/proc/{process}/root/dev/shm")).unwrap();
    let maps = fs::read_to_string(format!("/proc/{process}/maps")).unwrap();
    job.kill();
    let held = format!(
        "/proc/self/fd/{}",
        std::os::fd::AsRawFd::as_raw_fd(&dev_shm)
    );
    let left: Vec<_> = fs::read_dir(held).unwrap().collect();
    assert!(left.is_empty(), "{left:?}");
    // Nor is the memory a file anywhere else. Those with "pmix" are the launcher's.
    let is_shared = |line: &&str| line.contains(" rw-s ") && !line.contains("pmix");
    let shared: Vec<_> = maps.lines().filter(is_shared).collect();
    let is_nameless = |line: &&str| line.ends_with("(deleted)");
    assert!(
        !shared.is_empty() && shared.iter().all(is_nameless),
        "{shared:#?}"
    );
}

#[rstest]
#[case::shm(Route::Shm)]
#[case::psm2(Route::Psm2)]
#[case::ucx(Route::Ucx)]
#[case::two_hosts(Route::TwoHosts)]
fn data_moves_while_the_program_computes(#[case] route: Route) {
    let Some(job) = Job::on(route) else { return };
    let job = job.set("progress_thread", "1");
    job.run(&["data_moves_outside_mpi"]).assert_passed_quietly();
}

#[test]
fn the_progress_thread_keeps_to_itself() {
    let job = Job::local().set("progress_thread", "1");
    job.run(&["progress_thread_keeps_to_itself"])
        .assert_passed_quietly();
}

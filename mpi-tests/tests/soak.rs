//! The soak. `SOAK_SECONDS` and `SOAK_SEED` lengthen and vary it.

use std::env;

use rstest::rstest;
use tagmq_mpi_tests::{Job, Route};

#[rstest]
#[case::shm(Route::Shm, 2, 0)]
#[case::shm_threads(Route::Shm, 3, 2)]
#[case::psm2(Route::Psm2, 2, 2)]
#[case::psm(Route::Psm, 2, 0)]
#[case::ucx(Route::Ucx, 2, 0)]
#[case::two_hosts(Route::TwoHosts, 4, 2)]
fn soak(#[case] route: Route, #[case] ranks: usize, #[case] threads: usize) {
    let Some(job) = Job::on(route) else { return };
    run(job.ranks(ranks), threads);
}

#[test]
fn soak_short_of_credit_with_the_progress_thread() {
    run(
        Job::local()
            .set("unexpected_limit", "64K")
            .set("progress_thread", "1"),
        0,
    );
}

#[test]
fn soak_with_waits_that_sleep_at_once() {
    run(Job::local().ranks(3).set("wait", "sleep"), 0);
}

#[test]
fn soak_without_cross_process_copies() {
    run(Job::local().set("single_copy", "off"), 0);
}

fn run(job: Job, threads: usize) {
    let number = |name| env::var(name).map_or(1, |text| text.parse::<u64>().expect(name));
    let (seconds, seed) = (number("SOAK_SECONDS"), number("SOAK_SEED"));
    let words = format!("soak seconds={seconds} seed={seed} threads={threads}");
    let job = job.limit(seconds + 60);
    let outcome = job.run(&words.split(' ').collect::<Vec<_>>());
    outcome.assert_passed().assert_says(&["checked"]);
    assert!(outcome.stderr.is_empty(), "{outcome}");
    print!("{}", outcome.stdout);
}

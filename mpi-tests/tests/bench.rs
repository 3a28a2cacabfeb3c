//! `tagmq bench` as a site's acceptance test.

use tagmq_mpi_tests::{Job, Outcome, Route, compile_preload, tagmq};

fn bench(job: Job, options: &[&str]) -> Outcome {
    let words = [tagmq().into_os_string(), "bench".into()];
    let words = words.into_iter().chain(options.iter().map(Into::into));
    job.limit(300).start_command(words).finish()
}

#[test]
fn one_damaged_bit_fails_it() {
    let Some(job) = Job::on(Route::Ofi("net")) else {
        return;
    };
    let damage = compile_preload("damage");
    let job = job.env("LD_PRELOAD", &*damage);
    let outcome = bench(job, &[]);
    outcome
        .assert_says(&["FAILED", "rank 1 received wrong data", "byte", "should be"])
        .assert_never_says("PASSED");
    assert_eq!(outcome.status.unwrap().code(), Some(3), "{outcome}");
}

#[test]
fn it_passes_across_two_hosts_and_names_the_route() {
    let Some(job) = Job::on(Route::TwoHosts) else {
        return;
    };
    let outcome = bench(job, &["--host", "host1,host2"]);
    outcome
        .assert_succeeded()
        .assert_says(&["Route: ofi/", "between host1 and host2"])
        .assert_says(&["default (ob1)"]);
    let verdict = outcome.stdout.lines().last().unwrap();
    assert!(verdict.starts_with("PASSED"), "{outcome}");
    outcome.assert_never_says("tagmq: ");
}

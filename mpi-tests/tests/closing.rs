//! Closing under the default `close_timeout`, which tells a busy peer from a stopped one.

use tagmq_mpi_tests::{Job, Route};

/// The jobs spend their time asleep, so they share their six seconds.
#[test]
fn closing_waits_for_a_busy_peer_and_gives_up_a_stopped_one() {
    let start = |route, words: &[&str]| {
        let job = Job::on(route)?.mca("async_mpi_finalize", "1");
        Some(job.mca("mpi_yield_when_idle", "1").start(words))
    };
    let long = ["finalize_with_a_busy_peer"];
    // These sends finish at once, but a network still holds their bytes.
    let short = ["messages=700", "bytes=1000", "finalize_with_a_busy_peer"];
    let stopped = start(Route::Shm, &["finalize_with_a_stopped_peer"]);
    let busy = [
        start(Route::Shm, &long),
        start(Route::Ofi("net"), &long),
        start(Route::Ofi("net"), &short),
        start(Route::Ucx, &short),
    ];
    for job in busy.into_iter().flatten() {
        job.finish().assert_passed_quietly();
    }
    let outcome = stopped.unwrap().finish();
    let said = ["rank 0", "forced", "rank 1", "messages were dropped"];
    outcome.assert_passed().assert_says(&said);
}

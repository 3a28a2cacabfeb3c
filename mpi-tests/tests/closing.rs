//! Closing under the default `close_timeout`, which waits for undelivered data and no longer.

use tagmq_mpi_tests::{Job, Route};

/// The jobs spend their time asleep, so they share their eight seconds.
#[test]
fn closing_loses_nothing_for_a_busy_or_stopped_peer() {
    let start = |route, words: &[&[&str]]| {
        let job = Job::on(route)?.mca("async_mpi_finalize", "1");
        Some(job.mca("mpi_yield_when_idle", "1").start(&words.concat()))
    };
    let (busy, stopped) = (
        &["finalize_with_a_busy_peer"],
        &["finalize_with_a_paused_peer"],
    );
    // These sends finish at once, but a network still holds their bytes.
    let short = &["messages=700", "bytes=1000"];
    // A stopped peer's host takes these, so only its acknowledgement is missing.
    let few = &["lull=1", "messages=7", "bytes=1000"];
    let networks = [Route::Ofi("net"), Route::Ucx];
    let unacknowledged = networks.map(|route| start(route, &[few, stopped]));
    let quiet = [
        start(Route::Shm, &[busy]),
        start(Route::Shm, &[stopped]),
        start(Route::Shm, &[few, stopped]),
        start(Route::Ofi("net"), &[busy]),
        start(Route::Ofi("net"), &[short, stopped]),
        start(Route::Ucx, &[short, stopped]),
    ];
    for job in quiet.into_iter().flatten() {
        job.finish().assert_passed_quietly();
    }
    for job in unacknowledged.into_iter().flatten() {
        let outcome = job.finish();
        outcome.assert_passed().assert_never_says("dropped");
        outcome.assert_says(&["rank 0", "forced", "rank 1"]);
    }
}

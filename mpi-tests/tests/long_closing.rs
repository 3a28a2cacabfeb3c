//! A close that has to wait for over a minute.

use tagmq_mpi_tests::Job;

#[test]
fn a_rank_says_once_whom_it_has_waited_a_minute_for() {
    let job = Job::local().mca("async_mpi_finalize", "1").limit(110);
    let outcome = job.run(&["seconds=63", "finalize_with_a_busy_peer"]);
    outcome.assert_passed().assert_never_says("forced");
    let said = ["rank 0", "waited a minute for rank 1"];
    assert_eq!(outcome.lines_with(&said), 1, "{outcome}");
}

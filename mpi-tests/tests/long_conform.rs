//! The cases of `rigs/conform` that move gigabytes.

use rstest::rstest;
use tagmq_mpi_tests::{Job, Route};

#[rstest]
#[case::shm(Route::Shm, "flood_stays_bounded over_4_gib")]
#[case::psm2(Route::Psm2, "over_4_gib")]
fn conforms(#[case] route: Route, #[case] cases: &str) {
    let Some(job) = Job::on(route) else { return };
    job.assert_conforms_in(cases);
}

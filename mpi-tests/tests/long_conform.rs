//! The cases of `rigs/conform` that move gigabytes, and its runs under rarer settings.

use rstest::rstest;
use tagmq_mpi_tests::{HEAVY, Job, Route, in_conda};

#[rstest]
#[case::shm(Route::Shm, "flood_stays_bounded over_4_gib")]
#[case::psm2(Route::Psm2, "over_4_gib")]
fn conforms(#[case] route: Route, #[case] cases: &str) {
    let Some(job) = Job::on(route) else { return };
    job.assert_conforms_in(cases);
}

#[rstest]
fn conforms_through_pml_cm_under(#[values("ompi4", "ompi5")] name: &str) {
    let Some(job) = in_conda(name) else { return };
    let job = job.set("shortcut", "0");
    job.assert_conforms(HEAVY);
}

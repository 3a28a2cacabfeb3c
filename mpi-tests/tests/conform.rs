//! The one conformance suite, `rigs/conform`, on every transport.

use rstest::rstest;
use tagmq_mpi_tests::{HEAVY, Job, Route};

#[rstest]
#[case::shm(Route::Shm, 2)]
#[case::shm_oversubscribed(Route::Shm, 5)]
#[case::psm2(Route::Psm2, 2)]
#[case::psm(Route::Psm, 2)]
#[case::ofi_net(Route::Ofi("net"), 2)]
#[case::ofi_tcp(Route::Ofi("tcp"), 2)]
#[case::ofi_udp(Route::Ofi("udp"), 2)]
#[case::ucx(Route::Ucx, 2)]
#[case::two_hosts(Route::TwoHosts, 4)]
fn conforms(#[case] route: Route, #[case] ranks: usize) {
    let Some(job) = Job::on(route) else { return };
    job.ranks(ranks).assert_conforms(HEAVY);
}

#[rstest]
#[case::single_copy("single_copy", "on")]
#[case::two_copies("single_copy", "off")]
#[case::through_pml_cm("shortcut", "0")]
fn conforms_with(#[case] setting: &str, #[case] value: &str) {
    let job = Job::local().set(setting, value);
    job.assert_conforms(HEAVY);
}

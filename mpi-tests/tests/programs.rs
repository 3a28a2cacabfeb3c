//! What unchanged MPI programs do.

use rstest::rstest;
use tagmq_mpi_tests::{Job, Route};

const POINT_TO_POINT: &[&str] = &[
    "send_modes",
    "persistent_requests",
    "receive_cancel",
    "probes",
    "self_send_completes_its_receive",
    "wildcard_order",
    "wanted_message_behind_a_flood",
    "layouts",
    "layouts_on_every_send_path",
    "scattered_truncation",
];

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
#[case::two_hosts_ucx(Route::TwoHostsUcx, 4)]
fn point_to_point(#[case] route: Route, #[case] ranks: usize) {
    let Some(job) = Job::on(route) else { return };
    job.ranks(ranks).run(POINT_TO_POINT).assert_passed_quietly();
}

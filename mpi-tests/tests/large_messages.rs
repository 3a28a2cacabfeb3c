//! Large messages on the real fabric libraries, whose payload is offered before its match.

use std::path::PathBuf;
use std::sync::LazyLock;

use rstest::rstest;
use tagmq_mpi_tests::{Job, Route, compile};

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| compile("large_messages", &[]));

#[rstest]
#[case::psm2(Route::Psm2)]
#[case::ucx(Route::Ucx)]
#[case::read_through_rxm(Route::Ofi("tcp"))]
#[case::waiting_for_slots(Route::Ofi("net"))]
fn however_it_is_matched_or_left(#[case] route: Route) {
    if let Some(job) = Job::on(route) {
        let job = job.set("warn_unreceived", "0");
        let outcome = job.start_program(&*PROGRAM, &[]).finish();
        outcome.assert_succeeded().assert_says(&["rank 0 is done"]);
        assert_eq!(outcome.lines_with(&[]), 2, "{outcome}");
    }
}

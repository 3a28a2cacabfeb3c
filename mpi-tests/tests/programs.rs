//! What unchanged MPI programs do.

use rstest::rstest;
use tagmq_mpi_tests::{Job, Route, ranks_program, require, succeeds, tagmq};

const POINT_TO_POINT: &[&str] = &[
    "send_modes",
    "persistent_requests",
    "receive_cancel",
    "freed_receives_still_land",
    "probes",
    "self_send_completes_its_receive",
    "wildcard_order",
    "wanted_message_behind_a_flood",
    "layouts",
    "layouts_on_every_send_path",
    "scattered_truncation",
    "random_datatypes",
    "unmatched_sends_are_withdrawn",
    "matched_sends_are_delivered",
    "buffered_sends_restart",
];

const COLLECTIVE: &[&str] = &[
    "collectives",
    "nonblocking_collectives",
    "intercommunicators",
    "renumbered_ranks",
    "many_communicators",
    "nonblocking_duplicate",
    "communicator_freed_with_requests_pending",
];

const LIFE_CYCLE: &[&str] = &[
    "fork_with_messages_in_flight",
    "messages_from_inside_finalize",
];

#[rstest]
#[case::shm(Route::Shm, 2)]
#[case::shm_oversubscribed(Route::Shm, 5)]
#[case::psm2(Route::Psm2, 2)]
#[case::psm(Route::Psm, 2)]
#[case::ofi_net(Route::Ofi("net"), 2)]
#[case::ucx(Route::Ucx, 2)]
#[case::two_hosts(Route::TwoHosts, 4)]
#[case::two_hosts_ucx(Route::TwoHostsUcx, 4)]
fn every_kind_of_call(#[case] route: Route, #[case] ranks: usize) {
    let Some(job) = Job::on(route) else { return };
    // Open MPI cannot tell that the two test hosts share their processors.
    let job = job.ranks(ranks).mca("mpi_yield_when_idle", "1");
    let cases = [POINT_TO_POINT, COLLECTIVE, LIFE_CYCLE].concat();
    job.run(&cases).assert_passed_quietly();
}

#[rstest]
#[case::nothing_held("unexpected_limit", "0")]
#[case::little_held("unexpected_limit", "10K")]
#[case::single_copy("single_copy", "on")]
#[case::two_copies("single_copy", "off")]
#[case::progress_thread("progress_thread", "1")]
#[case::through_pml_cm("shortcut", "0")]
fn every_kind_of_call_with(#[case] setting: &str, #[case] value: &str) {
    let job = Job::local().set(setting, value);
    let cases = [POINT_TO_POINT, COLLECTIVE, LIFE_CYCLE].concat();
    job.run(&cases).assert_passed_quietly();
}

#[rstest]
#[case::shm(Route::Shm)]
#[case::psm2(Route::Psm2)]
#[case::psm(Route::Psm)]
#[case::ucx(Route::Ucx)]
#[case::two_hosts(Route::TwoHosts)]
fn threads(#[case] route: Route) {
    let Some(job) = Job::on(route) else { return };
    job.run(&[
        "threads=1",
        "threads_share_a_stream",
        "nonblocking_collectives",
    ])
    .assert_passed_quietly();
}

#[test]
fn persistent_buffered_sends_restart_under_monitoring() {
    let job = Job::local().mca("pml_monitoring_enable", "1");
    job.run(&["buffered_sends_restart"]).assert_passed_quietly();
}

#[test]
fn open_mpis_monitoring_sees_every_message() {
    let job = Job::local().each_rank_inside(["env", "OMPI_MCA_pml=cm,monitoring"]);
    let job = job
        .mca("pml_monitoring_enable", "2")
        .mca("pml_monitoring_enable_output", "1");
    let outcome = job.run(&["ring"]);
    outcome
        .assert_passed()
        .assert_says(&["E\t0\t1\t493054 bytes\t7 msgs sent"]);
}

/// With no credit, every send waits for the other thread's receive.
#[test]
fn one_thread_finishes_the_requests_of_another() {
    let job = Job::local().ranks(1).options(["--bind-to", "none"]);
    job.set("unexpected_limit", "0")
        .run(&["threads=1", "another_thread_finishes_requests"])
        .assert_passed_quietly();
}

#[rstest]
#[case::shm(Route::Shm)]
#[case::two_hosts(Route::TwoHosts)]
fn windows_and_files(#[case] route: Route) {
    let Some(job) = Job::on(route) else { return };
    job.run(&["windows", "files"]).assert_passed_quietly();
}

/// coll/adapt posts sends and receives from inside completion callbacks.
#[test]
fn collectives_that_post_from_callbacks() {
    let job = Job::local().ranks(3).mca("coll_adapt_priority", "100");
    job.run(&["collectives", "nonblocking_collectives"])
        .assert_passed_quietly();
}

/// Messages then arrive before their communicator exists, and peers leave without warning.
#[test]
fn without_the_fences_of_init_and_finalize() {
    let job = Job::local()
        .ranks(4)
        .mca("async_mpi_init", "1")
        .mca("async_mpi_finalize", "1");
    job.run(&["ring"]).assert_passed_quietly();
}

#[test]
fn thousands_of_communicators() {
    let outcome = Job::local().run(&["communicators=5000", "many_communicators"]);
    outcome.assert_passed_quietly();
}

#[test]
fn a_reused_context_starts_empty() {
    Job::local()
        .run(&["reused_context_starts_empty"])
        .assert_passed();
}

#[test]
fn pending_receives_do_not_delay_finalize() {
    let job = Job::local().set("close_timeout", "600");
    job.run(&["finalize_with_receives_pending"])
        .assert_passed_quietly();
}

#[rstest]
#[case::nothing("0", 0.0)]
#[case::a_little("1M", 1024.0)]
fn unmatched_payload_stays_within_the_limit(#[case] limit: &str, #[case] kib: f64) {
    // 20,000 envelopes are kept whatever the limit. Their payload is 80 MB.
    const ENVELOPES_KIB: f64 = 8000.0;
    let job = Job::local().ranks(3).set("unexpected_limit", limit);
    let outcome = job.run(&["flood_stays_within_the_limit"]);
    assert!(
        outcome.assert_passed().figure("KiB held") < kib + ENVELOPES_KIB,
        "{outcome}"
    );
}

/// Open MPI 4.1.4 cannot start one brood on two hosts, on its own layer either.
#[rstest]
#[case::shm(Route::Shm, "children=2")]
#[case::ucx(Route::Ucx, "children=2")]
#[case::two_hosts(Route::TwoHosts, "children=1")]
fn spawn_and_connect(#[case] route: Route, #[case] children: &str) {
    let Some(job) = Job::on(route) else { return };
    // Longer than the job's limit: children must not wait for parents that run on.
    let job = job
        .set("close_timeout", "600")
        .mca("mpi_yield_when_idle", "1");
    job.run(&[children, "spawn", "connect_within_the_job"])
        .assert_passed_quietly();
}

/// Their job keys differ.
#[test]
fn two_launches_connect() {
    if !require(
        succeeds(["which", "ompi-server"]),
        "Open MPI 4.1's ompi-server",
    ) {
        return;
    }
    let job = Job::local().mca("mpi_yield_when_idle", "1").limit(20);
    let mut server = job.start_command(["ompi-server", "--no-daemonize", "-r", "/dev/stdout"]);
    let address = server.wait_for("\n").stdout;
    let job = job.options(["--ompi-server", address.trim()]);
    let port = format!("port={}/port", server.folder().display());
    let jobs =
        ["accept_another_job", "connect_to_another_job"].map(|case| job.start(&[&port, case]));
    for job in jobs {
        job.finish().assert_passed_quietly();
    }
}

#[test]
fn a_singleton_runs_with_the_variables_of_tagmq_env() {
    let script = r#"eval "$("$0" env)" && exec "$@""#;
    let shell = [
        "sh".into(),
        "-c".into(),
        script.into(),
        tagmq(),
        ranks_program(),
    ];
    // Only tagmq can withdraw a send, so this also shows that it was loaded.
    let cases = [
        "send_modes",
        "layouts",
        "unmatched_sends_are_withdrawn",
        "spawn",
    ];
    let words = shell.into_iter().chain(cases.map(Into::into));
    Job::local()
        .start_command(words)
        .finish()
        .assert_passed_quietly();
}

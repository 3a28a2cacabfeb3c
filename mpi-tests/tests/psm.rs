//! What a user of Omni-Path or True Scale sees when a job starts and ends.

use std::fs;
use std::io::{Write, stderr};
use std::path::Path;
use std::process::Command;

use rstest::rstest;
use tagmq_mpi_tests::{
    Job, Route, compile, may_unshare, ranks_program, require, scratch_folder, succeeds,
};

#[derive(Clone, Copy)]
struct Library {
    route: Route,
    transport: &'static str,
    file: &'static str,
    package: &'static str,
    device_node: &'static str,
    devices_variable: &'static str,
}

const PSM2: Library = Library {
    route: Route::Psm2,
    transport: "psm2",
    file: "libpsm2.so.2",
    package: "libpsm2-2",
    device_node: "/dev/hfi1_0",
    devices_variable: "PSM2_DEVICES",
};

const PSM: Library = Library {
    route: Route::Psm,
    transport: "psm",
    file: "libpsm_infinipath.so.1",
    package: "libpsm-infinipath1",
    device_node: "/dev/ipath",
    devices_variable: "PSM_DEVICES",
};

/// Each of these jobs is killed, and its test fails, if it waits out a library's timeout.
fn assert_stops_at_once(job: Job, library: Library, parts: &[&str]) {
    let outcome = job.limit(5).run(&["ring"]);
    outcome
        .assert_stopped()
        .assert_says(&[&[library.transport], parts].concat());
}

#[rstest]
fn a_missing_adapter_stops_the_job(#[values(PSM2, PSM)] library: Library) {
    let Some(job) = Job::on(library.route) else {
        return;
    };
    // The rig sends the look-up to its own folder, so this also holds on a host with an adapter.
    let job = job.before_each_rank(&format!("rm -f $FAKE_FABRIC_ROOT{}", library.device_node));
    let parts = ["no adapter was found", "driver", "another transport"];
    assert_stops_at_once(job, library, &parts);
}

#[rstest]
fn a_missing_library_stops_the_job(#[values(PSM2, PSM)] library: Library) {
    let Some(job) = Job::on(library.route) else {
        return;
    };
    let linked = Command::new("ldd").arg(ranks_program()).output().unwrap();
    let is_linked = String::from_utf8_lossy(&linked.stdout).contains(library.file);
    if !require(!is_linked, "an Open MPI that can start without the library") {
        return;
    }
    let folder = scratch_folder();
    fs::write(folder.path().join(library.file), "").unwrap();
    let job = job.env("LD_LIBRARY_PATH", folder.path());
    let parts = [library.file, "could not be loaded", library.package];
    assert_stops_at_once(job, library, &parts);
}

#[rstest]
fn an_adapter_that_does_not_open_stops_the_job(#[values(PSM2, PSM)] library: Library) {
    let Some(job) = Job::on(library.route) else {
        return;
    };
    if Path::new(library.device_node).exists() {
        return writeln!(stderr(), "skipped: this host's adapter would open").unwrap();
    }
    let job = job.before_each_rank(&format!("unset {}", library.devices_variable));
    assert_stops_at_once(job, library, &["adapter", "port is active"]);
}

#[rstest]
fn a_unit_that_the_host_lacks_stops_the_job(#[values(PSM2, PSM)] library: Library) {
    let Some(job) = Job::on(library.route) else {
        return;
    };
    assert_stops_at_once(job.set("psm_unit", "7"), library, &["psm_unit is 7"]);
}

#[rstest]
fn the_process_is_left_as_found(#[values(PSM2, PSM)] library: Library) {
    let Some(job) = Job::on(library.route) else {
        return;
    };
    // A rank that mpirun has bound is one that the libraries would leave alone anyway.
    let job = job.options(["--bind-to", "none"]);
    job.assert_conforms_in("process_left_as_found");
}

#[rstest]
#[case::graceful("ring")]
#[case::forced("finalize_with_a_stopped_peer")]
fn a_job_leaves_no_file(#[case] case: &str, #[values(PSM2, PSM)] library: Library) {
    let Some(job) = Job::on(library.route).filter(|_| may_unshare()) else {
        return;
    };
    let job = job.private_dev_shm("64M").mca("btl", "self");
    let job = job.inside(["sh", "-c", "\"$@\" && echo left: $(ls /dev/shm).", "sh"]);
    let job = job.set("close_timeout", "0.5").limit(20);
    let outcome = job.mca("async_mpi_finalize", "1").run(&[case]);
    outcome.assert_passed().assert_says(&["left: ."]);
}

/// More local senders than the library's queues would hold at two ranks' windows.
#[rstest]
fn many_ranks_share_the_queues(#[values(PSM2, PSM)] library: Library) {
    let Some(job) = Job::on(library.route) else {
        return;
    };
    let job = job.ranks(5).mca("mpi_yield_when_idle", "1");
    job.run(&["ring", "wildcard_order"]).assert_passed_quietly();
}

/// The library would go on reading the buffer if the peer came back, so the send may not return.
#[test]
fn a_cut_transfer_ends_the_job_without_a_signal() {
    let can_cut = || may_unshare() && require(succeeds(["nft", "--version"]), "nftables");
    let Some(job) = Job::on(Route::Psm2).filter(|_| can_cut()) else {
        return;
    };
    let alone = [
        "unshare",
        "--net",
        "sh",
        "-c",
        "ip link set lo up && exec \"$@\"",
        "sh",
    ];
    let job = job.private_dev_shm("64M").inside(alone);
    let job = job.set("connect_timeout", "1").limit(40);
    let outcome = job
        .start_program(compile("cut_transfer", &[]), &[])
        .finish();
    outcome
        .assert_stopped()
        .assert_says(&["tagmq:", "will not give back a buffer"])
        .assert_never_says("the send returned");
    assert_eq!(outcome.status.unwrap().code(), Some(1), "{outcome}");
}

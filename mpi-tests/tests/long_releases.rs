//! The oldest releases that are served, from conda-forge, and 6.0, from Debian unstable.

use std::fs;
use std::sync::OnceLock;

use rstest::rstest;
use tagmq_mpi_tests::{Debian, HEAVY, Job, Outcome, Route, compile_in_conda, in_conda};

/// These lean on the layout of Open MPI's requests, datatypes and communicators.
const CASES: &[&str] = &[
    "layouts_on_every_send_path",
    "random_datatypes",
    "send_modes",
    "persistent_requests",
    "buffered_sends_restart",
    "collectives",
    "nonblocking_collectives",
    "intercommunicators",
    "nonblocking_duplicate",
];

#[rstest]
fn an_older_release_conforms(#[values("4.1.1", "5.0.0", "5.0.6")] version: &str) {
    let Some(job) = in_conda(version) else { return };
    // 5.0.0's btl/uct loads the system's UCX under any layer, and that takes several signals.
    let job = job.mca("btl", "^uct");
    job.assert_conforms(HEAVY);
    job.run(CASES).assert_passed().assert_never_says("tagmq:");
}

/// There it shares its serial number with a temporary one, whose end must not orphan its messages.
#[test]
fn an_intercommunicator_from_groups_has_its_own_context_under_5_0_6() {
    let Some(job) = in_conda("5.0.6") else { return };
    let program = compile_in_conda("5.0.6", "openmpi5");
    let running = (job.ranks(4)).start_program(program, &["intercommunicator_from_groups"]);
    running.finish().assert_passed().assert_never_says("tagmq:");
}

#[rstest]
fn open_mpi_6_conforms(#[values("1", "0")] shortcut: &str) {
    let Some(job) = under_6() else { return };
    let job = job.set("shortcut", shortcut);
    job.assert_conforms(HEAVY);
    job.run(CASES).assert_passed().assert_never_says("tagmq:");
}

#[rstest]
#[case::buffers("native", "attached_buffers")]
#[case::buffers_in_the_standard_abi("standard", "attached_buffers")]
#[case::large_counts("native", "large_counts")]
fn what_open_mpi_6_adds_works(#[case] program: &str, #[case] case: &str) {
    let Some(job) = under_6() else { return };
    let outcome = run(&job.limit(120), program, case);
    outcome.assert_succeeded().assert_says(&["case passed"]);
    outcome.assert_never_says("tagmq:");
}

#[rstest]
fn a_job_is_explained_under_open_mpi_6(#[values("native", "standard")] program: &str) {
    let Some(job) = under_6() else { return };
    run(
        &job.clone().set("on_deadlock", "abort"),
        program,
        "deadlock",
    )
    .assert_stopped()
    .assert_says(&["MPI_Recv", "tag 7"]);
    let report = sid().unwrap().file(format!("{program}.json"));
    _ = fs::remove_file(&report);
    let job = job.set("report", report.to_str().unwrap());
    run(&job, program, "attached_buffers").assert_succeeded();
    let report: serde_json::Value = serde_json::from_slice(&fs::read(report).unwrap()).unwrap();
    assert_eq!(report["ranks"].as_array().map(Vec::len), Some(2));
}

fn under_6() -> Option<Job> {
    sid()?.job(Route::Shm)
}

fn run(job: &Job, program: &str, case: &str) -> Outcome {
    let program = sid().unwrap().file(program);
    job.start_program(program, &[case]).finish()
}

fn sid() -> Option<&'static Debian> {
    const BUILD: &str = "
        mpicc -g -I../../rigs $C/openmpi6.c -o native
        gcc -g -I../../rigs -I$(mpicc --showme:incdirs | cut -d ' ' -f 1)/standard_abi $C/openmpi6.c \
            -L$(mpicc --showme:libdirs | cut -d ' ' -f 1) -lmpi_abi -o standard";
    static SID: OnceLock<Option<Debian>> = OnceLock::new();
    SID.get_or_init(|| Debian::unstable(BUILD)).as_ref()
}

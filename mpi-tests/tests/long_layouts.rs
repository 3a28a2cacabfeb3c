//! One program under conda-forge's Open MPIs, which have no internal headers, and its refusals.

use std::path::PathBuf;
use std::sync::OnceLock;

use rstest::rstest;
use tagmq_mpi_tests::{
    HEAVY, Job, Outcome, compile_in_conda, compile_preload, has_conda, in_conda, rig, tagmq,
};

/// Their 4.1 was configured with CUDA, and with no stock MTL.
#[rstest]
fn conforms(#[values("ompi4", "ompi5")] name: &str) {
    let Some(job) = in_conda(name) else { return };
    job.assert_conforms(HEAVY);
}

/// These lean on the layout of Open MPI's requests and datatypes. Both series have one ABI.
#[rstest]
fn programs_built_for_debian_run(#[values("ompi4", "ompi5")] name: &str) {
    let Some(job) = in_conda(name) else { return };
    let datatypes = ["layouts_on_every_send_path", "random_datatypes"];
    let requests = [
        "send_modes",
        "persistent_requests",
        "buffered_sends_restart",
    ];
    let outcome = job.run(&[&datatypes[..], &requests].concat());
    outcome.assert_passed().assert_never_says("tagmq:");
}

#[rstest]
#[case::uneven_context_ids("uneven_context_ids", 2)]
#[case::intercommunicator_from_groups("intercommunicator_from_groups", 4)]
#[case::threads_in_a_session("threads_in_a_session", 2)]
#[case::threads_in_a_later_session("threads_in_a_later_session", 2)]
fn sessions_work(#[case] case: &str, #[case] ranks: usize) {
    let Some(job) = in_conda("ompi5") else { return };
    let outcome = run_openmpi5(&job.ranks(ranks), case);
    outcome.assert_passed().assert_never_says("tagmq:");
}

/// `long_gpu.rs` has the other cases.
#[test]
fn device_buffers_arrive() {
    if has_conda("ompi5") {
        let job = Job::local().around([rig("with-fake-gpu")]);
        job.assert_conforms_in("bottom vector persistent_buffered while_computing");
    }
}

/// As Python does. Open MPI's symbols are then not in the global scope.
#[test]
fn a_program_may_load_open_mpi_privately() {
    let Some(job) = in_conda("ompi5") else { return };
    let script = "import ctypes; mpi = ctypes.CDLL('libmpi.so.40'); mpi.MPI_Init(None, None); \
                  mpi.MPI_Finalize()";
    let job = job.set("verbose", "1");
    let outcome = job
        .start_program("/usr/bin/python3", &["-c", script])
        .finish();
    outcome
        .assert_succeeded()
        .assert_says(&["tagmq: rank 0", "shm"]);
}

#[rstest]
#[case::by_the_launcher(r#"exec "$0" run "$@""#)]
#[case::by_the_ranks(r#"eval "$("$0" env)"; exec mpirun "$@""#)]
fn fault_tolerance_is_refused(#[case] launcher: &str) {
    let Some(job) = in_conda("ompi5") else { return };
    let job = job.launcher(["sh".into(), "-ec".into(), launcher.into(), tagmq()]);
    let job = job.options(["--with-ft", "ulfm"]).limit(30);
    (job.run(&["send_modes"]).assert_stopped()).assert_says(&["tagmq:", "ULFM", "--with-ft"]);
}

/// Under a false version the classes have the wrong sizes, as they do in a debug build.
#[rstest]
#[case::unknown("4.1.0", "does not know the layout of Open MPI 4.1.0")]
#[case::unlike("5.0.7", "not those that tagmq knows")]
fn another_layout_is_declined(#[case] version: &str, #[case] complaint: &str) {
    let library = compile_preload("other_version");
    let preload = format!("LD_PRELOAD={}", library.display());
    let job = Job::local().env("CLAIMED_VERSION", version);
    let inside = |unset: &[&str]| {
        let job = job
            .clone()
            .each_rank_inside([&["env"], unset, &[&preload]].concat());
        job.run(&["send_modes"])
    };
    inside(&[])
        .assert_stopped()
        .assert_says(&[complaint, "MPICC"]);
    let unasked = inside(&["--unset=OMPI_MCA_pml", "--unset=OMPI_MCA_mtl"]);
    unasked.assert_passed().assert_says(&[complaint]);
}

fn run_openmpi5(job: &Job, case: &str) -> Outcome {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let program = PROGRAM.get_or_init(|| compile_in_conda("ompi5", "openmpi5"));
    job.start_program(program, &[case]).finish()
}

//! The life of requests and messages: the cases of `c/requests.c`.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;

use rstest::rstest;
use tagmq_mpi_tests::{Job, Outcome, rig};

#[rstest]
fn passes_quietly(
    #[values(
        "claimed_message_outlives_its_communicator",
        "error_field_is_left_alone"
    )]
    case: &str,
    #[values("1", "0")] shortcut: &str,
) {
    let outcome = run(&Job::local().set("shortcut", shortcut), case);
    assert_eq!(outcome.output(), "case passed\n", "{outcome}");
}

#[rstest]
fn a_closed_peer_fails_receives_and_probes(#[values("1", "0")] shortcut: &str) {
    let job = Job::local().set("shortcut", shortcut);
    let job = job.mca("async_mpi_finalize", "1");
    run(&job, "closed_peer_fails_receives").assert_says(&["tagmq: rank 0", "rank 1", "finalized"]);
}

#[test]
fn verbose_lines_say_which_rank_speaks_of_which() {
    let job = Job::local().ranks(3).set("verbose", "2");
    let outcome = run(&job, "error_field_is_left_alone");
    let is_signed = |line: &str| line.starts_with("tagmq: rank ");
    assert!(outcome.stderr.lines().all(is_signed), "{outcome}");
    for (speaker, peer) in [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)] {
        outcome.assert_says(&[&format!("tagmq: rank {speaker}: peer rank {peer}:"), "shm"]);
    }
}

#[track_caller]
fn run(job: &Job, case: &str) -> Outcome {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    let program = PROGRAM.get_or_init(|| compile("requests", &[]));
    let outcome = job.start_program(program, &[case]).finish();
    outcome.assert_succeeded().assert_says(&["case passed"]);
    outcome
}

/// Tests in other processes may be running the last copy, so it is replaced by a rename.
fn compile(name: &str, flags: &[&str]) -> PathBuf {
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(name);
    let draft = program.with_extension(std::process::id().to_string());
    let mut mpicc = Command::new("mpicc");
    mpicc
        .args(flags)
        .args(["-g", "-pthread", "-I"])
        .arg(rig(""));
    mpicc.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/c/requests.c"));
    assert!(mpicc.arg("-o").arg(&draft).status().unwrap().success());
    std::fs::rename(draft, &program).unwrap();
    program
}

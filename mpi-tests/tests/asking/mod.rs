//! Asks running jobs with `tagmq why` and `tagmq report`.
#![allow(dead_code, reason = "each file of tests uses a part")]

use std::fs;
use std::process::{Command, Output};

use tagmq_mpi_tests::{Job, Running, tagmq};

pub fn local(ranks: usize) -> Job {
    Job::local().ranks(ranks).options(["--bind-to", "none"])
}

/// The slow programs go on once this file exists.
pub fn let_go(job: &Running) {
    fs::write(job.folder().join("go"), "").unwrap();
}

/// The output of a job that tagmq ends. Debian's mpirun 4.1.4 may itself crash as it kills a rank
/// that is in `MPI_Finalize`, so only the ranks must not.
#[track_caller]
pub fn aborted(job: Running) -> String {
    let outcome = job.finish();
    assert!(!outcome.succeeded(), "{outcome}");
    outcome.assert_says(&["tagmq: Ending the job"]);
    outcome.assert_never_says("exited on signal").output()
}

pub fn figure(job: &mut Running, name: &str) -> String {
    job.wait_for("started").figure(name).to_string()
}

pub fn run(command: &str, arguments: &[&str]) -> Output {
    let mut program = Command::new(tagmq());
    program.arg(command).args(arguments).output().unwrap()
}

#[track_caller]
pub fn printed(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn answer(arguments: &[&str]) -> String {
    printed(run("why", arguments))
}

/// Waits for a job that is starting to reach the state that it then stays in. On the way, it may
/// be anything but deadlocked.
#[track_caller]
pub fn await_state(job: &mut Running, start: &str) -> String {
    let (pid, mut text) = (figure(job, "pid"), String::new());
    for _ in 0..30 {
        text = answer(&[&pid]);
        if text.starts_with(start) || text.starts_with("Deadlock") {
            break;
        }
    }
    assert!(text.starts_with(start), "expected {start:?}\n{text}");
    text
}

/// Asks once, of a job that has settled.
#[track_caller]
pub fn assert_state(job: &mut Running, start: &str) -> String {
    let text = answer(&[&figure(job, "pid")]);
    assert!(text.starts_with(start), "expected {start:?}\n{text}");
    text
}

pub fn source(path: &str) -> String {
    format!("{}/{path}", env!("CARGO_MANIFEST_DIR"))
}

/// Such as `why.c:21`, for the line of a source that is marked with `at: NAME`.
pub fn marked(path: &str, name: &str) -> String {
    let text = fs::read_to_string(source(path)).unwrap();
    let is_marked = |line: &str| {
        line.trim_end_matches(" */")
            .ends_with(&format!("at: {name}"))
    };
    let (line, file) = (text.lines().position(is_marked), path.rsplit('/').next());
    format!("{}:{}", file.unwrap(), line.unwrap() + 1)
}

/// A part that starts with `@` is a marked line of the source at `path`.
#[track_caller]
pub fn assert_line(text: &str, path: &str, parts: &[&str]) {
    let parts = Vec::from_iter(parts.iter().map(|part| match part.strip_prefix('@') {
        Some(name) => marked(path, name),
        None => part.to_string(),
    }));
    let has_all = |line: &str| parts.iter().all(|part| line.contains(part));
    assert!(text.lines().any(has_all), "expected {parts:?}\n{text}");
}

//! `tagmq run --check` tells each mistake once, with its lines, and is silent on correct programs.

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use rstest::rstest;
use tagmq_mpi_tests::{Job, Outcome, Route, compile, require, succeeds};

static PROGRAM: LazyLock<PathBuf> = LazyLock::new(|| compile("check", &[]));
const FOLDER: &str = env!("CARGO_MANIFEST_DIR");

/// The mistakes after which a job goes on, and part of what is said of each.
#[rustfmt::skip]
const SURVIVED: [(&str, &str); 15] = [
    ("doubles_as_ints", "receives it as MPI_INT"),
    ("fields_swapped", "sends MPI_INT as element 2"),
    ("probed_as_floats", "sends MPI_INT, but"),
    ("column_changed", "changes the buffer of a send"),
    ("columns_cross", "pending on the same memory"),
    ("exchange_in_one_buffer", "pending on the same memory"),
    ("ready_too_soon", "makes a ready send before"),
    ("other_operation", "gives MPI_Allreduce MPI_"),
    ("other_type", "gives MPI_Ibcast MPI_"),
    ("other_part", "rank 2 sends MPI_INT64_T in MPI_Gatherv, but rank 0 expects MPI_DOUBLE"),
    ("other_neighbour", "sends MPI_FLOAT in MPI_Neighbor_alltoall"),
    ("summand_changed", "changes the buffer of a send"),
    ("never_completed", "neither completed nor freed"),
    ("still_posted", "a receive still posted"),
    ("never_received", "never received"),
];

const CORRECT: [&str; 6] = [
    "like_types",
    "shared_arrays",
    "given_back_without_a_wait",
    "long_queue",
    "unlike_arguments",
    "open_mpis_own",
];

fn checked(job: Job, cases: &[&str]) -> Outcome {
    let job = job.ranks(3).options(["--check"]);
    job.start_program(&*PROGRAM, cases).finish()
}

#[track_caller]
fn assert_points_to(outcome: &Outcome, file: &str, case: &str) {
    let source = fs::read_to_string(format!("{FOLDER}/{file}")).unwrap();
    let marked = (1..).zip(source.lines());
    let marked = Vec::from_iter(marked.filter(|(_, line)| line.ends_with(&format!(" {case}"))));
    assert!(!marked.is_empty(), "no line is marked with {case}");
    for (number, _) in marked {
        let place = format!(" {}:{number} in ", file.rsplit('/').next().unwrap());
        assert!(
            outcome.stderr.contains(&place),
            "expected{place}\n{outcome}"
        );
    }
}

#[rstest]
#[case::shm(Route::Shm)]
#[case::two_hosts(Route::TwoHosts)]
fn each_mistake_is_told_once_however_often_it_is_made(#[case] route: Route) {
    let Some(job) = Job::on(route) else { return };
    let outcome = checked(job, SURVIVED.map(|(case, _)| [case; 2]).as_flattened());
    outcome.assert_stopped().assert_says(&["cases passed"]);
    for (case, words) in SURVIVED {
        outcome.assert_says(&["tagmq: Mistake: ", words]);
        assert_points_to(&outcome, "c/check.c", case);
    }
    let told = outcome.lines_with(&["Mistake: "]);
    assert_eq!(told, SURVIVED.len(), "{outcome}");
}

#[rstest]
#[case("too_short", "has room for 64 bytes, but is sent 72")]
#[case("other_length", "gives MPI_Bcast")]
#[case("other_root", "gives MPI_Bcast root")]
#[case("other_call", "calls MPI_Barrier")]
fn a_mistake_is_told_before_it_ends_the_job(#[case] case: &str, #[case] words: &str) {
    let outcome = checked(Job::local(), &[case]);
    outcome.assert_stopped();
    assert_eq!(outcome.lines_with(&["Mistake: ", words]), 1, "{outcome}");
    assert_points_to(&outcome, "c/check.c", case);
}

#[test]
fn reliance_on_buffering_ends_the_job_unless_strict_is_off() {
    let outcome = checked(Job::local(), &["relies_on_buffering"]);
    outcome.assert_stopped().assert_says(&["Deadlock"]);
    assert_points_to(&outcome, "c/check.c", "relies_on_buffering");
    let lenient = Job::local().set("strict", "0");
    let cases = [&CORRECT[..], &["relies_on_buffering"]].concat();
    checked(lenient, &cases).assert_passed_quietly();
}

#[rstest]
#[case::shm(Route::Shm)]
#[case::two_hosts(Route::TwoHosts)]
fn correct_programs_draw_no_word(#[case] route: Route) {
    if let Some(job) = Job::on(route) {
        checked(job, &CORRECT).assert_passed_quietly();
    }
}

#[test]
fn threads_draw_no_word() {
    checked(Job::local(), &["threads"]).assert_passed_quietly();
}

#[test]
fn a_script_is_shown_its_own_lines() {
    let has_mpi4py = succeeds(["/usr/bin/python3", "-c", "import mpi4py"]);
    if require(has_mpi4py, "Debian's python3-mpi4py") {
        let (job, script) = (Job::local().options(["--check"]), "python/mistake.py");
        let running = job.start_program("/usr/bin/python3", &[&format!("{FOLDER}/{script}")]);
        let outcome = running.finish();
        outcome.assert_stopped();
        assert_eq!(outcome.lines_with(&["Mistake: "]), 1, "{outcome}");
        assert_points_to(&outcome, script, "in_python");
    }
}

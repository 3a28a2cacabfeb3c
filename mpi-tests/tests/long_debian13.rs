//! Debian 13's Open MPI 5.0.7, in `rigs/in-debian13`, with the program that every other test uses.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

use rstest::rstest;
use tagmq_mpi_tests::{Job, Outcome, Route, is_root, require, rig, tagmq};

#[rstest]
fn conforms(#[values(Route::Shm, Route::TwoHosts)] route: Route) {
    let Some(job) = job(route) else { return };
    job.assert_conforms(&["flood_stays_bounded", "over_4_gib"]);
}

#[rstest]
fn sessions_work_across_hosts(
    #[values("uneven_context_ids", "threads_in_a_later_session")] case: &str,
) {
    let Some(job) = job(Route::TwoHostsUcx) else {
        return;
    };
    assert_passes(&job, case);
}

/// These lean on the layout of Open MPI's requests and datatypes. Both series have one ABI.
#[rstest]
#[case::datatypes(2, &["layouts_on_every_send_path", "random_datatypes"])]
#[case::requests(2, &["send_modes", "persistent_requests", "buffered_sends_restart"])]
#[case::threads(1, &["threads=1", "rounds=5000", "another_thread_finishes_requests"])]
fn programs_built_for_4_1_run(#[case] ranks: usize, #[case] cases: &[&str]) {
    let Some(job) = job(Route::Shm) else { return };
    let job = job.ranks(ranks).options(["--bind-to", "none"]);
    job.run(cases).assert_passed().assert_never_says("tagmq:");
}

#[rstest]
fn windows_and_files(
    #[values(Route::Shm, Route::TwoHosts)] route: Route,
    #[values("threads=0", "threads=1")] level: &str,
) {
    let Some(job) = job(route) else { return };
    let outcome = job.run(&[level, "windows", "files"]);
    outcome.assert_passed().assert_never_says("tagmq:");
}

#[rstest]
fn spawned_ranks_join_in(
    #[values("spawn", "listen_to_children")] case: &str,
    #[values(Route::Shm, Route::TwoHosts)] route: Route,
) {
    let Some(job) = job(route) else { return };
    match route {
        Route::Shm => assert_passes(&job, case),
        _ => assert_passes(&with_mended_launcher(job), case),
    }
}

#[test]
fn a_dead_peer_is_reported_as_a_failed_process() {
    let Some(job) = job(Route::Shm) else { return };
    run(
        &job.options(["--runtime-options", "recoverable"]),
        "dead_peer",
    )
    .assert_says(&["cases passed"]);
}

#[test]
fn an_unreachable_child_stops_the_job() {
    let Some(job) = job(Route::Shm) else { return };
    run(
        &job.ranks(1).set("transports", "shm").limit(20),
        "unreachable_child",
    )
    .assert_stopped()
    .assert_says(&["cannot reach", "no transport joins them"]);
}

fn job(route: Route) -> Option<Job> {
    let launcher = [built()?.join("tagmq").into(), OsString::from("run")];
    Some(Job::on(route)?.around(debian13()).launcher(launcher))
}

/// See `c/mend_launcher.c`.
fn with_mended_launcher(job: Job) -> Job {
    let library = repository().join("target/debian13/mend_launcher.so");
    let preload = format!("LD_PRELOAD={}", library.display());
    job.env("PRTE_MCA_prte_launch_agent", format!("env {preload} prted"))
        .inside(["env", &preload])
}

#[track_caller]
fn assert_passes(job: &Job, case: &str) {
    assert_clean(&run(job, case));
}

/// Open MPI 5's launcher has remarks of its own, now and then.
#[track_caller]
fn assert_clean(outcome: &Outcome) {
    outcome
        .assert_passed()
        .assert_never_says("tagmq:")
        .assert_never_says("PMIx components");
}

fn run(job: &Job, case: &str) -> Outcome {
    let program = repository().join("target/debian13/openmpi5");
    job.start_program(program, &[case]).finish()
}

/// Builds the cases once, and returns their folder. Debian 13 is a large download, so
/// only CI makes it unasked.
fn built() -> Option<&'static Path> {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    let exists = cache.is_some_and(|cache| cache.join("tagmq/debian13/.packages").exists());
    let possible = is_root() && (exists || env::var_os("CI").is_some());
    let build = || {
        let folder = repository().join("target/debian13");
        fs::create_dir_all(&folder).unwrap();
        fs::copy(tagmq(), folder.join("tagmq")).unwrap();
        let script = "cd target/debian13 && \
                      mpicc -Wall -Wextra -Werror -pthread ../../mpi-tests/c/openmpi5.c -o openmpi5 && \
                      gcc -Wall -Wextra -Werror -shared -fPIC $(pkg-config --cflags pmix) \
                          ../../mpi-tests/c/mend_launcher.c -o mend_launcher.so";
        assert_succeeds(debian13().into_iter().chain(words(["sh", "-c", script])));
        folder
    };
    require(possible, "root, and one run of `rigs/in-debian13 true`")
        .then(|| FOLDER.get_or_init(build).as_path())
}

/// The rig shares only the folder that it starts in, so the job's own is out of sight.
fn debian13() -> Vec<OsString> {
    let hidden = ["TMPDIR", "OMPI_MCA_btl_vader_backing_directory"];
    let unset = hidden.map(|name| format!("--unset={name}").into());
    let enter = [
        "--chdir".into(),
        repository().into(),
        rig("in-debian13").into(),
    ];
    words(["env"]).chain(unset).chain(enter).collect()
}

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn words<const N: usize>(words: [&str; N]) -> impl Iterator<Item = OsString> {
    words.map(OsString::from).into_iter()
}

fn assert_succeeds(command: impl IntoIterator<Item = OsString>) {
    let output = Command::new("env").args(command).output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
}

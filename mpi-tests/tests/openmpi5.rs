//! Open MPI 5, in `rigs/in-debian13`. One unoptimised build serves every test.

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
#[case::uneven_context_ids("uneven_context_ids", 2)]
#[case::intercommunicator_from_groups("intercommunicator_from_groups", 4)]
#[case::threads_in_a_session("threads_in_a_session", 2)]
#[case::threads_in_a_later_session("threads_in_a_later_session", 2)]
fn sessions_work(
    #[case] case: &str,
    #[case] ranks: usize,
    #[values(Route::Shm, Route::TwoHostsUcx)] route: Route,
) {
    let Some(job) = job(route) else { return };
    assert_passes(&job.ranks(ranks), case);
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

/// PMIx's fence hangs in some restarts, even in a program without MPI. Only that is tried again.
#[test]
fn mpi_starts_again_after_its_last_session() {
    let Some(job) = job(Route::TwoHostsUcx) else {
        return;
    };
    let outcome = (0..7)
        .map(|_| run(&job, "sessions_in_turn"))
        .find(|outcome| !outcome.stderr.contains("the restart hung"))
        .expect("every restart hung");
    assert_clean(&outcome);
}

#[rstest]
fn spawned_ranks_join_in(
    #[values("spawn", "listen_to_children")] case: &str,
    #[values(Route::Shm, Route::TwoHosts)] route: Route,
) {
    let Some(job) = job(route) else { return };
    assert_passes(&with_mended_launcher(job), case);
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

/// The shim's symbols are weak, so a missing one would show only as a crash when it is called.
#[test]
fn open_mpi_defines_all_that_the_plugin_uses() {
    let Some(folder) = built() else { return };
    let plugin = folder.join("plugin5/mca_mtl_tagmq.so");
    let script = r#"nm -Dj --defined-only $(ldd "$0" | grep -o '/[^ ]*') | cut -d@ -f1"#;
    let defined = output(
        debian13()
            .into_iter()
            .chain(words(["sh", "-c", script]))
            .chain([plugin.clone().into()]),
    );
    let used = output(words(["nm", "-Dju"]).chain([plugin.into()]));
    let (defined, used) = (
        String::from_utf8(defined).unwrap(),
        String::from_utf8(used).unwrap(),
    );
    // The others are the C library's and the compiler's.
    let is_open_mpi = |name: &&str| !name.contains('@') && !name.starts_with('_');
    assert!(used.contains("opal_progress"));
    for name in used.lines().filter(is_open_mpi) {
        assert!(
            defined.lines().any(|line| line == name),
            "nothing defines {name}"
        );
    }
}

#[rstest]
#[case::in_5("4.1", "plugin4", "5.0")]
#[case::in_4("5.0", "plugin5", "4.1")]
fn the_wrong_series_is_declined(
    #[case] built_for: &str,
    #[case] plugin: &str,
    #[case] loaded_by: &str,
) {
    let Some(folder) = built() else { return };
    let path = format!("{}:SYS_DEFAULT", folder.join(plugin).display());
    let job = Job::local()
        .launcher(["mpirun"])
        .mca("opal_mca_base_component_path", &path);
    let job = if loaded_by == "5.0" {
        job.inside(debian13())
    } else {
        job
    };
    let forced = job.clone().mca("pml", "cm").mca("mtl", "tagmq");
    let program = match loaded_by {
        "5.0" => (folder.join("openmpi5"), "uneven_context_ids"),
        _ => (tagmq_mpi_tests::ranks_program(), "send_modes"),
    };
    let complaint = [
        &format!("built for Open MPI {built_for}")[..],
        &format!("loaded by {loaded_by}"),
    ];
    let run = |job: &Job| job.start_program(&program.0, &[program.1]).finish();
    run(&job).assert_passed().assert_says(&complaint);
    run(&forced)
        .assert_stopped()
        .assert_says(&complaint)
        .assert_never_says("undefined symbol");
}

fn job(route: Route) -> Option<Job> {
    let launcher = [built()?.join("debug/tagmq").into(), OsString::from("run")];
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

/// Builds tagmq and the cases once, and returns their folder. Debian 13 is a large download, so
/// only CI makes it unasked.
fn built() -> Option<&'static Path> {
    static FOLDER: OnceLock<PathBuf> = OnceLock::new();
    let cache = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let cache = cache.or_else(|| Some(env::home_dir()?.join(".cache")));
    let exists = cache.is_some_and(|cache| cache.join("tagmq/debian13/.packages").exists());
    let possible = is_root() && (exists || env::var_os("CI").is_some());
    let build = || {
        let script = "TAGMQ_PLUGIN_TARGET_DIR=target/debian13/plugin cargo build --locked --quiet && \
                      cd target/debian13 && mkdir -p plugin4 plugin5 && \
                      debug/tagmq print-plugin >plugin5/mca_mtl_tagmq.so && \
                      mpicc -Wall -Wextra -Werror -pthread ../../mpi-tests/c/openmpi5.c -o openmpi5 && \
                      gcc -Wall -Wextra -Werror -shared -fPIC $(pkg-config --cflags pmix) \
                          ../../mpi-tests/c/mend_launcher.c -o mend_launcher.so";
        output(debian13().into_iter().chain(words(["sh", "-c", script])));
        let folder = repository().join("target/debian13");
        let ours = output([tagmq().into(), "print-plugin".into()]);
        fs::write(folder.join("plugin4/mca_mtl_tagmq.so"), ours).unwrap();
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

fn output(command: impl IntoIterator<Item = OsString>) -> Vec<u8> {
    let output = Command::new("env").args(command).output().unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    output.stdout
}

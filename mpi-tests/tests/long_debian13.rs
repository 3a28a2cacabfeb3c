//! Debian 13's Open MPI 5.0.7, in `rigs/in-debian13`, with the program that every other test uses.

use std::sync::OnceLock;

use rstest::rstest;
use tagmq_mpi_tests::{Debian, HEAVY, Job, Outcome, Route};

#[rstest]
fn conforms(#[values(Route::Shm, Route::TwoHosts)] route: Route) {
    let Some(job) = job(route) else { return };
    job.assert_conforms(HEAVY);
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
    debian13()?.job(route)
}

/// See `c/mend_launcher.c`.
fn with_mended_launcher(job: Job) -> Job {
    let library = debian13().unwrap().file("mend_launcher.so");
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
    let program = debian13().unwrap().file("openmpi5");
    job.start_program(program, &[case]).finish()
}

fn debian13() -> Option<&'static Debian> {
    const BUILD: &str = "
        mpicc -Wall -Wextra -Werror -pthread $C/openmpi5.c -o openmpi5
        gcc -Wall -Wextra -Werror -shared -fPIC $(pkg-config --cflags pmix) $C/mend_launcher.c \
            -o mend_launcher.so";
    static DEBIAN: OnceLock<Option<Debian>> = OnceLock::new();
    DEBIAN.get_or_init(|| Debian::stable(BUILD)).as_ref()
}

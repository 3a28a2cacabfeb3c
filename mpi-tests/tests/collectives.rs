//! Collectives: the programs of `c/random_collectives.c` and the cases of `c/collectives.c`.

use std::path::PathBuf;
use std::sync::OnceLock;

use rstest::rstest;
use tagmq_mpi_tests::{Job, Outcome, Route, compile, require, rig, succeeds};

#[rstest]
#[case(Route::Shm, 2, "one_thread", "600")]
#[case(Route::Shm, 3, "threads", "360")]
#[case::a_tree(Route::Shm, 18, "one_thread", "120")]
#[case(Route::TwoHosts, 5, "one_thread", "360")]
#[case(Route::TwoHostsUcx, 4, "threads", "120")]
fn random_programs_get_right_answers(
    #[case] route: Route,
    #[case] ranks: usize,
    #[case] case: &str,
    #[case] calls: &str,
) {
    if let Some(job) = Job::on(route) {
        let (seed, calls) = (format!("SEED={ranks}"), format!("CALLS={calls}"));
        let job = job.ranks(ranks).each_rank_inside(["env", &seed, &calls]);
        let running = job.start_program(random_program(), &[case]);
        assert_quiet(&running.finish());
    }
}

#[rstest]
#[case(Route::Shm, 5, "promises")]
#[case(Route::TwoHosts, 3, "promises")]
#[case(Route::Shm, 2, "other_traffic_moves")]
#[case(Route::Shm, 2, "a_barrier_brings_in_earlier_messages")]
fn holds(#[case] route: Route, #[case] ranks: usize, #[case] case: &str) {
    if let Some(job) = Job::on(route) {
        assert_quiet(&run(&job.ranks(ranks), case));
    }
}

#[test]
fn a_message_left_on_a_freed_communicator_never_matches() {
    run(&Job::local().ranks(4), "stale_messages_never_match").assert_says(&["never received"]);
}

#[rstest]
#[case::by_default(":", true)]
#[case::other_exclusions("export OMPI_MCA_coll=^han", true)]
#[case::setting("export OMPI_MCA_mtl_tagmq_collectives=0", false)]
#[case::on_one_rank("export OMPI_MCA_mtl_tagmq_collectives=$RANK", false)]
#[case::excluded("export OMPI_MCA_coll=^han,tagmq", false)]
#[case::not_listed("export OMPI_MCA_coll=basic,libnbc,self", false)]
fn the_counters_show_who_does_them(#[case] line: &str, #[case] are_ours: bool) {
    let job = Job::local().set("stats", "1").before_each_rank(line);
    let outcome = run(&job, "a_thousand_of_each");
    let count = |line: &str| line.split_once("shm_received_messages ")?.1.parse().ok();
    let counts: Vec<u64> = outcome.stderr.lines().filter_map(count).collect();
    // A transport that has carried nothing is not listed.
    let is_right = match are_ours {
        true => counts.iter().all(|&count| count < 10),
        false => counts.len() == 2 && counts.iter().all(|&count| count > 4000),
    };
    assert!(
        is_right && outcome.stderr.contains("rank 1: stats"),
        "{outcome}"
    );
}

#[test]
fn open_mpis_own_run_over_our_messages() {
    let job = Job::local().ranks(3).set("collectives", "0");
    job.run(&["collectives", "nonblocking_collectives"])
        .assert_passed_quietly();
}

#[test]
fn lengths_that_differ_are_errors() {
    run(&Job::local().ranks(3), "wrong_lengths_are_errors")
        .assert_says(&["tagmq: rank 1", "MPI_Allreduce", "different lengths"])
        .assert_says(&["tagmq: rank 1", "MPI_Iallreduce", "different lengths"])
        .assert_never_says("never received");
}

#[test]
fn a_death_is_an_error() {
    let job = Job::local().ranks(3).options(["--enable-recovery"]);
    let running = job
        .limit(20)
        .start_program(program(), &["a_death_is_an_error"]);
    running
        .finish()
        .assert_says(&["rank 0 got its errors"])
        .assert_says(&["rank 1 got its errors"])
        .assert_says(&["tagmq: rank ", "and rank 2", "has died"]);
}

#[test]
fn ranks_in_different_calls_wait() {
    let job = Job::local().set("on_deadlock", "abort").limit(30);
    let outcome = job.start_program(program(), &["different_calls"]).finish();
    outcome
        .assert_stopped()
        .assert_says(&["rank 0", "MPI_Allreduce"])
        .assert_says(&["rank 1", "MPI_Bcast"])
        .assert_never_says("a call returned");
}

#[test]
fn open_mpi_5_has_them_too() {
    let (headers, rig) = (rig(""), rig("in-conda"));
    let is_there = succeeds([&*rig.to_string_lossy(), "ompi5", "true"]);
    if require(is_there, "`rigs/install-peers ompi5`") {
        let job = Job::local().inside([rig.into_os_string(), "ompi5".into()]);
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/c/random_collectives.c");
        let program = random_program().with_extension("5");
        let words = [
            "mpicc",
            "-pthread",
            source,
            "-o",
            program.to_str().unwrap(),
            "-I",
        ];
        let built = job.start_command(words.map(PathBuf::from).into_iter().chain([headers]));
        built.finish().assert_succeeded();
        assert_quiet(
            &job.ranks(3)
                .start_program(program, &["one_thread"])
                .finish(),
        );
    }
}

#[track_caller]
fn assert_quiet(outcome: &Outcome) {
    outcome
        .assert_succeeded()
        .assert_says(&["case passed"])
        .assert_never_says("tagmq:");
}

#[track_caller]
fn run(job: &Job, case: &str) -> Outcome {
    let outcome = job.start_program(program(), &[case]).finish();
    outcome.assert_succeeded().assert_says(&["case passed"]);
    outcome
}

fn program() -> &'static PathBuf {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    PROGRAM.get_or_init(|| compile("collectives", &["-O1"]))
}

fn random_program() -> &'static PathBuf {
    static PROGRAM: OnceLock<PathBuf> = OnceLock::new();
    PROGRAM.get_or_init(|| compile("random_collectives", &["-O1"]))
}

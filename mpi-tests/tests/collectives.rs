//! Collectives on one host: the cases of `c/collectives.c`.

use std::path::PathBuf;
use std::sync::OnceLock;

use rstest::rstest;
use tagmq_mpi_tests::{Job, Outcome, compile, require, rig, succeeds};

#[rstest]
#[case(2, "1")]
#[case(3, "2")]
#[case::a_tree(18, "3")]
fn random_calls_give_open_mpis_results(#[case] ranks: usize, #[case] seed: &str) {
    passes_quietly(&Job::local().ranks(ranks).env("SEED", seed), "random_calls");
}

#[rstest]
#[case("threads_on_different_communicators", 2)]
#[case("sums_have_the_same_bits", 5)]
#[case("other_traffic_moves", 2)]
#[case("waiting_ranks_sleep", 2)]
#[case("areas_are_bounded", 2)]
#[case("one_full_member_makes_all_fall_back", 3)]
fn holds(#[case] case: &str, #[case] ranks: usize) {
    passes_quietly(&Job::local().ranks(ranks), case);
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
    let is_right = |&count: &u64| if are_ours { count < 10 } else { count > 4000 };
    assert!(
        counts.len() == 2 && counts.iter().all(is_right),
        "{outcome}"
    );
}

#[test]
fn lengths_that_differ_are_errors() {
    run(&Job::local().ranks(3), "wrong_lengths_are_errors").assert_says(&[
        "tagmq: rank 1",
        "MPI_Allreduce",
        "different lengths",
    ]);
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
        .assert_says(&["tagmq: rank 0", "rank 2", "fail"]);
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
    let rig = rig("in-conda");
    let is_there = succeeds([&*rig.to_string_lossy(), "ompi5", "true"]);
    if require(is_there, "`rigs/install-peers ompi5`") {
        let job = Job::local().inside([rig.into_os_string(), "ompi5".into()]);
        for case in ["random_calls", "areas_are_bounded"] {
            run(&job, case).assert_never_says("tagmq:");
        }
    }
}

#[track_caller]
fn passes_quietly(job: &Job, case: &str) {
    let outcome = run(job, case);
    assert_eq!(outcome.output(), "case passed\n", "{outcome}");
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

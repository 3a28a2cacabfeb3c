//! A stopped rank delays only its own messages. Each case hangs if it delays any other.

use rstest::rstest;
use tagmq_mpi_tests::{HEAVY, Job};

#[rstest]
#[case::sender(3, "stopped_sender_blocks_no_other")]
#[case::receivers(7, "stopped_receivers_leave_room")]
#[case::flood(3, "acknowledgement_passes_a_flood")]
#[case::fetch(2, "receiver_fetches_from_a_stopped_sender")]
#[case::core_files(3, "segments_stay_out_of_core_files")]
fn passes_quietly(#[case] ranks: usize, #[case] case: &str) {
    let job = Job::local().ranks(ranks);
    job.run(&[case]).assert_passed_quietly();
}

#[test]
fn conforms_on_more_ranks_than_rings_are_polled() {
    let job = Job::local().ranks(24);
    job.assert_conforms(HEAVY);
}

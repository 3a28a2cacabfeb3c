//! Fabrics that block on a full queue. The world fails any send that would.

use rstest::rstest;
use tagmq::internals::engine::Handoff;

use crate::job::{Job, SECOND, TIMEOUT};
use crate::world::{Injects, Shared, Traits};

const MOMENT: std::time::Duration = std::time::Duration::from_millis(1);

#[rstest]
fn a_stream_costs_one_credit_for_each_quarter_of_the_window(
    #[values(false, true)] is_pooled: bool,
) {
    let mut job = Job::new(Traits::blocking(16, is_pooled), 2);
    for _ in 0..401 {
        assert_eq!(job.ranks[0].send(1, 8), Some(Handoff::Inline));
        job.step(MOMENT);
    }
    assert_eq!((job.counts(0).credits, job.counts(1).credits), (0, 101));
}

#[rstest]
fn a_stopped_peer_gets_one_window_and_the_rest_when_it_runs(#[values(8, 900)] len: usize) {
    let mut job = Job::new(Traits::blocking(16, false), 3);
    job.ranks[1].is_stopped = true;
    while job.ranks[0].send(1, len).is_some() {}
    assert_eq!(job.ranks[0].given(1), 1 + if len == 8 { 16 } else { 4 });
    for _ in 0..100 {
        assert_eq!(job.ranks[0].send(2, len), Some(Handoff::Inline));
        job.step(MOMENT);
    }
    job.run_for(60 * SECOND);
    job.ranks[1].is_stopped = false;
    job.run_for(SECOND);
    assert_eq!(job.ranks[1].heard(0), job.ranks[0].given(1));
    job.assert_no_loss();
}

#[test]
fn what_came_before_its_sender_was_connected_is_credited() {
    let traits = Traits {
        injects: Injects::None,
        ..Traits::blocking(16, true)
    };
    let mut job = Job::open(Shared::new(traits, 1), 2);
    job.connect(0, [1]);
    while job.ranks[0].send(1, 300).is_some() {}
    job.ranks[1].poll();
    job.connect(1, [0]);
    job.run_for(SECOND);
    for _ in 0..100 {
        assert_eq!(job.ranks[0].send(1, 300), Some(Handoff::Inline));
        job.step(MOMENT);
    }
    assert_eq!(job.ranks[1].heard(0), job.ranks[0].given(1));
}

#[test]
fn quiet_peers_that_withhold_more_than_the_pool_are_asked_for_it() {
    let mut job = Job::new(Traits::blocking(48, true), 20);
    for _ in 0..11 {
        for other in 1..20 {
            assert_eq!(job.ranks[0].send(other, 200), Some(Handoff::Inline));
            job.step(MOMENT);
        }
    }
}

#[test]
fn a_message_dearer_than_the_window_goes_alone() {
    let mut job = Job::new(Traits::blocking(3, false), 2);
    for len in [8, 900, 8, 8, 900, 900, 8] {
        job.ranks[0].send(1, len).unwrap();
        job.run_for(SECOND / 10);
    }
    assert_eq!(job.ranks[1].heard(0), 7);
}

#[test]
fn a_lost_packet_that_held_the_whole_window_is_reported_at_both_ends() {
    let traits = Traits {
        injects: Injects::None,
        ..Traits::blocking(4, true)
    };
    let mut job = Job::new(traits, 2);
    job.greet(0, 1);
    job.world.lock().packets_to_garble = 1;
    while job.ranks[0].send(1, 900).is_some() {}
    job.run_for(2 * TIMEOUT);
    for (one, other) in [(0, 1), (1, 0)] {
        let (why, _) = job.failure(one, other);
        assert!(why.contains("dropped a message"), "{why}");
    }
}

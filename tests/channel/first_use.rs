//! Peers whose addresses are looked up on first use. The fabric fails any call for an unknown one.

use rstest::rstest;
use tagmq::internals::engine::Loss;

use crate::job::{Job, SECOND, worker};
use crate::world::{Shared, Traits, peer};

fn unresolved(size: usize) -> Job {
    let mut job = Job::open(Shared::new(Traits::TCP, 1), size);
    (0..size).for_each(|index| job.connect_later(index));
    job
}

fn known(job: &Job, index: usize) -> Vec<usize> {
    job.world.lock().node(index).known.clone()
}

#[test]
fn a_peer_is_looked_up_when_it_is_written_to_heard_or_watched() {
    let mut job = unresolved(5);
    job.run_for(20 * SECOND);
    assert!((0..5).all(|index| known(&job, index).is_empty()));
    job.ranks[0].send(1, 8).unwrap();
    job.ranks[2].awaits.push(3);
    job.run_for(SECOND);
    assert_eq!(job.ranks[1].heard(0), 1);
    let all = Vec::from_iter((0..5).map(|index| known(&job, index)));
    assert_eq!(all, [vec![1], vec![0], vec![3], vec![], vec![]]);
}

#[test]
fn one_that_is_only_watched_is_found_dead() {
    let mut job = unresolved(2);
    job.ranks[0].awaits.push(1);
    job.run_for(SECOND);
    job.kill(1);
    job.run_for(10 * SECOND);
    assert!(job.failure(0, 1).0.contains("has ended"));
}

#[rstest]
fn a_lookup_that_fails_loses_the_peer(#[values(false, true)] is_heard_first: bool) {
    let mut job = Job::open(Shared::new(Traits::TCP, 1), 2);
    let lookup = Box::new(|| Err("the launcher is gone".into()));
    job.ranks[0]
        .network
        .connect_later(peer(1), worker(1), lookup);
    job.connect(1, [0]);
    if !is_heard_first {
        assert_eq!(job.ranks[0].send(1, 8), None);
    }
    for _ in 0..3 {
        job.ranks[1].send(0, 8).unwrap();
        job.run_for(SECOND);
    }
    assert_eq!(job.failure(0, 1).0, "the launcher is gone");
}

#[test]
fn one_that_was_never_used_can_be_dismissed_and_forgotten() {
    let mut job = unresolved(2);
    job.ranks[0].network.dismiss(peer(1));
    job.run_for(3 * SECOND);
    assert_eq!(job.ranks[0].log.lost[&1].0, Loss::Closed);
    assert!(job.ranks[0].network.forget(peer(1)) && known(&job, 0).is_empty());
}

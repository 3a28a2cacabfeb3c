//! Peers whose addresses are looked up on first use. The fabric fails any call for an unknown one.

use std::task::Poll;
use std::time::Duration;

use rstest::rstest;
use tagmq::internals::engine::{Handoff, Loss};

use crate::job::{Job, SECOND, TIMEOUT, worker};
use crate::world::{FIRST_NEIGHBOUR, Shared, Traits, peer};

/// Rank 0 has a lookup for each of the others, which are connected to it.
fn unresolved(traits: Traits, size: usize, ready_at: Duration) -> Job {
    let mut job = Job::open(Shared::new(traits, 1), size);
    for other in 1..size {
        job.connect_later(0, other, ready_at);
        job.connect(other, [0]);
    }
    job.run_for(SECOND);
    job
}

#[test]
fn a_peer_is_looked_up_when_it_is_written_to_heard_or_watched() {
    let mut job = unresolved(Traits::RDMA, 5, Duration::ZERO);
    job.run_for(2 * TIMEOUT);
    assert!((1..5).all(|other| !job.knows(0, other)));
    assert_eq!(job.ranks[0].send(1, 8), Some(Handoff::Inline));
    job.ranks[2].send(0, 8).unwrap();
    job.ranks[0].awaits.push(3);
    job.run_for(SECOND);
    assert_eq!((job.ranks[1].heard(0), job.ranks[0].heard(2)), (1, 1));
    assert_eq!(
        [1, 2, 3, 4].map(|it| job.knows(0, it)),
        [true, true, true, false]
    );
}

#[test]
fn one_that_is_only_watched_is_found_dead() {
    let mut job = unresolved(Traits::TCP, 2, Duration::ZERO);
    job.kill(1);
    job.ranks[0].awaits.push(1);
    job.run_for(TIMEOUT);
    assert!(job.failure(0, 1).0.contains("has ended"));
}

/// Even though the neighbour, whose port is probed meanwhile, has ended.
#[rstest]
fn a_slow_lookup_is_explained_and_loses_nothing(
    #[values(Traits::RDMA, Traits::TCP)] traits: Traits,
) {
    let mut job = unresolved(traits, 2, 4 * TIMEOUT);
    job.world.lock().node(1 + FIRST_NEIGHBOUR).is_dead = true;
    for one in [0, 1, 0, 1] {
        job.ranks[one].send(1 - one, 8).unwrap();
    }
    job.run_for(5 * TIMEOUT);
    assert_eq!((job.ranks[0].heard(1), job.ranks[1].heard(0)), (2, 2));
    job.assert_no_loss();
    let warnings = job.world.lock().node(0).warnings.clone();
    assert!(matches!(&warnings[..], [it] if it.contains("the launcher has not given")));
}

#[rstest]
fn a_host_that_falls_silent_is_reported_though_the_lookup_never_ends(
    #[values(Traits::RDMA, Traits::TCP)] traits: Traits,
    #[values(false, true)] is_sending: bool,
) {
    let mut job = unresolved(traits, 2, Duration::MAX);
    job.world.lock().node(1).is_cut_off = true;
    match is_sending {
        true => _ = job.ranks[0].send(1, 8),
        false => job.ranks[0].awaits.push(1),
    }
    job.run_for(2 * TIMEOUT);
    assert!(job.failure(0, 1).0.contains("has not answered"));
    assert!(!job.ranks[0].network.has_unfinished());
}

#[rstest]
fn a_lookup_that_fails_loses_the_peer(#[values(false, true)] is_heard_first: bool) {
    let mut job = Job::open(Shared::new(Traits::TCP, 1), 2);
    let (neighbour, why) = (1 + FIRST_NEIGHBOUR, "the launcher is gone");
    job.connect(0, [neighbour]);
    let lookup = Box::new(|| Poll::Ready(Err(why.into())));
    (job.ranks[0].network).connect_later(peer(1), worker(1), peer(neighbour), lookup);
    job.connect(1, [0]);
    if !is_heard_first {
        assert_eq!(job.ranks[0].send(1, 8), Some(Handoff::Pending));
    }
    for _ in 0..3 {
        job.ranks[1].send(0, 8).unwrap();
        job.run_for(SECOND);
    }
    assert_eq!(job.failure(0, 1).0, why);
}

#[test]
fn one_that_was_never_used_can_be_dismissed_and_forgotten() {
    let mut job = unresolved(Traits::TCP, 2, Duration::ZERO);
    job.ranks[0].network.dismiss(peer(1));
    job.run_for(3 * SECOND);
    assert_eq!(job.ranks[0].log.lost[&1].0, Loss::Closed);
    assert!(job.ranks[0].network.forget(peer(1)) && !job.knows(0, 1));
}

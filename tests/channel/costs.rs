//! Counts the operations that an adapter would be asked for.

use std::time::Duration;

use rstest::rstest;
use tagmq::internals::engine::Handoff;
use tagmq::internals::transport::network::Wakeup;

use crate::job::{Job, SECOND};
use crate::world::{Shared, Traits};

const MANY: usize = 10_000;

/// Rank 0, connected to `peers` others, 128 to a host.
fn crowd(traits: Traits, peers: usize) -> Job {
    let world = Shared::new(traits, 1);
    world.lock().ranks_per_host = 128;
    let mut job = Job::open(world, 1);
    job.connect(0, 1..=peers);
    job
}

#[test]
fn peers_that_need_nothing_more_cost_nothing_however_many_they_are() {
    let idle_calls = |peers| {
        let mut job = crowd(Traits::TCP, peers);
        job.ranks[0].log.is_parting = true;
        for other in 1..=peers {
            job.ranks[0].send(other, 8).unwrap();
        }
        job.run_for(5 * SECOND);
        let before = job.counts(0);
        assert!(before.probes <= peers.div_ceil(128), "{before:?}");
        job.run_for(60 * SECOND);
        let after = job.counts(0);
        assert_eq!(
            (after.packets, after.probes),
            (before.packets, before.probes)
        );
        assert_eq!(job.ranks[0].network.arm(), Wakeup::Descriptor(0));
        after.calls - before.calls
    };
    assert_eq!(idle_calls(MANY), idle_calls(2));
}

#[rstest]
fn a_link_that_goes_quiet_costs_one_round_trip_and_a_busy_one_none(
    #[values(Traits::RDMA, Traits::TCP)] traits: Traits,
) {
    let mut job = Job::new(traits, 2);
    for _ in 0..30 {
        job.ranks[0].send(1, 8).unwrap();
        job.run_for(SECOND);
    }
    assert_eq!((job.counts(0).packets, job.counts(1).packets), (30, 0));
    let probes = job.counts(0).probes;
    job.run_for(100 * SECOND);
    assert_eq!((job.counts(0).packets, job.counts(1).packets), (31, 1));
    assert_eq!(job.counts(0).probes, probes);
}

#[test]
fn probes_of_a_peer_that_keeps_answering_back_off() {
    let mut job = crowd(Traits::RDMA, MANY);
    job.ranks[0].awaits.push(1);
    job.run_for(10 * SECOND);
    let before = job.counts(0);
    job.run_for(100 * SECOND);
    let after = job.counts(0);
    assert!(
        (30..=41).contains(&(after.probes - before.probes)),
        "{after:?}"
    );
    assert_eq!(after.packets, 0);
}

#[test]
fn a_poll_retries_a_few_refused_peers_and_each_gets_its_turn() {
    let mut job = crowd(Traits::RDMA, MANY);
    job.world.lock().is_unconnected = true;
    for other in 1..=MANY {
        job.ranks[0].send(other, 8).unwrap();
    }
    job.ranks[0].poll();
    assert_eq!(job.counts(0).send_attempts, MANY + 32);
    job.world.lock().is_unconnected = false;
    while job.ranks[0].poll() {}
    assert_eq!(job.counts(0).packets, MANY);
    assert!(!job.ranks[0].network.has_unfinished());
}

#[test]
fn a_small_send_needs_no_round_trip() {
    let mut job = Job::new(Traits::RDMA, 2);
    for _ in 0..100 {
        assert_eq!(job.ranks[0].send(1, 64), Some(Handoff::Inline));
    }
    assert!(!job.ranks[0].network.has_unfinished());
    assert_eq!(job.counts(0).packets, 100);
}

#[test]
fn a_burst_shares_packets_and_its_tail_leaves_in_one_poll() {
    let mut job = Job::new(Traits::TCP, 2);
    for _ in 0..100 {
        assert_eq!(job.ranks[0].send(1, 8), Some(Handoff::Pending));
    }
    assert!(job.ranks[0].network.has_unfinished());
    assert_eq!(job.ranks[0].network.arm(), Wakeup::Busy);
    job.ranks[0].poll();
    assert!(job.counts(0).packets <= 10, "{:?}", job.counts(0));
    job.ranks[0].is_stopped = true;
    job.run_for(SECOND);
    assert_eq!(job.ranks[1].heard(0), 100);
}

#[test]
fn messages_that_come_alone_leave_at_once() {
    let mut job = Job::new(Traits::TCP, 2);
    for count in 1..=20 {
        job.world.lock().now += Duration::from_micros(3);
        job.ranks[0].send(1, 8).unwrap();
        assert_eq!(job.counts(0).packets, count);
    }
}

#[test]
fn a_stalled_peer_gets_one_window_and_holds_up_nobody() {
    let mut job = Job::new(Traits::RDMA, 3);
    job.ranks[1].is_stopped = true;
    while job.ranks[0].send(1, 900).is_some() {}
    assert!(job.counts(0).packets <= Traits::RDMA.window);
    for _ in 0..100 {
        job.ranks[0].send(2, 900).unwrap();
        job.step(SECOND / 1000);
    }
    assert_eq!(job.ranks[2].heard(0), 100);
}

/// As UCX is over TCP.
const KEEPS_TAILS: Traits = Traits {
    inject_size: 1024,
    sure_room: Some(3000),
    ..Traits::TCP
};

#[test]
fn a_peer_that_answers_needs_no_proof_of_sending() {
    let mut job = Job::new(KEEPS_TAILS, 2);
    for turn in 0..200 {
        assert_eq!(
            job.ranks[turn % 2].send(1 - turn % 2, 900),
            Some(Handoff::Inline)
        );
        job.step(SECOND / 1000);
    }
    assert_eq!((job.counts(0).packets, job.counts(1).packets), (100, 100));
}

#[rstest]
fn what_has_finished_needs_no_more_polling_though_the_fabric_keeps_tails(
    #[values(1, 4, 20)] records: usize,
    #[values(false, true)] has_transfer: bool,
) {
    let mut job = Job::new(KEEPS_TAILS, 2);
    job.greet(0, 1);
    for _ in 0..records {
        job.world.lock().now += SECOND / 1000;
        let is_held = job.ranks[0].send(1, 900) == Some(Handoff::Pending);
        assert_eq!(is_held, !job.world.lock().node(0).tails.is_empty());
    }
    if has_transfer {
        let number = job.post(0, 1, 10_000).unwrap();
        job.start(number);
    }
    while job.ranks[0].unsettled(1) > 0 || !job.ranks[0].log.lent.is_empty() {
        assert!(job.ranks[0].poll());
    }
    job.ranks[0].is_stopped = true;
    job.run_for(SECOND);
    assert_eq!(job.ranks[1].heard(0), 1 + records);
    assert!(job.transfers.iter().all(|it| it.target == it.source));
    assert!(job.counts(0).packets <= records + 3);
}

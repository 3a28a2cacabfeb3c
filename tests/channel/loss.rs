//! A dropped record is a reported loss, and a buffer returns only when it is safe.

use std::time::Instant;

use rstest::rstest;
use tagmq::internals::engine::{Loss, Moved};

use crate::job::{Job, SECOND, TIMEOUT, worker};
use crate::world::{Item, LettingGo, Shared, Traits, peer};

#[test]
fn records_wait_for_their_sender_to_be_connected() {
    let mut job = Job::open(Shared::new(Traits::TCP, 1), 2);
    job.connect(1, [0]);
    for len in 0..100 {
        job.ranks[1].send(0, len).unwrap();
    }
    job.run_for(5 * TIMEOUT);
    assert_eq!((job.ranks[0].heard(1), job.ranks[1].unsettled(0)), (0, 0));
    job.connect(0, [1]);
    job.ranks[1].send(0, 5).unwrap();
    job.run_for(SECOND);
    assert_eq!(job.ranks[0].heard(1), 101);
    job.assert_no_loss();
}

#[test]
fn early_records_far_beyond_any_credit_lose_their_sender_alone() {
    let mut job = Job::open(Shared::new(Traits::TCP, 1), 3);
    job.connect(1, [0]);
    job.connect(2, [0]);
    while job.ranks[1].given(0) < 70_000 {
        while job.ranks[1].send(0, 984).is_some() {}
        job.step(SECOND / 1000);
    }
    job.ranks[2].send(0, 984).unwrap();
    job.step(SECOND / 10);
    job.connect(0, [1, 2]);
    job.run_for(2 * SECOND);
    assert!((68_000..70_000).contains(&job.ranks[0].heard(1)));
    for (index, other) in [(0, 1), (1, 0)] {
        let (why, _) = job.failure(index, other);
        assert!(why.contains("not connected yet"), "{why}");
    }
    assert_eq!((job.ranks[0].heard(2), job.ranks[0].log.lost.len()), (1, 1));
}

#[rstest]
fn a_dropped_packet_is_a_loss_even_if_it_was_the_last(#[values(0, 3)] later: usize) {
    let mut job = Job::new(Traits::RDMA, 3);
    job.greet(0, 1);
    job.greet(0, 2);
    job.world.lock().packets_to_garble = 1;
    for _ in 0..=later {
        job.ranks[1].send(0, 8).unwrap();
    }
    job.run_for(3 * TIMEOUT);
    assert_eq!(job.ranks[0].heard(1), 1);
    assert!(job.failure(0, 1).0.contains("dropped a message"));
    assert!(job.failure(1, 0).0.contains("dropped a message"));
    assert!(!job.ranks[0].log.lost.contains_key(&2));
}

#[rstest]
fn a_last_packet_that_vanishes_without_an_error_is_a_loss_too(
    #[values(false, true)] names_source: bool,
    #[values(false, true)] has_talked: bool,
) {
    let mut job = Job::new(Traits::TCP, 2);
    if has_talked {
        job.greet(0, 1);
    }
    job.ranks[1].send(0, 8).unwrap();
    job.world.lock().reset(1, 0);
    job.ranks[0].awaits.extend(names_source.then_some(1));
    job.run_for(3 * TIMEOUT);
    for (index, other) in [(0, 1), (1, 0)] {
        assert!(job.failure(index, other).0.contains("dropped a message"));
        assert!(job.ranks[index].log.exited.is_empty());
    }
}

#[rstest]
fn a_chunk_that_vanishes_is_a_loss_whatever_else_flows(
    #[values(false, true)] acknowledges_when_polled: bool,
    #[values(false, true)] is_busy: bool,
) {
    let traits = Traits {
        acknowledges_when_polled,
        ..Traits::TCP
    };
    let mut job = Job::new(traits, 2);
    job.greet(0, 1);
    let number = job.post(0, 1, 10_000).unwrap();
    job.start(number);
    job.world.lock().reset(0, 1);
    for _ in 0..(2 * TIMEOUT).as_secs() * 5 {
        if let Some(number) = is_busy.then(|| job.post(0, 1, 5000)).flatten() {
            job.start(number);
        }
        job.run_for(SECOND / 5);
    }
    for (index, other) in [(0, 1), (1, 0)] {
        assert!(job.failure(index, other).0.contains("dropped a message"));
    }
    assert_eq!(job.ranks[1].log.moved[&0], Moved::Failed);
}

#[test]
fn a_chunk_whose_completion_vanishes_is_a_loss_too() {
    let mut job = Job::new(Traits::TCP, 2);
    let number = job.post(0, 1, 1000).unwrap();
    job.start(number);
    job.world.lock().node(0).inbox.clear();
    job.run_for(2 * TIMEOUT);
    assert_eq!(job.ranks[0].log.moved[&0], Moved::Failed);
}

#[rstest]
fn a_caller_is_connected_by_the_address_that_it_sends(#[values(50, 1024)] packet_size: usize) {
    let traits = Traits {
        packet_size,
        delay: SECOND / 100,
        ..Traits::TCP
    };
    let mut job = Job::open(Shared::new(traits, 1), 2);
    job.connect(1, [0]);
    job.ranks[1].network.call(peer(0));
    job.ranks[1].send(0, 8).unwrap();
    assert_eq!(job.ranks[0].network.call_from(worker(1)), None);
    job.run_for(SECOND);
    let address = job.ranks[1].network.address();
    assert!(address.len() > 10);
    assert_eq!(job.ranks[0].network.call_from(worker(1)), Some(address));
    job.connect(0, [1]);
    job.run_for(3 * TIMEOUT);
    job.assert_no_loss();
    assert_eq!(job.ranks[0].heard(1), 1);
}

#[rstest]
fn a_peer_that_leaves_before_a_call_has_failed_only_if_it_was_needed(
    #[values(false, true)] is_needed: bool,
) {
    let mut job = Job::new(Traits::RDMA, 2);
    job.world.lock().is_unconnected = true;
    job.ranks[1].log.is_parting = !is_needed;
    job.ranks[1].network.call(peer(0));
    job.kill(0);
    job.run_for(TIMEOUT);
    assert_eq!(job.ranks[1].log.lost[&0].0 != Loss::Closed, is_needed);
}

#[test]
fn a_reset_that_takes_only_a_ping_loses_nobody() {
    let mut job = Job::new(Traits::TCP, 2);
    job.greet(0, 1);
    job.ranks[1].is_stopped = true;
    job.run_for(2 * TIMEOUT);
    assert!(job.counts(0).packets > 1);
    job.world.lock().reset(0, 1);
    job.ranks[1].is_stopped = false;
    job.ranks[0].send(1, 8).unwrap();
    job.run_for(5 * TIMEOUT);
    job.assert_no_loss();
    assert_eq!(job.ranks[1].heard(0), 2);
}

#[test]
fn a_peer_that_missed_the_loss_is_told_when_it_writes_again() {
    let mut job = Job::new(Traits::TCP, 2);
    job.greet(0, 1);
    job.world.lock().node(1).is_cut_off = true;
    job.world.lock().post(0, Item::Broken(peer(1)));
    job.run_for(2 * SECOND);
    job.world.lock().node(1).is_cut_off = false;
    job.ranks[1].awaits.push(0);
    job.run_for(2 * TIMEOUT);
    let expected = "it gave up the link, saying: the wire broke; mend it";
    assert_eq!(job.failure(1, 0).0, expected);
    let packets = job.counts(0).packets;
    job.run_for(5 * TIMEOUT);
    assert_eq!(job.counts(0).packets, packets);
}

#[test]
fn the_peers_of_a_fabric_that_was_shut_down_do_not_wait_for_it() {
    let mut job = stuck_transfer(LettingGo::Shutdown);
    job.world.lock().node(1).is_cut_off = true;
    job.ranks[2].awaits.push(0);
    job.run_for(3 * TIMEOUT);
    assert!(job.failure(2, 0).0.contains("has closed tagmq"));
}

#[test]
fn a_record_that_is_only_late_because_its_sender_is_stopped_is_no_loss() {
    let mut job = Job::new(Traits::RDMA, 2);
    job.ranks[1].send(0, 8).unwrap();
    job.ranks[1].send(0, 8).unwrap();
    job.ranks[1].is_stopped = true;
    job.world.lock().node(0).inbox[0].0 = 9 * TIMEOUT;
    job.run_for(10 * TIMEOUT);
    assert_eq!(job.ranks[0].heard(1), 2);
    job.assert_no_loss();
}

#[test]
fn a_buffer_that_cannot_be_registered_is_copied() {
    let mut job = Job::new(Traits::RDMA, 2);
    let number = job.post(0, 1, 100_000).unwrap();
    job.world.lock().traits.chance_of_no_registration = 100;
    job.start(number);
    job.run_for(SECOND);
    assert_eq!(job.counts(0).chunks, 0);
    assert!(
        job.ranks
            .iter()
            .all(|rank| rank.log.moved[&0] == Moved::Whole)
    );
    assert!(job.transfers[0].target == job.transfers[0].source);
    assert_eq!(job.post(0, 1, 100_000), None);
}

#[test]
fn a_bad_buffer_is_blamed_first_and_at_both_ends() {
    let mut job = Job::new(Traits::TCP, 2);
    job.world.lock().node(0).has_bad_buffers = true;
    let number = job.post(0, 1, 5000).unwrap();
    job.start(number);
    job.run_for(2 * SECOND);
    let (guilty, innocent) = (job.failure(0, 1), job.failure(1, 0));
    assert!(
        guilty
            .0
            .starts_with("this rank's send buffer of 5000 bytes")
    );
    assert!(innocent.0.starts_with("it gave up the link") && innocent.0.ends_with(guilty.0));
    assert!(guilty.1 < innocent.1);
    assert!(
        job.ranks
            .iter()
            .all(|rank| rank.log.moved[&0] == Moved::Failed)
    );
}

/// Rank 0 is sending to rank 1, which never takes the chunks.
fn stuck_transfer(letting_go: LettingGo) -> Job {
    let traits = Traits {
        letting_go,
        ..Traits::RDMA
    };
    let mut job = Job::new(traits, 3);
    job.greet(0, 1);
    let number = job.post(0, 1, 10_000).unwrap();
    job.ranks[1].is_stopped = true;
    job.start(number);
    job
}

#[rstest]
#[case(LettingGo::Disconnect, 1)]
#[case(LettingGo::Shutdown, 2)]
#[should_panic(expected = "the job was ended: simulated will not give back a buffer")]
#[case(LettingGo::Nothing, 0)]
fn a_transfer_that_is_cut_off_ends_only_when_the_fabric_lets_go(
    #[case] letting_go: LettingGo,
    #[case] peers_lost: usize,
) {
    let mut job = stuck_transfer(letting_go);
    job.world.lock().node(1).is_cut_off = true;
    job.run_for(3 * TIMEOUT);
    let log = &job.ranks[0].log;
    assert_eq!((log.moved[&0], log.lost.len()), (Moved::Failed, peers_lost));
}

#[test]
fn a_dead_peers_transfer_ends_although_the_fabric_keeps_its_token() {
    let mut job = stuck_transfer(LettingGo::Nothing);
    job.kill(1);
    job.run_for(TIMEOUT);
    let rank = &job.ranks[0];
    assert_eq!(
        (rank.log.moved[&0], rank.log.lost.len()),
        (Moved::Failed, 1)
    );
    assert!(!rank.network.has_unfinished());
}

#[test]
fn closing_with_a_stuck_transfer_is_forced_and_returns() {
    let mut job = stuck_transfer(LettingGo::Nothing);
    let start = job.now();
    assert!(
        !job.ranks
            .remove(0)
            .network
            .close(Instant::now() + 30 * SECOND)
    );
    assert!(job.now() - start <= 31 * SECOND);
}

#[test]
fn a_dead_adapter_loses_every_peer_with_its_own_words() {
    let mut job = Job::new(Traits::RDMA, 3);
    job.world.lock().post(0, Item::AdapterDied);
    job.run_for(2 * SECOND);
    for other in [1, 2] {
        assert_eq!(job.failure(0, other).0, "the adapter died; replace it");
    }
}

#[test]
fn a_goodbye_explains_the_broken_link_that_overtakes_it() {
    let traits = Traits {
        needs_goodbye: true,
        ..Traits::TCP
    };
    let mut job = Job::new(traits, 2);
    job.greet(0, 1);
    job.world.lock().post(0, Item::Broken(peer(1)));
    job.ranks[1].send(0, 8).unwrap();
    assert!(job.ranks.remove(1).network.close(Instant::now() + TIMEOUT));
    job.run_for(SECOND);
    assert_eq!(
        (job.ranks[0].heard(1), &job.ranks[0].log.lost[&1].0),
        (2, &Loss::Closed)
    );
}

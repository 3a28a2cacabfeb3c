//! Large messages: offers, waiting for a slot, and staying awake.

use rstest::rstest;
use tagmq::internals::engine::Moved;
use tagmq::internals::transport::network::Wakeup;

use crate::job::{Job, SECOND, TIMEOUT};
use crate::world::{LettingGo, Offers, Traits};

fn offering(offers: Offers) -> Job {
    let traits = Traits {
        offers,
        hides_resets: true,
        letting_go: LettingGo::Shutdown,
        ..Traits::RDMA
    };
    let mut job = Job::new(traits, 2);
    job.greet(0, 1);
    job
}

#[rstest]
fn an_offer_may_wait_for_ever_and_keeps_nobody_busy(
    #[values(Offers::Sent, Offers::Exposed)] offers: Offers,
    #[values(false, true)] is_taken: bool,
) {
    let mut job = offering(offers);
    let number = job.offer(0, 1, 4000).unwrap();
    job.run_for(10 * TIMEOUT);
    assert!(!job.ranks[0].network.has_unfinished() && job.ranks[0].log.moved.is_empty());
    job.answer(number, is_taken);
    job.run_for(SECOND);
    job.assert_no_loss();
    assert_eq!(job.ranks[0].log.moved[&0], Moved::Whole);
    assert_eq!(job.transfers[0].target == job.transfers[0].source, is_taken);
}

#[test]
fn only_a_few_messages_are_offered_and_none_to_a_peer_that_may_not_know_us() {
    let mut job = offering(Offers::Sent);
    assert_eq!(std::iter::from_fn(|| job.offer(0, 1, 4000)).count(), 16);
    let traits = job.world.lock().traits;
    assert_eq!(Job::new(traits, 2).offer(0, 1, 4000), None);
}

#[rstest]
fn an_offer_that_a_reset_cuts_short_is_a_loss(
    #[values(Offers::Sent, Offers::Exposed)] offers: Offers,
) {
    let mut job = offering(offers);
    let number = job.offer(0, 1, 4000).unwrap();
    job.answer(number, true);
    job.world.lock().reset(0, 1);
    job.run_for(3 * TIMEOUT);
    for (index, other) in [(0, 1), (1, 0)] {
        assert!(job.failure(index, other).0.contains("dropped a message"));
        assert_eq!(job.ranks[index].log.moved[&0], Moved::Failed);
    }
}

#[rstest]
fn an_offer_to_a_dead_peer_comes_back(#[values(Offers::Sent, Offers::Exposed)] offers: Offers) {
    let mut job = offering(offers);
    job.offer(0, 1, 4000).unwrap();
    job.kill(1);
    job.run_for(TIMEOUT);
    assert_eq!(job.ranks[0].log.moved[&0], Moved::Failed);
    assert!(!job.ranks[0].network.has_unfinished());
}

fn with_four_slots(ranks: usize) -> Job {
    let traits = Traits {
        slots: 4,
        ..Traits::RDMA
    };
    Job::new(traits, ranks)
}

#[test]
fn receives_beyond_the_slots_wait_and_are_not_copied() {
    let mut job = with_four_slots(41);
    let numbers = Vec::from_iter((1..=40).map(|from| job.post(from, 0, 4000).unwrap()));
    numbers.into_iter().for_each(|number| job.start(number));
    job.run_for(SECOND);
    assert!(job.transfers.iter().all(|it| it.target == it.source));
    assert!((1..=40).all(|from| (job.counts(from).chunks, job.counts(from).packets) == (1, 0)));
}

#[test]
fn a_stopped_peer_that_holds_every_slot_holds_up_nobody_for_long() {
    let mut job = with_four_slots(3);
    let stopped = Vec::from_iter((0..6).map(|_| job.post(1, 0, 4000).unwrap()));
    job.ranks[1].is_stopped = true;
    let number = job.post(2, 0, 4000).unwrap();
    job.start(number);
    job.run_for(2 * SECOND);
    assert_eq!(job.ranks[0].log.moved[&(number as u32)], Moved::Whole);
    job.ranks[1].is_stopped = false;
    stopped.into_iter().for_each(|number| job.start(number));
    job.run_for(SECOND);
    assert!(job.transfers.iter().all(|it| it.target == it.source));
    assert_eq!(job.counts(1).chunks, 6);
}

#[rstest]
#[case(false, Wakeup::Busy, Wakeup::None)]
#[case(true, Wakeup::Descriptor(0), Wakeup::Descriptor(0))]
fn a_transfer_with_no_wait_object_keeps_both_ends_awake_for_a_time(
    #[case] has_wait_object: bool,
    #[case] at_first: Wakeup,
    #[case] later: Wakeup,
) {
    let traits = Traits {
        has_wait_object,
        chunk_size: 1 << 30,
        ..Traits::RDMA
    };
    let mut job = Job::new(traits, 2);
    job.greet(0, 1);
    let number = job.post(0, 1, 20 << 20).unwrap();
    job.start(number);
    job.world.lock().reset(0, 1);
    for expected in [at_first, at_first, later] {
        for rank in &mut job.ranks {
            assert_eq!(rank.network.arm(), expected);
        }
        job.run_for(SECOND * 8 / 100);
    }
}

//! The dead are noticed, and nobody else is taken for dead.

use std::time::Duration;

use rstest::rstest;
use tagmq::internals::transport::network::Answer;

use crate::job::{Job, SECOND, TIMEOUT};
use crate::world::{Shared, Traits};

#[rstest]
fn a_peer_that_dies_is_lost_soon_even_before_any_traffic(
    #[values(Traits::RDMA, Traits::TCP)] traits: Traits,
    #[values(false, true)] has_talked: bool,
    #[values(1, 2)] victim: usize,
) {
    let world = Shared::new(traits, 1);
    // Only one port of a host is probed in advance.
    world.lock().ranks_per_host = 3;
    let mut job = Job::open(world, 3).connected();
    if has_talked {
        job.greet(0, victim);
    }
    job.kill(victim);
    let death = job.now();
    job.ranks[0].awaits.push(victim);
    job.run_for(TIMEOUT);
    let (why, when) = job.failure(0, victim);
    assert!(why.starts_with("its process has ended"), "{why}");
    assert_eq!(job.ranks[0].log.exited, [victim]);
    assert!(when - death < 5 * SECOND, "{when:?}");
}

#[rstest]
fn a_host_that_falls_silent_in_steady_traffic_is_lost_after_the_timeout(
    #[values(Traits::RDMA, Traits::TCP)] traits: Traits,
) {
    let mut job = Job::new(traits, 2);
    job.ranks[0].awaits.push(1);
    for _ in 0..500 {
        job.ranks[1].send(0, 8).unwrap();
        job.step(Duration::from_millis(10));
    }
    job.world.lock().node(1).is_cut_off = true;
    let cut = job.now();
    job.run_for(2 * TIMEOUT);
    let (why, when) = job.failure(0, 1);
    assert!(
        why.starts_with("it has not answered at 10.0.0.2 for 10 s"),
        "{why}"
    );
    assert!(
        (TIMEOUT..TIMEOUT + 5 * SECOND).contains(&(when - cut)),
        "{when:?}"
    );
}

#[rstest]
fn a_message_to_a_silent_host_is_a_loss_though_nobody_waits(
    #[values(Traits::RDMA, Traits::TCP)] traits: Traits,
) {
    let mut job = Job::new(traits, 2);
    job.greet(0, 1);
    job.world.lock().node(1).is_cut_off = true;
    job.ranks[0].send(1, 8).unwrap();
    job.run_for(3 * TIMEOUT);
    assert!(job.failure(0, 1).0.starts_with("it has not answered"));
    assert!(job.ranks[0].log.exited.is_empty());
}

#[test]
fn a_stopped_peer_behind_a_deep_queue_is_not_lost() {
    let mut job = Job::new(Traits::TCP, 2);
    job.greet(0, 1);
    job.world.lock().latency = 2 * SECOND;
    job.ranks[1].is_stopped = true;
    job.ranks[0].awaits.push(1);
    job.run_for(10 * TIMEOUT);
    job.assert_no_loss();
}

#[test]
fn transfers_behind_a_queue_deeper_than_the_timeout_are_not_lost() {
    let mut job = Job::new(Traits::TCP, 2);
    job.greet(0, 1);
    job.world.lock().latency = 2 * TIMEOUT;
    job.world.lock().is_trickling = true;
    for _ in 0..10 {
        let number = job.post(0, 1, 10_000).unwrap();
        job.run_for(2 * TIMEOUT);
        job.start(number);
    }
    job.run_for(3 * TIMEOUT);
    job.assert_no_loss();
    assert_eq!(job.ranks[1].log.moved.len(), 10);
}

#[rstest]
fn a_firewall_that_begins_to_drop_probes_condemns_no_running_peer(
    #[values(Traits::RDMA, Traits::TCP)] traits: Traits,
) {
    let mut job = Job::new(traits, 2);
    job.ranks[0].awaits.push(1);
    job.run_for(TIMEOUT);
    job.world.lock().firewall = Some(Answer::Silence);
    job.run_for(10 * TIMEOUT);
    job.assert_no_loss();
}

#[test]
fn outages_shorter_than_the_timeout_do_not_add_up() {
    let mut job = Job::new(Traits::RDMA, 2);
    job.ranks[0].awaits.push(1);
    for is_cut_off in [false, true].repeat(6) {
        job.world.lock().node(1).is_cut_off = is_cut_off;
        job.run_for(TIMEOUT * 7 / 10);
    }
    job.assert_no_loss();
}

#[rstest]
fn a_stopped_peer_is_not_lost_whatever_a_firewall_does_to_probes(
    #[values(Traits::RDMA, Traits::TCP)] traits: Traits,
    #[values(None, Some(Answer::Refused), Some(Answer::Silence))] firewall: Option<Answer>,
) {
    let world = Shared::new(traits, 1);
    world.lock().firewall = firewall;
    let mut job = Job::open(world, 2).connected();
    job.ranks[1].is_stopped = true;
    job.ranks[0].awaits.push(1);
    job.ranks[0].send(1, 500).unwrap();
    job.run_for(10 * TIMEOUT);
    job.ranks[1].is_stopped = false;
    job.run_for(SECOND);
    job.assert_no_loss();
    assert_eq!(job.ranks[1].heard(0), 1);
}

#[rstest]
fn a_port_behind_a_firewall_on_an_open_host_condemns_no_running_peer(
    #[values(Answer::Refused, Answer::Silence)] firewall: Answer,
) {
    let world = Shared::new(Traits::RDMA, 1);
    world.lock().ranks_per_host = 3;
    let mut job = Job::open(world, 3).connected();
    job.world.lock().firewall = Some(firewall);
    job.ranks[0].awaits.push(2);
    job.run_for(10 * TIMEOUT);
    job.assert_no_loss();
}

#[test]
fn our_own_absence_counts_against_nobody() {
    let mut job = Job::new(Traits::RDMA, 2);
    job.ranks[0].awaits.push(1);
    job.world.lock().node(1).is_cut_off = true;
    job.run_for(4 * SECOND);
    job.step(100 * TIMEOUT);
    job.world.lock().node(1).is_cut_off = false;
    job.run_for(2 * TIMEOUT);
    job.assert_no_loss();
}

#[test]
fn an_address_that_leads_nowhere_is_named_with_the_remedy() {
    let world = Shared::new(Traits::TCP, 1);
    world.lock().firewall = Some(Answer::Refused);
    world.lock().is_unconnected = true;
    let mut job = Job::open(world, 2).connected();
    job.ranks[0].send(1, 8).unwrap();
    job.run_for(TIMEOUT);
    let expected = "it is not at 10.0.0.2, or its process has ended; use another fabric";
    assert_eq!(job.failure(0, 1).0, expected);
}

#[test]
fn a_fabric_that_never_connects_while_tcp_does_gets_one_warning() {
    let mut job = Job::new(Traits::RDMA, 2);
    job.world.lock().is_unconnected = true;
    job.ranks[0].send(1, 8).unwrap();
    job.run_for(TIMEOUT);
    assert_eq!(job.world.lock().node(0).warnings, [""; 0]);
    job.run_for(5 * TIMEOUT);
    job.assert_no_loss();
    let warnings = job.world.lock().node(0).warnings.clone();
    assert_eq!(warnings.len(), 1);
    assert!(warnings[0].contains("though TCP has") && warnings[0].ends_with("use another fabric"));
}

#[rstest]
fn a_receiver_with_no_spare_descriptor_says_so(#[values(false, true)] names_source: bool) {
    let mut job = Job::new(Traits::TCP, 2);
    job.world.lock().is_unconnected = true;
    job.world.lock().node(0).has_no_descriptor = true;
    job.ranks[0].awaits.extend(names_source.then_some(1));
    job.run_for(5 * TIMEOUT);
    let said = match names_source {
        true => job.failure(0, 1).0.to_string(),
        false => job.world.lock().node(0).warnings.concat(),
    };
    assert!(said.ends_with("(ulimit -n)"), "{said}");
}

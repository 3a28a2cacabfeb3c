//! Counters, and deferred operations.

use std::time::Duration;

use tagmq::Error;

use crate::active::{collect, next};
use crate::pair::{EXACT, PATIENCE, Pair, end};

#[test]
fn every_kind_of_operation_counts_once() {
    let pair = Pair::new();
    let (ours, landed) = (pair.a.domain().counter(), pair.b.domain().counter());
    let memory = pair.b.counting(&landed).register(vec![0]).unwrap();
    let (a, to_b, key) = (pair.a.counting(&ours), pair.to_b, memory.key());
    let _received = a.receive(None, 0, 0, vec![0]);
    _ = pair.b.send(pair.to_a, 0, vec![1]);
    _ = a.send(to_b, 0, vec![1]);
    _ = a.send_vectored(to_b, 0, vec![vec![1]]);
    _ = a.send_active(to_b, 0, vec![1]);
    _ = a.put(to_b, key, 0, vec![1]);
    drop(a.get(to_b, key, 0, vec![0]));
    _ = a.put(to_b, key, 1, vec![1]);
    drop(a.receive(None, 5, EXACT, vec![0]));
    _ = pair.a.send(to_b, 0, vec![1]);
    pair.settle();
    assert_eq!((ours.value(), ours.failures(), landed.value()), (6, 2, 1));
    assert!(ours.wait_timeout(6, PATIENCE) && !ours.wait_timeout(7, Duration::from_millis(3)));
}

#[test]
fn deferred_operations_start_in_the_order_of_their_thresholds() {
    let pair = Pair::new();
    let (counter, other) = (pair.a.domain().counter(), pair.a.domain().counter());
    let arrivals = collect(&pair.b, 0);
    for (threshold, name) in [(3, 4), (2, 2), (u64::MAX, 5), (2, 3), (0, 1)] {
        let deferred = pair.a.after(&counter, threshold);
        _ = deferred.send_active(pair.to_b, 0, vec![name]);
    }
    other.add(9);
    for (amount, names) in [(1, &[1][..]), (2, &[2, 3, 4]), (u64::MAX, &[5])] {
        counter.add(amount);
        pair.settle();
        assert_eq!(Vec::from_iter(arrivals.try_iter().flatten()), names);
    }
}

#[test]
fn a_long_chain_runs_by_itself() {
    const LINKS: u64 = 20_000;
    let pair = Pair::new();
    let counter = pair.a.domain().counter();
    for link in 1..=LINKS {
        let deferred = pair.a.counting(&counter).after(&counter, link);
        _ = deferred.send(pair.to_b, link, Vec::new());
    }
    counter.add(1);
    pair.bytes(pair.b.receive(None, LINKS, EXACT, Vec::new()));
    assert_eq!(counter.value(), LINKS + 1);
}

#[test]
fn a_put_that_lands_can_start_the_answer() {
    let pair = Pair::new();
    let landed = pair.b.domain().counter();
    let memory = pair.b.counting(&landed).register(vec![0]).unwrap();
    _ = pair.b.after(&landed, 1).send_active(pair.to_a, 0, vec![8]);
    let answers = collect(&pair.a, 0);
    _ = pair.a.put(pair.to_b, memory.key(), 0, vec![1]);
    assert_eq!(next(&pair, &answers), [8]);
}

#[test]
fn a_deferred_operation_ends_when_cancelled_or_closed() {
    let pair = Pair::new();
    let (counter, memory) = (pair.a.domain().counter(), pair.b.register(vec![0]).unwrap());
    let deferred = |threshold| pair.a.after(&counter, threshold);
    let put = deferred(1).put(pair.to_b, memory.key(), 0, vec![1]);
    put.cancel();
    counter.add(1);
    pair.settle();
    let failure = put.wait().unwrap_err();
    assert_eq!((failure.error, failure.buffer), (Error::Cancelled, vec![1]));
    assert_eq!(memory.into_bytes(), [0]);

    let sent = deferred(2).send(pair.to_b, 0, vec![1]);
    _ = pair.a.domain().close();
    counter.add(1);
    assert_eq!(end(sent), Err(Error::Closed));
    assert!(!counter.wait_timeout(3, Duration::MAX));
}

#[test]
fn a_failure_that_is_not_made_up_for_fails_what_waited_for_it() {
    let pair = Pair::new();
    let memory = pair.b.register(vec![0]).unwrap();
    let [repeated, neglected] = [(); 2].map(|()| pair.a.domain().counter());
    let put =
        |counter, offset| (pair.a.counting(counter)).put(pair.to_b, memory.key(), offset, vec![1]);
    let after = |counter, threshold| pair.a.after(counter, threshold).send(pair.to_b, 0, vec![]);
    let (saved, next_round) = (after(&repeated, 1), after(&repeated, 2));
    let (lost, far_off) = (after(&neglected, 1), after(&neglected, 2));
    assert_eq!(pair.error(put(&repeated, 1)), Error::OutOfRange);
    pair.bytes(put(&repeated, 0));
    pair.bytes(saved);
    assert_eq!(pair.error(put(&neglected, 1)), Error::OutOfRange);
    assert_eq!(end(lost), Err(Error::TriggerFailed));
    assert!(!neglected.wait_timeout(1, Duration::MAX));
    assert!(!next_round.test() && !far_off.test());
}

#[test]
fn peers_and_counters_of_another_domain_are_refused() {
    let Pair { a, b, to_a, to_b } = Pair::new();
    let theirs = b.domain().counter();
    for request in [
        a.send(to_a, 0, vec![1]),
        a.receive(Some(to_a), 0, 0, vec![1]),
        a.counting(&theirs).send(to_b, 0, vec![1]),
        a.after(&theirs, 1).send(to_b, 0, vec![1]),
    ] {
        assert_eq!(end(request), Err(Error::OtherDomain));
    }
    assert_eq!(a.probe(Some(to_a), 0, 0), Err(Error::OtherDomain));
    let memory = a.counting(&theirs).register(vec![1]);
    assert_eq!(memory.unwrap_err(), Error::OtherDomain);
    assert_eq!(b.probe(None, 0, 0), Ok(None));
}

//! Tagged messages.

use std::thread;
use std::time::{Duration, Instant};

use rstest::rstest;
use tagmq::Error;

use crate::pair::{Changes, EXACT, LONG, Pair, end, endpoint, pattern, until};

#[rstest]
#[case::single_copy(&[("single_copy", "on")])]
#[case::two_copies(&[("single_copy", "off")])]
#[case::no_credit(&[("unexpected_limit", "0")])]
#[case::threads(&[("progress_thread", "1")])]
fn every_size_arrives_whole(#[case] changes: Changes<'_>, #[values(false, true)] is_late: bool) {
    let pair = Pair::with(changes);
    for len in [
        0,
        1,
        33,
        2048,
        2049,
        256 << 10,
        (256 << 10) + 1,
        5 << 20 | 1,
    ] {
        let data = pattern(len);
        let sent = pair.a.send(pair.to_b, 7, data.clone());
        if is_late {
            pair.until(|| pair.b.probe(None, 7, EXACT).unwrap().is_some());
        }
        let received = pair.b.receive(None, 7, EXACT, vec![9; len + 3]);
        let (status, buffer) = pair.end(received).unwrap();
        assert_eq!((status.peer, status.tag, status.len), (pair.to_a, 7, len));
        assert!(buffer[..len] == data && buffer[len..] == [9; 3], "{len}");
        let (status, buffer) = pair.end(sent).unwrap();
        assert_eq!((status.peer, status.tag, status.len), (pair.to_b, 7, len));
        assert!(buffer == data);
    }
}

#[test]
fn any_mask_takes_the_oldest_message_that_fits() {
    let (pair, mut random) = (Pair::new(), fastrand::Rng::with_seed(1));
    let mut tags = vec![0, u64::MAX, 1 << 63];
    tags.extend((0..300).map(|_| random.u64(..)));
    for &tag in &tags {
        pair.bytes(pair.a.send(pair.to_b, tag, tag.to_le_bytes().into()));
    }
    pair.settle();
    while !tags.is_empty() {
        let wanted = tags[random.usize(..tags.len())];
        let mask = random.u64(..) & random.u64(..) << random.u32(..64);
        let oldest = tags.iter().position(|tag| (tag ^ wanted) & mask == 0);
        let expected = tags.remove(oldest.unwrap());
        let probed = pair.b.probe(Some(pair.to_a), wanted, mask).unwrap();
        let received = pair.b.receive(None, wanted, mask, vec![0; 8]);
        let (status, bytes) = pair.end(received).unwrap();
        assert_eq!((Some(status), status.tag), (probed, expected));
        assert_eq!(bytes, expected.to_le_bytes());
    }
    assert_eq!(pair.b.probe(None, 0, 0), Ok(None));
}

#[rstest]
#[case(&[])]
#[case(&[0, 0])]
#[case(&[1, 0, 0, 5, 0])]
#[case(&[3000, 1, 70_000])]
#[case(&[LONG, 0, 7, LONG])]
fn parts_arrive_end_to_end(#[case] lens: &[usize], #[values(false, true)] is_local: bool) {
    let a = endpoint(&[]);
    let b = if is_local { a.clone() } else { endpoint(&[]) };
    let pair = Pair::of(a, b);
    let parts = Vec::from_iter(lens.iter().copied().map(pattern));
    let sent = pair.a.send_vectored(pair.to_b, 1, parts.clone());
    let received = pair.b.receive(None, 1, EXACT, vec![0; lens.iter().sum()]);
    assert!(pair.bytes(received) == parts.concat());
    assert!(pair.end(sent).unwrap().1 == parts);
}

#[rstest]
#[case(10, 0)]
#[case(10, 9)]
#[case(100_000, 5000)]
#[case(LONG, 0)]
#[case(LONG, LONG - 1)]
fn a_short_buffer_gets_the_start_and_an_error(#[case] len: usize, #[case] room: usize) {
    let pair = Pair::new();
    let sent = pair.a.send(pair.to_b, 3, pattern(len));
    let received = pair.b.receive(None, 0, 0, vec![0; room]);
    let failure = pair.end(received).unwrap_err();
    let Error::Truncated { status, .. } = failure.error else {
        panic!("{failure}");
    };
    assert_eq!((status.peer, status.tag, status.len), (pair.to_a, 3, len));
    assert!(failure.buffer == pattern(len)[..room]);
    pair.bytes(sent);
}

#[test]
fn endpoints_of_one_domain_keep_their_messages_apart() {
    let first = Pair::new();
    let sibling = |of: &tagmq::Endpoint| of.domain().endpoint().unwrap();
    let second = Pair::of(sibling(&first.a), sibling(&first.b));
    assert_eq!(second.a.connect(&first.b.address()), Ok(first.to_b));
    _ = first.a.send(second.to_b, 0, vec![12]);
    _ = first.a.send(first.to_b, 0, vec![11]);
    _ = second.a.send(first.to_b, 0, vec![21]);
    let take = |pair: &Pair, from| pair.bytes(pair.b.receive(from, 0, 0, vec![0]));
    assert_eq!(take(&first, Some(second.to_a)), [21]);
    assert_eq!(take(&first, None), [11]);
    assert_eq!(take(&second, Some(first.to_a)), [12]);
}

#[test]
fn traffic_waits_until_the_receiver_has_connected() {
    let (a, b) = (endpoint(&[]), endpoint(&[]));
    let sent = a.send(a.connect(&b.address()).unwrap(), 1, vec![5]);
    let received = b.receive(None, 1, EXACT, vec![0]);
    let (start, timeout) = (Instant::now(), Duration::from_millis(20));
    assert!(!sent.wait_timeout(timeout) && !received.wait_timeout(Duration::ZERO));
    assert!(start.elapsed() >= timeout);
    b.connect(&a.address()).unwrap();
    assert!(sent.wait_timeout(Duration::MAX));
    assert_eq!(end(received), Ok(vec![5]));
}

#[test]
fn cancelling_in_time_has_no_effect_and_too_late_changes_nothing() {
    let pair = Pair::new();
    let received = pair.b.receive(None, 1, EXACT, vec![4]);
    let sent = pair.a.send(pair.to_b, 2, pattern(LONG));
    pair.settle();
    for (request, buffer) in [(received, vec![4]), (sent, pattern(LONG))] {
        request.cancel();
        request.cancel();
        let failure = pair.end(request).unwrap_err();
        assert!(failure.error == Error::Cancelled && failure.buffer == buffer);
    }
    assert_eq!(pair.b.probe(None, 0, 0), Ok(None));

    let sent = pair.a.send(pair.to_b, 2, pattern(LONG));
    pair.settle();
    let received = pair.b.receive(None, 2, EXACT, vec![0; LONG]);
    sent.cancel();
    received.cancel();
    assert!(pair.bytes(received) == pair.bytes(sent));
}

#[test]
fn requests_may_be_dropped_or_forgotten() {
    let pair = Pair::new();
    drop(pair.b.receive(None, 1, EXACT, vec![0; LONG]));
    drop(pair.a.send(pair.to_b, 1, pattern(LONG)));
    assert!(pair.bytes(pair.b.receive(None, 1, EXACT, vec![0; LONG])) == pattern(LONG));

    std::mem::forget(pair.b.receive(None, 2, EXACT, vec![0; LONG]));
    pair.bytes(pair.a.send(pair.to_b, 2, pattern(LONG)));

    let sent = pair.a.send(pair.to_b, 3, pattern(LONG));
    pair.settle();
    drop(pair.b.receive(None, 3, EXACT, vec![0; LONG]));
    pair.bytes(sent);
    assert!(pair.bytes(pair.b.receive_vec(None, 3, EXACT)) == pattern(LONG));
}

#[test]
fn an_empty_message_that_the_program_has_heard_of_is_used_up() {
    let pair = Pair::new();
    let signal = || pair.b.receive(None, 1, EXACT, Vec::new());
    let unseen = signal();
    pair.bytes(pair.a.send(pair.to_b, 1, Vec::new()));
    pair.settle();
    drop(unseen);
    assert!(signal().test());
    assert_eq!(pair.b.probe(None, 0, 0), Ok(None));
}

#[test]
fn one_buffer_goes_to_many_peers_and_is_freed_outside_the_lock() {
    struct Owner(Vec<u8>, tagmq::Counter);
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    impl Drop for Owner {
        fn drop(&mut self) {
            self.1.add(1);
        }
    }
    let sender = endpoint(&[]);
    let freed = sender.domain().counter();
    let news = tagmq::Bytes::from_owner(Owner(pattern(LONG), freed.clone()));
    let pairs = [(); 3].map(|()| Pair::of(sender.clone(), endpoint(&[])));
    let [kept, ..] = (pairs.each_ref()).map(|pair| sender.send_bytes(pair.to_b, 0, news.clone()));
    let address = news.as_ptr();
    drop(news);
    assert!(pairs[0].bytes(pairs[0].b.receive_vec(None, 0, 0)) == pattern(LONG));
    assert_eq!(pairs[0].end(kept).unwrap().1.as_ptr(), address);
    for pair in &pairs[1..] {
        assert_eq!(freed.value(), 0);
        assert!(pair.bytes(pair.b.receive_vec(None, 0, 0)) == pattern(LONG));
    }
    pairs[0].until(|| freed.value() == 1);
}

#[test]
fn threads_share_two_domains() {
    let Pair { a, b, to_a, to_b } = &Pair::new();
    let message = |tag: u64, round: usize| pattern(tag as usize + round * round * 200);
    thread::scope(|scope| {
        for tag in 0..3 {
            scope.spawn(move || {
                (0..50).for_each(|round| _ = end(a.send(*to_b, tag, message(tag, round))).unwrap());
            });
            scope.spawn(move || {
                for expected in (0..50).map(|round| message(tag, round)) {
                    let room = vec![0; expected.len()];
                    assert!(end(b.receive(Some(*to_a), tag, EXACT, room)).unwrap() == expected);
                }
            });
        }
    });
}

#[test]
fn many_senders_each_keep_their_order() {
    let receiver = endpoint(&[]);
    let pairs = Vec::from_iter((0..24).map(|_| Pair::of(endpoint(&[]), receiver.clone())));
    let mut domains = Vec::from_iter(pairs.iter().map(|pair| pair.a.domain()));
    domains.push(receiver.domain());
    let burst = |senders: &[&Pair]| {
        for round in 0..40 {
            let message = pattern(round * 37);
            for pair in senders {
                _ = pair.a.send(pair.to_b, round as u64, message.clone());
            }
            receiver.domain().progress();
        }
        for (round, pair) in (0..40).flat_map(|round| senders.iter().map(move |p| (round, p))) {
            let received = receiver.receive(Some(pair.to_a), 0, 0, vec![0; round * 37]);
            until(&domains, || received.test());
            assert_eq!(end(received), Ok(pattern(round * 37)));
        }
    };
    burst(&Vec::from_iter(&pairs));
    burst(&Vec::from_iter(pairs.iter().rev()));
}

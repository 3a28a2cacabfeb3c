//! Opening, addresses, dropping and closing.

use std::any::Any;
use std::thread;

use rstest::rstest;
use tagmq::{Closing, Domain, Error};

use crate::pair::{EXACT, LONG, Pair, end, endpoint, number_of, pattern, settings, until};

#[test]
fn every_handle_may_be_shared_between_threads() {
    fn check<T: Send + Sync + std::fmt::Debug>() {}
    check::<(Domain, tagmq::Endpoint, tagmq::Request, tagmq::Memory)>();
    check::<(tagmq::Counter, tagmq::ActiveMessage, tagmq::Failure)>();
    fn unwinds<T: std::panic::UnwindSafe + std::panic::RefUnwindSafe + Unpin>() {}
    unwinds::<(Domain, tagmq::Endpoint, tagmq::Request, tagmq::Memory)>();
    unwinds::<(tagmq::Counter, tagmq::ActiveMessage, tagmq::Failure)>();
    let ours = endpoint(&[]);
    let address = thread::scope(|scope| scope.spawn(|| ours.address()).join());
    assert_eq!(address.unwrap(), ours.address());
}

#[test]
fn a_named_transport_that_cannot_open_is_an_error() {
    let changes = [("transports", "ofi"), ("ofi_provider", "nonesuch")];
    let error = Domain::open(&settings(&changes)).unwrap_err();
    assert!(matches!(&error, Error::Open { cause, .. } if cause.contains("ofi")));
    let source = std::error::Error::source(&error).unwrap();
    assert!(error.to_string().ends_with(&source.to_string()));
}

#[test]
fn a_bad_address_gives_a_typed_error() {
    let (ours, theirs) = (endpoint(&[]), endpoint(&[]));
    let address = theirs.address();
    const VERSION: [usize; 2] = [5, 6];
    for at in 0..address.len() {
        assert_eq!(ours.connect(&address[..at]), Err(Error::MalformedAddress));
        let mut changed = address.clone();
        changed[at] ^= 0x40;
        match ours.connect(&changed).unwrap_err() {
            Error::OtherVersion { version, .. } => {
                assert_eq!(version.to_le_bytes(), VERSION.map(|at| changed[at]));
                assert!(VERSION.contains(&at));
            }
            error => assert!(error == Error::MalformedAddress && !VERSION.contains(&at)),
        }
    }
    let longer = [&address[..], &[0]].concat();
    assert_eq!(ours.connect(&longer), Err(Error::MalformedAddress));
    drop(theirs);
    let connected = ours.connect(&address);
    assert!(matches!(connected, Err(Error::Unreachable { .. })));
}

#[rstest]
fn handles_may_be_dropped_in_any_order(#[values("0", "1")] progress_thread: &str) {
    let (watcher, mut random) = (endpoint(&[]), fastrand::Rng::with_seed(3));
    for _ in 0..25 {
        let first = endpoint(&[("progress_thread", progress_thread), ("close_timeout", "0")]);
        let pair = Pair::of(watcher.clone(), first.clone());
        let (domain, second) = (first.domain().clone(), first.domain().endpoint().unwrap());
        let (counter, to_watcher) = (domain.counter(), pair.to_a);
        let owned = (counter.clone(), first.register(vec![0]).unwrap());
        first.set_handler(0, move |_| _ = &owned);
        let orphan = second.receive(None, 0, 0, vec![3]);
        let watch = watcher.receive(Some(pair.to_b), 9, EXACT, Vec::new());
        drop(pair);
        let mut handles: Vec<Box<dyn Any>> = vec![
            Box::new(first.send(to_watcher, 0, vec![0; LONG])),
            Box::new(second.after(&counter, 1).send(to_watcher, 0, vec![0])),
            Box::new(first.receive(None, 0, 0, vec![0])),
            Box::new(second.register(vec![0])),
            Box::new(counter),
            Box::new(first),
            Box::new(second),
            Box::new(domain),
        ];
        random.shuffle(&mut handles);
        drop(handles);
        let failure = orphan.wait().unwrap_err();
        assert_eq!((failure.error, failure.buffer), (Error::Closed, vec![3]));
        assert_eq!(end(watch), Err(Error::PeerClosed));
    }
}

#[test]
fn a_graceful_close_delivers_what_was_sent() {
    let Pair { a, b, to_a, to_b } = Pair::new();
    _ = a.send(to_b, 1, vec![1]);
    let long = a.send(to_b, 2, pattern(LONG));
    let unmatched = a.receive(None, 0, 0, vec![0]);
    let never = b.receive(Some(to_a), 3, EXACT, vec![0]);
    let domain = a.domain().clone();
    let closer = thread::spawn(move || domain.close());
    assert_eq!(end(never), Err(Error::PeerClosed));
    assert!(end(b.receive(Some(to_a), 2, EXACT, vec![0; LONG])) == Ok(pattern(LONG)));
    assert_eq!(closer.join().unwrap(), Closing::Graceful);
    assert!(end(long).is_ok());
    assert_eq!(end(unmatched), Err(Error::Closed));

    assert!(b.probe(Some(to_a), 0, 0).unwrap().is_some());
    assert_eq!(end(b.receive(Some(to_a), 0, 0, vec![0])), Ok(vec![1]));
    assert_eq!(b.probe(Some(to_a), 0, 0), Err(Error::PeerClosed));
    assert_eq!(end(b.send(to_a, 0, vec![0])), Err(Error::PeerClosed));
}

#[rstest]
fn a_close_that_cannot_deliver_is_forced(#[values("0", "0.05")] timeout: &str) {
    let Pair { a, b, to_a, to_b } = Pair::with(&[("close_timeout", timeout)]);
    let (ours, theirs) = (a.register(vec![4]).unwrap(), b.register(vec![0]).unwrap());
    let sent = a.send(to_b, 0, pattern(LONG));
    let got = a.get(to_b, theirs.key(), 0, vec![0]);
    assert_eq!([(); 2].map(|()| a.domain().close()), [Closing::Forced; 2]);
    assert_eq!(a.domain().discarded(), 2);
    let failure = sent.wait().unwrap_err();
    assert!(failure.error == Error::Closed && failure.buffer == pattern(LONG));

    for request in [got, a.send(to_b, 0, vec![]), a.receive(None, 0, 0, vec![])] {
        assert_eq!(end(request), Err(Error::Closed));
    }
    assert_eq!(a.connect(&b.address()), Err(Error::Closed));
    assert_eq!(a.domain().endpoint().unwrap_err(), Error::Closed);
    assert_eq!(a.register(vec![]).unwrap_err(), Error::Closed);
    assert_eq!(a.try_register(vec![5]).unwrap_err().buffer, [5]);
    assert_eq!(ours.len(), 1);
    assert!(!a.domain().progress() && ours.into_bytes() == [4]);
    let received = b.receive(Some(to_a), 0, 0, vec![0; LONG]);
    assert_eq!(end(received), Err(Error::PeerClosed));
}

#[test]
fn a_close_wakes_other_threads_and_frees_handlers() {
    let ours = endpoint(&[]);
    let (owned, is_owned) = std::sync::mpsc::channel::<()>();
    let cycle = (ours.clone(), owned);
    ours.set_handler(0, move |_| _ = &cycle);
    let received = ours.receive(None, 0, 0, Vec::new());
    let waiter = thread::spawn(move || received.wait().unwrap_err().error);
    assert_eq!(ours.domain().close(), Closing::Graceful);
    assert_eq!(waiter.join().unwrap(), Error::Closed);
    assert_eq!(
        is_owned.try_recv(),
        Err(std::sync::mpsc::TryRecvError::Disconnected)
    );
}

#[rstest]
fn a_dropped_endpoint_is_a_closed_peer(
    #[values(false, true)] has_spoken: bool,
    #[values(false, true)] is_local: bool,
) {
    let a = endpoint(&[]);
    let stays = if is_local { a.clone() } else { endpoint(&[]) };
    let Pair { a, b, to_a, to_b } = Pair::of(a, stays.domain().endpoint().unwrap());
    if has_spoken {
        _ = b.send(to_a, 1, vec![1]);
    }
    let received = a.receive(Some(to_b), 2, EXACT, Vec::new());
    _ = a.send(to_b, 0, vec![0]);
    let sent = a.send(to_b, 0, pattern(LONG));
    drop(b);
    until(&[stays.domain()], || sent.test() && received.test());
    for request in [sent, received, a.send(to_b, 0, Vec::new())] {
        assert_eq!(end(request), Err(Error::PeerClosed));
    }
    let last_word = end(a.receive(Some(to_b), 1, EXACT, vec![0]));
    assert_eq!(last_word.ok(), has_spoken.then(|| vec![1]));

    let pair = Pair::of(a, stays);
    _ = pair.a.send(pair.to_b, 0, vec![2]);
    assert_eq!(pair.bytes(pair.b.receive(None, 0, 0, vec![0])), [2]);
}

#[rstest]
fn an_endpoint_that_never_spoke_is_missed(#[values(false, true)] has_connected: bool) {
    let (ours, stays) = (endpoint(&[]), endpoint(&[]));
    let silent = stays.domain().endpoint().unwrap();
    if has_connected {
        stays.connect(&ours.address()).unwrap();
    }
    let address = silent.address();
    drop(silent);
    let (peer, counter) = (ours.connect(&address).unwrap(), ours.domain().counter());
    let later = ours.after(&counter, 1);
    let requests = [
        ours.receive(Some(peer), 0, 0, Vec::new()),
        later.receive(Some(peer), 0, 0, Vec::new()),
        later.send(peer, 0, Vec::new()),
    ];
    stays.connect(&ours.address()).unwrap();
    for request in requests {
        until(&[stays.domain()], || request.test());
        assert_eq!(end(request), Err(Error::PeerClosed));
    }
    assert_eq!(ours.probe(Some(peer), 0, 0), Err(Error::PeerClosed));
    assert_eq!(stays.domain().close(), Closing::Graceful);
}

#[test]
fn a_receive_from_anyone_outlives_a_sender_whose_message_never_came() {
    let Pair { a, b, to_b, .. } = Pair::with(&[("close_timeout", "0")]);
    _ = a.send(to_b, 0, pattern(LONG));
    assert_eq!(a.domain().close(), Closing::Forced);
    let received = b.receive(None, 0, 0, vec![0; LONG]);
    assert!(!received.wait_timeout(std::time::Duration::from_millis(250)));
    _ = b.send(b.connect(&b.address()).unwrap(), 0, vec![3]);
    assert_eq!(end(received).unwrap()[0], 3);
}

/// With the limit spent, a send would wait for its receive.
#[test]
fn messages_for_a_dropped_endpoint_give_their_room_back() {
    let pair = Pair::with(&[("unexpected_limit", "1M"), ("close_timeout", "0")]);
    let doomed = Pair::of(pair.a.clone(), pair.b.domain().endpoint().unwrap());
    for _ in 0..20 {
        _ = doomed.a.send(doomed.to_b, 0, vec![0; 100_000]);
    }
    let is_roomy = || {
        let sent = pair.a.send(pair.to_b, 0, vec![0; 100_000]);
        pair.settle();
        sent.cancel();
        pair.end(sent).is_ok()
    };
    assert!(!is_roomy());
    drop(doomed);
    pair.until(is_roomy);
}

#[test]
fn a_server_meets_any_number_of_clients_in_turn() {
    let server = endpoint(&[]);
    let (mut peers, mut numbers) = (Vec::new(), std::collections::HashSet::new());
    for round in 0..700_u32 {
        let pair = Pair::of(endpoint(&[("helper", "0")]), server.clone());
        let (to_client, message) = (pair.to_a, round.to_le_bytes().to_vec());
        pair.bytes(
            pair.a
                .send(pair.to_b, if round == 0 { 7 } else { 0 }, message.clone()),
        );
        // The first client's message stays unreceived, which keeps that client on record.
        if round > 0 {
            let (status, bytes) = pair
                .end(server.receive(None, 0, EXACT, vec![0; 4]))
                .unwrap();
            assert_eq!((status.peer, bytes), (to_client, message));
        }
        if let Some(&old) = peers.get(round as usize / 3 + 1) {
            assert_eq!(end(server.send(old, 0, vec![1])), Err(Error::PeerClosed));
        }
        numbers.insert(number_of(to_client));
        peers.push(to_client);
        drop(pair);
        assert_eq!(
            end(server.receive(Some(to_client), 9, EXACT, Vec::new())),
            Err(Error::PeerClosed)
        );
    }
    assert!(numbers.len() < 600, "{} numbers", numbers.len());
    assert_eq!(
        std::collections::HashSet::<_>::from_iter(&peers).len(),
        peers.len()
    );
    assert_eq!(
        end(server.receive(Some(peers[0]), 7, EXACT, vec![9; 4])),
        Ok(vec![0; 4])
    );
}

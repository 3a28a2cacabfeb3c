//! The order in which requests are served, and what a close or a drop does with them.

use std::panic::{self, AssertUnwindSafe};
use std::process::Command;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use rstest::rstest;
use tagmq::{Closing, Error};

use crate::active::{collect, next};
use crate::pair::{EXACT, LONG, PATIENCE, Pair, end, endpoint, pattern};

#[test]
fn what_a_handler_starts_keeps_its_place_while_no_handler_waits() {
    let pair = Pair::new();
    let memory = Arc::new(pair.b.register(vec![0]).unwrap());
    let (key, to_b, (keep, kept)) = (memory.key(), pair.to_b, mpsc::channel());
    (pair.b).set_handler(1, move |message| memory.write(0, &message.data).unwrap());
    pair.a.set_handler(0, move |message| {
        _ = message.endpoint.send_active(to_b, 1, vec![2]);
        (keep.send(message.endpoint.get(to_b, key, 0, vec![0]))).unwrap();
    });
    _ = pair.a.send_active(to_b, 1, pattern(1));
    _ = (pair.a).send_active(pair.a.connect(&pair.a.address()).unwrap(), 0, Vec::new());
    pair.a.domain().progress();
    assert_eq!(pair.bytes(kept.try_recv().unwrap()), [2]);
}

#[test]
fn a_late_handler_changes_no_order() {
    let pair = Pair::new();
    let memory = Arc::new(pair.b.register(vec![0]).unwrap());
    let (key, theirs, (keep, kept)) = (memory.key(), memory.clone(), mpsc::channel());
    // The first is parked. The second waits behind a put, which waits for a handler.
    pair.b.set_handler(2, move |message| {
        let (memory, keep) = (theirs.clone(), keep.clone());
        message.endpoint.set_handler(1, move |message| {
            let mut seen = [0];
            memory.read(0, &mut seen).unwrap();
            keep.send((message.data[0], seen[0])).unwrap();
        });
    });
    _ = pair.a.send_active(pair.to_b, 1, vec![1]);
    _ = pair.a.send_active(pair.to_b, 2, Vec::new());
    _ = pair.a.put(pair.to_b, key, 0, vec![5]);
    _ = pair.a.send_active(pair.to_b, 1, vec![2]);
    _ = pair.a.put(pair.to_b, key, 0, vec![6]);
    assert_eq!([(); 2].map(|()| next(&pair, &kept)), [(1, 0), (2, 5)]);
}

#[test]
fn messages_wait_again_when_their_handler_is_removed() {
    let pair = Pair::new();
    (pair.b).set_handler(1, |message| assert!(message.endpoint.remove_handler(1)));
    (0..3).for_each(|byte| _ = pair.a.send_active(pair.to_b, 1, vec![byte]));
    pair.settle();
    assert!(!pair.b.remove_handler(1));
    _ = pair.a.send_active(pair.to_b, 1, vec![3]);
    pair.settle();
    let late = collect(&pair.b, 1);
    assert_eq!([(); 3].map(|()| next(&pair, &late)[0]), [1, 2, 3]);
}

#[rstest]
fn a_peers_going_is_reported_after_its_handlers(#[values(false, true)] is_closed: bool) {
    let Pair { a, b, to_a, to_b } = Pair::new();
    let (arrivals, never) = (collect(&b, 1), b.receive_vec(Some(to_a), 0, 0));
    (0..400).for_each(|_| _ = end(a.send_active(to_b, 1, Vec::new())).unwrap());
    let _domain = (!is_closed).then(|| a.domain().clone());
    drop(a);
    assert_eq!(end(never), Err(Error::PeerClosed));
    assert_eq!(arrivals.try_iter().count(), 400);
}

#[rstest]
fn a_handler_that_waits_for_a_departed_peer_is_told(#[values(false, true)] is_closed: bool) {
    let Pair { a, b, to_b, .. } = Pair::new();
    let (keep, kept) = mpsc::channel();
    b.set_handler(1, move |message| {
        let never = message.endpoint.receive_vec(Some(message.peer), 0, 0);
        keep.send(end(never)).unwrap();
    });
    _ = a.send_active(to_b, 1, Vec::new());
    _ = a.put(to_b, b.register(vec![0]).unwrap().key(), 0, vec![0]);
    let _domain = (!is_closed).then(|| a.domain().clone());
    drop(a);
    b.domain().progress();
    assert_eq!(kept.try_recv(), Ok(Err(Error::PeerClosed)));
}

#[rstest]
fn a_drop_runs_the_handlers_of_what_has_arrived(#[values("0", "1")] progress_thread: &str) {
    let pair = Pair::of(
        endpoint(&[]),
        endpoint(&[("progress_thread", progress_thread)]),
    );
    let Pair { a, b, to_b, .. } = pair;
    let (replies, (keep, kept)) = (collect(&a, 0), mpsc::channel());
    b.set_handler(1, move |message| {
        _ = message.reply(0, Vec::new());
        keep.send(()).unwrap();
    });
    (0..50).for_each(|_| _ = end(a.send_active(to_b, 1, Vec::new())).unwrap());
    drop(b);
    assert_eq!(end(a.receive_vec(Some(to_b), 0, 0)), Err(Error::PeerClosed));
    assert_eq!((kept.iter().count(), replies.try_iter().count()), (50, 50));
}

#[test]
fn a_drop_waits_for_a_handler_on_the_progress_thread() {
    let Pair { a, b, to_b, .. } = Pair::of(endpoint(&[]), endpoint(&[("progress_thread", "1")]));
    let ((tell, told), left) = (mpsc::channel(), b.receive_vec(None, 0, 0));
    b.set_handler(1, move |_message| {
        tell.send(()).unwrap();
        thread::sleep(Duration::from_millis(50));
    });
    _ = a.send_active(to_b, 1, Vec::new());
    told.recv_timeout(PATIENCE).unwrap();
    drop(b);
    assert_eq!(told.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    assert_eq!(end(left), Err(Error::Closed));
}

#[test]
fn a_close_from_a_handler_counts_what_it_discards() {
    let Pair { a, b, to_b, .. } = Pair::new();
    let (keep, kept) = mpsc::channel();
    b.set_handler(1, move |message| {
        keep.send(message.endpoint.domain().close()).unwrap()
    });
    (0..5).for_each(|_| _ = end(a.send_active(to_b, 1, Vec::new())).unwrap());
    b.domain().progress();
    assert_eq!(Vec::from_iter(kept), [Closing::Forced]);
    assert_eq!(b.domain().discarded(), 4);
}

#[test]
fn a_close_ends_under_a_flood_and_handles_all_that_it_took() {
    let Pair { a, b, to_b, .. } = Pair::new();
    let arrivals = collect(&b, 1);
    let flood = thread::spawn(move || {
        let numbers = (0_u32..).map(|number| number.to_le_bytes().to_vec());
        (numbers.take_while(|it| end(a.send_active(to_b, 1, it.clone())).is_ok())).count()
    });
    while !b.domain().progress() {}
    assert_eq!(b.domain().close(), Closing::Graceful);
    let mut numbered = arrivals.iter().zip(0_u32..);
    assert!(numbered.all(|(data, number)| data == number.to_le_bytes()));
    assert!(flood.join().unwrap() > 0);
}

#[test]
fn a_handlers_panic_loses_no_message_and_does_not_stop_a_close() {
    let Pair { a, b, to_b, .. } = Pair::new();
    b.set_handler(1, |_| panic::resume_unwind(Box::new(())));
    let (others, received) = (collect(&b, 2), b.receive_vec(None, 7, EXACT));
    _ = a.send_active(to_b, 1, Vec::new());
    _ = a.send(to_b, 7, vec![7]);
    assert!(panic::catch_unwind(|| received.wait()).is_err());
    assert_eq!(end(b.receive_vec(None, 7, EXACT)), Ok(vec![7]));

    [1, 2]
        .into_iter()
        .for_each(|id| _ = a.send_active(to_b, id, vec![8]));
    assert!(panic::catch_unwind(AssertUnwindSafe(|| b.domain().close())).is_err());
    assert_eq!(
        (others.try_recv(), b.domain().close()),
        (Ok(vec![8]), Closing::Graceful)
    );
}

#[test]
fn a_put_that_never_arrived_is_followed_by_no_handler() {
    let Pair { a, b, to_a, to_b } = Pair::with(&[("close_timeout", "0")]);
    let (memory, arrivals) = (b.register(vec![0; LONG]).unwrap(), collect(&b, 1));
    _ = a.put(to_b, memory.key(), 0, pattern(LONG));
    end(a.send_active(to_b, 1, Vec::new())).unwrap();
    assert_eq!(a.domain().close(), Closing::Forced);
    assert_eq!(end(b.receive_vec(Some(to_a), 0, 0)), Err(Error::PeerClosed));
    assert!(arrivals.try_recv().is_err());
}

#[test]
fn what_a_handler_starts_on_the_progress_thread_hears_signals() {
    let pair = Pair::with(&[("progress_thread", "1")]);
    let (keep, kept) = mpsc::channel();
    pair.b.set_handler(1, move |_| {
        let mut shell = Command::new("sh");
        keep.send(shell.args(["-c", "kill -TERM $$"]).status().unwrap())
            .unwrap();
    });
    _ = pair.a.send_active(pair.to_b, 1, Vec::new());
    assert_eq!(kept.recv_timeout(PATIENCE).unwrap().code(), None);
}

#[test]
fn a_blocking_progress_returns_when_there_is_work() {
    let Pair { a, b, to_b, .. } = Pair::new();
    let arrivals = collect(&b, 1);
    while b.domain().progress() {}
    assert!(!b.domain().progress_timeout(Duration::from_millis(10)));
    thread::scope(|scope| {
        scope.spawn(|| end(a.send_active(to_b, 1, vec![1])));
        while arrivals.try_recv().is_err() {
            assert!(b.domain().progress_timeout(PATIENCE));
        }
    });
}

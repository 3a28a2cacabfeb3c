//! Active messages.

use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, Receiver};

use rstest::rstest;
use tagmq::{Closing, Endpoint, Error};

use crate::pair::{Changes, LONG, PATIENCE, Pair, end, pattern};

pub fn collect(endpoint: &Endpoint, id: u32) -> Receiver<Vec<u8>> {
    let (keep, kept) = mpsc::channel();
    endpoint.set_handler(id, move |message| keep.send(message.data).unwrap());
    kept
}

pub fn next<T>(pair: &Pair, kept: &Receiver<T>) -> T {
    let mut found = None;
    pair.until(|| {
        found = kept.try_recv().ok();
        found.is_some()
    });
    found.unwrap()
}

#[rstest]
#[case::plain(&[])]
#[case::no_credit(&[("unexpected_limit", "0")])]
#[case::threads(&[("progress_thread", "1")])]
fn handlers_run_in_order_and_reply(#[case] changes: Changes<'_>) {
    let pair = Pair::with(changes);
    let to_a = pair.to_a;
    pair.b.set_handler(u32::MAX, move |message| {
        assert_eq!(message.peer, to_a);
        _ = message.reply(0, message.data.clone());
    });
    let replies = collect(&pair.a, 0);
    let lens = [LONG, 0, 100_000, 8, LONG + 1, 3].repeat(3);
    for &len in &lens {
        _ = pair.a.send_active(pair.to_b, u32::MAX, pattern(len));
    }
    for len in lens {
        assert!(next(&pair, &replies) == pattern(len), "{len}");
    }
    assert_eq!(pair.b.probe(None, 0, 0), Ok(None));
}

#[test]
fn messages_wait_for_their_handler_and_hold_up_no_others() {
    let pair = Pair::new();
    let others = collect(&pair.b, 2);
    _ = pair.a.send_active(pair.to_b, 1, vec![1]);
    _ = pair.a.send_active(pair.to_b, 1, pattern(LONG));
    _ = pair.a.send_active(pair.to_b, 2, vec![9]);
    assert_eq!(next(&pair, &others), [9]);
    _ = pair.a.send_active(pair.to_b, 1, vec![3]);
    let late = collect(&pair.b, 1);
    for expected in [vec![1], pattern(LONG), vec![3]] {
        assert!(next(&pair, &late) == expected);
    }

    let replacement = collect(&pair.b, 1);
    _ = pair.a.send_active(pair.to_b, 1, vec![4]);
    assert_eq!(next(&pair, &replacement), [4]);
    assert_eq!(late.try_recv(), Err(mpsc::TryRecvError::Disconnected));
}

#[test]
fn a_stalled_sender_holds_up_no_other() {
    let stalled = Pair::with(&[("single_copy", "off"), ("close_timeout", "0")]);
    let lively = Pair::of(crate::pair::endpoint(&[]), stalled.b.clone());
    let arrivals = collect(&stalled.b, 1);
    _ = stalled.a.send_active(stalled.to_b, 1, pattern(LONG));
    _ = stalled.a.send_active(stalled.to_b, 1, vec![1]);
    _ = lively.a.send_active(lively.to_b, 1, vec![2]);
    assert_eq!(next(&lively, &arrivals), [2]);
    assert!(next(&stalled, &arrivals) == pattern(LONG));
    assert_eq!(next(&stalled, &arrivals), [1]);
}

#[test]
fn a_handler_may_wait_replace_itself_and_close_on_the_progress_thread() {
    let pair = Pair::with(&[("progress_thread", "1")]);
    let memory = pair.a.register(pattern(LONG)).unwrap();
    let (key, (tell, told)) = (memory.key(), mpsc::channel());
    pair.b.set_handler(1, move |message| {
        let got = end(message.endpoint.get(message.peer, key, 0, vec![0; LONG]));
        message.endpoint.set_handler(1, drop);
        tell.send((got, message.endpoint.domain().close())).unwrap();
    });
    _ = pair.a.send_active(pair.to_b, 1, Vec::new());
    assert!(told.recv_timeout(PATIENCE) == Ok((Ok(pattern(LONG)), Closing::Graceful)));
    assert_eq!(pair.b.probe(None, 0, 0), Err(Error::Closed));
}

#[test]
fn a_handlers_panic_leaves_the_domain_usable() {
    let pair = Pair::new();
    let (keep, kept) = mpsc::channel();
    pair.b
        .set_handler(1, move |message| keep.send(message.data[0]).unwrap());
    _ = pair.a.send_active(pair.to_b, 1, Vec::new());
    _ = pair.a.send_active(pair.to_b, 1, vec![6]);
    assert!(panic::catch_unwind(AssertUnwindSafe(|| pair.settle())).is_err());
    assert_eq!(next(&pair, &kept), 6);
}

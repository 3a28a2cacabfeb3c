//! Requests as futures, and waiting for any of several.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::Duration;

use rstest::rstest;
use tagmq::{Closing, Error, Request};

use crate::pair::{EXACT, LONG, PATIENCE, Pair, end, endpoint, pattern};

struct Unpark(Thread, AtomicUsize);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.1.fetch_add(1, SeqCst);
        self.0.unpark();
    }
}

/// The least that an executor can be. Returns the output, and how often it was woken.
fn block_on<T>(future: impl Future<Output = T>) -> (T, usize) {
    let unpark = Arc::new(Unpark(thread::current(), AtomicUsize::new(0)));
    let (waker, mut future) = (Waker::from(unpark.clone()), pin!(future));
    loop {
        let wakes = unpark.1.load(SeqCst);
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return (output, wakes);
        }
        crate::pair::until(&[], || {
            thread::park_timeout(Duration::from_millis(100));
            unpark.1.load(SeqCst) > wakes
        });
    }
}

#[rstest]
fn a_future_is_woken_once_and_its_domain_is_served_meanwhile(#[values("0", "1")] helper: &str) {
    let Pair { a, b, to_a, to_b } = Pair::with(&[("helper", helper)]);
    let memory = b.register(pattern(LONG)).unwrap();
    b.set_handler(1, |message| {
        _ = message.endpoint.send(message.peer, 1, vec![1])
    });
    thread::scope(|scope| {
        scope.spawn(|| {
            for _ in 0..2 {
                _ = a.send_active(to_b, 1, Vec::new());
                end(a.receive_vec(None, 1, EXACT)).unwrap();
                let got = block_on(a.get(to_b, memory.key(), 0, vec![0; LONG])).0;
                block_on(a.send(to_b, 2, got.unwrap().1)).0.unwrap();
            }
        });
        for _ in 0..2 {
            let (result, wakes) = block_on(b.receive_vec(Some(to_a), 2, EXACT));
            assert!(result.unwrap().1 == pattern(LONG) && wakes == 1);
        }
    });
}

#[test]
fn the_latest_waker_hears_of_a_close_and_may_call_back() {
    struct CallBack(tagmq::Domain, mpsc::Sender<bool>);
    impl Wake for CallBack {
        fn wake(self: Arc<Self>) {
            self.1.send(self.0.progress()).unwrap();
        }
    }
    let (ours, (tell, told)) = (endpoint(&[]), mpsc::channel());
    let mut request = pin!(ours.receive_vec(None, 0, 0));
    let latest = Waker::from(Arc::new(CallBack(ours.domain().clone(), tell)));
    for waker in [Waker::noop(), &latest] {
        assert!((request.as_mut().poll(&mut Context::from_waker(waker))).is_pending());
    }
    assert_eq!(ours.domain().close(), Closing::Graceful);
    assert_eq!(told.try_recv(), Ok(false));
    assert_eq!(block_on(request).0.unwrap_err().error, Error::Closed);
}

#[test]
fn a_handler_on_the_drivers_thread_may_block_on_a_future() {
    let Pair { a, b, to_b, .. } = Pair::new();
    let memory = a.register(vec![9]).unwrap();
    let key = memory.key();
    b.set_handler(1, move |message| {
        let got = block_on(message.endpoint.get(message.peer, key, 0, vec![0])).0;
        let us = message.endpoint.connect(&message.endpoint.address());
        _ = message.endpoint.send(us.unwrap(), 0, got.unwrap().1);
    });
    _ = a.send_active(to_b, 1, Vec::new());
    thread::scope(|scope| {
        let waiter = scope.spawn(|| block_on(b.receive_vec(None, 0, 0)).0.unwrap().1);
        crate::pair::until(&[a.domain()], || waiter.is_finished());
        assert_eq!(waiter.join().unwrap(), [9]);
    });
}

#[tokio::test]
async fn receives_that_lose_a_select_lose_no_message() {
    const COUNT: usize = 400;
    let Pair { a, b, to_b, .. } = Pair::new();
    let message = |index: usize| pattern(index + [8, 5000, 300_000][index % 7 / 3]);
    let sender = thread::spawn(move || {
        (0..COUNT).for_each(|it| _ = end(a.send(to_b, it as u64 % 2, message(it))).unwrap());
    });
    let mut next = [0, 1];
    while next.iter().any(|&index| index < COUNT) {
        let result = tokio::select! {
            even = b.receive_vec(None, 0, EXACT) => even,
            odd = b.receive(None, 1, EXACT, vec![0; 301_000]) => odd,
            () = tokio::time::sleep(PATIENCE) => panic!("{next:?} never came"),
        };
        let (status, bytes) = result.unwrap();
        let index = &mut next[status.tag as usize];
        assert!(bytes[..status.len] == message(*index), "{index}");
        *index += 2;
    }
    sender.join().unwrap();
}

#[rstest]
fn a_wait_for_any_names_the_one_that_ended(#[values(false, true)] is_one_domain: bool) {
    let first = Pair::new();
    let second = match is_one_domain {
        true => Pair::of(first.a.clone(), first.b.domain().endpoint().unwrap()),
        false => Pair::new(),
    };
    let mut requests = vec![
        first.b.receive_vec(None, 0, 0),
        second.b.receive_vec(None, 0, 0),
    ];
    assert_eq!(Request::wait_any(&requests, Duration::from_millis(5)), None);
    for (index, pair) in [(1, &second), (0, &first)] {
        thread::scope(|scope| {
            scope.spawn(|| end(pair.a.send(pair.to_b, 0, pattern(LONG))).unwrap());
            assert_eq!(Request::wait_any(&requests, PATIENCE), Some(index));
        });
        assert!(requests.remove(index).wait().unwrap().1 == pattern(LONG));
    }
    assert_eq!(Request::wait_any(&requests, Duration::MAX), None);
}

#[test]
fn of_several_that_are_over_the_first_to_end_is_named() {
    let pair = Pair::new();
    let requests = [0, 1, 2].map(|tag| pair.b.receive_vec(None, tag, EXACT));
    [1, 2, 0]
        .into_iter()
        .for_each(|tag| _ = pair.a.send(pair.to_b, tag, Vec::new()));
    pair.settle();
    assert_eq!(Request::wait_any(&requests, Duration::ZERO), Some(1));
}

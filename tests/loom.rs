//! Checks the memory ordering of the real shared-memory rings, built here from loom's types.

#[allow(dead_code)]
#[path = "../src/transport/shm/ring.rs"]
mod ring;

mod sync {
    pub use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::{AtomicU64, Ordering};
}

use std::rc::Rc;

use loom::thread;
use ring::{Body, FastBox, FastBoxReader, FastBoxWriter, Inbox, InboxReader};
use sync::UnsafeCell;

/// `LOOM_MAX_PREEMPTIONS` widens the search, which then takes minutes.
fn model(test: fn()) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(test);
}

/// A record that carries its number both in its body and in its control word.
fn record(number: u64) -> impl FnOnce(&mut Body) -> u64 {
    move |body| {
        body.first = number;
        number << 8
    }
}

fn number_of(control: u64, body: &Body) -> u64 {
    assert_eq!(control, body.first << 8);
    body.first
}

fn until<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    loop {
        match attempt() {
            Some(result) => return result,
            None => thread::yield_now(),
        }
    }
}

fn ends<const N: usize>(fast_box: &FastBox<N>) -> (FastBoxWriter, FastBoxReader) {
    // SAFETY: each test makes one pair for its fast box, before using it.
    unsafe { (FastBoxWriter::new(fast_box), FastBoxReader::new(fast_box)) }
}

fn inbox_reader() -> InboxReader {
    // SAFETY: each test makes one, for its one inbox.
    unsafe { InboxReader::new() }
}

#[test]
fn a_fast_box_delivers_in_order_across_laps() {
    model(|| {
        let fast_box = Rc::new(FastBox::<2>::default());
        let ((mut writer, mut reader), theirs) = (ends(&fast_box), fast_box.clone());
        thread::spawn(move || {
            for number in 1..=4 {
                until(|| writer.write(&theirs, record(number)).then_some(()));
            }
        });
        for number in 1..=4 {
            assert_eq!(until(|| reader.read(&fast_box, number_of)), number);
            reader.publish(&fast_box);
        }
        assert!(!reader.is_ready(&fast_box));
    });
}

#[test]
fn an_inbox_delivers_in_order_across_laps() {
    model(|| {
        let inbox = Rc::new(Inbox::<2>::default());
        let (mut reader, theirs) = (inbox_reader(), inbox.clone());
        thread::spawn(move || {
            for number in 1..=3 {
                until(|| theirs.write(7, record(number)));
            }
        });
        for number in 1..=3 {
            let take = |writer, control, body: &Body| (writer, number_of(control, body));
            assert_eq!(until(|| reader.read(&inbox, take)), (7, number));
        }
    });
}

/// Nobody retries, as loom cannot bound two threads that spin at once.
#[test]
fn rival_writers_keep_their_own_order_and_lose_nothing() {
    model(|| {
        let inbox = Rc::new(Inbox::<2>::default());
        let writers = [0, 1].map(|writer| {
            let inbox = inbox.clone();
            let is_written = move |&number: &u64| inbox.write(writer, record(number)).is_some();
            thread::spawn(move || Vec::from_iter((1..=2).filter(is_written)))
        });
        let (mut reader, mut read) = (inbox_reader(), [Vec::new(), Vec::new()]);
        let mut read_one = || {
            reader.read(&inbox, |writer, control, body| {
                read[usize::from(writer)].push(number_of(control, body));
            })
        };
        read_one();
        let written = writers.map(|writer| writer.join().unwrap());
        while read_one().is_some() {}
        assert_eq!(read, written);
        assert!(read.concat().len() >= 2, "it refused a record with room");
    });
}

/// Longer payload lies outside the ring, and its sender reuses the place once it is consumed.
#[test]
fn staged_payload_is_handed_over_and_back() {
    model(|| {
        let shared = Rc::new((FastBox::<2>::default(), UnsafeCell::new(0)));
        let ((mut writer, mut reader), theirs) = (ends(&shared.0), shared.clone());
        thread::spawn(move || {
            let (fast_box, staged) = &*theirs;
            for number in 1..=2 {
                until(|| (fast_box.consumed() == writer.position()).then_some(()));
                // SAFETY: loom fails the test if this races.
                staged.with_mut(|staged| unsafe { *staged = number });
                assert!(writer.write(fast_box, record(number)));
            }
        });
        let (fast_box, staged) = &*shared;
        for number in 1..=2 {
            // SAFETY: as above.
            let take = |_, _: &Body| staged.with(|staged| unsafe { *staged });
            assert_eq!(until(|| reader.read(fast_box, take)), number);
            reader.publish(fast_box);
        }
    });
}

#[test]
fn a_record_finished_just_before_death_is_not_stepped_over() {
    model(|| {
        let inbox = Rc::new(Inbox::<2>::default());
        let (mut reader, theirs) = (inbox_reader(), inbox.clone());
        let mut writer = Some(thread::spawn(move || theirs.write(7, record(1))));
        thread::yield_now();
        let has_died = |_| writer.take().is_some_and(|writer| writer.join().is_ok());
        assert!(!reader.skip_abandoned(&inbox, has_died));
        let take = |_, control, body: &Body| number_of(control, body);
        assert_eq!(until(|| reader.read(&inbox, take)), 1);
    });
}

use std::rc::Rc;

use loom::thread;

use crate::attention::Attention;
use crate::ring::{Body, Reader, Ring, Writer};
use crate::sync::primitives::UnsafeCell;
use crate::{model, until};

/// A record that carries its number both in its body and in its control word.
fn write(writer: &mut Writer, ring: &Ring<2>, number: u64) {
    until(|| writer.has_room(ring).then_some(()));
    writer.write(ring, |body| {
        body.first = number;
        number << 16
    });
}

fn number_of(control: u64, body: &Body) -> u64 {
    assert_eq!(control, body.first << 16);
    body.first
}

fn ends() -> (Writer, Reader) {
    // SAFETY: each test makes one pair for each of its new rings.
    unsafe { (Writer::new(2), Reader::new(2)) }
}

#[test]
fn a_ring_delivers_in_order_across_laps() {
    model(|| {
        let ring = Rc::new(Ring::<2>::default());
        let ((mut writer, mut reader), theirs) = (ends(), ring.clone());
        thread::spawn(move || (1..=4).for_each(|number| write(&mut writer, &theirs, number)));
        for number in 1..=4 {
            assert_eq!(until(|| reader.read(&ring, number_of)), number);
            reader.publish(&ring);
        }
        assert!(!reader.is_ready(&ring));
    });
}

/// Longer payload lies outside the ring, and its sender reuses the place once it is consumed.
#[test]
fn staged_payload_is_handed_over_and_back() {
    model(|| {
        let shared = Rc::new((Ring::<2>::default(), UnsafeCell::new(0)));
        let ((mut writer, mut reader), theirs) = (ends(), shared.clone());
        thread::spawn(move || {
            let (ring, staged) = &*theirs;
            for number in 1..=2 {
                until(|| (ring.consumed() == writer.position()).then_some(()));
                // SAFETY: loom fails the test if this races.
                staged.with_mut(|staged| unsafe { *staged = number });
                write(&mut writer, ring, number);
            }
        });
        let (ring, staged) = &*shared;
        for number in 1..=2 {
            // SAFETY: as above.
            let take = |_, _: &Body| staged.with(|staged| unsafe { *staged });
            assert_eq!(until(|| reader.read(ring, take)), number);
            reader.publish(ring);
        }
    });
}

#[test]
fn a_ring_that_is_read_only_on_attention_loses_nothing() {
    model(|| {
        let shared = Rc::new((Attention::<1>::default(), <[Ring<2>; 2]>::default()));
        let (mut readers, mut read) = (Vec::new(), Vec::new());
        let senders = [0, 1].map(|link| {
            let ((mut writer, reader), theirs) = (ends(), shared.clone());
            readers.push(reader);
            thread::spawn(move || {
                write(&mut writer, &theirs.1[link], link as u64);
                theirs.0.raise(link);
            })
        });
        let mut poll = || {
            (shared.0).take(|link| read.extend(readers[link].read(&shared.1[link], number_of)));
        };
        poll();
        senders.into_iter().for_each(|it| it.join().unwrap());
        poll();
        read.sort_unstable();
        assert_eq!(read, [0, 1]);
    });
}

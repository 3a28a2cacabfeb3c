use std::rc::Rc;

use loom::thread;

use crate::model;
use crate::sync::bias::Bias;
use crate::sync::doorbell::Doorbell;
use crate::sync::primitives::{AtomicBool, AtomicU32, Ordering, UnsafeCell};

type Guarded = (Bias, UnsafeCell<u32>);

fn add_one(shared: &Guarded, flag: &AtomicBool) -> u32 {
    // SAFETY: loom fails the test if this races.
    let count = shared.1.with_mut(|count| unsafe {
        *count += 1;
        *count
    });
    flag.store(false, Ordering::Release);
    count
}

/// Each closure runs on the helper while the owner enters once.
fn exclude(is_biased: bool, helper: fn(&Guarded)) {
    let shared = Rc::new((Bias::default(), UnsafeCell::new(0)));
    shared.0.set_biased(is_biased);
    let theirs = shared.clone();
    let thread = thread::spawn(move || {
        helper(&theirs);
        add_one(&theirs, theirs.0.enter());
    });
    add_one(&shared, shared.0.enter_as_owner());
    thread.join().unwrap();
    assert_eq!(add_one(&shared, shared.0.enter_as_owner()), 3);
}

#[test]
fn the_helper_and_the_owner_exclude_each_other() {
    model(|| exclude(true, |_| ()));
    model(|| exclude(false, |_| ()));
}

#[test]
fn they_do_so_while_the_bias_comes_or_goes() {
    model(|| exclude(false, |shared| shared.0.set_biased(true)));
    model(|| exclude(true, |shared| shared.0.set_biased(false)));
}

type Mailbox = (Doorbell, AtomicU32);

fn sleep_until(mailbox: &Mailbox, count: u32) {
    loop {
        let ticket = mailbox.0.arm();
        if mailbox.1.load(Ordering::Relaxed) >= count {
            return;
        }
        mailbox.0.sleep(ticket, None);
    }
}

fn post(mailbox: &Mailbox, count: u32) {
    mailbox.1.store(count, Ordering::Relaxed);
    mailbox.0.ring();
}

#[test]
fn a_sleeper_misses_neither_of_two_rings() {
    model(|| {
        let mailbox = Rc::new(Mailbox::default());
        let theirs = mailbox.clone();
        let sender = thread::spawn(move || (1..=2).for_each(|count| post(&theirs, count)));
        sleep_until(&mailbox, 2);
        sender.join().unwrap();
    });
}

#[test]
fn one_ring_wakes_two_sleepers_whichever_armed_last() {
    model(|| {
        let mailbox = Rc::new(Mailbox::default());
        let sleepers = [(); 2].map(|()| {
            let theirs = mailbox.clone();
            thread::spawn(move || sleep_until(&theirs, 1))
        });
        post(&mailbox, 1);
        sleepers.into_iter().for_each(|it| it.join().unwrap());
    });
}

use std::rc::Rc;

use loom::thread;

use crate::slot::{CopyMode, SlotState, TransferSlot};
use crate::sync::primitives::UnsafeCell;
use crate::{model, until};

const UNITS: u64 = 2;

#[derive(Default)]
struct Transfer {
    claims: TransferSlot,
    from: [UnsafeCell<u8>; UNITS as usize],
    into: [UnsafeCell<u8>; UNITS as usize],
}

impl Transfer {
    /// Counts the copies of a unit in the receiver's buffer.
    fn copy(&self, unit: u64) {
        // SAFETY: loom fails the test if either access races.
        unsafe {
            assert_eq!(self.from[unit as usize].with(|from| *from), 0);
            self.into[unit as usize].with_mut(|into| *into += 1);
        }
    }

    /// Returns how many units arrived.
    fn pull(&self, is_refused: bool) -> u64 {
        let Some(units) = self.claims.begin_pull(1) else {
            return 0;
        };
        if !is_refused {
            self.copy(units.start);
        }
        self.claims.end_pull(is_refused.into());
        (!is_refused).into()
    }

    fn push(&self, is_refused: bool) {
        if let Some((units, address)) = self.claims.begin_push(7, 1) {
            assert_eq!(address, 0xA000);
            if !is_refused {
                self.copy(units.start);
            }
            self.claims.end_push(1, !is_refused);
        }
    }
}

/// Each side takes its buffer back as soon as it may, and the receiver opens the slot again.
fn race(is_pull_refused: bool, is_push_refused: bool) {
    let transfer = Rc::new(Transfer::default());
    transfer.claims.open(7, UNITS, 0xA000, CopyMode::Push);
    let theirs = transfer.clone();
    let sender = thread::spawn(move || {
        theirs.push(is_push_refused);
        until(|| {
            if !is_push_refused {
                (0..UNITS).for_each(|_| theirs.push(false));
            }
            (theirs.claims.state(7) == SlotState::Taken).then_some(())
        });
        // SAFETY: loom fails the test if this races.
        (theirs.from.iter()).for_each(|unit| unit.with_mut(|unit| unsafe { *unit = 1 }));
    });
    let mut pulled = transfer.pull(is_pull_refused);
    until(|| {
        if !is_pull_refused {
            pulled += (0..UNITS).map(|_| transfer.pull(false)).sum::<u64>();
        }
        (pulled == UNITS || transfer.claims.pushed_units() == Some(UNITS - pulled)).then_some(())
    });
    for unit in &transfer.into {
        // SAFETY: as above.
        assert_eq!(unit.with_mut(|unit| unsafe { *unit }), 1);
    }
    transfer.claims.open(8, UNITS, 0xB000, CopyMode::Push);
    sender.join().unwrap();
    assert_eq!(transfer.claims.state(8), SlotState::Unclaimed);
}

#[test]
fn each_unit_is_copied_once_and_before_either_buffer_is_returned() {
    model(|| race(false, false));
}

#[test]
fn what_the_kernel_refuses_one_side_is_left_to_the_other() {
    model(|| race(true, false));
    model(|| race(false, true));
}

#[test]
fn after_withdrawing_the_receiver_knows_whether_it_is_being_written() {
    model(|| {
        let transfer = Rc::new(Transfer::default());
        transfer.claims.open(7, UNITS, 0xA000, CopyMode::Push);
        let theirs = transfer.clone();
        let sender = thread::spawn(move || theirs.push(false));
        transfer.claims.withdraw();
        if !transfer.claims.is_being_pushed() {
            // SAFETY: loom fails the test if this races.
            transfer.into[0].with_mut(|unit| unsafe { *unit = 0 });
        }
        sender.join().unwrap();
        assert_eq!(transfer.claims.state(7), SlotState::Withdrawn);
    });
}

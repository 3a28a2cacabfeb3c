//! Checks with loom that the stamps and counters order every access to payload.

use std::collections::HashMap;
use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, Ordering};
use loom::thread;
use tagmq::internals::coll::{Area, Failure, Group, LINE, Scheduler, Shape};

use crate::calls::{Call, Kind};

/// Has a word wherever one could be in the members' cells, and a watch on each line of payload.
struct Memory {
    words: HashMap<usize, AtomicU64>,
    lines: Vec<UnsafeCell<()>>,
    bytes: Box<[std::cell::UnsafeCell<u8>]>,
}

// SAFETY: loom runs one thread at a time, and `lines` reports any race on the bytes.
unsafe impl Sync for Memory {}

#[derive(Clone)]
struct Model(Arc<Memory>);

impl Model {
    fn new(size: usize) -> Self {
        let len = Self::SHAPE.area_len(size);
        let cells = (0..=size * (1 + Self::SHAPE.cells)).map(|cell| cell * 2 * LINE);
        let words = cells.flat_map(|at| [at, at + 8]);
        Self(Arc::new(Memory {
            words: words.map(|at| (at, AtomicU64::new(0))).collect(),
            lines: (0..len / LINE).map(|_| UnsafeCell::new(())).collect(),
            bytes: (0..len).map(|_| 0.into()).collect(),
        }))
    }

    fn span(&self, at: usize, len: usize) -> (&[UnsafeCell<()>], *mut u8) {
        let start = std::cell::UnsafeCell::raw_get(self.0.bytes[at..][..len].as_ptr());
        (&self.0.lines[at / LINE..(at + len).div_ceil(LINE)], start)
    }
}

impl Area for Model {
    const SHAPE: Shape = Shape {
        cells: 2,
        slots: 2,
        slot_len: 256,
        flat: 2,
    };

    fn load(&self, at: usize) -> u64 {
        self.0.words[&at].load(Ordering::Acquire)
    }

    fn store(&self, at: usize, value: u64) {
        self.0.words[&at].store(value, Ordering::Release);
    }

    fn set_bits(&self, _: usize, _: u64) {
        unreachable!("nobody sleeps here");
    }

    fn take_bits(&self, _: usize) -> u64 {
        unreachable!("nobody sleeps here");
    }

    unsafe fn read(&self, at: usize, len: usize, reader: impl FnOnce(&[u8])) {
        let (lines, start) = self.span(at, len);
        lines.iter().for_each(|line| line.with(|_| ()));
        // SAFETY: loom has just found no writer.
        reader(unsafe { std::slice::from_raw_parts(start, len) });
    }

    unsafe fn write(&self, at: usize, len: usize, writer: impl FnOnce(&mut [u8])) {
        let (lines, start) = self.span(at, len);
        lines.iter().for_each(|line| line.with_mut(|_| ()));
        // SAFETY: loom has just found no other access.
        writer(unsafe { std::slice::from_raw_parts_mut(start, len) });
    }
}

struct Spin;

impl Scheduler for Spin {
    fn wait(&mut self, _: usize, is_ready: impl Fn() -> bool, _: impl Fn()) -> Result<(), Failure> {
        while !is_ready() {
            thread::yield_now();
        }
        Ok(())
    }

    fn wake(&mut self, _: usize) {}
}

/// `LOOM_MAX_PREEMPTIONS` widens the search.
fn check(size: usize, calls: &'static [(Kind, usize)]) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(1);
    builder.check(move || {
        let area = Model::new(size);
        let start = |me| {
            let area = area.clone();
            thread::Builder::new().stack_size(1 << 16).spawn(move || {
                // SAFETY: the area is new, and each member gets here once.
                let mut group = unsafe { Group::new(area, Spin, me, size) };
                for (salt, &(kind, len)) in (0..).zip(calls) {
                    let call = Call::new(kind, len);
                    Call { salt, ..call }.make(&mut group, me, size).unwrap();
                }
            })
        };
        let members = Vec::from_iter((0..size).map(start));
        for member in members {
            member.unwrap().join().unwrap();
        }
    });
}

#[test]
fn a_root_reuses_a_cell_only_after_its_reader() {
    check(2, &[(Kind::Bcast, 8); 3]);
}

#[test]
fn slices_come_back_in_the_lines_that_they_went_out_in() {
    check(2, &[(Kind::Allreduce, 136), (Kind::Bcast, 128)]);
}

#[test]
fn a_half_is_reused_with_no_look_at_the_counters() {
    check(2, &[(Kind::Alltoall, 120); 3]);
}

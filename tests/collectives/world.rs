//! Runs the members of a group as coroutines, in an order that a seed decides.
//!
//! A member may lose its turn at any access to the area. One that sleeps gets no turn until it is
//! woken, so a lost wake-up shows as a job that cannot finish.

use std::cell::{Cell, RefCell, UnsafeCell};
use std::collections::HashSet;
use std::marker::PhantomData;
use std::rc::Rc;

use corosensei::{Coroutine, CoroutineResult, Yielder};
use tagmq::internals::coll::{Area, Failure, Group, LINE, Scheduler, Shape};

pub trait Shaped: 'static {
    const SHAPE: Shape;
}

pub struct Real;

impl Shaped for Real {
    const SHAPE: Shape = Shape::REAL;
}

/// Every ring wraps within a few calls, and five members already need a tree.
pub struct Tiny;

impl Shaped for Tiny {
    const SHAPE: Shape = Shape {
        cells: 4,
        slots: 4,
        slot_len: 1024,
        flat: 4,
    };
}

struct World {
    memory: Box<[UnsafeCell<u8>]>,
    random: RefCell<fastrand::Rng>,
    is_asleep: Vec<Cell<bool>>,
    /// How often each member has been woken, asleep or not.
    rings: Vec<Cell<u64>>,
    has_death: Cell<bool>,
    /// The lines that each member has touched since it last asked.
    touched: Vec<RefCell<HashSet<usize>>>,
}

/// One member's way into the world.
pub struct Port<'a, S> {
    world: &'a World,
    yielder: &'a Yielder<(), ()>,
    pub me: usize,
    shape: PhantomData<S>,
}

impl<S> Clone for Port<'_, S> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<S> Copy for Port<'_, S> {}

pub type Member<'a, S> = Group<Port<'a, S>, Port<'a, S>>;

/// Returns what each member's `program` did, or `None` for one that was left waiting for ever.
pub fn run<S: Shaped, T: 'static>(
    size: usize,
    seed: u64,
    program: impl Fn(&mut Member<'_, S>) -> T + 'static,
) -> Vec<Option<T>> {
    let zeroes = vec![0_u8; S::SHAPE.area_len(size)].into_boxed_slice();
    let world = Rc::new(World {
        // SAFETY: a cell has the layout of its contents. This way untouched pages cost nothing.
        memory: unsafe { Box::from_raw(Box::into_raw(zeroes) as *mut [UnsafeCell<u8>]) },
        random: RefCell::new(fastrand::Rng::with_seed(seed)),
        is_asleep: vec![Cell::new(false); size],
        rings: vec![Cell::new(0); size],
        has_death: Cell::new(false),
        touched: vec![RefCell::default(); size],
    });
    let program = Rc::new(program);
    let start = |me| {
        let (world, program) = (Rc::clone(&world), Rc::clone(&program));
        Coroutine::new(move |yielder: &Yielder<(), ()>, ()| {
            let port = Port {
                world: &world,
                yielder,
                me,
                shape: PhantomData,
            };
            // SAFETY: the area is new, and each member gets here once.
            program(&mut unsafe { Group::new(port, port, me, size) })
        })
    };
    let mut members = Vec::from_iter((0..size).map(start));
    let mut results = Vec::from_iter((0..size).map(|_| None));
    loop {
        let can_run = |&me: &usize| !members[me].done() && !world.is_asleep[me].get();
        let runnable = Vec::from_iter((0..size).filter(can_run));
        let Some(me) = world.random.borrow_mut().choice(runnable) else {
            return results;
        };
        // Long bursts let a member run as far ahead as the protocol allows.
        let burst = 1 << world.random.borrow_mut().u32(0..9);
        for _ in 0..burst {
            if let CoroutineResult::Return(result) = members[me].resume(()) {
                results[me] = Some(result);
                break;
            }
            if world.is_asleep[me].get() {
                break;
            }
        }
    }
}

impl<S> Port<'_, S> {
    /// Tells the others that this member is dead. Its program should then return.
    pub fn die(self) {
        self.world.has_death.set(true);
        self.world.is_asleep.iter().for_each(|it| it.set(false));
    }

    pub fn take_line_count(self) -> usize {
        self.world.touched[self.me].take().len()
    }

    fn touch(&self, at: usize, len: usize) -> *mut u8 {
        self.yielder.suspend(());
        let lines = at / LINE..(at + len).div_ceil(LINE);
        self.world.touched[self.me].borrow_mut().extend(lines);
        UnsafeCell::raw_get(self.world.memory[at..][..len].as_ptr())
    }

    fn update(&self, at: usize, change: impl FnOnce(u64) -> u64) -> u64 {
        let word = self.touch(at, 8).cast::<u64>();
        // SAFETY: it lies in the memory, and no other member runs meanwhile.
        unsafe {
            let old = word.read_unaligned();
            word.write_unaligned(change(old));
            old
        }
    }
}

impl<S: Shaped> Area for Port<'_, S> {
    const SHAPE: Shape = S::SHAPE;

    fn load(&self, at: usize) -> u64 {
        self.update(at, |old| old)
    }

    fn store(&self, at: usize, value: u64) {
        self.update(at, |_| value);
    }

    fn set_bits(&self, at: usize, bits: u64) {
        self.update(at, |old| old | bits);
    }

    fn take_bits(&self, at: usize) -> u64 {
        self.update(at, |_| 0)
    }

    unsafe fn read(&self, at: usize, len: usize, reader: impl FnOnce(&[u8])) {
        // SAFETY: it lies in the memory, and the caller keeps writers away.
        reader(unsafe { std::slice::from_raw_parts(self.touch(at, len), len) });
    }

    unsafe fn write(&self, at: usize, len: usize, writer: impl FnOnce(&mut [u8])) {
        // SAFETY: it lies in the memory, and the caller keeps the others away.
        writer(unsafe { std::slice::from_raw_parts_mut(self.touch(at, len), len) });
    }
}

impl<S> Scheduler for Port<'_, S> {
    fn wait(
        &mut self,
        _: usize,
        is_ready: impl Fn() -> bool,
        watch: impl Fn(),
    ) -> Result<(), Failure> {
        let is_asleep = &self.world.is_asleep[self.me];
        loop {
            if is_ready() {
                return Ok(());
            }
            if self.world.has_death.get() {
                return Err(Failure::Death);
            }
            let rings = self.world.rings[self.me].get();
            watch();
            if !is_ready() && !self.world.has_death.get() {
                is_asleep.set(rings == self.world.rings[self.me].get());
                self.yielder.suspend(());
            }
        }
    }

    fn wake(&mut self, member: usize) {
        self.world.rings[member].update(|rings| rings + 1);
        self.world.is_asleep[member].set(false);
    }
}

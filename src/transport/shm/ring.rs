//! A lock-free ring of fixed cells with one writer and one reader, valid when zeroed.
//!
//! The reader never writes a cell: a stamp that changes with each lap tells new from old. Payload
//! never lies where a control word does, so it cannot be taken for one. Positions count for ever.

use crate::sys::sync::primitives::{AtomicU64, Ordering, UnsafeCell};

/// What a cell carries beside its control word.
#[repr(C)]
pub struct Body {
    pub first: u64,
    pub second: u64,
    pub payload: [u8; 40],
}

/// The low bits of a control word are the ring's own.
const STAMP: u64 = 0xFFFF;

/// Keeps a counter off its neighbours' cache lines, which are fetched in pairs.
#[derive(Default)]
#[repr(C, align(128))]
struct Counter(AtomicU64);

#[derive(Default)]
#[repr(C, align(64))]
struct Cell {
    control: AtomicU64,
    body: UnsafeCell<Body>,
}

/// The shared part of a ring. Its two ends may agree to use fewer than the `N` cells. Both
/// numbers are powers of two.
#[repr(C)]
pub struct Ring<const N: usize> {
    consumed: Counter,
    /// Never written, and on the same page as `consumed`.
    neighbour: Counter,
    cells: [Cell; N],
}

/// The writer's private position in a ring.
pub struct Writer {
    next: u64,
    /// Cells before this are known to be free.
    limit: u64,
    mask: u64,
}

/// The reader's private position in a ring.
pub struct Reader {
    next: u64,
    mask: u64,
}

impl<const N: usize> Ring<N> {
    #[inline(always)]
    fn cell(&self, position: u64, mask: u64) -> &Cell {
        &self.cells[(position & mask) as usize % N]
    }

    /// Takes the page walk out of the next `consumed`, for a caller that times it.
    pub fn touch_page(&self) {
        std::hint::black_box(self.neighbour.0.load(Ordering::Relaxed));
    }

    /// The reader has finished with every record before this position.
    #[inline]
    pub fn consumed(&self) -> u64 {
        // Pairs with the store in `Reader::publish`.
        self.consumed.0.load(Ordering::Acquire)
    }
}

impl Writer {
    /// # Safety
    /// Every later call must be given one and the same new ring, which has at least `cells`
    /// cells, no other writer, and a reader made with the same number.
    pub unsafe fn new(cells: usize) -> Self {
        let cells = cells as u64;
        Self {
            next: 0,
            limit: cells,
            mask: cells - 1,
        }
    }

    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.next
    }

    /// Reads the reader's position only when it seems full, as that costs a cache miss.
    #[inline(always)]
    pub fn has_room<const N: usize>(&mut self, ring: &Ring<N>) -> bool {
        if self.next == self.limit {
            let free = ring.consumed().min(self.next) + self.mask + 1;
            self.limit = free.max(self.next);
        }
        self.next != self.limit
    }

    /// `fill` returns the control word, with its stamp clear.
    ///
    /// # Panics
    /// Unless `has_room`.
    #[inline(always)]
    pub fn write<const N: usize>(&mut self, ring: &Ring<N>, fill: impl FnOnce(&mut Body) -> u64) {
        assert!(self.next != self.limit);
        let cell = ring.cell(self.next, self.mask);
        self.next += 1;
        let stamp = self.next & STAMP;
        let control = cell.body.with_mut(
            #[inline(always)]
            // SAFETY: the reader has left this cell, and will not return until it is stamped.
            |body| fill(unsafe { &mut *body }),
        );
        // Pairs with the load in `Reader::read`.
        cell.control.store(control | stamp, Ordering::Release);
    }

    /// The cell after the next, for prefetching. The reader is watching the next itself.
    #[inline(always)]
    pub fn ahead<const N: usize>(&self, ring: &Ring<N>) -> *const u8 {
        std::ptr::from_ref(ring.cell(self.next + 1, self.mask)).cast()
    }
}

impl Reader {
    /// # Safety
    /// As for [`Writer::new`], with the roles swapped.
    pub unsafe fn new(cells: usize) -> Self {
        let mask = cells as u64 - 1;
        Self { next: 0, mask }
    }

    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.next
    }

    #[inline(always)]
    pub fn is_ready<const N: usize>(&self, ring: &Ring<N>) -> bool {
        let control = &ring.cell(self.next, self.mask).control;
        control.load(Ordering::Relaxed) as u16 == (self.next + 1) as u16
    }

    #[inline(always)]
    pub fn read<const N: usize, R>(
        &mut self,
        ring: &Ring<N>,
        take: impl FnOnce(u64, &Body) -> R,
    ) -> Option<R> {
        let cell = ring.cell(self.next, self.mask);
        let control = cell.control.load(Ordering::Acquire);
        if control as u16 != (self.next + 1) as u16 {
            return None;
        }
        self.next += 1;
        Some(cell.body.with(
            #[inline(always)]
            // SAFETY: the writer has stamped this cell, and will not return until `publish`.
            |body| take(control & !STAMP, unsafe { &*body }),
        ))
    }

    /// Frees all that has been read.
    #[inline(always)]
    pub fn publish<const N: usize>(&self, ring: &Ring<N>) {
        ring.consumed.0.store(self.next, Ordering::Release);
    }

    /// The cell after the next, for prefetching.
    #[inline(always)]
    pub fn ahead<const N: usize>(&self, ring: &Ring<N>) -> *const u8 {
        std::ptr::from_ref(ring.cell(self.next + 1, self.mask)).cast()
    }
}

impl Default for Body {
    fn default() -> Self {
        Self {
            first: 0,
            second: 0,
            payload: [0; 40],
        }
    }
}

impl<const N: usize> Default for Ring<N> {
    fn default() -> Self {
        Self {
            cells: std::array::from_fn(|_| Cell::default()),
            neighbour: Counter::default(),
            consumed: Counter::default(),
        }
    }
}

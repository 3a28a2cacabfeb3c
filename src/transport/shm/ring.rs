//! Lock-free rings of fixed cells, valid when zeroed. Payload never lies where a control word
//! does, so it cannot be taken for one. Positions count for ever, and index modulo `N`.

use super::sync::{AtomicU64, Ordering, UnsafeCell};

/// What a cell carries beside its control word.
#[repr(C)]
pub struct Body {
    pub first: u64,
    pub second: u64,
    pub payload: [u8; 40],
}

/// The low byte of a control word is the ring's own.
const STAMP: u64 = 0xFF;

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

/// One writer and one reader. The reader never writes a cell: a stamp that changes with each lap
/// tells new from old.
#[repr(C, align(512))]
pub struct FastBox<const N: usize> {
    consumed: Counter,
    /// Never written, and on the same page as `consumed`.
    neighbour: Counter,
    cells: [Cell; N],
}

pub struct FastBoxWriter {
    next: u64,
    /// Cells before this are known to be free.
    limit: u64,
}

pub struct FastBoxReader {
    next: u64,
}

impl<const N: usize> FastBox<N> {
    #[inline(always)]
    fn cell(&self, position: u64) -> (&Cell, u64) {
        (
            &self.cells[position as usize % N],
            (position / N as u64 + 1) & STAMP,
        )
    }

    /// Where a record lies, for prefetching.
    #[inline(always)]
    pub fn address(&self, position: u64) -> *const u8 {
        std::ptr::from_ref(self.cell(position).0).cast()
    }

    /// Takes the page walk out of the next `consumed`, for a caller that times it.
    pub fn touch_page(&self) {
        std::hint::black_box(self.neighbour.0.load(Ordering::Relaxed));
    }

    /// The reader has finished with every record before this position.
    #[inline]
    pub fn consumed(&self) -> u64 {
        // Pairs with the store in `FastBoxReader::publish`.
        self.consumed.0.load(Ordering::Acquire)
    }
}

impl FastBoxWriter {
    /// # Safety
    /// The fast box must be drained, have no other writer, and be the one given to every later call.
    pub unsafe fn new<const N: usize>(fast_box: &FastBox<N>) -> Self {
        let next = fast_box.consumed();
        Self {
            next,
            limit: next + N as u64,
        }
    }

    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.next
    }

    /// `fill` returns the control word, with its low byte clear. Returns false if full.
    #[inline(always)]
    pub fn write<const N: usize>(
        &mut self,
        fast_box: &FastBox<N>,
        fill: impl FnOnce(&mut Body) -> u64,
    ) -> bool {
        if self.next == self.limit {
            self.limit = fast_box.consumed().min(self.next) + N as u64;
            if self.next >= self.limit {
                self.limit = self.next;
                return false;
            }
        }
        let (cell, stamp) = fast_box.cell(self.next);
        self.next += 1;
        // SAFETY: the reader has left this cell, and will not return until it is stamped.
        let control = cell.body.with_mut(
            #[inline(always)]
            |body| fill(unsafe { &mut *body }),
        );
        // Pairs with the load in `FastBoxReader::read`.
        cell.control.store(control | stamp, Ordering::Release);
        true
    }
}

impl FastBoxReader {
    /// # Safety
    /// The fast box must have no other reader, and be the one given to every later call.
    pub unsafe fn new<const N: usize>(fast_box: &FastBox<N>) -> Self {
        Self {
            next: fast_box.consumed(),
        }
    }

    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.next
    }

    #[inline(always)]
    pub fn is_ready<const N: usize>(&self, fast_box: &FastBox<N>) -> bool {
        let (cell, stamp) = fast_box.cell(self.next);
        cell.control.load(Ordering::Relaxed) & STAMP == stamp
    }

    #[inline(always)]
    pub fn read<const N: usize, R>(
        &mut self,
        fast_box: &FastBox<N>,
        take: impl FnOnce(u64, &Body) -> R,
    ) -> Option<R> {
        let (cell, stamp) = fast_box.cell(self.next);
        let control = cell.control.load(Ordering::Acquire);
        if control & STAMP != stamp {
            return None;
        }
        self.next += 1;
        // SAFETY: the writer has stamped this cell, and will not return until `publish`.
        Some(cell.body.with(
            #[inline(always)]
            |body| take(control & !STAMP, unsafe { &*body }),
        ))
    }

    /// Frees all that has been read.
    #[inline(always)]
    pub fn publish<const N: usize>(&self, fast_box: &FastBox<N>) {
        fast_box.consumed.0.store(self.next, Ordering::Release);
    }
}

/// Many writers and one reader. A writer claims a slot in its own name, so that the reader can
/// step over the slot of one that died while writing.
#[repr(C)]
pub struct Inbox<const N: usize> {
    slots: [Slot; N],
    consumed: Counter,
    /// Where writers start looking. It may lag.
    hint: Counter,
}

#[derive(Default)]
#[repr(C, align(128))]
struct Slot {
    /// From the top: the lap, counted from 1; the writer, in 16 bits; whether it is written.
    state: AtomicU64,
    content: UnsafeCell<(u64, Body)>,
}

const WRITTEN: u64 = 1;
const WRITER_SHIFT: u32 = 1;
const LAP_SHIFT: u32 = 17;

pub struct InboxReader {
    next: u64,
}

impl<const N: usize> Inbox<N> {
    #[inline]
    fn slot(&self, position: u64) -> (&Slot, u64) {
        (&self.slots[position as usize % N], position / N as u64 + 1)
    }

    pub fn consumed(&self) -> u64 {
        // Pairs with the store in `InboxReader::advance`.
        self.consumed.0.load(Ordering::Acquire)
    }

    /// Returns the record's position, or `None` if full.
    pub fn write(&self, writer: u16, fill: impl FnOnce(&mut Body) -> u64) -> Option<u64> {
        let consumed = self.consumed();
        let first = self.hint.0.load(Ordering::Relaxed).max(consumed);
        (first..consumed + N as u64)
            .find(|&position| self.claim(position, writer))
            .inspect(|&position| {
                let (slot, lap) = self.slot(position);
                self.hint.0.store(position + 1, Ordering::Relaxed);
                // SAFETY: the slot is ours by the claim, and the reader had left it by `consumed`.
                slot.content
                    .with_mut(|content| unsafe { (*content).0 = fill(&mut (*content).1) });
                // Pairs with the load in `InboxReader::read`.
                slot.state
                    .store(state(lap, writer) | WRITTEN, Ordering::Release);
            })
    }

    fn claim(&self, position: u64, writer: u16) -> bool {
        let (slot, lap) = self.slot(position);
        let take = |old: u64| (old >> LAP_SHIFT < lap).then_some(state(lap, writer));
        slot.state
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, take)
            .is_ok()
    }
}

fn state(lap: u64, writer: u16) -> u64 {
    lap << LAP_SHIFT | u64::from(writer) << WRITER_SHIFT
}

impl InboxReader {
    /// # Safety
    /// The inbox must be unread, have no other reader, and be the one given to every later call.
    pub unsafe fn new() -> Self {
        Self { next: 0 }
    }

    #[inline(always)]
    pub fn is_ready<const N: usize>(&self, inbox: &Inbox<N>) -> bool {
        let (slot, lap) = inbox.slot(self.next);
        let state = slot.state.load(Ordering::Relaxed);
        state >> LAP_SHIFT == lap && state & WRITTEN != 0
    }

    pub fn read<const N: usize, R>(
        &mut self,
        inbox: &Inbox<N>,
        take: impl FnOnce(u16, u64, &Body) -> R,
    ) -> Option<R> {
        let (slot, lap) = inbox.slot(self.next);
        let state = slot.state.load(Ordering::Acquire);
        if state >> LAP_SHIFT != lap || state & WRITTEN == 0 {
            return None;
        }
        let result = slot.content.with(|content| {
            // SAFETY: the slot is written, and nobody can claim it again until `advance`.
            let (control, body) = unsafe { &*content };
            take((state >> WRITER_SHIFT) as u16, *control, body)
        });
        self.advance(inbox);
        Some(result)
    }

    /// Steps over the next slot if it is claimed by a writer that `is_dead`, and unwritten.
    pub fn skip_abandoned<const N: usize>(
        &mut self,
        inbox: &Inbox<N>,
        is_dead: impl FnOnce(u16) -> bool,
    ) -> bool {
        let (slot, lap) = inbox.slot(self.next);
        let state = slot.state.load(Ordering::Relaxed);
        let is_claimed = state >> LAP_SHIFT == lap && state & WRITTEN == 0;
        // It may have finished the slot between our look and its death.
        let is_abandoned = is_claimed
            && is_dead((state >> WRITER_SHIFT) as u16)
            && slot.state.load(Ordering::Relaxed) == state;
        if is_abandoned {
            self.advance(inbox);
        }
        is_abandoned
    }

    /// Whether any slot that we have yet to read belongs to this writer.
    pub fn holds_from<const N: usize>(&self, inbox: &Inbox<N>, writer: u16) -> bool {
        (self.next..self.next + N as u64).any(|position| {
            let (slot, lap) = inbox.slot(position);
            slot.state.load(Ordering::Relaxed) & !WRITTEN == state(lap, writer)
        })
    }

    fn advance<const N: usize>(&mut self, inbox: &Inbox<N>) {
        self.next += 1;
        inbox.consumed.0.store(self.next, Ordering::Release);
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

impl<const N: usize> Default for FastBox<N> {
    fn default() -> Self {
        Self {
            cells: std::array::from_fn(|_| Cell::default()),
            neighbour: Counter::default(),
            consumed: Counter::default(),
        }
    }
}

impl<const N: usize> Default for Inbox<N> {
    fn default() -> Self {
        let slots = std::array::from_fn(|_| Slot::default());
        Self {
            slots,
            consumed: Counter::default(),
            hint: Counter::default(),
        }
    }
}

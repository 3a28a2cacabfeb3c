//! A board is the part of a process's shared segment on which it posts for the others on its host.
//!
//! ```text
//! | flags, borrowers | shared rows | pair rows | ring | bounce buffers | bounce cells |
//! ```
//!
//! A post is a cell, with longer payload in the ring or a bounce buffer. Its name gives its cell, so
//! a reader knows where to look and nothing is set up for a communicator. Posts for one reader lie
//! in the pair rows, and those for several in the shared rows.
//!
//! Two rules keep the sides apart. A reader reads only behind a stamp that names it, until it signs
//! a receipt. The owner writes only to cells and parts of the ring for which it has every receipt.
//! A bounce buffer or cell instead passes to its one reader with the stamp.

use std::marker::PhantomData;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

use super::buffers::{LINE, Span};
use crate::sys::copy::prefetch;
use crate::sys::sync::{Presence, PresenceHandle};

/// The members of one communicator that can read each other's boards. More count as another host.
pub const MOST_READERS: usize = 256;
/// The cells of a row, whose receipts from one reader fill a line.
pub const SLOTS: usize = 16;
const SHARED_ROWS: usize = 16;
pub const ROWS: usize = SHARED_ROWS + MOST_READERS;

/// Processors fetch lines in pairs.
const CELL_LEN: usize = 2 * LINE;
/// The payload that a cell holds.
pub const INLINE: usize = CELL_LEN - size_of::<Header>();
/// The ring is dealt out in units of this length.
pub const UNIT: usize = 1 << 10;
pub const RING_LEN: usize = 1 << 20;
pub const BOUNCE_BUFFERS: usize = 8;
pub const BOUNCE_LEN: usize = 64 << 10;
pub const BOUNCE_CELLS: usize = 8;
/// Far enough apart that fetching one does not bring the next.
const BOUNCE_CELL_PITCH: usize = 2 << 10;

/// A row's receipts follow its cells, so that a reader usually needs one page for both.
const PAGE: usize = 4096;
const CELLS_LEN: usize = SLOTS * CELL_LEN;
const SHARED_ROW_LEN: usize = (CELLS_LEN + MOST_READERS * LINE).next_multiple_of(PAGE);
const PAIR_ROW_LEN: usize = CELLS_LEN + CELL_LEN;
const PAIR_ROWS: usize = PAGE + SHARED_ROWS * SHARED_ROW_LEN;
const RING: usize = PAIR_ROWS + MOST_READERS * PAIR_ROW_LEN;
const BOUNCES: usize = RING + RING_LEN;
const FIRST_BOUNCE_CELL: usize = BOUNCES + BOUNCE_BUFFERS * BOUNCE_LEN;
/// For each bounce cell, the owner of the board that it is shared with.
const BORROWERS: usize = CELL_LEN;
const LONG_FRAGMENTS: usize = BORROWERS + LINE;

#[repr(C)]
struct Header {
    /// Written last. It covers the next word too, so that a reader notices a cell being rewritten.
    stamp: AtomicU64,
    /// The serial number, the first and last reader, and the payload's place. A bounce cell has none.
    address: AtomicU64,
    len: AtomicU64,
    /// The length of the whole that the post is a part of.
    total: AtomicU64,
}

impl Header {
    #[inline(always)]
    fn write(&self, stamp: u64, address: u64, len: usize, total: usize) {
        self.address.store(address, Ordering::Relaxed);
        self.len.store(len as u64, Ordering::Relaxed);
        self.total.store(total as u64, Ordering::Relaxed);
        self.stamp.store(stamp, Ordering::Release);
    }

    #[inline(always)]
    fn lengths(&self) -> (usize, usize) {
        let len = self.len.load(Ordering::Relaxed) as u32;
        (len as usize, self.total.load(Ordering::Relaxed) as usize)
    }
}

/// A place is where a post has its payload, if that is too long for the cell.
#[derive(Clone, Copy, Default)]
pub struct Place(u16);

impl Place {
    const IS_BOUNCE: u16 = 1 << 15;
    const IS_READERS: u16 = 1 << 14;

    #[inline(always)]
    pub fn in_ring(unit: usize) -> Self {
        Self(unit as u16)
    }

    pub fn writers_bounce(index: usize) -> Self {
        Self(Self::IS_BOUNCE | index as u16)
    }

    #[inline(always)]
    pub fn is_bounce(self) -> bool {
        self.0 & Self::IS_BOUNCE != 0
    }

    /// The same bounce buffer, for a post in the other direction.
    pub fn reversed(self) -> Self {
        Self(self.0 ^ Self::IS_READERS)
    }

    /// Of the unit, or of the bounce buffer.
    #[inline(always)]
    pub fn index(self) -> usize {
        (self.0 & (Self::IS_READERS - 1)).into()
    }
}

/// An address says whom a post is for, and tells it from earlier posts in its cell.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Address {
    pub serial: u32,
    /// Among the communicator's members on this host.
    pub first: u8,
    pub last: u8,
    pub place: Place,
}

impl Address {
    #[inline(always)]
    fn word(self) -> u64 {
        u64::from(self.serial)
            | u64::from(self.first) << 32
            | u64::from(self.last) << 40
            | u64::from(self.place.0) << 48
    }

    #[inline(always)]
    fn from_word(word: u64) -> Self {
        Self {
            serial: word as u32,
            first: (word >> 32) as u8,
            last: (word >> 40) as u8,
            place: Place((word >> 48) as u16),
        }
    }
}

#[inline(always)]
fn stamp(name: u64, address: u64) -> u64 {
    name ^ address.wrapping_mul(0xD6E8_FEB8_6659_FD93)
}

/// A cell's place on any board.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct CellId {
    is_shared: bool,
    /// Among the rows of its kind.
    row: u8,
    slot: u8,
}

impl CellId {
    #[inline(always)]
    pub fn shared(row: usize, slot: usize) -> Self {
        Self {
            is_shared: true,
            row: (row % SHARED_ROWS) as u8,
            slot: (slot % SLOTS) as u8,
        }
    }

    #[inline(always)]
    pub fn pair(row: usize, slot: usize) -> Self {
        Self {
            is_shared: false,
            row: (row % MOST_READERS) as u8,
            slot: (slot % SLOTS) as u8,
        }
    }

    /// Given its place among all rows.
    #[inline(always)]
    pub fn in_row(row: usize, slot: usize) -> Self {
        match row.checked_sub(SHARED_ROWS) {
            None => Self::shared(row, slot),
            Some(pair) => Self::pair(pair, slot),
        }
    }

    /// Among all rows.
    #[inline(always)]
    pub fn row(self) -> usize {
        usize::from(self.row) + if self.is_shared { 0 } else { SHARED_ROWS }
    }

    #[inline(always)]
    pub fn slot(self) -> usize {
        usize::from(self.slot) % SLOTS
    }

    #[inline(always)]
    fn row_offset(self) -> usize {
        match self.is_shared {
            true => PAGE + usize::from(self.row) * SHARED_ROW_LEN,
            false => PAIR_ROWS + usize::from(self.row) * PAIR_ROW_LEN,
        }
    }

    #[inline(always)]
    pub fn with_slot(self, slot: usize) -> Self {
        let slot = (slot % SLOTS) as u8;
        Self { slot, ..self }
    }
}

/// A receipt is yet to be signed for a post that has been found. It has the post's address.
#[derive(Clone, Copy)]
pub struct Receipt<'a>(pub(super) &'a AtomicU32, pub(super) u64);

impl Receipt<'_> {
    #[inline(always)]
    pub fn sign(self) {
        (self.0).store(Address::from_word(self.1).serial, Ordering::Release);
    }

    #[inline(always)]
    pub fn place(self) -> Place {
        Address::from_word(self.1).place
    }
}

/// This is what a reader finds behind a stamp.
pub struct Found<'a> {
    pub len: usize,
    pub total: usize,
    pub receipt: Receipt<'a>,
}

/// A bounce cell takes posts from either of two processes, so its stamp is just the post's name.
#[derive(Clone, Copy)]
pub struct BounceCell<'a>(*mut u8, PhantomData<&'a Board>);

impl<'a> BounceCell<'a> {
    #[inline(always)]
    fn header(self) -> &'a Header {
        // SAFETY: it lies within a board, and starts with a header of atomics.
        unsafe { &*self.0.cast() }
    }

    /// As much of that length as it has room for.
    #[inline(always)]
    pub fn payload(self, len: usize) -> Span {
        // SAFETY: it lies within a board, and only one side holds it.
        unsafe { Span::new(self.0.add(size_of::<Header>()), len.min(INLINE)) }
    }

    /// Only for its holder, once that has written the payload.
    #[inline(always)]
    pub fn publish(self, name: u64, len: usize, total: usize) {
        self.header().write(name, 0, len, total);
    }

    /// Whether it has that post. Its second line comes at the same time.
    #[inline(always)]
    pub fn has(self, name: u64) -> bool {
        prefetch::to_read(self.0.wrapping_add(LINE));
        self.name() == name
    }

    #[inline(always)]
    pub fn name(self) -> u64 {
        self.header().stamp.load(Ordering::Acquire)
    }

    /// The payload, and the total.
    #[inline(always)]
    pub fn contents(self) -> (Span, usize) {
        let (len, total) = self.header().lengths();
        (self.payload(len), total)
    }

    /// Erases that post, unless it has been read and another has taken its place.
    pub fn erase(self, name: u64) {
        let _ =
            (self.header().stamp).compare_exchange(name, 0, Ordering::Relaxed, Ordering::Relaxed);
    }
}

/// A handle on some process's board, which keeps it mapped.
#[derive(Clone)]
pub struct Board {
    start: NonNull<u8>,
    presence: PresenceHandle,
    owner: u64,
}

impl Board {
    pub const LEN: usize = FIRST_BOUNCE_CELL + BOUNCE_CELLS * BOUNCE_CELL_PITCH;

    /// # Safety
    /// `start` must lead to `LEN` bytes that are aligned to a page, began as zeroes, and are used
    /// only as a board, for as long as the owner's `presence` is held. No other board may ever
    /// have this `owner`.
    pub unsafe fn new(start: NonNull<u8>, presence: PresenceHandle, owner: u64) -> Self {
        Self {
            start,
            presence,
            owner,
        }
    }

    #[inline(always)]
    pub(super) fn owner(&self) -> u64 {
        self.owner
    }

    #[inline(always)]
    pub fn presence(&self) -> &Presence {
        &self.presence
    }

    /// Whether the owner has nonblocking calls under way, which a turn of its helper might move.
    pub fn has_calls(&self) -> bool {
        self.word(0).load(Ordering::Relaxed) != 0
    }

    #[inline(always)]
    pub fn set_has_calls(&self, has_calls: bool) {
        self.word(0).store(has_calls.into(), Ordering::Relaxed);
    }

    /// Only for the owner, before any other process knows of the board.
    pub fn ask_for_long_fragments(&self) {
        self.word(LONG_FRAGMENTS).store(1, Ordering::Relaxed);
    }

    pub(super) fn wants_long_fragments(&self) -> bool {
        self.word(LONG_FRAGMENTS).load(Ordering::Relaxed) != 0
    }

    #[inline(always)]
    fn at(&self, offset: usize) -> *mut u8 {
        self.start.as_ptr().wrapping_add(offset)
    }

    #[inline(always)]
    fn word(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: it is a flag or a receipt, which lie within the board and are only atomics.
        unsafe { AtomicU32::from_ptr(self.at(offset).cast()) }
    }

    fn borrowers(&self) -> &[AtomicU64; BOUNCE_CELLS] {
        // SAFETY: they lie within the board's first page, and are only atomics.
        unsafe { &*self.at(BORROWERS).cast() }
    }

    /// Only for the owner, and once for each of its bounce cells.
    pub(super) fn lend(&self, index: usize, borrower: &Self) {
        self.borrowers()[index].store(borrower.owner, Ordering::Release);
    }

    pub(super) fn lent_to(&self, borrower: &Self) -> Option<usize> {
        (self.borrowers().iter()).position(|it| it.load(Ordering::Acquire) == borrower.owner)
    }

    #[inline(always)]
    pub(super) fn bounce_cell(&self, index: usize) -> BounceCell<'_> {
        let offset = FIRST_BOUNCE_CELL + index % BOUNCE_CELLS * BOUNCE_CELL_PITCH;
        BounceCell(self.at(offset), PhantomData)
    }

    #[inline(always)]
    fn cell(&self, cell: CellId) -> *mut u8 {
        self.at(cell.row_offset() + cell.slot() * CELL_LEN)
    }

    #[inline(always)]
    fn header(&self, cell: CellId) -> &Header {
        // SAFETY: every `CellId` is that of a cell, which starts with a header of atomics.
        unsafe { &*self.cell(cell).cast() }
    }

    #[inline(always)]
    fn receipt(&self, cell: CellId, reader: u8) -> &AtomicU32 {
        let line = if cell.is_shared { reader.into() } else { 0 };
        self.word(cell.row_offset() + CELLS_LEN + line * LINE + cell.slot() * size_of::<u32>())
    }

    /// That of a post on this board. `None` if it would not lie where it should.
    #[inline(always)]
    pub(super) fn payload(
        &self,
        cell: CellId,
        place: Place,
        len: usize,
        reader: Option<&Self>,
    ) -> Option<Span> {
        let start = match len <= INLINE {
            true => self.cell(cell).wrapping_add(size_of::<Header>()),
            false => self.long_payload(place, len, reader)?,
        };
        // SAFETY: it lies within a board, and the rules keep the other side away.
        Some(unsafe { Span::new(start, len) })
    }

    #[inline]
    fn long_payload(&self, place: Place, len: usize, reader: Option<&Self>) -> Option<*mut u8> {
        let index = place.index();
        if !place.is_bounce() {
            return (index * UNIT + len <= RING_LEN).then(|| self.at(RING + index * UNIT));
        }
        let home = if place.0 & Place::IS_READERS != 0 {
            reader?
        } else {
            self
        };
        (index < BOUNCE_BUFFERS && len <= BOUNCE_LEN).then(|| home.at(BOUNCES + index * BOUNCE_LEN))
    }

    /// Only for the owner, once it has written the payload.
    #[inline(always)]
    pub(super) fn publish(
        &self,
        (cell, name): (CellId, u64),
        address: Address,
        len: usize,
        total: usize,
    ) {
        let address = address.word();
        (self.header(cell)).write(stamp(name, address), address, len, total);
    }

    /// Only for the owner, when it knows that no reader will come.
    pub(super) fn erase(&self, cell: CellId) {
        self.header(cell).stamp.store(0, Ordering::Release);
    }

    /// The post of that name, if it is for this reader and has not been read.
    ///
    /// A name comes again when a communicator's context is used again. The receipt then tells the
    /// old post from the new.
    #[inline(always)]
    pub(super) fn find(&self, (cell, name): (CellId, u64), reader: u8) -> Option<Found<'_>> {
        let header = self.header(cell);
        let found = header.stamp.load(Ordering::Acquire);
        let address = header.address.load(Ordering::Relaxed);
        if found != stamp(name, address) {
            return None;
        }
        let (address, receipt) = (Address::from_word(address), self.receipt(cell, reader));
        if !(address.first..=address.last).contains(&reader)
            || receipt.load(Ordering::Acquire) == address.serial
            // The receipt may already be that of the cell's next post.
            || header.stamp.load(Ordering::Relaxed) != found
        {
            return None;
        }
        let (len, total) = header.lengths();
        Some(Found {
            len,
            total,
            receipt: Receipt(receipt, address.word()),
        })
    }

    #[inline(always)]
    pub(super) fn is_signed(&self, cell: CellId, reader: u8, serial: u32) -> bool {
        self.receipt(cell, reader).load(Ordering::Acquire) == serial
    }

    /// Both its lines, so that a payload in the second costs no miss of its own.
    #[inline(always)]
    pub(super) fn prefetch_to_read(&self, cell: CellId) {
        prefetch::to_read(self.cell(cell));
        prefetch::to_read(self.cell(cell).wrapping_add(LINE));
    }

    /// As much as a payload of this length takes.
    #[inline(always)]
    pub(super) fn prefetch_to_write(&self, cell: CellId, len: usize) {
        prefetch::to_write(self.cell(cell));
        if (LINE - size_of::<Header>() + 1..=INLINE).contains(&len) {
            prefetch::to_write(self.cell(cell).wrapping_add(LINE));
        }
    }

    #[inline(always)]
    pub(super) fn prefetch_to_sign(&self, cell: CellId, reader: u8) {
        prefetch::to_write(self.receipt(cell, reader));
    }
}

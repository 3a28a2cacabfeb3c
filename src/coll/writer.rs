//! The owner's account of its board: which cells and parts of the ring readers may still need.

use std::cell::{Cell, OnceCell};
use std::ops::Range;

use super::board::{
    Address, BOUNCE_LEN, Board, CellId, INLINE, Place, RING_LEN, ROWS, SLOTS, UNIT,
};
use super::bounce::Bounces;
use super::buffers::Span;

const UNITS: usize = RING_LEN / UNIT;
/// Two such posts fit the ring wherever the first one lies.
const LONGEST_POST: usize = RING_LEN / 3;

/// An audience says whether a post is for its reader alone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Audience {
    One,
    Shared,
}

/// Readers are a range of the members on a host. The writer is never one, even if it lies within.
#[derive(Clone, Copy)]
pub struct Readers {
    first: u8,
    last: u8,
    pub is_shared: bool,
}

impl Readers {
    /// The reader looks for the post in its own row.
    #[inline(always)]
    pub fn one(index: usize) -> Self {
        Self {
            first: index as u8,
            last: index as u8,
            is_shared: false,
        }
    }

    /// The readers look for it in the shared row. The range is not empty.
    #[inline(always)]
    pub fn all(range: Range<usize>) -> Self {
        Self {
            first: range.start as u8,
            last: (range.end - 1) as u8,
            is_shared: true,
        }
    }

    #[inline(always)]
    pub fn range(self) -> Range<usize> {
        usize::from(self.first)..usize::from(self.last) + 1
    }
}

/// An origin is the call and the round that a post comes from.
// Side by side, `team` and `order` would be loaded as one vector. That cannot be forwarded from their
// stores, and so would wait for the previous post to leave the core.
#[repr(C)]
pub struct Origin {
    pub team: u64,
    /// The calls of one lane are started in the same order by every member.
    pub lane: u32,
    /// Among the members on this host.
    pub writer: u8,
    /// The call's place in this process, and below that 24 bits for its round.
    pub order: Cell<u64>,
}

#[derive(Clone, Copy, Default)]
struct Hold {
    address: Address,
    team: u64,
    order: u64,
    lane: u32,
    units: u16,
    writer: u8,
}

#[derive(Default)]
struct Row {
    /// A bit for each slot whose receipts have not all been seen.
    busy: Cell<u16>,
    holds: [Cell<Hold>; SLOTS],
}

/// Why there is no room for a post.
#[derive(Clone, Copy)]
pub enum Refusal {
    /// This reader has yet to read an earlier post of the lane, and needs nothing more of us for
    /// that. So it is safe to wait.
    Behind { reader: usize, order: u64 },
    /// Waiting might never end.
    Full,
}

/// The writer deals out the room on this process's board.
pub struct Writer {
    board: Board,
    rows: Box<[OnceCell<Box<Row>>; ROWS]>,
    /// For each unit of the ring, the cell whose payload it holds.
    owners: Box<[Cell<Option<CellId>>; UNITS]>,
    next_unit: Cell<usize>,
    pub bounces: Bounces,
}

impl Writer {
    pub fn new(board: Board) -> Self {
        Self {
            board,
            rows: Box::new([const { OnceCell::new() }; ROWS]),
            owners: Box::new([const { Cell::new(None) }; UNITS]),
            next_unit: Cell::new(0),
            bounces: Bounces::default(),
        }
    }

    #[inline(always)]
    pub fn board(&self) -> &Board {
        &self.board
    }

    /// Takes the cell, and room for the payload, until the readers have signed for the post.
    /// `sole_reader` gives the board of the reader, if there is only one.
    #[inline(always)]
    pub fn reserve<'a>(
        &self,
        cell: CellId,
        readers: Readers,
        len: usize,
        origin: &Origin,
        sole_reader: impl FnOnce() -> Option<&'a Board>,
    ) -> Result<(Address, Span), Refusal> {
        let (row, bit) = (self.row(cell), 1 << cell.slot());
        if row.busy.get() & bit != 0 {
            self.reclaim(cell, origin)?;
        }
        let reader = (len > INLINE).then(sole_reader).flatten();
        let (place, units) = match len <= INLINE {
            true => (Place::default(), 0),
            false => self.reserve_place(cell, len, origin, reader)?,
        };
        row.busy.update(|busy| busy | bit);
        let hold = &row.holds[cell.slot()];
        let address = Address {
            // Receipts start as 0.
            serial: hold.get().address.serial.wrapping_add(1).max(1),
            first: readers.first,
            last: readers.last,
            place,
        };
        hold.set(Hold {
            address,
            team: origin.team,
            order: origin.order.get(),
            lane: origin.lane,
            units,
            writer: origin.writer,
        });
        let payload = self.board.payload(cell, place, len, reader);
        Ok((address, payload.expect("the place lies within a board")))
    }

    /// Call after a post, with the cells of the next two calls. The misses then overlap the wait.
    #[inline(always)]
    pub fn prepare(&self, next: CellId, after: CellId, len: usize, origin: &Origin) {
        let is_busy = |cell: CellId| self.row(cell).busy.get() >> cell.slot() & 1 != 0;
        if let Some(cell) = [next, after].into_iter().find(|&it| is_busy(it)) {
            let _ = self.reclaim(cell, origin);
        }
        // Nobody polls that one yet, so it will still be ours when we come to write it.
        if !is_busy(after) {
            self.board.prefetch_to_write(after, len);
        }
    }

    /// Gives up the team's posts, which nobody will read.
    pub fn withdraw(&self, team: u64) {
        for (index, row) in self.rows.iter().enumerate() {
            let Some(row) = row.get() else { continue };
            for slot in slots(row.busy.get()).filter(|&slot| row.holds[slot].get().team == team) {
                self.board.erase(CellId::in_row(index, slot));
                self.release(row, slot);
            }
        }
    }

    #[inline(always)]
    fn row(&self, cell: CellId) -> &Row {
        self.rows[cell.row()].get_or_init(new_row)
    }

    #[inline(always)]
    fn release(&self, row: &Row, slot: usize) {
        row.busy.update(|busy| busy & !(1 << slot));
        let Hold { address, units, .. } = row.holds[slot].get();
        if units > 0 {
            let first = address.place.index();
            self.set_owner(first..first + usize::from(units), None);
        }
    }

    fn set_owner(&self, units: Range<usize>, owner: Option<CellId>) {
        self.owners[units].iter().for_each(|unit| unit.set(owner));
    }

    /// The first reader that has not signed for the cell's post.
    #[inline(always)]
    fn laggard(&self, row: &Row, cell: CellId) -> Option<usize> {
        let Hold {
            address, writer, ..
        } = row.holds[cell.slot()].get();
        (address.first.into()..usize::from(address.last) + 1).find(|&it| {
            it != usize::from(writer) && !self.board.is_signed(cell, it as u8, address.serial)
        })
    }

    /// Frees the cell if it has been read, and then all others of its row that have, since their
    /// receipts came in the same lines.
    #[inline(never)]
    fn reclaim(&self, cell: CellId, wanting: &Origin) -> Result<(), Refusal> {
        let row = self.row(cell);
        if let Some(reader) = self.laggard(row, cell) {
            let Hold {
                team, lane, order, ..
            } = row.holds[cell.slot()].get();
            let is_earlier =
                (team, lane) == (wanting.team, wanting.lane) && order < wanting.order.get();
            return Err(match is_earlier {
                true => Refusal::Behind { reader, order },
                false => Refusal::Full,
            });
        }
        for slot in slots(row.busy.get()) {
            if self.laggard(row, cell.with_slot(slot)).is_none() {
                self.release(row, slot);
            }
        }
        Ok(())
    }

    /// Takes a bounce buffer, or else goes on round the ring, passing over posts that cannot be
    /// waited for. Also returns the number of units.
    #[inline(never)]
    fn reserve_place(
        &self,
        cell: CellId,
        len: usize,
        origin: &Origin,
        reader: Option<&Board>,
    ) -> Result<(Place, u16), Refusal> {
        let partner = reader.filter(|_| len <= BOUNCE_LEN);
        if let Some(bounce) = partner.and_then(|partner| self.bounces.take(partner.owner())) {
            return Ok((bounce, 0));
        }
        let count = len.div_ceil(UNIT);
        let (mut start, mut passed) = (self.next_unit.get(), 0);
        while len <= LONGEST_POST && passed <= UNITS {
            if start + count > UNITS {
                (passed, start) = (passed + UNITS - start, 0);
            }
            let units = start..start + count;
            let taken = (units.clone()).find_map(|at| Some((at, self.owners[at].get()?)));
            let Some((at, owner)) = taken else {
                self.set_owner(units.clone(), Some(cell));
                self.next_unit.set(units.end);
                return Ok((Place::in_ring(start), count as u16));
            };
            match self.reclaim(owner, origin) {
                Ok(()) => {}
                Err(Refusal::Full) => {
                    let end = (at..UNITS).find(|&at| self.owners[at].get() != Some(owner));
                    let end = end.unwrap_or(UNITS);
                    (passed, start) = (passed + end - start, end);
                }
                Err(behind) => return Err(behind),
            }
        }
        Err(Refusal::Full)
    }
}

#[cold]
fn new_row() -> Box<Row> {
    Box::default()
}

fn slots(mut bits: u16) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let slot = (bits != 0).then(|| bits.trailing_zeros() as usize);
        bits &= bits.wrapping_sub(1);
        slot
    })
}

//! The owner's account of its board: which cells and parts of the ring readers may still need.

use std::ops::Range;

use super::board::{Address, Board, CellId, INLINE, RING_LEN, ROWS, SLOTS, UNIT};
use super::buffers::Span;

const UNITS: usize = RING_LEN / UNIT;
/// Two such posts fit the ring wherever the first one lies.
const LONGEST_POST: usize = RING_LEN / 3;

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
#[derive(Clone, Copy, Default)]
pub struct Origin {
    pub team: u64,
    /// The calls of one lane are started in the same order by every member.
    pub lane: u32,
    /// Among the members on this host.
    pub writer: u8,
    /// Rises with each round of each call that this process starts.
    pub order: u64,
}

#[derive(Clone, Copy, Default)]
struct Hold {
    address: Address,
    units: u16,
    origin: Origin,
}

#[derive(Default)]
struct Row {
    /// A bit for each slot whose receipts have not all been seen.
    busy: u16,
    holds: [Hold; SLOTS],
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
    rows: Vec<Option<Box<Row>>>,
    /// For each unit of the ring, the cell whose payload it holds.
    owners: Vec<Option<CellId>>,
    next_unit: usize,
}

impl Writer {
    pub fn new(board: Board) -> Self {
        Self {
            board,
            rows: Vec::from_iter((0..ROWS).map(|_| None)),
            owners: vec![None; UNITS],
            next_unit: 0,
        }
    }

    /// Takes the cell, and room for the payload, until the readers have signed for the post.
    #[inline(always)]
    pub fn reserve(
        &mut self,
        cell: CellId,
        readers: Readers,
        len: usize,
        origin: Origin,
    ) -> Result<(Address, Span), Refusal> {
        if self.row(cell).busy >> cell.slot() & 1 != 0 {
            self.reclaim(cell, origin)?;
        }
        let units = match len <= INLINE {
            true => 0..0,
            false => self.reserve_units(cell, len, origin)?,
        };
        let row = self.row(cell);
        row.busy |= 1 << cell.slot();
        let hold = &mut row.holds[cell.slot()];
        let address = Address {
            // Receipts start as 0.
            serial: hold.address.serial.wrapping_add(1).max(1),
            first: readers.first,
            last: readers.last,
            unit: units.start as u16,
        };
        *hold = Hold {
            address,
            units: units.len() as u16,
            origin,
        };
        let payload = self.board.payload(cell, address.unit, len);
        Ok((address, payload.expect("the units lie within the ring")))
    }

    /// Call after a post, with the cells of the next two calls. Both misses then overlap the wait.
    #[inline(always)]
    pub fn prepare(&mut self, next: CellId, after: CellId, readers: Readers, writer: usize) {
        let busy = self.row(next).busy;
        // Nobody polls that one yet, so it will still be ours when we come to write it.
        if busy >> after.slot() & 1 == 0 {
            self.board.prefetch_to_write(after);
        }
        if busy >> next.slot() & 1 != 0 {
            for reader in readers.range().take(SLOTS).filter(|&it| it != writer) {
                self.board.prefetch_receipt(next, reader as u8);
            }
        }
    }

    /// Gives up the team's posts, which nobody will read.
    pub fn withdraw(&mut self, team: u64) {
        for index in 0..ROWS {
            let Some(row) = &self.rows[index] else {
                continue;
            };
            let ours = slots(row.busy).filter(|&slot| row.holds[slot].origin.team == team);
            for slot in slots(ours.fold(0, |bits, slot| bits | 1 << slot)) {
                self.board.erase(CellId::in_row(index, slot));
                self.release(CellId::in_row(index, slot));
            }
        }
    }

    #[inline(always)]
    fn row(&mut self, cell: CellId) -> &mut Row {
        self.rows[cell.row()].get_or_insert_with(new_row)
    }

    fn release(&mut self, cell: CellId) {
        let row = self.row(cell);
        row.busy &= !(1 << cell.slot());
        let Hold { address, units, .. } = row.holds[cell.slot()];
        self.owners[address.unit.into()..][..units.into()].fill(None);
    }

    /// The first reader that has not signed for the cell's post.
    fn laggard(&mut self, cell: CellId) -> Option<u8> {
        let Hold {
            address, origin, ..
        } = self.row(cell).holds[cell.slot()];
        (address.first..=address.last)
            .find(|&it| it != origin.writer && !self.board.is_signed(cell, it, address.serial))
    }

    /// Frees the cell if it has been read, and then all others of its row that have, since their
    /// receipts came in the same lines.
    #[inline(never)]
    fn reclaim(&mut self, cell: CellId, wanting: Origin) -> Result<(), Refusal> {
        if let Some(reader) = self.laggard(cell) {
            let Origin {
                team, lane, order, ..
            } = self.row(cell).holds[cell.slot()].origin;
            let is_earlier = (team, lane) == (wanting.team, wanting.lane) && order < wanting.order;
            return Err(match is_earlier {
                true => Refusal::Behind {
                    reader: reader.into(),
                    order,
                },
                false => Refusal::Full,
            });
        }
        self.release(cell);
        for slot in slots(self.row(cell).busy) {
            let other = CellId::in_row(cell.row(), slot);
            if self.laggard(other).is_none() {
                self.release(other);
            }
        }
        Ok(())
    }

    /// Goes on round the ring, passing over posts that cannot be waited for.
    #[inline(never)]
    fn reserve_units(
        &mut self,
        cell: CellId,
        len: usize,
        origin: Origin,
    ) -> Result<Range<usize>, Refusal> {
        let count = len.div_ceil(UNIT);
        let (mut start, mut passed) = (self.next_unit, 0);
        while len <= LONGEST_POST && passed <= UNITS {
            if start + count > UNITS {
                (passed, start) = (passed + UNITS - start, 0);
            }
            let units = start..start + count;
            let taken = units.clone().find_map(|at| Some((at, self.owners[at]?)));
            let Some((at, owner)) = taken else {
                self.owners[units.clone()].fill(Some(cell));
                self.next_unit = units.end;
                return Ok(units);
            };
            match self.reclaim(owner, origin) {
                Ok(()) => {}
                Err(Refusal::Full) => {
                    let end = (at..UNITS).find(|&at| self.owners[at] != Some(owner));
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

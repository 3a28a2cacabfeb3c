//! Cells that go back and forth between two members that have a host to themselves.
//!
//! A cell that its reader polls takes two trips between the cores for each post: the writer takes
//! the line away, and the reader fetches it again. An answer in the line that has just come takes
//! one, and needs no receipt.
//!
//! Each of the two lends the pair a cell of its board, which the other holds at first. Whoever
//! holds a cell may post in it, and the other holds it once it has read that. A writer that holds
//! none posts in its rows.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::board::{BOUNCE_CELLS, Board, BounceCell};

/// Partners are the processes that we have lent a cell, in the order of the cells.
#[derive(Default)]
pub struct Partners(RefCell<Vec<(u64, Rc<Shared>)>>);

/// A pair is our end of the two cells that we share with one partner.
pub struct Pair {
    /// Ours and the partner's, as are the cells.
    boards: [Board; 2],
    shared: Rc<Shared>,
}

/// What all communicators with one partner have in common.
#[derive(Default)]
struct Shared {
    cells: [Lent; 2],
    /// The cell that we have read last.
    warmest: Cell<usize>,
}

#[derive(Default)]
struct Lent {
    /// On its board.
    index: Cell<usize>,
    state: Cell<State>,
    /// The name of its latest post, in either direction. No cell carries one name twice in a row.
    /// So a member need not poll the cell that it has just written, which would take the line back.
    name: Cell<u64>,
    /// Of our latest post in it.
    team: Cell<u64>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    /// The partner has not been seen to lend it.
    #[default]
    Unknown,
    Held,
    Drafted,
    /// The partner may post in it, once it has read what is there.
    Away,
}

/// A side says whose board a cell is on.
#[derive(Clone, Copy)]
pub struct Side(pub(super) usize);

impl Partners {
    /// `None` if all our cells have been lent to others.
    pub fn pair(&self, ours: &Board, theirs: &Board) -> Option<Pair> {
        let mut partners = self.0.borrow_mut();
        let known = partners.iter().position(|it| it.0 == theirs.owner());
        let index = known.unwrap_or(partners.len());
        if known.is_none() && index < BOUNCE_CELLS {
            let shared = Shared::default();
            shared.cells[0].index.set(index);
            shared.cells[0].state.set(State::Away);
            partners.push((theirs.owner(), Rc::new(shared)));
            ours.lend(index, theirs);
        }
        Some(Pair {
            shared: Rc::clone(&partners.get(index)?.1),
            boards: [ours.clone(), theirs.clone()],
        })
    }

    /// Erases our posts for the team, which nobody will read. `board_of` takes a board's owner.
    pub fn withdraw(&self, team: u64, board_of: &dyn Fn(u64) -> Option<Board>, ours: &Board) {
        for (partner, shared) in self.0.borrow().iter() {
            for (cell, owner) in shared.cells.iter().zip([ours.owner(), *partner]) {
                if (cell.state.get(), cell.team.get()) == (State::Away, team)
                    && let Some(board) = board_of(owner)
                {
                    board.bounce_cell(cell.index.get()).erase(cell.name.get());
                }
            }
        }
    }
}

impl Pair {
    #[inline(always)]
    pub fn partner(&self) -> &Board {
        &self.boards[1]
    }

    #[inline(always)]
    pub fn cell(&self, Side(side): Side) -> BounceCell<'_> {
        self.boards[side & 1].bounce_cell(self.shared.cells[side & 1].index.get())
    }

    /// A cell that a post of this name could go in.
    #[inline(always)]
    pub fn free_side(&self, name: u64) -> Option<Side> {
        let warmest = self.shared.warmest.get() & 1;
        for side in [warmest, warmest ^ 1] {
            let cell = &self.shared.cells[side];
            if cell.state.get() == State::Held && cell.name.get() != name {
                return Some(Side(side));
            }
        }
        if self.shared.cells[1].state.get() == State::Unknown {
            self.look_for_theirs();
        }
        None
    }

    #[cold]
    fn look_for_theirs(&self) {
        if let Some(index) = self.partner().lent_to(&self.boards[0]) {
            self.shared.cells[1].index.set(index);
            self.shared.cells[1].state.set(State::Held);
        }
    }

    #[inline(always)]
    pub fn note_draft(&self, Side(side): Side) {
        self.shared.cells[side & 1].state.set(State::Drafted);
    }

    #[inline(always)]
    pub fn note_post(&self, Side(side): Side, team: u64, name: u64) {
        self.shared.cells[side & 1].team.set(team);
        self.shared.cells[side & 1].state.set(State::Away);
        self.shared.cells[side & 1].name.set(name);
    }

    /// The cell that has the partner's post of this name.
    #[inline(always)]
    pub fn find(&self, name: u64) -> Option<Side> {
        for side in [0, 1] {
            let cell = &self.shared.cells[side];
            if cell.state.get() == State::Away
                && cell.name.get() != name
                && self.cell(Side(side)).has(name)
            {
                return Some(Side(side));
            }
        }
        None
    }

    /// Call once its payload is no longer needed.
    #[inline(always)]
    pub fn note_read(&self, Side(side): Side) {
        let cell = &self.shared.cells[side & 1];
        cell.name.set(self.cell(Side(side)).name());
        cell.state.set(State::Held);
        self.shared.warmest.set(side);
    }
}

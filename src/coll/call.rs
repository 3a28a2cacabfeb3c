//! One collective under way on one member: how it waits, sends, combines and ends.

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::collections::VecDeque;
use std::task::Poll;

use super::board::{CellId, SLOTS};
use super::bounce_cells::Pair;
use super::buffers::{Blocks, Scratch, Span};
use super::mail::{self, LOW_BITS, Label, Mail, Ticket};
use super::process::Process;
use super::task::{Operation, Task};
use super::team::{Failure, Kind, Lane, Team, Turn};
use super::topology::Topology;
use super::writer::{Audience, Origin};

pub type Outcome<T = ()> = Result<T, Failure>;

/// The slots between the first posts of two calls. It is odd, so that calls use the whole row.
const STRIDE: usize = 5;
/// Calls in which a writer can run ahead take turns in this many rows, which lie so far apart.
const ONE_WAY_ROWS: usize = 4;
const ROW_STRIDE: usize = 68;
/// What each round adds to the name of a call's posts.
const ROUND_NAME: u64 = 0xD1B5_4A32_D192_ED03;

/// The owner of a blocking call waits on its behalf.
pub trait Owner {
    /// Lets the others on this core have a turn.
    fn yield_core(&self);

    /// Does what the call has `awaited`, and makes attempts until one succeeds.
    fn wait(&self, call: &Call<'_>, attempt: &mut dyn FnMut() -> bool);
}

/// Looks are the tries for a post that a call makes before it asks for messages and gives way.
#[derive(Clone, Copy, Default)]
pub struct Looks {
    /// Beside the first.
    pub count: u32,
    /// Whether the owner yields the core before each. Otherwise the call spins.
    pub yields: bool,
}

/// What a call that has not ended is waiting for.
#[derive(Clone, Copy, Debug)]
pub enum Awaited {
    /// This rank's post or message.
    Data(usize),
    /// That this rank takes what we have posted or sent.
    Room(usize),
    /// The same, but only while the call is patient.
    RoomBriefly(usize),
    /// That the owner leaves `from op into` in `into`, and then calls [`Call::resume`].
    Operation {
        from: Span,
        into: Span,
    },
    Nothing,
}

impl Awaited {
    #[inline(always)]
    pub fn rank(self) -> Option<usize> {
        match self {
            Self::Data(rank) | Self::Room(rank) | Self::RoomBriefly(rank) => Some(rank),
            _ => None,
        }
    }
}

/// The sends and receives that are under way, and the scratch space that they may be using.
#[derive(Default)]
pub(super) struct Transfers {
    /// Each with its place among the call's sends, and its rank.
    pub sends: VecDeque<(usize, usize, Ticket)>,
    pub sends_begun: usize,
    pub receives: Vec<Expected>,
    pub scratch: Vec<Scratch>,
    /// The sends of posts that found no room, with their buffers and the last such round.
    pub diverted: Vec<(usize, Ticket)>,
    pub diverted_scratch: Vec<Scratch>,
    pub diverted_round: u32,
    /// Such a post, while it is being received.
    pub incoming_post: Option<(Expected, Span)>,
}

/// A message that a receive has been posted for.
#[derive(Clone, Copy)]
pub(super) struct Expected {
    pub from: usize,
    pub ticket: Ticket,
    pub room: usize,
}

/// A call is one member's part in one collective.
pub struct Call<'a> {
    pub(super) process: &'a Process,
    pub(super) team: &'a Team,
    pub(super) mail: &'a dyn Mail,
    pub(super) turn: Turn,
    pub(super) kind: Kind,
    pub(super) looks: Cell<Looks>,
    pub(super) owner: Option<&'a dyn Owner>,
    topology: &'a Topology,
    /// If the host has only one other member.
    pub(super) pair: Option<&'a Pair>,
    pub(super) label: Cell<Label>,
    /// The length that all members must agree on.
    pub(super) total: Cell<usize>,
    pub(super) origin: Origin,
    /// Of this round's posts.
    pub(super) name: Cell<u64>,
    number: Cell<u32>,
    row: Cell<usize>,
    slot: Cell<usize>,
    pub(super) awaited: Cell<Awaited>,
    /// The writer of the post that it waits for.
    pub(super) watched: Cell<Option<(u8, Audience)>>,
    pub(super) is_patient: Cell<bool>,
    pub(super) is_truncated: Cell<bool>,
    transfers: OnceCell<Box<RefCell<Transfers>>>,
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub fn new(
        process: &'a Process,
        team: &'a Team,
        mail: &'a dyn Mail,
        turn: Turn,
        task: &Task<'_>,
        owner: Option<&'a dyn Owner>,
    ) -> Self {
        let topology = team.members.topology(task.needs_order());
        let lane = match turn.lane {
            Lane::Persistent => turn.number << 2 | Lane::Persistent as u32,
            lane => lane as u32,
        };
        // An index means another member in the other topology, so its posts cannot be waited for.
        let lane = lane ^ u32::from(!std::ptr::eq(topology, team.members.topology(false))) << 31;
        let label = Label {
            number: turn.number,
            // Members that name different roots then never take each other's data.
            detail: task.root as u32,
        };
        let call = Self {
            process,
            team,
            mail,
            turn,
            kind: task.kind,
            looks: Cell::default(),
            owner,
            topology,
            pair: topology.pair(|partner| process.pair_with(partner)),
            label: Cell::new(label),
            total: Cell::new(0),
            origin: Origin {
                team: team.id,
                lane,
                writer: topology.index as u8,
                order: Cell::new(process.count_call() << 24),
            },
            name: Cell::new(0),
            number: Cell::new(0),
            row: Cell::new(0),
            slot: Cell::new(0),
            awaited: Cell::new(Awaited::Nothing),
            watched: Cell::new(None),
            is_patient: Cell::new(false),
            is_truncated: Cell::new(false),
            transfers: OnceCell::new(),
        };
        // A root leaves the row as it is, so that calls with changing roots touch few lines.
        call.locate(label, 0, 0);
        call
    }

    /// Works out where the posts of a round lie, and their name.
    #[inline(always)]
    fn locate(&self, label: Label, edge: usize, round: u32) {
        let (number, lane) = (
            label.number.wrapping_add(self.turn.starts),
            self.origin.lane,
        );
        self.number.set(number);
        (self.row).set((self.origin.team >> 48) as usize + lane as usize * 7 + edge * 61);
        (self.slot).set(number as usize * STRIDE + round as usize + edge * 3);
        let step = u64::from(number) << 8 | self.kind as u64;
        let series = u64::from(lane) << 32 | u64::from(label.detail);
        let name = (self.origin.team)
            .wrapping_add(step.wrapping_mul(0x9E37_79B9_7F4A_7C15))
            .wrapping_add(series.wrapping_mul(0xBF58_476D_1CE4_E5B9))
            .wrapping_add(u64::from(round).wrapping_mul(ROUND_NAME));
        self.name.set(name);
    }

    /// The cell of this round's post for several readers, or else for that one. With `later`, it is
    /// that of a like call which comes so many after this one.
    #[inline(always)]
    pub(super) fn cell(&self, is_shared: bool, reader: usize, later: usize) -> CellId {
        let (mut row, slot) = (self.row.get(), self.slot.get() + later * STRIDE);
        if self.kind.is_one_way() {
            row += (self.number.get() as usize + later) / SLOTS % ONE_WAY_ROWS * ROW_STRIDE;
        }
        match is_shared {
            true => CellId::shared(row, slot),
            false => CellId::pair(row + reader, slot),
        }
    }

    /// Has the next posts, reads and messages be those of one edge between neighbours.
    #[inline(always)]
    pub(super) fn use_edge(&self, label: Label) {
        self.label.set(label);
        self.locate(label, label.detail as usize, self.round());
    }

    /// It holds until the call next gives way.
    #[inline(always)]
    pub fn set_looks(&self, looks: Looks) {
        if !self.process.expects_posts_by_mail() {
            self.looks.set(looks);
        }
    }

    /// As of the last poll.
    #[inline(always)]
    pub fn awaited(&self) -> Awaited {
        self.awaited.get()
    }

    /// Whether a short post waits for room on the board. If not, it goes as messages, which would
    /// slow down readers that are only a little behind.
    #[inline(always)]
    pub fn set_patient(&self, is_patient: bool) {
        self.is_patient.set(is_patient);
    }

    /// Says that the operation which the call asked for has been done.
    pub fn resume(&self) {
        self.awaited.set(Awaited::Nothing);
    }

    #[inline(always)]
    pub(super) fn topology(&self) -> &'a Topology {
        self.topology
    }

    /// The members on a host count rounds alike. In a round each posts at most once for any one
    /// reader and once for several, and it reads all that it will before it posts in the next.
    #[inline(always)]
    pub(super) fn next_round(&self) {
        self.origin.order.update(|order| order + 1);
        self.slot.update(|slot| slot + 1);
        self.name.update(|name| name.wrapping_add(ROUND_NAME));
    }

    #[inline(always)]
    pub(super) fn round(&self) -> u32 {
        self.origin.order.get() as u32 & 0xFF_FFFF
    }

    pub(super) fn transfers(&self) -> RefMut<'_, Transfers> {
        self.transfers.get_or_init(Box::default).borrow_mut()
    }

    pub(super) fn incoming_post(&self) -> Option<(Expected, Span)> {
        self.transfers.get()?.borrow().incoming_post
    }

    /// It lasts until the call ends, or until `free_scratch`.
    #[inline(always)]
    pub(super) fn scratch(&self, len: usize) -> Span {
        match len {
            0 => Span::EMPTY,
            _ => self.take_scratch(len),
        }
    }

    fn take_scratch(&self, len: usize) -> Span {
        let mut scratch = self.process.pool.borrow_mut().take(len);
        let span = scratch.span(len);
        self.transfers().scratch.push(scratch);
        span
    }

    /// Takes back the scratch space of that span, which no transfer may still be using.
    pub(super) fn free_scratch(&self, span: Span) {
        self.free_scratch_at(span.start());
    }

    #[inline(never)]
    pub(super) fn free_scratch_at(&self, start: *mut u8) {
        let all = &mut self.transfers().scratch;
        let is_it = |scratch: &mut Scratch| scratch.span(0).start() == start;
        if let Some(at) = all.iter_mut().rposition(is_it) {
            self.process.pool.borrow_mut().give(all.swap_remove(at));
        }
    }

    /// Stores as much as the block has room for.
    #[inline(always)]
    pub(super) fn store(&self, blocks: Blocks<'_>, block: usize, offset: usize, from: Span) {
        if !blocks.write(block, offset, from) {
            self.truncate();
        }
    }

    pub(super) fn truncate(&self) {
        self.is_truncated.set(true);
    }

    /// Leaves the call waiting, unless the team has failed.
    #[inline(always)]
    pub(super) fn give_way<T>(&self, awaited: Awaited) -> Poll<Outcome<T>> {
        self.failure_or_wait(awaited)
            .map_or(Poll::Pending, |failure| Poll::Ready(Err(failure)))
    }

    #[inline(never)]
    fn failure_or_wait(&self, awaited: Awaited) -> Option<Failure> {
        self.awaited.set(awaited);
        self.watched.set(None);
        // From here on, the owner has more to poll than one stamp.
        self.looks.take();
        let tag = mail::notice_tag(self.team.id);
        if let Some(notice) = self.mail.probe(None, tag, !LOW_BITS) {
            self.team.fail(match u64::from(notice.tag) & LOW_BITS {
                why if why == Failure::Length as u64 => Failure::Length,
                _ => Failure::Death,
            });
        }
        self.team.failure.get()
    }

    /// Without a kernel, it asks the owner.
    #[inline(always)]
    pub(super) fn begin_combining(
        &self,
        operation: &Operation,
        left: Span,
        right: Span,
        into: Span,
    ) {
        match operation.kernel {
            Some(kernel) if right.start() == into.start() => kernel.fold(left.bytes(), into.room()),
            Some(kernel) => kernel.join(left.bytes(), right.bytes(), into.room()),
            None if into.is_empty() => {}
            None => {
                into.copy_from(right);
                self.awaited.set(Awaited::Operation { from: left, into });
            }
        }
    }

    #[inline(always)]
    pub(super) fn poll_combined(&self) -> Poll<()> {
        match self.awaited.get() {
            Awaited::Operation { .. } => Poll::Pending,
            _ => Poll::Ready(()),
        }
    }

    /// `None` unless the call can end with no more ado.
    #[inline(always)]
    pub(super) fn end_at_once(&self, outcome: Outcome) -> Option<Outcome> {
        (outcome.is_ok() && self.transfers.get().is_none() && !self.is_truncated.get())
            .then_some(Ok(()))
    }
}

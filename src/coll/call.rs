//! One collective under way on one member: how it waits, sends, combines and ends.

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::Poll;

use super::board::Board;
use super::buffers::{Blocks, Pool, Scratch, Span};
use super::mail::{self, Arrival, FLAG, LOW_BITS, Label, Mail, Ticket};
use super::task::{Operation, Task};
use super::team::{Failure, Kind, Team, Turn};
use super::topology::{Topology, mix};
use super::writer::Writer;

pub type Outcome<T = ()> = Result<T, Failure>;

/// Traffic is what a process has put on its board and taken from others.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub posts: u64,
    pub reads: u64,
    /// The payload of both.
    pub bytes: u64,
    /// Those sent, and those received.
    pub messages: u64,
}

/// A process is what all the calls of one rank share.
#[derive(Default)]
pub struct Process {
    pub(super) board: Option<Board>,
    pub(super) writer: RefCell<Option<Writer>>,
    pub(super) pool: RefCell<Pool>,
    pub(super) traffic: Cell<Traffic>,
    /// Short posts no longer wait for posts that came before this, as their readers are far behind.
    pub(super) given_up: Cell<u64>,
    calls: Cell<u64>,
}

impl Process {
    /// Without a board, it must be alone on its host in every team.
    pub fn new(board: Option<Board>) -> Self {
        Self {
            writer: board.clone().map(Writer::new).into(),
            board,
            ..Self::default()
        }
    }

    pub fn board(&self) -> Option<&Board> {
        self.board.as_ref()
    }

    pub fn traffic(&self) -> Traffic {
        self.traffic.get()
    }

    /// Changes whenever a call starts, posts, reads, sends or receives.
    #[inline(always)]
    pub fn moves(&self) -> u64 {
        let traffic = self.traffic.get();
        self.calls.get() + traffic.posts + traffic.reads + traffic.messages
    }

    pub(super) fn count_message(&self) {
        (self.traffic).update(|it| Traffic {
            messages: it.messages + 1,
            ..it
        });
    }

    /// Clears away what a failed call may have left under a new team's name. Call it once every
    /// member has freed the last team of that name, and before any has used the new one.
    pub fn make_way_for(&self, team: u64, mail: &dyn Mail) {
        if let Some(writer) = &mut *self.writer.borrow_mut() {
            writer.withdraw(team);
        }
        let tag = mail::notice_tag(team);
        while mail.probe(None, tag, !LOW_BITS).is_some() {
            // An empty message that has arrived is received at once.
            mail.test(mail.receive(None, tag, !LOW_BITS, Span::EMPTY));
        }
    }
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
    sends: VecDeque<(usize, usize, Ticket)>,
    sends_begun: usize,
    receives: Vec<Expected>,
    pub scratch: Vec<Scratch>,
    /// The sends of posts that found no room, with their buffers and the last such round.
    pub diverted: Vec<(usize, Ticket)>,
    pub diverted_scratch: Vec<Scratch>,
    pub diverted_round: u32,
}

/// A message that a receive has been posted for.
#[derive(Clone, Copy)]
pub(super) struct Expected {
    from: usize,
    ticket: Ticket,
    room: usize,
}

/// A call is one member's part in one collective. [`run`](super::run) carries it out.
pub struct Call<'a> {
    pub(super) process: &'a Process,
    pub(super) team: &'a Team,
    pub(super) mail: &'a dyn Mail,
    pub(super) turn: Turn,
    pub(super) kind: Kind,
    /// How often to look for a post before giving way. It should be 0 where ranks share a core.
    pub spins: u32,
    pub(super) task: &'a Task<'a>,
    topology: &'a Topology,
    pub(super) label: Cell<Label>,
    /// The length that all members must agree on.
    pub(super) total: Cell<usize>,
    /// The call's place in this process, and below that 24 bits for its round.
    pub(super) order: Cell<u64>,
    awaited: Cell<Awaited>,
    pub(super) is_patient: Cell<bool>,
    is_truncated: Cell<bool>,
    transfers: OnceCell<Box<RefCell<Transfers>>>,
}

impl<'a> Call<'a> {
    #[inline(always)]
    pub fn new(
        process: &'a Process,
        team: &'a Team,
        mail: &'a dyn Mail,
        turn: Turn,
        (kind, task): (Kind, &'a Task<'a>),
    ) -> Self {
        process.calls.set(process.calls.get() + 1);
        Self {
            process,
            team,
            mail,
            turn,
            kind,
            spins: 0,
            task,
            topology: team.members.topology(task.needs_order()),
            label: Cell::new(Label {
                number: turn.number,
                // Members that name different roots then never take each other's data.
                detail: task.root().unwrap_or(0) as u32,
            }),
            total: Cell::new(0),
            order: Cell::new(process.calls.get() << 24),
            awaited: Cell::new(Awaited::Nothing),
            is_patient: Cell::new(false),
            is_truncated: Cell::new(false),
            transfers: OnceCell::new(),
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
        self.order.set(self.order.get() + 1);
    }

    #[inline(always)]
    pub(super) fn round(&self) -> u32 {
        self.order.get() as u32 & 0xFF_FFFF
    }

    pub(super) fn transfers(&self) -> RefMut<'_, Transfers> {
        self.transfers.get_or_init(Box::default).borrow_mut()
    }

    /// It lasts until the call ends, or until `free_scratch`.
    pub(super) fn scratch(&self, len: usize) -> Span {
        if len == 0 {
            return Span::EMPTY;
        }
        let mut scratch = self.process.pool.borrow_mut().take(len);
        let span = scratch.span(len);
        self.transfers().scratch.push(scratch);
        span
    }

    /// Takes back the scratch space of that span, which no transfer may still be using.
    pub(super) fn free_scratch(&self, span: Span) {
        let all = &mut self.transfers().scratch;
        let is_it = |scratch: &mut Scratch| scratch.span(0).start() == span.start();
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

    /// Waits until `look` finds something, or the team has failed.
    pub(super) fn until<T>(
        &self,
        mut look: impl FnMut() -> Result<T, Awaited>,
    ) -> impl Future<Output = Outcome<T>> {
        poll_fn(move |_| match look() {
            Ok(found) => Poll::Ready(Ok(found)),
            Err(awaited) => match self.give_way(awaited) {
                None => Poll::Pending,
                Some(failure) => Poll::Ready(Err(failure)),
            },
        })
    }

    #[inline(never)]
    fn give_way(&self, awaited: Awaited) -> Option<Failure> {
        self.awaited.set(awaited);
        let tag = mail::notice_tag(self.team.id);
        if let Some(notice) = self.mail.probe(None, tag, !LOW_BITS) {
            self.team.fail(match u64::from(notice.tag) & LOW_BITS {
                why if why == Failure::Length as u64 => Failure::Length,
                _ => Failure::Death,
            });
        }
        self.team.failure.get()
    }

    /// Leaves `left op right` in `into`. That may be `right`, but lies apart from `left`.
    #[inline(always)]
    pub(super) async fn combine(&self, operation: &Operation, left: Span, right: Span, into: Span) {
        match operation.kernel {
            Some(kernel) if right.start() == into.start() => kernel.fold(left.bytes(), into.room()),
            Some(kernel) => kernel.join(left.bytes(), right.bytes(), into.room()),
            None if into.is_empty() => {}
            None => {
                into.copy_from(right);
                self.awaited.set(Awaited::Operation { from: left, into });
                poll_fn(|_| match self.awaited.get() {
                    Awaited::Nothing => Poll::Ready(()),
                    _ => Poll::Pending,
                })
                .await;
            }
        }
    }

    pub(super) fn tag(&self) -> u64 {
        mail::tag(self.turn.lane, self.kind, self.label.get())
    }

    /// What a message has room for of the total.
    fn check(&self) -> u64 {
        mix(self.total.get() as u64) & LOW_BITS
    }

    /// Two members must send and expect their messages in the same order.
    pub(super) fn send(&self, to: usize, bytes: Span) {
        self.send_flagged(to, bytes, false);
    }

    pub(super) fn send_flagged(&self, to: usize, bytes: Span, flag: bool) {
        let tag = self.tag() | self.check() | if flag { FLAG } else { 0 };
        let mut transfers = self.transfers();
        transfers.sends_begun += 1;
        self.process.count_message();
        if let Some(ticket) = self.mail.send(to, tag, bytes) {
            let number = transfers.sends_begun;
            transfers.sends.push_back((number, to, ticket));
        }
    }

    /// Waits until the bytes of every send are ours again, but for the `latest` few.
    pub(super) async fn sent_but(&self, latest: usize) -> Outcome {
        self.until(|| {
            let mut transfers = self.transfers();
            while let Some(&(number, to, ticket)) = transfers.sends.front()
                && number + latest <= transfers.sends_begun
            {
                let ended = self.mail.test(ticket).ok_or(Awaited::Room(to))?;
                transfers.sends.pop_front();
                if let Err(failure) = ended {
                    return Ok(Err(failure));
                }
            }
            Ok(Ok(()))
        })
        .await?
    }

    pub(super) fn sent(&self) -> impl Future<Output = Outcome> {
        self.sent_but(0)
    }

    pub(super) fn expect(&self, from: usize, room: Span) -> Expected {
        self.expect_tag(from, self.tag(), !(FLAG | LOW_BITS), room)
    }

    pub(super) fn expect_tag(&self, from: usize, tag: u64, mask: u64, room: Span) -> Expected {
        let expected = Expected {
            from,
            ticket: self.mail.receive(Some(from), tag, mask, room),
            room: room.len(),
        };
        self.transfers().receives.push(expected);
        expected
    }

    pub(super) async fn unchecked_arrival(&self, expected: Expected) -> Outcome<Arrival> {
        let Expected { from, ticket, .. } = expected;
        let ended = (self.until(|| self.mail.test(ticket).ok_or(Awaited::Data(from)))).await?;
        self.transfers().receives.retain(|it| it.ticket != ticket);
        self.process.count_message();
        ended
    }

    /// Returns the message's length, which may be any, and its flag.
    pub(super) async fn any_arrival(&self, expected: Expected) -> Outcome<(usize, bool)> {
        let arrival = self.unchecked_arrival(expected).await?;
        match (u64::from(arrival.tag) ^ self.check()) & LOW_BITS {
            0 => Ok((arrival.len, u64::from(arrival.tag) & FLAG != 0)),
            _ => Err(Failure::Length),
        }
    }

    /// The message must fill its room exactly.
    pub(super) async fn arrival(&self, expected: Expected) -> Outcome {
        match self.any_arrival(expected).await?.0 == expected.room {
            true => Ok(()),
            false => Err(Failure::Length),
        }
    }

    /// The same for every message that is expected.
    pub(super) async fn arrivals(&self) -> Outcome {
        while let Some(expected) = { self.transfers().receives.first().copied() } {
            self.arrival(expected).await?;
        }
        Ok(())
    }

    pub(super) fn receive(&self, from: usize, room: Span) -> impl Future<Output = Outcome> {
        self.arrival(self.expect(from, room))
    }

    /// Waits for the sends of the posts that found no room.
    pub(super) async fn diverted(&self) -> Outcome {
        while let Some((to, ticket)) = { self.transfers().diverted.last().copied() } {
            let ended = (self.until(|| self.mail.test(ticket).ok_or(Awaited::Room(to)))).await?;
            self.transfers().diverted.pop();
            ended?;
        }
        let mut pool = self.process.pool.borrow_mut();
        (self.transfers().diverted_scratch.drain(..)).for_each(|scratch| pool.give(scratch));
        Ok(())
    }

    /// `None` unless the call can end with no more ado.
    #[inline(always)]
    pub(super) fn end_at_once(&self, outcome: Outcome) -> Option<Outcome> {
        (outcome.is_ok() && self.transfers.get().is_none() && !self.is_truncated.get())
            .then_some(Ok(()))
    }

    /// Returns once no transfer can touch the call's memory again.
    pub(super) async fn end(&self, mut outcome: Outcome) -> Outcome {
        if outcome.is_ok() {
            outcome = self.sent().await;
        }
        if outcome.is_ok() {
            outcome = self.diverted().await;
        }
        if let Err(failure) = outcome {
            let mut left = self.give_up(failure);
            poll_fn(|_| {
                left.retain(|&(_, ticket)| self.mail.test(ticket).is_none());
                let Some(&(rank, _)) = left.first() else {
                    return Poll::Ready(());
                };
                self.awaited.set(Awaited::Room(rank));
                Poll::Pending
            })
            .await;
        }
        let mut pool = self.process.pool.borrow_mut();
        (self.transfers().scratch.drain(..)).for_each(|scratch| pool.give(scratch));
        match self.is_truncated.get() {
            true => outcome.and(Err(Failure::Truncated)),
            false => outcome,
        }
    }

    /// Cancels our transfers, tells the others if nobody has told us, and returns what is still
    /// under way.
    #[cold]
    fn give_up(&self, failure: Failure) -> Vec<(usize, Ticket)> {
        let transfers = &mut *self.transfers();
        let mut left = std::mem::take(&mut transfers.diverted);
        left.extend(transfers.sends.drain(..).map(|(_, to, it)| (to, it)));
        left.extend(transfers.receives.drain(..).map(|it| (it.from, it.ticket)));
        left.iter().for_each(|&(_, it)| self.mail.cancel(it));
        self.team.fail(failure);
        let (tag, topology) = (mail::notice_tag(self.team.id), self.topology());
        let is_known = self.mail.probe(None, tag, !LOW_BITS).is_some();
        if !self.team.has_told.replace(true) && !is_known {
            for rank in (0..topology.size).filter(|&rank| rank != topology.rank) {
                let ticket = self.mail.send(rank, tag | failure as u64, Span::EMPTY);
                left.extend(ticket.map(|ticket| (rank, ticket)));
            }
        }
        left
    }
}

//! Blocks that each go from one member straight to another.
//!
//! Only the two ends know a block's length. So an empty block is not sent at all, and a reader
//! takes the writer's word for the length, as with a message.

use std::collections::VecDeque;

use super::in_each_form;
use super::verbs::Call;
use crate::coll::buffers::{Blocks, LINE, Span};
use crate::coll::call::{Expected, Outcome};
use crate::coll::mail::Label;
use crate::coll::shapes::{POST_LEN, ROUND_LEN, cuts, fragment_len};
use crate::coll::task::Edge;
use crate::coll::team::Lane;
use crate::coll::topology::{Topology, wrap};
use crate::coll::writer::{Audience, Readers};

/// The most members on other hosts, and bytes of scratch space, that a member works with at once.
const WINDOW: usize = 32;
const WINDOW_LEN: usize = 2 << 20;

/// A scattered block reaches its own member in pieces that stay in the first-level cache.
const OWN_PIECE: usize = 16 << 10;

/// Partners are the members that blocks go to, or come from.
#[derive(Clone, Copy)]
pub enum Partners<'a> {
    Nobody,
    /// With block 0.
    One(usize),
    /// With a block for each, except the ranks that are marked here.
    AllBut(&'a [bool]),
    Listed(&'a [Edge]),
}

/// A side is what a member sends, or what it receives.
#[derive(Clone, Copy)]
pub struct Side<'a>(pub Blocks<'a>, pub Partners<'a>);

impl Side<'_> {
    pub const NONE: Self = Self(Blocks::NONE, Partners::Nobody);

    /// Given the number of members that there are to choose from.
    #[inline(always)]
    fn steps(&self, members: usize) -> usize {
        match self.1 {
            Partners::Nobody => 0,
            Partners::One(_) => 1,
            Partners::AllBut(_) => members,
            Partners::Listed(edges) => edges.len(),
        }
    }

    /// Turns the call to that step's edge, if it has one. Returns the partner's rank and block.
    #[inline(always)]
    fn turn_to(
        &self,
        call: Call<'_>,
        step: usize,
        rank_at: impl Fn() -> usize,
    ) -> Option<(usize, usize)> {
        match self.1 {
            Partners::Nobody => None,
            Partners::One(rank) => Some((rank, 0)),
            Partners::AllBut(done) => {
                let rank = rank_at();
                (done.get(rank) != Some(&true)).then_some((rank, rank))
            }
            Partners::Listed(edges) => {
                let edge = &edges[step];
                let number = match call.turn.lane {
                    Lane::Blocking => edge.calls.get(),
                    _ => call.turn.number,
                };
                call.use_edge(Label {
                    number,
                    detail: edge.name,
                });
                (edge.rank != call.topology().rank).then_some((edge.rank, edge.block))
            }
        }
    }

    /// The same for the other members on our host, with the partner's index and the block's
    /// length. Readers go round the other way, and so begin with the first to post for them.
    #[inline(always)]
    fn local(&self, call: Call<'_>, step: usize, is_reader: bool) -> Option<(usize, usize, usize)> {
        let topology = call.topology();
        let (index, width) = (topology.index, topology.width);
        let (rank, block) = self.turn_to(
            call,
            step,
            #[inline(always)]
            || {
                let distance = if is_reader {
                    width - 1 - step
                } else {
                    step + 1
                };
                topology.local_rank(wrap(index + distance, width))
            },
        )?;
        let len = self.0.len(block);
        Some((topology.local_index(rank).filter(|_| len > 0)?, block, len))
    }

    /// The same for other hosts, with the rank. Two members are each other's partner in one step.
    fn remote(&self, call: Call<'_>, step: usize) -> Option<(usize, usize, usize)> {
        let topology = call.topology();
        let rank_at = || wrap(step + topology.size - topology.rank, topology.size);
        let (rank, block) =
            (step < self.steps(topology.size)).then(|| self.turn_to(call, step, rank_at))??;
        let len = self.0.len(block);
        (len > 0 && topology.local_index(rank).is_none()).then_some((rank, block, len))
    }
}

/// Moves a block that a member sends to itself.
#[inline(always)]
pub fn copy_own(call: Call<'_>, from: (Blocks<'_>, usize), into: (Blocks<'_>, usize)) {
    match from.0.span(from.1) {
        Some(span) => call.store(into.0, into.1, 0, span),
        None => copy_scattered(call, from, into),
    }
}

#[inline(never)]
fn copy_scattered(call: Call<'_>, from: (Blocks<'_>, usize), into: (Blocks<'_>, usize)) {
    let len = from.0.len(from.1);
    if let Some(span) = into.0.span(into.1).filter(|span| span.len() >= len) {
        return from.0.read(from.1, 0, span.at(0, len));
    }
    let bounce = call.scratch(OWN_PIECE.min(len));
    for piece in cuts(len, bounce.len()) {
        let bounce = bounce.at(0, piece.len());
        from.0.read(from.1, piece.start, bounce);
        call.store(into.0, into.1, piece.start, bounce);
    }
    call.free_scratch(bounce);
}

/// An exchange is the two sides of one member.
#[derive(Clone, Copy)]
pub struct Exchange<'a> {
    pub sent: Side<'a>,
    pub received: Side<'a>,
    /// The blocks between which the member copies for itself.
    pub own: Option<(usize, usize)>,
    pub is_in_place: bool,
}

/// The steps and offsets of the blocks that take another round, going and coming.
type Rest = Option<Box<[VecDeque<(usize, usize)>; 2]>>;

#[inline(never)]
fn put_off(rest: Rest, side: usize, step: usize, offset: usize) -> Rest {
    let mut rest = rest.unwrap_or_default();
    rest[side].push_back((step, offset));
    Some(rest)
}

impl Exchange<'_> {
    /// In each round a fragment of every block is posted before that fragment of any is read, so
    /// the two buffers may be the same.
    #[in_each_form]
    #[inline(always)]
    pub async fn run(self, call: Call<'_>) -> Outcome {
        let (Self { sent, received, .. }, topology) = (self, call.topology());
        // The first window's messages travel while the blocks on this host move.
        let window = (topology.hosts > 1).then(|| Window::open(self, call, 0));
        let mut rest = None;
        for step in 0..sent.steps(topology.width - 1) {
            if let Some(offset) = self.post(call, step, 0).await? {
                rest = put_off(rest, 0, step, offset);
            }
        }
        if let Some((from, into)) = self.own {
            copy_own(call, (sent.0, from), (received.0, into));
        }
        if topology.width > 2 && matches!(received.1, Partners::AllBut(_)) {
            call.prefetch(topology.others(), Audience::One);
        }
        for step in 0..received.steps(topology.width - 1) {
            if let Some(offset) = self.read(call, step, 0).await? {
                rest = put_off(rest, 1, step, offset);
            }
        }
        if let Some(rest) = rest {
            self.run_later_rounds(call, *rest).await?;
        }
        match window {
            Some(window) => self.run_windows(call, *window).await,
            None => Ok(()),
        }
    }

    /// Posts a fragment of that step's block. Returns the offset of the next, if there is one.
    #[in_each_form]
    #[inline(always)]
    async fn post(&self, call: Call<'_>, step: usize, offset: usize) -> Outcome<Option<usize>> {
        let Some((reader, block, total)) = self.sent.local(call, step, false) else {
            return Ok(None);
        };
        let len = match total <= 2 << 10 {
            true => total,
            false => self
                .fragment_len(total, call.topology())
                .min(total - offset),
        };
        let draft = call.draft(Readers::one(reader), len, total).await?;
        self.sent.0.read(block, offset, draft.room);
        call.publish(draft);
        Ok((offset + len < total).then_some(offset + len))
    }

    /// Short fragments let a reader work while its only writer does.
    #[inline(always)]
    fn fragment_len(&self, total: usize, topology: &Topology) -> usize {
        let others = topology.width - 1;
        let longest = match others == 1 && self.received.steps(others) == 0 {
            true => fragment_len(total, topology),
            false => POST_LEN,
        };
        (ROUND_LEN / self.sent.steps(others)).clamp(LINE, longest)
    }

    /// As `post`, for a block that we receive.
    #[in_each_form]
    #[inline(always)]
    async fn read(&self, call: Call<'_>, step: usize, offset: usize) -> Outcome<Option<usize>> {
        let Some((writer, block, _)) = self.received.local(call, step, true) else {
            return Ok(None);
        };
        let post = call.read_any(writer, Audience::One).await?;
        call.store(self.received.0, block, offset, post.bytes);
        Ok(Some(offset + post.bytes.len()).filter(|&end| end < post.total))
    }

    #[in_each_form]
    #[inline(never)]
    async fn run_later_rounds(
        self,
        call: Call<'_>,
        [mut outgoing, mut incoming]: [VecDeque<(usize, usize)>; 2],
    ) -> Outcome {
        while !outgoing.is_empty() || !incoming.is_empty() {
            call.next_round();
            for _ in 0..outgoing.len() {
                let (step, offset) = outgoing.pop_front().unwrap_or_default();
                outgoing.extend(self.post(call, step, offset).await?.map(|it| (step, it)));
            }
            for _ in 0..incoming.len() {
                let (step, offset) = incoming.pop_front().unwrap_or_default();
                incoming.extend(self.read(call, step, offset).await?.map(|it| (step, it)));
            }
        }
        Ok(())
    }

    #[in_each_form]
    #[inline(never)]
    async fn run_windows(self, call: Call<'_>, mut window: Window) -> Outcome {
        loop {
            for &(message, block, room) in &window.expected {
                let (len, _) = call.any_arrival(message).await?;
                call.store(self.received.0, block, 0, room.at(0, len));
                if len > room.len() {
                    call.truncate();
                }
            }
            call.sent().await?;
            window
                .staged
                .iter()
                .for_each(|&span| call.free_scratch(span));
            match window.next_step {
                Some(step) => window = *Window::open(self, call, step),
                None => return Ok(()),
            }
        }
    }
}

/// A window is the messages to and from other hosts that are under way at one time.
#[derive(Default)]
struct Window {
    /// Each with its block, and the room that it was given.
    expected: Vec<(Expected, usize, Span)>,
    staged: Vec<Span>,
    staged_len: usize,
    next_step: Option<usize>,
}

impl Window {
    #[inline(never)]
    fn open(exchange: Exchange<'_>, call: Call<'_>, first_step: usize) -> Box<Self> {
        let (Exchange { sent, received, .. }, size) = (exchange, call.topology().size);
        // Neighbours do not list each other in the same step, so they have only one window.
        let is_bounded = !matches!(sent.1, Partners::Listed(_));
        let (mut window, mut pairs) = (Box::<Self>::default(), 0);
        for step in first_step..sent.steps(size).max(received.steps(size)) {
            if is_bounded && (pairs == WINDOW || window.staged_len >= WINDOW_LEN) {
                window.next_step = Some(step);
                break;
            }
            let to = sent.remote(call, step).map(|(rank, block, len)| {
                let span = sent.0.span(block).filter(|_| !exchange.is_in_place);
                let span = span.unwrap_or_else(|| window.stage(call, len));
                sent.0.read(block, 0, span);
                call.send(rank, span);
            });
            let from = received.remote(call, step).map(|(rank, block, len)| {
                let room = received
                    .0
                    .span(block)
                    .unwrap_or_else(|| window.stage(call, len));
                window.expected.push((call.expect(rank, room), block, room));
            });
            pairs += usize::from(to.or(from).is_some());
        }
        window
    }

    fn stage(&mut self, call: Call<'_>, len: usize) -> Span {
        let span = call.scratch(len);
        self.staged_len += len;
        self.staged.push(span);
        span
    }
}

#[in_each_form]
#[inline(never)]
pub async fn among_neighbours(
    call: Call<'_>,
    [sent, received]: [Blocks<'_>; 2],
    [outgoing, incoming]: [&[Edge]; 2],
) -> Outcome {
    if call.turn.lane == Lane::Blocking {
        for (blocks, edges) in [(sent, outgoing), (received, incoming)] {
            for edge in edges.iter().filter(|edge| blocks.len(edge.block) > 0) {
                edge.calls.update(|calls| calls.wrapping_add(1));
            }
        }
    }
    let rank = call.topology().rank;
    for from in outgoing.iter().filter(|edge| edge.rank == rank) {
        if let Some(into) = (incoming.iter()).find(|it| (it.rank, it.name) == (rank, from.name)) {
            copy_own(call, (sent, from.block), (received, into.block));
        }
    }
    let exchange = Exchange {
        sent: Side(sent, Partners::Listed(outgoing)),
        received: Side(received, Partners::Listed(incoming)),
        own: None,
        is_in_place: false,
    };
    exchange.run(call).await
}

//! Blocks that each go from one member straight to another.
//!
//! Only the two ends know a block's length. So an empty block is not sent at all, and a reader
//! takes the writer's word for the length, as with a message.

use super::shapes::{POST_LEN, ROUND_LEN, cuts, fragment_len};
use crate::coll::buffers::{Blocks, LINE, Span};
use crate::coll::call::{Call, Outcome};
use crate::coll::mail::Label;
use crate::coll::posts::Audience;
use crate::coll::task::Edge;
use crate::coll::team::Lane;
use crate::coll::topology::wrap;
use crate::coll::writer::Readers;

/// The most members on other hosts, and bytes of scratch space, that a member works with at once.
const WINDOW: usize = 32;
const WINDOW_LEN: usize = 2 << 20;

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

#[derive(Clone, Copy)]
struct Pair {
    rank: usize,
    block: usize,
    len: usize,
    label: Label,
}

/// A side is what a member sends, or what it receives.
#[derive(Clone, Copy)]
pub struct Side<'a>(pub Blocks<'a>, pub Partners<'a>);

impl Side<'_> {
    pub const NONE: Self = Self(Blocks::NONE, Partners::Nobody);

    /// Given the number of members that there are to choose from.
    #[inline(always)]
    fn steps(self, members: usize) -> usize {
        match self.1 {
            Partners::Nobody => 0,
            Partners::One(_) => 1,
            Partners::AllBut(_) => members,
            Partners::Listed(edges) => edges.len(),
        }
    }

    /// `None` if nothing moves in that step. `rank_at` orders the members.
    #[inline(always)]
    fn pair(self, call: &Call<'_>, step: usize, rank_at: impl Fn() -> usize) -> Option<Pair> {
        let (rank, block, label) = match self.1 {
            Partners::Nobody => return None,
            Partners::One(rank) => (rank, 0, call.label.get()),
            Partners::AllBut(done) if done.get(rank_at()) == Some(&true) => return None,
            Partners::AllBut(_) => (rank_at(), rank_at(), call.label.get()),
            Partners::Listed(edges) => {
                let (edge, detail) = (&edges[step], edges[step].name);
                let number = match call.turn.lane {
                    Lane::Blocking => edge.calls.get(),
                    _ => call.turn.number,
                };
                (edge.rank, edge.block, Label { number, detail })
            }
        };
        let len = self.0.len(block);
        (len > 0 && rank != call.topology().rank).then_some(Pair {
            rank,
            block,
            len,
            label,
        })
    }

    /// With the partner's index on our host.
    #[inline(always)]
    fn local(self, call: &Call<'_>, step: usize, is_reversed: bool) -> Option<(usize, Pair)> {
        let topology = call.topology();
        let (index, width) = (topology.index, topology.width);
        let distance = || if is_reversed { width - step } else { step };
        let rank_at = || topology.local_rank(wrap(index + distance(), width));
        let pair = self.pair(call, step, rank_at)?;
        Some((topology.local_index(pair.rank)?, pair))
    }

    /// Two members are each other's partner in the same step.
    fn remote(self, call: &Call<'_>, step: usize) -> Option<Pair> {
        let topology = call.topology();
        let rank_at = || wrap(step + topology.size - topology.rank, topology.size);
        let pair = (step < self.steps(topology.size)).then(|| self.pair(call, step, rank_at))??;
        topology.local_index(pair.rank).is_none().then_some(pair)
    }
}

/// Moves a block that a member sends to itself.
pub fn copy_own(call: &Call<'_>, from: (Blocks<'_>, usize), into: (Blocks<'_>, usize)) {
    let len = from.0.len(from.1);
    if let Some(span) = from.0.span(from.1) {
        return call.store(into.0, into.1, 0, span);
    }
    if let Some(span) = into.0.span(into.1).filter(|span| span.len() >= len) {
        return from.0.read(from.1, 0, span.at(0, len));
    }
    let bounce = call.scratch(fragment_len(len).min(len));
    for piece in cuts(len, bounce.len()) {
        let bounce = bounce.at(0, piece.len());
        from.0.read(from.1, piece.start, bounce);
        call.store(into.0, into.1, piece.start, bounce);
    }
    call.free_scratch(bounce);
}

/// An exchange is the two sides of one member.
pub struct Exchange<'a> {
    pub sent: Side<'a>,
    pub received: Side<'a>,
    /// The blocks between which the member copies for itself.
    pub own: Option<(usize, usize)>,
    pub is_in_place: bool,
}

impl Exchange<'_> {
    #[inline]
    pub async fn run(&self, call: &Call<'_>) -> Outcome {
        match call.topology().hosts {
            1 => self.locally(call).await,
            _ => self.everywhere(call).await,
        }
    }

    /// In each round a fragment of every block is posted before that fragment of any is read, so
    /// the two buffers may be the same.
    async fn locally(&self, call: &Call<'_>) -> Outcome {
        let (Self { sent, received, .. }, width) = (self, call.topology().width);
        let is_one_way = sent.steps(width) == 0 || received.steps(width) == 0;
        // What is left of the blocks that take more than one round.
        let (mut outgoing, mut incoming) = (Vec::new(), Vec::new());
        let fragment_len = |len: usize| match len <= 2 << 10 {
            true => len,
            false if is_one_way => fragment_len(len)
                .min(ROUND_LEN / sent.steps(width))
                .max(LINE),
            false => (ROUND_LEN / sent.steps(width)).clamp(LINE, POST_LEN),
        };
        let post = async |(reader, pair): (usize, Pair), offset: usize| {
            let len = fragment_len(pair.len).min(pair.len - offset);
            call.label.set(pair.label);
            let draft = call.draft(Readers::one(reader), len, pair.len).await?;
            sent.0.read(pair.block, offset, draft.room);
            call.publish(draft);
            Ok((offset + len < pair.len).then_some(((reader, pair), offset + len)))
        };
        let read = async |(writer, pair): (usize, Pair), offset: usize| {
            call.label.set(pair.label);
            let post = call.read_any(writer, Audience::One).await?;
            call.store(received.0, pair.block, offset, post.bytes);
            let offset = offset + post.bytes.len();
            Ok((offset < post.total).then_some(((writer, pair), offset)))
        };
        for step in 0..sent.steps(width) {
            if let Some(pair) = sent.local(call, step, false) {
                outgoing.extend(post(pair, 0).await?);
            }
        }
        if let Some((from, into)) = self.own {
            copy_own(call, (sent.0, from), (received.0, into));
        }
        if matches!(received.1, Partners::AllBut(_)) && width > 2 {
            call.prefetch(call.topology().others(), Audience::One);
        }
        for step in 0..received.steps(width) {
            if let Some(pair) = received.local(call, step, true) {
                incoming.extend(read(pair, 0).await?);
            }
        }
        while !(outgoing.is_empty() && incoming.is_empty()) {
            call.next_round();
            for (pair, offset) in std::mem::take(&mut outgoing) {
                outgoing.extend(post(pair, offset).await?);
            }
            for (pair, offset) in std::mem::take(&mut incoming) {
                incoming.extend(read(pair, offset).await?);
            }
        }
        Ok(())
    }

    /// The first window's messages travel while the blocks on this host move.
    async fn everywhere(&self, call: &Call<'_>) -> Outcome {
        let (Self { sent, received, .. }, size) = (self, call.topology().size);
        // Neighbours do not list each other in the same step, so they cannot work in windows.
        let has_windows = !matches!(sent.1, Partners::Listed(_));
        let mut steps = 0..sent.steps(size).max(received.steps(size));
        let (mut expected, mut staged) = (Vec::new(), Vec::<Span>::new());
        let mut is_first = true;
        while is_first || !steps.is_empty() {
            let (mut pairs, mut staged_len) = (0, 0);
            let mut stage = |len: usize, staged_len: &mut usize| {
                *staged_len += len;
                staged.push(call.scratch(len));
                staged[staged.len() - 1]
            };
            while (!has_windows || pairs < WINDOW && staged_len < WINDOW_LEN)
                && let Some(step) = steps.next()
            {
                let (to, from) = (sent.remote(call, step), received.remote(call, step));
                pairs += usize::from(to.is_some() || from.is_some());
                let message = to.map(|pair| {
                    let span = sent.0.span(pair.block).filter(|_| !self.is_in_place);
                    let span = span.unwrap_or_else(|| stage(pair.len, &mut staged_len));
                    sent.0.read(pair.block, 0, span);
                    (pair, span)
                });
                if let Some(pair) = from {
                    let room = received.0.span(pair.block);
                    let room = room.unwrap_or_else(|| stage(pair.len, &mut staged_len));
                    call.label.set(pair.label);
                    expected.push((call.expect(pair.rank, room), pair.block, room));
                }
                if let Some((pair, span)) = message {
                    call.label.set(pair.label);
                    call.send(pair.rank, span);
                }
            }
            if std::mem::take(&mut is_first) {
                self.locally(call).await?;
            }
            for (message, block, room) in expected.drain(..) {
                let (len, _) = call.any_arrival(message).await?;
                call.store(received.0, block, 0, room.at(0, len));
                if len > room.len() {
                    call.truncate();
                }
            }
            call.sent().await?;
            staged.drain(..).for_each(|span| call.free_scratch(span));
        }
        Ok(())
    }
}

pub async fn among_neighbours(
    call: &Call<'_>,
    [sent, received]: [Blocks<'_>; 2],
    outgoing: &[Edge],
    incoming: &[Edge],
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

//! Allgather, with blocks of one length or of many. Every member knows them all.

use super::in_each_form;
use super::pairs::copy_own;
use super::verbs::Call;
use crate::coll::buffers::{Blocks, LINE, Span};
use crate::coll::call::Outcome;
use crate::coll::shapes::{FLAT, Node, POST_LEN, cuts};
use crate::coll::topology::wrap;
use crate::coll::writer::{Audience, Readers};

/// Up to these average lengths, blocks are first packed together. On a host each would otherwise
/// waste most of a line, and between hosts it would need a message.
const LONGEST_PACKED: usize = LINE;
const LONGEST_BUNDLED: usize = 4 << 10;

/// A member's own block, wherever it is best read from.
type Own<'a> = (Blocks<'a>, usize);

#[in_each_form]
#[inline(always)]
pub async fn allgather(call: Call<'_>, sent: Option<Blocks<'_>>, received: Blocks<'_>) -> Outcome {
    let topology = call.topology();
    let (rank, size) = (topology.rank, topology.size);
    let (total, longest) = match received {
        Blocks::Even { first, .. } => (size * first.len(), first.len()),
        _ => (0..size).fold((0, 0), |(total, longest), rank| {
            (total + received.len(rank), received.len(rank).max(longest))
        }),
    };
    call.total.set(total);
    let own = match sent {
        Some(sent) if sent.len(0) == received.len(rank) => (sent, 0),
        Some(sent) => {
            copy_own(call, (sent, 0), (received, rank));
            (received, rank)
        }
        None => (received, rank),
    };
    let must_copy = sent.is_some_and(|sent| sent.len(0) == received.len(rank));
    let is_packed = match topology.hosts {
        1 => size > FLAT && total <= size * LONGEST_PACKED,
        _ => total <= size * LONGEST_BUNDLED,
    };
    match (total, is_packed) {
        (0, _) => Ok(()),
        (_, true) => packed(call, own, received).await,
        (_, false) => directly(call, own, must_copy, received, longest).await,
    }
}

/// Each member posts its block, and sends it to one member of every other host, which posts it
/// there.
#[in_each_form]
#[inline(always)]
async fn directly(
    call: Call<'_>,
    own: Own<'_>,
    must_copy: bool,
    received: Blocks<'_>,
    longest: usize,
) -> Outcome {
    let topology = call.topology();
    let own_span = own.0.span(own.1);
    let scratch = |is_needed: bool| call.scratch(if is_needed { POST_LEN.min(longest) } else { 0 });
    let (staged, spare) = (scratch(own_span.is_none()), scratch(topology.hosts > 1));
    for piece in cuts(longest, POST_LEN) {
        let piece = Piece {
            received,
            start: piece.start,
            end: piece.end,
        };
        let ours = match own_span {
            Some(span) => span.part(piece.start..piece.end),
            None => {
                let ours = staged.at(0, piece.len_of(topology.rank));
                own.0.read(own.1, piece.start, ours);
                ours
            }
        };
        (piece.share(call, topology.ranks_on(topology.host), ours, must_copy)).await?;
        if topology.hosts > 1 {
            piece.swap_with_other_hosts(call, ours, spare).await?;
        }
    }
    Ok(())
}

/// A piece is the same range of every block.
#[derive(Clone, Copy)]
struct Piece<'a> {
    received: Blocks<'a>,
    start: usize,
    end: usize,
}

impl Piece<'_> {
    #[inline(always)]
    fn len_of(self, rank: usize) -> usize {
        (self.received.len(rank).min(self.end)).saturating_sub(self.start)
    }

    /// Each member posts the piece of the owner at its index, which for us is `ours`.
    #[in_each_form]
    #[inline(always)]
    async fn share(self, call: Call<'_>, owners: &[u32], ours: Span, must_copy: bool) -> Outcome {
        let topology = call.topology();
        if !ours.is_empty() && topology.width > 1 {
            call.post(call.everybody(), ours).await?;
        }
        if !ours.is_empty() && must_copy {
            let owner = owners[topology.index] as usize;
            call.store(self.received, owner, self.start, ours);
        }
        if topology.width > 2 {
            call.prefetch(topology.others(), Audience::Shared);
        }
        for agent in topology.others() {
            if let Some(&owner) = owners.get(agent)
                && let len @ 1.. = self.len_of(owner as usize)
            {
                let post = call.read(agent, Audience::Shared, len).await?;
                call.store(self.received, owner as usize, self.start, post.bytes);
            }
        }
        call.next_round();
        Ok(())
    }

    #[in_each_form]
    #[inline(never)]
    async fn swap_with_other_hosts(self, call: Call<'_>, ours: Span, spare: Span) -> Outcome {
        let topology = call.topology();
        let (index, host, hosts) = (topology.index, topology.host, topology.hosts);
        for distance in 1..hosts {
            if !ours.is_empty() {
                call.send(topology.rank_at(wrap(host + distance, hosts), index), ours);
            }
            let source = wrap(host + hosts - distance, hosts);
            for owners in topology.ranks_on(source).chunks(topology.width) {
                let mut bytes = Span::EMPTY;
                if let Some(owner) = owners.get(index).map(|&it| it as usize)
                    && let len @ 1.. = self.len_of(owner)
                {
                    let span = self.received.span(owner);
                    bytes = span.map_or(spare.at(0, len), |it| it.at(self.start, len));
                    call.receive(owner, bytes).await?;
                }
                self.share(call, owners, bytes, true).await?;
            }
            call.sent().await?;
        }
        Ok(())
    }
}

/// Blocks go up a tree on each host. The tops exchange all that they have at doubling distances,
/// as in Bruck's algorithm, and post the whole.
#[in_each_form]
#[inline(never)]
async fn packed(call: Call<'_>, own: Own<'_>, received: Blocks<'_>) -> Outcome {
    let (topology, total) = (call.topology(), call.total.get());
    let (host, hosts) = (topology.host, topology.hosts);
    // Blocks lie host by host, from ours round.
    let mut offsets = Vec::with_capacity(topology.size + 1);
    offsets.push(0);
    for (at, rank) in topology.ranks_from(host).enumerate() {
        offsets.push(offsets[at] + received.len(rank));
    }
    let node = Node::new(topology.index, topology.width, FLAT);
    let start = offsets[node.place];
    let (draft, bundle) = match node.parent.map(Readers::one) {
        Some(parent) => {
            let draft = call.draft(parent, offsets[node.end] - start, total).await?;
            let room = draft.room;
            (Some(draft), room)
        }
        None => (None, call.scratch(total)),
    };
    let blocks = |first: usize, end: usize| -> Span {
        bundle.part(offsets[first] - start..offsets[end] - start)
    };
    own.0.read(own.1, 0, blocks(node.place, node.place + 1));
    call.prefetch(node.subtrees().map(|it| it.start), Audience::One);
    for subtree in node.subtrees() {
        let into = blocks(subtree.start, subtree.end);
        call.fetch(subtree.start, Audience::One, into).await?;
    }
    match draft {
        Some(draft) => call.publish(draft),
        None => {
            let of = |first: usize, end: usize| {
                let [first, end] = [first, end].map(|hosts| topology.members_of(host, hosts));
                blocks(first, end)
            };
            for distance in (0..hosts.next_power_of_two().ilog2()).map(|bit| 1 << bit) {
                let top = |distance: usize| topology.rank_at(wrap(host + distance, hosts), 0);
                let count = (hosts - distance).min(distance);
                let expected = call.expect(top(distance), of(distance, distance + count));
                call.send(top(hosts - distance), of(0, count));
                call.arrival(expected).await?;
            }
        }
    }
    let mut ranks = topology.ranks_from(host).enumerate().peekable();
    for piece in cuts(total, POST_LEN) {
        call.next_round();
        let post = match node.parent {
            Some(_) => Some(call.read(0, Audience::Shared, piece.len()).await?),
            None => None,
        };
        let bytes = (post.as_ref()).map_or(bundle.part(piece.clone()), |post| post.bytes);
        if node.parent.is_none() && topology.width > 1 {
            call.post(call.everybody(), bytes).await?;
        }
        while let Some(&(at, rank)) = ranks.peek() {
            let first = offsets[at].max(piece.start);
            let part = bytes.part(first - piece.start..offsets[at + 1] - piece.start);
            call.store(received, rank, first - offsets[at], part);
            if offsets[at + 1] > piece.end {
                break;
            }
            ranks.next();
        }
    }
    Ok(())
}

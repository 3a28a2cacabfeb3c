//! Allgather, with blocks of one length or of many. Every member knows them all.

use super::pairs::copy_own;
use super::shapes::{FLAT, Node, POST_LEN, cuts};
use crate::coll::buffers::{Blocks, LINE, Span};
use crate::coll::call::{Call, Outcome};
use crate::coll::posts::Audience;
use crate::coll::topology::wrap;
use crate::coll::writer::Readers;

/// Up to these average lengths, blocks are first packed together. On a host each would otherwise
/// waste most of a line, and between hosts it would need a message.
const LONGEST_PACKED: usize = LINE;
const LONGEST_BUNDLED: usize = 4 << 10;

/// A member's own block, wherever it is best read from.
type Own<'a> = (Blocks<'a>, usize);

pub async fn allgather(call: &Call<'_>, sent: Option<Blocks<'_>>, received: Blocks<'_>) -> Outcome {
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
#[inline]
async fn directly(
    call: &Call<'_>,
    own: Own<'_>,
    must_copy: bool,
    received: Blocks<'_>,
    longest: usize,
) -> Outcome {
    let topology = call.topology();
    let (rank, index, width) = (topology.rank, topology.index, topology.width);
    let (host, hosts) = (topology.host, topology.hosts);
    let own_span = own.0.span(own.1);
    let scratch = |is_needed: bool| call.scratch(if is_needed { POST_LEN.min(longest) } else { 0 });
    let (staged, spare) = (scratch(own_span.is_none()), scratch(hosts > 1));
    for piece in cuts(longest, POST_LEN) {
        let len_of = |rank: usize| received.len(rank).clamp(piece.start, piece.end) - piece.start;
        let ours = own_span.map_or(staged.at(0, len_of(rank)), |it| it.part(piece.clone()));
        own.0.read(own.1, piece.start, ours);
        for distance in 0..hosts {
            if distance > 0 && !ours.is_empty() {
                call.send(topology.rank_at(wrap(host + distance, hosts), index), ours);
            }
            for owners in (topology.ranks_on(wrap(host + hosts - distance, hosts))).chunks(width) {
                let owner = |agent: usize| {
                    let owner = *owners.get(agent)? as usize;
                    (len_of(owner) > 0).then_some(owner)
                };
                if let Some(owner) = owner(index) {
                    let bytes = match (distance, received.span(owner)) {
                        (0, _) => ours,
                        (_, Some(span)) => span.part(piece.clone()),
                        (_, None) => spare.at(0, len_of(owner)),
                    };
                    if distance > 0 {
                        call.receive(owner, bytes).await?;
                    }
                    if width > 1 {
                        call.post(call.everybody(), bytes).await?;
                    }
                    if distance > 0 || must_copy {
                        call.store(received, owner, piece.start, bytes);
                    }
                }
                if width > 2 {
                    call.prefetch(topology.others(), Audience::Shared);
                }
                for agent in topology.others() {
                    let Some(owner) = owner(agent) else { continue };
                    let post = call.read(agent, Audience::Shared, len_of(owner)).await?;
                    call.store(received, owner, piece.start, post.bytes);
                }
                call.next_round();
            }
            if distance > 0 {
                call.sent().await?;
            }
        }
    }
    Ok(())
}

/// Blocks go up a tree on each host. The tops exchange all that they have at doubling distances,
/// as in Bruck's algorithm, and post the whole.
async fn packed(call: &Call<'_>, own: Own<'_>, received: Blocks<'_>) -> Outcome {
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

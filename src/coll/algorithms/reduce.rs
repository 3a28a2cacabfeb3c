//! Barrier, reduce and allreduce.

use super::across::Slices;
use super::fold::{Operands, fold};
use super::in_each_form;
use super::verbs::Call;
use crate::coll::board::INLINE;
use crate::coll::buffers::{LINE, Span};
use crate::coll::call::Outcome;
use crate::coll::shapes::{
    CHUNK_LEN, FLAT, Node, POST_LEN, ROUND_LEN, WORTH_A_ROUND, cuts, fragment_len, whole,
};
use crate::coll::task::Operation;
use crate::coll::topology::wrap;
use crate::coll::writer::{Audience, Readers};

/// Before it crosses the network, data is shared out until no member has more than this to read.
const SHARE_LEN: usize = 32 << 10;
/// The most that goes between hosts in one piece, which bounds the scratch space.
const LONGEST_PIECE: usize = 2 << 20;

#[in_each_form]
#[inline(always)]
pub async fn barrier(call: Call<'_>) -> Outcome {
    let topology = call.topology();
    if topology.hosts > 1 || topology.width > FLAT {
        return by_tree(call, &Operation::NONE, Span::EMPTY, Span::EMPTY, None, 1).await;
    }
    if topology.width > 1 {
        call.post(call.everybody(), Span::EMPTY).await?;
    }
    if topology.width > 2 {
        call.prefetch(topology.others(), Audience::Shared);
    }
    for member in topology.others() {
        call.read(member, Audience::Shared, 0).await?;
    }
    Ok(())
}

#[in_each_form]
#[inline(always)]
pub async fn reduce(
    call: Call<'_>,
    operation: &Operation,
    input: Span,
    output: Span,
    root: Option<usize>,
) -> Outcome {
    let len = input.len();
    call.total.set(len);
    let topology = call.topology();
    let (width, widest) = (topology.width, topology.widest);
    let (slices, piece_len) = match (topology.hosts, root) {
        // Slices spare each member the reading of all parts but two, and cost one more round.
        (1, None)
            if (2..=FLAT).contains(&width)
                && (len <= INLINE
                    || len <= 2 * WORTH_A_ROUND && (width - 2) * len <= WORTH_A_ROUND) =>
        {
            let operands = Operands::in_order(call, Audience::Shared);
            call.post(call.everybody(), input).await?;
            return fold(call, operation, operands, input, output).await;
        }
        (1, None) if width > FLAT && len <= (width * LINE / 4).max(2 << 10) => (1, len),
        (1, None) => (width, LONGEST_PIECE),
        (1, Some(_)) => (1, fragment_len(len, topology)),
        _ => (
            (widest * len).div_ceil(SHARE_LEN).min(widest),
            LONGEST_PIECE,
        ),
    };
    match slices {
        0 | 1 => by_tree(call, operation, input, output, root, piece_len).await,
        _ => in_slices(call, operation, input, output, root, slices).await,
    }
}

/// Each piece goes up a tree on each host, and from its top across the network.
#[in_each_form]
#[inline(never)]
async fn by_tree(
    call: Call<'_>,
    operation: &Operation,
    input: Span,
    output: Span,
    root: Option<usize>,
    piece_len: usize,
) -> Outcome {
    let (topology, len) = (call.topology(), input.len());
    let (index, width) = (topology.index, topology.width);
    let root = root.map(|root| topology.place(root));
    let top_of = |host: usize| match root {
        Some((root_host, index)) if root_host == host && operation.commutes => index,
        _ => 0,
    };
    let top = top_of(topology.host);
    let local_root = root.and_then(|(host, index)| (host == topology.host).then_some(index));
    // A wide tree has fewer waits in a row, and a narrow one shares out the reading.
    let radix = match len <= INLINE || width <= 3 {
        true => FLAT,
        false => (WORTH_A_ROUND / len).clamp(2, FLAT),
    };
    let node = Node::new(wrap(index + width - top, width), width, radix);
    let operands = Operands::children(call, operation, node.children, node.step);
    let piece_len = whole(piece_len, operation.element_len);
    let needs_scratch = index == top && root.is_some() && local_root != Some(index);
    let scratch = needs_scratch.then(|| call.scratch(piece_len.min(len)));
    for piece in cuts(len, piece_len) {
        let (own, result) = (input.part(piece.clone()), output.part(piece.clone()));
        if let Some(parent) = node.parent {
            let parent = Readers::one(wrap(parent + top, width));
            let draft = call.draft(parent, piece.len(), len).await?;
            fold(call, operation, operands, own, draft.room).await?;
            call.publish(draft);
            match root {
                None => call.fetch(top, Audience::Shared, result).await?,
                _ if local_root == Some(index) => call.fetch(top, Audience::One, result).await?,
                _ => {}
            }
        } else {
            let sum = scratch.map_or(result, |scratch| scratch.at(0, piece.len()));
            fold(call, operation, operands, own, sum).await?;
            if topology.hosts > 1 {
                let slices = Slices {
                    data: sum,
                    pitch: sum.len(),
                    owner: &|host, _| topology.rank_at(host, top_of(host)),
                };
                slices
                    .reduce(call, operation, root.map(|(host, _)| host))
                    .await?;
            }
            match (root, local_root) {
                (None, _) if width > 1 => call.post(call.everybody(), sum).await?,
                (_, Some(root)) if root != index => call.post(Readers::one(root), sum).await?,
                _ => {}
            }
        }
        call.next_round();
    }
    Ok(())
}

/// Each slice has an owner on each host, which reduces it there and then with the other owners.
#[in_each_form]
#[inline(never)]
async fn in_slices(
    call: Call<'_>,
    operation: &Operation,
    input: Span,
    output: Span,
    root: Option<usize>,
    slices: usize,
) -> Outcome {
    let (topology, len) = (call.topology(), input.len());
    let (index, root) = (topology.index, root.map(|root| topology.place(root)));
    let local_root = root.and_then(|(host, index)| (host == topology.host).then_some(index));
    let gets_result = root.is_none() || local_root == Some(index);
    let longest = if topology.hosts > 1 {
        CHUNK_LEN
    } else {
        POST_LEN
    };
    let pitch = len.div_ceil(slices).min(ROUND_LEN / slices).min(longest);
    let pitch = whole(pitch, operation.element_len);
    // On a host with fewer members than slices, each owns several in a row.
    let share_of = |host: usize| slices.div_ceil(topology.ranks_on(host).len());
    let share = share_of(topology.host);
    let scratch = (!gets_result).then(|| call.scratch(share * pitch));
    for chunk in cuts(len, slices * pitch) {
        let (input, output) = (input.part(chunk.clone()), output.part(chunk));
        let part = |data: Span, owner: usize| data.at(owner * share * pitch, share * pitch);
        let owners = || (topology.others()).filter(|&owner| !part(input, owner).is_empty());
        for owner in owners() {
            call.post(Readers::one(owner), part(input, owner)).await?;
        }
        let own = part(input, index);
        let sum = scratch.map_or(part(output, index), |scratch| scratch.at(0, own.len()));
        if !own.is_empty() {
            fold(call, operation, Operands::all(call, operation), own, sum).await?;
        }
        call.next_round();
        if !own.is_empty() {
            if topology.hosts > 1 {
                let slices = Slices {
                    data: sum,
                    pitch,
                    owner: &|host, at| {
                        topology.rank_at(host, (index * share + at) / share_of(host))
                    },
                };
                slices
                    .reduce(call, operation, root.map(|(host, _)| host))
                    .await?;
            }
            match (root, local_root) {
                (None, _) if topology.width > 1 => call.post(call.everybody(), sum).await?,
                (_, Some(root)) if root != index => call.post(Readers::one(root), sum).await?,
                _ => {}
            }
        }
        let audience = root.map_or(Audience::Shared, |_| Audience::One);
        for owner in owners().filter(|_| gets_result) {
            call.fetch(owner, audience, part(output, owner)).await?;
        }
        call.next_round();
    }
    Ok(())
}

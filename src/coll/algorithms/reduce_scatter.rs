//! Reduce-scatter.

use super::fold::{Operands, fold};
use super::in_each_form;
use super::reduce::reduce;
use super::verbs::Call;
use crate::coll::buffers::{Blocks, Span};
use crate::coll::call::Outcome;
use crate::coll::shapes::{FLAT, POST_LEN, ROUND_LEN, cuts, whole};
use crate::coll::task::Operation;
use crate::coll::topology::wrap;
use crate::coll::writer::Readers;

/// Below these average lengths of a block, a post or a message for each costs more than reducing
/// everything everywhere.
const SHORTEST_POSTED: usize = 16;
const SHORTEST_SENT: usize = 2 << 10;

#[in_each_form]
#[inline(never)]
pub async fn reduce_scatter(
    call: Call<'_>,
    operation: &Operation,
    input: Blocks<'_>,
    output: Span,
) -> Outcome {
    let (rank, size) = (call.topology().rank, call.topology().size);
    let block = |rank: usize| input.span(rank).unwrap_or(Span::EMPTY);
    let lens = || (0..size).map(|rank| input.len(rank));
    let (total, longest) = (lens().sum::<usize>(), lens().max().unwrap_or(0));
    let Some(first) = (0..size).map(block).find(|block| !block.is_empty()) else {
        return Ok(());
    };
    call.total.set(total);
    let topology = call.topology();
    let is_whole = match topology.hosts {
        1 => size > FLAT && total < size * SHORTEST_POSTED,
        _ => total < size * SHORTEST_SENT || !operation.commutes,
    };
    if is_whole {
        // SAFETY: the blocks lie end to end.
        let (all, sum) = (
            unsafe { Span::new(first.start(), total) },
            call.scratch(total),
        );
        reduce(call, operation, all, sum, None).await?;
        output.copy_from(sum.at(lens().take(rank).sum(), output.len()));
        return Ok(());
    }
    // In place, the result would overwrite blocks that are still to be read.
    let result = match output.start() == first.start() {
        true => call.scratch(output.len()),
        false => output,
    };
    let step = (ROUND_LEN / topology.widest).min(POST_LEN);
    let step = whole(step, operation.element_len);
    let [sum, spare] = match topology.hosts {
        1 => [Span::EMPTY; 2],
        _ => [step.min(longest); 2].map(|len| call.scratch(len)),
    };
    let (index, width, hosts) = (topology.index, topology.width, topology.hosts);
    for piece in cuts(longest, step) {
        let part = |rank: u32| block(rank as usize).part(piece.clone());
        let result = result.part(piece.clone());
        // The members here share out the blocks of each host in turn, and send each to its owner.
        for distance in 0..hosts {
            let source = wrap(topology.host + hosts - distance, hosts);
            let theirs = spare.at(0, result.len());
            let expected = (distance > 0 && !result.is_empty())
                .then(|| call.expect(topology.rank_at(source, index), theirs));
            for owners in (topology.ranks_on(wrap(topology.host + distance, hosts))).chunks(width) {
                let part = |agent: usize| owners.get(agent).map_or(Span::EMPTY, |&it| part(it));
                for agent in topology.others().filter(|&agent| !part(agent).is_empty()) {
                    call.post(Readers::one(agent), part(agent)).await?;
                }
                let (own, operands) = (part(index), Operands::all(call, operation));
                if !own.is_empty() && distance == 0 {
                    fold(call, operation, operands, own, result).await?;
                } else if !own.is_empty() {
                    call.sent().await?;
                    fold(call, operation, operands, own, sum.at(0, own.len())).await?;
                    call.send(owners[index] as usize, sum.at(0, own.len()));
                }
                call.next_round();
            }
            if let Some(expected) = expected {
                call.arrival(expected).await?;
                call.combine(operation, theirs, result, result).await;
            }
        }
    }
    output.copy_from(result);
    Ok(())
}

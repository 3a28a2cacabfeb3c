//! Scan and exscan.

use super::shapes::{FLAT, POST_LEN, WORTH_A_ROUND, cuts, whole};
use crate::coll::buffers::Span;
use crate::coll::call::{Call, Outcome};
use crate::coll::posts::Audience;
use crate::coll::task::Operation;
use crate::coll::writer::Readers;

/// A prefix is the reduction of a range of ranks that grows downwards.
struct Prefix {
    sum: Span,
    is_empty: bool,
}

impl Prefix {
    async fn extend(&mut self, call: &Call<'_>, operation: &Operation, lower: Span) {
        match std::mem::take(&mut self.is_empty) {
            true => self.sum.copy_from(lower),
            false => call.combine(operation, lower, self.sum, self.sum).await,
        }
    }
}

/// Each host scans its own members. Their last ones scan the hosts, and share what comes before.
pub async fn scan(
    call: &Call<'_>,
    operation: &Operation,
    input: Span,
    output: Span,
    is_inclusive: bool,
) -> Outcome {
    let len = input.len();
    call.total.set(len);
    let topology = call.topology();
    let (index, width) = (topology.index, topology.width);
    let (host, hosts) = (topology.host, topology.hosts);
    let is_flat = width <= FLAT && width.saturating_sub(2) * len <= WORTH_A_ROUND;
    let is_last = hosts > 1 && index == width - 1;
    let step = whole(POST_LEN, operation.element_len);
    let scratch = |is_needed: bool| call.scratch(if is_needed { step.min(len) } else { 0 });
    let window = scratch(!is_flat || is_last);
    let (before, spare) = (scratch(is_last), scratch(is_last));
    for piece in cuts(len, step) {
        let (own, len) = (input.part(piece.clone()), piece.len());
        // The window is our own part with all that we have added to it. Others read it.
        let [window, before, spare] = [window, before, spare].map(|span| span.at(0, len));
        window.copy_from(own.at(0, window.len()));
        if is_flat && index + 1 < width {
            call.post(Readers::all(index + 1..width), own).await?;
        }
        let mut result = Prefix {
            sum: output.part(piece),
            is_empty: true,
        };
        if is_inclusive {
            result.extend(call, operation, own).await;
        }
        let next = |&distance: &usize| Some(if is_flat { distance + 1 } else { 2 * distance });
        for distance in std::iter::successors(Some(1), next).take_while(|&it| it < width) {
            if !is_flat && index + distance < width {
                call.post(Readers::one(index + distance), window).await?;
            }
            if let Some(lower) = index.checked_sub(distance) {
                let audience = match is_flat {
                    true => Audience::Shared,
                    false => Audience::One,
                };
                let post = call.read(lower, audience, len).await?;
                result.extend(call, operation, post.bytes).await;
                if !window.is_empty() {
                    call.combine(operation, post.bytes, window, window).await;
                }
            }
            if !is_flat {
                call.next_round();
            }
        }
        call.next_round();
        if is_last {
            let last_on = |host| topology.rank_at(host, topology.ranks_on(host).len() - 1);
            let mut before = Prefix {
                sum: before,
                is_empty: true,
            };
            for distance in (0..hosts.next_power_of_two().ilog2()).map(|bit| 1 << bit) {
                let expected =
                    (host >= distance).then(|| call.expect(last_on(host - distance), spare));
                if host + distance < hosts {
                    call.send(last_on(host + distance), window);
                }
                call.sent().await?;
                if let Some(expected) = expected {
                    call.arrival(expected).await?;
                    before.extend(call, operation, spare).await;
                    call.combine(operation, spare, window, window).await;
                }
            }
            if host > 0 {
                if width > 1 {
                    call.post(call.everybody(), before.sum).await?;
                }
                result.extend(call, operation, before.sum).await;
            }
        } else if host > 0 {
            let post = call.read(width - 1, Audience::Shared, len).await?;
            result.extend(call, operation, post.bytes).await;
        }
        call.next_round();
    }
    Ok(())
}

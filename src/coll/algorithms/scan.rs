//! Scan and exscan.

use super::in_each_form;
use super::verbs::Call;
use crate::coll::buffers::Span;
use crate::coll::call::Outcome;
use crate::coll::shapes::{FLAT, POST_LEN, WORTH_A_ROUND, cuts, whole};
use crate::coll::task::Operation;
use crate::coll::writer::{Audience, Readers};

/// A prefix is the reduction of a range of ranks that grows downwards.
struct Prefix {
    sum: Span,
    is_empty: bool,
}

impl Prefix {
    #[in_each_form]
    #[inline(always)]
    async fn extend(&mut self, call: Call<'_>, operation: &Operation, lower: Span) {
        match std::mem::take(&mut self.is_empty) {
            true => self.sum.copy_from(lower),
            false => call.combine(operation, lower, self.sum, self.sum).await,
        }
    }

    /// Adds the window that a lower member has posted for us, here and to our own window.
    #[in_each_form]
    #[inline(always)]
    async fn take_in(
        &mut self,
        call: Call<'_>,
        operation: &Operation,
        lower: usize,
        window: Span,
    ) -> Outcome {
        let post = call.read(lower, Audience::One, window.len()).await?;
        self.extend(call, operation, post.bytes).await;
        call.combine(operation, post.bytes, window, window).await;
        Ok(())
    }
}

/// Each host scans its own members. Their last ones scan the hosts, and share what comes before.
#[in_each_form]
#[inline(always)]
pub async fn scan(
    call: Call<'_>,
    operation: &Operation,
    input: Span,
    output: Span,
    is_inclusive: bool,
) -> Outcome {
    let len = input.len();
    call.total.set(len);
    let topology = call.topology();
    let (index, width) = (topology.index, topology.width);
    let is_flat = width <= FLAT && width.saturating_sub(2) * len <= WORTH_A_ROUND;
    let step = whole(POST_LEN, operation.element_len);
    // In a chain all members work at once on different pieces, and each does the least.
    let (pieces, rounds) = (
        len.div_ceil(POST_LEN),
        width.next_power_of_two().ilog2() as usize,
    );
    let is_chain = pieces + width <= 2 * pieces * rounds;
    let has_window = !is_flat || topology.hosts > 1 && index == width - 1;
    let window = call.scratch(if has_window { step.min(len) } else { 0 });
    for piece in cuts(len, step) {
        let (own, len) = (input.part(piece.clone()), piece.len());
        // The window is our own part with all that we have added to it. Others read it.
        let window = window.at(0, len);
        if has_window {
            window.copy_from(own);
        }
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
        if is_flat {
            for lower in (0..index).rev() {
                let post = call.read(lower, Audience::Shared, len).await?;
                result.extend(call, operation, post.bytes).await;
                if has_window {
                    call.combine(operation, post.bytes, window, window).await;
                }
            }
        } else if is_chain {
            result = along_chain(call, operation, result, window).await?;
        } else {
            result = by_doubling(call, operation, result, window).await?;
        }
        call.next_round();
        if topology.hosts > 1 {
            across_hosts(call, operation, result, window, len).await?;
        }
    }
    Ok(())
}

#[in_each_form]
#[inline(never)]
async fn along_chain(
    call: Call<'_>,
    operation: &Operation,
    mut result: Prefix,
    window: Span,
) -> Outcome<Prefix> {
    let (index, width) = (call.topology().index, call.topology().width);
    if index > 0 {
        result.take_in(call, operation, index - 1, window).await?;
    }
    if index + 1 < width {
        call.post(Readers::one(index + 1), window).await?;
    }
    Ok(result)
}

/// The distances at which each of so many places comes to hear from all below it.
fn distances(places: usize) -> impl Iterator<Item = usize> {
    (0..places.next_power_of_two().ilog2()).map(|bit| 1 << bit)
}

#[in_each_form]
#[inline(never)]
async fn by_doubling(
    call: Call<'_>,
    operation: &Operation,
    mut result: Prefix,
    window: Span,
) -> Outcome<Prefix> {
    let (index, width) = (call.topology().index, call.topology().width);
    for distance in distances(width) {
        if index + distance < width {
            call.post(Readers::one(index + distance), window).await?;
        }
        if let Some(lower) = index.checked_sub(distance) {
            result.take_in(call, operation, lower, window).await?;
        }
        call.next_round();
    }
    Ok(result)
}

#[in_each_form]
#[inline(never)]
async fn across_hosts(
    call: Call<'_>,
    operation: &Operation,
    mut result: Prefix,
    window: Span,
    len: usize,
) -> Outcome {
    let topology = call.topology();
    let (host, hosts, width) = (topology.host, topology.hosts, topology.width);
    if topology.index == width - 1 {
        let last_on = |host| topology.rank_at(host, topology.ranks_on(host).len() - 1);
        let [sum, spare] = [len; 2].map(|len| call.scratch(len));
        let mut before = Prefix {
            sum,
            is_empty: true,
        };
        for distance in distances(hosts) {
            let expected = (host >= distance).then(|| call.expect(last_on(host - distance), spare));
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
                call.post(call.everybody(), sum).await?;
            }
            result.extend(call, operation, sum).await;
        }
        [sum, spare]
            .into_iter()
            .for_each(|it| call.free_scratch(it));
    } else if host > 0 {
        let post = call.read(width - 1, Audience::Shared, len).await?;
        result.extend(call, operation, post.bytes).await;
    }
    call.next_round();
    Ok(())
}

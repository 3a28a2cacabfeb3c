//! Combining this round's posts with a member's own part, in a fixed order.

use super::in_each_form;
use super::verbs::Call;
use crate::coll::board::INLINE;
use crate::coll::buffers::Span;
use crate::coll::call::Outcome;
use crate::coll::task::Operation;
use crate::coll::topology::wrap;
use crate::coll::writer::Audience;

/// Operands are the members whose posts are combined. They go down from the highest, round the
/// host's indexes and past our own, since each new one becomes the left side.
#[derive(Clone, Copy)]
pub struct Operands {
    next: usize,
    step: usize,
    left: usize,
    width: usize,
    ours: usize,
    /// How many of them come before our own part.
    before_own: usize,
    audience: Audience,
}

impl Operands {
    /// All members in the order of their indexes, so that each of them gets the same bits.
    #[inline(always)]
    pub fn in_order(call: Call<'_>, audience: Audience) -> Self {
        let (ours, width) = (call.topology().index, call.topology().width);
        Self {
            next: width - 1,
            step: 1,
            left: width - 1,
            width,
            ours,
            before_own: width - 1 - ours,
            audience,
        }
    }

    /// All members, for a result that we alone work out.
    #[inline(always)]
    pub fn all(call: Call<'_>, operation: &Operation) -> Self {
        let in_order = Self::in_order(call, Audience::One);
        match operation.commutes {
            true => Self {
                next: in_order.ours,
                before_own: 0,
                ..in_order
            },
            false => in_order,
        }
    }

    /// So many members after us, the first of them next to us and the rest `step` apart.
    #[inline(always)]
    pub fn children(call: Call<'_>, operation: &Operation, count: usize, step: usize) -> Self {
        let all = Self::in_order(call, Audience::One);
        Self {
            next: wrap(all.ours + 1 + count.saturating_sub(1) * step, all.width),
            step,
            left: count,
            before_own: if operation.commutes { 0 } else { count },
            ..all
        }
    }
}

impl Iterator for Operands {
    type Item = usize;

    #[inline(always)]
    fn next(&mut self) -> Option<usize> {
        self.left = self.left.checked_sub(1)?;
        let below = |index: usize| wrap(index + self.width - self.step, self.width);
        let index = match self.next == self.ours {
            true => below(self.next),
            false => self.next,
        };
        self.next = below(index);
        Some(index)
    }
}

#[repr(align(16))]
struct Saved([u8; INLINE]);

/// Leaves the result in `into`, which is `own` or lies apart from it.
#[in_each_form]
#[inline(always)]
pub async fn fold(
    call: Call<'_>,
    operation: &Operation,
    mut operands: Operands,
    mut own: Span,
    into: Span,
) -> Outcome {
    let (len, audience) = (into.len(), operands.audience);
    let (mut saved, mut scratch);
    scratch = None;
    if own.start() == into.start() && operands.before_own > 0 && len > 0 {
        own = match len <= INLINE {
            true => {
                saved = Saved([0; INLINE]);
                // SAFETY: the future is pinned, and the span is used only within it.
                unsafe { Span::new(saved.0.as_mut_ptr(), len) }
            }
            false => *scratch.insert(call.scratch(len)),
        };
        own.copy_from(into);
    }
    if operands.left > 1 {
        call.prefetch(operands, audience);
    }
    // Our own part is not copied if it comes first, but joined with the next.
    let mut right = own;
    for turn in usize::from(operands.before_own == 0)..operands.left + 1 {
        if turn == operands.before_own {
            call.combine(operation, own, into, into).await;
        } else if let Some(member) = operands.next() {
            let post = call.read(member, audience, len).await?;
            match turn {
                0 => into.copy_from(post.bytes),
                _ => call.combine(operation, post.bytes, right, into).await,
            }
        }
        right = into;
    }
    into.copy_from(right);
    if let Some(scratch) = scratch {
        call.free_scratch(scratch);
    }
    Ok(())
}

//! A reduction between hosts, in which each slice of the data has one owner on each host.
//!
//! Partners at doubling distances exchange what they have. While a slice is long, each keeps only
//! half of it, and the halves are collected again at the end. Only adjacent hosts are ever combined.

use super::in_each_form;
use super::verbs::Call;
use crate::coll::buffers::Span;
use crate::coll::call::Outcome;
use crate::coll::shapes::cuts;
use crate::coll::task::Operation;

/// Less than this goes whole, as halving it would cost another flight.
const SHORTEST_HALVED: usize = 16 << 10;

/// Slices are the data that this member owns. They all take each step together.
pub struct Slices<'a> {
    pub data: Span,
    /// The length of a full slice, on every host.
    pub pitch: usize,
    /// Given a host, and a slice's number among ours.
    pub owner: &'a dyn Fn(usize, usize) -> usize,
}

/// Picks the bytes of a slice that a step works on.
type Choice<'a> = &'a dyn Fn(Span) -> Span;

impl Slices<'_> {
    /// Sends one part of each slice to that host, and receives another into its place in `room`.
    #[in_each_form]
    #[inline(never)]
    async fn swap(
        &self,
        call: Call<'_>,
        host: usize,
        sent: Option<Choice<'_>>,
        received: Option<(Span, Choice<'_>)>,
    ) -> Outcome {
        for (number, slice) in cuts(self.data.len(), self.pitch).enumerate() {
            let partner = (self.owner)(host, number);
            if let Some((room, part)) = received {
                call.expect(partner, part(room.part(slice.clone())));
            }
            if let Some(part) = sent {
                call.send(partner, part(self.data.part(slice)));
            }
        }
        call.arrivals().await?;
        call.sent().await
    }

    /// With `goes_first` our part is the left side. Otherwise theirs is, which saves a copy.
    #[in_each_form]
    #[inline(never)]
    async fn merge(
        &self,
        call: Call<'_>,
        operation: &Operation,
        (spare, part): (Span, Choice<'_>),
        goes_first: bool,
    ) {
        for slice in cuts(self.data.len(), self.pitch) {
            let [ours, theirs] = [self.data, spare].map(|all| part(all.part(slice.clone())));
            let [left, right] = if goes_first {
                [ours, theirs]
            } else {
                [theirs, ours]
            };
            call.combine(operation, left, right, right).await;
            ours.copy_from(right);
        }
    }

    /// Leaves the result in place on the root's host, or on all.
    #[in_each_form]
    #[inline(always)]
    pub async fn reduce(
        &self,
        call: Call<'_>,
        operation: &Operation,
        root: Option<usize>,
    ) -> Outcome {
        let (host, hosts) = (call.topology().host, call.topology().hosts);
        // The first hosts pair up, so that a power of two is left.
        let (steps, pairs) = (hosts.ilog2(), hosts - (1 << hosts.ilog2()));
        let place_of = |host: usize| host - host.div_ceil(2).min(pairs);
        let host_at = |place: usize| match place < pairs {
            true => 2 * place + usize::from(root == Some(2 * place + 1)),
            false => place + pairs,
        };
        let (place, twin) = (place_of(host), (host < 2 * pairs).then_some(host ^ 1));
        let whole: Choice<'_> = &|slice| slice;
        if let Some(twin) = twin.filter(|_| host_at(place) != host) {
            self.swap(call, twin, Some(whole), None).await?;
            return self
                .swap(
                    call,
                    twin,
                    None,
                    root.is_none().then_some((self.data, whole)),
                )
                .await;
        }
        let spare = call.scratch(self.data.len());
        if let Some(twin) = twin {
            self.swap(call, twin, None, Some((spare, whole))).await?;
            self.merge(
                call,
                operation,
                (spare, whole),
                host < twin && !operation.commutes,
            )
            .await;
        }

        let halvings = (0..steps - 1).take_while(|step| self.pitch >> step >= SHORTEST_HALVED);
        let halvings = halvings.count() as u32;
        let is_lower = |step: u32| place >> step & 1 == 0;
        let partner = |step: u32| host_at(place ^ 1 << step);
        let leads_away =
            |step: u32| root.is_some_and(|root| (place ^ place_of(root)) >> step & 1 != 0);
        // What we keep of a slice after so many halvings, and what we gave away in the last.
        let halves = |slice: Span, halvings: u32| {
            (0..halvings).fold([slice; 2], |[kept, _], step| {
                let middle = kept.len() / operation.element_len / 2 * operation.element_len;
                let [first, second] = [kept.at(0, middle), kept.part(middle..kept.len())];
                if is_lower(step) {
                    [first, second]
                } else {
                    [second, first]
                }
            })
        };
        let mut steps_back = halvings;
        for step in 0..steps {
            let is_halving = step < halvings;
            let kept: Choice<'_> = &|slice| halves(slice, halvings.min(step + 1))[0];
            let given: Choice<'_> =
                &|slice| halves(slice, halvings.min(step + 1))[is_halving as usize];
            let retires = !is_halving && leads_away(step);
            let sent = (is_halving || retires || root.is_none()).then_some(given);
            self.swap(
                call,
                partner(step),
                sent,
                (!retires).then_some((spare, kept)),
            )
            .await?;
            if retires {
                steps_back = 0;
                break;
            }
            // Where both work out the same result, they must do so in the same order.
            let needs_order = !operation.commutes || !is_halving && root.is_none();
            self.merge(
                call,
                operation,
                (spare, kept),
                is_lower(step) && needs_order,
            )
            .await;
        }
        for step in (0..steps_back).rev() {
            let kept: Choice<'_> = &|slice| halves(slice, step + 1)[0];
            let missing: Choice<'_> = &|slice| halves(slice, step + 1)[1];
            let sent = (leads_away(step) || root.is_none()).then_some(kept);
            let received = (!leads_away(step)).then_some((self.data, missing));
            self.swap(call, partner(step), sent, received).await?;
            if leads_away(step) {
                break;
            }
        }
        if let (Some(twin), None) = (twin, root) {
            self.swap(call, twin, Some(whole), None).await?;
        }
        call.free_scratch(spare);
        Ok(())
    }
}

//! Moves large contiguous payloads. Whichever side is present does the work.
//!
//! With both present they stage it, or copy it straight between their buffers at once, as the
//! chooser finds faster. A receiver that gets no fragment pulls, and a sender whose fragments are
//! not read pushes. The helper takes its program's time, so it only does what the peer cannot.

use super::cell::FRAGMENT;
use super::chooser::Method;
use super::claim::{Standing, Wish};
use super::layout::CLAIM_SLOTS;
use super::link::Link;
use super::process::Direction;
use super::transfer::{self, Buffer, Incoming, Outgoing, Ticket};
use super::tuning::SMALLEST_TRANSFER;
use super::{Caller, LinkId, Shm};
use crate::engine::{Flow, Header, Listener, Moved, Path, TransferId};
use crate::sys::copy::Stores;
use crate::sys::region::Region;

/// Fragments staged for one peer before the others, and polling, get a turn.
const FRAGMENTS_PER_TURN: usize = 16;

impl Shm {
    pub fn receive_bulk(
        &mut self,
        id: LinkId,
        transfer: TransferId,
        into: Region,
        from: u64,
    ) -> Path {
        let is_suited = (SMALLEST_TRANSFER..=transfer::LARGEST).contains(&into.size());
        let link = self.links.get_mut(id.index());
        let Some(link) = link.filter(|link| is_suited && link.slots_in_use != u128::MAX) else {
            return Path::Stream;
        };
        const { assert!(CLAIM_SLOTS == u128::BITS as usize) };
        while link.slots_in_use >> Ticket(link.next_ticket).slot() & 1 != 0 {
            link.next_ticket += 1;
        }
        let ticket = Ticket(link.next_ticket);
        link.next_ticket += 1;
        link.slots_in_use |= 1 << ticket.slot();
        let forced = match (self.tuning.single_copy, self.caller) {
            (Some(false), _) => Some(Wish::StageOnly),
            _ if !link.process.is_reachable() => Some(Wish::StageAlone),
            (Some(true), _) | (_, Caller::Helper) => Some(Wish::Push),
            (None, Caller::Program) => None,
        };
        let method = |wish| match wish {
            Wish::Push => Method::SingleCopy,
            _ => Method::Pipeline,
        };
        let wish = match link.chooser.begin(into.size(), forced.map(method)) {
            Method::SingleCopy => forced.unwrap_or(Wish::Push),
            Method::Pipeline => forced.unwrap_or(Wish::Stage),
        };
        let into = Buffer::new(into, link.process.worker, self.worker);
        let claims = &link.window.claims[ticket.slot()];
        claims.open(
            ticket.generation(),
            into.units(),
            into.region.address(),
            wish,
        );
        if link.incoming.is_empty() {
            link.incoming_stall.end();
        }
        link.incoming.push_back(Incoming {
            id: transfer,
            ticket,
            into,
            from,
            wish,
            arrived: 0,
        });
        self.inflow += into.region.size();
        if self.inflow >= self.tuning.flood {
            self.stores = Stores::PastCache;
        }
        self.start_moving(id.index());
        Path::Direct(ticket.0)
    }

    pub fn send_bulk(&mut self, id: LinkId, transfer: TransferId, from: Region, ticket: u64) {
        match self.links.get_mut(id.index()) {
            Some(link) => link.outgoing.push_back(Outgoing {
                id: transfer,
                ticket: Ticket(ticket),
                from: Buffer::new(from, self.worker, link.process.worker),
                is_pushed: false,
            }),
            None => self.orphans.push(transfer),
        }
        self.start_moving(id.index());
    }

    fn start_moving(&mut self, id: usize) {
        if !self.moving.contains(&id) {
            self.moving.push_back(id);
        }
        self.has_chores = true;
    }

    /// Whether any transfer is unfinished on this side.
    #[inline]
    pub fn has_transfers(&self) -> bool {
        !self.moving.is_empty()
    }

    /// Gives links their turn until one has copied something, so that a poll stays short.
    pub(super) fn move_transfers(&mut self, listener: &mut impl Listener) -> bool {
        let mut has_moved = false;
        for transfer in self.orphans.drain(..) {
            listener.bulk_sent(transfer, Moved::Failed);
        }
        for _ in 0..self.moving.len() {
            let Some(id) = self.moving.pop_front() else {
                break;
            };
            // Helping the peer with its receive gains nothing while we have one of our own.
            let has_copied = self.pull(id) || self.stage_or_push(id);
            has_moved |= has_copied | self.finish_transfers(id, listener);
            if self.links.get(id).is_some_and(Link::has_transfers) {
                self.moving.push_back(id);
            }
            if has_copied {
                self.odometer += 1;
                break;
            }
        }
        has_moved
    }

    /// Returns whether it copied anything.
    fn pull(&mut self, id: usize) -> bool {
        let link = self.links.get_mut(id);
        let Some(link) = link.filter(|link| !link.incoming.is_empty() && !link.has_ended()) else {
            return false;
        };
        let is_alone = link.incoming_stall.extend(&link.segment.head().presence);
        if link.process.is_out_of_reach() {
            // A refused push, too, ends our pulling.
            link.change_wishes(Wish::StageAlone);
            return false;
        }
        if self.caller == Caller::Helper {
            link.change_wishes(Wish::Push);
            return false;
        }
        for incoming in &mut link.incoming {
            let claims = &link.window.claims[incoming.ticket.slot()];
            let is_pulled = incoming.wish == Wish::Push || is_alone;
            let chunk = incoming.into.chunk(!self.tuning.is_oversubscribed);
            let Some(units) = is_pulled.then(|| claims.begin_pull(chunk)).flatten() else {
                continue;
            };
            let (offset, into) = incoming.into.part(&units);
            let from = incoming.from.wrapping_add(offset);
            let copy = || link.process.copy(Direction::Pull, into, from);
            // A sender that has closed by force has its buffer back, and may have changed it.
            let is_copied = self.segment.head().presence.engaged_in(copy)
                && !link.segment.head().liveness.has_ended();
            let count = units.end - units.start;
            incoming.arrived += if is_copied { count } else { 0 };
            claims.end_pull(if is_copied { 0 } else { count });
            if !is_copied {
                link.change_wishes(Wish::StageAlone);
            }
            link.segment.head().presence.waiters.ring_unfenced();
            return true;
        }
        false
    }

    /// Returns whether it copied anything.
    fn stage_or_push(&mut self, id: usize) -> bool {
        let Some(link) = self.links.get_mut(id).filter(|link| !link.has_ended()) else {
            return false;
        };
        let Some(outlet) = &link.outlet else {
            return false;
        };
        let claims = |outgoing: &Outgoing| &outlet.window.claims[outgoing.ticket.slot()];
        let is_ours = |outgoing: &Outgoing| {
            claims(outgoing).standing(outgoing.ticket.generation()) == Standing::Unclaimed
                && (self.caller == Caller::Program
                    || matches!(claims(outgoing).wish(), Wish::StageAlone | Wish::StageOnly)
                    || link.process.is_out_of_reach())
        };
        let Some(index) = link.outgoing.iter().position(is_ours) else {
            link.outgoing_stall.end();
            return false;
        };
        let outgoing = &link.outgoing[index];
        let (wish, ticket, from) = (claims(outgoing).wish(), outgoing.ticket, outgoing.from);
        let may_push = wish != Wish::StageOnly && self.caller == Caller::Program;
        if may_push && (wish == Wish::Push || outgoing.is_pushed) && link.process.is_reachable() {
            return self.push(id, ticket, from);
        }
        let has_staged = self.stage(id, ticket, from);
        if let Some(link) = self.links.get_mut(id) {
            match has_staged {
                true => link.outgoing_stall.end(),
                false => {
                    link.outgoing[index].is_pushed =
                        link.outgoing_stall.extend(&link.segment.head().presence)
                }
            }
        }
        has_staged
    }

    fn stage(&mut self, id: usize, ticket: Ticket, from: Buffer) -> bool {
        for count in 0..FRAGMENTS_PER_TURN {
            let outlet = self.links.get(id).and_then(|link| link.outlet.as_ref());
            let claims =
                outlet.map(|outlet| std::ptr::from_ref(&outlet.window.claims[ticket.slot()]));
            // SAFETY: the outlet keeps its window mapped, and sending does not drop it.
            let claims = claims.map(|claims| unsafe { &*claims });
            let Some(claims) =
                claims.filter(|it| it.standing(ticket.generation()) == Standing::Unclaimed)
            else {
                return count > 0;
            };
            // A unit is claimed only once it has room, or we might leave with it unsent.
            let is_sent = self.post(id, from.unit(), |space, stores| {
                let unit = claims.claim_for_staging(ticket.generation());
                let (offset, part) = from.part(&unit.map_or(0..0, |unit| unit..unit + 1));
                // SAFETY: the send's buffer is lent to us until we report the transfer.
                let bytes = unsafe { std::slice::from_raw_parts(part.start(), part.size()) };
                stores.copy(&mut space[..bytes.len()], bytes);
                let kind = FRAGMENT;
                (
                    Header {
                        kind,
                        ..Header::plain(ticket.0, offset)
                    },
                    bytes.len(),
                )
            });
            if !is_sent {
                return count > 0;
            }
            self.segment.head().presence.beat();
        }
        true
    }

    fn push(&mut self, id: usize, ticket: Ticket, from: Buffer) -> bool {
        let Some(link) = self.links.get_mut(id) else {
            return false;
        };
        let Some(outlet) = &link.outlet else {
            return false;
        };
        let claims = &outlet.window.claims[ticket.slot()];
        let chunk = from.chunk(!self.tuning.is_oversubscribed);
        let Some((units, into)) = claims.begin_push(ticket.generation(), chunk) else {
            return false;
        };
        let (offset, part) = from.part(&units);
        let copy = || {
            link.process
                .copy(Direction::Push, part, into.wrapping_add(offset))
        };
        let is_copied = self.segment.head().presence.engaged_in(copy);
        claims.end_push(units.end - units.start, is_copied);
        link.segment.head().presence.waiters.ring_unfenced();
        true
    }

    /// Reports the transfers that are over. Returns whether there were any.
    pub(super) fn finish_transfers(&mut self, id: usize, listener: &mut impl Listener) -> bool {
        let Some(link) = self.links.get_mut(id) else {
            return false;
        };
        let before = link.incoming.len() + link.outgoing.len();
        // Reading a slot would take its line from a sender that is staging.
        let may_be_pushed = !link.incoming.is_empty()
            && (link.has_ended() || self.caller == Caller::Helper || link.incoming_stall.is_long());
        link.incoming.retain(|incoming| {
            let claims = &link.window.claims[incoming.ticket.slot()];
            let missing = incoming.into.units().saturating_sub(incoming.arrived);
            let is_whole = missing == 0
                || (may_be_pushed || incoming.wish == Wish::Push)
                    && claims
                        .pushed_units()
                        .is_some_and(|pushed| pushed >= missing);
            if is_whole {
                link.slots_in_use &= !(1 << incoming.ticket.slot());
                link.chooser.end();
                self.inflow -= incoming.into.region.size();
                listener.bulk_received(incoming.id, Moved::Whole);
            }
            !is_whole
        });
        if self.inflow == 0 {
            self.stores = Stores::Cached;
        }
        link.outgoing.retain(|outgoing| {
            let claims = (link.outlet.as_ref()).map(|it| &it.window.claims[outgoing.ticket.slot()]);
            match claims.map(|claims| claims.standing(outgoing.ticket.generation())) {
                Some(Standing::Unclaimed | Standing::BeingPulled) => return true,
                Some(Standing::Taken) => listener.bulk_sent(outgoing.id, Moved::Whole),
                Some(Standing::Withdrawn) | None => listener.bulk_sent(outgoing.id, Moved::Failed),
            }
            false
        });
        link.incoming.len() + link.outgoing.len() != before
    }
}

impl Link {
    /// `None` if the fragment belongs to no transfer, or lies outside its buffer.
    pub(super) fn store_fragment(
        &mut self,
        ticket: Ticket,
        offset: u64,
        payload: &[u8],
        stores: Stores,
    ) -> Option<Flow> {
        if payload.is_empty() {
            // We claimed the last unit first, and may have finished since.
            return Some(Flow::Continue);
        }
        let incoming = self.incoming.iter_mut().find(|it| it.ticket == ticket)?;
        let into = incoming.into.region.part(offset as usize, payload.len());
        if into.size() != payload.len() {
            return None;
        }
        // SAFETY: the receive's buffer is lent to us until we report the transfer, and the sender
        // has claimed this part of it for this record alone.
        stores.copy(
            unsafe { std::slice::from_raw_parts_mut(into.start(), into.size()) },
            payload,
        );
        incoming.arrived += 1;
        self.incoming_stall.end();
        Some(match incoming.arrived == incoming.into.units() {
            true => Flow::Enough,
            false => Flow::Continue,
        })
    }

    fn change_wishes(&mut self, wish: Wish) {
        let may_change = |it: &&mut Incoming| it.wish != wish && it.wish != Wish::StageOnly;
        for incoming in self.incoming.iter_mut().filter(may_change) {
            incoming.wish = wish;
            self.window.claims[incoming.ticket.slot()].set_wish(wish);
        }
    }
}

//! The two ends of one large transfer, and the three ways to copy a part of it.

use super::cell::FRAGMENT;
use super::link::LocalLink;
use super::parts::{TransferBuffer, TransferTicket};
use super::payloads::Payloads;
use super::peers::Peers;
use super::process::Direction;
use super::slot::{CopyMode, SlotState};
use crate::engine::{Header, TransferId};
use crate::sys::sync::Presence;

/// Fragments staged for one peer before the others, and polling, get a turn.
const FRAGMENTS_PER_TURN: usize = 16;

/// The receiver's end of a transfer.
pub struct IncomingTransfer {
    pub id: TransferId,
    pub ticket: TransferTicket,
    pub into: TransferBuffer,
    /// The address of the sender's buffer.
    pub from: u64,
    pub mode: CopyMode,
    /// Units that have come as records, or been pulled.
    pub arrived: u64,
}

/// The sender's end of a transfer.
pub struct OutgoingTransfer {
    pub id: TransferId,
    pub ticket: TransferTicket,
    pub from: TransferBuffer,
    /// The receiver has stopped reading its fragments.
    pub is_alone: bool,
}

impl IncomingTransfer {
    /// Returns whether a part was left to claim. If `is_shared`, it leaves some for the sender.
    pub fn pull(&mut self, link: &mut LocalLink, ours: &Presence, is_shared: bool) -> bool {
        let slot = &link.mailbox.slots[self.ticket.slot()];
        let Some(units) = slot.begin_pull(self.into.chunk(is_shared)) else {
            return false;
        };
        let (offset, into) = self.into.part(&units);
        let copy = || (link.process).copy(Direction::Pull, into, self.from.wrapping_add(offset));
        // A sender that has closed by force has its buffer back, and may have changed it.
        let is_copied = ours.engaged_in(copy) && !link.segment.head().liveness.has_ended();
        let count = units.end - units.start;
        self.arrived += if is_copied { count } else { 0 };
        slot.end_pull(if is_copied { 0 } else { count });
        link.segment.head().presence.waiters.ring_unfenced();
        true
    }
}

impl OutgoingTransfer {
    /// Returns whether a part was left to claim. If `is_shared`, it leaves some for the receiver.
    pub fn push(&self, link: &mut LocalLink, ours: &Presence, is_shared: bool) -> bool {
        let Some(end) = &link.send_end else {
            return false;
        };
        let (slot, chunk) = (
            &end.mailbox.slots[self.ticket.slot()],
            self.from.chunk(is_shared),
        );
        let Some((units, into)) = slot.begin_push(self.ticket.generation(), chunk) else {
            return false;
        };
        let (offset, part) = self.from.part(&units);
        let copy = || (link.process).copy(Direction::Push, part, into.wrapping_add(offset));
        slot.end_push(units.end - units.start, ours.engaged_in(copy));
        link.segment.head().presence.waiters.ring_unfenced();
        true
    }

    /// Returns whether it sent any fragment.
    pub fn stage(&self, peers: &mut Peers, payloads: &mut Payloads, id: usize) -> bool {
        let (ticket, from) = (self.ticket, self.from);
        let Some(end) = peers.get(id).and_then(|link| link.send_end.as_ref()) else {
            return false;
        };
        // SAFETY: the sending end keeps its mailbox mapped, and posting does not drop it.
        let slot = unsafe { &*std::ptr::from_ref(&end.mailbox.slots[ticket.slot()]) };
        for count in 0..FRAGMENTS_PER_TURN {
            // A unit is claimed only once it has room, or we might leave with it unsent.
            let is_sent = slot.state(ticket.generation()) == SlotState::Unclaimed
                && payloads.post(peers, id, from.unit(), |space, stores| {
                    let unit = slot.claim_for_staging(ticket.generation());
                    let (offset, part) = from.part(&unit.map_or(0..0, |unit| unit..unit + 1));
                    // SAFETY: the send's buffer is lent to us until we report the transfer.
                    let bytes = unsafe { std::slice::from_raw_parts(part.start(), part.size()) };
                    stores.copy(&mut space[..bytes.len()], bytes);
                    let header = Header {
                        kind: FRAGMENT,
                        ..Header::plain(ticket.0, offset)
                    };
                    (header, bytes.len())
                });
            if !is_sent {
                return count > 0;
            }
            peers.ours().head().presence.beat();
        }
        true
    }
}

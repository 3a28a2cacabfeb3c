//! Moves large contiguous payloads, doing at each poll what `duty` says.

use std::collections::VecDeque;
use std::time::Instant;

use super::absence::TransferStall;
use super::chooser::{Chooser, Method};
use super::copying::{IncomingTransfer, OutgoingTransfer};
use super::duty::{Caller, Duty, Situation, TransferSide, duty};
use super::layout::TRANSFER_SLOTS;
use super::link::LocalLink;
use super::parts::{self, TransferBuffer, TransferTicket};
use super::payloads::Payloads;
use super::peers::Peers;
use super::slot::{CopyMode, SlotState};
use super::tuning::{SMALLEST_TRANSFER, Tuning};
use crate::engine::{Flow, Listener, Moved, TransferId};
use crate::sys::copy::Stores;
use crate::sys::region::Region;
use crate::transport::WorkerId;

/// The large transfers that are under way with all local peers.
pub struct Transfers {
    /// By link.
    links: Vec<LinkTransfers>,
    /// Links with transfers, in the order of their turns.
    moving: VecDeque<usize>,
    /// Sends that were started after their link had gone.
    orphans: Vec<TransferId>,
    /// The size of all incoming transfers, and how their fragments are stored.
    inflow: usize,
    stores: Stores,
    steps: u64,
    caller: Caller,
    worker: WorkerId,
    tuning: Tuning,
}

struct LinkTransfers {
    incoming: VecDeque<IncomingTransfer>,
    outgoing: VecDeque<OutgoingTransfer>,
    incoming_stall: TransferStall,
    outgoing_stall: TransferStall,
    chooser: Chooser,
    /// A bit for each slot of the link's mailbox that is in use.
    slots_in_use: u128,
    next_ticket: u64,
}

impl Transfers {
    pub fn new(worker: WorkerId, tuning: Tuning) -> Self {
        Self {
            links: Vec::new(),
            moving: VecDeque::new(),
            orphans: Vec::new(),
            inflow: 0,
            stores: Stores::Cached,
            steps: 0,
            caller: Caller::Program,
            worker,
            tuning,
        }
    }

    /// `id` is the next number, or that of a link that has been retired.
    pub fn add_link(&mut self, id: usize) {
        let fresh = LinkTransfers {
            incoming: VecDeque::new(),
            outgoing: VecDeque::new(),
            incoming_stall: TransferStall::default(),
            outgoing_stall: TransferStall::default(),
            chooser: Chooser::new(self.tuning.single_copy_handicap),
            slots_in_use: 0,
            next_ticket: 0,
        };
        match self.links.get_mut(id) {
            Some(retired) => *retired = fresh,
            None => self.links.push(fresh),
        }
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.moving.is_empty()
    }

    pub fn is_receiving(&self, id: usize) -> bool {
        !self.links[id].incoming.is_empty()
    }

    /// Counts the long records received, and the parts copied.
    pub fn steps(&self) -> u64 {
        self.steps
    }

    #[inline(always)]
    pub fn count_step(&mut self) {
        self.steps += 1;
    }

    pub fn set_caller(&mut self, caller: Caller) {
        self.caller = caller;
    }

    /// Opens a slot for the sender. `None` if the payload must come as the engine's records.
    pub fn receive(
        &mut self,
        peers: &mut Peers,
        id: usize,
        transfer: TransferId,
        into: Region,
        from: u64,
    ) -> Option<TransferTicket> {
        let is_suited = (SMALLEST_TRANSFER..=parts::LARGEST).contains(&into.size());
        let link = peers.get_mut(id).filter(|_| is_suited)?;
        let ticket = self.links[id].take_ticket()?;
        let mode = self.choose_mode(id, into.size(), link.process.is_reachable());
        let into = TransferBuffer::new(into, link.process.worker, self.worker);
        let slot = &link.mailbox.slots[ticket.slot()];
        slot.open(
            ticket.generation(),
            into.units(),
            into.region.address(),
            mode,
        );
        let state = &mut self.links[id];
        if state.incoming.is_empty() {
            state.incoming_stall.end();
        }
        state.incoming.push_back(IncomingTransfer {
            id: transfer,
            ticket,
            into,
            from,
            mode,
            arrived: 0,
        });
        self.inflow += into.region.size();
        if self.inflow >= self.tuning.flood {
            self.stores = Stores::PastCache;
        }
        self.start_moving(id);
        Some(ticket)
    }

    /// The chooser decides, unless the setting or the situation leaves no choice.
    fn choose_mode(&mut self, id: usize, len: usize, can_copy: bool) -> CopyMode {
        let set = self.tuning.mode;
        let forced = match duty(Situation {
            side: TransferSide::Receiver,
            caller: self.caller,
            mode: set.unwrap_or(CopyMode::Stage),
            can_copy,
            is_alone: false,
        }) {
            Duty::Ask(mode) => Some(mode),
            _ => set,
        };
        let method = |mode| match mode {
            CopyMode::Push => Method::SingleCopy,
            _ => Method::Pipeline,
        };
        match self.links[id].chooser.begin(len, forced.map(method)) {
            Method::SingleCopy => forced.unwrap_or(CopyMode::Push),
            Method::Pipeline => forced.unwrap_or(CopyMode::Stage),
        }
    }

    pub fn send(
        &mut self,
        peers: &mut Peers,
        id: usize,
        transfer: TransferId,
        from: Region,
        ticket: TransferTicket,
    ) {
        match peers.get(id) {
            Some(link) => self.links[id].outgoing.push_back(OutgoingTransfer {
                id: transfer,
                ticket,
                from: TransferBuffer::new(from, self.worker, link.process.worker),
                is_alone: false,
            }),
            None => self.orphans.push(transfer),
        }
        self.start_moving(id);
    }

    fn start_moving(&mut self, id: usize) {
        if !self.moving.contains(&id) {
            self.moving.push_back(id);
        }
    }

    /// Gives links their turn until one has copied something, so that a poll stays short.
    pub fn advance(
        &mut self,
        peers: &mut Peers,
        payloads: &mut Payloads,
        listener: &mut impl Listener,
    ) -> bool {
        let mut has_moved = false;
        for transfer in self.orphans.drain(..) {
            listener.bulk_sent(transfer, Moved::Failed);
        }
        for _ in 0..self.moving.len() {
            let Some(id) = self.moving.pop_front() else {
                break;
            };
            // Helping the peer with its receive gains nothing while we have one of our own.
            let has_copied = self.copy_in(peers, id) || self.copy_out(peers, payloads, id);
            let Some(link) = peers.get(id) else {
                continue;
            };
            has_moved |= has_copied | self.report_finished(id, link, listener);
            if self.links[id].len() > 0 {
                self.moving.push_back(id);
            }
            if has_copied {
                self.count_step();
                break;
            }
        }
        has_moved
    }

    /// Does the receiver's duty. Returns whether it tried to copy anything.
    fn copy_in(&mut self, peers: &mut Peers, id: usize) -> bool {
        let Some((link, ours)) = peers.get_with_ours(id) else {
            return false;
        };
        let state = &mut self.links[id];
        if state.incoming.is_empty() || link.has_ended() {
            return false;
        }
        let theirs = &link.segment.head().presence;
        let is_alone = state
            .incoming_stall
            .extend(Instant::now(), theirs, self.tuning.least_stall);
        let is_shared = !self.tuning.is_oversubscribed;
        state.incoming.iter_mut().any(|incoming| {
            match duty(Situation {
                side: TransferSide::Receiver,
                caller: self.caller,
                mode: incoming.mode,
                can_copy: link.process.is_reachable(),
                is_alone,
            }) {
                Duty::Pull => return incoming.pull(link, &ours.presence, is_shared),
                Duty::Ask(mode) => {
                    incoming.mode = mode;
                    link.mailbox.slots[incoming.ticket.slot()].set_mode(mode);
                }
                _ => {}
            }
            false
        })
    }

    /// Does the sender's duty. Returns whether it tried to copy anything.
    fn copy_out(&mut self, peers: &mut Peers, payloads: &mut Payloads, id: usize) -> bool {
        let Some((link, ours)) = peers.get_with_ours(id).filter(|it| !it.0.has_ended()) else {
            return false;
        };
        let (state, Some(end)) = (&mut self.links[id], &link.send_end) else {
            return false;
        };
        let next = state.outgoing.iter_mut().find_map(|outgoing| {
            let slot = &end.mailbox.slots[outgoing.ticket.slot()];
            let is_open = slot.state(outgoing.ticket.generation()) == SlotState::Unclaimed;
            let duty = duty(is_open.then(|| Situation {
                side: TransferSide::Sender,
                caller: self.caller,
                mode: slot.mode(),
                can_copy: link.process.is_reachable(),
                is_alone: outgoing.is_alone,
            })?);
            (duty != Duty::Wait).then_some((outgoing, duty))
        });
        match next {
            Some((outgoing, Duty::Push)) => {
                outgoing.push(link, &ours.presence, !self.tuning.is_oversubscribed)
            }
            Some((outgoing, _)) => {
                let has_staged = outgoing.stage(peers, payloads, id);
                match peers.get(id).filter(|_| !has_staged) {
                    Some(link) => {
                        let theirs = &link.segment.head().presence;
                        outgoing.is_alone = state.outgoing_stall.extend(
                            Instant::now(),
                            theirs,
                            self.tuning.least_stall,
                        );
                    }
                    None => state.outgoing_stall.end(),
                }
                has_staged
            }
            None => {
                state.outgoing_stall.end();
                false
            }
        }
    }

    /// `None` if the fragment belongs to no transfer, or lies outside its buffer.
    pub fn store_fragment(
        &mut self,
        id: usize,
        ticket: TransferTicket,
        offset: u64,
        payload: &[u8],
    ) -> Option<Flow> {
        if payload.is_empty() {
            // We claimed the last unit first, and may have finished since.
            return Some(Flow::Continue);
        }
        let state = &mut self.links[id];
        let incoming = state.incoming.iter_mut().find(|it| it.ticket == ticket)?;
        let into = incoming.into.region.part(offset as usize, payload.len());
        if into.size() != payload.len() {
            return None;
        }
        // SAFETY: the receive's buffer is lent to us until we report the transfer, and the sender
        // has claimed this part of it for this record alone.
        let into = unsafe { std::slice::from_raw_parts_mut(into.start(), into.size()) };
        self.stores.copy(into, payload);
        incoming.arrived += 1;
        state.incoming_stall.end();
        Some(match incoming.arrived == incoming.into.units() {
            true => Flow::Enough,
            false => Flow::Continue,
        })
    }

    /// Reports the link's transfers that are over. Returns whether there were any.
    pub fn report_finished(
        &mut self,
        id: usize,
        link: &LocalLink,
        listener: &mut impl Listener,
    ) -> bool {
        let state = &mut self.links[id];
        let before = state.len();
        // Reading a slot would take its line from a sender that is staging.
        let may_be_pushed = !state.incoming.is_empty()
            && (link.has_ended()
                || self.caller == Caller::Helper
                || state.incoming_stall.is_long());
        state.incoming.retain(|incoming| {
            let slot = &link.mailbox.slots[incoming.ticket.slot()];
            let missing = incoming.into.units().saturating_sub(incoming.arrived);
            let is_whole = missing == 0
                || (may_be_pushed || incoming.mode == CopyMode::Push)
                    && slot.pushed_units().is_some_and(|pushed| pushed >= missing);
            if is_whole {
                state.slots_in_use &= !(1 << incoming.ticket.slot());
                state.chooser.end();
                self.inflow -= incoming.into.region.size();
                listener.bulk_received(incoming.id, Moved::Whole);
            }
            !is_whole
        });
        if self.inflow == 0 {
            self.stores = Stores::Cached;
        }
        state.outgoing.retain(|outgoing| {
            let slot =
                (link.send_end.as_ref()).map(|end| &end.mailbox.slots[outgoing.ticket.slot()]);
            match slot.map(|slot| slot.state(outgoing.ticket.generation())) {
                Some(SlotState::Unclaimed | SlotState::BeingPulled) => return true,
                Some(SlotState::Taken) => listener.bulk_sent(outgoing.id, Moved::Whole),
                Some(SlotState::Withdrawn) | None => listener.bulk_sent(outgoing.id, Moved::Failed),
            }
            false
        });
        state.len() != before
    }

    /// Lets the peer start on no more of our buffers. Returns whether it is writing to one now.
    pub fn withdraw(&self, id: usize, link: &LocalLink) -> bool {
        let incoming = self.links[id].incoming.iter();
        incoming.fold(false, |is_writing, incoming| {
            let slot = &link.mailbox.slots[incoming.ticket.slot()];
            slot.withdraw();
            is_writing | slot.is_being_pushed()
        })
    }

    /// Call once the link's peer can touch none of our buffers.
    pub fn fail_all(&mut self, id: usize, listener: &mut impl Listener) {
        for incoming in self.links[id].incoming.drain(..) {
            self.inflow -= incoming.into.region.size();
            listener.bulk_received(incoming.id, Moved::Failed);
        }
        for outgoing in self.links[id].outgoing.drain(..) {
            listener.bulk_sent(outgoing.id, Moved::Failed);
        }
    }
}

impl LinkTransfers {
    fn len(&self) -> usize {
        self.incoming.len() + self.outgoing.len()
    }

    fn take_ticket(&mut self) -> Option<TransferTicket> {
        const { assert!(TRANSFER_SLOTS == u128::BITS as usize) };
        let mut tickets = (self.next_ticket..)
            .map(TransferTicket)
            .take(TRANSFER_SLOTS);
        let ticket = tickets.find(|ticket| self.slots_in_use >> ticket.slot() & 1 == 0)?;
        self.next_ticket = ticket.0 + 1;
        self.slots_in_use |= 1 << ticket.slot();
        Some(ticket)
    }
}

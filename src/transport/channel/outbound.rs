//! Turns records into packets, and gives them to the fabric.
//!
//! A record normally leaves at once, in a packet of its own. Records share a packet when they
//! cannot leave yet, or when they come in a burst.

use super::control::Control;
use super::link::{Cause, Queue};
use super::outbox::{Packet, payload_room};
use super::tail::Unproven;
use super::{Channel, State};
use crate::engine::{Handoff, Header, Injection, Listener, PeerId};
use crate::transport::network::Host;
use crate::transport::network::{FRAME_LEN, Frame};
use crate::transport::network::{Fabric, Injected, Packing, Refusal, Sent, Token};

/// The most refused links that one poll tries again. A refusal can cost the library a round of
/// connection progress, so trying all would be quadratic in a large all-to-all.
const RETRIES_PER_POLL: usize = 32;

impl<F: Fabric, H: Host> Channel<F, H> {
    #[inline(always)]
    pub(super) fn try_inject(&mut self, peer: PeerId, header: Header, bytes: &[u8]) -> Injection {
        // A link's first record goes the long way, which opens it.
        let link = self.state.links.get(peer);
        let is_clear = link.is_some_and(|link| link.is_clear && link.outbox.is_empty());
        (is_clear && self.inject_next(peer, header, bytes)).into()
    }

    /// Returns whether the fabric took the record, for a link whose outbox is empty.
    #[inline(always)]
    fn inject_next(&mut self, peer: PeerId, header: Header, bytes: &[u8]) -> bool {
        let (link, pool) = (&mut self.state.links[peer], &mut self.state.pool);
        let mut inject = |sequence: &mut u32| {
            let is_sent = self.fabric.inject(peer, *sequence, header, bytes) == Injected::Yes;
            if is_sent {
                *sequence = sequence.wrapping_add(1);
            }
            is_sent
        };
        let Some(account) = &mut link.account else {
            return inject(&mut link.next_out);
        };
        let Some(charge) = account.admit(bytes.len(), pool) else {
            return false;
        };
        if !inject(&mut link.next_out) {
            return false;
        }
        if account.spend(peer, charge, pool) {
            self.ask_for_credit(None);
        }
        true
    }

    #[inline]
    pub(super) fn lend(&mut self, peer: PeerId, len: usize) -> Option<&mut [u8]> {
        let (link, abilities) = (&mut self.state.links[peer], &self.state.abilities);
        if !link.is_open() || !link.outbox.has_room(abilities) {
            return None;
        }
        self.is_drafting = !link.outbox.can_share(len, abilities.packet_size);
        match self.is_drafting {
            true => Some(payload_room(&mut self.draft, 0, len)),
            false => link.outbox.shared_room(len),
        }
    }

    #[inline]
    pub(super) fn send_lent(&mut self, peer: PeerId, header: Header, len: usize) -> Handoff {
        self.state.use_link(peer);
        if !self.state.links[peer].is_resolved() {
            // Usually the address is at hand, and the record can still leave within its call.
            _ = self.poll_lookup(peer);
        }
        let link = &self.state.links[peer];
        let is_alone = link.outbox.is_empty();
        if is_alone && link.is_resolved() {
            let draft = std::mem::take(&mut self.draft);
            let is_sent = self.inject_next(peer, header, &draft[FRAME_LEN..][..len]);
            self.draft = draft;
            if is_sent {
                return Handoff::Inline;
            }
        }
        let state = &mut self.state;
        let link = &mut state.links[peer];
        let sequence = link.take_sequence();
        let frame = Frame {
            sender: state.worker,
            sequence,
            header,
        };
        if self.is_drafting {
            let buffer = std::mem::replace(&mut self.draft, state.spares.take());
            let mut packet = Packet::new(buffer);
            packet.seal(frame, len);
            packet.records = 1;
            state.push(peer, packet);
        } else {
            link.outbox.seal_shared(frame, len);
        }
        // Only a whole message has a request that is sure to be waited for.
        let may_wait = state.abilities.packing == Packing::InBursts && header.is_plain();
        if may_wait && self.burst.includes(peer, || self.host.now()) {
            self.post_all_but(1, peer);
            self.state.make_ready(peer);
        } else {
            self.post_packets(peer);
        }
        if may_wait {
            self.burst.note(peer, self.host.now());
        }
        let link = &mut self.state.links[peer];
        if is_alone && link.outbox.is_empty() && link.is_open() {
            link.settled -= 1;
            return Handoff::Inline;
        }
        if link.settled > 0
            || !link.changed.is_empty()
            || link.lacks_proof()
            || !link.unsent.is_empty()
        {
            self.state.make_ready(peer);
        }
        self.state.visit_later(peer);
        Handoff::Pending
    }

    /// Gives the fabric what it will take for one peer. Returns whether it took anything.
    pub(super) fn flush(&mut self, peer: PeerId) -> bool {
        if self.is_shut_down {
            return false;
        }
        let mut has_moved = self.post_packets(peer);
        if !self.state.links[peer].unsent.is_empty() {
            has_moved |= self.send_transfers(peer);
        }
        if self.state.links[peer].lacks_proof() {
            let received = self.state.links[peer].next_in;
            (self.state).push_control(peer, Control::Ack { received }, 0, None, |_| ());
            has_moved |= self.post_packets(peer);
            // What it has proved is for the listener to hear.
            self.state.make_ready(peer);
        }
        has_moved
    }

    #[inline]
    pub(super) fn post_packets(&mut self, peer: PeerId) -> bool {
        self.post_all_but(0, peer)
    }

    /// Leaves the newest `kept` packets open for more records.
    #[inline]
    fn post_all_but(&mut self, kept: usize, peer: PeerId) -> bool {
        let mut has_moved = false;
        loop {
            let state = &mut self.state;
            let link = &mut state.links[peer];
            let is_due = link.outbox.unposted() > kept;
            if is_due && !link.is_resolved() {
                state.make_blocked(peer);
                return false;
            }
            if is_due && link.tail.is_some() {
                state.acknowledge(peer);
            }
            let link = &mut state.links[peer];
            let next = link.outbox.next(state.abilities.window);
            let Some((number, packet)) = next.filter(|_| is_due) else {
                return has_moved;
            };
            let (token, len, numbered) = (Token::Packet(peer, number), packet.len, packet.numbered);
            let charge = link.account.as_ref().map(|it| it.admit(len, &state.pool));
            if let Some(None) = charge {
                state.make_blocked(peer);
                self.ask_for_credit(Some(peer));
                return has_moved;
            }
            match self
                .fabric
                .send(peer, &mut packet.buffer, packet.len, token)
            {
                Ok(sent) => {
                    has_moved = true;
                    link.outbox.note_posted();
                    link.tail
                        .iter_mut()
                        .for_each(|it| it.note_posted(len, numbered));
                    let is_pool_low = (link.account.as_mut().zip(charge.flatten())).is_some_and(
                        |(account, charge)| account.spend(peer, charge, &mut state.pool),
                    );
                    if sent == Sent::Done {
                        state.packet_sent(peer, number);
                    }
                    if is_pool_low {
                        self.ask_for_credit(None);
                    }
                }
                Err(Refusal::Again | Refusal::CannotRegister) => {
                    state.make_blocked(peer);
                    return has_moved;
                }
                Err(Refusal::Failed(fault)) => {
                    state.fail(peer, Cause::Library(fault));
                    state.discard_packets(peer);
                    return has_moved;
                }
            }
        }
    }

    /// Flushes every ready link and some of the blocked. Returns whether anything moved.
    pub(super) fn flush_links(&mut self, listener: &mut dyn Listener) -> bool {
        let mut has_moved = false;
        let retries = self.state.blocked.len().min(RETRIES_PER_POLL);
        for _ in 0..self.state.ready.len() {
            if let Some(peer) = self.state.ready.pop_front() {
                has_moved |= self.flush_queued(peer, listener);
            }
        }
        for _ in 0..retries {
            if let Some(peer) = self.state.blocked.pop_front() {
                has_moved |= self.flush_queued(peer, listener);
            }
        }
        has_moved
    }

    fn flush_queued(&mut self, peer: PeerId, listener: &mut dyn Listener) -> bool {
        self.state.links[peer].queue = Queue::None;
        self.flush(peer) | self.state.report(peer, listener)
    }
}

impl State {
    #[inline(always)]
    pub(super) fn use_link(&mut self, peer: PeerId) {
        let link = &mut self.links[peer];
        if !std::mem::replace(&mut link.is_used, true) {
            link.review();
            match link.is_resolved() {
                true => self.opened.push(peer),
                false => self.resolving.push_back(peer),
            }
            self.has_chores = true;
        }
    }

    /// Has the next poll flush the link, unless it is waiting for its turn to be tried again.
    #[inline]
    pub(super) fn make_ready(&mut self, peer: PeerId) {
        let link = &mut self.links[peer];
        if link.queue == Queue::None {
            link.queue = Queue::Ready;
            self.ready.push_back(peer);
            self.has_chores = true;
        }
    }

    pub(super) fn make_blocked(&mut self, peer: PeerId) {
        let link = &mut self.links[peer];
        if link.queue == Queue::None {
            link.queue = Queue::Blocked;
            self.blocked.push_back(peer);
            self.has_chores = true;
        }
    }

    #[inline]
    fn push(&mut self, peer: PeerId, packet: Packet) {
        self.links[peer].outbox.push(packet);
        self.unsettled += 1;
    }

    pub(super) fn send_control(&mut self, peer: PeerId, control: Control) {
        if self.links[peer].is_open() {
            self.push_control(peer, control, 0, None, |_| ());
            self.make_ready(peer);
        }
    }

    /// Queues one of our own records, in a packet of its own.
    pub(super) fn push_control(
        &mut self,
        peer: PeerId,
        control: Control,
        len: usize,
        ends: Option<usize>,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let link = &mut self.links[peer];
        let frame = Frame {
            sender: self.worker,
            sequence: match control.is_numbered() {
                true => link.take_sequence(),
                false => link.next_out,
            },
            header: control.header(),
        };
        let mut packet = Packet::new(self.spares.take());
        fill(packet.room(len));
        packet.seal(frame, len);
        packet.ends = ends;
        self.push(peer, packet);
        self.visit_later(peer);
    }

    #[inline]
    pub(super) fn packet_sent(&mut self, peer: PeerId, number: u32) {
        let link = &mut self.links[peer];
        link.health.is_reached = true;
        match &mut link.tail {
            None => link.outbox.note_sent(number),
            Some(tail) => {
                tail.complete_packet(number, link.outbox.matters(number));
                self.settle_proved(peer);
            }
        }
        while let Some(packet) = self.links[peer].outbox.take_settled() {
            self.unsettled -= 1;
            self.links[peer].settled += packet.records;
            self.spares.give(packet.buffer);
            if let Some(key) = packet.ends {
                self.transfers[key].note_copy_settled();
                self.links[peer].changed.push(key);
                self.make_ready(peer);
            }
        }
    }

    fn settle_proved(&mut self, peer: PeerId) {
        let link = &mut self.links[peer];
        while let Some(proved) = link.tail.as_mut().and_then(|tail| tail.take_proved()) {
            match proved {
                Unproven::Packet(number) => link.outbox.note_sent(number),
                Unproven::Chunk(key, len) => {
                    self.transfers[key].remaining -= len;
                    link.changed.push(key);
                }
            }
        }
    }

    /// Has the next packet tell the peer how much we have read, if that is news.
    fn acknowledge(&mut self, peer: PeerId) {
        let link = &mut self.links[peer];
        let received = link.next_in;
        let frame = Frame {
            sender: self.worker,
            sequence: link.next_out,
            header: Control::Ack { received }.header(),
        };
        if let Some(tail) = link.tail.as_mut().filter(|it| it.acknowledged != received)
            && link
                .outbox
                .append_to_next(frame, self.abilities.packet_size)
        {
            tail.acknowledged = received;
        }
    }

    /// Forgets packets that will never settle. The loss of the peer accounts for them.
    pub(super) fn discard_packets(&mut self, peer: PeerId) {
        while let Some(packet) = self.links[peer].outbox.take_oldest() {
            self.unsettled -= 1;
            self.spares.give(packet.buffer);
        }
    }

    /// Tells the listener what has settled or ended. Returns whether there was anything.
    #[inline]
    pub(super) fn report(&mut self, peer: PeerId, listener: &mut dyn Listener) -> bool {
        let link = &mut self.links[peer];
        let settled = std::mem::take(&mut link.settled);
        if settled > 0 && !link.is_lost() {
            listener.settled(peer, settled);
        }
        let has_ended = !link.changed.is_empty() && self.end_transfers(peer, listener);
        settled > 0 || has_ended
    }
}

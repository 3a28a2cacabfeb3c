//! Turns what a fabric finds into records in order, from known peers only.

use super::State;
use super::account::Account;
use super::control::Control;
use super::link::{Cause, Life, Resolution};
use super::strangers::cost;
use crate::engine::{Flow, Header, Listener, PeerId};
use crate::transport::Fault;
use crate::transport::network::{Credit, Events, FRAME_LEN, Frame, Token};

/// The most that may wait behind a missing record: far more than a window.
const EARLY_LIMIT: usize = 64 << 20;

/// What a fabric reports to during one poll.
pub struct Inbound<'a> {
    pub(super) state: &'a mut State,
    pub listener: &'a mut dyn Listener,
}

impl Events for Inbound<'_> {
    #[inline]
    fn packet(&mut self, mut bytes: &[u8]) -> Flow {
        let mut flow = Flow::Continue;
        while let Some((frame, payload, rest)) = Frame::decode_first(bytes) {
            match self.state.links.peer_of(frame.sender) {
                Some(peer) => {
                    let sequence = (frame.sequence, u32::BITS);
                    flow = self.take(peer, sequence, frame.header, payload, FRAME_LEN);
                }
                None => self.state.strangers.keep(frame, payload),
            }
            bytes = rest;
        }
        if !bytes.is_empty() {
            self.dropped();
        }
        flow
    }

    #[inline(always)]
    fn record(
        &mut self,
        from: PeerId,
        sequence: u32,
        bits: u32,
        header: Header,
        bytes: &[u8],
    ) -> Flow {
        self.take(from, (sequence, bits), header, bytes, 0)
    }

    fn credit(&mut self, from: PeerId, credit: Credit) {
        self.state.note_credit(from, credit);
    }

    fn has_reached(&self, peer: PeerId) -> bool {
        self.state.links[peer].health.is_reached
    }

    #[cold]
    fn dropped(&mut self) {
        tracing::debug!("a packet was lost, or could not be read");
        self.state.has_dropped = true;
    }

    #[inline]
    fn completed(&mut self, token: Token, outcome: Result<(), Fault>) {
        let (state, peer) = (&mut *self.state, token.peer());
        match (token, outcome) {
            (Token::Packet(_, number), Ok(())) => state.packet_sent(peer, number),
            (Token::Packet(..), Err(fault)) => state.fail(peer, Cause::Library(fault)),
            (Token::Chunk(_, key, number), outcome) => {
                state.chunk_completed(key as usize, number, outcome);
            }
        }
        state.report(peer, self.listener);
        let link = &state.links[peer];
        if link.outbox.unposted() > 0 || link.lacks_proof() || !link.unsent.is_empty() {
            state.make_ready(peer);
        }
    }

    #[inline]
    fn recycle(&mut self, buffer: Vec<u8>) {
        self.state.spares.give(buffer);
    }

    #[cold]
    fn broken(&mut self, peer: PeerId, fault: Fault) {
        self.state.fail(peer, Cause::Library(fault));
    }

    #[cold]
    fn failed(&mut self, fault: Fault) {
        self.state.fail_all(&fault);
    }
}

impl Inbound<'_> {
    /// Takes a record that came with `framing` bytes, and with only some bits of its number.
    #[inline(always)]
    fn take(
        &mut self,
        from: PeerId,
        (sequence, bits): (u32, u32),
        header: Header,
        bytes: &[u8],
        framing: usize,
    ) -> Flow {
        let Some(link) = self.state.links.get_mut(from) else {
            self.dropped();
            return Flow::Continue;
        };
        let ahead = sequence.wrapping_sub(link.next_in) & u32::MAX >> (u32::BITS - bits);
        let is_owed = (link.account.as_mut()).is_some_and(|it| it.consume(framing + bytes.len()));
        if is_owed || ahead != 0 || !link.is_clear || Control::is_one(header) {
            let Header {
                kind,
                word,
                first,
                second,
            } = header;
            return self.take_slowly(from, ahead, (kind, word), (first, second), bytes);
        }
        link.next_in = link.next_in.wrapping_add(1);
        link.health.hear();
        deliver(self.listener, from, header, bytes)
    }

    /// The header comes in parts, so that the quick path can keep it in registers.
    #[inline(never)]
    fn take_slowly(
        &mut self,
        from: PeerId,
        ahead: u32,
        (kind, word): (u8, u32),
        (first, second): (u64, u64),
        bytes: &[u8],
    ) -> Flow {
        let link = &self.state.links[from];
        let is_owed = link.account.as_ref().is_some_and(Account::is_due);
        let header = Header {
            kind,
            word,
            first,
            second,
        };
        let sequence = link.next_in.wrapping_add(ahead);
        if let Resolution::Deferred(sender, _) = link.resolution {
            if link.is_open() {
                let frame = Frame {
                    sender,
                    sequence,
                    header,
                };
                self.state.strangers.keep(frame, bytes);
                self.state.use_link(from);
                self.state.visit_later(from);
            }
            return Flow::Continue;
        }
        let flow = self.sort(from, sequence, header, bytes);
        if !is_owed {
            return flow;
        }
        // Credit leaves once the poll has ended, and its sender may be about to run out.
        self.state.owe_credit(from);
        Flow::Enough
    }

    /// Takes any record of a known peer.
    fn sort(&mut self, from: PeerId, sequence: u32, header: Header, bytes: &[u8]) -> Flow {
        let state = &mut *self.state;
        let control = Control::decode(header);
        let Some(link) = state.links.get_mut(from) else {
            return Flow::Continue;
        };
        if let Life::Lost(end) = &mut link.life {
            // It has not heard that we gave up, and would wait for ever.
            if control != Some(Control::Reset) && !std::mem::replace(&mut end.is_asked, true) {
                state.to_remind.push(from);
            }
            return Flow::Continue;
        }
        link.health.hear();
        state.use_link(from);
        if let Some(control) = control.filter(|it| !it.is_numbered()) {
            // An `Ack` rides on a packet that may have others waiting behind it.
            if !matches!(control, Control::Ack { .. }) {
                state.note_announced(from, sequence);
            }
            self.obey(from, control, bytes);
            return Flow::Continue;
        }
        let link = &mut state.links[from];
        if sequence != link.next_in {
            state.keep_early(from, sequence, header, bytes);
            return Flow::Continue;
        }
        let mut flow = self.take_next(from, header, bytes);
        loop {
            let link = &mut self.state.links[from];
            let Some((header, bytes)) = link.early.remove(&link.next_in) else {
                link.review();
                return flow;
            };
            link.early_bytes -= cost(&bytes);
            flow = self.take_next(from, header, &bytes);
        }
    }

    fn take_next(&mut self, from: PeerId, header: Header, bytes: &[u8]) -> Flow {
        let state = &mut *self.state;
        let link = &mut state.links[from];
        link.next_in = link.next_in.wrapping_add(1);
        if !Control::is_one(header) {
            return deliver(self.listener, from, header, bytes);
        }
        match Control::decode(header) {
            Some(control) => self.obey(from, control, bytes),
            None => state.fail_as_malformed(from),
        }
        Flow::Continue
    }

    fn obey(&mut self, from: PeerId, control: Control, bytes: &[u8]) {
        let state = &mut *self.state;
        match control {
            Control::Ping { round } => state.answer_ping(from, round),
            Control::Pong {
                round,
                received,
                has_unsent,
            } => {
                state.note_pong(from, round, received, has_unsent);
            }
            Control::Ack { received } => state.note_received(from, received),
            Control::Goodbye => state.fail(from, Cause::Closed),
            Control::Copied { ticket, offset } => {
                state.receive_copied(from, ticket, offset, bytes);
                state.report(from, self.listener);
            }
            Control::Cleared { ticket, chunks } => state.note_cleared(from, ticket, chunks),
            // It was read while its sender was a stranger.
            Control::Call { .. } => {}
            Control::Reset => state.note_reset(from, bytes),
        }
    }
}

#[inline(always)]
fn deliver(listener: &mut dyn Listener, from: PeerId, header: Header, bytes: &[u8]) -> Flow {
    match header.is_plain() {
        true => listener.plain_record(from, header.first, header.second, bytes),
        false => listener.record(from, header, bytes),
    }
}

impl State {
    fn keep_early(&mut self, from: PeerId, sequence: u32, header: Header, bytes: &[u8]) {
        let link = &mut self.links[from];
        let is_repeat = sequence.wrapping_sub(link.next_in) > u32::MAX / 2;
        if is_repeat || link.early.contains_key(&sequence) {
            return;
        }
        if link.early_bytes + cost(bytes) > EARLY_LIMIT {
            return self.fail_as_gap(from);
        }
        link.is_clear = false;
        link.early_bytes += cost(bytes);
        link.early.insert(sequence, (header, bytes.to_vec()));
        self.visit_later(from);
    }

    /// Delivers what came before its sender was connected. Returns whether there was any.
    pub(super) fn release_strangers(&mut self, listener: &mut dyn Listener) -> bool {
        let has_any = self.strangers.has_introductions();
        while let Some((peer, waiting)) = self.strangers.take_introduced() {
            let mut inbound = Inbound {
                state: self,
                listener,
            };
            for (frame, payload) in &waiting.records {
                let sequence = (frame.sequence, u32::BITS);
                inbound.take(peer, sequence, frame.header, payload, FRAME_LEN);
            }
            if waiting.has_overflowed {
                let mebibytes = super::strangers::LIMIT >> 20;
                let cause = format!(
                    "messages were dropped, as over {mebibytes} MiB came without credit from a \
                     peer that was not connected yet"
                );
                let remedy = "check that every host has the same tagmq";
                self.fail(peer, Cause::Here(Fault::new(cause, remedy)));
            }
        }
        has_any
    }
}

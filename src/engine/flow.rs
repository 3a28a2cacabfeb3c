//! Flow control: granting credit, recalling it, and fetching what was sent without it.
//!
//! A request for credit is answered at once, so no sender waits for a third peer. After a refusal
//! its message comes as an RTS, which can match as usual. Meanwhile we recall the credit of quiet
//! peers, and once there is room we fetch the payload, which finishes the send.

use std::collections::VecDeque;

use super::arrival::{Body, Carrier, Place};
use super::credit::cost;
use super::peer::Starved;
use super::record::{FETCH, Malformed};
use super::{Client, Engine, Path, PeerId, Record};
use crate::matching::Handle;

/// The state of a receiver that has had to refuse credit.
#[derive(Default)]
pub struct Shortage {
    /// The peers that have small messages waiting as an RTS, or being fetched.
    starved: VecDeque<PeerId>,
    /// Where the next recall starts, so that each peer has its turn.
    next_peer: usize,
    /// Credit that has been recalled since the last tick, and has not come back yet.
    awaited: usize,
    /// Whether every peer has been considered since the last tick.
    has_asked_all: bool,
}

impl<C: Client> Engine<C> {
    /// Whether a peer's starved send may still be finished with no receive of ours: its payload is
    /// being fetched, or would fit once all unspent credit has been recalled.
    pub fn may_yet_fetch(&self) -> bool {
        let room = match self.memory.is_short {
            true => self.budget.outstanding(),
            false => self.budget.limit().saturating_sub(self.budget.held()),
        };
        let would_fit = |&id: &PeerId| {
            let mut messages = self.peers[id.index()].starved.messages.iter();
            let oldest = messages.find_map(|&entry| self.starved_len(id, entry));
            oldest.is_some_and(|len| cost(len) <= room)
        };
        let is_fetching = |&id: &PeerId| self.peers[id.index()].is_fetching();
        (self.shortage.starved.iter()).any(|id| is_fetching(id) || would_fit(id))
    }

    #[cold]
    pub(super) fn top_up(&mut self, to: PeerId) {
        let account = &mut self.peers[to.index()].account;
        if let Some(bytes) = self.budget.offer_top_up(account)
            && self.make_room(to, bytes)
        {
            self.grant(to, bytes, false);
        }
    }

    pub(super) fn on_credit_request(&mut self, from: PeerId, needed: usize) {
        let account = &mut self.peers[from.index()].account;
        let bytes = match self.budget.offer_answer(account, needed) {
            Some(bytes) if self.make_room(from, bytes) => bytes,
            Some(bytes) if bytes > needed && self.make_room(from, needed) => needed,
            _ => 0,
        };
        self.grant(from, bytes, true);
        if self.budget.is_tight() {
            self.recall();
        }
    }

    fn grant(&mut self, to: PeerId, bytes: usize, is_answer: bool) {
        self.budget
            .grant(&mut self.peers[to.index()].account, bytes);
        let bytes = bytes as u64;
        self.notify(to, Record::Credit { bytes, is_answer });
    }

    pub(super) fn on_credit(&mut self, from: PeerId, bytes: usize, is_answer: bool) {
        let peer = self.peer(from);
        peer.credit.add(bytes, is_answer);
        if peer.envelopes.is_empty() {
            peer.credit.forget_refusal();
        } else {
            self.ready_peer(from);
        }
    }

    /// Asks quiet peers for a sixteenth of the limit. Asking all would connect a whole job.
    fn recall(&mut self) {
        if self.is_closing || self.shortage.awaited > 0 || self.shortage.has_asked_all {
            return;
        }
        for _ in 0..self.peers.len() {
            let at = (self.shortage.next_peer + 1) % self.peers.len();
            self.shortage.next_peer = at;
            let peer = &mut self.peers[at];
            let (account, messages) = (&mut peer.account, peer.traffic.received_messages);
            let is_quiet = std::mem::replace(&mut account.messages_seen, messages) == messages;
            if is_quiet && account.recalled == 0 && account.unspent() > 0 {
                account.recalled = account.unspent();
                self.shortage.awaited += account.recalled;
                self.notify(PeerId(at as u32), Record::CreditRecall);
                if self.shortage.awaited > self.budget.limit() / 16 {
                    return;
                }
            }
        }
        self.shortage.has_asked_all = true;
    }

    pub(super) fn on_credit_recall(&mut self, from: PeerId) {
        // Our `Close` gives everything back, and the peer then forgets our account.
        if self.is_closing {
            return;
        }
        let peer = self.peer(from);
        let bytes = match peer.envelopes.is_empty() {
            true => std::mem::take(&mut peer.credit.bytes) as u64,
            false => 0,
        };
        self.notify(from, Record::CreditReturn { bytes });
    }

    pub(super) fn on_credit_return(&mut self, from: PeerId, bytes: usize) -> Result<(), Malformed> {
        let account = &mut self.peers[from.index()].account;
        let recalled = std::mem::take(&mut account.recalled);
        self.shortage.awaited = self.shortage.awaited.saturating_sub(recalled);
        self.budget.refund(account, bytes)?;
        self.relieve_next();
        Ok(())
    }

    /// Lists an unexpected message, if it is an RTS only for lack of credit.
    pub(super) fn note_if_starved(&mut self, handle: Handle) {
        let Some((_, arrival)) = self.unexpected.get(handle) else {
            return;
        };
        if !arrival.is_starved() {
            return;
        }
        let (from, entry) = (arrival.peer, (handle, arrival.number as u32));
        let mut messages = std::mem::take(&mut self.peer(from).starved.messages);
        if messages.len() == messages.capacity() {
            messages.retain(|&entry| self.starved_len(from, entry).is_some());
            messages.reserve(messages.len() / 2);
        }
        messages.push_back(entry);
        let starved = &mut self.peer(from).starved;
        starved.messages = messages;
        if !std::mem::replace(&mut starved.is_listed, true) {
            self.shortage.starved.push_back(from);
        }
    }

    /// Lists them all afresh, after their handles have changed.
    pub(super) fn relist_starved(&mut self) {
        for id in &self.shortage.starved {
            self.peers[id.index()].starved.messages = VecDeque::new();
        }
        let entries = self.unexpected.entries();
        let starved = entries.filter(|(.., arrival)| arrival.is_starved());
        for handle in starved.map(|(handle, ..)| handle).collect::<Vec<_>>() {
            self.note_if_starved(handle);
        }
    }

    /// `None` if the message has since left the queue, or is no longer waiting for credit.
    fn starved_len(&self, from: PeerId, (handle, number): (Handle, u32)) -> Option<usize> {
        let (_, arrival) = self.unexpected.get(handle)?;
        let is_same = arrival.peer == from && arrival.number as u32 == number;
        (is_same && arrival.is_starved()).then_some(arrival.len)
    }

    /// For each tick: room may have come from receives, and a recalled peer may never answer.
    pub(super) fn relieve_all(&mut self) {
        (self.shortage.awaited, self.shortage.has_asked_all) = (0, false);
        for _ in 0..self.shortage.starved.len() {
            self.relieve_next();
        }
    }

    fn relieve_next(&mut self) {
        let Some(id) = self.shortage.starved.pop_front() else {
            return;
        };
        self.relieve(id);
        match self.peer(id).starved.messages.is_empty() && !self.peer(id).is_fetching() {
            true => self.peer(id).starved = Starved::default(),
            false => self.shortage.starved.push_back(id),
        }
    }

    /// Fetches a peer's oldest starved message, if there is room. Its arrival starts the next.
    pub(super) fn relieve(&mut self, from: PeerId) {
        while let Some(&entry) = self.peer(from).starved.messages.front()
            && !self.peer(from).is_fetching()
        {
            let len = self.starved_len(from, entry);
            if len.is_some_and(|len| !self.has_room_for(len)) {
                return self.recall();
            }
            self.peer(from).starved.messages.pop_front();
            match len {
                Some(_) if from == PeerId::SELF => self.buffer_local(entry.0),
                Some(len) => self.fetch(from, entry.0, len),
                None => {}
            }
        }
    }

    /// Whether a message for which no credit was granted can be buffered.
    pub(super) fn has_room_for(&mut self, len: usize) -> bool {
        cost(len) <= self.budget.free() && self.make_room(PeerId::SELF, cost(len))
    }

    fn fetch(&mut self, from: PeerId, handle: Handle, len: usize) {
        let Some(arrival) = self.unexpected.get_mut(handle) else {
            return;
        };
        let Some(send) = arrival.send.take() else {
            return;
        };
        arrival.body = Body::Arriving(Carrier::Fetch);
        self.expect_payload(from, Carrier::Fetch, Place::Unexpected(handle), len, &[]);
        let record = Record::Cts {
            send: send.get(),
            receive: FETCH,
            wanted: len as u64,
            path: Path::Stream,
        };
        self.notify(from, record);
    }
}

//! What should happen, worked out with plain lists, and the host that holds an engine to it.

use std::cell::RefCell;
use std::rc::Rc;

use tagmq::internals::engine::{Client, Envelope, Mode, Outcome};
use tagmq::internals::matching::{Key, Pattern};

use crate::buffers::{Outgoing, Room, payload};

pub type SharedLedger = Rc<RefCell<Ledger>>;

#[derive(Default)]
pub struct Ledger {
    pub messages: Vec<Message>,
    pub receives: Vec<Receive>,
    pub ranks: Vec<Rank>,
    pub notes: Vec<Vec<u8>>,
    /// Finished buffers stay allocated, so that a late use shows as wrong bytes.
    pub spent_sends: Vec<Outgoing>,
    pub spent_rooms: Vec<Room>,
}

#[derive(Clone, Debug, Default)]
pub struct Rank {
    pub posted: Vec<usize>,
    pub unexpected: Vec<usize>,
    pub life: Life,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Life {
    #[default]
    Open,
    Closing,
    Closed,
    Dead,
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub from: usize,
    pub to: usize,
    pub envelope: Envelope,
    pub mode: Mode,
    pub fate: Fate,
    pub is_cancel_asked: bool,
    pub outcome: Option<Outcome>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    Queued,
    /// Its envelope will not move unless its sender polls.
    Held,
    Travelling,
    Unexpected,
    Claimed,
    Matched,
    Withdrawn,
}

#[derive(Clone, Copy, Debug)]
pub struct Receive {
    pub rank: usize,
    pub pattern: Pattern,
    pub message: Option<usize>,
    pub is_cancelled: bool,
    pub outcome: Option<Outcome>,
}

impl Ledger {
    /// The message whose envelope must be the next to leave.
    pub fn next_to_leave(&self, from: usize, to: usize) -> usize {
        let is_next = |message: &Message| {
            (message.from, message.to) == (from, to)
                && message.fate == Fate::Queued
                && message.outcome.is_none()
        };
        let next = self.messages.iter().position(is_next);
        next.expect("an envelope left for no message")
    }

    pub fn arrive(&mut self, id: usize) {
        let Message { to, envelope, .. } = self.messages[id];
        let rank = &mut self.ranks[to];
        let accepts = |&receive: &usize| self.receives[receive].pattern.accepts(envelope.key);
        if let Some(at) = rank.posted.iter().position(accepts) {
            let receive = rank.posted.remove(at);
            self.join(receive, id);
        } else {
            rank.unexpected.push(id);
            self.messages[id].fate = Fate::Unexpected;
        }
    }

    pub fn add_receive(&mut self, rank: usize, pattern: Pattern) -> usize {
        self.receives.push(Receive {
            rank,
            pattern,
            message: None,
            is_cancelled: false,
            outcome: None,
        });
        self.receives.len() - 1
    }

    pub fn post(&mut self, receive: usize) {
        let Receive { rank, pattern, .. } = self.receives[receive];
        match self.find(rank, pattern) {
            Some(id) => {
                self.take(id, Fate::Matched);
                self.join(receive, id);
            }
            None => self.ranks[rank].posted.push(receive),
        }
    }

    pub fn join(&mut self, receive: usize, id: usize) {
        self.receives[receive].message = Some(id);
        self.messages[id].fate = Fate::Matched;
    }

    pub fn find(&self, rank: usize, pattern: Pattern) -> Option<usize> {
        let mut waiting = self.ranks[rank].unexpected.iter().copied();
        waiting.find(|&id| pattern.accepts(self.messages[id].envelope.key))
    }

    /// Does nothing unless the message is waiting.
    pub fn take(&mut self, id: usize, fate: Fate) {
        let message = &mut self.messages[id];
        if message.fate == Fate::Unexpected {
            message.fate = fate;
            self.ranks[message.to]
                .unexpected
                .retain(|&other| other != id);
        }
    }

    pub fn rekey(&mut self, rank: usize, pattern: Pattern, new_key: impl Fn(Key) -> Key) {
        while let Some(id) = self.find(rank, pattern) {
            let waiting = &mut self.ranks[rank].unexpected;
            waiting.retain(|&other| other != id);
            waiting.push(id);
            let key = &mut self.messages[id].envelope.key;
            *key = new_key(*key);
        }
    }

    fn end_send(&mut self, id: usize, outcome: Outcome) {
        let message = self.messages[id];
        assert_eq!(message.outcome, None, "ended twice: {message:?}");
        self.messages[id].outcome = Some(outcome);
        let lives = [message.from, message.to].map(|rank| self.ranks[rank].life);
        let (is_calm, has_death) = (lives == [Life::Open; 2], lives.contains(&Life::Dead));
        let is_taken = matches!(message.fate, Fate::Claimed | Fate::Matched);
        let is_right = match outcome {
            Outcome::Done if message.mode == Mode::Synchronous => message.fate == Fate::Matched,
            Outcome::Done if message.is_cancel_asked && is_calm => is_taken,
            Outcome::Done if message.fate == Fate::Held => !is_calm,
            Outcome::Done if message.fate == Fate::Withdrawn => has_death,
            Outcome::Done => message.fate != Fate::Queued,
            Outcome::Cancelled if !message.is_cancel_asked => false,
            Outcome::Cancelled if is_calm => matches!(message.fate, Fate::Queued | Fate::Withdrawn),
            Outcome::Cancelled => message.fate != Fate::Matched || has_death,
            Outcome::Failed => has_death || !is_calm && message.fate != Fate::Matched,
        };
        assert!(is_right, "{outcome:?} with ranks {lives:?}: {message:?}");
    }

    fn end_receive(&mut self, room: &Room, envelope: Envelope, outcome: Outcome) {
        let receive = self.receives[room.id];
        assert_eq!(receive.outcome, None, "ended twice: {receive:?}");
        self.receives[room.id].outcome = Some(outcome);
        assert_eq!(outcome == Outcome::Cancelled, receive.is_cancelled);
        let Some(id) = receive.message else {
            let has_left = self.ranks[receive.rank].life == Life::Closed;
            let is_right = receive.is_cancelled || has_left && outcome == Outcome::Failed;
            return assert!(is_right, "{outcome:?} with no message: {receive:?}");
        };
        let message = self.messages[id];
        assert_eq!(envelope, message.envelope, "out of order: {receive:?}");
        if outcome == Outcome::Failed {
            let lives = [message.from, message.to].map(|rank| self.ranks[rank].life);
            return assert!(lives.contains(&Life::Dead), "lost: {message:?}");
        }
        assert_ne!(message.outcome, Some(Outcome::Cancelled), "{message:?}");
        room.assert_holds(&payload(id, envelope.len));
    }
}

pub struct Witness(pub SharedLedger);

impl Client for Witness {
    type Send = Outgoing;
    type Receive = Room;

    fn sent(&mut self, mut send: Outgoing, outcome: Outcome) {
        let mut ledger = self.0.borrow_mut();
        ledger.end_send(send.id, outcome);
        send.spoil();
        ledger.spent_sends.push(send);
    }

    fn received(&mut self, mut room: Room, envelope: Envelope, outcome: Outcome) {
        let mut ledger = self.0.borrow_mut();
        ledger.end_receive(&room, envelope, outcome);
        room.wipe();
        ledger.spent_rooms.push(room);
    }

    fn note(&mut self, _: tagmq::internals::engine::PeerId, note: Vec<u8>) {
        self.0.borrow_mut().notes.push(note);
    }
}

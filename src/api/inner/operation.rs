//! What a domain keeps for each operation.

use std::ops::{Index, IndexMut};
use std::sync::Arc;
use std::task::Waker;

use super::buffer::{Buffer, Incoming, Length, Message};
use super::count::{Count, Place};
use super::wire::{Access, Opcode};
use crate::api::error::Error;
use crate::api::values::Peer;
use crate::matching::Handle;

/// An action is what an operation does.
#[derive(Clone, Copy, Debug)]
pub enum Action {
    Send {
        tag: u64,
    },
    Receive {
        tag: u64,
        mask: u64,
        length: Length,
    },
    Active {
        handler: u32,
    },
    Put(Access),
    Get(Access),
    /// The rest are the library's own, and have no request. `cost` is charged to the peer's lane.
    Answer {
        tag: u64,
        cost: usize,
    },
    Notice(Opcode),
    /// Takes in a waiting request, to serve it.
    Serve {
        cost: usize,
    },
    /// Takes in a waiting message, to be rid of it.
    Discard,
}

/// An operation goes down this list, and may skip any stage but the last.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The slot holds no operation.
    Vacant,
    New,
    Deferred(Place),
    Launched,
    /// A receive that waits for the rest of a message which a dropped receive had matched.
    Inheriting,
    /// A receive whose peer has gone. It ends once that peer's requests have been served.
    Held,
    /// With its place among the domain's operations, in the order that they ended.
    Over(u64),
}

/// An operation is one send, receive, put or get, from its start until its result is taken.
pub struct Operation {
    pub endpoint: u32,
    /// `None` for a receive from anyone, until it has its message.
    pub peer: Option<Peer>,
    pub action: Action,
    pub counter: Option<Arc<Count>>,
    pub stage: Stage,
    /// Empty while the engine has it.
    pub buffer: Buffer,
    /// The bytes to send, or those that a receive has stored.
    pub len: usize,
    /// What a receive has got, whole or truncated.
    pub message: Option<Message>,
    pub error: Option<Box<Error>>,
    /// The error that it ends with if the engine lets it be cancelled.
    pub withdrawal: Option<Box<Error>>,
    pub waker: Option<Waker>,
    /// What the last receive in this slot came back in.
    pub spare: Option<Box<Incoming>>,
    pub send: Option<Handle>,
    pub receive: Option<Handle>,
    /// How many of those two the engine has yet to give back.
    pub halves: u8,
    /// Whether no request refers to it.
    pub is_detached: bool,
    /// Whether a handler started it.
    pub is_apart: bool,
    /// Whether the program has been told that it is over.
    pub is_reported: bool,
}

/// The table of operations fills and empties its slots in place, since moving a whole one would
/// cost as much as a short message does.
#[derive(Default)]
pub struct Operations {
    slots: Vec<Operation>,
    vacant: Vec<usize>,
}

impl Operations {
    /// Starts one with no buffer.
    #[inline(always)]
    pub fn add(&mut self, endpoint: u32, peer: Option<Peer>, action: Action) -> usize {
        let id = self.vacant.pop().unwrap_or_else(|| self.grow());
        let slot = &mut self.slots[id];
        (slot.endpoint, slot.peer, slot.action) = (endpoint, peer, action);
        (slot.stage, slot.len, slot.halves, slot.message) = (Stage::New, 0, 0, None);
        (slot.send, slot.receive) = (None, None);
        (slot.is_detached, slot.is_apart, slot.is_reported) = (false, false, false);
        id
    }

    #[cold]
    fn grow(&mut self) -> usize {
        self.slots.push(Operation {
            endpoint: 0,
            peer: None,
            action: Action::Discard,
            counter: None,
            stage: Stage::Vacant,
            buffer: Buffer::Whole(Vec::new()),
            len: 0,
            message: None,
            error: None,
            withdrawal: None,
            waker: None,
            spare: None,
            send: None,
            receive: None,
            halves: 0,
            is_detached: false,
            is_apart: false,
            is_reported: false,
        });
        self.slots.len() - 1
    }

    /// Frees the slot of one that is over, and so has no counter or waker left.
    #[inline(always)]
    pub fn remove(&mut self, id: usize) -> (Buffer, Option<Box<Error>>) {
        let slot = self.vacate(id);
        slot.withdrawal = None;
        (slot.buffer.take(), slot.error.take())
    }

    /// The same for one that holds nothing.
    #[inline(always)]
    pub fn vacate(&mut self, id: usize) -> &mut Operation {
        self.vacant.push(id);
        let slot = &mut self.slots[id];
        slot.stage = Stage::Vacant;
        slot
    }

    /// Gives back the memory of a burst, once it is over.
    pub fn shrink(&mut self) {
        const LARGE: usize = 1 << 12;
        let is_vacant = |slot: &Operation| slot.stage == Stage::Vacant;
        if self.vacant.len() > LARGE && self.slots.last().is_some_and(is_vacant) {
            let len = self.slots.len()
                - self
                    .slots
                    .iter()
                    .rev()
                    .take_while(|it| is_vacant(it))
                    .count();
            self.slots.truncate(len);
            self.slots.shrink_to_fit();
            self.vacant.retain(|&id| id < len);
            self.vacant.shrink_to_fit();
        }
    }

    /// The operations that `is_meant` picks from those that are not over.
    pub fn unfinished(&self, is_meant: impl Fn(&Operation) -> bool) -> Vec<usize> {
        let is_unfinished = |it: &Operation| !matches!(it.stage, Stage::Vacant | Stage::Over(_));
        let all = self.slots.iter().enumerate();
        let meant = all.filter(|(_, operation)| is_unfinished(operation) && is_meant(operation));
        meant.map(|(id, _)| id).collect()
    }
}

impl Index<usize> for Operations {
    type Output = Operation;

    #[inline(always)]
    fn index(&self, id: usize) -> &Operation {
        &self.slots[id]
    }
}

impl IndexMut<usize> for Operations {
    #[inline(always)]
    fn index_mut(&mut self, id: usize) -> &mut Operation {
        &mut self.slots[id]
    }
}

impl Operation {
    /// What to give the engine, to receive into `room`.
    #[inline(always)]
    pub fn incoming(&mut self, id: usize, room: Vec<u8>) -> Box<Incoming> {
        let mut incoming = self.spare.take().unwrap_or_default();
        (incoming.room, incoming.operation, incoming.message) = (room, id, None);
        incoming.source = self.peer.map(|peer| peer.name.worker);
        incoming.length = match self.action {
            Action::Receive { length, .. } => length,
            _ => Length::Given,
        };
        self.halves += 1;
        incoming
    }

    /// Takes back what the engine had, and returns its room.
    #[inline(always)]
    pub fn reclaim(&mut self, mut incoming: Box<Incoming>) -> Vec<u8> {
        let room = std::mem::take(&mut incoming.room);
        self.spare = Some(incoming);
        room
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Over(_))
    }

    pub fn is_deferred(&self) -> bool {
        matches!(self.stage, Stage::Deferred(_))
    }

    #[inline]
    pub fn is_receive(&self) -> bool {
        matches!(self.action, Action::Receive { .. })
    }

    pub fn is_access(&self) -> bool {
        matches!(self.action, Action::Put(_) | Action::Get(_))
    }

    /// Whether it is a message of the program's, which a peer may leave unmatched for ever.
    pub fn is_message(&self) -> bool {
        matches!(self.action, Action::Send { .. } | Action::Active { .. })
    }
}

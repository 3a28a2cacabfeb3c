//! What a domain keeps for each operation.

use std::sync::Arc;
use std::task::Waker;

use super::buffer::{Buffer, Message};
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
        is_elastic: bool,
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
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stage {
    New,
    Deferred(Box<Place>),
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

impl Operation {
    #[inline]
    pub fn new(endpoint: u32, peer: Option<Peer>, action: Action, buffer: Buffer) -> Self {
        Self {
            endpoint,
            peer,
            action,
            counter: None,
            stage: Stage::New,
            len: buffer.len(),
            buffer,
            message: None,
            error: None,
            withdrawal: None,
            waker: None,
            send: None,
            receive: None,
            halves: 0,
            is_detached: false,
            is_apart: false,
            is_reported: false,
        }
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

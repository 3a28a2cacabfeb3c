//! What a domain keeps for each operation.

use std::sync::Arc;

use super::buffer::Buffer;
use super::count::{Count, Place};
use super::wire::Access;
use crate::api::error::Error;
use crate::api::values::Peer;
use crate::matching::{Handle, Key};

#[derive(Clone, Copy, Debug)]
pub enum Action {
    Send {
        tag: u64,
    },
    Receive {
        tag: u64,
        mask: u64,
    },
    Active {
        handler: u32,
    },
    Put(Access),
    Get(Access),
    /// The rest are the library's own, and have no request.
    Answer {
        tag: u64,
    },
    EndpointDropped,
    /// Takes in the waiting message with this key, to serve it.
    Serve(Key),
    /// Takes it in, to be rid of it.
    Discard(Key),
}

pub struct Operation {
    pub endpoint: u32,
    /// `None` for a receive from anyone, until it has matched.
    pub peer: Option<Peer>,
    pub action: Action,
    pub counter: Option<Arc<Count>>,
    /// Set while it is deferred.
    pub place: Option<Place>,
    pub is_over: bool,
    /// Empty while the engine has it.
    pub buffer: Buffer,
    pub tag: u64,
    pub len: usize,
    pub error: Option<Error>,
    /// The error that it ends with if the engine lets it be cancelled.
    pub withdrawal: Option<Error>,
    pub send: Option<Handle>,
    pub receive: Option<Handle>,
    /// How many of those two the engine has yet to give back.
    pub halves: u8,
    pub is_detached: bool,
}

impl Operation {
    pub fn new(endpoint: u32, peer: Option<Peer>, action: Action, buffer: Buffer) -> Self {
        Self {
            endpoint,
            peer,
            action,
            counter: None,
            place: None,
            is_over: false,
            tag: 0,
            len: buffer.len(),
            buffer,
            error: None,
            withdrawal: None,
            send: None,
            receive: None,
            halves: 0,
            is_detached: false,
        }
    }
}

//! What checked ranks tell each other, in the engine's notes.

use serde::{Deserialize, Serialize};

use super::catalog::{Amount, Definition, Id};
use super::collectives::{Common, Share};

/// The first byte, which no other kind of note has.
const MARK: u8 = 0xFF;

/// A note is one of the things that a checked rank says.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Note {
    Define(Id, Box<Definition>),
    /// Of the message that will have this place among those from the sender.
    Label(u64, Label),
    /// A send was withdrawn from the sender's queue, so the labels so far may have wrong numbers.
    Renumbered,
    /// For the next member, with its place among such notes on its communicator.
    Common(u64, Common),
    /// For the member that gets this part of a collective's data, with its place likewise.
    Share(u64, Share),
    /// A finding, for rank 0 to print unless it has already.
    Tell(Id, String),
    Told(Id),
    /// The sender is finalizing, and has no more for rank 0 to print.
    Done,
}

/// A label describes a message of the program's.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Label {
    pub call: Id,
    pub amount: Amount,
    pub context: u32,
    pub tag: i32,
    pub is_ready: bool,
}

impl Note {
    pub fn is_one(bytes: &[u8]) -> bool {
        bytes.first() == Some(&MARK)
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(64);
        bytes.push(MARK);
        postcard::to_extend(self, bytes).expect("a vector has room")
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(&[MARK])?).ok()
    }
}

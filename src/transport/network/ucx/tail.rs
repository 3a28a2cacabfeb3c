//! Tells when the kernel really has what UCX calls sent.
//!
//! If a socket takes only part of a message, UCX completes the send and keeps the rest until its
//! next poll. It starts no other message meanwhile, so once a later one is complete, the first
//! is safe. We send an empty one for that purpose, unless the socket must have had room.

use super::request::{Failure, Started, outcome};
use super::worker::Endpoint;
use crate::engine::TransferId;

/// Any socket has room for this many bytes, and UCX reads them in one go.
const SHORT: u64 = 32 << 10;

/// What the peer may not have read yet.
#[derive(Default)]
pub struct Tail {
    /// Bytes of records and transfers given to UCX.
    pub sent: u64,
    /// How many of them the peer has said that it has.
    pub confirmed: u64,
    /// Complete according to UCX.
    pub unproven: Sends,
    proof: Option<(Started, Sends)>,
}

#[derive(Default)]
pub struct Sends {
    pub records: usize,
    pub transfers: Vec<TransferId>,
}

impl Sends {
    fn is_empty(&self) -> bool {
        self.records == 0 && self.transfers.is_empty()
    }

    fn append(&mut self, mut others: Self) {
        self.records += others.records;
        self.transfers.append(&mut others.transfers);
    }
}

impl Tail {
    pub fn is_short(&self) -> bool {
        self.sent.saturating_sub(self.confirmed) <= SHORT
    }

    pub fn is_waiting(&self) -> bool {
        self.proof.is_some() || !self.unproven.is_empty()
    }

    /// The sends that have become safe.
    pub fn prove(&mut self, endpoint: &Endpoint) -> Result<Sends, Failure> {
        if self.proof.is_none() && !self.unproven.is_empty() {
            let sends = std::mem::take(&mut self.unproven);
            self.proof = Some((endpoint.send_nothing(), sends));
        }
        let ended = self.proof.as_ref().and_then(|(proof, _)| outcome(proof));
        let proven = ended.transpose()?.and_then(|()| self.proof.take());
        Ok(proven.map(|(_, sends)| sends).unwrap_or_default())
    }

    /// Stops waiting, and returns all that was.
    pub fn take(&mut self) -> Sends {
        let mut sends = std::mem::take(&mut self.unproven);
        if let Some((_, others)) = self.proof.take() {
            sends.append(others);
        }
        sends
    }
}

//! Turns the messages that land in our posted receives into records and credit.

use std::collections::HashMap;

use super::envelope::{self, Bare, Envelope};
use super::link::Links;
use super::window::{self, Tally};
use crate::engine::{Flow, Listener, PeerId};
use crate::transport::WorkerId;
use crate::transport::network::{Frame, Intake};

pub struct Arrivals {
    /// What was received from peers before they were connected.
    pub strangers: HashMap<WorkerId, Tally>,
    pub intake: Intake,
    /// A peer that is now owed credit, and the count to tell it.
    pub owed: Option<(PeerId, u32)>,
    window: u32,
}

impl Arrivals {
    pub fn new(window: u32) -> Self {
        Self {
            strangers: HashMap::new(),
            intake: Intake::default(),
            owed: None,
            window,
        }
    }

    /// `slot` is the size by which credit is counted.
    #[inline(always)]
    pub fn accept(
        &mut self,
        links: &mut Links,
        (tag, bytes): (u64, &[u8]),
        slot: usize,
        listener: &mut dyn Listener,
    ) -> Flow {
        let cost = window::cost(bytes.len(), slot);
        if let Some(bare) = Bare::of(tag)
            && let peer = PeerId(bare.alias)
            && let Some(link) = links.live(peer)
            && let sequence = envelope::widen(bare.low_sequence, link.tally.records)
            && self.intake.admit_next(link.sender, sequence)
        {
            self.count(peer, &mut link.tally, cost);
            return listener.plain_record(peer, bare.first, bare.second, bytes);
        }
        let flow = self.accept_any(links, tag, bytes, cost, listener);
        flow.unwrap_or_else(|| {
            tracing::debug!(tag, "dropped a message from no live peer");
            Flow::Continue
        })
    }

    /// `None` if the message is malformed, or its sender lost.
    #[inline(never)]
    fn accept_any(
        &mut self,
        links: &mut Links,
        tag: u64,
        bytes: &[u8],
        cost: u32,
        listener: &mut dyn Listener,
    ) -> Option<Flow> {
        let (peer, sequence, header, payload) = match Envelope::open(tag, bytes)? {
            Envelope::Bare(bare) => {
                let peer = PeerId(bare.alias);
                let arrived = links.live(peer)?.tally.records;
                let sequence = envelope::widen(bare.low_sequence, arrived);
                (peer, sequence, bare.header(), bytes)
            }
            Envelope::Brief {
                alias,
                sequence,
                header,
                payload,
            } => (PeerId(alias), sequence, header, payload),
            Envelope::Full(frame, payload) => match self.intake.peer(frame.sender) {
                Some(peer) => (peer, frame.sequence, frame.header, payload),
                None => {
                    let tally = self.strangers.entry(frame.sender).or_default();
                    tally.consume(cost);
                    return Some(self.intake.accept(frame, payload, listener));
                }
            },
            Envelope::Credit(credit) => {
                let link = links.live(self.intake.peer(credit.giver)?)?;
                link.alias = credit.alias;
                link.allowance.renew(credit.consumed);
                return Some(Flow::Continue);
            }
        };
        let link = links.live(peer)?;
        self.count(peer, &mut link.tally, cost);
        if self.intake.admit_next(link.sender, sequence) {
            return Some(listener.record(peer, header, payload));
        }
        let frame = Frame {
            sender: link.worker,
            sequence,
            header,
        };
        Some(self.intake.accept(frame, payload, listener))
    }

    #[inline(always)]
    fn count(&mut self, peer: PeerId, tally: &mut Tally, cost: u32) {
        tally.consume(cost);
        if let Some(consumed) = tally.due(self.window) {
            self.owed = Some((peer, consumed));
        }
    }
}

//! Counters, and views of the queues for reports.

use std::collections::HashSet;

use super::credit::Inquiry;
use super::send::Stage;
use super::{Client, Engine, Envelope, Mode, PeerId, Sink};
use crate::matching::{Handle, Pattern};

/// The counts of messages to and from one peer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    pub eager_messages: u64,
    pub eager_bytes: u64,
    pub received_messages: u64,
    pub received_bytes: u64,
    pub rendezvous_messages: u64,
    pub rendezvous_bytes: u64,
}

/// The depths of the queues, and the engine's running totals.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counters {
    pub posted_depth: usize,
    pub posted_peak: usize,
    pub unexpected_depth: usize,
    pub unexpected_peak: usize,
    /// Unmatched payload.
    pub held_bytes: usize,
    pub held_peak: usize,
    /// Times that a send had to ask for credit.
    pub credit_stalls: usize,
    /// Records of payload that left from a queue.
    pub fragments_sent: usize,
}

/// A send or a matched receive that is not over.
#[derive(Clone, Copy, Debug)]
pub struct Unfinished {
    pub peer: PeerId,
    pub envelope: Envelope,
    pub waiting: Waiting,
}

/// What an unfinished request waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiting {
    /// For the peer to poll.
    Peer,
    /// For a matching receive.
    Match,
    /// The same, although it is small, because the peer's `unexpected_limit` is spent.
    MatchForLackOfCredit,
}

/// A message that no receive has taken.
#[derive(Clone, Copy, Debug)]
pub struct Unmatched {
    pub peer: PeerId,
    pub envelope: Envelope,
}

impl Traffic {
    pub fn add(&mut self, other: &Self) {
        self.eager_messages += other.eager_messages;
        self.received_messages += other.received_messages;
        self.rendezvous_messages += other.rendezvous_messages;
        self.eager_bytes = self.eager_bytes.wrapping_add(other.eager_bytes);
        self.received_bytes = self.received_bytes.wrapping_add(other.received_bytes);
        self.rendezvous_bytes = self.rendezvous_bytes.wrapping_add(other.rendezvous_bytes);
    }

    #[inline]
    pub fn sent_messages(&self) -> u64 {
        self.eager_messages + self.rendezvous_messages
    }

    #[inline]
    pub(super) fn count_eager(&mut self, len: usize) {
        self.eager_messages += 1;
        self.eager_bytes = self.eager_bytes.wrapping_add(len as u64);
    }

    pub(super) fn count_rendezvous(&mut self, len: usize) {
        self.rendezvous_messages += 1;
        self.rendezvous_bytes = self.rendezvous_bytes.wrapping_add(len as u64);
    }

    #[inline]
    pub(super) fn count_received(&mut self, len: usize) {
        self.received_messages += 1;
        self.received_bytes = self.received_bytes.wrapping_add(len as u64);
    }
}

impl<C: Client> Engine<C> {
    pub fn traffic(&self, peer: PeerId) -> Traffic {
        self.peers[peer.index()].traffic
    }

    pub fn counters(&self) -> Counters {
        Counters {
            posted_depth: self.posted.len(),
            unexpected_depth: self.unexpected.len(),
            ..self.counters
        }
    }

    /// Whether any send or matched receive is not over.
    #[inline]
    pub fn has_unfinished(&self) -> bool {
        !self.sends.is_empty() || !self.receives.is_empty()
    }

    /// Changes whenever a request starts, moves or ends, or a message arrives.
    pub fn fingerprint(&self) -> u64 {
        let traffic = self.peers.iter().map(|peer| &peer.traffic);
        let messages = traffic.map(|traffic| traffic.sent_messages() + traffic.received_messages);
        let landed = self
            .receives
            .iter()
            .map(|(_, receive)| receive.offset as u64);
        let left = self.sends.iter().map(|(_, send)| match send.stage {
            Stage::Leaving { offset } | Stage::Streaming { offset, .. } => offset as u64,
            _ => 0,
        });
        let depths = [self.posted.len(), self.unexpected.len()].map(|depth| depth as u64);
        let parts = messages.chain(landed).chain(left).chain(depths);
        parts.fold(0, |sum: u64, part| {
            (sum.rotate_left(7) ^ part).wrapping_add(1)
        })
    }

    /// Oldest first.
    pub fn posted_receives(&self) -> Vec<(Pattern, &C::Receive)> {
        let entries = self.posted.entries().into_iter();
        entries
            .map(|(_, pattern, request)| (pattern, request))
            .collect()
    }

    pub fn posted_receive(&self, handle: Handle) -> Option<&C::Receive> {
        self.posted.get(handle)
    }

    /// The peers that unmatched receives name, each once.
    pub fn posted_sources(&self) -> HashSet<PeerId> {
        self.posted.values().filter_map(Sink::source).collect()
    }

    pub fn unfinished_sends(&self) -> impl Iterator<Item = (Unfinished, &C::Send)> {
        self.sends.iter().filter_map(|(_, send)| {
            let peer = &self.peers[send.peer.index()];
            let is_small = send.mode == Mode::Standard && send.len <= peer.limits.eager;
            let waiting = match send.stage {
                Stage::AwaitingMatch { .. } if is_small => Waiting::MatchForLackOfCredit,
                Stage::Queued if peer.credit.inquiry == Inquiry::Refused => {
                    Waiting::MatchForLackOfCredit
                }
                Stage::AwaitingMatch { .. } | Stage::Local(_) => Waiting::Match,
                _ => Waiting::Peer,
            };
            let envelope = Envelope {
                key: send.key,
                len: send.len,
            };
            Some((
                Unfinished {
                    peer: send.peer,
                    envelope,
                    waiting,
                },
                send.request.as_ref()?,
            ))
        })
    }

    pub fn unfinished_receives(&self) -> impl Iterator<Item = Unfinished> {
        self.receives.iter().map(|(_, receive)| Unfinished {
            peer: receive.peer,
            envelope: receive.envelope,
            waiting: Waiting::Peer,
        })
    }

    /// The receives that have matched and are not over.
    pub fn matched_receives(&self) -> impl Iterator<Item = &C::Receive> {
        self.receives.iter().map(|(_, receive)| &receive.request)
    }

    /// Oldest first, then those that a matched probe has taken.
    pub fn unmatched_messages(&self) -> impl Iterator<Item = Unmatched> {
        let unexpected = self
            .unexpected
            .entries()
            .map(|(_, key, arrival)| (key, arrival));
        let claimed = self
            .claimed
            .iter()
            .map(|(_, (key, arrival))| (*key, arrival));
        unexpected.chain(claimed).map(|(key, arrival)| Unmatched {
            peer: arrival.peer,
            envelope: Envelope {
                key,
                len: arrival.len,
            },
        })
    }
}

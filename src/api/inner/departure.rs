//! What follows when an endpoint or a domain goes, here or at a peer.

use std::collections::{HashMap, HashSet};
use std::io::Write;

use super::Effort;
use super::operation::{Action, Operation};
use super::service::Handler;
use super::state::State;
use super::wire::{self, Channel, Name};
use crate::api::{Closing, Error, Peer};
use crate::endpoint::counters;
use crate::engine::{Loss, PeerId};
use crate::matching::Key;
use crate::transport::Kind;

#[derive(Default)]
pub struct Departures {
    domains: HashMap<PeerId, Error>,
    endpoints: HashSet<Name>,
    /// The domains that the last look for strays told of a dropped endpoint of ours.
    told: HashSet<(PeerId, u32)>,
}

impl State {
    /// Why nothing more can come from this peer, if that is so.
    #[inline]
    pub fn departure_of(&self, name: Name) -> Option<Error> {
        if !self.worker.engine.is_open(name.worker) {
            let known = self.departures.domains.get(&name.worker);
            return Some(known.cloned().unwrap_or(Error::PeerClosed));
        }
        let is_dropped = self.departures.endpoints.contains(&name);
        is_dropped.then_some(Error::PeerClosed)
    }

    /// Why the engine failed an operation with this peer.
    pub fn cause_of_failure(&self, peer: Option<Peer>) -> Error {
        match peer.map(|peer| self.departure_of(peer.name)) {
            _ if self.is_closed => Error::Closed,
            Some(Some(error)) => error,
            _ => Error::PeerFailed {
                cause: "a transfer broke off; check that the peer is running".into(),
            },
        }
    }

    pub fn notice_losses(&mut self) {
        for (worker, loss) in self.worker.engine.take_losses() {
            let error = match loss {
                Loss::Closed => Error::PeerClosed,
                Loss::Failed(cause) => Error::PeerFailed { cause },
            };
            self.notice_domain_gone(worker, error);
        }
    }

    fn notice_domain_gone(&mut self, worker: PeerId, error: Error) {
        self.withdraw_all(&error, |operation| {
            let is_answer = matches!(operation.action, Action::Answer { .. });
            is_launched_with(operation, |name| name.worker == worker) && !is_answer
        });
        self.departures.domains.insert(worker, error);
    }

    /// Its domain still answers puts and gets, so they are left to that.
    pub fn notice_dropped(&mut self, dropped: Name) {
        self.departures.endpoints.insert(dropped);
        self.withdraw_all(&Error::PeerClosed, |operation| {
            use Action::{Active, Receive, Send};
            matches!(
                operation.action,
                Send { .. } | Receive { .. } | Active { .. }
            ) && is_launched_with(operation, |name| name == dropped)
        });
    }

    fn withdraw_all(&mut self, error: &Error, is_meant: impl Fn(&Operation) -> bool) {
        for id in self.unfinished(is_meant) {
            self.withdraw(id, error.clone());
        }
    }

    fn unfinished(&self, is_meant: impl Fn(&Operation) -> bool) -> Vec<usize> {
        let all = self.operations.iter();
        let meant = all.filter(|(_, operation)| !operation.is_over && is_meant(operation));
        meant.map(|(id, _)| id).collect()
    }

    /// Returns its handlers.
    pub fn remove_endpoint(&mut self, endpoint: u32) -> Option<HashMap<u32, Handler>> {
        self.endpoints.remove(&endpoint);
        (self.service.areas).retain(|_, area| area.endpoint != endpoint);
        self.withdraw_all(&Error::Closed, |operation| {
            let is_receive = matches!(operation.action, Action::Receive { .. });
            operation.endpoint == endpoint && (is_receive || operation.place.is_some())
        });
        let worker = PeerId::SELF;
        self.notice_dropped(Name { worker, endpoint });
        // A domain with no traffic may never connect to us. It is told if it does send.
        for worker in self.worker.engine.remote_peers() {
            let traffic = self.worker.engine.traffic(worker);
            if traffic.sent_messages() + traffic.received_messages > 0 {
                self.say_farewell(endpoint, worker);
            }
        }
        self.handlers.remove(&endpoint)
    }

    fn say_farewell(&mut self, from: u32, worker: PeerId) {
        let to = Name {
            worker,
            endpoint: 0,
        };
        self.submit_own(from, to, Action::Farewell, Vec::new());
    }

    /// Whether messages may be waiting for an endpoint that has been dropped.
    pub fn may_have_strays(&self) -> bool {
        self.endpoints.len() < self.endpoints_made as usize
            && self.worker.engine.counters().unexpected_depth > 0
    }

    /// Their senders are told first, which lets them withdraw what they can as failed. The next
    /// look discards the rest.
    pub fn turn_away_strays(&mut self) {
        let told_before = std::mem::take(&mut self.departures.told);
        if !self.may_have_strays() {
            return;
        }
        let is_stray = |key: &Key| {
            Channel::of(*key) != Channel::Service && !self.endpoints.contains(&wire::receiver(*key))
        };
        let waiting = self.worker.engine.unmatched_messages();
        let keys = waiting.map(|message| message.envelope.key);
        for key in keys.filter(is_stray).collect::<Vec<_>>() {
            let (from, to) = (wire::sender(key), wire::receiver(key));
            if from.worker == PeerId::SELF || told_before.contains(&(from.worker, to)) {
                self.submit_own(to, from, Action::Discard(key), Vec::new());
            } else if self.departures.told.insert((from.worker, to)) {
                self.say_farewell(to, from.worker);
            }
        }
    }

    pub fn close(&mut self) -> Closing {
        self.turn(Effort::Full);
        // A full ring must not hold up the close for these, as a local peer sees us go anyway.
        let is_local = |name: Name| self.worker.transport_to(name.worker) == Some(Kind::Shm);
        for id in self.unfinished(|operation| {
            matches!(operation.action, Action::Farewell) && is_launched_with(operation, is_local)
        }) {
            self.withdraw(id, Error::Closed);
        }
        self.is_closed = true;
        let closing = self.worker.close(|worker, peers| {
            let mut hosts: Vec<_> = peers.iter().map(|&peer| worker.host_of(peer)).collect();
            hosts.sort_unstable();
            hosts.dedup();
            say(&format!(
                "closing a domain has waited a minute for {} of its peers, on {}, to take its \
                 messages, and goes on waiting; check for a missing receive, or limit the wait \
                 with close_timeout",
                peers.len(),
                hosts.join(", "),
            ));
        });
        self.worker.engine.take_losses();
        self.settle();
        // These are deferred, or have buffers that a transport never let go of.
        for id in self.unfinished(|_| true) {
            self.fail(id, Error::Closed);
        }
        (self.service, self.seat) = Default::default();
        if self.worker.settings().stats {
            self.print_stats();
        }
        if closing.is_graceful() {
            return Closing::Graceful;
        }
        tracing::warn!("the close was forced; raise close_timeout if a peer is only slow");
        Closing::Forced
    }

    fn print_stats(&self) {
        let mut lines = String::new();
        for counter in counters() {
            let value = counter.read(&self.worker);
            if value > 0 || !counter.is_traffic() {
                lines += &format!("stats: {} {value}\n", counter.name);
            }
        }
        say(&lines);
    }
}

/// For what a user must see even without a `tracing` subscriber. It is one write, so that
/// processes do not interleave.
pub fn say(text: &str) {
    let process = std::process::id();
    let line = |line| format!("tagmq: process {process}: {line}\n");
    let _ = std::io::stderr().write_all(text.lines().map(line).collect::<String>().as_bytes());
}

/// A deferred operation learns of its peer's going when it starts.
fn is_launched_with(operation: &Operation, is_meant: impl Fn(Name) -> bool) -> bool {
    operation.place.is_none() && operation.peer.is_some_and(|peer| is_meant(peer.name))
}

//! What follows when an endpoint or a domain goes, here or at a peer.

use std::collections::HashMap;

use super::operation::{Action, Operation};
use super::service::Handler;
use super::state::State;
use super::wire::{self, Class};
use crate::api::error::Error;
use crate::api::values::EndpointId;
use crate::engine::{Loss, PeerId};
use crate::matching::Key;

impl State {
    pub fn notice_losses(&mut self) {
        for (worker, loss) in self.worker.engine.take_losses() {
            let error = match loss {
                Loss::Closed => Error::PeerClosed,
                Loss::Failed(cause) => Error::PeerFailed { cause },
            };
            self.notice_domain_gone(worker, error);
        }
    }

    /// The engine does not know which peer a receive names, so it cannot have a network probe it.
    pub fn watch_named_peers(&mut self) {
        if self.worker.address().networks.is_empty() {
            return;
        }
        for (_, operation) in self.operations.iter().filter(|(_, it)| !it.is_over) {
            if let Some(peer) = operation.peer {
                self.worker.watch(peer.name.worker);
            }
        }
    }

    fn notice_domain_gone(&mut self, worker: PeerId, error: Error) {
        self.withdraw_all(&error, |operation| {
            let is_answer = matches!(operation.action, Action::Answer { .. });
            is_launched_with(operation, |name| name.worker == worker) && !is_answer
        });
        self.departures.domains.insert(worker, error);
        self.departures.order.push(worker);
    }

    /// Ends what waits for a dropped endpoint, except puts and gets, which its domain still answers.
    pub fn notice_dropped(&mut self, dropped: EndpointId) {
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

    pub fn unfinished(&self, is_meant: impl Fn(&Operation) -> bool) -> Vec<usize> {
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
        self.notice_dropped(EndpointId { worker, endpoint });
        // A domain with no traffic may never connect to us. It is told if it does send.
        for worker in self.worker.engine.remote_peers() {
            let traffic = self.worker.engine.traffic(worker);
            if traffic.sent_messages() + traffic.received_messages > 0 {
                self.report_dropped(endpoint, worker);
            }
        }
        self.handlers.remove(&endpoint)
    }

    fn report_dropped(&mut self, from: u32, worker: PeerId) {
        let to = EndpointId {
            worker,
            endpoint: 0,
        };
        self.submit_own(from, to, Action::EndpointDropped, Vec::new());
    }

    /// Whether messages may be waiting for an endpoint that has been dropped.
    pub fn may_have_orphans(&self) -> bool {
        self.endpoints.len() < self.endpoints_made as usize
            && self.worker.engine.counters().unexpected_depth > 0
    }

    /// Gets rid of messages for dropped endpoints, in two ticks. The first tells each sender, so
    /// that it can withdraw its unfinished sends and report them as failed. The second discards
    /// what is left.
    pub fn discard_orphans(&mut self) {
        let told_before = std::mem::take(&mut self.departures.told);
        if !self.may_have_orphans() {
            return;
        }
        let is_orphan = |key: &Key| {
            Class::of(*key) != Class::Service && !self.endpoints.contains(&wire::receiver(*key))
        };
        let waiting = self.worker.engine.unmatched_messages();
        let keys = waiting.map(|message| message.envelope.key);
        for key in keys.filter(is_orphan).collect::<Vec<_>>() {
            let (from, to) = (wire::sender(key), wire::receiver(key));
            if from.worker == PeerId::SELF || told_before.contains(&(from.worker, to)) {
                self.submit_own(to, from, Action::Discard(key), Vec::new());
            } else if self.departures.told.insert((from.worker, to)) {
                self.report_dropped(to, from.worker);
            }
        }
    }
}

/// A deferred operation learns of its peer's going when it starts.
pub fn is_launched_with(operation: &Operation, is_meant: impl Fn(EndpointId) -> bool) -> bool {
    operation.place.is_none() && operation.peer.is_some_and(|peer| is_meant(peer.name))
}

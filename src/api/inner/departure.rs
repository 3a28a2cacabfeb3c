//! What follows when an endpoint or a domain comes or goes, here or at a peer.

use std::collections::HashSet;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::operation::{Action, Operation, Stage};
use super::service::{Handlers, Lane};
use super::state::State;
use super::wire::{self, Class, LAST_PEER, Opcode};
use crate::api::error::Error;
use crate::api::values::{EndpointId, Peer};
use crate::engine::{Loss, PeerId};
use crate::matching::Key;
use crate::worker::WorkerAddress;

/// At least this many departed domains are remembered, with why they went.
const REMEMBERED: usize = 128;

/// A dropped domain's sends are refused once we have polled for this long and matched none.
pub const TIME_TO_MATCH: Duration = Duration::from_secs(5);

impl State {
    pub fn connect(&mut self, address: WorkerAddress, endpoint: u32) -> Result<Peer, Error> {
        self.admit(None)?;
        self.forget_departed();
        let next = self.worker.engine().next_peer();
        if next.0 > LAST_PEER {
            return Err(Error::Exhausted);
        }
        // No peer is a sibling: each domain closes in its own time.
        let connected = self.worker.connect(&[address], |_| false);
        let worker = connected.map_err(|error| Error::unreachable(error.fault))?[0];
        // It may hold the address of an endpoint that has gone already.
        let dropped = wire::encode_dropped(self.departures.dropped(PeerId::SELF));
        if worker == next && !dropped.is_empty() {
            self.worker.send_note(worker, dropped);
            self.worker.flush_notes();
        }
        Ok(self.peer(EndpointId { worker, endpoint }))
    }

    /// Forgets the older half of the departed domains, once there are many.
    fn forget_departed(&mut self) {
        let (departures, service) = (&mut self.departures, &mut self.service);
        if departures.order.len() < departures.kept + 2 * REMEMBERED {
            return;
        }
        let returned = self.returned.iter();
        let mut in_use = HashSet::<_>::from_iter(
            returned.map(|it| wire::sender(it.message.envelope.key).worker),
        );
        in_use.extend(service.set_aside.iter().map(|it| it.peer.name.worker));
        let mut oldest = departures.order[..departures.order.len() - REMEMBERED].to_vec();
        oldest
            .retain(|&worker| !in_use.contains(&worker) && service.lane(worker).handlers_due == 0);
        let forgotten = HashSet::<_>::from_iter(self.worker.forget(oldest));
        for &worker in &forgotten {
            *service.lane(worker) = Lane::default();
            departures.domains.remove(&worker);
            departures.waiting.remove(&worker);
            let len = departures.generations.len().max(worker.index() + 1);
            departures.generations.resize(len, 0);
            let generation = &mut departures.generations[worker.index()];
            *generation = generation.wrapping_add(1);
        }
        let is_known = |worker: &PeerId| !forgotten.contains(worker);
        departures.order.retain(is_known);
        (departures.endpoints).retain(|name, _| is_known(&name.worker));
        departures.told.retain(|(worker, _)| is_known(worker));
        departures.kept = departures.order.len() - REMEMBERED;
    }

    /// The worker fails the receives that name these domains.
    #[cold]
    pub fn notice_losses(&mut self) {
        for (worker, loss) in self.worker.take_losses() {
            let error = match loss {
                Loss::Closed => Error::PeerClosed,
                Loss::Failed(cause) => Error::PeerFailed { cause },
            };
            self.departures.add_domain(worker, error);
            let is_sending = |it: &Operation| it.is_message() || it.is_access();
            self.end_with(|name| name.worker == worker, is_sending);
        }
    }

    /// Ends what waits for dropped endpoints, except puts and gets, which their domain still answers.
    pub fn notice_dropped(&mut self, worker: PeerId, endpoints: RangeInclusive<u32>) {
        self.departures.add_dropped(worker, endpoints.clone());
        if endpoints == wire::ALL_ENDPOINTS && worker != PeerId::SELF {
            self.departures.add_domain(worker, Error::PeerClosed);
        }
        self.end_with(
            |name| name.worker == worker && endpoints.contains(&name.endpoint),
            |operation| operation.is_message() || operation.is_receive(),
        );
    }

    /// Withdraws the launched operations that `is_meant` picks from those whose peer `has_gone`,
    /// and the deferred ones that cannot now succeed.
    fn end_with(
        &mut self,
        has_gone: impl Fn(EndpointId) -> bool,
        is_meant: impl Fn(&Operation) -> bool,
    ) {
        let name_of = |operation: &Operation| operation.peer.and_then(|peer| self.name_of(peer));
        for id in self
            .operations
            .unfinished(|operation| name_of(operation).is_some_and(&has_gone))
        {
            // Ending one operation can end another.
            let operation = &self.operations[id];
            if operation.is_deferred() {
                self.fail_if_hopeless(id);
            } else if operation.stage == Stage::Launched && is_meant(operation) {
                self.withdraw(id, self.cause_of_failure(operation.peer));
            }
        }
    }

    /// Returns its handlers.
    pub fn remove_endpoint(&mut self, endpoint: u32) -> Option<Handlers> {
        self.endpoints.remove(&endpoint);
        (self.service.areas).retain(|_, area| area.endpoint != endpoint);
        (self.service.set_aside).retain(|arrival| arrival.endpoint != endpoint);
        (self.returned).retain(|it| wire::receiver(it.message.envelope.key) != endpoint);
        for id in self
            .operations
            .unfinished(|it| it.endpoint == endpoint && (it.is_receive() || it.is_deferred()))
        {
            self.withdraw(id, Error::Closed);
        }
        self.notice_dropped(PeerId::SELF, endpoint..=endpoint);
        if !self.is_closed {
            for worker in self.worker.engine().remote_peers() {
                self.report_dropped(endpoint, worker);
            }
            self.worker.flush_notes();
        }
        self.service.handlers.remove(&endpoint)
    }

    /// Whether no message has passed between us and this domain, and none waits to.
    pub fn is_stranger(&self, worker: PeerId) -> bool {
        let engine = self.worker.engine();
        let traffic = engine.traffic(worker);
        traffic.sent_messages() + traffic.received_messages == 0 && !engine.depends_on(worker)
    }

    /// The news must not pass the endpoint's messages. A stranger may never connect to us, so it
    /// gets a note, which no close waits for.
    fn report_dropped(&mut self, endpoint: u32, worker: PeerId) {
        match self.is_stranger(worker) {
            true => (self.worker).send_note(worker, wire::encode_dropped([endpoint..=endpoint])),
            false => self.send_notice(endpoint, worker, Opcode::EndpointDropped),
        }
    }

    pub fn send_notice(&mut self, from: u32, worker: PeerId, opcode: Opcode) {
        let endpoint = 0;
        let to = EndpointId { worker, endpoint };
        self.send_own(from, to, Action::Notice(opcode), Vec::new());
    }

    /// Has the networks probe the silent peers that only deferred operations name.
    pub fn watch_deferred(&mut self) {
        for (id, ..) in self.deferred.iter() {
            if let Some(name) = self.operations[id].peer.and_then(|peer| self.name_of(peer)) {
                self.worker.watch(name.worker);
            }
        }
    }

    /// Releases the dropped domains whose sends the program does not match.
    pub fn refuse_unwanted(&mut self) {
        let (worker, now) = (&mut self.worker, self.polling.time);
        self.departures.waiting.retain(|&peer, (count, since)| {
            let unmatched = worker.engine().unmatched_messages();
            let unmatched = unmatched.filter(|message| message.peer == peer).count();
            let is_moving = (worker.engine().unfinished_receives()).any(|it| it.peer == peer);
            if std::mem::replace(count, unmatched) != unmatched || is_moving {
                *since = now;
            }
            let is_over = now - *since >= TIME_TO_MATCH;
            if is_over {
                worker.decline(peer);
            }
            !is_over && !worker.engine().is_gone(peer)
        });
    }

    /// Whether messages may be waiting for an endpoint that has been dropped.
    pub fn may_have_orphans(&self) -> bool {
        self.endpoints.len() < self.endpoints_made as usize
            && self.worker.engine().counters().unexpected_depth > 0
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
        let waiting = self.worker.engine().unmatched_messages();
        let keys = waiting.map(|message| message.envelope.key);
        for key in keys.filter(is_orphan).collect::<Vec<_>>() {
            let (from, to) = (wire::sender(key), wire::receiver(key));
            if from.worker == PeerId::SELF || told_before.contains(&(from.worker, to)) {
                self.receive_own(wire::exactly(key), from, Action::Discard, Vec::new());
            } else if self.departures.told.insert((from.worker, to)) {
                self.report_dropped(to, from.worker);
            }
        }
    }
}

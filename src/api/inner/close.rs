//! Closing a domain's worker, and accounting for what that gives up.

use std::thread;
use std::time::{Duration, Instant};

use super::departure::TIME_TO_MATCH;
use super::operation::{Action, Operation, Stage};
use super::progress::Effort;
use super::say::say;
use super::state::State;
use super::wire::{self, Opcode};
use crate::api::error::Error;
use crate::api::values::Closing;
use crate::engine::Outcome;
use crate::transport::Kind;
use crate::worker::counters;

/// How long a close waits to reach a domain that it has had no traffic with.
const TIME_TO_HEAR: Duration = Duration::from_millis(500);

impl State {
    /// Ends every operation. Requests that have arrived whole can still be served afterwards.
    pub fn close_worker(&mut self, is_dropped: bool) {
        self.turn(Effort::Full);
        self.withdraw_notices();
        if is_dropped {
            self.announce_drop();
        }
        self.announce_close();
        self.settle();
        self.is_closed = true;
        let start = Instant::now();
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
        let failed_sends = self.messages_ended(Outcome::Failed);
        let is_transfer = |it: &Operation| it.is_message() || it.is_access();
        let transfers = self
            .operations
            .unfinished(|it| it.stage == Stage::Launched && is_transfer(it));
        let unfinished = transfers.len() - self.messages_ended(Outcome::Done);
        self.worker.take_losses();
        self.settle();
        // These are not with the engine, or have buffers that a transport never let go of.
        self.returned.clear();
        self.release_held();
        for id in self.operations.unfinished(|_| true) {
            self.fail(id, Error::Closed);
        }
        self.local_rank_lock = None;
        if self.worker.settings().stats {
            self.print_stats();
        }
        if !closing.is_graceful() {
            self.losses.is_forced = true;
            self.losses.discarded += unfinished;
        } else if start.elapsed() >= TIME_TO_MATCH {
            self.losses.refused = failed_sends;
        }
    }

    /// A full ring must not hold up the close for these, as a local peer sees us go anyway.
    fn withdraw_notices(&mut self) {
        let is_local = |worker| self.worker.transport_to(worker) == Some(Kind::Shm);
        for id in self.operations.unfinished(|it| {
            let is_notice = matches!(it.action, Action::Notice(_));
            is_notice && it.peer.is_some_and(|peer| is_local(peer.name.worker))
        }) {
            self.withdraw(id, Error::Closed);
        }
    }

    /// Only a receiver knows whether its program is polling, so it is asked to refuse in good time.
    fn announce_drop(&mut self) {
        let sends =
            (self.operations).unfinished(|it| it.stage == Stage::Launched && it.is_message());
        let mut peers = Vec::from_iter(sends.into_iter().filter_map(|id| self.operations[id].peer));
        peers.sort_unstable();
        peers.dedup_by_key(|peer| peer.name.worker);
        for worker in peers.into_iter().map(|peer| peer.name.worker) {
            self.send_notice(0, worker, Opcode::DomainDropped);
        }
        self.worker.give_up_strangers();
    }

    /// The engine says nothing to strangers, and over a network they would take us for dead. They
    /// may never poll, so those that have not heard in good time are given up.
    fn announce_close(&mut self) {
        let is_remote = |worker| self.worker.transport_to(worker) != Some(Kind::Shm);
        let peers = self.worker.engine().remote_peers();
        let mut strangers =
            Vec::from_iter(peers.filter(|&it| is_remote(it) && self.is_stranger(it)));
        for &worker in &strangers {
            (self.worker).send_note(worker, wire::encode_dropped([wire::ALL_ENDPOINTS]));
        }
        let (start, limit) = (Instant::now(), self.worker.settings().close_timeout);
        let patience = limit.map_or(TIME_TO_HEAR, |limit| limit.min(TIME_TO_HEAR));
        loop {
            self.worker.flush_notes();
            strangers.retain(|&it| self.is_stranger(it) && self.worker.has_packets_for(it));
            if strangers.is_empty() || start.elapsed() >= patience {
                break;
            }
            if !self.worker.progress_fully() {
                thread::sleep(TIME_TO_HEAR / 5000);
            }
        }
        strangers.into_iter().for_each(|it| self.worker.dismiss(it));
    }

    /// How many of the program's messages the engine has just given back with this outcome.
    fn messages_ended(&self, outcome: Outcome) -> usize {
        let sent = self.worker.client().sent.iter();
        let sent = sent.filter(|(send, _)| self.operations[send.operation].is_message());
        sent.filter(|(_, other)| *other == outcome).count()
    }

    /// Gives up the requests that are still unserved, and says how the close went.
    pub fn finish_close(&mut self) -> Closing {
        self.losses.discarded += self.count_requests(|key| match Opcode::of(key.tag) {
            Some(Opcode::Active { handler }) => {
                (self.service.handler(wire::receiver(key), handler)).is_some()
            }
            opcode => opcode.is_some_and(|opcode| !opcode.is_notice()),
        });
        self.service.discard_requests();
        if !self.losses.is_forced && self.losses.discarded == 0 {
            return Closing::Graceful;
        }
        let discarded = self.losses.discarded;
        tracing::warn!("the close was forced, and gave up {discarded} messages, puts and gets");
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

//! Closing a domain.

use super::departure::is_launched_with;
use super::operation::Action;
use super::progress::Effort;
use super::say::say;
use super::state::State;
use crate::api::error::Error;
use crate::api::values::{Closing, EndpointId};
use crate::transport::Kind;
use crate::worker::counters;

impl State {
    pub fn close(&mut self) -> Closing {
        self.turn(Effort::Full);
        // A full ring must not hold up the close for these, as a local peer sees us go anyway.
        let is_local = |name: EndpointId| self.worker.transport_to(name.worker) == Some(Kind::Shm);
        for id in self.unfinished(|operation| {
            matches!(operation.action, Action::EndpointDropped)
                && is_launched_with(operation, is_local)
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
        (self.service, self.local_rank_lock) = Default::default();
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

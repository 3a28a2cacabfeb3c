//! How a link fails, is explained, is reported, and gives its buffers back.

use std::time::Duration;

use super::audit::FEWEST_ROUNDS;
use super::control::Control;
use super::link::{Cause, End, Failure, Life};
use super::{Channel, State};
use crate::engine::{Listener, Loss, PeerId};
use crate::transport::Fault;
use crate::transport::network::FRAME_LEN;
use crate::transport::network::Fabric;
use crate::transport::network::{Access, Host};

/// How long the fabric gets to let go of a lost peer's buffers, in visits.
const VISITS_TO_LET_GO: u32 = 5;
/// How often the fabric may refuse a reminder before the peer must write again for one.
const MOST_REFUSALS: u8 = 50;
/// The most bytes of a cause that are told to the peer, or taken from it.
const LONGEST_CAUSE: usize = 400;

impl State {
    /// Starts to give up a link, or improves on the cause of one that is failing.
    #[cold]
    pub(super) fn fail(&mut self, peer: PeerId, cause: Cause) {
        let Some(link) = self.links.get_mut(peer) else {
            return;
        };
        match &mut link.life {
            Life::Open => {
                link.life = Life::Failing(Box::new(Failure { cause, since: None }));
                link.is_clear = false;
                link.unsent.clear();
                self.failing.push(peer);
                self.has_chores = true;
            }
            Life::Failing(failure) => match (&failure.cause, &cause) {
                // Leaving explains any error that it has caused.
                (Cause::Library(_) | Cause::There(_), Cause::Closed)
                | (Cause::Library(_), Cause::There(_)) => failure.cause = cause,
                _ => {}
            },
            Life::Lost(_) => {}
        }
    }

    pub(super) fn fail_all(&mut self, fault: &Fault) {
        for peer in self.links.peers_where(|link| !link.is_lost()) {
            self.fail(peer, Cause::There(fault.to_string()));
            self.discard_packets(peer);
        }
    }

    pub(super) fn fail_as_malformed(&mut self, peer: PeerId) {
        let fault = Fault::new(
            "a malformed record was sent",
            "check that every host has the same tagmq",
        );
        self.fail(peer, Cause::Here(fault));
    }

    pub(super) fn fail_as_gap(&mut self, peer: PeerId) {
        let cause = format!("{} dropped a message", self.abilities.name);
        let remedy = "check the network for errors and reset connections";
        self.fail(peer, Cause::Here(Fault::new(cause, remedy)));
    }

    pub(super) fn note_reset(&mut self, peer: PeerId, cause: &[u8]) {
        let cause = String::from_utf8_lossy(&cause[..cause.len().min(LONGEST_CAUSE)]);
        let cause = cause.replace(char::is_control, " ");
        self.fail(
            peer,
            Cause::There(format!("it gave up the link, saying: {cause}")),
        );
    }

    /// Whether the fabric still has a buffer that was lent for this peer.
    pub(super) fn is_stuck(&self, peer: PeerId) -> bool {
        let mut keys = self.links[peer].transfers.iter();
        keys.any(|&key| self.transfers[key].is_stuck())
    }
}

impl<F: Fabric, H: Host> Channel<F, H> {
    /// Reports the failing links that have had their last words. Returns whether there were any.
    #[cold]
    pub(super) fn report_losses(&mut self, listener: &mut dyn Listener) -> bool {
        let (clock, pace) = (self.timers.clock, self.timers.pace);
        let mut has_reported = false;
        for peer in std::mem::take(&mut self.state.failing) {
            if matches!(&self.state.links[peer].life, Life::Failing(it) if it.since.is_none()) {
                self.investigate(peer);
            }
            let link = &self.state.links[peer];
            let Life::Failing(failure) = &link.life else {
                continue;
            };
            let waited = failure.since.map_or(Duration::ZERO, |since| clock - since);
            // The guilty side speaks first, since the first error usually ends the job.
            let is_over = match failure.cause {
                Cause::Closed => link.transfers.is_empty() || waited >= pace,
                Cause::Here(_) => link.outbox.is_empty() || waited >= pace / 3,
                Cause::Library(_) | Cause::There(_) => waited >= pace,
            };
            if is_over || self.is_shut_down {
                self.lose(peer, listener);
                has_reported = true;
            } else {
                self.state.failing.push(peer);
            }
        }
        has_reported
    }

    /// Looks here for the cause of a library's error, and tells the peer of a fault that is ours.
    fn investigate(&mut self, peer: PeerId) {
        let is_unexplained = matches!(
            &self.state.links[peer].life,
            Life::Failing(failure) if matches!(failure.cause, Cause::Library(_))
        );
        let found = is_unexplained.then(|| self.fault_here(peer)).flatten();
        let Life::Failing(failure) = &mut self.state.links[peer].life else {
            return;
        };
        failure.since = Some(self.timers.clock);
        if let Some(fault) = found {
            failure.cause = Cause::Here(fault);
        }
        let text = match &failure.cause {
            Cause::Here(fault) | Cause::Library(fault) => fault.to_string(),
            Cause::Closed | Cause::There(_) => String::new(),
        };
        self.state.visit_later(peer);
        if !text.is_empty() && !self.is_shut_down {
            self.send_reset(peer, &text);
            self.probe(peer);
        }
    }

    /// The peer may be running, and would otherwise wait for us for ever.
    fn send_reset(&mut self, peer: PeerId, cause: &str) {
        let state = &mut self.state;
        state.discard_packets(peer);
        let room = state.abilities.packet_size - FRAME_LEN;
        let cause = &cause.as_bytes()[..cause.len().min(LONGEST_CAUSE).min(room)];
        let fill = |into: &mut [u8]| into.copy_from_slice(cause);
        state.push_control(peer, Control::Reset, cause.len(), None, fill);
        self.post_packets(peer);
    }

    /// For each tick: tells the lost peers that have written again.
    pub(super) fn remind_lost_peers(&mut self) {
        for peer in std::mem::take(&mut self.state.to_remind) {
            let Life::Lost(end) = &self.state.links[peer].life else {
                continue;
            };
            let Some(cause) = end.cause.clone().filter(|_| !self.is_shut_down) else {
                continue;
            };
            self.send_reset(peer, &cause);
            self.audit_credit(peer, FEWEST_ROUNDS);
            let link = &mut self.state.links[peer];
            if let Life::Lost(end) = &mut link.life {
                end.is_asked = link.outbox.unposted() > 0 && end.refusals < MOST_REFUSALS;
                end.refusals = if end.is_asked { end.refusals + 1 } else { 0 };
                self.state.to_remind.extend(end.is_asked.then_some(peer));
            }
            self.state.discard_packets(peer);
        }
    }

    fn fault_here(&self, peer: PeerId) -> Option<Fault> {
        let link = &self.state.links[peer];
        let mut transfers = link.transfers.iter().map(|&key| &self.state.transfers[key]);
        let bad = transfers.find(|it| !self.host.is_accessible(it.region, it.access()));
        if let Some(transfer) = bad {
            let (side, verb) = match transfer.access() {
                Access::Read => ("send", "read"),
                Access::Write => ("receive", "written"),
            };
            let (len, start) = (transfer.region.size(), transfer.region.address());
            let cause =
                format!("this rank's {side} buffer of {len} bytes at {start:#x} cannot be {verb}");
            return Some(Fault::new(cause, "check its address, count and datatype"));
        }
        (!link.health.is_reached && !self.host.has_spare_descriptor()).then(no_descriptor)
    }

    fn lose(&mut self, peer: PeerId, listener: &mut dyn Listener) {
        let state = &mut self.state;
        state.report(peer, listener);
        state.discard_packets(peer);
        let link = &mut state.links[peer];
        let Life::Failing(failure) = &link.life else {
            return;
        };
        let cause = match &failure.cause {
            Cause::Closed => None,
            Cause::Library(fault) | Cause::Here(fault) => Some(fault.to_string()),
            Cause::There(text) => Some(text.clone()),
        };
        let is_harmless = link.was_called
            && self.timers.clock >= link.health.watched_until
            && !listener.needs_delivery(peer);
        let loss = (cause.clone().filter(|_| !is_harmless)).map_or(Loss::Closed, Loss::Failed);
        link.life = Life::Lost(Box::new(End {
            since: self.timers.clock,
            cause,
            is_asked: false,
            refusals: 0,
        }));
        (link.early, link.early_bytes, link.tail) = Default::default();
        if link.health.is_gone {
            listener.exited(peer);
        }
        listener.lost(peer, loss);
        let tokens = state.withdraw_transfers(peer);
        if self.is_shut_down {
            state.write_off(peer, listener);
        } else if state.links[peer].is_resolved() {
            tokens.into_iter().for_each(|it| self.fabric.cancel(it));
            self.fabric.disconnect(peer);
        }
        let link = &mut state.links[peer];
        link.changed.clone_from(&link.transfers);
        state.end_transfers(peer, listener);
        state.visit_later(peer);
    }

    /// Gets a lost peer's buffers back from a fabric that has kept them for `waited`. Returns
    /// whether the listener has them now.
    pub(super) fn reclaim_buffers(
        &mut self,
        peer: PeerId,
        waited: Duration,
        listener: &mut dyn Listener,
    ) -> bool {
        if !self.state.is_stuck(peer) || waited < self.timers.pace / 2 {
            return false;
        }
        // Some libraries wait for ever for a dead peer's part of their own rendezvous.
        if self.state.links[peer].health.is_gone || self.is_shut_down {
            self.state.write_off(peer, listener);
            return true;
        }
        // At close the buffers are kept instead.
        if waited < VISITS_TO_LET_GO * self.timers.pace || self.timers.is_closing() {
            self.probe(peer);
            return false;
        }
        if !self.fabric.shut_down() {
            let name = &self.state.abilities.name;
            self.host.abort(&format!(
                "{name} will not give back a buffer that it was moving to or from a lost peer, so \
                 the program cannot safely go on; mend the cause of that loss, and run it again"
            ));
        }
        (self.is_shut_down, self.state.has_chores) = (true, true);
        // No peer can be told now, and all would take an open port for a rank that is only busy.
        self.host.close_probe_port();
        self.state.to_cancel.clear();
        self.state.fail_all(&self.shutdown_fault());
        for lost in self.state.links.peers_where(|link| link.is_lost()) {
            self.state.write_off(lost, listener);
        }
        true
    }

    pub(super) fn shutdown_fault(&self) -> Fault {
        let name = &self.state.abilities.name;
        Fault::new(
            format!("{name} was shut down to take back a buffer from a peer that was cut off"),
            "mend the cause of that loss, and run the program again",
        )
    }
}

pub fn no_descriptor() -> Fault {
    Fault::new(
        "this rank has no spare file descriptor for a connection",
        "raise the limit on open files (ulimit -n)",
    )
}

//! Drains a channel, says goodbye, and closes its fabric.

use std::time::{Duration, Instant};

use super::Channel;
use super::control::Control;
use super::link::Link;
use super::transfer::Transfer;
use crate::transport::network::{Deaf, Fabric, Host, Network};

/// How long closing waits to announce itself to peers that have been handed everything else.
const COURTESY: Duration = Duration::from_millis(100);

impl<F: Fabric, H: Host> Channel<F, H> {
    /// As [`Network::close`].
    pub(super) fn drain_and_close(mut self, deadline: Instant) -> bool {
        let left = || deadline.saturating_duration_since(Instant::now());
        self.timers.hurry();
        self.poll_while(left(), Self::owes);
        let is_drained = !self.owes();
        self.await_readers(left());
        if self.state.abilities.needs_goodbye {
            self.say_goodbye(left().min(COURTESY));
        }
        // A library may wait in vain for a peer that outlives us, as a spawned job's parent does.
        let has_lost_nothing = self.state.have_all_kept_up();
        let Self { fabric, host, .. } = self;
        let is_released = fabric.close(deadline) || has_lost_nothing;
        drop(host);
        is_drained && is_released
    }

    /// Whether a peer that is still there is owed anything.
    fn owes(&self) -> bool {
        let state = &self.state;
        let is_owed = |link: &Link| link.is_open() && link.outbox.has_records();
        let is_sending =
            |transfer: &Transfer| transfer.is_send() && state.links[transfer.peer].is_open();
        (state.unsettled > 0 && state.links.iter().any(is_owed))
            || state.transfers.iter().any(|(_, it)| is_sending(it))
    }

    fn poll_while(&mut self, patience: Duration, is_unfinished: impl Fn(&Self) -> bool) {
        let start = self.host.now();
        // Even a forced close takes the completions that are ready, so as to judge fairly.
        self.poll(&mut Deaf);
        while is_unfinished(self) && self.host.now() - start < patience {
            self.host.relax();
            self.poll(&mut Deaf);
        }
    }

    /// Closing a socket with unread data resets it. So a peer that has more to read than it takes
    /// in one go would lose the rest if it answered the first part.
    fn await_readers(&mut self, patience: Duration) {
        let has_much = |link: &Link| link.is_open() && link.tail.iter().any(|it| !it.is_short());
        let peers = self.state.links.peers_where(has_much);
        peers
            .iter()
            .for_each(|&peer| self.state.demand_answer(peer));
        self.poll_while(patience, |channel| {
            let mut links = peers.iter().map(|&peer| &channel.state.links[peer]);
            links.any(|link| link.is_open() && !link.audit.has_confirmed(link.next_out))
        });
    }

    fn say_goodbye(&mut self, patience: Duration) {
        let is_ready = |link: &&Link| link.is_open() && link.is_used && link.outbox.is_empty();
        let peers = self.state.links.iter().filter(is_ready);
        let peers: Vec<_> = peers.map(|link| link.peer).collect();
        for &peer in &peers {
            self.state.send_control(peer, Control::Goodbye);
        }
        self.poll_while(patience, |channel| {
            let mut links = peers.iter().map(|&peer| &channel.state.links[peer]);
            links.any(|link| link.is_open() && !link.outbox.is_empty())
        });
    }
}

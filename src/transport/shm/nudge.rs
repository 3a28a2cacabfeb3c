//! Wakes the helper of a peer that holds us up while its program is away.

use std::time::{Duration, Instant};

use super::Shm;
use super::link::{Link, Outlet};
use crate::engine::PeerId;

/// Between rings that change nothing, as when the peer is stopped or has no helper.
const SHORTEST_RETRY: Duration = Duration::from_micros(500);
const LONGEST_RETRY: Duration = Duration::from_millis(500);

impl Shm {
    /// `depends_on` says whether we wait for an act of a peer. Returns when to call again, if any
    /// peer holds us up.
    pub fn nudge(&mut self, depends_on: impl Fn(PeerId) -> bool) -> Option<Duration> {
        let (mut now, absence) = (None, self.tuning.absence);
        let waits = self.links.0.iter_mut().flatten().filter_map(|link| {
            if !link.holds_us_up(&depends_on) {
                link.absence.watch = None;
                return None;
            }
            Some(link.ring_if_away(*now.get_or_insert_with(Instant::now), absence))
        });
        waits.min()
    }
}

impl Link {
    /// Whether a turn of the peer's could move something of ours. A send that it has seen and not
    /// matched is no such thing, so a rank that computes is then left alone.
    fn holds_us_up(&mut self, depends_on: impl Fn(PeerId) -> bool) -> bool {
        let has_backlog = self.segment.head().presence.has_backlog();
        // Its backlog may be for us, and may lack only the room or credit that we have given.
        (has_backlog && self.window.ring.consumed() != self.absence.rung_at)
            || (!self.incoming.is_empty() && self.process.is_out_of_reach())
            || ((has_backlog || depends_on(self.peer))
                && self.outlet.as_mut().is_some_and(Outlet::has_unread))
    }

    /// Returns the time until it may be rung next.
    fn ring_if_away(&mut self, now: Instant, absence: Duration) -> Duration {
        let theirs = &self.segment.head().presence;
        let heartbeat = theirs.heartbeat();
        let (since, patience) = match self.absence.watch {
            Some((seen, since, patience)) if seen == heartbeat => (since, patience),
            _ => (now, absence),
        };
        self.absence.watch = Some((heartbeat, since, patience));
        if now - since < patience {
            return patience - (now - since);
        }
        match theirs.is_engaged() {
            true => theirs.waiters.ring(),
            false => theirs.summon(),
        }
        let patience = (4 * patience).clamp(SHORTEST_RETRY, LONGEST_RETRY);
        self.absence.watch = Some((heartbeat, now, patience));
        self.absence.rung_at = self.window.ring.consumed();
        patience
    }
}

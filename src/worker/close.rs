//! Closing a worker: gracefully, then by force.
//!
//! Force is for a peer that cannot answer, not for one that is busy. Only a `close_timeout` that
//! the user has set cuts off a running peer.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::{Route, Worker};
use crate::engine::{Client, PeerId};
use crate::transport::{Kind, WorkerId};

/// How long a peer that loses nothing by our leaving gets to acknowledge our `Close`.
const GRACE: Duration = Duration::from_millis(250);
/// How long nothing must move before peers that cannot answer are given up.
const PATIENCE: Duration = Duration::from_secs(5);
/// After this long the user is told whom we wait for.
const LONG_WAIT: Duration = Duration::from_secs(60);
/// Judging the peers reads `/proc` and walks every request, so it is not done on every poll.
const REVIEW_INTERVAL: Duration = Duration::from_millis(50);

/// The open workers, each with its process: a forked child inherits the list but not the workers.
static OPEN_WORKERS: Mutex<Vec<(u32, WorkerId)>> = Mutex::new(Vec::new());

/// How closing went. No silent peer and no forced network means gracefully.
#[derive(Debug, Default)]
pub struct Closing {
    /// Peers that did not answer in time.
    pub silent: Vec<PeerId>,
    /// Whether anything was left undelivered.
    pub has_abandoned: bool,
    /// Networks that had to be forced.
    pub forced: Vec<Kind>,
    /// The user's limit if there is one, or else the time taken, in whole seconds.
    pub waited: Duration,
}

/// Lists a worker as open in this process, until it is dropped.
pub(super) struct Enrolment(WorkerId);

impl<C: Client> Worker<C> {
    /// Delivers what is owed, then closes the transports. The client still gets every request
    /// back, except those whose buffers can never be known to be free.
    ///
    /// `on_long_wait` is called once, after a minute, with the peers that are still awaited.
    pub fn close(&mut self, on_long_wait: impl FnOnce(&Self, &[PeerId])) -> Closing {
        let start = Instant::now();
        let limit = self.settings.close_timeout;
        // What has arrived decides who is sent a `Close`.
        self.progress_fully();
        self.engine.begin_close();
        let silent = self.wait_for_peers(start, on_long_wait);
        let has_abandoned = !self.engine.is_quiet();
        let deadline = match limit {
            _ if !silent.is_empty() => start,
            Some(limit) => start + limit,
            None => Instant::now() + PATIENCE,
        };
        let mut forced = Vec::new();
        while let Some(open) = self.router.networks.pop() {
            if !open.network.close(deadline) && open.has_peers {
                forced.push(open.kind);
            }
        }
        if let Some(mut shm) = self.router.shm.take() {
            shm.withdraw();
        }
        self.events = None;
        (self.has_network_peers, self.has_local_peers) = (false, false);
        std::mem::forget(self.engine.abandon());
        Closing {
            silent,
            has_abandoned,
            forced,
            waited: limit.unwrap_or(Duration::from_secs(start.elapsed().as_secs())),
        }
    }

    /// Returns the peers that were given up.
    fn wait_for_peers(
        &mut self,
        start: Instant,
        on_long_wait: impl FnOnce(&Self, &[PeerId]),
    ) -> Vec<PeerId> {
        let limit = self.settings.close_timeout;
        let grace = limit.map_or(GRACE, |limit| limit.min(GRACE));
        let mut on_long_wait = Some(on_long_wait);
        let (mut stall, mut reviewed_at, mut active_at) = (Stall::default(), start, start);
        loop {
            let fragments = self.engine.counters().fragments_sent;
            let is_active =
                self.progress_fully() || self.engine.counters().fragments_sent != fragments;
            let now = Instant::now();
            let is_overdue = limit.is_some_and(|limit| now >= start + limit);
            let is_review_due = now >= reviewed_at + REVIEW_INTERVAL;
            if self.engine.is_quiet() || is_overdue || is_review_due {
                let awaited = self.awaited(now >= start + grace);
                if awaited.is_empty() || is_overdue {
                    return awaited;
                }
                if is_review_due {
                    awaited.iter().for_each(|&peer| self.watch(peer));
                    let is_hopeless = limit.is_none() && self.are_beyond_hope(&awaited);
                    let fingerprint = self.engine.fingerprint();
                    if stall.extend(now - reviewed_at, fingerprint, is_hopeless) >= PATIENCE {
                        return awaited;
                    }
                    reviewed_at = now;
                    if let Some(tell) = on_long_wait.take_if(|_| now >= start + LONG_WAIT) {
                        tell(self, &awaited);
                    }
                }
            }
            if is_active {
                active_at = now;
            }
            pause(now - active_at);
        }
    }

    /// The peers that we owe something, and those whose acknowledgement matters.
    fn awaited(&self, is_grace_over: bool) -> Vec<PeerId> {
        let must_acknowledge = |&peer: &PeerId| {
            let is_sibling = self.peers[peer.index()].1;
            match self.router.routes[peer.index()] {
                // It can read what we wrote after we have gone, but a rank of our own job may
                // still be sending, and other jobs close in their own time.
                Route::Shm(_) => is_sibling && (!is_grace_over || self.is_stopped(peer)),
                // A network may discard what the peer has not read when we close it.
                _ => !is_grace_over || !self.is_in_this_process(peer),
            }
        };
        let mut peers = self.engine.unfinished_peers();
        let unacknowledged = self.engine.remote_peers();
        let unacknowledged = unacknowledged.filter(|&peer| self.engine.awaits_ack(peer));
        peers.extend(unacknowledged.filter(must_acknowledge));
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    /// Whether none of these peers can be expected to go on. A remote peer counts as running
    /// until its network reports it lost.
    fn are_beyond_hope(&self, peers: &[PeerId]) -> bool {
        peers.iter().all(|&peer| {
            // The engine sees no progress in a transfer that a transport is moving.
            let is_idly_closing = !self.engine.is_open(peer) && !self.engine.has_bulk_with(peer);
            self.engine.is_gone(peer)
                || is_idly_closing
                || self.is_in_this_process(peer)
                || self.is_stopped(peer)
        })
    }

    fn is_stopped(&self, peer: PeerId) -> bool {
        match (self.router.routes[peer.index()], &self.router.shm) {
            (Route::Shm(link), Some(shm)) => shm.is_stopped(link),
            _ => false,
        }
    }

    /// Such a peer may be driven by the very thread that is closing us.
    fn is_in_this_process(&self, peer: PeerId) -> bool {
        let ours = std::process::id();
        let is_it = |&(process, worker): &(u32, WorkerId)| {
            process == ours && self.by_worker.get(&worker) == Some(&peer)
        };
        open_workers().iter().any(is_it)
    }
}

impl Closing {
    pub fn is_graceful(&self) -> bool {
        self.silent.is_empty() && self.forced.is_empty()
    }
}

impl Enrolment {
    pub fn new(worker: WorkerId) -> Self {
        open_workers().push((std::process::id(), worker));
        Self(worker)
    }
}

impl Drop for Enrolment {
    fn drop(&mut self) {
        open_workers().retain(|&(_, worker)| worker != self.0);
    }
}

fn open_workers() -> MutexGuard<'static, Vec<(u32, WorkerId)>> {
    OPEN_WORKERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// For how long nothing has moved while no awaited peer could answer.
#[derive(Default)]
struct Stall {
    length: Duration,
    fingerprint: u64,
}

impl Stall {
    fn extend(&mut self, elapsed: Duration, fingerprint: u64, is_hopeless: bool) -> Duration {
        let has_moved = std::mem::replace(&mut self.fingerprint, fingerprint) != fingerprint;
        self.length = match has_moved || !is_hopeless {
            true => Duration::ZERO,
            // When a whole job is suspended, we may wake long after, and just before the peer.
            false => self.length + elapsed.min(10 * REVIEW_INTERVAL),
        };
        self.length
    }
}

/// The wait may last for hours, so it soon leaves the core to others.
fn pause(idle: Duration) {
    match idle.as_micros() {
        0 => {}
        1..1000 => std::thread::yield_now(),
        _ => std::thread::sleep((idle / 16).min(Duration::from_millis(5))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn progress_or_a_running_peer_starts_the_five_seconds_again() {
        let mut stall = Stall::default();
        let mut review = |fingerprint, is_hopeless| {
            stall.extend(REVIEW_INTERVAL, fingerprint, is_hopeless) >= PATIENCE
        };
        for (fingerprint, is_hopeless) in [(1, true), (1, false), (2, true)] {
            assert!(!review(fingerprint, is_hopeless));
            assert!((0..99).all(|_| !review(fingerprint, true)));
        }
        assert!(review(2, true));
    }

    #[test]
    fn time_spent_suspended_does_not_count() {
        let mut stall = Stall::default();
        assert!(stall.extend(Duration::from_secs(3600), 0, true) < PATIENCE);
    }
}

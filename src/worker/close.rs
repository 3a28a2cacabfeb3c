//! Closing a worker: gracefully, then by force.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::Worker;
use super::router::Route;
use super::wait::{CloseStep, CloseWait, Outstanding, PATIENCE, Prospect, WaitKind, Waiter};
use crate::engine::{Client, PeerId};
use crate::sys::sync::PeerActivity;
use crate::transport::{Kind, WorkerId};

/// A peer that sleeps in a blocking call polls several times within this.
const LONGEST_POLL_GAP: Duration = Duration::from_millis(500);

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

/// A worker's entry in the list of those that are open in this process.
pub(super) struct OpenWorker(WorkerId);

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
        let mut wait = CloseWait::new(self.settings.close_timeout);
        let (mut on_long_wait, mut waiter) = (Some(on_long_wait), Waiter::new(WaitKind::Closing));
        let mut heartbeats = HashMap::new();
        loop {
            let fragments = self.engine.counters().fragments_sent;
            let is_active =
                self.progress_fully() || self.engine.counters().fragments_sent != fragments;
            let now = start.elapsed();
            if self.engine.is_quiet() || wait.is_review_due(now) {
                let mut awaited = self.outstanding();
                awaited.retain(|&(peer, lack)| {
                    wait.awaits(now, lack, || self.is_in_this_process(peer))
                });
                let peers = Vec::from_iter(awaited.iter().map(|&(peer, _)| peer));
                if peers.is_empty() {
                    return peers;
                }
                if wait.is_review_due(now) {
                    peers.iter().for_each(|&peer| self.watch(peer));
                    let judge = |&(peer, lack): &_| (lack, self.prospect(peer, &mut heartbeats));
                    match wait.review(now, awaited.iter().map(judge), self.engine.fingerprint()) {
                        CloseStep::Wait => {}
                        CloseStep::Complain => {
                            _ = on_long_wait.take().map(|tell| tell(self, &peers))
                        }
                        CloseStep::End => return peers,
                    }
                }
            }
            waiter.next(self, is_active, true).take();
        }
    }

    /// The peers that we still lack something of, in order.
    fn outstanding(&self) -> Vec<(PeerId, Outstanding)> {
        let unfinished = self.engine.unfinished_peers();
        let lack = |peer: PeerId| match self.router.routes[peer.index()] {
            _ if unfinished.binary_search(&peer).is_ok() => Some(Outstanding::Requests),
            _ if !self.engine.awaits_ack(peer) => None,
            // Other jobs close in their own time.
            Route::Shm(_) => {
                (self.peers[peer.index()].is_sibling).then_some(Outstanding::SiblingAcknowledgement)
            }
            _ if self.engine.is_delivered(peer) => Some(Outstanding::Acknowledgement),
            _ => Some(Outstanding::Delivery),
        };
        let peers = [PeerId::SELF].into_iter().chain(self.engine.remote_peers());
        peers.filter_map(|peer| Some((peer, lack(peer)?))).collect()
    }

    /// A remote peer may answer until its network reports it lost.
    fn prospect(&self, peer: PeerId, heartbeats: &mut HashMap<PeerId, PeerActivity>) -> Prospect {
        if self.is_in_this_process(peer) {
            return Prospect::InThisProcess;
        }
        let local = match (self.router.routes[peer.index()], &self.router.shm) {
            (Route::Shm(link), Some(shm)) => Some((shm, link)),
            _ => None,
        };
        // The engine sees no progress in a transfer that a transport is moving.
        let is_idly_closing = !self.engine.is_open(peer)
            && !self.engine.has_bulk_with(peer)
            && !local.is_some_and(|(shm, link)| shm.is_stopped(link));
        let ignores_us = self.gives_up_strangers
            && local.is_some_and(|(shm, link)| !shm.has_connected_to_us(link))
            && (self.router.presence_of(peer)).is_some_and(|theirs| {
                let activity = heartbeats.entry(peer).or_default();
                let still = activity.still_for(Instant::now(), theirs.heartbeat());
                still.is_none_or(|still| still < LONGEST_POLL_GAP)
            });
        match self.engine.is_gone(peer) || is_idly_closing || ignores_us {
            true => Prospect::None,
            false => Prospect::MayAnswer,
        }
    }

    /// Has `close` give up a local peer that goes on polling and never connects to us.
    pub fn give_up_strangers(&mut self) {
        self.gives_up_strangers = true;
    }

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

impl OpenWorker {
    pub fn new(worker: WorkerId) -> Self {
        open_workers().push((std::process::id(), worker));
        Self(worker)
    }
}

impl Drop for OpenWorker {
    fn drop(&mut self) {
        open_workers().retain(|&(_, worker)| worker != self.0);
    }
}

fn open_workers() -> MutexGuard<'static, Vec<(u32, WorkerId)>> {
    OPEN_WORKERS.lock().unwrap_or_else(PoisonError::into_inner)
}

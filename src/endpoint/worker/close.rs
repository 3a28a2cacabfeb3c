//! Closing a worker: gracefully, then by force.

use std::time::{Duration, Instant};

use super::{Route, Worker};
use crate::engine::{Client, PeerId};
use crate::transport::Kind;

/// How long a running local peer, to which nothing is owed, gets to answer our farewell.
const GRACE: Duration = Duration::from_millis(250);

/// How closing went. All empty means gracefully.
#[derive(Debug, Default)]
pub struct Closing {
    /// Peers that did not answer in time.
    pub silent: Vec<PeerId>,
    /// Whether anything was left undelivered.
    pub has_abandoned: bool,
    /// Networks that had to be forced.
    pub forced: Vec<Kind>,
}

impl<C: Client> Worker<C> {
    /// Delivers what is owed, waits up to `close_timeout`, then forces. The host still gets every
    /// request back, except those whose buffers can never be known to be free.
    pub fn close(&mut self) -> Closing {
        let start = Instant::now();
        let deadline = start + self.settings.close_timeout;
        // What has arrived decides who gets a farewell.
        self.progress_fully();
        self.engine.begin_close();
        let mut closing = loop {
            let is_active = self.progress_fully();
            let now = Instant::now();
            let is_patient = now < start + GRACE && now < deadline;
            if self.engine.is_quiet() && self.awaited(is_patient).next().is_none() {
                break Closing::default();
            }
            if now >= deadline {
                let mut silent = self.engine.unfinished_peers();
                let has_abandoned = !silent.is_empty();
                silent.extend(self.awaited(false));
                silent.sort_unstable();
                silent.dedup();
                break Closing {
                    silent,
                    has_abandoned,
                    forced: Vec::new(),
                };
            }
            if !is_active && now > start + Duration::from_millis(1) {
                std::thread::sleep(Duration::from_micros(50));
            } else if !is_active {
                std::thread::yield_now();
            }
        };
        let deadline = if closing.silent.is_empty() {
            deadline
        } else {
            start
        };
        while let Some(open) = self.router.networks.pop() {
            if !open.network.close(deadline) && open.has_peers {
                closing.forced.push(open.kind);
            }
        }
        if let Some(mut shm) = self.router.shm.take() {
            shm.withdraw();
        }
        (self.has_network_peers, self.has_local_peers) = (false, false);
        std::mem::forget(self.engine.abandon());
        closing
    }

    /// The peers whose answer is worth waiting for, although we owe them nothing. Other jobs
    /// close in their own time, and a local peer that is merely busy loses nothing by our going.
    fn awaited(&self, is_patient: bool) -> impl Iterator<Item = PeerId> {
        self.engine.remote_peers().filter(move |&peer| {
            let is_excused = || match (self.router.routes[peer.index()], &self.router.shm) {
                (Route::Shm(link), Some(shm)) => !is_patient && !shm.is_stopped(link),
                _ => false,
            };
            self.peers[peer.index()].1 && self.engine.awaits_answer(peer) && !is_excused()
        })
    }
}

impl Closing {
    pub fn is_graceful(&self) -> bool {
        self.silent.is_empty() && self.forced.is_empty()
    }
}

//! Peers that have finalized, died or been cut off: what that fails, and what the user is told.
//!
//! A death fails every operation that names the peer. A clean end fails its sends, but a receive
//! or a probe only once a blocking call cannot end without it, as the program may well cancel it.

use std::collections::{BTreeMap, HashSet};

use super::client::Completions;
use super::request::Request;
use crate::engine::{Loss, PeerId};
use crate::openmpi::objects::comm::{self, Comm};
use crate::openmpi::output::names::Names;
use crate::openmpi::output::say;
use crate::worker::Worker;

/// This records the peers that can send nothing more.
#[derive(Default)]
pub struct Losses {
    /// Why each failed, or `None` for one that finalized.
    causes: BTreeMap<PeerId, Option<String>>,
    /// Those that may still be running. The launcher sees no death, so it will not end the job.
    cut_off: Vec<PeerId>,
    told_of: HashSet<PeerId>,
    has_given_head_start: bool,
}

impl Losses {
    #[inline(always)]
    pub fn has_any(&self) -> bool {
        !self.causes.is_empty()
    }

    /// Whether nothing more can come from this peer.
    pub fn has_gone(&self, peer: PeerId) -> bool {
        self.causes.contains_key(&peer)
    }

    /// Whether it was lost without finalizing.
    pub fn has_failed(&self, peer: PeerId) -> bool {
        self.causes.get(&peer).is_some_and(Option::is_some)
    }

    /// Why it failed.
    pub fn cause(&self, peer: PeerId) -> Option<&str> {
        self.causes.get(&peer)?.as_deref()
    }

    /// Whether a probe that has found nothing must fail.
    pub fn fails_probe(&self, comm: Comm, source: Option<PeerId>, is_blocking: bool) -> bool {
        match source {
            Some(peer) if is_blocking => self.has_gone(peer),
            Some(peer) => self.has_failed(peer),
            None => self.has_cut_off_member(comm),
        }
    }

    /// Takes the worker's news, which fails the receives that name a peer that has failed.
    pub fn take(&mut self, worker: &mut Worker<Completions>, names: &Names) {
        let mut failed = HashSet::new();
        for (peer, loss) in worker.take_losses() {
            let cause = match loss {
                Loss::Failed(cause) => Some(cause),
                Loss::Closed => None,
            };
            failed.extend(cause.is_some().then_some(peer));
            self.causes.insert(peer, cause);
        }
        if failed.is_empty() {
            return;
        }
        // Perhaps no request names these, and a message of theirs may be gone all the same.
        let used =
            HashSet::<PeerId>::from_iter(worker.engine().link_counts().map(|(peer, _)| peer));
        for peer in failed {
            let is_cut_off = !worker.engine().has_exited(peer);
            self.cut_off.extend(is_cut_off.then_some(peer));
            if is_cut_off || used.contains(&peer) {
                self.tell_of(worker, names, peer);
            }
        }
    }

    /// Fails the receives that the worker leaves to us. Repeating it at each tick spares every new
    /// receive the question.
    pub fn fail_hopeless_receives(&self, worker: &mut Worker<Completions>) {
        if self.has_any() {
            worker.fail_receives(|_, request| self.is_hopeless(request));
        }
    }

    fn is_hopeless(&self, request: &Request) -> bool {
        let operation = request.operation.get();
        match operation.peer() {
            // Nobody cancels a step of a collective.
            Some(peer) => comm::is_internal(operation.tag) && self.has_gone(peer),
            // Its message may have been lost. A window's callback would not look at the error.
            None => self.has_cut_off_member(request.comm()) && !request.view().has_callback(),
        }
    }

    fn has_cut_off_member(&self, comm: Comm) -> bool {
        self.cut_off.iter().any(|peer| comm.peers().contains(peer))
    }

    /// Tells the user why an operation with this peer, or with any source, fails.
    pub fn explain(
        &mut self,
        worker: &mut Worker<Completions>,
        names: &Names,
        peer: Option<PeerId>,
    ) {
        let peers = peer.map_or_else(|| self.cut_off.clone(), |peer| vec![peer]);
        for peer in peers {
            self.tell_of(worker, names, peer);
            if self.has_failed(peer) && !std::mem::replace(&mut self.has_given_head_start, true) {
                worker.client_mut().owe_head_start();
            }
        }
    }

    fn tell_of(&mut self, worker: &Worker<Completions>, names: &Names, peer: PeerId) {
        if self.told_of.insert(peer) {
            let cause = self.cause(peer);
            say::lost_peer(worker, names, peer, cause);
        }
    }
}

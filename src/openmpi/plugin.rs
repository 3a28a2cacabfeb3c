//! All that the plugin holds while MPI runs, and the chores that need the program's own thread.

use std::collections::{HashMap, HashSet};

use super::client::{Mishap, Requests};
use super::ffi::ompi_message_t;
use super::names::Names;
use super::why::Why;
use super::{comm, report};
use crate::engine::{Loss, Outcome, PeerId, Sink};
use crate::worker::{Helper, Worker};

/// coll/adapt starts its next operation from the callback of the last, and Open MPI calls that
/// from inside the start if the request is already complete. So only this many operations of
/// nonblocking collectives may end within their own calls between two polls.
const INSTANT_ENDS: u32 = 32;

pub struct Plugin {
    pub worker: Worker<Requests>,
    /// Changes whenever anything has moved, for waits that share the polling with others.
    pub events: u32,
    /// What is left of `INSTANT_ENDS`.
    pub instant_ends: u32,
    /// Open MPI's polls that have found nothing since one last did.
    pub empty_polls: u32,
    /// Set by a wait that has just polled, and is about to run Open MPI's progress.
    pub has_just_polled: bool,
    pub has_failed_peers: bool,
    pub has_remote_peers: bool,
    /// Set when the user is told of the first crash, for the next thread that reports a request.
    pub owes_head_start: bool,
    pub has_added_procs: bool,
    /// The processes on this host that have our `coll` component. They all have the same set, as
    /// far as they know each other, so they agree on which communicators get it.
    pub has_coll_here: HashSet<PeerId>,
    pub names: Names,
    pub why: Why,
    pub helper: Option<Helper>,
    #[allow(clippy::vec_box, reason = "the program is given their addresses")]
    pub idle_messages: Vec<Box<ompi_message_t>>,
    /// Why peers failed, or `None` for one that closed. The user is told once a request suffers.
    causes: HashMap<PeerId, Option<String>>,
    told_of: HashSet<PeerId>,
}

impl Plugin {
    pub fn new(worker: Worker<Requests>, names: Names) -> Self {
        Self {
            why: Why::default(),
            worker,
            events: 0,
            instant_ends: INSTANT_ENDS,
            empty_polls: 0,
            has_just_polled: false,
            has_failed_peers: false,
            has_remote_peers: false,
            owes_head_start: false,
            has_added_procs: false,
            has_coll_here: HashSet::from([PeerId::SELF]),
            names,
            helper: None,
            idle_messages: Vec::new(),
            causes: HashMap::new(),
            told_of: HashSet::new(),
        }
    }

    /// Polls once, and returns whether anything moved.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        self.instant_ends = INSTANT_ENDS;
        let has_moved = self.worker.progress();
        if has_moved {
            self.note_event();
        }
        has_moved
    }

    /// Call after doing anything that another thread's wait may be waiting for.
    #[inline(always)]
    pub fn note_event(&mut self) {
        self.events = self.events.wrapping_add(1);
        if super::object::is_threaded() {
            self.worker.wake_waiters();
        }
    }

    /// Whether an operation with this tag, which is about to start, may end within its own call.
    #[inline(always)]
    pub fn may_end_at_once(&mut self, tag: i32) -> bool {
        if !comm::is_nonblocking_collective(tag) {
            return true;
        }
        self.events = self.events.wrapping_add(1);
        self.instant_ends = self.instant_ends.saturating_sub(1);
        self.instant_ends > 0
    }

    /// Whether there is anything to report, to the user or to the owner of a request.
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        let engine = &self.worker.engine;
        self.worker.has_ticked | engine.has_losses() | !engine.client.finished.is_empty()
    }

    /// Call before reporting a request: a fatal error handler leaves no second chance to explain.
    #[inline(always)]
    pub fn attend(&mut self) {
        let engine = &self.worker.engine;
        if self.worker.has_ticked | engine.has_losses() | !engine.client.mishaps.is_empty() {
            self.attend_to_trouble();
        }
    }

    #[cold]
    fn attend_to_trouble(&mut self) {
        let has_ticked = std::mem::take(&mut self.worker.has_ticked);
        if self.worker.engine.client.is_muted {
            return;
        }
        if self.worker.engine.has_losses() {
            self.fail_receives_from_the_lost();
        }
        for mishap in std::mem::take(&mut self.worker.engine.client.mishaps) {
            match mishap {
                Mishap::Truncated(request, envelope) => {
                    if request.comm().is_fatal(comm::tag(envelope.key)) {
                        report::truncation(&self.names, envelope, request.capacity());
                    }
                }
                Mishap::Failed(request) => match request.operation.get().peer {
                    Some(peer) => self.tell_of(peer),
                    None => (self.causes.clone().into_keys()).for_each(|peer| self.tell_of(peer)),
                },
            }
        }
        if has_ticked {
            self.watch_silent_peers();
            self.why.tick(&mut self.worker, &self.names, self.events);
        }
    }

    fn fail_receives_from_the_lost(&mut self) {
        let losses = self.worker.engine.take_losses().into_iter();
        self.causes.extend(losses.map(|(peer, loss)| match loss {
            Loss::Failed(cause) => (peer, Some(cause)),
            Loss::Closed => (peer, None),
        }));
        self.has_failed_peers = true;
        self.worker
            .engine
            .end_receives(Outcome::Failed, |_, request| {
                (request.operation.get().peer).is_some_and(|peer| self.causes.contains_key(&peer))
            });
        self.note_event();
    }

    /// The engine does not know which peer a receive names, so it cannot have a network probe it.
    fn watch_silent_peers(&mut self) {
        if self.has_remote_peers {
            let posted = self.worker.engine.posted_receives().into_iter();
            let peers = posted.filter_map(|(_, request)| request.operation.get().peer);
            for peer in peers.collect::<HashSet<_>>() {
                self.worker.watch(peer);
            }
        }
    }

    /// Whether nothing more can come from this peer.
    #[inline(always)]
    pub fn has_lost(&self, peer: Option<PeerId>) -> bool {
        self.has_failed_peers && peer.is_some_and(|peer| !self.worker.engine.is_open(peer))
    }

    /// Whether it was lost without closing.
    pub fn has_died(&self, peer: PeerId) -> bool {
        self.causes.get(&peer).is_some_and(Option::is_some)
    }

    #[cold]
    pub fn tell_of(&mut self, peer: PeerId) {
        if self.told_of.insert(peer) {
            let cause = self.causes.get(&peer).and_then(Option::as_deref);
            report::lost_peer(&self.worker, &self.names, peer, cause);
            self.owes_head_start |= self.told_of.len() == 1 && cause.is_some();
        }
    }
}

//! All that the plugin holds while MPI runs, and the chores that need the program's own thread.

use super::abi::ffi::ompi_message_t;
use super::coll::Collectives;
use super::objects::{comm, threads};
use super::observe::why::{Rank, Why};
use super::output::names::Names;
use super::output::say;
use super::p2p::client::{Completions, Mishap};
use super::p2p::losses::Losses;
use crate::engine::{PeerId, Sink};
use crate::worker::{Helper, Worker};

/// The plugin is a rank's worker, with what joins it to Open MPI.
pub struct Plugin {
    pub worker: Worker<Completions>,
    /// Changes whenever anything has moved, for waits that share the polling with others.
    pub events: u32,
    /// Set by a call that has just polled, and is about to run Open MPI's progress.
    pub has_just_polled: bool,
    pub has_remote_peers: bool,
    pub has_added_procs: bool,
    pub coll: Collectives,
    pub losses: Losses,
    pub names: Names,
    pub why: Why,
    pub helper: Option<Helper>,
    #[allow(clippy::vec_box, reason = "the program is given their addresses")]
    pub idle_messages: Vec<Box<ompi_message_t>>,
}

impl Plugin {
    pub fn new(worker: Worker<Completions>, names: Names) -> Self {
        Self {
            why: Why::default(),
            coll: Collectives::new(&worker),
            worker,
            events: 0,
            has_just_polled: false,
            has_remote_peers: false,
            has_added_procs: false,
            losses: Losses::default(),
            names,
            helper: None,
            idle_messages: Vec::new(),
        }
    }

    /// Polls once, and returns whether anything moved.
    #[inline(always)]
    pub fn poll(&mut self) -> bool {
        self.worker.client_mut().note_poll();
        let has_moved = self.worker.progress();
        if has_moved {
            self.note_event();
        }
        has_moved | self.advance_collectives()
    }

    /// Polls the nonblocking collectives, and returns whether any moved.
    #[inline(always)]
    pub fn advance_collectives(&mut self) -> bool {
        let has_moved = self.coll.is_active() && self.coll.advance(&mut self.worker, &self.losses);
        if has_moved {
            self.note_event();
        }
        has_moved
    }

    /// Call after doing anything that another thread's wait may be waiting for.
    #[inline(always)]
    pub fn note_event(&mut self) {
        self.events = self.events.wrapping_add(1);
        if threads::is_threaded() {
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
        self.worker.client_mut().count_collective_start()
    }

    /// Whether there is anything to report, to the user or to the owner of a request.
    #[inline(always)]
    pub fn has_news(&self) -> bool {
        self.worker.needs_attention() | self.worker.client().has_queued() | self.coll.has_news()
    }

    /// Call before reporting a request: a fatal error handler leaves no second chance to explain.
    /// Returns whether there was anything to attend to.
    #[inline(always)]
    pub fn attend(&mut self) -> bool {
        let is_needed = self.worker.needs_attention() | self.worker.client().has_mishaps();
        if is_needed {
            self.attend_to_trouble();
        }
        is_needed
    }

    #[cold]
    fn attend_to_trouble(&mut self) {
        let has_ticked = self.worker.take_tick();
        if self.worker.client().is_muted() {
            return;
        }
        let has_losses = self.worker.has_losses();
        if has_losses {
            self.losses.take(&mut self.worker, &self.names);
            self.note_event();
        }
        if has_losses || has_ticked {
            self.losses.fail_hopeless_receives(&mut self.worker);
        }
        for mishap in self.worker.client_mut().take_mishaps() {
            match mishap {
                Mishap::Truncated(request, envelope) => {
                    if !request.is_followed() && request.comm().is_fatal(comm::tag(envelope.key)) {
                        say::truncation(&self.names, envelope, request.capacity());
                    }
                }
                Mishap::Failed(request) => self.explain_failure(request.source()),
            }
        }
        if has_ticked {
            let events = self.events;
            let (why, mut rank) = self.for_diagnosis();
            why.tick(&mut rank, events);
        }
    }

    pub fn for_diagnosis(&mut self) -> (&mut Why, Rank<'_>) {
        let Self {
            why,
            worker,
            names,
            losses,
            coll,
            ..
        } = self;
        (
            why,
            Rank {
                worker,
                names,
                losses,
                coll,
            },
        )
    }

    /// Call before an operation with this peer, or with any source, fails for a lost peer.
    #[cold]
    pub fn explain_failure(&mut self, peer: Option<PeerId>) {
        self.losses.explain(&mut self.worker, &self.names, peer);
    }
}

//! Polling the transports: for the program, for the helper, and before a sleep.

use std::time::Duration;

use rustix::time::ClockId;

use super::Worker;
use super::router::Route;
use super::wait::{Due, PollLoop, Turn, Unannounced, WaitKind};
use crate::engine::{Client, PeerId};
use crate::sys::sync::PresenceHandle;
use crate::transport::network::Wakeup;
use crate::transport::shm::{self, Caller, Shm};

impl<C: Client> Worker<C> {
    /// Sends what the last call into the engine has queued.
    #[inline(always)]
    pub fn flush(&mut self) {
        if self.engine.has_work() || self.engine.awaits_credit() {
            self.flush_work();
        }
    }

    #[inline(never)]
    fn flush_work(&mut self) {
        self.engine.flush(&mut self.router);
        self.publish_backlog();
        if self.settings.progress_thread && self.has_transfers() {
            self.wake_waiters();
        }
    }

    /// Sends what it can of the engine's notes, and has their readers woken. Returns whether any
    /// are left.
    pub fn flush_notes(&mut self) -> bool {
        let readers = self.engine.note_backlog();
        self.engine.flush_notes(&mut self.router);
        readers.into_iter().for_each(|peer| self.wake_peer(peer));
        !self.engine.note_backlog().is_empty()
    }

    #[inline(never)]
    fn resume_work(&mut self) -> bool {
        let has_moved = self.engine.resume(&mut self.router);
        self.publish_backlog();
        has_moved
    }

    fn publish_backlog(&self) {
        let has_backlog = self.engine.has_work() || self.engine.awaits_credit();
        self.presence().set_backlog(has_backlog);
    }

    /// Polls every transport once, and sends what it can. Returns whether anything moved.
    #[inline(always)]
    pub fn progress(&mut self) -> bool {
        let polls = self.presence().beat();
        let mut has_moved = self.router.shm.as_ref().is_some_and(Shm::is_ready) && self.poll_shm();
        if self.has_network_peers {
            has_moved |= self.poll_networks(has_moved);
        }
        if self.pace.is_clock_due(polls, has_moved) {
            self.watch_clock();
        }
        (self.engine.has_work() && self.resume_work()) | has_moved
    }

    /// The same, skipping nothing, for a caller that polls seldom.
    pub fn progress_fully(&mut self) -> bool {
        self.router.has_used_network = true;
        self.watch_clock();
        self.progress()
    }

    /// For a call that will poll until its `end_wait`, and so needs no helper meanwhile.
    #[inline(always)]
    pub fn begin_wait(&mut self) {
        self.router.is_in_wait = true;
    }

    /// Leaves to the helper whatever the wait has begun and not finished.
    #[inline(always)]
    pub fn end_wait(&mut self) {
        self.router.is_in_wait = false;
        if self.router.may_need_helper {
            self.hand_over();
        }
    }

    #[inline(never)]
    fn hand_over(&mut self) {
        self.router.may_need_helper = false;
        if self.router.has_unfinished() {
            self.presence().rouse_helper();
        }
    }

    /// Takes in all that local peers have written so far, however much more they go on to write.
    pub fn take_local_arrivals(&mut self) {
        // Each poll takes at least one record from every ring that has any.
        for _ in 0..shm::MOST_CELLS {
            if !self.poll_shm() {
                break;
            }
        }
        self.flush();
    }

    /// Whether a wait that spins keeps no other rank from running.
    pub fn may_spin(&self) -> bool {
        self.crowding.may_spin()
    }

    /// As [`Crowding::quick_yields`](super::wait::Crowding::quick_yields).
    #[inline(always)]
    pub fn quick_yields(&self) -> u32 {
        self.crowding.quick_yields()
    }

    #[inline(never)]
    fn poll_shm(&mut self) -> bool {
        (self.router.shm.as_mut()).is_some_and(|shm| shm.poll(&mut self.engine))
    }

    #[inline(never)]
    fn poll_networks(&mut self, was_local_busy: bool) -> bool {
        if self.has_local_peers {
            let was_used = std::mem::take(&mut self.router.has_used_network);
            if !self.pace.is_network_due(was_local_busy, was_used) {
                return false;
            }
        }
        let has_moved = self.router.poll_networks(&mut self.engine);
        if has_moved && !self.callers.is_empty() {
            self.answer_calls();
        }
        self.pace.note_network_poll(has_moved);
        self.network_moves += u64::from(has_moved);
        has_moved
    }

    #[inline(never)]
    fn watch_clock(&mut self) {
        // This clock is several times cheaper than `Instant::now`.
        let now = rustix::time::clock_gettime(ClockId::MonotonicCoarse);
        let due = self.pace.on_clock(now, self.router.presence.heartbeat());
        if due.wakes_peers | due.upkeep {
            self.do_duties(due);
        }
    }

    /// Apart, so that a look at the clock saves few registers.
    #[inline(never)]
    fn do_duties(&mut self, due: Due) {
        if due.wakes_peers {
            self.wake_absent_peers();
        }
        if due.upkeep {
            self.has_ticked = true;
            self.engine.upkeep(self.pace.now());
            if self.has_network_peers {
                let routes = &self.router.routes;
                let is_remote = |peer: PeerId| matches!(routes[peer.index()], Route::Network(..));
                self.engine.request_receipts(is_remote);
            }
            self.publish_backlog();
            self.watch_networks();
            self.age_callers();
            if let Some(shm) = &mut self.router.shm {
                shm.upkeep();
            }
        }
    }

    /// Has the networks probe the silent peers that we depend on.
    fn watch_networks(&mut self) {
        if self.has_network_peers && self.engine.has_unfinished() {
            for peer in self.engine.unfinished_peers() {
                self.watch(peer);
            }
        }
    }

    /// Wakes local peers that are away and hold us up. Returns when to look again, if at all.
    fn wake_absent_peers(&mut self) -> Option<Duration> {
        let engine = &self.engine;
        (self.router.shm.as_mut())?.wake_absent_peers(|peer| engine.depends_on(peer))
    }

    /// One turn of the helper, which ends early once the program `is_waiting` for the lock.
    pub fn helper_turn(&mut self, is_waiting: impl Fn() -> bool) -> Turn {
        if !self.settings.progress_thread {
            self.set_caller(Caller::Helper);
        }
        let (mut has_moved, mut polls) = (false, PollLoop::new(WaitKind::Helper));
        let is_interrupted = loop {
            let has_moved_now = self.progress_fully();
            has_moved |= has_moved_now;
            if !polls.next(self, has_moved_now) && !has_moved_now {
                break false;
            }
            if is_waiting() {
                break true;
            }
        };
        self.set_caller(Caller::Program);
        if has_moved && !self.settings.progress_thread {
            self.wake_waiters();
        }
        let is_unfinished = self.router.has_unfinished()
            || self.settings.progress_thread
                && (self.wake_absent_peers().is_some() || self.has_transfers());
        match () {
            () if is_interrupted => Turn::Interrupted,
            () if has_moved && (self.has_network_peers || self.settings.progress_thread) => {
                Turn::Again
            }
            () if is_unfinished => Turn::Unfinished,
            // Recalling credit and fetching go by the tick, which no peer rings for.
            () if self.has_network_peers || self.engine.may_yet_fetch() => Turn::Listening,
            () => Turn::Idle,
        }
    }

    fn set_caller(&mut self, caller: Caller) {
        if let Some(shm) = &mut self.router.shm {
            shm.set_caller(caller);
        }
    }

    /// Call with the doorbell armed. Returns what no peer will ring for, or `None` if there is
    /// work at hand. `is_polled` is the caller's own share.
    pub(super) fn prepare_to_sleep(&mut self, is_polled: bool) -> Option<Unannounced> {
        self.watch_clock();
        let mut work = Unannounced {
            next_wake: self.wake_absent_peers(),
            has_transfers: self.has_transfers(),
            is_polled,
        };
        self.router.has_used_network = true;
        for open in self
            .router
            .networks
            .iter_mut()
            .filter(|open| open.has_peers)
        {
            let is_watched = match open.network.arm() {
                Wakeup::Busy => return None,
                Wakeup::None => false,
                Wakeup::Descriptor(descriptor) => {
                    self.network_bell.wake_when_readable(descriptor).is_ok()
                }
            };
            work.is_polled |= !is_watched || open.network.has_unfinished();
        }
        Some(work)
    }

    /// Whether a matched message is on its way, or a send is waiting to leave.
    pub(super) fn has_transfers(&self) -> bool {
        self.engine.has_work()
            || self.engine.has_matched_receives()
            || self.router.shm.as_ref().is_some_and(Shm::has_transfers)
    }

    /// Whether much payload has moved since the last call.
    pub(super) fn has_moved_bulk(&mut self) -> bool {
        let bulk_steps = self.router.shm.as_ref().map_or(0, Shm::bulk_steps)
            + self.network_moves
            + self.engine.counters().fragments_sent as u64;
        std::mem::replace(&mut self.bulk_steps, bulk_steps) != bulk_steps
    }

    #[inline(always)]
    pub fn presence(&self) -> &PresenceHandle {
        &self.router.presence
    }

    /// Call, under the lock, after doing what another thread's blocking call may be waiting for.
    #[inline(always)]
    pub fn wake_waiters(&self) {
        self.presence().waiters.ring_unfenced();
    }

    /// Wakes a local peer that sleeps in a blocking call. Call after publishing what it waits for.
    #[inline(always)]
    pub fn ring(&self, peer: PeerId) {
        if let Some(presence) = self.router.presence_of(peer) {
            presence.waiters.ring_unfenced();
        }
    }

    /// Makes a local peer read what we have sent it, even while its program is outside MPI.
    pub fn wake_peer(&self, peer: PeerId) {
        if let Some(presence) = self.router.presence_of(peer) {
            presence.wake();
        }
    }

    /// Has a network probe this peer if it is silent. Repeat it at each tick while the wait lasts.
    pub fn watch(&mut self, peer: PeerId) {
        if let Some(network) = self.router.network(peer) {
            network.watch(peer);
        } else if let Some(caller) = self.callers.get_mut(&peer) {
            caller.is_watched = true;
        }
    }
}

//! All that the plugin holds, and the chores that need the program's own thread.

use std::collections::{HashMap, HashSet};
use std::ffi::c_int;
use std::time::Duration;

use super::names::Names;
use super::requests::{Mishap, Requests};
use super::stall::StallWatch;
use super::{envelope, ffi, light, peers, report};
use crate::endpoint::{Helper, Worker};
use crate::engine::{Loss, Outcome, PeerId};

/// Lets the launcher see a rank's crash first, so that it reports that and not our error.
const HEAD_START: Duration = Duration::from_millis(500);

pub struct Plugin {
    pub worker: Worker<Requests>,
    pub names: Names,
    pub lights: light::Pool,
    pub stall: StallWatch,
    pub helper: Option<Helper>,
    /// The program's polls, and those of them that found nothing since one last did.
    pub polls: u32,
    pub empty_polls: u32,
    pub has_added_procs: bool,
    pub has_failed_peers: bool,
    /// Why peers failed, or `None` for one that closed. The user is told once a request suffers from it.
    causes: HashMap<PeerId, Option<String>>,
    told_of: HashSet<PeerId>,
}

impl Plugin {
    pub fn new(worker: Worker<Requests>, names: Names) -> Self {
        Self {
            stall: StallWatch::new(worker.settings().stall_report),
            worker,
            names,
            lights: light::Pool::default(),
            helper: None,
            polls: 0,
            empty_polls: 0,
            has_added_procs: false,
            has_failed_peers: false,
            causes: HashMap::new(),
            told_of: HashSet::new(),
        }
    }

    /// Call before any callback runs: a fatal error handler leaves no second chance to explain.
    #[inline(always)]
    pub fn attend_if_needed(&mut self) {
        if self.needs_attention() {
            self.attend();
        }
    }

    #[inline(always)]
    pub fn needs_attention(&self) -> bool {
        let engine = &self.worker.engine;
        self.worker.has_ticked | engine.has_losses() | !engine.client.mishaps.is_empty()
    }

    #[cold]
    fn attend(&mut self) {
        if self.worker.engine.client.is_muted {
            return;
        }
        if self.worker.engine.has_losses() {
            self.fail_receives_from_the_dead();
        }
        for mishap in std::mem::take(&mut self.worker.engine.client.mishaps) {
            match mishap {
                Mishap::Truncated {
                    comm,
                    envelope,
                    room,
                } if is_fatal(comm, envelope::tag(envelope.key)) => {
                    report::truncation(self, envelope, room);
                }
                Mishap::Truncated { .. } => {}
                Mishap::SendFailed(peer) => self.tell_of(peer),
                Mishap::ReceiveFailed => self.tell_of_failures(),
            }
        }
        if std::mem::take(&mut self.worker.has_ticked) {
            self.stall.check(&self.worker, &self.names);
        }
    }

    fn fail_receives_from_the_dead(&mut self) {
        let losses = self.worker.engine.take_losses().into_iter();
        self.causes.extend(losses.map(|(peer, loss)| match loss {
            Loss::Failed(cause) => (peer, Some(cause)),
            Loss::Closed => (peer, None),
        }));
        self.has_failed_peers = true;
        self.worker
            .engine
            .end_receives(Outcome::Failed, |pattern, receive| {
                // SAFETY: a posted receive's communicator is alive, and has the rank that it names.
                let peer = envelope::wanted_source(pattern)
                    .and_then(|rank| unsafe { peers::known(receive.comm(), rank) });
                peer.is_some_and(|peer| self.causes.contains_key(&peer))
            });
    }

    /// # Safety
    /// The communicator must be alive, and `source` one of its ranks or `MPI_ANY_SOURCE`.
    #[cold]
    pub unsafe fn has_failed(&self, comm: *mut ffi::ompi_communicator_t, source: c_int) -> bool {
        // SAFETY: the caller vouches for both.
        source >= 0
            && unsafe { peers::known(comm, source) }
                .is_some_and(|peer| !self.worker.engine.is_open(peer))
    }

    pub fn tell_of_failures(&mut self) {
        for peer in self.causes.keys().copied().collect::<Vec<_>>() {
            self.tell_of(peer);
        }
    }

    fn tell_of(&mut self, peer: PeerId) {
        if self.told_of.insert(peer) {
            let cause = self.causes.get(&peer).and_then(Option::as_deref);
            report::lost_peer(self, peer, cause);
            if self.told_of.len() == 1 && cause.is_some() {
                std::thread::sleep(HEAD_START);
            }
        }
    }
}

fn is_fatal(comm: *mut ffi::ompi_communicator_t, tag: c_int) -> bool {
    // SAFETY: the receive's callback has yet to run, so its communicator is alive.
    unsafe {
        // Open MPI 4.1 gives a nonblocking collective's error to MPI_COMM_WORLD.
        match cfg!(not(ompi5)) && tag <= ffi::tagmq_first_nonblocking_tag() {
            true => ffi::tagmq_is_world_fatal(),
            false => ffi::tagmq_is_fatal(comm),
        }
    }
}

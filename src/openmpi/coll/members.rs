//! How a member waits for the others of its communicator, wakes them, and learns of a death.

use std::ffi::c_int;
use std::io;

use super::comm::Comm;
use super::lock::lock;
use super::plugin::Plugin;
use super::profile;
use super::wait::{self, Awaited};
use super::{completion, ffi, memory, report, series};
use crate::coll::{Failure, Scheduler};
use crate::engine::PeerId;
use crate::transport::Kind;

/// Looks at a stamp this often, for about a microsecond, before it also polls for messages.
const QUICK_LOOKS: u32 = 48;

/// A member that never has to wait runs Open MPI's progress once in so many calls.
const CALLS_PER_PROGRESS: u32 = 64;

pub struct Members {
    comm: Comm,
    call: &'static str,
    calls: u32,
    /// As the last long wait found. It is false where ranks share a core.
    may_spin: bool,
}

impl Members {
    /// Fails if this process cannot take part in a shared area.
    pub fn new(comm: Comm) -> io::Result<Self> {
        if memory::has_checker() {
            return Err(io::Error::other("a memory checker watches this process"));
        }
        let plugin = lock();
        let is_near =
            |peer| peer == PeerId::SELF || plugin.worker.transport_to(peer) == Some(Kind::Shm);
        if !comm.peers().all(is_near) {
            return Err(io::Error::other("some member is not reached by shm"));
        }
        Ok(Self {
            comm,
            call: "",
            calls: 0,
            may_spin: plugin.worker.may_spin(),
        })
    }

    #[inline(always)]
    pub fn enter(&mut self, call: &'static str) {
        (self.call, self.calls) = (call, self.calls.wrapping_add(1));
        if self.calls.is_multiple_of(CALLS_PER_PROGRESS) {
            wait::run_open_mpi();
        }
    }

    /// Tells the user, and returns the error's code.
    #[cold]
    pub fn explain(&self, failure: Failure) -> c_int {
        let mut plugin = lock();
        if failure == Failure::Length {
            let text = format!(
                "the members of {} have given different lengths to a collective, so {} fails; \
                 check the counts and datatypes",
                plugin.names.comm(self.comm.context()),
                self.call,
            );
            report::say(&plugin.names, &text);
            return ffi::MPI_ERR_TRUNCATE as c_int;
        }
        if !self.comm.peers().any(|peer| plugin.has_lost(Some(peer))) {
            // Another member noticed first. After the pause, a poll shows us too.
            plugin.owes_head_start = true;
            plugin = completion::report(plugin);
            plugin.worker.progress_fully();
            plugin = completion::report(plugin);
        }
        for peer in self.comm.peers() {
            if plugin.has_lost(Some(peer)) {
                plugin.tell_of(peer);
            }
        }
        completion::report(plugin);
        series::PEER_FAILED
    }

    #[inline(never)]
    fn wait_with_progress(
        &mut self,
        member: c_int,
        is_ready: impl Fn() -> bool,
        watch: impl Fn(),
    ) -> Result<(), Failure> {
        let comm = self.comm;
        // A member that has finalized may have done its part first.
        let is_hopeless = |plugin: &Plugin| {
            plugin.has_failed_peers
                && (plugin.has_lost(Some(comm.peer(member)))
                    || comm.peers().any(|peer| plugin.has_died(peer)))
        };
        let plugin = wait::until(lock(), Awaited::Collective { comm, member }, |plugin| {
            if plugin.worker.presence().waiters.is_armed() {
                watch();
            }
            is_ready() || is_hopeless(plugin)
        });
        self.may_spin = plugin.worker.may_spin();
        match is_hopeless(&plugin) {
            true => Err(Failure::Death),
            false => Ok(()),
        }
    }
}

impl Scheduler for Members {
    #[inline(always)]
    fn wait(
        &mut self,
        member: usize,
        is_ready: impl Fn() -> bool,
        watch: impl Fn(),
    ) -> Result<(), Failure> {
        for _ in 0..if self.may_spin { QUICK_LOOKS } else { 0 } {
            if is_ready() {
                return Ok(());
            }
            std::hint::spin_loop();
        }
        let member = member as c_int;
        profile::waiting_for(self.comm.peer(member), || {
            self.wait_with_progress(member, is_ready, watch)
        })
    }

    fn wake(&mut self, member: usize) {
        lock().worker.ring(self.comm.peer(member as c_int));
    }
}

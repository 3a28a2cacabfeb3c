//! How a member waits for the others of its communicator, wakes them, and learns of a death.

use std::ffi::c_int;
use std::io;

use crate::coll::{Failure, Scheduler};
use crate::engine::PeerId;
use crate::openmpi::abi::{abi, ffi};
use crate::openmpi::lock::lock;
use crate::openmpi::objects::comm::Comm;
use crate::openmpi::objects::memory;
use crate::openmpi::observe::account;
use crate::openmpi::output::say;
use crate::openmpi::p2p::wait::{self, Awaited};
use crate::openmpi::p2p::{completion, progress};
use crate::openmpi::plugin::Plugin;
use crate::transport::Kind;

/// Looks at a stamp this often, for about a microsecond, before it also polls for messages.
const QUICK_LOOKS: u32 = 48;

pub struct Members {
    comm: Comm,
    call: &'static str,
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
        if !comm.peers().iter().copied().all(is_near) {
            return Err(io::Error::other("some member is not reached by shm"));
        }
        Ok(Self {
            comm,
            call: "",
            may_spin: plugin.worker.may_spin(),
        })
    }

    #[inline(always)]
    pub fn enter(&mut self, call: &'static str) {
        self.call = call;
        progress::count_call();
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
            say::line(&plugin.names, &text);
            return ffi::MPI_ERR_TRUNCATE as c_int;
        }
        if !self
            .comm
            .peers()
            .iter()
            .any(|&peer| plugin.losses.has_gone(peer))
        {
            // Another member noticed first. After the pause, a poll shows us too.
            plugin.worker.client_mut().owe_head_start();
            plugin = completion::report(plugin);
            plugin.worker.progress_fully();
            plugin = completion::report(plugin);
        }
        for &peer in self.comm.peers() {
            if plugin.losses.has_gone(peer) {
                plugin.explain_failure(Some(peer));
            }
        }
        completion::report(plugin);
        abi().peer_failed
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
            plugin.losses.has_any()
                && (plugin.losses.has_gone(comm.peer(member))
                    || comm
                        .peers()
                        .iter()
                        .any(|&peer| plugin.losses.has_failed(peer)))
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
        account::waiting_for(self.comm.peer(member), || {
            self.wait_with_progress(member, is_ready, watch)
        })
    }

    fn wake(&mut self, member: usize) {
        lock().worker.ring(self.comm.peer(member as c_int));
    }
}

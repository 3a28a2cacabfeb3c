//! Polling a call of any form, under the lock, on any thread.

use std::ffi::c_int;

use super::group::Group;
use super::operation::Function;
use crate::coll::{Awaited, Call, Failure};
use crate::openmpi::p2p::client::Completions;
use crate::openmpi::p2p::losses::Losses;
use crate::worker::Worker;

pub type Outcome = Result<(), Failure>;

/// A step is how far a poll has taken a call.
#[derive(Clone, Copy)]
pub enum Step {
    Ended(Outcome),
    /// An operation here is the user's.
    Awaits(Awaited),
}

/// A running call is one that has started and not ended.
#[derive(Clone, Copy)]
pub struct Running<'a> {
    pub group: &'a Group,
    pub function: Option<Function>,
    pub call: &'a Call<'a>,
}

impl Running<'_> {
    /// Makes attempts for as long as that needs no waiting. Returns what the call then awaits.
    #[inline(always)]
    pub fn attempt(
        self,
        worker: &mut Worker<Completions>,
        losses: &Losses,
        mut attempt: impl FnMut() -> bool,
    ) -> Option<Awaited> {
        // SAFETY: we hold it, and leave it alone, while the call runs.
        unsafe { self.group.port.shared.lend(worker) };
        while !attempt() {
            if let Some(awaited) = self.must_wait(losses) {
                return Some(awaited);
            }
        }
        None
    }

    /// Call after an attempt has failed. `None` means that another is worth making at once.
    #[inline(always)]
    pub fn must_wait(self, losses: &Losses) -> Option<Awaited> {
        match (self.call.awaited(), self.function) {
            (Awaited::Operation { from, into }, Some(function)) if !function.is_users() => {
                function.apply(from, into);
                self.call.resume();
                None
            }
            (awaited, _) if losses.has_any() && give_up(self.group, awaited, losses) => None,
            (awaited, _) => Some(awaited),
        }
    }
}

/// Fails the team, and says so, if a wait is newly hopeless. A member that has finalized may have
/// done its part first, so that counts only if we wait for it.
#[cold]
fn give_up(group: &Group, awaited: Awaited, losses: &Losses) -> bool {
    let comm = group.port.comm;
    let is_hopeless = !group.team.has_failed()
        && awaited.rank().is_some_and(|rank| {
            losses.has_gone(comm.peer(rank as c_int))
                || comm.peers().iter().any(|&peer| losses.has_failed(peer))
        });
    if is_hopeless {
        group.team.fail(Failure::Death);
    }
    is_hopeless
}

//! Polling a call of any form, under the lock, on any thread.

use std::ffi::c_int;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use super::group::Group;
use super::plan::Plan;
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
pub struct Running<'a, F: ?Sized> {
    pub group: &'a Group,
    pub plan: &'a Plan,
    pub call: &'a Call<'a>,
    pub future: Pin<&'a mut F>,
}

impl<F: Future<Output = Outcome> + ?Sized> Running<'_, F> {
    /// Takes the call as far as it will go without waiting.
    #[inline(always)]
    pub fn step(&mut self, worker: &mut Worker<Completions>, losses: &Losses) -> Step {
        loop {
            let poll = || (self.future.as_mut()).poll(&mut Context::from_waker(Waker::noop()));
            if let Poll::Ready(outcome) = self.group.port.shared.lend(worker, poll) {
                return Step::Ended(outcome);
            }
            match (self.call.awaited(), &self.plan.reducer) {
                (Awaited::Operation { from, into }, Some(reducer)) if !reducer.is_users() => {
                    reducer.apply(from, into);
                    self.call.resume();
                }
                (awaited, _) if losses.has_any() && give_up(self.group, awaited, losses) => {}
                (awaited, _) => return Step::Awaits(awaited),
            }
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

//! Makes a long blocking call known, so that the rank can say what it waits for.

use std::time::Duration;

use super::calls::Observed;
use super::waits::Wanted;
use super::{account, state};
use crate::diagnose::why::Until;
use crate::openmpi::abi::ffi;
use crate::openmpi::coll;
use crate::openmpi::lock::Guard;
use crate::openmpi::objects::any_request::AnyRequest;
use crate::openmpi::objects::comm;
use crate::openmpi::output::log;
use crate::openmpi::p2p::observer::Unobserved;
use crate::openmpi::p2p::pool::Pool;
use crate::openmpi::plugin::Plugin;
use crate::openmpi::tables;

/// A whole interval between ticks lies within a call that has seen this many.
const LONG_WAIT: u32 = 2;

/// A `Watch` follows one blocking call.
pub struct Watch {
    /// The count of ticks when it began, or at its last turn once it is long.
    ticks: u32,
    id: Option<u64>,
    /// An answer waits for its next turns, so it must make them without any pause. On a crowded
    /// core, the yields between them would outlast the asker's patience.
    pub is_hurried: bool,
}

impl Watch {
    #[inline(always)]
    pub fn new(plugin: &mut Plugin) -> Self {
        plugin.why.waits = plugin.why.waits.wrapping_add(1);
        Self::paused(plugin);
        let ticks = plugin.why.ticks;
        Self {
            ticks,
            id: None,
            is_hurried: false,
        }
    }

    /// Call after each pause, and before the poll that follows it.
    #[inline(always)]
    pub fn paused(plugin: &Plugin) {
        if account::is_open() {
            let events = plugin.events.wrapping_add(plugin.coll.moves() as u32);
            account::paused(events, plugin.worker.engine().is_moving());
        }
    }

    /// Call after each run of Open MPI's progress. The caller must look at its condition again
    /// before the next.
    #[inline(always)]
    pub fn turn(
        &mut self,
        plugin: Guard,
        describe: impl FnOnce() -> (Until, Vec<Wanted>),
    ) -> Guard {
        match self.id.is_some() || plugin.why.ticks.wrapping_sub(self.ticks) >= LONG_WAIT {
            true => self.long_turn(plugin, describe),
            false => plugin,
        }
    }

    #[cold]
    fn long_turn(
        &mut self,
        mut guard: Guard,
        describe: impl FnOnce() -> (Until, Vec<Wanted>),
    ) -> Guard {
        let id = *self.id.get_or_insert_with(|| guard.why.block());
        let plugin = &mut *guard;
        let has_ticked = std::mem::replace(&mut self.ticks, plugin.why.ticks) != plugin.why.ticks;
        if has_ticked || plugin.why.wants_turns() || !plugin.worker.client().notes.is_empty() {
            let (until, wanted) = describe();
            let (why, mut rank) = plugin.for_diagnosis();
            why.turn(&mut rank, id, until, wanted);
        }
        self.is_hurried = plugin.why.wants_turns();
        follow_up(guard)
    }

    #[inline(always)]
    pub fn end(&self, plugin: &mut Plugin) {
        if let Some(id) = self.id {
            plugin.why.unblock(id);
        }
    }
}

/// Does what diagnosis has decided, and has left to one of the program's threads.
#[cold]
pub fn follow_up(mut plugin: Guard) -> Guard {
    if let Some(is_observed) = plugin.why.take_switch() {
        install(is_observed, plugin.pool());
    }
    let is_aborter = plugin.why.must_abort();
    match plugin.why.is_job_ending() {
        true => plugin.unlocked(|| end_with_the_job(is_aborter)),
        false => plugin,
    }
}

/// PMIx 4.2 frees a fence twice if it loses the ranks inside it together with the last one outside
/// it, and mpirun then crashes or never ends. So those in `MPI_Finalize` go first, once the others
/// have stopped polling and cannot take that for a death.
fn end_with_the_job(is_aborter: bool) {
    std::thread::sleep(Duration::from_millis(match is_aborter {
        _ if state::is_finalizing() => 250,
        true => 600,
        false => 10_000,
    }));
    match is_aborter {
        true => comm::abort_job(),
        false => log::exit(""),
    }
}

pub fn install(is_observed: bool, pool: &mut Pool) {
    match is_observed {
        true => tables::install::<Observed>(pool),
        false => tables::install::<Unobserved>(pool),
    }
}

/// Those of a wait call's requests that hold it up.
pub fn wanted(requests: &[AnyRequest], until: Until) -> Vec<Wanted> {
    let active = requests.iter().filter(|request| !request.is_inactive());
    let wanted = active.filter_map(|request| match request.class().0 {
        _ if request.is_complete() => (until == Until::Any).then_some(Wanted::Foreign),
        ffi::OMPI_REQUEST_PML => Some(Wanted::Request(request.raw().addr())),
        ffi::OMPI_REQUEST_COLL if coll::requests::is_ours(*request) => {
            Some(Wanted::OwnCollective(request.raw().addr()))
        }
        // Some components leave its communicator unset, so that is only compared.
        ffi::OMPI_REQUEST_COLL => Some(Wanted::Collective(request.comm().addr())),
        _ => Some(Wanted::Foreign),
    });
    wanted.collect()
}

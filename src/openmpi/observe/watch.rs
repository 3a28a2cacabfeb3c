//! Makes a long blocking call known, so that the rank can say what it waits for.

use super::state::Wanted;
use crate::diagnose::why::{Idle, Stack, Until};
use crate::openmpi::abi::ffi;
use crate::openmpi::lock::Guard;
use crate::openmpi::objects::any_request::AnyRequest;
use crate::openmpi::objects::comm;
use crate::openmpi::plugin::Plugin;

/// A whole interval between ticks lies within a call that has seen this many.
const LONG_WAIT: u32 = 2;

/// The state of one blocking call.
pub struct Watch {
    /// The count of ticks when it began, or at its last turn once it is long.
    ticks: u32,
    id: Option<u64>,
}

impl Watch {
    #[inline(always)]
    pub fn new(plugin: &mut Plugin) -> Self {
        plugin.why.waits = plugin.why.waits.wrapping_add(1);
        let ticks = plugin.why.ticks;
        Self { ticks, id: None }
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
        let id = match self.id {
            Some(id) => id,
            None => {
                // Naming a frame takes the loader's lock.
                let mut stack = Stack::default();
                guard = guard.unlocked(|| stack = Stack::capture());
                *self.id.insert(guard.why.block(stack))
            }
        };
        let plugin = &mut *guard;
        let has_ticked = std::mem::replace(&mut self.ticks, plugin.why.ticks) != plugin.why.ticks;
        if has_ticked || plugin.why.wants_turns() || !plugin.worker.client().notes.is_empty() {
            let (until, wanted) = describe();
            plugin.why.describe(id, until, wanted);
            (plugin.why).serve(&mut plugin.worker, &plugin.names, Some(Idle::Blocked));
        }
        if plugin.why.wants_turns() {
            plugin.note_event();
        }
        match plugin.why.must_abort() {
            true => guard.unlocked(|| comm::abort_job()),
            false => guard,
        }
    }

    #[inline(always)]
    pub fn end(&self, plugin: &mut Plugin) {
        if let Some(id) = self.id {
            plugin.why.unblock(id);
        }
    }
}

/// Those of a wait call's requests that hold it up.
pub fn wanted(requests: &[AnyRequest], until: Until) -> Vec<Wanted> {
    let active = requests.iter().filter(|request| !request.is_inactive());
    let wanted = active.filter_map(|request| match request.class().0 {
        _ if request.is_complete() => (until == Until::Any).then_some(Wanted::Foreign),
        ffi::OMPI_REQUEST_PML => Some(Wanted::Request(request.raw().addr())),
        // Some components leave its communicator unset, so that is only compared.
        ffi::OMPI_REQUEST_COLL => Some(Wanted::Collective(request.comm().addr())),
        _ => Some(Wanted::Foreign),
    });
    wanted.collect()
}

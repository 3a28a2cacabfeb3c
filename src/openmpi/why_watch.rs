//! Makes a long blocking call known, so that the rank can say what it waits for.

use std::ffi::c_int;

use super::any_request::AnyRequest;
use super::comm::Comm;
use super::ffi;
use super::lock::Guard;
use super::plugin::Plugin;
use super::why_state::Wanted;
use crate::diagnose::why::{Idle, Stack, Until};
use crate::openmpi::symbols;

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
        if has_ticked || plugin.why.wants_turns() || !plugin.worker.engine.client.notes.is_empty() {
            let (until, wanted) = describe();
            plugin.why.describe(id, until, wanted);
            (plugin.why).serve(&mut plugin.worker, &plugin.names, Some(Idle::Blocked));
        }
        if plugin.why.wants_turns() {
            plugin.note_event();
        }
        match plugin.why.must_abort() {
            true => guard.unlocked(abort),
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
        ffi::OMPI_REQUEST_COLL => {
            // SAFETY: it is alive. Some components leave this field unset, so it is only compared.
            let comm = unsafe { (*request.raw()).req_mpi_object.comm };
            Some(Wanted::Collective(comm.addr()))
        }
        _ => Some(Wanted::Foreign),
    });
    wanted.collect()
}

/// Ends the whole job, as `MPI_Abort` does, but without blaming the program for calling it.
fn abort() {
    type Abort = unsafe extern "C" fn(*mut ffi::ompi_communicator_t, c_int) -> c_int;
    // SAFETY: that is its type in every series, and it may be called from inside any MPI call.
    unsafe {
        if let Some(abort) = symbols::function::<Abort>(c"ompi_mpi_abort") {
            abort(Comm::world().raw(), 1);
        }
        libc::_exit(1)
    }
}

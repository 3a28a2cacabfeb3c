//! The nonblocking and persistent forms: making, starting, reporting and freeing their requests.
//!
//! A start takes the call as far as it will go, so a member has posted its part when it returns.
//! Any poll moves it on, the helper's too. Only the program's threads report its end.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;

use super::arguments::Arguments;
use super::group::Group;
use super::names::name;
use super::plan::Plan;
use super::record::{Job, Record};
use super::step::Step;
use super::{checking, trouble};
use crate::coll::{Awaited, Lane, Turn};
use crate::diagnose::report::Activity;
use crate::openmpi::abi::SUCCESS;
use crate::openmpi::abi::ffi::{self, ompi_request_t};
use crate::openmpi::abi::symbols;
use crate::openmpi::lock::{self, Guard, lock};
use crate::openmpi::objects::any_request::AnyRequest;
use crate::openmpi::objects::object;
use crate::openmpi::observe::account::Timer;
use crate::openmpi::p2p::client;
use crate::openmpi::p2p::request::Methods;

const REFUSED: c_int = ffi::MPI_ERR_REQUEST as c_int;
static METHODS: Methods = Methods {
    start: Some(start_all),
    free: Some(free),
    cancel: Some(cancel),
};

/// Whether it is one of our collectives'. MPI's bindings may wrap its other methods.
#[inline(always)]
pub fn is_ours(request: AnyRequest) -> bool {
    let address = |method: ffi::ompi_request_start_fn_t| method.map(|it| it as usize);
    address(request.start_method()) == address(METHODS.start)
}

#[inline(always)]
fn timer(plan: &Plan, group: &Group) -> Timer {
    Timer::start(
        Activity::Collective,
        #[inline(always)]
        || plan.sent_len(group),
    )
}

/// Such a request is made once and used often, so all collectives share one copy of this.
///
/// # Safety
/// As for `create`.
#[inline(never)]
pub(super) unsafe fn create_persistent(
    group: &'static Group,
    arguments: &Arguments,
) -> *mut ompi_request_t {
    // SAFETY: the caller's promise is the same.
    unsafe { create(group, arguments, Lane::Persistent) }
}

/// Makes a request, and starts it unless it is persistent. It may be called inside progress.
///
/// # Safety
/// The arguments must be those that MPI has passed for the group's communicator.
#[cfg_attr(not(debug_assertions), inline(always))]
pub(super) unsafe fn create(
    group: &'static Group,
    arguments: &Arguments,
    lane: Lane,
) -> *mut ompi_request_t {
    // SAFETY: the caller's promise is the same.
    let plan = ManuallyDrop::new(unsafe { Plan::new(arguments, group) });
    let is_persistent = lane == Lane::Persistent;
    let _timer = timer(&plan, group);
    // SAFETY: as above.
    let check = unsafe { checking::begin(group, arguments, &plan, lane) };
    if !is_persistent {
        plan.stage();
    }
    let mut plugin = lock();
    let turn = match plan.is_empty() {
        true => group.team.next_turn(lane),
        false => group.team.take_turn(lane),
    };
    let record = plugin.coll.idle.pop().unwrap_or_else(Record::create);
    let job = Job {
        group,
        holds_comm: group.port.comm.retain(),
        plan: ManuallyDrop::into_inner(plan),
        turn: Cell::new(turn),
    };
    // SAFETY: it was idle.
    unsafe { record.assign(job, is_persistent, METHODS) };
    if is_persistent {
        return record.raw();
    }
    start(plugin, record);
    if let Some(mut check) = check {
        check.made_collective(record.raw().addr());
    }
    record.raw()
}

#[inline(never)]
fn start(mut guard: Guard, record: &'static Record) {
    let plugin = &mut *guard;
    // SAFETY: the lock is held, and MPI starts only a request that is not active.
    let step = unsafe {
        record.activate();
        match record.job().plan.is_empty() {
            true => Step::Ended(Ok(())),
            false => {
                record.start();
                record.step(&mut plugin.worker, &plugin.losses)
            }
        }
    };
    match step {
        Step::Ended(Ok(())) if !record.job().plan.must_unstage() => record.view().mark_complete(),
        _ => {
            plugin.coll.file(record);
            plugin.note_event();
        }
    }
}

unsafe extern "C" fn start_all(count: usize, requests: *mut *mut ompi_request_t) -> c_int {
    // SAFETY: Open MPI passes a run of requests that have this method.
    for request in unsafe { AnyRequest::array(requests, count) } {
        // SAFETY: as above.
        let record = unsafe { Record::from_raw(request.raw()) };
        let Job {
            plan, turn, group, ..
        } = record.job();
        if request.is_pending() || !request.class().1 {
            return REFUSED;
        }
        let _timer = timer(plan, group);
        plan.stage();
        let plugin = lock();
        turn.update(|turn| Turn {
            starts: turn.starts.wrapping_add(1),
            ..turn
        });
        start(plugin, record);
    }
    SUCCESS
}

/// Takes one record from the news: runs its user's operation, or reports its end.
#[inline(never)]
pub fn report_one(mut plugin: Guard) -> Guard {
    let Some(record) = plugin.coll.next_news() else {
        return plugin;
    };
    let Job {
        group, plan, turn, ..
    } = record.job();
    match (record.last_step.get(), plan.function()) {
        (Step::Awaits(Awaited::Operation { from, into }), Some(function)) => {
            plugin = plugin.unlocked(|| function.apply(from, into));
            let locked = &mut *plugin;
            // SAFETY: the lock is held. It is running, and was in no list that another thread polls.
            unsafe {
                record.call().resume();
                record.step(&mut locked.worker, &locked.losses);
            }
            plugin.coll.file(record);
        }
        (Step::Ended(Err(failure)), _) if record.view().status().MPI_ERROR == SUCCESS => {
            let call = name(plan.kind, turn.get().lane);
            record.set_error(trouble::explain(&mut plugin, group, call, failure));
            client::note_failure();
            // The explanation may call for a pause before the program hears of it.
            plugin.coll.file(record);
        }
        _ if plan.must_unstage() || record.view().has_callback() => {
            plugin = plugin.unlocked(|| {
                plan.unstage(group);
                record.view().complete();
            });
        }
        _ => record.view().mark_complete(),
    }
    plugin.note_event();
    plugin
}

/// MPI does not let a program free or cancel a collective that is under way.
unsafe extern "C" fn free(handle: *mut *mut ompi_request_t) -> c_int {
    // SAFETY: Open MPI passes the place of a request that has this method.
    let record = unsafe { Record::from_raw(*handle) };
    if !record.view().is_complete() {
        return REFUSED;
    }
    // The bindings add a callback that releases what they have retained, and may have come too late.
    if record.view().has_callback() {
        record.view().complete();
    }
    // SAFETY: it is not running, and the program has given it up.
    let job = unsafe {
        *handle = symbols().ompi_request_null;
        record.retire()
    };
    if let Some(Job {
        group,
        holds_comm: true,
        ..
    }) = job
    {
        // SAFETY: `create` retained it, and the lock is free.
        unsafe { object::release(group.port.comm.raw().cast()) };
    }
    if let Some(mut plugin) = lock::lock_if_open() {
        plugin.coll.idle.push(record);
    }
    SUCCESS
}

extern "C" fn cancel(_: *mut ompi_request_t, _: c_int) -> c_int {
    REFUSED
}

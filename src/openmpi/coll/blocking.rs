//! The blocking form, which runs its algorithm as a plain function, and waits inside it.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::ManuallyDrop;
use std::time::Instant;

use super::arguments::Arguments;
use super::group::{Entry, Group};
use super::names::name;
use super::operation::Function;
use super::plan::Plan;
use super::step::{Outcome, Running};
use super::{checking, trouble};
use crate::coll::blocking::run;
use crate::coll::{Awaited, Call, Kind, Lane, Looks, Owner};
use crate::diagnose::report::Activity;
use crate::openmpi::abi::SUCCESS;
use crate::openmpi::lock::{Guard, lock};
use crate::openmpi::objects::handles::HandleTable;
use crate::openmpi::objects::threads;
use crate::openmpi::observe::account::{self, Timer};
use crate::openmpi::p2p::{completion, progress, wait};
use crate::openmpi::plugin::Plugin;
use crate::worker::wait::CollectiveLimits;

/// A wait for a post looks only at its stamp, but for once in so many times, and before a sleep.
const LOOKS_PER_STEP: u32 = 16;

/// # Safety
/// The arguments must be those that MPI has passed for the group's communicator.
// Each entry has its own copy, in which the kind of call and the shapes are constants.
#[cfg_attr(not(debug_assertions), inline(always))]
pub unsafe fn block(group: &Group, arguments: &Arguments) -> c_int {
    // SAFETY: the caller's promise is the same.
    let plan = ManuallyDrop::new(unsafe { Plan::new(arguments, group) });
    let mut code = SUCCESS;
    if !plan.is_empty() {
        let _timer = Timer::start(
            Activity::Collective,
            #[inline(always)]
            || plan.sent_len(group),
        );
        // SAFETY: as above.
        let _check = unsafe { checking::begin(group, arguments, &plan, Lane::Blocking) };
        plan.stage();
        code = carry_out(group, &plan);
        plan.unstage(group);
    }
    if plan.holds_anything() {
        drop(ManuallyDrop::into_inner(plan));
    }
    code
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn carry_out(group: &Group, plan: &Plan) -> c_int {
    let (kind, task) = (plan.kind, plan.task(group));
    progress::count_call();
    let mut plugin = lock();
    plugin.advance_collectives();
    let turn = group.team.next_turn(Lane::Blocking);
    if !kind.is_among_neighbours() {
        group.remember(Entry {
            number: group.team.take_turn(Lane::Blocking).number,
            kind,
            root: kind.has_root().then_some(task.root as u32),
        });
    }
    let (shared, looks) = (&group.port.shared, looks(&plugin));
    // SAFETY: the caller keeps the lock, and uses the worker only in waits, which lend it again.
    unsafe { shared.lend(&mut plugin.worker) };
    let caller = Caller {
        plugin: Cell::new(Some(plugin)),
        group,
        function: plan.function(),
    };
    let call = Call::new(
        &shared.process,
        &group.team,
        &group.port,
        turn,
        &task,
        Some(&caller),
    );
    call.set_looks(looks);
    call.set_patient(true);
    let outcome = run(&call, &task);
    let plugin = caller.take_lock();
    if kind != Kind::Barrier && outcome.is_ok() {
        return SUCCESS;
    }
    conclude(plugin, group, kind, outcome)
}

#[inline(never)]
fn conclude(mut plugin: Guard, group: &Group, kind: Kind, outcome: Outcome) -> c_int {
    let code = match outcome {
        Ok(()) => SUCCESS,
        Err(failure) => trouble::explain(&mut plugin, group, name(kind, Lane::Blocking), failure),
    };
    // Open MPI's own code counts on a barrier to bring in the messages that were sent before it.
    plugin = completion::take_arrivals(plugin);
    if code != SUCCESS {
        completion::report(plugin);
    }
    code
}

/// Spinning under the lock would hold up other threads, and ranks that share the core. A rank that
/// has a window must poll for others before it yields.
#[inline(always)]
fn looks(plugin: &Plugin) -> Looks {
    let yields = plugin.worker.quick_yields() > 0 && !HandleTable::windows().has_objects();
    let may_spin = plugin.worker.may_spin() && !threads::is_threaded();
    let count = match yields {
        true => CollectiveLimits::YIELDING_LOOKS,
        false => CollectiveLimits::new(may_spin).quick_looks,
    };
    Looks { count, yields }
}

/// The caller is the thread that makes a blocking call. It holds the lock except while it waits.
struct Caller<'a> {
    plugin: Cell<Option<Guard>>,
    group: &'a Group,
    function: Option<Function>,
}

impl Caller<'_> {
    #[inline(always)]
    fn take_lock(&self) -> Guard {
        self.plugin.take().expect("each wait puts it back")
    }

    #[inline(always)]
    fn put_back(&self, mut plugin: Guard) {
        // SAFETY: as in `carry_out`.
        unsafe { self.group.port.shared.lend(&mut plugin.worker) };
        self.plugin.set(Some(plugin));
    }
}

impl Owner for Caller<'_> {
    fn yield_core(&self) {
        self.put_back(wait::give_way(self.take_lock()));
    }

    fn wait(&self, call: &Call<'_>, attempt: &mut dyn FnMut() -> bool) {
        let running = Running {
            group: self.group,
            function: self.function,
            call,
        };
        let plugin = keep_waiting(self.take_lock(), running, attempt);
        call.set_looks(looks(&plugin));
        self.put_back(plugin);
    }
}

#[inline(always)]
fn keep_waiting(
    mut plugin: Guard,
    running: Running<'_>,
    attempt: &mut dyn FnMut() -> bool,
) -> Guard {
    let (comm, process) = (running.group.port.comm, &running.group.port.shared.process);
    let mut step =
        |plugin: &mut Plugin| running.attempt(&mut plugin.worker, &plugin.losses, &mut *attempt);
    let mut next = running
        .must_wait(&plugin.losses)
        .or_else(|| step(&mut plugin));
    let mut full_since = None;
    while let Some(awaited) = next {
        match awaited {
            Awaited::Data(rank) | Awaited::Room(rank) => {
                // Each wait is for one thing, so that it sleeps only if nothing moves.
                let (member, moves) = (rank as c_int, process.moves());
                let (mut events, mut looks) = (plugin.events, 0_u32);
                let is_over = |plugin: &mut Plugin| {
                    // The helper takes in messages without counting an event.
                    looks = looks.wrapping_add(1);
                    if std::mem::replace(&mut events, plugin.events) == plugin.events
                        && running.call.sees_no_new_post()
                        && !looks.is_multiple_of(LOOKS_PER_STEP)
                        && !plugin.worker.presence().waiters.is_armed()
                    {
                        return false;
                    }
                    next = step(plugin);
                    process.moves() != moves
                        || !matches!(next, Some(Awaited::Data(it) | Awaited::Room(it)) if it == rank)
                };
                plugin = account::waiting_for(comm.peer(member), || {
                    wait::until(plugin, wait::Awaited::Collective { comm, member }, is_over)
                });
                continue;
            }
            Awaited::RoomBriefly(_) => {
                let may_spin = plugin.worker.may_spin();
                let patience = CollectiveLimits::new(may_spin).room;
                let waited = full_since.get_or_insert_with(Instant::now).elapsed();
                running.call.set_patient(waited < patience);
                plugin = plugin.unlocked(match may_spin {
                    true => std::hint::spin_loop,
                    false => std::thread::yield_now,
                });
                plugin.poll();
            }
            _ => {
                if let (Awaited::Operation { from, into }, Some(it)) = (awaited, running.function) {
                    plugin = plugin.unlocked(|| it.apply(from, into));
                }
                running.call.resume();
            }
        }
        next = step(&mut plugin);
    }
    plugin
}

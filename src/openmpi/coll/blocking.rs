//! The blocking form, which polls its call on the stack.

use std::ffi::c_int;
use std::pin::pin;
use std::time::Instant;

use super::arguments::Arguments;
use super::group::{Entry, Group};
use super::names::name;
use super::plan::Plan;
use super::step::{Outcome, Running, Step};
use super::{checking, trouble};
use crate::coll::{Awaited, Call, Kind, Lane, Task, run};
use crate::diagnose::report::Activity;
use crate::openmpi::abi::SUCCESS;
use crate::openmpi::lock::{Guard, lock};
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
    let plan = unsafe { Plan::new(arguments, group) };
    if plan.is_empty() {
        return SUCCESS;
    }
    let _timer = Timer::start(Activity::Collective, || plan.sent_len(group));
    // SAFETY: as above.
    let _check = unsafe { checking::begin(group, arguments, &plan, Lane::Blocking) };
    plan.stage();
    let code = carry_out(group, &plan, &plan.task(group));
    plan.unstage(group);
    code
}

#[inline(never)]
fn carry_out(group: &Group, plan: &Plan, task: &Task<'_>) -> c_int {
    let kind = plan.kind;
    progress::count_call();
    let mut plugin = lock();
    plugin.advance_collectives();
    let turn = group.team.next_turn(Lane::Blocking);
    if !kind.is_among_neighbours() {
        group.remember(Entry {
            number: group.team.take_turn(Lane::Blocking).number,
            kind,
            root: task.root().map(|root| root as u32),
        });
    }
    let call = Call::new(
        &group.port.shared.process,
        &group.team,
        &group.port,
        turn,
        (kind, task),
    );
    call.set_spins(spins(&plugin));
    call.set_patient(true);
    let mut future = pin!(run(&call));
    let mut running = Running {
        group,
        plan,
        call: &call,
        future: future.as_mut(),
    };
    let locked = &mut *plugin;
    let outcome = match running.step(&mut locked.worker, &locked.losses) {
        Step::Ended(outcome) => outcome,
        Step::Awaits(awaited) => {
            let outcome;
            let running = Running::<dyn Future<Output = Outcome>> {
                group,
                plan,
                call: &call,
                future,
            };
            (plugin, outcome) = keep_waiting(plugin, running, awaited);
            outcome
        }
    };
    let code = match outcome {
        Ok(()) => SUCCESS,
        Err(failure) => trouble::explain(&mut plugin, group, name(kind, Lane::Blocking), failure),
    };
    // Open MPI's own code counts on a barrier to bring in the messages that were sent before it.
    if kind == Kind::Barrier || code != SUCCESS {
        plugin = completion::take_arrivals(plugin);
    }
    if code != SUCCESS {
        plugin = completion::report(plugin);
    }
    drop(plugin);
    code
}

/// Spinning under the lock would hold up other threads, and ranks that share the core.
#[inline(always)]
fn spins(plugin: &Plugin) -> u32 {
    CollectiveLimits::new(plugin.worker.may_spin() && !threads::is_threaded()).quick_looks
}

#[inline(never)]
fn keep_waiting(
    mut plugin: Guard,
    mut running: Running<'_, dyn Future<Output = Outcome> + '_>,
    awaited: Awaited,
) -> (Guard, Outcome) {
    let (comm, process) = (running.group.port.comm, &running.group.port.shared.process);
    let (mut step, mut full_since) = (Step::Awaits(awaited), None);
    loop {
        match step {
            Step::Ended(outcome) => return (plugin, outcome),
            Step::Awaits(Awaited::Data(rank) | Awaited::Room(rank)) => {
                // Each wait is for one thing, so that it sleeps only if nothing moves.
                let (member, moves) = (rank as c_int, process.moves());
                let (mut events, mut looks) = (plugin.events, 0_u32);
                plugin = account::waiting_for(comm.peer(member), || {
                    wait::until(
                        plugin,
                        wait::Awaited::Collective { comm, member },
                        |plugin| {
                            // The helper takes in messages without counting an event.
                            looks = looks.wrapping_add(1);
                            if std::mem::replace(&mut events, plugin.events) == plugin.events
                                && running.call.sees_no_new_post()
                                && !looks.is_multiple_of(LOOKS_PER_STEP)
                                && !plugin.worker.presence().waiters.is_armed()
                            {
                                return false;
                            }
                            step = running.step(&mut plugin.worker, &plugin.losses);
                            process.moves() != moves
                                || !matches!(step, Step::Awaits(Awaited::Data(it) | Awaited::Room(it)) if it == rank)
                        },
                    )
                });
                continue;
            }
            Step::Awaits(Awaited::RoomBriefly(_)) => {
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
            Step::Awaits(awaited) => {
                if let (Awaited::Operation { from, into }, Some(reducer)) =
                    (awaited, &running.plan.reducer)
                {
                    plugin = plugin.unlocked(|| reducer.apply(from, into));
                }
                running.call.resume();
            }
        }
        let locked = &mut *plugin;
        step = running.step(&mut locked.worker, &locked.losses);
    }
}

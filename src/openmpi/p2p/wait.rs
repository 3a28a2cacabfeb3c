//! The one loop in which every blocking call waits.

use std::collections::HashSet;
use std::ffi::c_int;

use super::observer::Observer;
use super::request::{Kind, Request};
use super::{completion, progress};
use crate::diagnose::why::Until;
use crate::openmpi::abi::ffi;
use crate::openmpi::coll;
use crate::openmpi::lock::Guard;
use crate::openmpi::objects::any_request::AnyRequest;
use crate::openmpi::objects::comm::Comm;
use crate::openmpi::objects::handles::HandleTable;
use crate::openmpi::objects::threads;
use crate::openmpi::observe::waits::Wanted;
use crate::openmpi::observe::watch::{self, Watch};
use crate::openmpi::plugin::Plugin;
use crate::worker::Waiter;
use crate::worker::wait::{HostRounds, HostWork, WaitSource};

/// This is what a blocking call waits for.
#[derive(Clone, Copy)]
pub enum Awaited<'a> {
    /// A blocking send or receive.
    Own(&'static Request),
    /// A wait call, for all of these or for any one.
    Requests {
        requests: &'a [AnyRequest],
        needs_all: bool,
    },
    Probe {
        comm: Comm,
        source: c_int,
        tag: c_int,
    },
    /// A member's part in a blocking collective, which rings this process or is a message.
    Collective { comm: Comm, member: c_int },
}

impl Awaited<'_> {
    #[inline(always)]
    fn source(self) -> WaitSource {
        let Self::Requests { requests, .. } = self else {
            return WaitSource::Engine;
        };
        let source = |request: &AnyRequest| match request.class().0 {
            ffi::OMPI_REQUEST_PML => WaitSource::Engine,
            _ if request.is_complete() => WaitSource::Engine,
            ffi::OMPI_REQUEST_COLL if coll::requests::is_ours(*request) => WaitSource::Engine,
            ffi::OMPI_REQUEST_COLL => WaitSource::Collective,
            ffi::OMPI_REQUEST_COMM => WaitSource::Schedule,
            _ => WaitSource::Foreign,
        };
        requests
            .iter()
            .map(source)
            .max()
            .unwrap_or(WaitSource::Engine)
    }

    #[inline(always)]
    fn needs_only_the_engine(self) -> bool {
        !HandleTable::windows().has_objects() && self.source() == WaitSource::Engine
    }

    fn describe(self) -> (Until, Vec<Wanted>) {
        let only = match self {
            Self::Own(request) => Wanted::Request(request.raw().addr()),
            Self::Probe { comm, source, tag } => {
                Wanted::Probe((comm.pattern(source, tag), comm.source(source)))
            }
            Self::Collective { comm, member } => Wanted::Member {
                context: comm.context(),
                peer: comm.peer(member),
            },
            Self::Requests {
                requests,
                needs_all,
            } => {
                let until = if needs_all { Until::All } else { Until::Any };
                return (until, watch::wanted(requests, until));
            }
        };
        (Until::All, vec![only])
    }
}

/// Polls, then yields or sleeps, until `is_over`. That runs under the lock, and its last answer
/// is given under the guard that is returned.
#[inline(always)]
pub fn until(
    mut plugin: Guard,
    awaited: Awaited<'_>,
    is_over: impl FnMut(&mut Plugin) -> bool,
) -> Guard {
    plugin.worker.begin_wait();
    plugin = poll_until(plugin, awaited, is_over);
    plugin.worker.end_wait();
    plugin
}

#[inline(always)]
fn poll_until(
    mut plugin: Guard,
    awaited: Awaited<'_>,
    mut is_over: impl FnMut(&mut Plugin) -> bool,
) -> Guard {
    if is_over(&mut plugin) {
        return plugin;
    }
    // Many waits end at their first poll, and need none of the state below.
    let mut yields = 0;
    loop {
        plugin.poll();
        if plugin.has_news() {
            break;
        }
        if is_over(&mut plugin) {
            return plugin;
        }
        if yields >= plugin.worker.quick_yields() || !awaited.needs_only_the_engine() {
            break;
        }
        (plugin, yields) = (give_way(plugin), yields + 1);
    }
    keep_waiting(plugin, awaited, is_over)
}

/// In line, as after a switch of processes every return is mispredicted.
#[inline(always)]
pub fn give_way(mut plugin: Guard) -> Guard {
    plugin.worker.presence().set_engaged(true);
    plugin = plugin.unlocked(rustix::thread::sched_yield);
    plugin.worker.presence().set_engaged(false);
    plugin
}

#[inline(never)]
fn keep_waiting(
    mut plugin: Guard,
    awaited: Awaited<'_>,
    mut is_over: impl FnMut(&mut Plugin) -> bool,
) -> Guard {
    let mut wait = Wait {
        waiter: Waiter::default(),
        watch: Watch::new(&mut plugin),
        events: plugin.events,
        rounds: HostRounds::default(),
        ticks: None,
    };
    loop {
        if plugin.has_news() {
            plugin = completion::report(plugin);
        }
        if is_over(&mut plugin) {
            wait.watch.end(&mut plugin);
            return plugin;
        }
        plugin = wait.pause(plugin, &awaited);
        Watch::paused(&plugin);
        plugin.poll();
    }
}

struct Wait {
    waiter: Waiter,
    watch: Watch,
    /// The plugin's count, as last seen.
    events: u32,
    rounds: HostRounds,
    /// The count of ticks when it last looked for receives that can never end.
    ticks: Option<u32>,
}

impl Wait {
    #[inline(always)]
    fn pause(&mut self, mut plugin: Guard, awaited: &Awaited<'_>) -> Guard {
        if self.watch.is_hurried {
            return self.round(plugin, awaited);
        }
        let has_moved = std::mem::replace(&mut self.events, plugin.events) != plugin.events;
        let pause = (self.waiter).next_in_host(&mut plugin.worker, has_moved, &mut self.rounds);
        let is_round_due = self.rounds.is_round_due(pause.is_sleep());
        plugin = plugin.unlocked(|| pause.take());
        match is_round_due {
            true => self.round(plugin, awaited),
            false => plugin,
        }
    }

    /// Collectives, one-sided calls and I/O all need Open MPI's whole progress meanwhile.
    #[inline(never)]
    fn round(&mut self, mut plugin: Guard, awaited: &Awaited<'_>) -> Guard {
        let work = HostWork {
            serves_others: HandleTable::windows().has_objects(),
            has_background_work: HandleTable::files().has_objects(),
            has_operations: || has_operations(&plugin),
        };
        if !self.rounds.begin_round(|| awaited.source(), work) {
            return plugin;
        }
        if plugin.losses.has_any() && self.ticks.replace(plugin.why.ticks) != Some(plugin.why.ticks)
        {
            fail_stranded(&mut plugin, awaited);
        }
        plugin.has_just_polled = true;
        plugin = plugin.unlocked(progress::run_open_mpi);
        self.watch.turn(plugin, || awaited.describe())
    }
}

/// A collective that has none is running over some other library.
fn has_operations(plugin: &Plugin) -> bool {
    let engine = plugin.worker.engine();
    engine.counters().posted_depth > 0 || engine.has_unfinished() || plugin.coll.is_active()
}

/// Fails the receives that a wait cannot end without, if their sources have finalized.
#[cold]
fn fail_stranded(plugin: &mut Guard, awaited: &Awaited<'_>) {
    let (handles, needs_all) = match *awaited {
        Awaited::Own(request) => (vec![request.raw()], true),
        // Another thread may yet cancel one.
        Awaited::Requests {
            requests,
            needs_all,
        } if !threads::is_threaded() => {
            let active = requests.iter().filter(|request| !request.is_inactive());
            (active.map(|request| request.raw()).collect(), needs_all)
        }
        _ => return,
    };
    let (handles, plugin) = (HashSet::<_>::from_iter(handles), &mut **plugin);
    let is_stranded = |request: &Request| {
        let operation = request.operation.get();
        operation.kind == Kind::Receive
            && operation
                .peer()
                .is_some_and(|peer| plugin.losses.has_gone(peer))
            && handles.contains(&request.outer_handle())
    };
    let posted = plugin.worker.engine().posted_receives().into_iter();
    let mut left = match posted.filter(|(_, request)| is_stranded(request)).count() {
        stranded if needs_all => stranded,
        stranded => usize::from(stranded == handles.len()),
    };
    plugin.worker.fail_receives(|_, request| {
        let fails = left > 0 && is_stranded(request);
        left -= usize::from(fails);
        fails
    });
}

/// Waits for a blocking send or receive, lets go of it, and returns its status.
#[inline(always)]
pub fn for_own(
    plugin: Guard,
    request: &'static Request,
    observer: &mut impl Observer,
) -> ffi::ompi_status_public_t {
    let plugin = until(plugin, Awaited::Own(request), move |_| {
        request.view().is_complete()
    });
    observer.saw_end(request.view());
    let status = request.view().status();
    completion::let_go_and_leave(plugin, request);
    status
}

//! Polling: Open MPI's progress callback, and the one loop in which every blocking call waits.

use std::ffi::c_int;
use std::time::Instant;

use super::any_request::AnyRequest;
use super::comm::Comm;
use super::lock::{Guard, LOCK, lock};
use super::plugin::Plugin;
use super::request::Request;
use super::why_state::{Probed, Wanted};
use super::why_watch::{self, Watch};
use super::{completion, ffi, object};
use crate::diagnose::why::Until;
use crate::worker::{Linger, Waiter};

/// Open MPI's own loops yield only when it knows of oversubscription. They do after this long too.
const POLLS_BEFORE_YIELDING: u32 = 8192;
const POLLS_PER_YIELD: u32 = 1024;
/// In place of both, once a yield has shown that the core is shared.
const POLLS_ON_A_SHARED_CORE: u32 = 8;

/// Our own poll is much shorter than Open MPI's progress, which runs once in this many.
const POLLS_PER_ROUND: u32 = 16;

/// A nonblocking collective takes one round to see that a step is over, and may need another to
/// start the next. It yields, and any wait sleeps, only after this many in which nothing moved.
const QUIET_ROUNDS: u32 = 2;

/// What a blocking call waits for.
#[derive(Clone, Copy)]
pub enum Awaited<'a> {
    /// A blocking send or receive.
    Own(&'static Request),
    /// A wait call, for all of these or for any one.
    Requests {
        requests: &'a [AnyRequest],
        needs_all: bool,
    },
    Probe(Probed),
    /// A member's part in a collective in shared memory. Its writer rings this process.
    Collective {
        comm: Comm,
        member: c_int,
    },
}

/// How a wait can learn that it is over.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    /// By our own poll, or by a ring of the doorbell.
    Engine,
    /// By Open MPI's progress, which is driven by our messages if there are any.
    Collective,
    /// By Open MPI's progress, at any time.
    Foreign,
}

impl Awaited<'_> {
    #[inline(always)]
    fn source(self) -> Source {
        let Self::Requests { requests, .. } = self else {
            return Source::Engine;
        };
        let source = |request: &AnyRequest| match request.class().0 {
            ffi::OMPI_REQUEST_PML => Source::Engine,
            _ if request.is_complete() => Source::Engine,
            ffi::OMPI_REQUEST_COLL => Source::Collective,
            _ => Source::Foreign,
        };
        requests.iter().map(source).max().unwrap_or(Source::Engine)
    }

    fn describe(self) -> (Until, Vec<Wanted>) {
        let only = match self {
            Self::Own(request) => Wanted::Request(request.raw().addr()),
            Self::Probe(probe) => Wanted::Probe(probe),
            Self::Collective { comm, member } => Wanted::Member {
                context: comm.context(),
                peer: comm.peer(member),
            },
            Self::Requests {
                requests,
                needs_all,
            } => {
                let until = if needs_all { Until::All } else { Until::Any };
                return (until, why_watch::wanted(requests, until));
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
    mut is_over: impl FnMut(&mut Plugin) -> bool,
) -> Guard {
    if is_over(&mut plugin) {
        return plugin;
    }
    // Many waits end at their first poll, and need none of the state below.
    plugin.poll();
    if !plugin.has_news() && is_over(&mut plugin) {
        return plugin;
    }
    keep_waiting(plugin, awaited, is_over)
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
        source: None,
        polls_left: 0,
        quiet_rounds: 0,
        may_sleep: false,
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
        plugin.poll();
    }
}

struct Wait {
    waiter: Waiter,
    watch: Watch,
    /// The plugin's count, as last seen.
    events: u32,
    source: Option<Source>,
    /// Before the next round of Open MPI's progress.
    polls_left: u32,
    quiet_rounds: u32,
    may_sleep: bool,
}

impl Wait {
    #[inline(always)]
    fn pause(&mut self, mut plugin: Guard, awaited: &Awaited<'_>) -> Guard {
        let has_moved = std::mem::replace(&mut self.events, plugin.events) != plugin.events;
        if has_moved {
            (self.quiet_rounds, self.may_sleep) = (0, false);
        }
        let is_busy = match self.source {
            None => true,
            Some(Source::Collective) => self.quiet_rounds < QUIET_ROUNDS,
            Some(_) => has_moved,
        };
        let pause = (self.waiter).next(&mut plugin.worker, is_busy, self.may_sleep);
        let is_round_due = self.polls_left == 0 || pause.is_sleep();
        self.polls_left = self.polls_left.wrapping_sub(1);
        plugin = plugin.unlocked(|| pause.take());
        match is_round_due {
            true => self.round(plugin, awaited),
            false => plugin,
        }
    }

    /// Collectives, one-sided calls and I/O all need Open MPI's whole progress meanwhile.
    #[inline(never)]
    fn round(&mut self, mut plugin: Guard, awaited: &Awaited<'_>) -> Guard {
        let is_first = self.source.is_none();
        let source = *self.source.get_or_insert_with(|| awaited.source());
        let is_polled = source == Source::Foreign || has_windows();
        let is_urgent = is_polled || source == Source::Collective;
        self.polls_left = if is_urgent { 0 } else { POLLS_PER_ROUND };
        if is_first && !is_urgent {
            return plugin;
        }
        self.quiet_rounds = self.quiet_rounds.saturating_add(1);
        self.may_sleep = self.quiet_rounds >= QUIET_ROUNDS
            && !is_polled
            && (source == Source::Engine || has_operations(&plugin));
        plugin.has_just_polled = true;
        plugin = plugin.unlocked(run_open_mpi);
        self.watch.turn(plugin, || awaited.describe())
    }
}

/// A collective that has none is running over some other library.
fn has_operations(plugin: &Plugin) -> bool {
    let engine = &plugin.worker.engine;
    engine.counters().posted_depth > 0 || engine.has_unfinished()
}

/// Other ranks may need this one to poll for their one-sided calls, and cannot ring it.
fn has_windows() -> bool {
    // SAFETY: the table exists while MPI runs. A stale count only puts off the right answer.
    let (size, free) = unsafe {
        let table = &raw const ffi::ompi_mpi_windows;
        (
            (&raw const (*table).size).read_volatile(),
            (&raw const (*table).number_free).read_volatile(),
        )
    };
    // One entry is `MPI_WIN_NULL`.
    size - free > 1
}

/// The lock must be free.
pub fn run_open_mpi() {
    // SAFETY: it may be called whenever MPI runs, and calls our callback, which takes the lock.
    unsafe { ffi::opal_progress() };
}

/// Open MPI's progress callback. It serves the test calls, and never sleeps.
pub extern "C" fn progress() -> c_int {
    if object::is_threaded() && LOCK.is_locked() {
        return 0;
    }
    let mut plugin = lock();
    if std::mem::take(&mut plugin.has_just_polled) {
        // Reporting an event keeps Open MPI from yielding, which the wait sees to itself.
        return 1;
    }
    let (events, mut linger) = (plugin.events, Linger::default());
    loop {
        let has_moved = plugin.poll();
        if !linger.next(&mut plugin.worker, has_moved) {
            break;
        }
        plugin = plugin.unlocked(|| ());
    }
    if plugin.has_news() {
        plugin = completion::report_unless_deep(plugin);
    }
    if plugin.events != events {
        plugin.empty_polls = 0;
        return 1;
    }
    plugin.empty_polls += 1;
    let patience = match plugin.worker.crowding.is_core_shared() {
        true => POLLS_ON_A_SHARED_CORE,
        false => POLLS_BEFORE_YIELDING,
    };
    if plugin.empty_polls >= patience {
        plugin.empty_polls = patience.saturating_sub(POLLS_PER_YIELD);
        yield_and_learn(plugin);
    }
    0
}

#[cold]
fn yield_and_learn(mut plugin: Guard) {
    let start = Instant::now();
    if !plugin.worker.crowding.is_core_shared() {
        plugin.worker.crowding.begin_probe(start);
    }
    plugin = plugin.unlocked(std::thread::yield_now);
    // Another thread may have ended the last session meanwhile.
    if plugin.is_open() {
        let now = Instant::now();
        plugin.worker.crowding.note_yield(now - start, now);
    }
}

/// Waits for a blocking send or receive, lets go of it, and returns its status.
#[inline(always)]
pub fn for_own(plugin: Guard, request: &'static Request) -> ffi::ompi_status_public_t {
    let plugin = until(plugin, Awaited::Own(request), move |_| {
        request.view().is_complete()
    });
    let status = request.view().status();
    completion::let_go_and_leave(plugin, request);
    status
}

//! The thread that moves messages while the program is away, and otherwise sleeps.
//!
//! A local peer that waits for us rings it. A network has no doorbell, so with network peers it
//! ticks, and takes a turn only if the program has not polled meanwhile.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::schedule::{Awakening, HelperSchedule, Turn};
use crate::sys::sync::{Doorbell, PresenceHandle, Ticket};
use crate::sys::{self, Stack, Thread};

/// A longer nap than this is cut short when a network is left with work.
const DOZE: Duration = Duration::from_millis(4);

/// The helper thread. Dropping it joins the thread, and so must happen outside the worker's lock.
pub struct Helper {
    state: Arc<HelperState>,
    thread: Thread,
}

struct HelperState {
    presence: PresenceHandle,
    /// Whether every record wakes it, rather than only a peer that waits.
    is_progress_thread: bool,
    should_stop: AtomicBool,
}

impl Helper {
    /// The thread calls `prepare` once, and `turn` whenever the worker may need it.
    pub fn start(
        presence: PresenceHandle,
        is_progress_thread: bool,
        prepare: impl FnOnce() + Send + 'static,
        turn: impl FnMut() -> Turn + Send + 'static,
    ) -> io::Result<Self> {
        let state = Arc::new(HelperState {
            presence,
            is_progress_thread,
            should_stop: AtomicBool::new(false),
        });
        let theirs = Arc::clone(&state);
        let run = move || {
            sys::unblock_faults();
            sys::ask_for_short_slices();
            prepare();
            theirs.run(turn);
        };
        let thread = Thread::start("tagmq-helper", Stack::Default, run)?;
        Ok(Self { state, thread })
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        if self.thread.is_in_this_process() {
            self.state.should_stop.store(true, Ordering::Relaxed);
            self.state.presence.wake();
        }
    }
}

impl HelperState {
    fn run(&self, mut turn: impl FnMut() -> Turn) {
        let presence = &*self.presence;
        let mut heartbeat = presence.heartbeat();
        let mut schedule = HelperSchedule::new(Instant::now(), self.is_progress_thread);
        let (mut ticket, mut was_rung) = (presence.helper.arm(), true);
        while !self.should_stop.load(Ordering::Relaxed) {
            let seen = Awakening {
                was_rung,
                is_program_polling: heartbeat != presence.heartbeat() || presence.is_engaged(),
            };
            // Senders pay for an armed doorbell, so it is left alone while the program polls.
            let (bell, own_ticket) = match self.is_progress_thread && !seen.is_program_polling {
                true => (&*presence.waiters, presence.waiters.arm()),
                false => (&*presence.helper, ticket),
            };
            let outcome = seen.needs_turn().then(&mut turn);
            heartbeat = presence.heartbeat();
            self.nap(
                bell,
                own_ticket,
                schedule.next(Instant::now(), seen, outcome),
            );
            // Arming gives the same ticket again unless the doorbell has rung.
            was_rung = std::mem::replace(&mut ticket, presence.helper.arm()) != ticket;
        }
    }

    fn nap(&self, bell: &Doorbell, ticket: Ticket, longest: Option<Duration>) {
        if longest != Some(Duration::ZERO) && !self.should_stop.load(Ordering::Relaxed) {
            let is_dozing = longest.is_none_or(|longest| longest > DOZE);
            self.presence.set_helper_dozing(is_dozing);
            bell.sleep(ticket, longest);
            self.presence.set_helper_dozing(false);
        }
    }
}

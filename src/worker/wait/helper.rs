//! The thread that moves messages while the program is away, and otherwise sleeps.
//!
//! A local peer that waits for us rings it. A network has no doorbell, so with network peers it
//! ticks, and takes a turn only if the program has not polled meanwhile.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use crate::sys::sync::{Doorbell, PresenceHandle, Ticket};
use crate::sys::{self, Stack, Thread};

const SHORTEST_NAP: Duration = Duration::from_micros(20);
/// The longest nap while a network needs polling.
const BUSY_TICK: Duration = Duration::from_millis(2);
const FIRST_TICK: Duration = Duration::from_millis(1);
/// A longer nap than this is cut short when a network is left with work.
const DOZE: Duration = Duration::from_millis(4);
const IDLE_TICK: Duration = Duration::from_millis(50);

/// What the helper should do after a turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// Something moved, and more is likely to.
    Again,
    /// The program wanted the lock.
    Interrupted,
    /// Something needs polling that no peer will ring for.
    Unfinished,
    /// There are network peers, whose messages come unannounced.
    Listening,
    Idle,
}

/// Stops and joins the thread when dropped, which must happen outside the worker's lock.
pub struct Helper {
    shared: Arc<Shared>,
    thread: Thread,
}

struct Shared {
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
        let shared = Arc::new(Shared {
            presence,
            is_progress_thread,
            should_stop: AtomicBool::new(false),
        });
        let theirs = Arc::clone(&shared);
        let run = move || {
            sys::unblock_faults();
            sys::ask_for_short_slices();
            prepare();
            theirs.run(turn);
        };
        let thread = Thread::start("tagmq-helper", Stack::Default, run)?;
        Ok(Self { shared, thread })
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        if self.thread.is_in_this_process() {
            self.shared.should_stop.store(true, Ordering::Relaxed);
            self.shared.presence.summon();
        }
    }
}

impl Shared {
    fn run(&self, mut turn: impl FnMut() -> Turn) {
        let presence = &*self.presence;
        let mut heartbeat = presence.heartbeat();
        let (mut last, mut is_summoned) = (Turn::Idle, true);
        let (mut tick, mut last_moved) = (FIRST_TICK, Instant::now());
        let mut ticket = presence.helper.arm();
        while !self.should_stop.load(Ordering::Relaxed) {
            let is_attended = heartbeat != presence.heartbeat() || presence.is_engaged();
            // Senders pay for an armed doorbell, so it is left alone while the program polls.
            let (bell, own_ticket) = match self.is_progress_thread && !is_attended {
                true => (&*presence.waiters, presence.waiters.arm()),
                false => (&*presence.helper, ticket),
            };
            if is_summoned || !is_attended {
                last = turn();
            }
            heartbeat = presence.heartbeat();
            if is_summoned || !is_attended && matches!(last, Turn::Again | Turn::Interrupted) {
                (tick, last_moved) = (FIRST_TICK, Instant::now());
            }
            let nap = match last {
                Turn::Again if is_summoned || !is_attended => Some(Duration::ZERO),
                Turn::Unfinished | Turn::Interrupted if !is_attended => {
                    Some((last_moved.elapsed() / 4).clamp(SHORTEST_NAP, BUSY_TICK))
                }
                // Its bound covers a sender that did not see the doorbell armed.
                _ if self.is_progress_thread && last == Turn::Idle && !is_attended => {
                    Some(IDLE_TICK)
                }
                _ if self.is_progress_thread => Some(FIRST_TICK),
                Turn::Idle => None,
                _ => Some(tick),
            };
            tick = (2 * tick).min(IDLE_TICK);
            self.nap(bell, own_ticket, nap);
            // Arming gives the same ticket again unless the doorbell has rung.
            is_summoned = std::mem::replace(&mut ticket, presence.helper.arm()) != ticket;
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

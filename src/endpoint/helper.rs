//! The progress thread: it polls while data moves, and otherwise sleeps until it is rung.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::os::with_signals_blocked;
use crate::transport::shm::{Doorbell, DoorbellHandle};

const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// A pause shorter than this is taken for a gap within one transfer.
const LINGER: Duration = Duration::from_micros(100);

/// What the thread should do after one turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// Something moved.
    None,
    /// Something may move without ringing: a network has no doorbell, and nor has a draining ring.
    Nap,
    UntilRung,
    /// The program is polling, and need not pay for waking us.
    StandAside,
}

/// Stops and joins the thread when dropped.
pub struct Helper {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    doorbell: Option<DoorbellHandle>,
    /// Serves where there is no shared memory.
    private_doorbell: Doorbell,
    should_stop: AtomicBool,
}

impl Helper {
    pub fn start(
        doorbell: Option<DoorbellHandle>,
        turn: impl FnMut() -> Pause + Send + 'static,
    ) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            doorbell,
            private_doorbell: Doorbell::default(),
            should_stop: AtomicBool::new(false),
        });
        let theirs = Arc::clone(&shared);
        let builder = thread::Builder::new().name("tagmq-progress".into());
        let thread = with_signals_blocked(|| builder.spawn(move || theirs.run(turn)))?;
        Ok(Self {
            shared,
            thread: Some(thread),
        })
    }

    /// Call when leaving work behind.
    pub fn wake(&self) {
        self.shared.doorbell().ring();
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.shared.should_stop.store(true, Ordering::Relaxed);
        self.wake();
        // A turn may drop its own helper, and a thread cannot join itself.
        if let Some(thread) = self.thread.take()
            && thread.thread().id() != thread::current().id()
        {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn doorbell(&self) -> &Doorbell {
        self.doorbell.as_deref().unwrap_or(&self.private_doorbell)
    }

    fn run(&self, mut turn: impl FnMut() -> Pause) {
        let mut last_moved = Instant::now();
        let mut is_armed = false;
        while !self.should_stop.load(Ordering::Relaxed) {
            let pause = turn();
            let idle = last_moved.elapsed();
            match pause {
                Pause::None => last_moved = Instant::now(),
                Pause::StandAside => {
                    self.doorbell().disarm();
                    thread::sleep(LONGEST_NAP / 2);
                }
                _ if idle < LINGER => continue,
                // One more turn follows the arming, to find what came just before it.
                _ if !is_armed => {
                    self.doorbell().arm();
                    is_armed = true;
                    continue;
                }
                Pause::Nap => self
                    .doorbell()
                    .sleep(Some((idle / 4).clamp(SHORTEST_NAP, LONGEST_NAP))),
                Pause::UntilRung => self.doorbell().sleep(None),
            }
            if std::mem::take(&mut is_armed) {
                self.doorbell().disarm();
            }
        }
    }
}

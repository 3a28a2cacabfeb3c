//! The progress thread: it polls while data moves, and otherwise sleeps until it is rung.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::transport::network::with_signals_blocked;
use crate::transport::shm::{Bell, Doorbell};

const SHORTEST_NAP: Duration = Duration::from_micros(20);
const LONGEST_NAP: Duration = Duration::from_millis(2);
/// A pause shorter than this is taken for a gap within one transfer.
const LINGER: Duration = Duration::from_micros(100);

/// What the thread should do after one turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pause {
    /// Something moved.
    None,
    /// Something may move without ringing: a network has no bell, and nor has a draining ring.
    Nap,
    UntilRung,
    /// The program is polling, and need not pay for waking us.
    StandAside,
}

/// Stops and joins the thread when dropped.
pub struct Sleeper {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    doorbell: Option<Doorbell>,
    /// Serves where there is no shared memory.
    private_bell: Bell,
    should_stop: AtomicBool,
}

impl Sleeper {
    pub fn start(
        doorbell: Option<Doorbell>,
        turn: impl FnMut() -> Pause + Send + 'static,
    ) -> io::Result<Self> {
        let shared = Arc::new(Shared {
            doorbell,
            private_bell: Bell::default(),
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
        self.shared.bell().ring();
    }
}

impl Drop for Sleeper {
    fn drop(&mut self) {
        self.shared.should_stop.store(true, Ordering::Relaxed);
        self.wake();
        // A turn may drop its own sleeper, and a thread cannot join itself.
        if let Some(thread) = self.thread.take()
            && thread.thread().id() != thread::current().id()
        {
            let _ = thread.join();
        }
    }
}

impl Shared {
    fn bell(&self) -> &Bell {
        self.doorbell.as_deref().unwrap_or(&self.private_bell)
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
                    self.bell().disarm();
                    thread::sleep(LONGEST_NAP / 2);
                }
                _ if idle < LINGER => continue,
                // One more turn follows the arming, to find what came just before it.
                _ if !is_armed => {
                    self.bell().arm();
                    is_armed = true;
                    continue;
                }
                Pause::Nap => self
                    .bell()
                    .sleep(Some((idle / 4).clamp(SHORTEST_NAP, LONGEST_NAP))),
                Pause::UntilRung => self.bell().sleep(None),
            }
            if std::mem::take(&mut is_armed) {
                self.bell().disarm();
            }
        }
    }
}

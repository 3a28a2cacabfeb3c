//! The counted owner of the transports.

use std::sync::Arc;
use std::time::Duration;

use super::inner::Shared;
use super::{Closing, Counter, Error};
use crate::Settings;

/// A domain owns the transports, and the queues of every [`Endpoint`](super::Endpoint) made from it.
///
/// Clones name the same domain, and any thread may use them. The domain closes when
/// [`close`](Self::close) is called, or else when its last clone and its last endpoint have been
/// dropped. A drop waits as `close` does, except that it withdraws the sends which a peer has not
/// matched after five seconds of making progress. It says on standard error if it gave anything up.
/// Requests, counters and memory may outlive it.
///
/// A tagged message moves while either side waits for it. Puts and gets are served, and handlers
/// run, only while some thread waits, tests, probes or calls [`progress`](Self::progress), or a
/// request is being awaited, unless the setting `progress_thread` is on.
#[derive(Clone, Debug)]
pub struct Domain(Arc<Owner>);

#[derive(Debug)]
struct Owner(Arc<Shared>);

impl Domain {
    /// Opens the transports that `settings` allow.
    ///
    /// By default that is shared memory and every network that the host has, so that an address
    /// works from any host. A network is not polled until a peer needs it. A program that stays
    /// on one host starts sooner, and listens on no port, with `transports` set to `shm`.
    ///
    /// # Errors
    /// [`Error::Open`] if shared memory, a transport named in `settings` or a thread
    /// cannot start.
    pub fn open(settings: &Settings) -> Result<Self, Error> {
        let domain = Self(Arc::new(Owner(Shared::open(settings)?)));
        if settings.helper || settings.progress_thread {
            domain.shared().start_helper(settings.progress_thread)?;
        }
        Ok(domain)
    }

    /// Makes a counter that stands at 0.
    pub fn counter(&self) -> Counter {
        Counter::new(self.shared())
    }

    /// Moves what data it can without blocking, serves peers' puts and gets, and runs handlers.
    /// Returns whether it found anything to do.
    pub fn progress(&self) -> bool {
        self.shared().poll()
    }

    /// The same, but waits up to `timeout` for something to do, and sleeps meanwhile. It returns
    /// false early if the domain is closed.
    pub fn progress_timeout(&self, timeout: Duration) -> bool {
        self.shared().wait_for_activity(timeout)
    }

    /// Closes the domain for all its clones and endpoints.
    ///
    /// It serves the puts and gets that have arrived, and runs the handlers of the active messages.
    /// Then it waits for its own messages for as long as their peers may still take them, and other
    /// threads' calls wait with it. It forces after five seconds without progress if it lacks only
    /// acknowledgements, or if those peers are dead, out of reach, closing too or in this process.
    /// A `close_timeout` other than `auto` is a hard limit instead. A thread that is panicking runs
    /// no handler, and waits for a second at most. A handler that closes runs no other.
    ///
    /// Whatever is left, or is started later, fails with [`Error::Closed`]. Closing again repeats
    /// the first answer.
    #[must_use = "a forced close may have lost messages"]
    pub fn close(&self) -> Closing {
        self.shared().close()
    }

    /// How many messages, puts and gets a forced close gave up: our own that were under way, and
    /// peers' that had arrived and were not served. It is 0 until then, and after a graceful close.
    pub fn discarded(&self) -> usize {
        self.shared().discarded()
    }

    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.close_at_drop();
    }
}

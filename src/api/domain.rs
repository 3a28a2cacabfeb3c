//! The counted owner of the transports.

use std::sync::Arc;

use super::inner::{Effort, Shared, say};
use super::{Closing, Counter, Endpoint, Error};
use crate::Settings;

/// Owns the transports, and the queues of every [`Endpoint`] made from it.
///
/// Clones name the same domain, and any thread may use them. The domain closes when
/// [`close`](Self::close) is called, or else when its last clone and its last endpoint have been
/// dropped. A drop waits as `close` does, and says on standard error if it had to force.
/// Requests, counters and memory may outlive it.
///
/// A tagged message moves while either side waits for it. Puts and gets are served, and handlers
/// run, only while some thread waits, tests, probes or calls [`progress`](Self::progress), unless
/// the setting `progress_thread` is on.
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

    /// Makes an endpoint, with an address and tags of its own.
    ///
    /// # Errors
    /// [`Error::Closed`] or [`Error::Exhausted`].
    pub fn endpoint(&self) -> Result<Endpoint, Error> {
        Endpoint::new(self)
    }

    /// Makes a counter that stands at 0.
    pub fn counter(&self) -> Counter {
        Counter::new(self.shared())
    }

    /// Moves what data it can without blocking, serves peers' puts and gets, and runs handlers.
    /// Returns whether it found anything to do.
    pub fn progress(&self) -> bool {
        self.shared().poll(Effort::Full)
    }

    /// Closes the domain for all its clones and endpoints.
    ///
    /// It waits for transfers under way for as long as their peers are running, and other threads'
    /// calls wait with it. It forces after five seconds without progress if those peers are dead,
    /// stopped, out of reach, closing too, or in this process. A `close_timeout` other than `auto`
    /// is a hard limit instead.
    ///
    /// Whatever is left, or is started later, fails with [`Error::Closed`]. Closing again repeats
    /// the first answer.
    pub fn close(&self) -> Closing {
        self.shared().close()
    }

    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // Whoever called `close` has had the answer.
        if !self.0.is_closed() && self.0.close() == Closing::Forced {
            say(
                "a domain was dropped while a peer did not answer, and its unfinished messages \
                 may be lost; wait for its requests first, or call Domain::close to handle this",
            );
        }
    }
}

//! Counters of completions, and operations that wait for them.

use std::sync::Arc;
use std::time::Duration;

use super::inner::{Count, Shared};

/// A counter counts completions for [`Endpoint::counting`](super::Endpoint::counting), and starts the operations that
/// [`Endpoint::after`](super::Endpoint::after) has deferred. Clones name the same counter.
///
/// ```
/// # let mut settings = tagmq::Settings::default();
/// # settings.set("transports", "shm")?;
/// # let domain = tagmq::Domain::open(&settings)?;
/// # let endpoint = domain.endpoint()?;
/// # let peer = endpoint.connect(&endpoint.address())?;
/// let sent = domain.counter();
/// let last = endpoint.after(&sent, 2).send(peer, 9, b"that was all".to_vec());
///
/// endpoint.counting(&sent).send(peer, 1, vec![1]).wait()?;
/// assert!(!last.test());
/// endpoint.counting(&sent).send(peer, 2, vec![2]).wait()?;
/// assert!(last.test());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone, Debug)]
pub struct Counter {
    shared: Arc<Shared>,
    count: Arc<Count>,
}

impl Counter {
    pub(super) fn new(shared: &Arc<Shared>) -> Self {
        Self {
            count: Arc::new(Count::new(shared.lock().id())),
            shared: Arc::clone(shared),
        }
    }

    /// The number of operations that have succeeded, plus whatever was [added](Self::add).
    pub fn value(&self) -> u64 {
        self.count.value()
    }

    /// The number of operations that have failed or been cancelled. They start nothing.
    pub fn failures(&self) -> u64 {
        self.count.failures()
    }

    /// Raises the value, which stops at `u64::MAX`, and starts what was waiting for that.
    pub fn add(&self, amount: u64) {
        self.shared.act(|state| state.count(&self.count, amount));
    }

    /// Makes progress for up to `timeout`, and says whether the value has reached `threshold`.
    /// It gives up early if the domain is closed, or if failures keep the value short, as they do
    /// for [`Endpoint::after`](super::Endpoint::after).
    #[must_use]
    pub fn wait_timeout(&self, threshold: u64, timeout: Duration) -> bool {
        self.shared.wait_timeout(timeout, |state| {
            let is_reached = self.value() >= threshold;
            let is_hopeless =
                state.is_closed || self.count.is_thwarted(threshold, state.polling.time);
            (is_reached || is_hopeless).then_some(is_reached)
        }) == Some(true)
    }

    pub(super) fn count(&self) -> Arc<Count> {
        Arc::clone(&self.count)
    }
}

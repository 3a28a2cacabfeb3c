//! Operations under way.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use super::inner::{Buffer, Effort, Shared};
use super::{Failure, Status};

/// An operation under way. It owns its buffer, of type `B`, until [`wait`](Self::wait) gives it
/// back, so dropping or forgetting a request is safe.
///
/// Dropping a receive cancels it. Any other operation goes on without its request.
pub struct Request<B = Vec<u8>> {
    shared: Arc<Shared>,
    /// `None` once the result has been taken.
    id: Option<usize>,
    unpack: fn(Buffer) -> B,
}

impl<B> Request<B> {
    pub(super) fn new(shared: &Arc<Shared>, id: usize, unpack: fn(Buffer) -> B) -> Self {
        Self {
            shared: Arc::clone(shared),
            id: Some(id),
            unpack,
        }
    }

    /// Makes progress once, and says whether the operation is over, well or badly.
    /// If so, [`wait`](Self::wait) returns at once.
    #[must_use]
    pub fn test(&self) -> bool {
        self.shared.poll(Effort::Full);
        self.id.is_none_or(|id| self.shared.lock().is_over(id))
    }

    /// Makes progress for up to `timeout`, and says whether the operation is over.
    /// If not, it is still under way.
    #[must_use]
    pub fn wait_timeout(&self, timeout: Duration) -> bool {
        let wait = |id| (self.shared).wait_timeout(timeout, |state| state.is_over(id));
        self.id.is_none_or(wait)
    }

    /// Makes progress until the operation is over, and gives back its buffer.
    ///
    /// # Errors
    /// Whatever ended the operation, together with the buffer.
    pub fn wait(mut self) -> Result<(Status, B), Failure<B>> {
        let id = self.id.expect("only this call takes the result");
        let (result, buffer) = self.shared.wait(|state| state.take(id));
        self.id = None;
        let buffer = (self.unpack)(buffer);
        match result {
            Ok(status) => Ok((status, buffer)),
            Err(error) => Err(Failure { error, buffer }),
        }
    }

    /// Asks for the operation to be withdrawn. It then ends either with
    /// [`Error::Cancelled`](super::Error::Cancelled) and no effect, or as it would have anyway.
    ///
    /// That succeeds for a deferred operation that has not started, a receive that has not
    /// matched, and a send that is still waiting to leave. A send may need its peer's answer.
    pub fn cancel(&self) {
        if let Some(id) = self.id {
            self.shared.act(|state| state.cancel(id));
        }
    }
}

impl<B> Drop for Request<B> {
    fn drop(&mut self) {
        if let Some(id) = self.id {
            self.shared.act(|state| state.detach(id));
        }
    }
}

impl<B> fmt::Debug for Request<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Request").finish_non_exhaustive()
    }
}

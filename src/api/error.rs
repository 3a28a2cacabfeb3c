//! What can go wrong.

use std::ops::Deref;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::Arc;
use std::{error, fmt, io};

use super::values::Status;
use crate::transport::Fault;

/// An error says why a call or an operation failed. Its text names the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A transport, or the progress thread, could not be started.
    #[error("{cause}")]
    #[non_exhaustive]
    Open {
        /// What failed, and the remedy.
        cause: String,
        #[doc(hidden)]
        source: Source,
    },
    /// The bytes are not an address, or have been changed.
    #[error("the address is damaged, or is not tagmq's; pass the bytes on whole and unchanged")]
    MalformedAddress,
    /// The address comes from a tagmq with another protocol.
    #[error("the address is of protocol version {version}; use the same tagmq everywhere")]
    #[non_exhaustive]
    OtherVersion {
        /// The address's version.
        version: u16,
    },
    /// No transport leads to the address.
    #[error("the address is out of reach: {cause}")]
    #[non_exhaustive]
    Unreachable {
        /// Why, and the remedy.
        cause: String,
        #[doc(hidden)]
        source: Source,
    },
    /// The message was longer than the buffer, which holds its start. The rest is lost.
    #[error("a message of {} bytes did not fit; enlarge the buffer, or use receive_vec", status.len)]
    #[non_exhaustive]
    Truncated {
        /// The message as it was sent.
        status: Status,
    },
    /// [`Request::cancel`](super::Request::cancel) came in time, and the operation had no effect.
    #[error("the operation was cancelled")]
    Cancelled,
    /// The peer's endpoint was dropped, or its domain closed.
    #[error("the peer has closed; keep it open until its traffic is over")]
    PeerClosed,
    /// The peer died, broke the protocol or never answered.
    #[error("the peer has failed: {cause}")]
    #[non_exhaustive]
    PeerFailed {
        /// Which of those, and any remedy.
        cause: String,
    },
    /// Our own domain was closed, or the operation's endpoint dropped.
    #[error("the domain or the endpoint has closed; keep both until their requests are over")]
    Closed,
    /// The peer has no memory registered under the key.
    #[error("the peer has no memory under this key; keep it registered while it is in use")]
    StaleKey,
    /// The access does not lie wholly within the memory.
    #[error("the access ends beyond the registered memory; check its offset and length")]
    OutOfRange,
    /// The peer could not allocate room to serve a put or a get.
    #[error("the peer has too little free memory; make several smaller accesses")]
    PeerOutOfMemory,
    /// A [`Peer`](super::Peer) or a [`Counter`](super::Counter) was used outside its domain.
    #[error("the peer or the counter belongs to another domain; make one in this domain")]
    OtherDomain,
    /// The domain has made a million endpoints, or has four million other domains on record.
    #[error("the domain has run out of numbers for endpoints or peers; open another")]
    Exhausted,
    /// A deferred operation never started, because operations that its counter counts had failed.
    /// See [`Endpoint::after`](super::Endpoint::after).
    #[error("operations that this one waited for have failed; check their results")]
    TriggerFailed,
}

/// This holds an error's source, and lets the error be cloned and compared.
#[derive(Clone, Debug)]
pub struct Source(Arc<dyn error::Error + Send + Sync>);

impl Error {
    pub(super) fn open(cause: String, source: impl error::Error + Send + Sync + 'static) -> Self {
        let source = Source(Arc::new(source));
        Self::Open { cause, source }
    }

    pub(super) fn no_thread(error: io::Error) -> Self {
        let cause = format!("a thread could not start: {error}; raise ulimit -u");
        Self::open(cause, error)
    }

    pub(super) fn unreachable(fault: Fault) -> Self {
        let (cause, source) = (fault.to_string(), Source(Arc::new(fault)));
        Self::Unreachable { cause, source }
    }
}

impl Deref for Source {
    type Target = dyn error::Error + Send + Sync;

    fn deref(&self) -> &Self::Target {
        &*self.0
    }
}

/// The text beside it says all that it does.
impl PartialEq for Source {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Source {}
impl UnwindSafe for Source {}
impl RefUnwindSafe for Source {}

/// A failure is an operation's error, with its buffer. The `?` operator turns it into an [`Error`].
#[non_exhaustive]
pub struct Failure<B = Vec<u8>> {
    /// What went wrong.
    pub error: Error,
    /// The operation's buffer. It is empty if a forced close left the real one with a transport.
    pub buffer: B,
}

impl<B> fmt::Debug for Failure<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Failure");
        fields.field("error", &self.error).finish_non_exhaustive()
    }
}

impl<B> fmt::Display for Failure<B> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(formatter)
    }
}

impl<B> error::Error for Failure<B> {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        self.error.source()
    }
}

impl<B> From<Failure<B>> for Error {
    fn from(failure: Failure<B>) -> Self {
        failure.error
    }
}

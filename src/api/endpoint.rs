//! Endpoints, their peers, and tagged messages.

use std::sync::Arc;

use super::inner::{Action, Buffer, Effort, Operation, Shared, wire};
use super::{Counter, Domain, Error, Peer, Request, Status};

/// Sends and receives under one address.
///
/// Clones name the same endpoint, and any thread may use them. When the last is dropped, its
/// unmatched receives and deferred operations fail with [`Error::Closed`], its handlers and memory
/// are withdrawn, and the sends that it has started go on.
#[derive(Clone, Debug)]
pub struct Endpoint {
    pub(super) identity: Arc<Identity>,
    pub(super) counter: Option<Counter>,
    pub(super) trigger: Option<(Counter, u64)>,
}

/// What an endpoint's clones share.
#[derive(Debug)]
pub(super) struct Identity {
    domain: Domain,
    pub id: u32,
}

impl Endpoint {
    pub(super) fn new(domain: &Domain) -> Result<Self, Error> {
        let id = domain.shared().lock().add_endpoint()?;
        let domain = domain.clone();
        Ok(Self::plain(Arc::new(Identity { domain, id })))
    }

    pub(super) fn plain(identity: Arc<Identity>) -> Self {
        Self {
            identity,
            counter: None,
            trigger: None,
        }
    }

    /// The domain that it belongs to.
    pub fn domain(&self) -> &Domain {
        &self.identity.domain
    }

    /// The bytes that others [`connect`](Self::connect) to. Pass them on by any means.
    pub fn address(&self) -> Vec<u8> {
        wire::encode_address(self.shared().lock().worker.address(), self.identity.id)
    }

    /// Learns of the endpoint at `address`, which may be in this domain, or be this very one.
    /// The same address always gives the same peer.
    ///
    /// Both sides connect: messages wait until the receiver's domain has connected to some
    /// endpoint of the sender's.
    ///
    /// # Errors
    /// [`Error::MalformedAddress`], [`Error::OtherVersion`], [`Error::Unreachable`],
    /// [`Error::Closed`] or [`Error::Exhausted`]. A network that connects on first use reports a
    /// peer that is not there later, as [`Error::PeerFailed`].
    pub fn connect(&self, address: &[u8]) -> Result<Peer, Error> {
        let (address, endpoint) = wire::decode_address(address)?;
        self.shared().act(|state| state.connect(address, endpoint))
    }

    /// Sends `data` under `tag`. Messages from one endpoint to another match in the order sent.
    ///
    /// Success means that the message has left, not that it was received. A long message leaves
    /// only once a receive has matched it.
    pub fn send(&self, to: Peer, tag: u64, data: Vec<u8>) -> Request {
        self.start(Some(to), Action::Send { tag }, data)
    }

    /// Sends `parts`, end to end, as one message.
    pub fn send_vectored(&self, to: Peer, tag: u64, parts: Vec<Vec<u8>>) -> Request<Vec<Vec<u8>>> {
        let id = self.submit(Some(to), Action::Send { tag }, Buffer::Parts(parts));
        Request::new(self.shared(), id, Buffer::into_parts)
    }

    /// Receives the oldest message whose tag equals `tag` in every bit that `mask` has set, from
    /// one peer or, given `None`, from any. Earlier receives match first.
    ///
    /// The message goes to the start of `buffer`, whose length is the room and is never changed.
    /// A receive from one peer fails once that peer has gone and its messages have been taken.
    #[must_use = "dropping a receive cancels it"]
    pub fn receive(&self, from: Option<Peer>, tag: u64, mask: u64, buffer: Vec<u8>) -> Request {
        self.start(from, Action::Receive { tag, mask }, buffer)
    }

    /// Makes progress once, and describes the message that such a [`receive`](Self::receive)
    /// would get now. Another thread may still receive it first.
    ///
    /// # Errors
    /// If there is no such message and none can come: [`Error::PeerClosed`],
    /// [`Error::PeerFailed`], [`Error::Closed`] or [`Error::OtherDomain`].
    pub fn probe(&self, from: Option<Peer>, tag: u64, mask: u64) -> Result<Option<Status>, Error> {
        self.shared().poll(Effort::Full);
        let mut state = self.shared().lock();
        state.probe(self.identity.id, from, tag, mask)
    }

    pub(super) fn shared(&self) -> &Arc<Shared> {
        self.domain().shared()
    }

    pub(super) fn start(&self, peer: Option<Peer>, action: Action, bytes: Vec<u8>) -> Request {
        let id = self.submit(peer, action, Buffer::Whole(bytes));
        Request::new(self.shared(), id, Buffer::into_whole)
    }

    fn submit(&self, peer: Option<Peer>, action: Action, buffer: Buffer) -> usize {
        let mut operation = Operation::new(self.identity.id, peer, action, buffer);
        operation.counter = self.counter.as_ref().map(Counter::count);
        let trigger = self.trigger.as_ref();
        let trigger = trigger.map(|(counter, threshold)| (counter.count(), *threshold));
        self.shared().act(|state| state.submit(operation, trigger))
    }
}

impl Drop for Identity {
    fn drop(&mut self) {
        // The handlers may own anything, so they are dropped after the lock.
        let shared = self.domain.shared();
        drop(shared.act(|state| state.remove_endpoint(self.id)));
    }
}

//! Endpoints, their peers, and tagged messages.

use std::sync::Arc;

use bytes::Bytes;

use super::inner::{Action, Buffer, Keeper, Operation, Shared, wire};
use super::request::Ticket;
use super::{Counter, Domain, Error, Peer, Request, Status};

/// An endpoint sends and receives under one address.
///
/// Clones name the same endpoint, and any thread may use them. Dropping the last runs the handlers
/// of the active messages that have arrived. Then its unmatched receives and deferred operations fail
/// with [`Error::Closed`], its handlers and memory are withdrawn, and the sends that it has started
/// go on.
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
    /// Whether its active messages have had their last chance.
    is_served: bool,
}

impl Endpoint {
    pub(super) fn new(domain: &Domain) -> Result<Self, Error> {
        let id = domain.shared().lock().add_endpoint()?;
        Ok(Self::plain(Identity::new(domain, id)))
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
    #[must_use = "only the request tells of a failure; write `_ =` to go on without it"]
    #[inline]
    pub fn send(&self, to: Peer, tag: u64, data: Vec<u8>) -> Request {
        let ticket = self.send_buffer(to, tag, Buffer::Whole(data));
        Request::new(ticket, Buffer::into_whole)
    }

    /// Sends `parts`, end to end, as one message.
    #[must_use = "only the request tells of a failure; write `_ =` to go on without it"]
    pub fn send_vectored(&self, to: Peer, tag: u64, parts: Vec<Vec<u8>>) -> Request<Vec<Vec<u8>>> {
        let ticket = self.send_buffer(to, tag, Buffer::Parts(parts));
        Request::new(ticket, Buffer::into_parts)
    }

    /// Sends bytes that are shared, so that many sends, to any peers, need only one buffer.
    ///
    /// ```
    /// # let mut settings = tagmq::Settings::default();
    /// # settings.set("transports", "shm")?;
    /// # let endpoint = tagmq::Domain::open(&settings)?.endpoint()?;
    /// # let peers = [endpoint.connect(&endpoint.address())?];
    /// let news = tagmq::Bytes::from(vec![7; 1000]);
    /// let sends = peers.map(|peer| endpoint.send_bytes(peer, 1, news.clone()));
    /// for send in sends {
    ///     send.wait()?;
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    #[must_use = "only the request tells of a failure; write `_ =` to go on without it"]
    pub fn send_bytes(&self, to: Peer, tag: u64, data: Bytes) -> Request<Bytes> {
        let ticket = self.send_buffer(to, tag, Buffer::Shared(data));
        Request::new(ticket, Buffer::into_shared)
    }

    /// Receives the oldest message whose tag equals `tag` in every bit that `mask` has set, from
    /// one peer or, given `None`, from any. Earlier receives match first.
    ///
    /// The message goes to the start of `buffer`, whose length is the room and is never changed.
    /// A receive from one peer fails once that peer has gone, its messages have been taken, and
    /// its active messages have been handled.
    #[must_use = "dropping a receive cancels it"]
    #[inline]
    pub fn receive(&self, from: Option<Peer>, tag: u64, mask: u64, buffer: Vec<u8>) -> Request {
        let is_elastic = false;
        self.start(
            from,
            Action::Receive {
                tag,
                mask,
                is_elastic,
            },
            buffer,
        )
    }

    /// The same for a message of unknown length, which gets a new buffer of just that length.
    /// Unlike a [`probe`](Self::probe), it holds its message against other threads.
    ///
    /// If that much memory cannot be had, it ends with [`Error::Truncated`].
    #[must_use = "dropping a receive cancels it"]
    pub fn receive_vec(&self, from: Option<Peer>, tag: u64, mask: u64) -> Request {
        let is_elastic = true;
        self.start(
            from,
            Action::Receive {
                tag,
                mask,
                is_elastic,
            },
            Vec::new(),
        )
    }

    /// Makes progress once, and describes the message that such a [`receive`](Self::receive)
    /// would get now. Another thread may still receive it first.
    ///
    /// # Errors
    /// If there is no such message and none can come: [`Error::PeerClosed`],
    /// [`Error::PeerFailed`], [`Error::Closed`] or [`Error::OtherDomain`].
    pub fn probe(&self, from: Option<Peer>, tag: u64, mask: u64) -> Result<Option<Status>, Error> {
        self.shared().poll();
        let mut state = self.shared().lock();
        state.probe(self.identity.id, from, tag, mask)
    }

    #[inline]
    pub(super) fn shared(&self) -> &Arc<Shared> {
        self.domain().shared()
    }

    #[inline]
    pub(super) fn start(&self, peer: Option<Peer>, action: Action, bytes: Vec<u8>) -> Request {
        let ticket = self.submit(peer, action, Buffer::Whole(bytes));
        Request::new(ticket, Buffer::into_whole)
    }

    fn send_buffer(&self, peer: Peer, tag: u64, buffer: Buffer) -> Ticket {
        if let (None, None, Some(bytes)) = (&self.counter, &self.trigger, buffer.as_slice())
            && (self.shared().lock()).inject(self.identity.id, peer, tag, bytes)
        {
            let len = bytes.len();
            return Ticket::sent(self.shared(), Status { peer, tag, len }, buffer);
        }
        self.submit(Some(peer), Action::Send { tag }, buffer)
    }

    fn submit(&self, peer: Option<Peer>, action: Action, buffer: Buffer) -> Ticket {
        let mut operation = Operation::new(self.identity.id, peer, action, buffer);
        operation.counter = self.counter.as_ref().map(Counter::count);
        let trigger = self.trigger.as_ref();
        let trigger = trigger.map(|(counter, threshold)| (counter.count(), *threshold));
        let id = self.shared().act(|state| state.submit(operation, trigger));
        Ticket::under_way(self.shared(), id)
    }
}

impl Identity {
    fn new(domain: &Domain, id: u32) -> Arc<Self> {
        Arc::new(Self {
            domain: domain.clone(),
            id,
            is_served: false,
        })
    }
}

impl Drop for Identity {
    fn drop(&mut self) {
        let shared = self.domain.shared();
        if !shared.remove_unless_wanted(self.id, !self.is_served) {
            return;
        }
        // Handlers are given an endpoint, so it lives on in a successor until they have run.
        let successor = Self::new(&self.domain, self.id);
        let is_served = shared.serve_before_drop(self.id, &(Arc::clone(&successor) as Keeper));
        if let Some(mut last) = Arc::into_inner(successor) {
            last.is_served = is_served;
        }
    }
}

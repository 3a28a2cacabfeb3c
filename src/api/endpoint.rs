//! Endpoints, their peers, and tagged messages.

use std::sync::Arc;

use bytes::Bytes;

use super::inner::{Action, Buffer, Counting, Handle, Keeper, Length, Shared, State, wire};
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
    /// `None` in what a handler is given. It is dropped after `identity`.
    _owner: Option<Arc<Ownership>>,
}

/// The clones of the endpoint that the program made share this.
#[derive(Debug)]
struct Ownership(Arc<Identity>);

/// What an endpoint's clones share.
#[derive(Debug)]
pub(super) struct Identity {
    domain: Domain,
    pub id: u32,
    /// Whether its active messages have had their last chance.
    is_served: bool,
}

impl Domain {
    /// Makes an endpoint, with an address and tags of its own.
    ///
    /// # Errors
    /// [`Error::Closed`] or [`Error::Exhausted`].
    pub fn endpoint(&self) -> Result<Endpoint, Error> {
        let id = self.shared().lock().add_endpoint()?;
        let identity = Identity::new(self, id);
        Ok(Endpoint {
            _owner: Some(Arc::new(Ownership(Arc::clone(&identity)))),
            ..Endpoint::plain(identity)
        })
    }
}

impl Endpoint {
    pub(super) fn plain(identity: Arc<Identity>) -> Self {
        Self {
            identity,
            counter: None,
            trigger: None,
            _owner: None,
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
        Request::new(self.send_whole(to, tag, data), Buffer::into_whole)
    }

    /// Sends `parts`, end to end, as one message.
    #[must_use = "only the request tells of a failure; write `_ =` to go on without it"]
    pub fn send_vectored(&self, to: Peer, tag: u64, parts: Vec<Vec<u8>>) -> Request<Vec<Vec<u8>>> {
        Request::new(
            self.submit(Some(to), Action::Send { tag }, Buffer::Parts(parts)),
            Buffer::into_parts,
        )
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
        Request::new(
            self.send_slice(to, tag, data, Buffer::Shared),
            Buffer::into_shared,
        )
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
        Request::new(self.post(from, tag, mask, buffer), Buffer::into_whole)
    }

    /// The same for a message of unknown length, which gets a new buffer of just that length.
    /// Unlike a [`probe`](Self::probe), it holds its message against other threads.
    ///
    /// If that much memory cannot be had, it ends with [`Error::Truncated`].
    #[must_use = "dropping a receive cancels it"]
    pub fn receive_vec(&self, from: Option<Peer>, tag: u64, mask: u64) -> Request {
        let length = Length::OfMessage;
        self.start(from, Action::Receive { tag, mask, length }, Vec::new())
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

    /// A clone whose operations are counted by `counter` as they end, in place of any other.
    /// Memory [registered](Self::register) through it counts the puts that land there.
    #[must_use = "only the clone's operations are counted"]
    pub fn counting(&self, counter: &Counter) -> Self {
        Self {
            counter: Some(counter.clone()),
            ..self.clone()
        }
    }

    /// A clone whose sends, receives, puts and gets start only once `counter` has reached
    /// `threshold`, in place of any other condition. They start in the order of their thresholds,
    /// and then in the order made.
    ///
    /// If counted operations fail, the program can repeat them or [add](Counter::add) to the
    /// counter. After five seconds of progress with neither, and with nothing counted under way,
    /// the operations that lack only those counts end with
    /// [`Error::TriggerFailed`](super::Error::TriggerFailed).
    #[must_use = "only the clone's operations are deferred"]
    pub fn after(&self, counter: &Counter, threshold: u64) -> Self {
        Self {
            trigger: Some((counter.clone(), threshold)),
            ..self.clone()
        }
    }

    #[inline]
    pub(super) fn shared(&self) -> &Arc<Shared> {
        self.domain().shared()
    }

    #[inline]
    pub(super) fn start(&self, peer: Option<Peer>, action: Action, bytes: Vec<u8>) -> Request {
        Request::new(
            self.submit(peer, action, Buffer::Whole(bytes)),
            Buffer::into_whole,
        )
    }

    /// This is compiled here, and not in the caller's crate, where the engine could not be inlined.
    fn send_whole(&self, to: Peer, tag: u64, data: Vec<u8>) -> (Handle, usize) {
        self.send_slice(to, tag, data, Buffer::Whole)
    }

    /// A short message leaves before anything else is done.
    #[inline(always)]
    fn send_slice<B: AsRef<[u8]>>(
        &self,
        to: Peer,
        tag: u64,
        data: B,
        pack: impl FnOnce(B) -> Buffer,
    ) -> (Handle, usize) {
        let (mut guard, us) = (self.shared().lock(), self.identity.id);
        let state = &mut *guard;
        let id = match self.is_plain() && state.inject(us, to, tag, data.as_ref()) {
            true => state.add_injected(us, to, tag, pack(data)),
            false => self.submit_to(state, Some(to), Action::Send { tag }, pack(data)),
        };
        (guard.into_handle(self.shared()), id)
    }

    #[inline(always)]
    fn is_plain(&self) -> bool {
        self.counter.is_none() && self.trigger.is_none()
    }

    fn post(&self, from: Option<Peer>, tag: u64, mask: u64, room: Vec<u8>) -> (Handle, usize) {
        let (mut guard, length) = (self.shared().lock(), Length::Given);
        let state = &mut *guard;
        let id = match self.is_plain() && state.may_post_plain(from) {
            true => state.post_plain((self.identity.id, from), (tag, mask), room),
            false => self.submit_to(
                state,
                from,
                Action::Receive { tag, mask, length },
                Buffer::Whole(room),
            ),
        };
        (guard.into_handle(self.shared()), id)
    }

    fn submit(&self, peer: Option<Peer>, action: Action, buffer: Buffer) -> (Handle, usize) {
        let mut guard = self.shared().lock();
        let id = self.submit_to(&mut guard, peer, action, buffer);
        (guard.into_handle(self.shared()), id)
    }

    #[inline(never)]
    fn submit_to(
        &self,
        state: &mut State,
        peer: Option<Peer>,
        action: Action,
        buffer: Buffer,
    ) -> usize {
        let trigger = self.trigger.as_ref();
        let counting = Counting {
            counter: self.counter.as_ref().map(Counter::count),
            trigger: trigger.map(|(counter, threshold)| (counter.count(), *threshold)),
        };
        state.submit((self.identity.id, peer), action, buffer, counting)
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

impl Drop for Ownership {
    fn drop(&mut self) {
        (self.0.domain.shared()).await_borrower(|| Arc::strong_count(&self.0) > 1);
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

//! Registered memory, with put and get.

use std::fmt;
use std::sync::Arc;

use super::inner::{Access, Action, Area, Shared};
use super::{Counter, Endpoint, Error, Failure, Peer, Request};

/// Memory is bytes that peers may put to and get from, until this is dropped.
///
/// Each access, a peer's or the owner's, happens whole, and never overlaps another. Peers are
/// served while the owner's domain makes progress.
///
/// ```
/// # let mut settings = tagmq::Settings::default();
/// # settings.set("transports", "shm")?;
/// # let domain = tagmq::Domain::open(&settings)?;
/// # let (owner, other) = (domain.endpoint()?, domain.endpoint()?);
/// let memory = owner.register(b"........".to_vec())?;
/// let (peer, key) = (other.connect(&owner.address())?, memory.key());
///
/// other.put(peer, key, 2, b"tag".to_vec()).wait()?;
/// let (_, bytes) = other.get(peer, key, 1, vec![0; 5]).wait()?;
/// assert_eq!(bytes, b".tag.");
///
/// assert_eq!(memory.into_bytes(), b"..tag...");
/// let failure = other.put(peer, key, 0, vec![1]).wait().unwrap_err();
/// assert_eq!(failure.error, tagmq::Error::StaleKey);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Memory {
    shared: Arc<Shared>,
    key: MemoryKey,
    area: Arc<Area>,
}

/// A key names one [`Memory`] to the peers of its endpoint. A domain never uses a key twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MemoryKey(u64);

impl MemoryKey {
    /// The key as bytes, to pass to a peer.
    pub fn to_bytes(self) -> [u8; 8] {
        self.0.to_le_bytes()
    }

    /// The key that gave these bytes.
    pub fn from_bytes(bytes: [u8; 8]) -> Self {
        Self(u64::from_le_bytes(bytes))
    }

    fn at(self, offset: usize) -> Access {
        Access {
            key: self.0,
            offset: offset as u64,
        }
    }
}

impl Memory {
    /// What a peer needs to reach it.
    pub fn key(&self) -> MemoryKey {
        self.key
    }

    /// The number of bytes, which never changes.
    pub fn len(&self) -> usize {
        self.area.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Fills `into` from `offset` on.
    ///
    /// # Errors
    /// [`Error::OutOfRange`], with nothing copied.
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<(), Error> {
        let len = into.len() as u64;
        let copy = |span: &mut [u8]| into.copy_from_slice(span);
        let copied = self.area.with(offset as u64, len, copy);
        copied.ok_or(Error::OutOfRange)
    }

    /// Stores `data` from `offset` on.
    ///
    /// # Errors
    /// [`Error::OutOfRange`], with nothing copied.
    pub fn write(&self, offset: usize, data: &[u8]) -> Result<(), Error> {
        let copy = |span: &mut [u8]| span.copy_from_slice(data);
        let copied = self.area.with(offset as u64, data.len() as u64, copy);
        copied.ok_or(Error::OutOfRange)
    }

    /// Ends the registration, and gives back the bytes.
    pub fn into_bytes(self) -> Vec<u8> {
        let area = Arc::clone(&self.area);
        drop(self);
        area.take()
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.shared.lock().service.areas.remove(&self.key.0);
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("Memory");
        fields.field("key", &self.key).finish_non_exhaustive()
    }
}

impl Endpoint {
    /// Opens `bytes` to every peer that is given the key.
    ///
    /// # Errors
    /// [`Error::Closed`], or [`Error::OtherDomain`] for the counter of [`counting`](Self::counting).
    pub fn register(&self, bytes: Vec<u8>) -> Result<Memory, Error> {
        Ok(self.try_register(bytes)?)
    }

    /// The same, for a caller that wants its bytes back if that fails.
    ///
    /// # Errors
    /// As for [`register`](Self::register), together with the bytes.
    pub fn try_register(&self, bytes: Vec<u8>) -> Result<Memory, Failure> {
        let counter = self.counter.as_ref().map(Counter::count);
        let area = Arc::new(Area::new(self.identity.id, bytes, counter));
        let key = self.shared().lock().register(Arc::clone(&area));
        let key = key.map_err(|error| Failure {
            error,
            buffer: area.take(),
        })?;
        Ok(Memory {
            shared: Arc::clone(self.shared()),
            key: MemoryKey(key),
            area,
        })
    }

    /// Stores `data` in the peer's memory from `offset` on. Success means that it is there.
    /// After [`Error::StaleKey`] or [`Error::OutOfRange`], the memory is untouched.
    ///
    /// Puts and gets to one peer take effect in the order started, and after the handlers of the
    /// active messages before them. A tagged message may pass them.
    #[must_use = "only the request tells of a failure; write `_ =` to go on without it"]
    pub fn put(&self, to: Peer, key: MemoryKey, offset: usize, data: Vec<u8>) -> Request {
        self.start(Some(to), Action::Put(key.at(offset)), data)
    }

    /// Fills `buffer` from the peer's memory, from `offset` on.
    /// After [`Error::StaleKey`] or [`Error::OutOfRange`], the buffer is untouched.
    #[must_use = "the request gives back the bytes"]
    pub fn get(&self, from: Peer, key: MemoryKey, offset: usize, buffer: Vec<u8>) -> Request {
        self.start(Some(from), Action::Get(key.at(offset)), buffer)
    }
}

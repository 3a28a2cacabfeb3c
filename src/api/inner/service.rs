//! What a domain keeps in order to serve its peers: registered memory and active messages.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, PoisonError};

use super::count::Count;
use crate::api::values::Peer;
use crate::engine::PeerId;

#[derive(Default)]
pub struct Service {
    pub areas: HashMap<u64, Arc<Area>>,
    pub areas_made: u64,
    /// The domains from which a message is being taken in.
    pub busy: Vec<PeerId>,
    /// The domains whose next active message found no memory. It is tried again at the next tick.
    pub postponed: Vec<PeerId>,
    pub has_lacked_memory: bool,
    /// Active messages whose handlers have yet to run, and the memory that they take.
    pub arrivals: VecDeque<Arrival>,
    pub arrived_bytes: usize,
    pub is_dispatching: bool,
}

pub struct Area {
    pub endpoint: u32,
    pub counter: Option<Arc<Count>>,
    bytes: Mutex<Vec<u8>>,
}

#[derive(Clone)]
pub struct Handler(Arc<Mutex<Call>>);

type Call = dyn FnMut(Peer, Vec<u8>) + Send;

pub struct Arrival {
    pub endpoint: u32,
    pub handler: u32,
    pub peer: Peer,
    pub data: Vec<u8>,
}

impl Area {
    pub fn new(endpoint: u32, bytes: Vec<u8>, counter: Option<Arc<Count>>) -> Self {
        Self {
            endpoint,
            counter,
            bytes: Mutex::new(bytes),
        }
    }

    /// `None` if the span is out of range.
    pub fn with<T>(&self, offset: u64, len: u64, work: impl FnOnce(&mut [u8]) -> T) -> Option<T> {
        let mut bytes = self.bytes.lock().unwrap_or_else(PoisonError::into_inner);
        let rest = bytes.get_mut(usize::try_from(offset).ok()?..)?;
        rest.get_mut(..usize::try_from(len).ok()?).map(work)
    }

    pub fn take(&self) -> Vec<u8> {
        std::mem::take(&mut self.bytes.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl Handler {
    pub fn new(call: impl FnMut(Peer, Vec<u8>) + Send + 'static) -> Self {
        Self(Arc::new(Mutex::new(call)))
    }

    pub fn run(self, Arrival { peer, data, .. }: Arrival) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)(peer, data);
    }
}

impl Arrival {
    pub fn size(&self) -> usize {
        size_of::<Self>() + self.data.len()
    }
}

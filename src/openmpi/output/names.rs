//! What users call processes, communicators and messages.

use std::collections::HashMap;
use std::ffi::c_int;

use crate::engine::{Envelope, PeerId};
use crate::openmpi::abi::ProcessName;
use crate::openmpi::objects::comm::{self, Comm, ORPHANED};

/// This holds the names of the processes and communicators that a rank knows.
pub struct Names {
    pub us: ProcessName,
    peers: HashMap<PeerId, ProcessName>,
    by_name: HashMap<ProcessName, PeerId>,
    /// By context. The program may rename a living communicator at any time.
    living: HashMap<u32, Comm>,
    /// The last name that each context had, for reports at finalize.
    freed: HashMap<u32, String>,
}

impl Names {
    pub fn new(us: ProcessName) -> Self {
        Self {
            us,
            peers: HashMap::from([(PeerId::SELF, us)]),
            by_name: HashMap::from([(us, PeerId::SELF)]),
            living: HashMap::new(),
            freed: HashMap::new(),
        }
    }

    pub fn add_peer(&mut self, peer: PeerId, name: ProcessName) {
        self.peers.insert(peer, name);
        self.by_name.insert(name, peer);
    }

    /// `None` until that process is connected.
    pub fn peer_named(&self, name: ProcessName) -> Option<PeerId> {
        self.by_name.get(&name).copied()
    }

    /// Its world rank, if it is of our job.
    pub fn rank(&self, peer: PeerId) -> Option<u32> {
        let name = self.peers.get(&peer)?;
        (name.job == self.us.job).then_some(name.rank)
    }

    pub fn living(&self, context: u32) -> Option<Comm> {
        self.living.get(&context).copied()
    }

    pub fn living_comms(&self) -> impl Iterator<Item = Comm> {
        self.living.values().copied()
    }

    /// `remove_comm` must follow before the communicator is freed.
    pub fn add_comm(&mut self, context: u32, comm: Comm) {
        self.living.insert(context, comm);
    }

    pub fn remove_comm(&mut self, context: u32) {
        self.freed.insert(context, self.comm(context));
        self.living.remove(&context);
    }

    /// Finalize frees leaked communicators in its own way.
    pub fn forget_comms(&mut self) {
        self.living.clear();
    }

    pub fn process(&self, name: ProcessName) -> String {
        match name.job == self.us.job {
            true => format!("rank {}", name.rank),
            false => format!("rank {} of job {}", name.rank, name.job),
        }
    }

    pub fn peer(&self, peer: PeerId) -> String {
        self.peers
            .get(&peer)
            .map_or_else(|| "an unknown rank".into(), |&name| self.process(name))
    }

    /// A rank of some communicator, with its rank in MPI_COMM_WORLD where that differs.
    pub fn member(&self, rank: u32, peer: PeerId) -> String {
        match self.peers.get(&peer) {
            Some(name) if name.job != self.us.job => {
                format!("rank {rank} ({})", self.process(*name))
            }
            Some(name) if name.rank != rank => format!("rank {rank} (world rank {})", name.rank),
            _ => format!("rank {rank}"),
        }
    }

    pub fn comm(&self, context: u32) -> String {
        let living = self.living.get(&context).map(|comm| comm.name());
        let name = living.or_else(|| self.freed.get(&(context & !ORPHANED)).cloned());
        name.filter(|name| !name.is_empty())
            .unwrap_or_else(|| format!("communicator {}", context & !ORPHANED))
    }

    /// The end of a line about one message.
    pub fn message(&self, Envelope { key, len }: Envelope) -> String {
        format!(
            "{}, {len} bytes, on {}",
            tag(comm::tag(key)),
            self.comm(key.context())
        )
    }
}

pub fn tag(tag: c_int) -> String {
    if tag < 0 {
        format!("tag {tag} (a collective)")
    } else {
        format!("tag {tag}")
    }
}

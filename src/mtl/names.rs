//! What users call processes, communicators and messages.

use std::collections::HashMap;
use std::ffi::{CStr, c_int};

use super::envelope::{self, ORPHANED};
use super::ffi::{self, ompi_communicator_t};
use crate::engine::{Envelope, PeerId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProcessName {
    pub job: u32,
    /// In that job's MPI_COMM_WORLD.
    pub rank: u32,
}

pub struct Names {
    pub us: ProcessName,
    peers: HashMap<PeerId, ProcessName>,
    /// By context. The program may rename a living communicator at any time.
    living: HashMap<u32, *const ompi_communicator_t>,
    /// The last name that each context had, for reports at finalize.
    freed: HashMap<u32, String>,
}

impl Names {
    pub fn new(us: ProcessName) -> Self {
        Self {
            us,
            peers: HashMap::new(),
            living: HashMap::new(),
            freed: HashMap::new(),
        }
    }

    pub fn add_peer(&mut self, peer: PeerId, name: ProcessName) {
        self.peers.insert(peer, name);
    }

    /// # Safety
    /// `remove_comm` must be called before the communicator is freed.
    pub unsafe fn add_comm(&mut self, context: u32, comm: *const ompi_communicator_t) {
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
        let living = self.living.get(&context).and_then(|&comm| {
            // SAFETY: it is alive, and its name is null or a terminated string.
            unsafe {
                ffi::tagmq_comm_name(comm)
                    .as_ref()
                    .map(|name| CStr::from_ptr(name).to_string_lossy().into_owned())
            }
        });
        let name = living.or_else(|| self.freed.get(&(context & !ORPHANED)).cloned());
        name.filter(|name| !name.is_empty())
            .unwrap_or_else(|| format!("communicator {}", context & !ORPHANED))
    }

    /// The end of a line about one message.
    pub fn message(&self, Envelope { key, len }: Envelope) -> String {
        format!(
            "{}, {len} bytes, on {}",
            tag(envelope::tag(key)),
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

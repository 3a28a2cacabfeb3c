//! The files of the libraries' shm devices, which a close that is cut short leaves behind.

use std::fs;
use std::path::PathBuf;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Naming {
    PerEndpoint,
    PerJob,
}

/// Finds the files of one job's endpoints on this host.
#[derive(Clone, Copy, Debug)]
pub struct ShmFiles {
    naming: Naming,
    job_key: [u8; 16],
}

impl ShmFiles {
    /// `None` unless the open endpoint `id` has its file where expected.
    pub(super) fn find(naming: Naming, job_key: [u8; 16], id: u64) -> Option<Self> {
        Some(Self { naming, job_key }).filter(|files| files.path(id).exists())
    }

    /// Whether the endpoint `id` is known to have closed. A shared file tells nothing of that.
    pub(super) fn has_gone(&self, id: u64) -> bool {
        self.naming == Naming::PerEndpoint && !self.path(id).exists()
    }

    /// Processes that have the file open keep it, but no new one can reach them.
    pub fn remove(&self, id: u64) {
        // Usually its owner has removed it already.
        let _ = fs::remove_file(self.path(id));
    }

    fn path(&self, id: u64) -> PathBuf {
        match self.naming {
            Naming::PerEndpoint => {
                // SAFETY: the call has no preconditions.
                let user = unsafe { libc::getuid() };
                format!("/dev/shm/psm2_shm.{user}{id:016x}0").into()
            }
            Naming::PerJob => {
                let key = format!("{:032x}", u128::from_be_bytes(self.job_key));
                let groups = [0..8, 8..12, 12..16, 16..20, 20..32].map(|span| &key[span]);
                format!("/dev/shm/psm_shm.{}", groups.join("-")).into()
            }
        }
    }
}

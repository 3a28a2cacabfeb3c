//! Where a process runs, in enough detail for two of them to agree whether they can share memory.

use crate::sys::proc;

/// Where a process runs, which decides whether two can share memory.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Place {
    pub host: String,
    /// Differs between machines that have been given the same name.
    pub boot: String,
    /// 0 where `/proc` does not say.
    pub pid_namespace: u64,
    pub net_namespace: u64,
}

impl Place {
    pub fn here() -> Self {
        Self {
            host: rustix::system::uname().nodename().to_string_lossy().into(),
            boot: proc::boot_id(),
            pid_namespace: proc::namespace("pid"),
            net_namespace: proc::namespace("net"),
        }
    }

    /// A segment is reached through `/proc` or through a socket, so one of the two must be shared.
    pub fn can_share_memory(&self, other: &Self) -> bool {
        if self.boot.is_empty() || other.boot.is_empty() {
            return self.host == other.host;
        }
        self.boot == other.boot
            && (self.pid_namespace == other.pid_namespace
                || self.net_namespace == other.net_namespace)
    }
}

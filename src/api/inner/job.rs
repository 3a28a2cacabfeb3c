//! Stands in for a launcher.

use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use crate::Settings;
use crate::transport::Kind;
use crate::worker::Job;

/// PSM's limit on a host's ranks.
const MOST_LOCAL_RANKS: u32 = 256;

/// Domains announce the host's ranks in steps of this, so that most of them agree on the number.
const LOCAL_RANKS_STEP: u32 = 8;

/// Holds a local rank. The kernel frees it however the process ends.
pub type LocalRankLock = Option<UnixDatagram>;

/// All of one user's domains count as one job, since any of them may be given another's address.
pub fn invent(settings: &Settings) -> (Job, LocalRankLock) {
    let user = rustix::process::getuid().as_raw();
    let has_networks = settings.transports.candidates(true) != [Kind::Shm];
    let (local_rank, local_rank_lock) = has_networks
        .then(|| lock_local_rank(user))
        .flatten()
        .unzip();
    let local_rank = local_rank.unwrap_or(0);
    let local_ranks = (local_rank + 1).next_multiple_of(LOCAL_RANKS_STEP);
    let mut key = *b"tagmq-domain\0\0\0\0";
    key[12..].copy_from_slice(&user.to_be_bytes());
    let job = Job {
        key,
        ranks: local_ranks,
        local_rank,
        local_ranks,
        is_oversubscribed: false,
        spans_hosts: true,
    };
    (job, local_rank_lock)
}

/// The lowest rank that no other domain of this user has. Adapters are shared out by it.
fn lock_local_rank(user: u32) -> Option<(u32, UnixDatagram)> {
    for rank in 0..MOST_LOCAL_RANKS {
        let name = SocketAddr::from_abstract_name(format!("tagmq-seat-{user}-{rank}")).ok()?;
        match UnixDatagram::bind_addr(&name) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            bound => return Some((rank, bound.ok()?)),
        }
    }
    None
}

//! What comes from the launcher: the job's shape and key, and each process's address.
//!
//! Each rank must know at the start who every other is, where, and whether it has our collectives.
//! To spare it a fetch for each, the first rank of a host lists those there that are like itself.

use std::env;
use std::ffi::CString;
use std::sync::atomic::{AtomicU32, Ordering};

use serde::{Deserialize, Serialize};

use super::abi::{ProcessName, abi};
use super::objects::process;
use crate::transport::WorkerId;
use crate::worker::{Job, WorkerAddress};

/// How often MPI has started in this process. With sessions it can start again, which the
/// processes of one job do together.
static STARTS: AtomicU32 = AtomicU32::new(0);

/// What a process publishes.
pub struct Card {
    pub address: WorkerAddress,
    pub extras: Extras,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Extras {
    /// Whether it has our `coll` component.
    pub has_coll: bool,
    /// The ranks on its host whose cards are like its own. Only the first rank there has any.
    pub roster: Vec<(u32, WorkerId)>,
}

pub fn job() -> Job {
    let (ranks, (local_rank, local_ranks)) = (process::world_size(), (abi().local_ranks)());
    // Our own affinity would not do, as ranks are often bound.
    // SAFETY: it has no conditions.
    let cores = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) };
    Job {
        key: job_key(ProcessName::ours().job),
        ranks,
        local_rank,
        local_ranks,
        is_oversubscribed: u32::try_from(cores).is_ok_and(|cores| local_ranks > cores),
        spans_hosts: local_ranks < ranks || has_distant_parent() || has_name_server(),
    }
}

/// Two jobs that meet through one may be on two hosts, and one of them needs a network open for the
/// other to call. `mpirun --ompi-server` sets this.
fn has_name_server() -> bool {
    env::var_os("OMPI_MCA_pmix_server_uri").is_some_and(|uri| !uri.is_empty())
}

/// A spawned job may fit on one host while its parent is on another, or has peers there.
fn has_distant_parent() -> bool {
    env::var("OMPI_PARENT_PORT").is_ok_and(|port| {
        let address = (abi().fetch_from_parent)(&port, &key(1));
        let address = address.and_then(|bytes| decode(&bytes).ok());
        !address.is_some_and(|Card { address, .. }| {
            address.networks.is_empty() && address.is_on_this_host()
        })
    })
}

/// The launcher's key, or else one that every rank can make from the job's number.
fn job_key(job: u32) -> [u8; 16] {
    let given = (abi().credential)(job);
    let given = given.or_else(|| env::var("OMPI_MCA_orte_precondition_transports").ok());
    let parsed = given.and_then(|text| u128::from_str_radix(&text.replace('-', ""), 16).ok());
    // The high half of the number is common to a job and those that it spawns.
    let made = u128::from(job >> 16) << 64
        | u128::from(rustix::process::getuid().as_raw()) << 32
        | 0x7461_676D;
    parsed.unwrap_or(made).to_be_bytes()
}

/// Returns whether the launcher took the address. Call it once for each start, and late in that:
/// if the address `may_be_fetched_later`, it waits until the host's other ranks have published.
pub fn publish(address: &WorkerAddress, has_coll: bool, may_be_fetched_later: bool) -> bool {
    let start = STARTS.fetch_add(1, Ordering::Relaxed) + 1;
    // Only PMIx answers before the fence, and only for a key's first value.
    let has_roster = may_be_fetched_later && start == 1 && env::var_os("PMIX_RANK").is_some();
    let roster = has_roster.then(|| roster(address, has_coll)).flatten();
    let address = encode(
        address,
        &Extras {
            has_coll,
            roster: roster.unwrap_or_default(),
        },
    );
    (abi().publish)(&key(1), &address) && (start == 1 || (abi().publish)(&key(start), &address))
}

/// Whoever is left out is simply fetched at the start.
fn roster(ours: &WorkerAddress, has_coll: bool) -> Option<Vec<(u32, WorkerId)>> {
    let (us, (local_rank, local_ranks)) = (ProcessName::ours(), (abi().local_ranks)());
    if local_rank != 0 || local_ranks == 1 || local_ranks == process::world_size() {
        return None;
    }
    let list = (abi().local_peers)(us.job)?;
    let ranks = list.split(',').filter_map(|rank| rank.parse().ok());
    let entry = |rank| {
        let card = fetch(ProcessName { rank, ..us }).ok()?;
        let is_alike = card.extras.has_coll == has_coll && card.address.is_like(ours);
        is_alike.then_some((rank, card.address.worker))
    };
    Some(
        ranks
            .filter(|&rank| rank != us.rank)
            .filter_map(entry)
            .collect(),
    )
}

/// What a process has published, or why there is nothing. It may block, and any thread may call it.
pub fn fetch(process: ProcessName) -> Result<Card, String> {
    // The launcher may answer with a value that has since been replaced, so each start has a key
    // of its own. Another job's count is unknown, and the first key is the best we have.
    let start = match process.job == ProcessName::ours().job {
        true => STARTS.load(Ordering::Relaxed),
        false => 1,
    };
    let published = (abi().fetch)(process, &key(start)).ok_or(
        "it has published no address, so it is not running tagmq; start every part \
         of the job with `tagmq run`, and check that its host can read the plugin",
    )?;
    decode(&published)
}

/// The address comes first, so that any build can read its version.
fn encode(address: &WorkerAddress, extras: &Extras) -> Vec<u8> {
    let address = address.encode();
    let len = (address.len() as u32).to_le_bytes();
    let extras = postcard::to_stdvec(extras).expect("a vector has room");
    [&address[..], &extras, &len].concat()
}

fn decode(published: &[u8]) -> Result<Card, String> {
    let parts = published.split_last_chunk().and_then(|(both, &len)| {
        let (address, extras) = both.split_at_checked(u32::from_le_bytes(len) as usize)?;
        Some((address, postcard::from_bytes(extras).ok()?))
    });
    let (address, extras) = parts.unwrap_or((published, Extras::default()));
    let address = WorkerAddress::decode(address).map_err(|error| error.to_string())?;
    Ok(Card { address, extras })
}

/// Without a version in it, so that unlike builds meet and can say what is wrong.
fn key(start: u32) -> CString {
    CString::new(format!("mtl.tagmq.{start}")).expect("it has no zero byte")
}

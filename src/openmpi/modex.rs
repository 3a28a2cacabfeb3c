//! What comes from the launcher: the job's shape and key, and each process's address.

use std::env;
use std::ffi::CString;
use std::sync::atomic::{AtomicU32, Ordering};

use super::abi::{ProcessName, abi};
use super::objects::process;
use crate::worker::{Job, WorkerAddress};

/// How often MPI has started in this process. With sessions it can start again, which the
/// processes of one job do together.
static STARTS: AtomicU32 = AtomicU32::new(0);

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
        let address = address.and_then(|bytes| decode(bytes).ok());
        !address
            .is_some_and(|(address, _)| address.networks.is_empty() && address.is_on_this_host())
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

/// Returns whether the launcher took the address. Call it once for each start.
pub fn publish(address: &WorkerAddress, has_coll: bool) -> bool {
    let (start, mut address) = (STARTS.fetch_add(1, Ordering::Relaxed) + 1, address.encode());
    address.push(has_coll.into());
    (abi().publish)(&key(1), &address) && (start == 1 || (abi().publish)(&key(start), &address))
}

/// The address that a process has published and whether it has our `coll` component, or why there
/// is none. It may block.
pub fn fetch(process: ProcessName) -> Result<(WorkerAddress, bool), String> {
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
    decode(published)
}

fn decode(mut published: Vec<u8>) -> Result<(WorkerAddress, bool), String> {
    let has_coll = published.pop() == Some(1);
    let address = WorkerAddress::decode(&published).map_err(|error| error.to_string())?;
    Ok((address, has_coll))
}

/// Without a version in it, so that unlike builds meet and can say what is wrong.
fn key(start: u32) -> CString {
    CString::new(format!("mtl.tagmq.{start}")).expect("it has no zero byte")
}

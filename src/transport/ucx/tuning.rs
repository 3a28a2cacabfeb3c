//! The settings that tagmq gives UCX where the user has given none.

use std::time::Duration;

use crate::sys::Variables;
use crate::transport::Fault;

/// Less locked memory than this for each RDMA interface cannot hold even short queues. UCX would
/// then loop for ever as it opens them.
const LEAST_LOCKED: usize = 4 << 20;
/// With less than this for each, UCX's usual queues would leave too little for users' buffers.
const AMPLE_LOCKED: usize = 128 << 20;

/// The most that users' buffers may pin, out of `ulimit -l`. UCX needs the rest for its own pools,
/// and cannot do without them.
pub fn registration_budget(locked_memory: usize) -> usize {
    locked_memory / 4
}

/// What UCX reads as it makes a context.
pub fn for_context(has_rdma: bool, locked_memory: Option<usize>) -> Variables {
    let variables = Variables::default()
        // UCX's shared memory cannot report a dead peer, and would need room in /dev/shm.
        .unless_set("UCX_TLS", "^sm,self")
        // Records are copied. Over RDMA, zero copy would register their buffers and wait for the
        // peer's acknowledgement. Over TCP, UCX 1.13 aborts if the connection breaks meanwhile.
        .unless_set("UCX_ZCOPY_THRESH", "inf");
    match (has_rdma, locked_memory.map(registration_budget)) {
        (true, Some(budget)) => variables.unless_set("UCX_RCACHE_MAX_SIZE", budget),
        (true, None) => variables,
        // A second interface is more often a container bridge than a second way to the peer.
        (false, _) => variables
            .unless_set("UCX_MAX_RNDV_RAILS", 1)
            .unless_set("UCX_MAX_EAGER_RAILS", 1),
    }
}

/// What UCX reads as it opens its interfaces, of which `rdma` are on adapters. It warns of any
/// variable that none of them reads.
pub fn for_worker(
    has_tcp: bool,
    rdma: usize,
    locked_memory: Option<usize>,
    connect_timeout: Duration,
) -> Result<Variables, Fault> {
    let mut variables = Variables::default();
    if has_tcp {
        variables = variables
            // Otherwise connecting to a silent host blocks for two minutes.
            .unless_set("UCX_TCP_CONN_NB", "y")
            .unless_set("UCX_TCP_SYN_CNT", syn_retries(connect_timeout))
            // In UCX 1.13, setting the retries overwrites this field, which is read after them.
            .unless_set("UCX_TCP_TX_MAX_BUFS", -1)
            .unless_set("UCX_TCP_TX_SEG_SIZE", "64k");
    }
    if rdma == 0 {
        return Ok(variables);
    }
    // UD is acknowledged in software, so after 30 s it would take a stopped peer for dead. The
    // liveness probe finds the dead instead. This is a year, as UCX has no word for never.
    let variables = variables.unless_set("UCX_UD_TIMEOUT", "525600m");
    match locked_memory {
        Some(limit) if limit / rdma < LEAST_LOCKED => Err(Fault::new(
            format!(
                "ulimit -l is {} KiB, and UCX needs to lock at least {} KiB for RDMA",
                limit >> 10,
                (rdma * LEAST_LOCKED) >> 10
            ),
            RAISE_LOCKED,
        )),
        Some(limit) if limit / rdma < AMPLE_LOCKED => Ok(variables
            .unless_set("UCX_IB_RX_QUEUE_LEN", 128)
            .unless_set("UCX_IB_RX_BUFS_GROW", 64)
            .unless_set("UCX_IB_TX_BUFS_GROW", 32)),
        _ => Ok(variables),
    }
}

pub const RAISE_LOCKED: &str =
    "set ulimit -l to unlimited on every host, also for the daemon that starts the ranks";

/// The most retries after which the kernel gives up connecting within `timeout`.
///
/// Only the kernel can keep this deadline. It hears from the host of a busy or stopped peer,
/// whereas UCX hears nothing until the peer polls.
fn syn_retries(timeout: Duration) -> u32 {
    // Up to five waits of a second come first, then waits that double, up to two minutes.
    let seconds = |retries: u32| (1..=retries).map(|n| 120.min(1 << n.min(7))).sum::<u64>() + 5;
    let in_time = (1..=127).take_while(|&retries| seconds(retries) <= timeout.as_secs());
    in_time.last().unwrap_or(1)
}

#[cfg(test)]
mod tests {
    use rstest::rstest;

    use super::*;

    #[rstest]
    #[case(0, 1)]
    #[case(11, 2)]
    #[case(30, 3)]
    #[case(35, 4)]
    #[case(10_000_000_000, 127)]
    fn the_kernel_gives_up_in_time(#[case] seconds: u64, #[case] retries: u32) {
        assert_eq!(syn_retries(Duration::from_secs(seconds)), retries);
    }

    #[test]
    fn only_rdma_needs_locked_memory() {
        let open = |rdma, limit| for_worker(true, rdma, limit, Duration::ZERO).err();
        assert_eq!(open(0, Some(0)), None);
        assert_eq!(open(2, Some(8 << 20)), None);
        let fault = open(5, Some(8 << 20)).unwrap();
        assert!(fault.cause.contains("ulimit -l is 8192 KiB"), "{fault}");
    }
}

//! How the two generations of the library differ, apart from their function names.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::time::Duration;

use super::files::Naming;
use crate::transport::Kind;

/// The facts about one of the two libraries.
#[derive(Debug)]
pub struct Generation {
    pub kind: Kind,
    pub hardware: &'static str,
    pub driver: &'static str,
    pub device_node: &'static CStr,
    /// With a unit's number, the adapter's folder.
    pub sysfs_prefix: &'static str,
    pub file: &'static str,
    pub package: &'static str,
    pub devices_variable: &'static str,
    /// The adapter's name in that variable.
    pub adapter_device: &'static str,
    pub no_affinity_variable: &'static str,
    /// Whether the library can be trusted with a second endpoint. PSM opens one, then aborts.
    pub counts_endpoints: bool,
    pub second_endpoint_remedy: &'static str,
    /// When closing gives up on a silent peer, whatever it is asked. PSM insists on a minute.
    pub longest_close: Option<Duration>,
    /// PSM's call frees the queue while closing still polls it, so a late message would crash.
    pub finalizes_queue: bool,
    /// Whether tags have 96 bits, or 64.
    pub has_long_tags: bool,
    /// What the user may set in place of our `SendPools`: descriptors, buffers and immediate bytes.
    pub pool_variables: [&'static str; 3],
    /// The bytes in one packet of the adapter, at the fabric's usual MTU. One slot of the shm
    /// device's queue holds as much of our packets.
    pub mtu: usize,
    /// The subnet that an endpoint's id names, or 0.
    pub subnet: fn(u64) -> u64,
    /// The user's thresholds for rendezvous.
    pub adapter_rendezvous_variable: &'static str,
    pub shm_rendezvous_variable: &'static str,
    /// Whether the shm device reads large messages out of their sender, or stages them.
    pub shm_reads_sender: bool,
    pub shm_naming: Naming,
}

pub const PSM2: Generation = Generation {
    kind: Kind::Psm2,
    hardware: "Omni-Path",
    driver: "hfi1",
    device_node: c"/dev/hfi1_0",
    sysfs_prefix: "/sys/class/infiniband/hfi1_",
    file: "libpsm2.so.2",
    package: "libpsm2-2",
    devices_variable: "PSM2_DEVICES",
    adapter_device: "hfi",
    no_affinity_variable: "HFI_NO_CPUAFFINITY",
    counts_endpoints: true,
    second_endpoint_remedy: "set PSM2_MULTI_EP=1 before the program starts, or share one domain",
    longest_close: Some(Duration::from_secs(2)),
    finalizes_queue: true,
    has_long_tags: true,
    pool_variables: [
        "PSM2_NUM_SEND_DESCRIPTORS",
        "PSM2_NUM_SEND_BUFFERS",
        "PSM2_SEND_IMMEDIATE_SIZE",
    ],
    mtu: 8192,
    // The lowest three bits give the id's layout, and only the second has a subnet.
    subnet: |id| if id & 7 == 2 { id >> 48 } else { 0 },
    adapter_rendezvous_variable: "PSM2_MQ_RNDV_HFI_THRESH",
    shm_rendezvous_variable: "PSM2_MQ_RNDV_SHM_THRESH",
    shm_reads_sender: true,
    shm_naming: Naming::PerEndpoint,
};

pub const PSM: Generation = Generation {
    kind: Kind::Psm,
    hardware: "True Scale",
    driver: "ib_qib",
    device_node: c"/dev/ipath",
    sysfs_prefix: "/sys/class/infiniband/qib",
    file: "libpsm_infinipath.so.1",
    package: "libpsm-infinipath1",
    devices_variable: "PSM_DEVICES",
    adapter_device: "ipath",
    no_affinity_variable: "IPATH_NO_CPUAFFINITY",
    counts_endpoints: false,
    second_endpoint_remedy: "share one domain, or give the others another transport",
    longest_close: None,
    finalizes_queue: false,
    has_long_tags: false,
    pool_variables: [
        "PSM_NUM_SEND_DESCRIPTORS",
        "PSM_NUM_SEND_BUFFERS",
        "PSM_SEND_IMMEDIATE_SIZE",
    ],
    mtu: 2048,
    subnet: |_| 0,
    adapter_rendezvous_variable: "PSM_MQ_RNDV_IPATH_THRESH",
    shm_rendezvous_variable: "PSM_MQ_RNDV_SHM_THRESH",
    shm_reads_sender: false,
    shm_naming: Naming::PerJob,
};

/// The library's own ways of reaching peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Devices {
    pub adapter: bool,
    pub shm: bool,
}

impl Generation {
    /// Asks as the libraries do, but at once: PSM would wait half a minute for the node to appear.
    pub fn has_adapter(&self) -> bool {
        let mut status = MaybeUninit::uninit();
        // SAFETY: the path is a C string, and the call only fills in `status`.
        unsafe { libc::stat(self.device_node.as_ptr(), status.as_mut_ptr()) == 0 }
    }

    /// The user's list, or the adapter alone. tagmq has its own shared memory, and the library's
    /// leaves files behind a killed rank and, in Debian's PSM, crashes on opening.
    pub fn device_list(&self) -> String {
        let chosen = std::env::var(self.devices_variable).ok();
        let chosen = chosen.filter(|list| !list.is_empty());
        chosen.unwrap_or_else(|| format!("self,{}", self.adapter_device))
    }

    pub fn devices(&self, list: &str) -> Devices {
        let list = list.to_ascii_lowercase();
        let has = |names: &[&str]| list.split(',').any(|name| names.contains(&name.trim()));
        Devices {
            adapter: has(&[self.adapter_device, "ips"]),
            shm: has(&["shm", "shmem", "amsh"]),
        }
    }
}

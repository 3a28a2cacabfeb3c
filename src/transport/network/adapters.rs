//! What sysfs says of this host's RDMA adapters.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::thread::{CpuSet, sched_getaffinity};

const VERBS_DEVICES: &str = "/sys/class/infiniband";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Adapters {
    /// None has an active port.
    None,
    /// Mellanox's, for which Open MPI too prefers UCX.
    Mellanox,
    Other,
}

impl Adapters {
    pub fn here() -> Self {
        let has_cray =
            entries("/sys/class/cxi".as_ref()).next().is_some() || Path::new("/dev/kgni0").exists();
        match has_cray {
            true => Self::Other,
            false => Self::under(VERBS_DEVICES.as_ref()),
        }
    }

    fn under(class: &Path) -> Self {
        let is_active = |port: PathBuf| read(&port.join("state")).ends_with(": ACTIVE");
        let has_active_port = |device: &PathBuf| entries(&device.join("ports")).any(is_active);
        let active = Vec::from_iter(entries(class).filter(has_active_port));
        let is_mellanox = |device: &PathBuf| read(&device.join("device/vendor")) == "0x15b3";
        match active.iter().any(is_mellanox) {
            true => Self::Mellanox,
            false if active.is_empty() => Self::None,
            false => Self::Other,
        }
    }
}

/// Whether this thread may run on the NUMA node of the PCI device with this address.
pub fn is_near(pci_address: &str) -> bool {
    let device = Path::new("/sys/bus/pci/devices").join(pci_address);
    let allowed = sched_getaffinity(None);
    allowed.is_ok_and(|allowed| lists_any(&read(&device.join("local_cpulist")), &allowed))
}

/// The PCI address of a verbs device, such as `mlx5_0`.
pub fn pci_address_of(device: &str) -> Option<String> {
    let link = fs::read_link(Path::new(VERBS_DEVICES).join(device).join("device")).ok()?;
    Some(link.file_name()?.to_str()?.into())
}

/// Whether a list such as `0-3,8` names any of `cpus`.
fn lists_any(list: &str, cpus: &CpuSet) -> bool {
    let range = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    let mut listed = list.split(',').filter_map(range).flatten();
    listed.any(|cpu| cpu < CpuSet::MAX_CPU && cpus.is_set(cpu))
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.map(|entry| entry.path())
}

fn read(file: &Path) -> String {
    fs::read_to_string(file).unwrap_or_default().trim().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_adapter_with_an_active_port_counts() {
        let class = tempfile::tempdir().unwrap();
        let add = |name: &str, vendor: &str, state: &str| {
            let device = class.path().join(name);
            for (file, text) in [("device/vendor", vendor), ("ports/1/state", state)] {
                fs::create_dir_all(device.join(file).parent().unwrap()).unwrap();
                fs::write(device.join(file), format!("{text}\n")).unwrap();
            }
            Adapters::under(class.path())
        };
        assert_eq!(add("mlx5_0", "0x15b3", "1: DOWN"), Adapters::None);
        assert_eq!(add("irdma0", "0x8086", "4: ACTIVE"), Adapters::Other);
        assert_eq!(add("mlx5_1", "0x15b3", "4: ACTIVE"), Adapters::Mellanox);
    }

    #[test]
    fn a_device_is_near_if_any_of_its_processors_is_allowed() {
        let mut allowed = CpuSet::new();
        allowed.set(9);
        for (list, expected) in [
            ("0-3,8-11", true),
            ("9", true),
            ("0-8,10", false),
            ("", false),
        ] {
            assert_eq!(lists_any(list, &allowed), expected, "{list}");
        }
    }
}

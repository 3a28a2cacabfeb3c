//! What a process publishes, and its form as bytes: a mark, a version, the fields in `postcard`'s
//! encoding, and a checksum.

use serde::{Deserialize, Serialize};

use super::place::Place;
use crate::transport::network::Priority;
use crate::transport::shm::{self, ShmAddress};
use crate::transport::{Kind, WorkerId};

const MARK: &[u8; 5] = b"tagmq";

/// The low byte covers the address and the records, and the high byte shared memory's layout.
const PROTOCOL: u16 = u16::from_le_bytes([4, shm::VERSION]);

/// All that a peer needs to reach a worker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WorkerAddress {
    pub worker: WorkerId,
    pub job_key: [u8; 16],
    pub place: Place,
    /// The eager credit that a new peer starts with.
    pub credit: u64,
    pub shm: Option<ShmAddress>,
    pub networks: Vec<NetworkAddress>,
    /// The networks that it has not tried, and will for a peer that nothing else reaches.
    pub spare: Vec<Kind>,
}

/// A worker's address on one network.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkAddress {
    pub kind: Kind,
    pub fabric: String,
    pub priority: Priority,
    pub address: Vec<u8>,
}

/// Why bytes are not an address that this build can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    #[error("its address is damaged, or is not tagmq's; pass the bytes on whole and unchanged")]
    Malformed,
    #[error(
        "it speaks version {0} of the protocol and we speak {PROTOCOL}; use the same tagmq everywhere"
    )]
    Version(u16),
}

impl WorkerAddress {
    pub fn encode(&self) -> Vec<u8> {
        Self::seal(&postcard::to_stdvec(self).expect("a vector has room, and every field a length"))
    }

    /// Puts the mark and the version before the fields, and the checksum after. Fabric libraries
    /// trust the addresses given to them, so damage must be caught before then.
    pub fn seal(fields: &[u8]) -> Vec<u8> {
        let mut bytes = [&MARK[..], &PROTOCOL.to_le_bytes(), fields].concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, AddressError> {
        let marked = bytes.strip_prefix(MARK).and_then(<[u8]>::split_first_chunk);
        let (&version, rest) = marked.ok_or(AddressError::Malformed)?;
        if u16::from_le_bytes(version) != PROTOCOL {
            return Err(AddressError::Version(u16::from_le_bytes(version)));
        }
        let (fields, &sum) = rest.split_last_chunk().ok_or(AddressError::Malformed)?;
        let is_whole = u32::from_le_bytes(sum) == crc32fast::hash(&bytes[..bytes.len() - 4]);
        match postcard::take_from_bytes::<Self>(fields) {
            Ok((address, [])) if is_whole && address.worker.0 != 0 => Ok(address),
            _ => Err(AddressError::Malformed),
        }
    }

    pub fn is_on_this_host(&self) -> bool {
        self.place == Place::here()
    }

    /// Whether the two differ in nothing that routes, credit and collectives go by.
    pub fn is_like(&self, other: &Self) -> bool {
        let name = |it: &NetworkAddress| (it.kind, it.fabric.clone(), it.priority);
        (self.job_key, &self.place, self.credit, &self.spare)
            == (other.job_key, &other.place, other.credit, &other.spare)
            && self.shm.is_some() == other.shm.is_some()
            && (self.networks.iter().map(name)).eq(other.networks.iter().map(name))
    }

    /// The transports that it offers, for a message.
    pub fn offers(&self) -> String {
        let networks = self.networks.iter().map(|network| network.fabric.as_str());
        let names: Vec<_> = self
            .shm
            .map(|_| "shm")
            .into_iter()
            .chain(networks)
            .collect();
        names.join(", ")
    }
}

#[cfg(test)]
pub mod tests {
    use fastrand::Rng;

    use super::*;

    const PRIORITIES: [Priority; 4] = [
        Priority::Datagrams,
        Priority::Sockets,
        Priority::Rdma,
        Priority::Native,
    ];

    /// Its fields have few values, so that two addresses often agree in some.
    pub fn any_address(rng: &mut Rng) -> WorkerAddress {
        let mut fabrics = [
            (Kind::Psm2, "psm2"),
            (Kind::Ofi, "ofi/net"),
            (Kind::Ofi, "ofi/verbs"),
            (Kind::Ucx, "ucx"),
        ];
        rng.shuffle(&mut fabrics);
        WorkerAddress {
            worker: WorkerId(rng.u64(1..)),
            job_key: rng.u128(..).to_le_bytes(),
            place: Place {
                host: ["a", "nœud"][rng.usize(..2)].into(),
                boot: ["", "x", "y"][rng.usize(..3)].into(),
                pid_namespace: rng.u64(..2),
                net_namespace: rng.u64(..2),
            },
            credit: rng.u64(..),
            shm: (rng.u8(..4) > 0).then(|| ShmAddress {
                process: rng.u32(..),
                descriptor: rng.u32(..),
                mapped_at: rng.u64(..),
                staging_len: rng.u32(..),
            }),
            spare: Vec::from_iter([Kind::Ofi, Kind::Ucx].into_iter().filter(|_| rng.bool())),
            networks: Vec::from_iter(fabrics[..rng.usize(..=4)].iter().map(|&(kind, fabric)| {
                NetworkAddress {
                    kind,
                    fabric: fabric.into(),
                    priority: PRIORITIES[rng.usize(..4)],
                    address: vec![rng.u8(..); rng.usize(..20)],
                }
            })),
        }
    }

    fn addresses() -> impl Iterator<Item = WorkerAddress> {
        (0..30).map(|seed| any_address(&mut Rng::with_seed(seed)))
    }

    #[test]
    fn an_address_decodes_to_what_was_encoded() {
        addresses()
            .for_each(|address| assert_eq!(WorkerAddress::decode(&address.encode()), Ok(address)));
    }

    #[test]
    fn a_cut_or_a_changed_byte_is_refused() {
        for bytes in addresses().map(|address| address.encode()) {
            for at in 0..bytes.len() {
                let mut changed = bytes.clone();
                changed[at] ^= 1 << (at % 8);
                assert!(WorkerAddress::decode(&changed).is_err());
                assert_eq!(
                    WorkerAddress::decode(&bytes[..at]),
                    Err(AddressError::Malformed)
                );
            }
        }
    }

    #[test]
    fn a_length_is_checked_even_under_a_good_checksum() {
        for bytes in addresses().map(|address| address.encode()) {
            let resealed = WorkerAddress::seal(&bytes[MARK.len() + 2..bytes.len() - 5]);
            assert_eq!(
                WorkerAddress::decode(&resealed),
                Err(AddressError::Malformed)
            );
        }
    }

    #[test]
    fn another_version_is_named_whatever_follows() {
        let bytes = [&MARK[..], &(PROTOCOL + 1).to_le_bytes(), b"?"].concat();
        assert_eq!(
            WorkerAddress::decode(&bytes),
            Err(AddressError::Version(PROTOCOL + 1))
        );
    }
}

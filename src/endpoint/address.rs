//! What a process publishes, and its form as bytes: a mark, a version, the fields in order with
//! integers little-endian and strings after their length, and a checksum.

use super::place::Place;
use crate::transport::WorkerId;
use crate::transport::network::Priority;
use crate::transport::shm::ShmAddress;

const MARK: &[u8; 5] = b"tagmq";

/// Covers the address, the records and the layout of shared memory.
const PROTOCOL: u16 = 1;

const PRIORITIES: [Priority; 4] = [
    Priority::Datagrams,
    Priority::Sockets,
    Priority::Rdma,
    Priority::Native,
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WorkerAddress {
    pub worker: WorkerId,
    pub job_key: [u8; 16],
    pub place: Place,
    /// The eager credit that a new peer starts with.
    pub credit: u64,
    pub shm: Option<ShmAddress>,
    pub networks: Vec<NetworkAddress>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NetworkAddress {
    pub fabric: String,
    pub priority: Priority,
    pub address: Vec<u8>,
}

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
        let mut out = Writer(Vec::new());
        out.number(self.worker.0);
        out.0.extend(self.job_key);
        out.bytes(self.place.host.as_bytes());
        out.bytes(self.place.boot.as_bytes());
        out.number(self.place.pid_namespace);
        out.number(self.place.net_namespace);
        out.number(self.credit);
        out.0.push(self.shm.is_some().into());
        if let Some(shm) = self.shm {
            out.0.extend(shm.process.to_le_bytes());
            out.0.extend(shm.descriptor.to_le_bytes());
            out.number(shm.mapped_at);
            out.0.push(shm.has_helper.into());
        }
        for network in &self.networks {
            out.bytes(network.fabric.as_bytes());
            out.0.push(network.priority as u8);
            out.bytes(&network.address);
        }
        Self::seal(&out.0)
    }

    /// Puts the mark and the version before the fields, and the checksum after.
    pub fn seal(fields: &[u8]) -> Vec<u8> {
        let mut out = Writer([&MARK[..], &PROTOCOL.to_le_bytes(), fields].concat());
        out.number(checksum(&out.0));
        out.0
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, AddressError> {
        let mut start = Reader(bytes.strip_prefix(MARK).ok_or(AddressError::Malformed)?);
        match start.array().map(u16::from_le_bytes) {
            Some(PROTOCOL) => {}
            Some(version) => return Err(AddressError::Version(version)),
            None => return Err(AddressError::Malformed),
        }
        let (fields, sum) = start
            .0
            .split_last_chunk::<8>()
            .ok_or(AddressError::Malformed)?;
        let is_whole = u64::from_le_bytes(*sum) == checksum(&bytes[..bytes.len() - sum.len()]);
        is_whole
            .then(|| Self::read(Reader(fields)))
            .flatten()
            .ok_or(AddressError::Malformed)
    }

    fn read(mut from: Reader<'_>) -> Option<Self> {
        let mut address = Self {
            worker: WorkerId(from.number().filter(|&worker| worker != 0)?),
            job_key: from.array()?,
            place: Place {
                host: from.text()?,
                boot: from.text()?,
                pid_namespace: from.number()?,
                net_namespace: from.number()?,
            },
            credit: from.number()?,
            shm: None,
            networks: Vec::new(),
        };
        if from.flag()? {
            address.shm = Some(ShmAddress {
                process: u32::from_le_bytes(from.array()?),
                descriptor: u32::from_le_bytes(from.array()?),
                mapped_at: from.number()?,
                has_helper: from.flag()?,
            });
        }
        while !from.0.is_empty() {
            address.networks.push(NetworkAddress {
                fabric: from.text()?,
                priority: *PRIORITIES.get(usize::from(u8::from_le_bytes(from.array()?)))?,
                address: from.bytes()?.into(),
            });
        }
        Some(address)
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

/// FNV-1a. Libraries trust the addresses given to them, so damage must be caught before then.
fn checksum(bytes: &[u8]) -> u64 {
    let step = |sum: u64, byte: &u8| (sum ^ u64::from(*byte)).wrapping_mul(0x100_0000_01B3);
    bytes.iter().fold(0xCBF2_9CE4_8422_2325, step)
}

struct Writer(Vec<u8>);

impl Writer {
    fn number(&mut self, number: u64) {
        self.0.extend(number.to_le_bytes());
    }

    fn bytes(&mut self, bytes: &[u8]) {
        self.0.extend((bytes.len() as u32).to_le_bytes());
        self.0.extend(bytes);
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.0.split_off(..N)?.try_into().ok()
    }

    fn number(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }

    fn flag(&mut self) -> Option<bool> {
        self.array()
            .filter(|&[byte]| byte <= 1)
            .map(|[byte]| byte == 1)
    }

    fn bytes(&mut self) -> Option<&[u8]> {
        let len = u32::from_le_bytes(self.array()?);
        self.0.split_off(..len as usize)
    }

    fn text(&mut self) -> Option<String> {
        String::from_utf8(self.bytes()?.into()).ok()
    }
}

#[cfg(test)]
pub mod tests {
    use fastrand::Rng;

    use super::*;

    /// Its fields have few values, so that two addresses often agree in some.
    pub fn any_address(rng: &mut Rng) -> WorkerAddress {
        let mut fabrics = ["psm2", "ofi/net", "ofi/verbs", "ucx"];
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
                has_helper: rng.bool(),
            }),
            networks: Vec::from_iter(fabrics[..rng.usize(..=4)].iter().map(|&fabric| {
                NetworkAddress {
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
            let resealed = WorkerAddress::seal(&bytes[MARK.len() + 2..bytes.len() - 9]);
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

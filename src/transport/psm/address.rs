//! What a rank publishes so that peers can connect to it.

use crate::transport::{Fault, WorkerId};

/// Changes with this layout, with the envelopes' and with the rules of credit.
const VERSION: u64 = u64::from_le_bytes(*b"tq-psm-3");

/// One endpoint, as its peers need to know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The library's id for the endpoint.
    pub endpoint: u64,
    /// The credit that each peer on the shm device starts with.
    pub window: u32,
    /// The process, and where it keeps its worker id, for a local peer to try reading.
    pub process: u32,
    pub landmark: u64,
}

impl Address {
    pub fn encode(&self) -> Vec<u8> {
        let both = u64::from(self.window) << 32 | u64::from(self.process);
        let words = [VERSION, self.endpoint, both, self.landmark];
        words.into_iter().flat_map(u64::to_le_bytes).collect()
    }

    pub fn decode(bytes: &[u8]) -> Result<Self, Fault> {
        let (words, rest) = bytes.as_chunks();
        match Vec::from_iter(words.iter().copied().map(u64::from_le_bytes))[..] {
            [VERSION, endpoint, both, landmark] if rest.is_empty() => Ok(Self {
                endpoint,
                window: (both >> 32) as u32,
                process: both as u32,
                landmark,
            }),
            _ => Err(Fault::new(
                "its address is of another protocol version",
                "run the same version of tagmq on every host",
            )),
        }
    }

    /// Whether the kernel lets us read the local process at this address. PSM2's shm device
    /// assumes so, and aborts if it is wrong.
    pub fn is_readable(&self, worker: WorkerId) -> bool {
        let mut found = 0_u64;
        let span = |iov_base| libc::iovec {
            iov_base,
            iov_len: size_of::<u64>(),
        };
        let into = span((&raw mut found).cast());
        let from = span(std::ptr::without_provenance_mut(self.landmark as usize));
        // SAFETY: the call writes only to `found`, and the kernel checks the other side.
        unsafe { libc::process_vm_readv(self.process as libc::pid_t, &into, 1, &from, 1, 0) };
        found == worker.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const WORKER: WorkerId = WorkerId(77);
    const ADDRESS: Address = Address {
        endpoint: 0x1234_5678_9abc,
        window: 256,
        process: 4321,
        landmark: 0x7fff_0000_1000,
    };

    #[test]
    fn only_a_whole_address_of_this_version_is_accepted() {
        let mut bytes = ADDRESS.encode();
        assert_eq!(Address::decode(&bytes), Ok(ADDRESS));
        assert!(Address::decode(&[&bytes[..], &[0]].concat()).is_err());
        assert!((0..bytes.len()).all(|len| Address::decode(&bytes[..len]).is_err()));
        bytes[7] += 1;
        let fault = Address::decode(&bytes).unwrap_err();
        assert!(fault.cause.contains("protocol version"), "{fault}");
    }

    #[test]
    fn a_process_is_readable_only_if_its_worker_is_found_there() {
        let worker = std::hint::black_box(WORKER.0);
        let here = Address {
            process: std::process::id(),
            landmark: (&raw const worker).expose_provenance() as u64,
            ..ADDRESS
        };
        assert!(here.is_readable(WORKER));
        assert!(!here.is_readable(WorkerId(78)));
        assert!(
            !Address {
                landmark: 8,
                ..here
            }
            .is_readable(WORKER)
        );
    }
}

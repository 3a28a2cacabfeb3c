//! What a rank publishes so that peers can connect to it.

use crate::transport::{Fault, WorkerId};

/// Changes with this layout, with the envelopes' and with the rules of credit.
const VERSION: u64 = u64::from_le_bytes(*b"tq-psm-1");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address {
    /// The library's id for the endpoint.
    pub endpoint: u64,
    /// The credit that each peer starts with.
    pub window: u32,
    /// The process, and where it keeps its worker id, for a local peer to try reading.
    pub process: u32,
    pub landmark: u64,
}

impl Address {
    pub fn encode(&self, worker: WorkerId) -> Vec<u8> {
        let both = u64::from(self.window) << 32 | u64::from(self.process);
        let fields = [VERSION, self.endpoint, both, self.landmark];
        let words = fields.into_iter().chain([checksum(&fields, worker)]);
        words.flat_map(u64::to_le_bytes).collect()
    }

    /// The libraries abort on an id that makes no sense, so a damaged one must not reach them.
    pub fn decode(bytes: &[u8], worker: WorkerId) -> Result<Self, Fault> {
        let (words, rest) = bytes.as_chunks();
        let words: Vec<_> = words.iter().copied().map(u64::from_le_bytes).collect();
        match words[..] {
            [version, ..] if version != VERSION => Err(Fault::new(
                "its address is of another protocol version",
                "run the same version of tagmq on every host",
            )),
            [_, endpoint, both, landmark, sum]
                if rest.is_empty() && sum == checksum(&words[..4], worker) =>
            {
                Ok(Self {
                    endpoint,
                    window: (both >> 32) as u32,
                    process: both as u32,
                    landmark,
                })
            }
            _ => Err(Fault::new(
                "its address is damaged",
                "pass addresses on whole and unchanged",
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

/// Each step is invertible, so a change to any one word changes the sum.
fn checksum(words: &[u64], worker: WorkerId) -> u64 {
    let mix = |sum: u64, word: u64| (sum ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let step = |sum, &word| mix(sum, word).rotate_left(29);
    words.iter().fold(worker.0, step)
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
    fn only_the_whole_address_of_the_right_worker_is_accepted() {
        let bytes = ADDRESS.encode(WORKER);
        assert_eq!(Address::decode(&bytes, WORKER), Ok(ADDRESS));
        assert!(Address::decode(&bytes, WorkerId(78)).is_err());
        assert!(Address::decode(&[&bytes[..], &[0]].concat(), WORKER).is_err());
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 0x10;
            assert!(Address::decode(&changed, WORKER).is_err());
            assert!(Address::decode(&bytes[..at], WORKER).is_err());
        }
    }

    #[test]
    fn another_version_is_named_as_such() {
        let mut bytes = ADDRESS.encode(WORKER);
        bytes[7] += 1;
        let fault = Address::decode(&bytes, WORKER).unwrap_err();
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

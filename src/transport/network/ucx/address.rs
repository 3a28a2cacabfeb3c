//! A worker's address behind a checksum, since UCX parses one without knowing its length.

/// An address that arrived as it was made.
pub struct Address(Box<[u8]>);

impl Address {
    pub fn seal(raw: &[u8]) -> Vec<u8> {
        [&checksum(raw), raw].concat()
    }

    pub fn unseal(sealed: &[u8]) -> Option<Self> {
        let (sum, raw) = sealed.split_first_chunk()?;
        (*sum == checksum(raw) && !raw.is_empty()).then(|| Self(raw.into()))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

/// FNV-1a, which unlike the standard hasher is the same in every build.
fn checksum(bytes: &[u8]) -> [u8; 8] {
    let step = |sum: u64, &byte| (sum ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, step).to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cut_or_changed_bit_is_refused() {
        let raw = [0, 0, 7, 255, 0, 0];
        let sealed = Address::seal(&raw);
        assert_eq!(Address::unseal(&sealed).unwrap().bytes(), raw);
        for at in 0..sealed.len() {
            assert!(Address::unseal(&sealed[..at]).is_none());
            for bit in 0..8 {
                let mut changed = sealed.clone();
                changed[at] ^= 1 << bit;
                assert!(Address::unseal(&changed).is_none());
            }
        }
        assert!(Address::unseal(&Address::seal(&[])).is_none());
    }
}

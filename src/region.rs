//! A user's buffer, lent to a transport that moves it without our copying.

/// A span of this process's memory. The engine passes it on, and only transports look inside.
#[derive(Clone, Copy, Debug)]
pub struct Region {
    address: usize,
    len: usize,
}

impl Region {
    /// # Safety
    /// The span must stay valid, and in place, until the request that it belongs to completes.
    /// A receive's span must be writable, and nothing else may use it meanwhile.
    pub unsafe fn new(start: *const u8, len: usize) -> Self {
        Self {
            address: start.expose_provenance(),
            len,
        }
    }

    pub fn start(self) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address)
    }

    pub fn address(self) -> u64 {
        self.address as u64
    }

    pub fn size(self) -> usize {
        self.len
    }

    /// At most `len` bytes from `offset` on.
    pub fn part(self, offset: usize, len: usize) -> Self {
        let offset = offset.min(self.len);
        Self {
            address: self.address + offset,
            len: len.min(self.len - offset),
        }
    }
}

/// `copy_from_slice`, without a call for the few bytes that most messages have.
#[inline(always)]
pub fn copy(into: &mut [u8], from: &[u8]) {
    #[inline(always)]
    fn both_ends<const N: usize>(into: &mut [u8], from: &[u8]) {
        let tail = from.len() - N;
        into[..N].copy_from_slice(&from[..N]);
        into[tail..].copy_from_slice(&from[tail..]);
    }
    assert!(into.len() == from.len());
    match from.len() {
        8..=16 => both_ends::<8>(into, from),
        4..=7 => both_ends::<4>(into, from),
        0 => {}
        17..=32 => both_ends::<16>(into, from),
        _ => into.copy_from_slice(from),
    }
}

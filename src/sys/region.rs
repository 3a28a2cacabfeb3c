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

    /// Copies a send's bytes into `into`, which is as long.
    pub(crate) fn copy_to(self, into: &mut [u8]) {
        assert_eq!(into.len(), self.len);
        // SAFETY: the span is valid while its request lasts, and `into` is borrowed apart from it.
        unsafe { std::ptr::copy_nonoverlapping(self.start(), into.as_mut_ptr(), self.len) };
    }

    /// Fills a receive's span from `from`, which is as long.
    pub(crate) fn copy_from(self, from: &[u8]) {
        assert_eq!(from.len(), self.len);
        // SAFETY: a receive's span is writable while its request lasts, and nothing else uses it.
        unsafe { std::ptr::copy_nonoverlapping(from.as_ptr(), self.start(), self.len) };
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

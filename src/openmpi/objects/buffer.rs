//! A user's buffer: as a call names it, and as a span of bytes where it is one.

use std::ffi::c_void;
use std::{ptr, slice};

use super::memory::Memory;
use crate::openmpi::abi::ffi::{self, opal_datatype_t};
use crate::sys::copy::copy;
use crate::sys::region::Region;

/// This names some instances of a datatype, in any memory.
#[derive(Clone, Copy)]
pub struct Data {
    /// An integer, as with `MPI_BOTTOM` it is 0 and the datatype holds the addresses.
    pub(super) base: usize,
    pub(super) count: usize,
    datatype: *const opal_datatype_t,
}

/// A span names bytes that lie side by side in the host's memory.
#[derive(Clone, Copy)]
pub struct Span {
    start: *mut u8,
    pub len: usize,
}

impl Data {
    /// # Safety
    /// The datatype must be committed. It and the memory must stay valid, and the program leave the
    /// memory alone, while the result or anything made from it is used. Unless the memory is the
    /// caller's to write, nothing may be unpacked into it, nor its span be filled.
    #[inline(always)]
    pub unsafe fn new(
        base: *const c_void,
        count: usize,
        datatype: *const ffi::ompi_datatype_t,
    ) -> Self {
        Self {
            base: base.expose_provenance(),
            count,
            datatype: datatype.cast(),
        }
    }

    pub fn base(self) -> usize {
        self.base
    }

    pub fn count(self) -> usize {
        self.count
    }

    /// For counting references, and for its description.
    #[inline(always)]
    pub fn datatype(self) -> *mut opal_datatype_t {
        self.datatype.cast_mut()
    }

    /// The packed length, the lowest address, and whether the bytes lie side by side.
    #[inline(always)]
    fn shape(self) -> (usize, *mut u8, bool) {
        // SAFETY: the datatype is valid, and these fields do not change once it is committed.
        let (size, lower_bound, flags) = unsafe {
            let datatype = self.datatype;
            (
                (*datatype).size,
                (*datatype).true_lb,
                u32::from((*datatype).flags),
            )
        };
        let has_no_gaps = flags & ffi::OPAL_DATATYPE_FLAG_NO_GAPS != 0
            || self.count == 1 && flags & ffi::OPAL_DATATYPE_FLAG_CONTIGUOUS != 0;
        let start = ptr::with_exposed_provenance_mut(self.base.wrapping_add_signed(lower_bound));
        (size * self.count, start, has_no_gaps)
    }

    /// In bytes, once packed.
    #[inline(always)]
    pub fn len(self) -> usize {
        self.shape().0
    }

    /// With a GPU in use this asks its driver.
    pub fn memory(self) -> Memory {
        match self.shape() {
            (0, ..) => Memory::Host,
            (_, start, _) => Memory::at(start),
        }
    }

    /// `None` if the data is scattered, or its memory is not plainly the host's.
    #[inline(always)]
    pub fn span(self) -> Option<Span> {
        match self.shape() {
            (0, ..) => Some(Span::EMPTY),
            (len, start, true) if Memory::at(start) == Memory::Host => Some(Span { start, len }),
            _ => None,
        }
    }
}

impl Span {
    pub const EMPTY: Self = Self {
        start: ptr::dangling_mut(),
        len: 0,
    };

    /// # Safety
    /// The bytes must stay valid, and be used by nothing else, while the result or a slice from it
    /// is used. Unless they are the caller's to write, the span must not be filled.
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        Self { start, len }
    }

    pub fn start(self) -> *mut u8 {
        self.start
    }

    #[inline(always)]
    pub fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: the span's maker promised that they stay valid and unchanged.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }

    #[inline(always)]
    pub fn write(self, offset: usize, bytes: &[u8]) {
        self.fill(
            #[inline(always)]
            |room| copy(&mut room[offset..][..bytes.len()], bytes),
        );
    }

    /// Lends the bytes for one write.
    #[inline(always)]
    pub fn fill<T>(self, write: impl FnOnce(&mut [u8]) -> T) -> T {
        // SAFETY: its maker promised that only a writable span is filled, that it stays valid, and
        // that nothing else uses it.
        write(unsafe { slice::from_raw_parts_mut(self.start, self.len) })
    }

    #[inline(always)]
    pub fn region(self) -> Region {
        // SAFETY: the span's maker promised that it stays valid and that nothing else uses it.
        unsafe { Region::new(self.start, self.len) }
    }
}

//! A user's buffer, as Open MPI's convertor describes it.

use std::ffi::c_void;
use std::{ptr, slice};

use super::datatype;
use super::ffi::{self, opal_convertor_t, opal_datatype_t};
use crate::copy::copy;
use crate::region::Region;

#[derive(Clone, Copy)]
pub struct Buffer {
    start: *mut u8,
    pub len: usize,
    /// Null if the bytes lie side by side from `start`.
    scattered: *mut opal_convertor_t,
}

impl Buffer {
    /// # Safety
    /// The convertor and its memory must stay valid for as long as the result is used.
    #[inline(always)]
    pub unsafe fn to_send(convertor: *mut opal_convertor_t) -> Self {
        // SAFETY: the caller vouches for it.
        let described = unsafe { &*convertor };
        // Up to Open MPI 4.1.5, most contiguous sends get a half-built convertor. It lacks this
        // flag, and its base already includes the type's lower bound.
        if described.flags & ffi::CONVERTOR_SEND == 0 && described.local_size != 0 {
            return Self {
                start: described.pBaseBuf,
                len: described.local_size,
                scattered: ptr::null_mut(),
            };
        }
        // SAFETY: the caller's promise is the same.
        unsafe { Self::whole(convertor) }
    }

    /// # Safety
    /// As for `to_send`, and the convertor must be fully prepared, as every receive's is.
    #[inline(always)]
    pub unsafe fn whole(convertor: *mut opal_convertor_t) -> Self {
        // SAFETY: the caller vouches for it.
        let described = unsafe { &*convertor };
        let (len, flags) = (described.local_size, described.flags);
        let is_contiguous = is_native(flags) && has_no_gaps(flags, described.count);
        if len == 0 || !is_contiguous {
            let scattered = if len == 0 { ptr::null_mut() } else { convertor };
            return Self {
                start: ptr::dangling_mut(),
                len,
                scattered,
            };
        }
        // SAFETY: a prepared convertor that has data has a datatype.
        let lower_bound = unsafe { (*described.pDesc).true_lb };
        // Added as integers: with MPI_BOTTOM the base is null, and the bound is the address.
        let address = described
            .pBaseBuf
            .expose_provenance()
            .wrapping_add_signed(lower_bound);
        Self {
            start: ptr::with_exposed_provenance_mut(address),
            len,
            scattered: ptr::null_mut(),
        }
    }

    /// `None` if the elements are scattered.
    ///
    /// # Safety
    /// The memory must stay valid for as long as the result is used.
    #[inline(always)]
    pub unsafe fn contiguous(
        base: *const c_void,
        count: usize,
        datatype: &opal_datatype_t,
    ) -> Option<Self> {
        let len = datatype.size * count;
        let address = base
            .expose_provenance()
            .wrapping_add_signed(datatype.true_lb);
        let start = if len == 0 {
            ptr::dangling_mut()
        } else {
            ptr::with_exposed_provenance_mut(address)
        };
        has_no_gaps(datatype.flags.into(), count).then_some(Self {
            start,
            len,
            scattered: ptr::null_mut(),
        })
    }

    #[inline(always)]
    pub fn bytes(&self) -> Option<&[u8]> {
        // SAFETY: the program leaves the buffer alone until the request is over.
        self.scattered
            .is_null()
            .then(|| unsafe { slice::from_raw_parts(self.start, self.len) })
    }

    #[inline]
    pub fn region(&self) -> Option<Region> {
        // SAFETY: as above.
        self.scattered
            .is_null()
            .then(|| unsafe { Region::new(self.start, self.len) })
    }

    #[inline(always)]
    pub fn read(&mut self, offset: usize, into: &mut [u8]) -> usize {
        match self.bytes() {
            Some(bytes) => {
                copy(into, &bytes[offset..][..into.len()]);
                into.len()
            }
            None => pack(self.scattered, offset, into),
        }
    }

    #[inline(always)]
    pub fn write(&mut self, offset: usize, bytes: &[u8], copy: impl FnOnce(&mut [u8], &[u8])) {
        if self.scattered.is_null() {
            // SAFETY: the program leaves the buffer alone until the request is over.
            let room = unsafe { slice::from_raw_parts_mut(self.start, self.len) };
            copy(&mut room[offset..][..bytes.len()], bytes);
        } else if !bytes.is_empty() {
            unpack(self.scattered, offset, bytes);
        }
    }
}

/// A datatype and its convertors share these flags.
#[inline(always)]
fn has_no_gaps(flags: u32, count: usize) -> bool {
    flags & ffi::OPAL_DATATYPE_FLAG_NO_GAPS != 0
        || count == 1 && flags & ffi::OPAL_DATATYPE_FLAG_CONTIGUOUS != 0
}

#[inline(always)]
fn is_native(flags: u32) -> bool {
    flags & (ffi::CONVERTOR_HOMOGENEOUS | ON_DEVICE) == ffi::CONVERTOR_HOMOGENEOUS
}

/// Only the convertor can reach a device's memory.
#[cfg(ompi5)]
const ON_DEVICE: u32 = ffi::CONVERTOR_ACCELERATOR | ffi::CONVERTOR_ACCELERATOR_UNIFIED;
#[cfg(not(ompi5))]
const ON_DEVICE: u32 = ffi::CONVERTOR_CUDA | ffi::CONVERTOR_CUDA_UNIFIED;

#[inline(never)]
fn pack(convertor: *mut opal_convertor_t, offset: usize, into: &mut [u8]) -> usize {
    // SAFETY: only a valid and fully prepared convertor is kept as scattered, and it is ours.
    unsafe {
        if !is_native((*convertor).flags) {
            return convert(
                convertor,
                ffi::opal_convertor_pack,
                into.as_mut_ptr(),
                into.len(),
            );
        }
        datatype::pack(&mut *convertor, offset, into);
    }
    into.len()
}

#[inline(never)]
fn unpack(convertor: *mut opal_convertor_t, offset: usize, bytes: &[u8]) {
    // The convertor only reads this: it patches a split element in the user's memory.
    let packed = bytes.as_ptr().cast_mut();
    // SAFETY: as above.
    unsafe {
        match is_native((*convertor).flags) {
            true => datatype::unpack(&mut *convertor, offset, bytes),
            false => _ = convert(convertor, ffi::opal_convertor_unpack, packed, bytes.len()),
        }
    }
}

type Conversion =
    unsafe extern "C" fn(*mut opal_convertor_t, *mut ffi::iovec, *mut u32, *mut usize) -> i32;

/// Carries on from where the convertor stopped, and returns how many packed bytes it moved.
fn convert(
    convertor: *mut opal_convertor_t,
    conversion: Conversion,
    packed: *mut u8,
    len: usize,
) -> usize {
    let mut vector = ffi::iovec {
        iov_base: packed.cast(),
        iov_len: len,
    };
    let (mut vectors, mut moved) = (1, len);
    // SAFETY: the convertor is valid by its buffer's constructor, and the vector is a live slice.
    let result = unsafe { conversion(convertor, &mut vector, &mut vectors, &mut moved) };
    assert!(result >= 0, "Open MPI could not convert a datatype");
    moved
}

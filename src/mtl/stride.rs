//! Copies evenly spaced blocks without Open MPI's convertor, whose loop serves every datatype and
//! is slower. Vectors, resized types and the faces of a 3-D array all have this shape.

use std::{ptr, slice};

use super::ffi::{self, dt_elem_desc, opal_convertor_t};
use crate::copy::blocks::{Spaced, copy_blocks};

/// Instances of a datatype, each made of rows, each made of blocks. Steps are in bytes.
#[derive(Clone, Copy)]
pub struct Stride {
    first: usize,
    block: usize,
    blocks: usize,
    block_step: isize,
    rows: usize,
    row_step: isize,
    instance_step: isize,
}

impl Stride {
    /// `None` if the datatype has any other shape.
    ///
    /// # Safety
    /// The convertor must be fully prepared, for data in this process's own memory and format.
    #[inline]
    pub unsafe fn of(convertor: &opal_convertor_t) -> Option<Self> {
        // SAFETY: a prepared convertor has a committed datatype, whose description is that long.
        let (datatype, description) = unsafe {
            let datatype = &*convertor.pDesc;
            let optimized = &datatype.opt_desc;
            let start = ptr::NonNull::new(optimized.desc)?.as_ptr();
            (datatype, slice::from_raw_parts(start, optimized.used))
        };
        // SAFETY: every member of the union is plain numbers, and begins with the same `common`.
        let (element, rows, row_step) = unsafe {
            let is_data = |entry: &dt_elem_desc| {
                u32::from(entry.elem.common.flags) & ffi::OPAL_DATATYPE_FLAG_DATA != 0
                    && u32::from(entry.elem.common.type_) > ffi::OPAL_DATATYPE_UB
            };
            match description {
                [only] if is_data(only) => (only.elem, 1, 0),
                [outer, inner, _]
                    if u32::from(outer.elem.common.type_) == ffi::OPAL_DATATYPE_LOOP
                        && is_data(inner) =>
                {
                    (inner.elem, outer.loop_.loops as usize, outer.loop_.extent)
                }
                _ => return None,
            }
        };
        let base = convertor.pBaseBuf.expose_provenance();
        let blocks = element.count as usize;
        let mut stride = Self {
            first: base.wrapping_add_signed(element.disp),
            block: datatype.size.checked_div(rows * blocks)?,
            blocks,
            block_step: element.extent,
            rows,
            row_step,
            instance_step: datatype.ub - datatype.lb,
        };
        if rows * blocks == 1 {
            (stride.blocks, stride.block_step) = (convertor.count, stride.instance_step);
        }
        Some(stride)
    }

    /// # Safety
    /// The packed data must have that many bytes from `offset`, and its memory be readable.
    pub unsafe fn pack(self, offset: usize, into: &mut [u8]) {
        let packed = into.as_mut_ptr();
        self.for_each_run(offset, packed, into.len(), |spread, packed, len, count| {
            // SAFETY: the caller vouches for one side, and the other lies within `into`.
            unsafe { copy_blocks(packed, spread, len, count) }
        });
    }

    /// # Safety
    /// As for `pack`, and the memory must be writable.
    pub unsafe fn unpack(self, offset: usize, from: &[u8]) {
        let packed = from.as_ptr().cast_mut();
        self.for_each_run(offset, packed, from.len(), |spread, packed, len, count| {
            // SAFETY: the caller vouches for one side, and the other, only read, lies in `from`.
            unsafe { copy_blocks(spread, packed, len, count) }
        });
    }

    /// A run is the whole blocks within one row, or a part of one block. `visit` gets where they
    /// lie spread out and packed, their length and their number.
    #[inline(always)]
    fn for_each_run(
        self,
        offset: usize,
        packed: *mut u8,
        len: usize,
        visit: impl Fn(Spaced, Spaced, usize, usize),
    ) {
        let mut at = 0;
        while at < len {
            let (number, skipped) = ((offset + at) / self.block, (offset + at) % self.block);
            let whole = (self.blocks - number % self.blocks).min((len - at) / self.block);
            let (each, count) = match skipped > 0 || whole == 0 {
                true => ((self.block - skipped).min(len - at), 1),
                false => (self.block, whole),
            };
            let spread = Spaced(
                self.address_of(number).wrapping_add(skipped),
                self.block_step,
            );
            visit(
                spread,
                Spaced(packed.wrapping_add(at), each as isize),
                each,
                count,
            );
            at += each * count;
        }
    }

    #[inline(always)]
    fn address_of(self, block: usize) -> *mut u8 {
        let row = block / self.blocks;
        let distance = (row / self.rows) as isize * self.instance_step
            + (row % self.rows) as isize * self.row_step
            + (block % self.blocks) as isize * self.block_step;
        ptr::with_exposed_provenance_mut(self.first.wrapping_add_signed(distance))
    }
}

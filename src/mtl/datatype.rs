//! Packs and unpacks scattered data by following Open MPI's description of its datatype.
//!
//! Open MPI's convertor is slower with small blocks. In 5.0.7 it also loses its place when a fragment
//! ends one block into a vector whose step is no multiple of its element.

use std::{ptr, slice};

use super::ffi::{self, dt_elem_desc, dt_stack_t, opal_convertor_t};
use crate::copy::blocks::{Spaced, copy_blocks};

/// # Safety
/// The convertor must be fully prepared, for data in this process's own memory and format, and
/// be given to nothing else meanwhile.
pub unsafe fn pack(convertor: &mut opal_convertor_t, offset: usize, into: &mut [u8]) {
    let fragment = Fragment::<true> {
        packed: into.as_mut_ptr(),
        left: into.len(),
    };
    // SAFETY: the caller's promise is the same.
    unsafe { walk(convertor, offset, fragment) }
}

/// # Safety
/// As for `pack`.
pub unsafe fn unpack(convertor: &mut opal_convertor_t, offset: usize, from: &[u8]) {
    let fragment = Fragment::<false> {
        packed: from.as_ptr().cast_mut(),
        left: from.len(),
    };
    // SAFETY: the caller's promise is the same.
    unsafe { walk(convertor, offset, fragment) }
}

/// What remains of a part of the packed data.
struct Fragment<const IS_PACKING: bool> {
    packed: *mut u8,
    left: usize,
}

/// Evenly spaced blocks in the user's memory.
#[derive(Clone, Copy)]
struct Blocks {
    first: usize,
    step: isize,
    len: usize,
    count: usize,
}

/// Each fragment but the first must follow on from the last. The place between them is kept in the
/// convertor's own stack: a frame for the instance, one for each open loop, and one for the entry.
unsafe fn walk<const IS_PACKING: bool>(
    convertor: &mut opal_convertor_t,
    offset: usize,
    mut fragment: Fragment<IS_PACKING>,
) {
    assert!(offset + fragment.left <= convertor.local_size);
    // SAFETY: a prepared convertor has a committed datatype.
    let datatype = unsafe { &*convertor.pDesc };
    let (base, extent) = (
        convertor.pBaseBuf.expose_provenance(),
        datatype.ub - datatype.lb,
    );
    if u32::from(datatype.flags) & ffi::OPAL_DATATYPE_FLAG_CONTIGUOUS != 0 {
        let instances = Blocks {
            first: base.wrapping_add_signed(datatype.true_lb),
            step: extent,
            len: datatype.size,
            count: convertor.count,
        };
        // SAFETY: the program vouches for its buffer.
        unsafe { fragment.copy(instances, offset) };
        return;
    }
    assert!(offset == 0 || offset == convertor.bConverted);
    convertor.bConverted = offset + fragment.left;
    let saved_depth = convertor.stack_pos as usize;
    // SAFETY: a prepared convertor has a description and a stack of these lengths.
    let (entries, stack) = unsafe {
        let description = &*convertor.use_desc;
        (
            slice::from_raw_parts(description.desc, description.used),
            slice::from_raw_parts_mut(convertor.pStack, convertor.stack_size as usize),
        )
    };
    let (mut depth, mut at, mut done) = (0, 0, 0);
    if offset == 0 {
        stack[0] = frame(0, 0, 0);
    } else {
        depth = saved_depth - 1;
        (at, done) = (stack[saved_depth].index as usize, stack[saved_depth].count);
    }
    while fragment.left > 0 {
        let origin = stack[depth].disp;
        // SAFETY: the entries are a committed description's.
        match entries.get(at).map(|entry| unsafe { decode(entry) }) {
            None => (stack[0].disp, at) = (origin + extent, 0),
            Some(Entry::Loop { count }) => {
                depth += 1;
                stack[depth] = frame(at, count, origin);
                at += 1;
            }
            Some(Entry::EndOfLoop) if stack[depth].count == 1 => (depth, at) = (depth - 1, at + 1),
            Some(Entry::EndOfLoop) => {
                let start = stack[depth].index as usize;
                // SAFETY: that entry opened this loop.
                let step = unsafe { entries[start].loop_.extent };
                stack[depth] = frame(start, stack[depth].count - 1, origin + step);
                at = start + 1;
            }
            Some(Entry::Data(mut blocks)) => {
                blocks.first = blocks.first.wrapping_add(base).wrapping_add_signed(origin);
                // SAFETY: the program vouches for its buffer.
                done = unsafe { fragment.copy(blocks, done) };
                if done == blocks.len * blocks.count {
                    (at, done) = (at + 1, 0);
                }
            }
        }
    }
    stack[depth + 1] = frame(at, done, 0);
    convertor.stack_pos = depth as u32 + 1;
}

enum Entry {
    Loop {
        count: usize,
    },
    EndOfLoop,
    /// Relative to the origin of the loop that it is in.
    Data(Blocks),
}

#[inline(always)]
unsafe fn decode(entry: &dt_elem_desc) -> Entry {
    // SAFETY: every member of the union is plain numbers, and begins with the same `common`. Open
    // MPI has a datatype for each basic type.
    unsafe {
        match u32::from(entry.elem.common.type_) {
            ffi::OPAL_DATATYPE_LOOP => Entry::Loop {
                count: entry.loop_.loops as usize,
            },
            ffi::OPAL_DATATYPE_END_LOOP => Entry::EndOfLoop,
            basic => Entry::Data(Blocks {
                first: entry.elem.disp as usize,
                step: entry.elem.extent,
                len: entry.elem.blocklen
                    * (*ffi::opal_datatype_basicDatatypes[basic as usize]).size,
                count: entry.elem.count as usize,
            }),
        }
    }
}

#[inline(always)]
fn frame(entry: usize, count: usize, origin: isize) -> dt_stack_t {
    dt_stack_t {
        index: entry as i32,
        type_: 0,
        padding: 0,
        count,
        disp: origin,
    }
}

impl<const IS_PACKING: bool> Fragment<IS_PACKING> {
    /// Copies as much of the blocks as the fragment allows, after the first `done` bytes. Returns how
    /// many are then done.
    ///
    /// # Safety
    /// The blocks must be the program's to send, or to receive into.
    #[inline(always)]
    unsafe fn copy(&mut self, blocks: Blocks, mut done: usize) -> usize {
        let total = blocks.len * blocks.count;
        if done == 0 && total <= self.left {
            // SAFETY: the caller vouches for them, and they fit.
            unsafe { self.copy_whole(blocks) };
            return total;
        }
        while done < total && self.left > 0 {
            let (number, skipped) = (done / blocks.len, done % blocks.len);
            let first = (blocks.first)
                .wrapping_add_signed(number as isize * blocks.step + skipped as isize);
            let (len, count) = match skipped > 0 || self.left < blocks.len {
                true => ((blocks.len - skipped).min(self.left), 1),
                false => (
                    blocks.len,
                    (blocks.count - number).min(self.left / blocks.len),
                ),
            };
            // SAFETY: these are a part of the blocks, and fit.
            unsafe {
                self.copy_whole(Blocks {
                    first,
                    len,
                    count,
                    ..blocks
                })
            };
            done += len * count;
        }
        done
    }

    #[inline(always)]
    unsafe fn copy_whole(&mut self, blocks: Blocks) {
        let spread = Spaced(ptr::with_exposed_provenance_mut(blocks.first), blocks.step);
        let packed = Spaced(self.packed, blocks.len as isize);
        let (into, from) = if IS_PACKING {
            (packed, spread)
        } else {
            (spread, packed)
        };
        // SAFETY: our caller vouches for both sides.
        unsafe {
            match blocks.count {
                // Structures are mostly made of these, and it spares them the loops.
                1 => copy_blocks(into, from, blocks.len, 1),
                count => copy_blocks(into, from, blocks.len, count),
            }
        }
        self.packed = self.packed.wrapping_add(blocks.len * blocks.count);
        self.left -= blocks.len * blocks.count;
    }
}

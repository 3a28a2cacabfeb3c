//! Packs and unpacks scattered data by following Open MPI's description of its datatype.
//!
//! Open MPI's convertor is slower with small blocks. In 5.0.7 it also loses its place when a fragment
//! ends one block into a vector whose step is no multiple of its element.

use std::slice;

use super::ffi::{self, dt_elem_desc, dt_stack_t, opal_convertor_t};
use crate::copy::blocks::{Repeats, Run, copy_repeats, copy_run};

/// The most entries in a loop, or an instance, whose repeats are copied together.
const MOST_RUNS: usize = 12;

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
        let instances = Run {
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
        stack[0] = dt_stack_t {
            index: -1,
            ..frame(0, convertor.count, 0)
        };
    } else {
        depth = saved_depth - 1;
        (at, done) = (stack[saved_depth].index as usize, stack[saved_depth].count);
    }
    while fragment.left > 0 {
        let origin = stack[depth].disp;
        let first = base.wrapping_add_signed(origin);
        let turn = stack[depth];
        if (at, done) == ((turn.index + 1) as usize, 0) && turn.count > 1 {
            // SAFETY: below the instance's frame, a frame names the entry that opened its loop.
            let step = if depth == 0 {
                extent
            } else {
                unsafe { entries[at - 1].loop_.extent }
            };
            // SAFETY: the program vouches for its buffer.
            let (turns, len) =
                unsafe { fragment.copy_turns(&entries[at..], first, step, turn.count) };
            if turns > 0 {
                // The last of them ends in the usual way.
                stack[depth].count -= turns - 1;
                stack[depth].disp += (turns - 1) as isize * step;
                at += len;
                continue;
            }
        }
        // SAFETY: the entries are a committed description's.
        match entries.get(at).map(|entry| unsafe { decode(entry) }) {
            None => (stack[0].disp, at) = (origin + extent, 0),
            Some(Entry::Loop { count }) => {
                depth += 1;
                stack[depth] = frame(at, count, origin);
                at += 1;
            }
            Some(Entry::EndOfLoop) if turn.count == 1 => (depth, at) = (depth - 1, at + 1),
            Some(Entry::EndOfLoop) => {
                let start = turn.index as usize;
                // SAFETY: that entry opened this loop.
                let step = unsafe { entries[start].loop_.extent };
                stack[depth] = frame(start, turn.count - 1, origin + step);
                at = start + 1;
            }
            Some(Entry::Data(mut run)) => loop {
                run.first = run.first.wrapping_add(first);
                // SAFETY: the program vouches for its buffer.
                done = unsafe { fragment.copy(run, done) };
                if done < run.len * run.count {
                    break;
                }
                (at, done) = (at + 1, 0);
                // SAFETY: the entries are a committed description's.
                match entries.get(at).map(|entry| unsafe { decode(entry) }) {
                    Some(Entry::Data(next)) => run = next,
                    _ => break,
                }
            },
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
    Data(Run),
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
            basic => Entry::Data(Run {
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
    unsafe fn copy(&mut self, run: Run, mut done: usize) -> usize {
        let total = run.len * run.count;
        if done == 0 && total <= self.left {
            // SAFETY: the caller vouches for them, and they fit.
            unsafe { self.copy_whole(run) };
            return total;
        }
        while done < total && self.left > 0 {
            let (number, skipped) = (done / run.len, done % run.len);
            let first =
                (run.first).wrapping_add_signed(number as isize * run.step + skipped as isize);
            let (len, count) = match skipped > 0 || self.left < run.len {
                true => ((run.len - skipped).min(self.left), 1),
                false => (run.len, (run.count - number).min(self.left / run.len)),
            };
            // SAFETY: these are a part of the blocks, and fit.
            unsafe {
                self.copy_whole(Run {
                    first,
                    len,
                    count,
                    ..run
                })
            };
            done += len * count;
        }
        done
    }

    #[inline(always)]
    unsafe fn copy_whole(&mut self, run: Run) {
        // SAFETY: our caller vouches for both sides.
        unsafe { copy_run::<IS_PACKING>(run, self.packed) };
        self.advance(run.len * run.count);
    }

    /// Copies as many whole turns of a loop as the fragment allows, up to `most`. Its body begins
    /// `entries`. Returns their number and the body's length, or zeroes if there is nothing to gain.
    ///
    /// # Safety
    /// As for `copy`, and the entries must be a committed description's.
    #[inline(never)]
    unsafe fn copy_turns(
        &mut self,
        entries: &[dt_elem_desc],
        origin: usize,
        step: isize,
        most: usize,
    ) -> (usize, usize) {
        let (mut runs, mut used, mut len) = ([Run::default(); MOST_RUNS], 0, 0);
        for entry in entries {
            // SAFETY: the caller vouches for the entry.
            match unsafe { decode(entry) } {
                Entry::Data(run) if used < MOST_RUNS => {
                    runs[used] = Run {
                        first: run.first.wrapping_add(origin),
                        ..run
                    };
                    (used, len) = (used + 1, len + run.len * run.count);
                }
                Entry::EndOfLoop => break,
                _ => return (0, 0),
            }
        }
        let count = most.min(self.left / len.max(1));
        if count < 2 {
            return (0, 0);
        }
        // SAFETY: the caller vouches for the blocks, and they fit.
        unsafe {
            copy_repeats::<IS_PACKING>(&runs[..used], Repeats { step, len, count }, self.packed)
        };
        self.advance(len * count);
        (count, used)
    }

    #[inline(always)]
    fn advance(&mut self, len: usize) {
        self.packed = self.packed.wrapping_add(len);
        self.left -= len;
    }
}

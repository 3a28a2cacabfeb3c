//! Packs and unpacks data by following Open MPI's description of its datatype.
//!
//! Open MPI's convertor is slower with small blocks. In 5.0.7 it also loses its place when a
//! fragment ends one block into a vector whose step is no multiple of its element.

#[cfg(test)]
mod tests;

use std::{ptr, slice};

use crate::openmpi::abi::ffi::{self, dt_elem_desc};
use crate::openmpi::abi::symbols;
use crate::openmpi::objects::buffer::Data;
use crate::openmpi::objects::memory::Memory;
use crate::sys::copy::blocks::{Repeats, Run, copy_repeats, move_block};

/// The most entries in a loop, or in an instance, whose turns are copied together.
const MOST_RUNS: usize = 12;

/// A cursor is a place in some data. Each fragment must start at 0, or follow on from the last.
pub struct Cursor {
    pub data: Data,
    pub memory: Memory,
    offset: usize,
    /// The entry of the description, and how many of its bytes are done.
    entry: usize,
    done: usize,
    /// The address that the entry is relative to.
    origin: usize,
    /// The loops that the entry is in, outermost first.
    loops: Vec<OpenLoop>,
}

struct OpenLoop {
    first_entry: usize,
    turns_left: usize,
    step: isize,
    outer_origin: usize,
}

enum Entry {
    Loop {
        turns: usize,
        step: isize,
    },
    EndOfLoop,
    /// Relative to the origin.
    Data(Run),
}

/// What remains of a part of the packed data.
struct Fragment<const IS_PACKING: bool> {
    packed: *mut u8,
    left: usize,
    memory: Memory,
    basic_types: BasicTypes,
}

/// Open MPI's array of the types that descriptions are made of.
type BasicTypes = *const *const ffi::opal_datatype_t;

impl Cursor {
    pub fn new(data: Data) -> Self {
        Self {
            data,
            memory: data.memory(),
            offset: 0,
            entry: 0,
            done: 0,
            origin: 0,
            loops: Vec::new(),
        }
    }

    #[inline(never)]
    pub fn pack(&mut self, offset: usize, into: &mut [u8]) {
        self.walk::<true>(offset, into.as_mut_ptr(), into.len());
    }

    #[inline(never)]
    pub fn unpack(&mut self, offset: usize, from: &[u8]) {
        self.walk::<false>(offset, from.as_ptr().cast_mut(), from.len());
    }

    #[inline(always)]
    fn walk<const IS_PACKING: bool>(&mut self, offset: usize, packed: *mut u8, left: usize) {
        if left == 0 {
            return;
        }
        assert!(offset + left <= self.data.len());
        let memory = self.memory;
        if memory == Memory::Device {
            // Asking gives this thread the memory's context, if it has none.
            self.data.memory();
        }
        let mut fragment = Fragment::<IS_PACKING> {
            packed,
            left,
            memory,
            basic_types: symbols().opal_datatype_basicDatatypes,
        };
        // SAFETY: the data's maker promised a committed datatype, which has a description of this
        // length. Only its count of references changes, and that is not read.
        let (flags, size, lower_bound, extent, entries) = unsafe {
            let datatype = self.data.datatype();
            let description = (*datatype).opt_desc;
            let entries = match description.used {
                0 => &[],
                used => slice::from_raw_parts(description.desc, used),
            };
            let (flags, extent) = (
                u32::from((*datatype).flags),
                (*datatype).ub - (*datatype).lb,
            );
            (
                flags,
                (*datatype).size,
                (*datatype).true_lb,
                extent,
                entries,
            )
        };
        if flags & ffi::OPAL_DATATYPE_FLAG_CONTIGUOUS != 0 {
            let (len, count) = match extent == size as isize {
                true => (size * self.data.count, 1),
                false => (size, self.data.count),
            };
            let (first, step) = (self.data.base.wrapping_add_signed(lower_bound), extent);
            fragment.copy(
                Run {
                    first,
                    step,
                    len,
                    count,
                },
                offset,
            );
            return;
        }
        if offset == 0 {
            (self.offset, self.entry, self.done, self.origin) = (0, 0, 0, self.data.base);
            self.loops.clear();
        }
        assert!(offset == self.offset && !entries.is_empty());
        let (mut at, mut done, mut origin) = (self.entry, self.done, self.origin);
        while fragment.left > 0 {
            let (first_entry, more, step) = match self.loops.last() {
                Some(open) => (open.first_entry, open.turns_left, open.step),
                None => (0, self.data.count - 1, extent),
            };
            if (at, done) == (first_entry, 0) && more > 0 && memory == Memory::Host {
                let (turns, body) = fragment.copy_turns(&entries[at..], origin, step, more + 1);
                if turns > 0 {
                    // The last of them ends in the usual way.
                    origin = origin.wrapping_add_signed((turns - 1) as isize * step);
                    at += body;
                    if let Some(open) = self.loops.last_mut() {
                        open.turns_left -= turns - 1;
                    }
                }
            }
            match entries
                .get(at)
                .map(|entry| decode(entry, fragment.basic_types))
            {
                None => (origin, at) = (origin.wrapping_add_signed(extent), 0),
                Some(Entry::Loop { turns, step }) => {
                    at += 1;
                    self.loops.push(OpenLoop {
                        first_entry: at,
                        turns_left: turns - 1,
                        step,
                        outer_origin: origin,
                    });
                }
                Some(Entry::EndOfLoop) => {
                    let open = self
                        .loops
                        .last_mut()
                        .expect("a loop ends only after it began");
                    if open.turns_left == 0 {
                        (origin, at) = (open.outer_origin, at + 1);
                        self.loops.pop();
                    } else {
                        open.turns_left -= 1;
                        (origin, at) = (origin.wrapping_add_signed(open.step), open.first_entry);
                    }
                }
                Some(Entry::Data(mut run)) => loop {
                    run.first = run.first.wrapping_add(origin);
                    done = fragment.copy(run, done);
                    if done < run.len * run.count {
                        break;
                    }
                    (at, done) = (at + 1, 0);
                    if memory == Memory::Host {
                        at += fragment.copy_list(&entries[at..], origin);
                    }
                    match entries
                        .get(at)
                        .map(|entry| decode(entry, fragment.basic_types))
                    {
                        Some(Entry::Data(next)) => run = next,
                        _ => break,
                    }
                },
            }
        }
        (self.offset, self.entry, self.done, self.origin) = (offset + left, at, done, origin);
    }
}

#[inline(always)]
fn decode(entry: &dt_elem_desc, basic_types: BasicTypes) -> Entry {
    // SAFETY: every member of the union is plain numbers, and begins with the same `common`. Open
    // MPI has a datatype for each basic type.
    unsafe {
        match u32::from(entry.elem.common.type_) {
            ffi::OPAL_DATATYPE_LOOP => Entry::Loop {
                turns: entry.loop_.loops as usize,
                step: entry.loop_.extent,
            },
            ffi::OPAL_DATATYPE_END_LOOP => Entry::EndOfLoop,
            basic => Entry::Data(Run {
                first: entry.elem.disp as usize,
                step: entry.elem.extent,
                len: entry.elem.blocklen * (**basic_types.add(basic as usize)).size,
                count: entry.elem.count as usize,
            }),
        }
    }
}

impl<const IS_PACKING: bool> Fragment<IS_PACKING> {
    /// Copies as much of the blocks as the fragment allows, after the first `done` bytes. Returns
    /// how many are then done.
    #[inline(always)]
    fn copy(&mut self, run: Run, mut done: usize) -> usize {
        let total = run.len * run.count;
        if done == 0 && total <= self.left {
            self.copy_whole(run);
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
            self.copy_whole(Run {
                first,
                len,
                count,
                ..run
            });
            done += len * count;
        }
        done
    }

    #[inline(always)]
    fn copy_whole(&mut self, run: Run) {
        // SAFETY: the run is part of the data, whose maker promised that it is valid, and `copy`
        // has cut it to what is left of the fragment.
        unsafe { self.memory.copy::<IS_PACKING>(run, self.packed) };
        self.advance(run.len * run.count);
    }

    /// Copies the leading entries that are one or two short blocks of one type, as most of an
    /// indexed type's are. Returns their number.
    #[inline(always)]
    fn copy_list(&mut self, entries: &[dt_elem_desc], origin: usize) -> usize {
        let first = entries.first().filter(|_| entries.len() > MOST_RUNS);
        match first.map(|entry| decode(entry, self.basic_types)) {
            Some(Entry::Data(Run {
                len, count: 1 | 2, ..
            })) => match len {
                4 => self.copy_like_first::<4>(entries, origin),
                8 => self.copy_like_first::<8>(entries, origin),
                12 => self.copy_like_first::<12>(entries, origin),
                16 => self.copy_like_first::<16>(entries, origin),
                24 => self.copy_like_first::<24>(entries, origin),
                _ => 0,
            },
            _ => 0,
        }
    }

    /// The first entry's blocks must have `LEN` bytes. It has no branch on their number, which no
    /// processor could predict: a lone block is copied twice.
    #[inline(never)]
    fn copy_like_first<const LEN: usize>(
        &mut self,
        entries: &[dt_elem_desc],
        origin: usize,
    ) -> usize {
        // SAFETY: every member of the union is plain numbers, and this one is the longest.
        let element = |entry: &dt_elem_desc| unsafe { entry.elem };
        let (first, mut packed) = (element(&entries[0]), self.packed);
        let entries = &entries[..entries.len().min(self.left / (2 * LEN))];
        let mut copied = 0;
        for entry in entries.iter().map(element) {
            let more = (entry.count as usize).wrapping_sub(1);
            if (entry.common.type_, entry.blocklen) != (first.common.type_, first.blocklen)
                || more > 1
            {
                break;
            }
            let user =
                ptr::with_exposed_provenance_mut::<u8>(origin.wrapping_add_signed(entry.disp));
            for block in [0, more] {
                let user = user.wrapping_offset(block as isize * entry.extent);
                // SAFETY: the block is part of the data, which is valid and on the host, and the
                // fragment has room for two from each entry.
                unsafe { move_block::<IS_PACKING, LEN>(user, packed.add(block * LEN)) };
            }
            (packed, copied) = (packed.wrapping_add((more + 1) * LEN), copied + 1);
        }
        self.advance(packed.addr() - self.packed.addr());
        copied
    }

    /// Copies as many whole turns of a loop as the fragment allows, up to `most`. Its body begins
    /// `entries`. Returns their number and the body's length, or zeroes if there is nothing to gain.
    #[inline(never)]
    fn copy_turns(
        &mut self,
        entries: &[dt_elem_desc],
        origin: usize,
        step: isize,
        most: usize,
    ) -> (usize, usize) {
        let (mut runs, mut used, mut len) = ([Run::default(); MOST_RUNS], 0, 0);
        for entry in entries {
            match decode(entry, self.basic_types) {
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
        // SAFETY: these turns are part of the data, which is valid and on the host, and they fit.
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

//! A call's buffers, as the numbered blocks of packed bytes that the algorithms move.

use std::cell::RefCell;
use std::ffi::c_void;

use super::arguments::{Buffer, Datatype, Numbers, Shape};
use crate::coll::{Blocks, Layout, Span};
use crate::openmpi::objects::buffer::{self, Data};
use crate::openmpi::objects::datatype::Cursor;
use crate::openmpi::objects::memory::Memory;
use crate::openmpi::objects::object;

/// # Safety
/// The datatype must be alive.
#[inline(always)]
pub unsafe fn extent(datatype: Datatype) -> isize {
    // SAFETY: its bounds do not change.
    unsafe { (*datatype).super_.ub - (*datatype).super_.lb }
}

#[inline(always)]
fn lend(span: buffer::Span) -> Span {
    // SAFETY: the program leaves its buffer alone until the call has ended.
    unsafe { Span::new(span.start(), span.len) }
}

/// A use says what the algorithms need of a buffer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Blocks,
    /// Its blocks must be spans that lie end to end, as the kernels need.
    Array,
}

/// A side is what a call sends, or what it receives. Drop it with the lock free.
pub enum Side {
    Even {
        first: Span,
        stride: usize,
    },
    /// Blocks of any lengths, which are all plain bytes on the host.
    Spans(Box<[Span]>),
    Parts(Box<Parts>),
}

/// Parts are blocks of any lengths and datatypes, in any memory.
pub struct Parts {
    parts: Vec<Part>,
    /// The host's copy of the blocks that the algorithms may not touch.
    staging: Vec<u128>,
}

struct Part {
    len: usize,
    /// In the program's memory if there is no cursor, and otherwise in the staging.
    span: Option<Span>,
    /// It holds a reference to its datatype.
    cursor: Option<Box<RefCell<Cursor>>>,
}

impl Side {
    const NONE: Self = Self::Even {
        first: Span::EMPTY,
        stride: 0,
    };

    /// # Safety
    /// The buffer must have so many blocks, and be the call's until that has ended.
    #[inline(always)]
    pub unsafe fn new(buffer: Buffer, blocks: usize, used: Use) -> Self {
        if blocks == 0 {
            return Self::NONE;
        }
        let even = match buffer.shape {
            Shape::Single(count, datatype) => Some((count, datatype, 1)),
            Shape::Even(count, datatype) => Some((count, datatype, blocks)),
            _ => None,
        };
        // SAFETY: the buffer has those instances, and the first block lies within them.
        unsafe {
            if let Some((count, datatype, copies)) = even
                && let Some(all) = Data::new(buffer.base, count * copies, datatype).span()
            {
                let len = all.len.min(count * (*datatype).super_.size);
                return Self::Even {
                    first: Span::new(all.start(), len),
                    stride: if copies > 1 { len } else { 0 },
                };
            }
            if let Shape::Varied(counts, places, datatype) = buffer.shape
                && let Some(spans) = spans(buffer.base, [counts, places], datatype, blocks)
            {
                return Self::Spans(spans);
            }
            Self::Parts(Parts::new(&{ buffer }, blocks, used))
        }
    }

    #[inline(always)]
    pub fn blocks(&self) -> Blocks<'_> {
        match *self {
            Self::Even { first, stride } => Blocks::Even { first, stride },
            Self::Spans(ref spans) => Blocks::Spans(spans),
            Self::Parts(ref parts) => Blocks::Other(&**parts),
        }
    }

    /// Whether no block has any bytes.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Even { first, .. } => first.is_empty(),
            Self::Spans(spans) => spans.iter().all(|span| span.is_empty()),
            Self::Parts(parts) => parts.parts.iter().all(|part| part.len == 0),
        }
    }

    /// The bytes in so many blocks.
    #[inline(always)]
    pub fn len(&self, blocks: usize) -> usize {
        match self {
            Self::Even { first, stride: 0 } => first.len(),
            Self::Even { first, .. } => first.len() * blocks,
            Self::Spans(spans) => spans.iter().map(|span| span.len()).sum(),
            Self::Parts(parts) => parts.parts.iter().map(|part| part.len).sum(),
        }
    }

    #[inline(always)]
    pub fn is_staged(&self) -> bool {
        matches!(self, Self::Parts(parts) if !parts.staging.is_empty())
    }

    /// Copies into the staging, or else back. Only the program's threads may do that.
    #[inline(always)]
    pub fn stage(&self, is_inward: bool) {
        match self {
            Self::Parts(parts) if self.is_staged() => parts.stage(is_inward),
            _ => {}
        }
    }
}

/// The blocks of a `v` form, unless some are scattered or are not the host's.
///
/// # Safety
/// As for `Side::new`.
#[inline(always)]
unsafe fn spans(
    base: *const c_void,
    [counts, places]: [Numbers; 2],
    datatype: Datatype,
    blocks: usize,
) -> Option<Box<[Span]>> {
    let mut spans = Vec::with_capacity(blocks);
    for block in 0..blocks {
        // SAFETY: each array has an entry for each block, and the datatype is alive.
        let data = unsafe {
            let base = base.wrapping_byte_offset(places.at(block) * extent(datatype));
            Data::new(base, counts.at(block) as usize, datatype)
        };
        spans.push(lend(data.span()?));
    }
    Some(spans.into())
}

impl Parts {
    #[inline(never)]
    unsafe fn new(buffer: &Buffer, blocks: usize, used: Use) -> Box<Self> {
        let mut next = 0;
        // SAFETY: each array has an entry for each block, and the datatypes are alive.
        let mut data_of = |block: usize| unsafe {
            let (count, datatype, offset) = match buffer.shape {
                Shape::Single(count, datatype) => (count, datatype, 0),
                Shape::Even(count, it) => (count, it, (block * count) as isize * extent(it)),
                Shape::Adjacent(counts, it) => (counts.at(block) as usize, it, next * extent(it)),
                Shape::Varied(counts, at, it) => {
                    (counts.at(block) as usize, it, at.at(block) * extent(it))
                }
                Shape::Typed(counts, at, types) => {
                    (counts.at(block) as usize, *types.add(block), at.at(block))
                }
            };
            next += count as isize;
            let base: *const c_void = buffer.base.wrapping_byte_offset(offset);
            (count > 0).then(|| Data::new(base, count, datatype))
        };
        let (mut parts, mut staged_len) = (Vec::with_capacity(blocks), 0);
        // An array is staged whole unless its datatype has no gaps.
        let is_dense = |data: Data| {
            // SAFETY: the datatype is alive.
            blocks == 1
                || unsafe { extent(data.datatype().cast()) == (*data.datatype()).size as isize }
        };
        for block in 0..blocks {
            let data = data_of(block).filter(|data| data.len() > 0);
            let span = data.map_or(Some(Span::EMPTY), |data| {
                let span = data
                    .span()
                    .filter(|_| used == Use::Blocks || is_dense(data));
                span.map(lend)
            });
            let cursor = data.filter(|_| span.is_none()).map(|data| {
                // SAFETY: the datatype is alive, and `drop` releases it.
                unsafe { object::retain(data.datatype().cast()) };
                Box::new(RefCell::new(Cursor::new(data)))
            });
            let len = data.map_or(0, Data::len);
            let part = Part { len, span, cursor };
            staged_len += if part.must_be_staged(used) { len } else { 0 };
            parts.push(part);
        }
        let mut staging = vec![0_u128; staged_len.div_ceil(size_of::<u128>())];
        let mut next = staging.as_mut_ptr().cast::<u8>();
        for part in parts
            .iter_mut()
            .filter(|it| staged_len > 0 && it.must_be_staged(used))
        {
            // SAFETY: the staging has room for these parts, and lasts as long as they do.
            part.span = Some(unsafe { Span::new(next, part.len) });
            next = next.wrapping_add(part.len);
        }
        Box::new(Self { parts, staging })
    }

    #[inline(never)]
    fn stage(&self, is_inward: bool) {
        for part in &self.parts {
            if let (Some(span), Some(cursor)) = (part.span, &part.cursor) {
                // SAFETY: it lies in the staging, which no call is using.
                let bytes = unsafe { std::slice::from_raw_parts_mut(span.start(), span.len()) };
                match is_inward {
                    true => cursor.borrow_mut().pack(0, bytes),
                    false => cursor.borrow_mut().unpack(0, bytes),
                }
            }
        }
    }

    fn cursor(&self, block: usize) -> std::cell::RefMut<'_, Cursor> {
        let cursor = self.parts[block].cursor.as_ref();
        cursor.expect("a block with no span has one").borrow_mut()
    }
}

impl Part {
    fn must_be_staged(&self, used: Use) -> bool {
        let memory = self.cursor.as_ref().map(|cursor| cursor.borrow().memory);
        memory.is_some_and(|memory| used == Use::Array || memory == Memory::Device)
    }
}

impl Layout for Parts {
    fn len(&self, block: usize) -> usize {
        self.parts[block].len
    }

    fn span(&self, block: usize) -> Option<Span> {
        self.parts[block].span
    }

    fn pack(&self, block: usize, offset: usize, into: &mut [u8]) {
        self.cursor(block).pack(offset, into);
    }

    fn unpack(&self, block: usize, offset: usize, from: &[u8]) {
        self.cursor(block).unpack(offset, from);
    }
}

impl Drop for Parts {
    fn drop(&mut self) {
        for cursor in self.parts.iter().filter_map(|part| part.cursor.as_ref()) {
            // SAFETY: `new` retained it.
            unsafe { object::release(cursor.borrow().data.datatype().cast()) };
        }
    }
}

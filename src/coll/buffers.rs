//! The memory that a call works on: the program's buffers, and scratch space of our own.

use std::mem::MaybeUninit;
use std::ops::Range;
use std::{ptr, slice};

use crate::sys::copy::copy;

/// The length of a cache line.
pub const LINE: usize = 64;

/// A span is contiguous bytes in the host's memory.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    start: *mut u8,
    len: usize,
}

impl Span {
    pub const EMPTY: Self = Self {
        start: ptr::dangling_mut(),
        len: 0,
    };

    /// # Safety
    /// The bytes must stay valid until the call that is given them has ended. Meanwhile nothing
    /// else may write them, nor read those that the call writes.
    #[inline(always)]
    pub unsafe fn new(start: *mut u8, len: usize) -> Self {
        match len {
            0 => Self::EMPTY,
            _ => Self { start, len },
        }
    }

    #[inline(always)]
    pub fn start(self) -> *mut u8 {
        self.start
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Those bytes of the range that the span has.
    #[inline(always)]
    pub(super) fn part(self, range: Range<usize>) -> Self {
        let end = range.end.min(self.len);
        let start = range.start.min(end);
        Self {
            start: self.start.wrapping_add(start),
            len: end - start,
        }
    }

    /// At most `len` bytes, from `offset` on.
    #[inline(always)]
    pub(super) fn at(self, offset: usize, len: usize) -> Self {
        self.part(offset..offset + len)
    }

    #[inline(always)]
    pub(super) fn bytes<'a>(self) -> &'a [u8] {
        // SAFETY: its maker promised that the bytes are valid, and a call keeps a slice only for
        // one copy or one use of a kernel.
        unsafe { slice::from_raw_parts(self.start, self.len) }
    }

    #[inline(always)]
    pub(super) fn room<'a>(self) -> &'a mut [u8] {
        // SAFETY: as for `bytes`. The algorithms write only to outputs, drafts and scratch space.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }

    /// The two must be as long, and either the same or apart.
    #[inline(always)]
    pub(super) fn copy_from(self, from: Self) {
        if self.start != from.start {
            copy(self.room(), from.bytes());
        }
    }
}

/// A layout says where each block of a buffer lies, and packs those that are scattered.
///
/// Each fragment of a block starts at 0 or follows on from the last, but blocks may take turns.
pub trait Layout {
    /// In bytes, once packed.
    fn len(&self, block: usize) -> usize;
    /// `None` if the block is scattered.
    fn span(&self, block: usize) -> Option<Span>;
    fn pack(&self, block: usize, offset: usize, into: &mut [u8]);
    fn unpack(&self, block: usize, offset: usize, from: &[u8]);
}

/// Blocks are the parts of a buffer, one for each member or neighbour, as packed bytes.
#[derive(Clone, Copy)]
pub enum Blocks<'a> {
    /// Copies of the first block's shape, so many bytes apart. The span's promise covers them all.
    Even {
        first: Span,
        stride: usize,
    },
    Spans(&'a [Span]),
    Other(&'a dyn Layout),
}

impl Blocks<'_> {
    pub const NONE: Self = Self::single(Span::EMPTY);

    /// The same bytes, whichever block is asked for.
    #[inline(always)]
    pub const fn single(first: Span) -> Self {
        Self::Even { first, stride: 0 }
    }

    #[inline(always)]
    pub(super) fn len(self, block: usize) -> usize {
        match self {
            Self::Even { first, .. } => first.len,
            Self::Spans(spans) => spans[block].len,
            Self::Other(layout) => layout.len(block),
        }
    }

    #[inline(always)]
    pub(super) fn span(self, block: usize) -> Option<Span> {
        match self {
            Self::Even { first, stride } => Some(Span {
                start: first.start.wrapping_add(block * stride),
                ..first
            }),
            Self::Spans(spans) => Some(spans[block]),
            Self::Other(layout) => layout.span(block),
        }
    }

    /// Fills `into` with the block's bytes from `offset` on.
    #[inline(always)]
    pub(super) fn read(self, block: usize, offset: usize, into: Span) {
        match (self.span(block), self) {
            (Some(span), _) => into.copy_from(span.at(offset, into.len)),
            (_, Self::Other(layout)) if into.len > 0 => layout.pack(block, offset, into.room()),
            _ => {}
        }
    }

    /// Stores as much as the block has room for, and returns whether that was all.
    #[inline(always)]
    pub(super) fn write(self, block: usize, offset: usize, from: Span) -> bool {
        let span = match (self.span(block), self) {
            (None, Self::Other(layout)) => return unpack(layout, block, offset, from),
            (span, _) => span.unwrap_or(Span::EMPTY),
        };
        let into = span.at(offset, from.len);
        into.copy_from(from.at(0, into.len));
        into.len == from.len
    }
}

#[inline(never)]
fn unpack(layout: &dyn Layout, block: usize, offset: usize, from: Span) -> bool {
    let fitting = from.at(0, layout.len(block).saturating_sub(offset));
    if fitting.len > 0 {
        layout.unpack(block, offset, fitting.bytes());
    }
    fitting.len == from.len
}

#[repr(align(64))]
struct Line(#[allow(dead_code, reason = "it is reached through spans")] [u8; LINE]);

/// A scratch buffer is memory of our own, aligned for any element. It stays put when it is moved.
pub struct Scratch(Vec<MaybeUninit<Line>>);

impl Scratch {
    fn capacity(&self) -> usize {
        self.0.capacity() * LINE
    }

    pub fn span(&mut self, len: usize) -> Span {
        assert!(len <= self.capacity());
        Span {
            start: self.0.as_mut_ptr().cast(),
            len,
        }
    }
}

/// The pool keeps a few scratch buffers between calls, as fresh pages cost more than a copy.
#[derive(Default)]
pub struct Pool(Vec<Scratch>);

impl Pool {
    const MOST_BYTES: usize = 4 << 20;
    const MOST_BUFFERS: usize = 32;

    pub fn take(&mut self, len: usize) -> Scratch {
        let fitting = (0..self.0.len()).filter(|&index| self.0[index].capacity() >= len);
        match fitting.min_by_key(|&index| self.0[index].capacity()) {
            Some(index) => self.0.remove(index),
            None => Scratch(Vec::with_capacity(len.div_ceil(LINE))),
        }
    }

    /// The buffers that have lain here longest make way.
    pub fn give(&mut self, scratch: Scratch) {
        if scratch.capacity() > Self::MOST_BYTES {
            return;
        }
        self.0.push(scratch);
        let mut bytes: usize = self.0.iter().map(Scratch::capacity).sum();
        while bytes > Self::MOST_BYTES || self.0.len() > Self::MOST_BUFFERS {
            bytes -= self.0.remove(0).capacity();
        }
    }
}

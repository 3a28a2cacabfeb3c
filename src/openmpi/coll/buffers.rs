//! A call's buffers, as the numbered blocks of packed bytes that the algorithms move.

use std::ffi::{c_int, c_void};

use crate::coll::Blocks;
use crate::openmpi::abi::ffi::ompi_datatype_t;
use crate::openmpi::objects::buffer::{Data, Span};
use crate::openmpi::objects::datatype::Cursor;
use crate::sys::copy::copy;

/// Blocks of `count` instances each, one after another.
#[derive(Clone, Copy)]
pub struct Array {
    base: *const c_void,
    count: usize,
    datatype: *const ompi_datatype_t,
    blocks: usize,
}

impl Array {
    /// # Safety
    /// As for `Data::new`, for so many blocks.
    #[inline(always)]
    pub unsafe fn new(
        base: *const c_void,
        count: c_int,
        datatype: *const ompi_datatype_t,
        blocks: usize,
    ) -> Self {
        Self {
            base,
            count: count as usize,
            datatype,
            blocks,
        }
    }

    #[inline(always)]
    pub fn block(self, index: usize) -> Self {
        assert!(index < self.blocks);
        // SAFETY: the datatype is valid, and its bounds do not change.
        let extent = unsafe { (*self.datatype).super_.ub - (*self.datatype).super_.lb };
        let base = self
            .base
            .wrapping_byte_offset((index * self.count) as isize * extent);
        Self {
            base,
            blocks: 1,
            ..self
        }
    }

    #[inline(always)]
    pub fn data(self) -> Data {
        // SAFETY: the array's maker promised the same.
        unsafe { Data::new(self.base, self.count * self.blocks, self.datatype) }
    }

    /// In bytes, once packed.
    #[inline(always)]
    pub fn block_len(self) -> usize {
        self.block(0).data().len()
    }

    fn cursors(self) -> Vec<Cursor> {
        Vec::from_iter((0..self.blocks).map(|index| Cursor::new(self.block(index).data())))
    }
}

/// What a member sends and receives. The two may be the same memory, or one a block of the other.
pub struct Exchange {
    pub sent: Array,
    pub received: Array,
    /// The blocks between which the member copies for itself, or `None` if they are the same.
    pub own: Option<(usize, usize)>,
}

impl Exchange {
    /// `None` unless both sides are plain bytes on the host.
    #[inline(always)]
    pub fn contiguous(&self) -> Option<Contiguous> {
        let side = |array: Array| Some((array.data().span()?, array.block_len()));
        Some(Contiguous {
            sent: side(self.sent)?,
            received: side(self.received)?,
            own: self.own,
        })
    }

    pub fn scattered(&self) -> Scattered {
        let cursor = |array: Array, index| Cursor::new(array.block(index).data());
        Scattered {
            sent: self.sent.cursors(),
            received: self.received.cursors(),
            own: self
                .own
                .map(|(from, into)| (cursor(self.sent, from), cursor(self.received, into))),
            bounce: Vec::new(),
        }
    }
}

/// Each side with the length of its blocks.
pub struct Contiguous {
    sent: (Span, usize),
    received: (Span, usize),
    own: Option<(usize, usize)>,
}

/// Only this part is borrowed, as the rest may belong to the other side too.
#[inline(always)]
fn part((span, block_len): (Span, usize), block: usize, offset: usize, len: usize) -> Span {
    let at = block * block_len + offset;
    assert!(at + len <= span.len);
    // SAFETY: these bytes lie within the span.
    unsafe { Span::new(span.start().add(at), len) }
}

impl Blocks for Contiguous {
    #[inline(always)]
    fn read(&mut self, block: usize, offset: usize, into: &mut [u8]) {
        copy(into, part(self.sent, block, offset, into.len()).bytes());
    }

    #[inline(always)]
    fn write(&mut self, block: usize, offset: usize, from: &[u8]) {
        part(self.received, block, offset, from.len()).fill(|into| copy(into, from));
    }

    #[inline(always)]
    fn copy_own(&mut self, offset: usize, len: usize) {
        let Some((from, into)) = self.own else { return };
        let (from, into) = (
            part(self.sent, from, offset, len),
            part(self.received, into, offset, len),
        );
        // Older programs pass their own block where they should say `MPI_IN_PLACE`.
        if from.start() != into.start() {
            into.fill(|into| copy(into, from.bytes()));
        }
    }
}

/// Any datatypes, in any memory.
pub struct Scattered {
    sent: Vec<Cursor>,
    received: Vec<Cursor>,
    own: Option<(Cursor, Cursor)>,
    bounce: Vec<u8>,
}

impl Blocks for Scattered {
    fn read(&mut self, block: usize, offset: usize, into: &mut [u8]) {
        self.sent[block].pack(offset, into);
    }

    fn write(&mut self, block: usize, offset: usize, from: &[u8]) {
        self.received[block].unpack(offset, from);
    }

    fn copy_own(&mut self, offset: usize, len: usize) {
        let Some((from, into)) = &mut self.own else {
            return;
        };
        match (from.data.span(), into.data.span()) {
            (Some(from), _) => into.unpack(offset, part((from, 0), 0, offset, len).bytes()),
            (_, Some(into)) => part((into, 0), 0, offset, len).fill(|into| from.pack(offset, into)),
            (None, None) => {
                self.bounce.resize(len, 0);
                from.pack(offset, &mut self.bounce);
                into.unpack(offset, &self.bounce);
            }
        }
    }
}

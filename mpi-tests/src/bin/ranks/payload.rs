//! Message buffers in many layouts, whose every byte can be checked, the gaps too.

use std::ffi::c_void;
use std::ops::Range;

use mpi::datatype::{UncommittedDatatypeRef, UncommittedUserDatatype, UserDatatype};
use mpi::traits::{AsRaw, Equivalence};
use mpi::{Address, Count, ffi};

/// One size for each way in which a message can travel.
pub const SIZES: [usize; 7] = [0, 1, 40, 3001, 20_000, 70_003, 400_009];

const GUARD: u8 = 0xEE;
const MARGIN: usize = 24;

/// Where a message's bytes lie. Open MPI compares no type signatures, so any two can be paired.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// An array of bytes.
    Plain,
    /// Contiguous, but with a type whose lower bound is not 0.
    Offset,
    /// Contiguous, at an absolute address from MPI_BOTTOM.
    Bottom,
    /// Blocks of three words.
    Strided,
    /// The same, from MPI_BOTTOM.
    StridedBottom,
    /// Structures of a word and a byte, so that words straddle any boundary in the stream.
    Records,
    /// Long blocks at falling addresses.
    Backwards,
}

impl Layout {
    pub const ALL: [Self; 7] = [
        Self::Plain,
        Self::Offset,
        Self::Bottom,
        Self::Strided,
        Self::StridedBottom,
        Self::Records,
        Self::Backwards,
    ];
}

/// Equal blocks at equal steps, and then a tail of what is left over.
#[derive(Clone, Copy)]
struct Shape {
    blocks: usize,
    block: usize,
    first: usize,
    step: isize,
    tail_start: usize,
    tail: usize,
}

impl Shape {
    fn new(layout: Layout, bytes: usize) -> Self {
        let (block, step): (usize, isize) = match layout {
            Layout::Plain | Layout::Offset | Layout::Bottom => (usize::MAX, 0),
            Layout::Strided | Layout::StridedBottom => (24, 40),
            Layout::Records => (9, 16),
            Layout::Backwards => (5001, -5008),
        };
        let blocks = bytes / block;
        let span = blocks * step.unsigned_abs();
        let last_block = MARGIN + span.saturating_sub(step.unsigned_abs());
        Self {
            blocks,
            block,
            first: if step < 0 { last_block } else { MARGIN },
            step,
            tail_start: MARGIN + span,
            tail: bytes % block,
        }
    }

    /// In the order in which the bytes travel.
    fn runs(self) -> impl Iterator<Item = Range<usize>> {
        let start = move |index| self.first.wrapping_add_signed(index as isize * self.step);
        let blocks = (0..self.blocks).map(move |index| start(index)..start(index) + self.block);
        blocks.chain(std::iter::once(
            self.tail_start..self.tail_start + self.tail,
        ))
    }

    /// The whole of a buffer that holds `stream` and is otherwise untouched.
    fn image(self, mut stream: &[u8]) -> Vec<u8> {
        let mut memory = vec![GUARD; self.tail_start + self.tail + MARGIN];
        for run in self.runs() {
            let (piece, rest) = stream.split_at(run.len().min(stream.len()));
            memory[run][..piece.len()].copy_from_slice(piece);
            stream = rest;
        }
        memory
    }

    fn datatype(self, origin: usize) -> UserDatatype {
        let byte = UncommittedDatatypeRef::from(u8::equivalent_datatype());
        let word = UncommittedDatatypeRef::from(u64::equivalent_datatype());
        let tail = (self.tail as Count, (origin + self.tail_start) as Address);
        if self.blocks == 0 {
            return UserDatatype::structured(&[tail.0], &[tail.1], &[byte]);
        }
        let lengths = [self.block / 8, self.block % 8].map(|length| length as Count);
        let offsets = [0, (self.block / 8 * 8) as Address];
        let block = UncommittedUserDatatype::structured(&lengths, &offsets, &[word, byte]);
        let (blocks, step) = (self.blocks as Count, self.step as Address);
        let body = UncommittedUserDatatype::heterogeneous_vector(blocks, 1, step, &block);
        let offsets = [(origin + self.first) as Address, tail.1];
        UncommittedUserDatatype::structured(&[1, tail.0], &offsets, &[body.as_ref(), byte]).commit()
    }
}

/// The buffer, count and type of an MPI call.
pub type Arguments = (*mut c_void, Count, ffi::MPI_Datatype);

pub struct Payload {
    layout: Layout,
    bytes: usize,
    shape: Shape,
    memory: Vec<u8>,
    datatype: Option<UserDatatype>,
}

impl Payload {
    /// Room for `bytes`.
    pub fn blank(layout: Layout, bytes: usize) -> Self {
        Self::holding(layout, bytes, &[])
    }

    /// `bytes` of the pattern for `seed`.
    pub fn filled(layout: Layout, bytes: usize, seed: u64) -> Self {
        Self::holding(layout, bytes, &pattern(bytes, seed))
    }

    fn holding(layout: Layout, bytes: usize, stream: &[u8]) -> Self {
        let shape = Shape::new(layout, bytes);
        let memory = shape.image(stream);
        let datatype = match layout {
            Layout::Plain => None,
            Layout::Bottom | Layout::StridedBottom => Some(shape.datatype(memory.as_ptr().addr())),
            _ => Some(shape.datatype(0)),
        };
        Self {
            layout,
            bytes,
            shape,
            memory,
            datatype,
        }
    }

    /// Writes another pattern at the same address.
    pub fn refill(&mut self, seed: u64) {
        let image = self.shape.image(&pattern(self.bytes, seed));
        self.memory.copy_from_slice(&image);
    }

    pub fn arguments(&mut self) -> Arguments {
        let start = match self.layout {
            Layout::Plain => self.memory[MARGIN..].as_mut_ptr(),
            Layout::Bottom | Layout::StridedBottom => std::ptr::null_mut(),
            _ => self.memory.as_mut_ptr(),
        };
        let byte = u8::equivalent_datatype().as_raw();
        match &self.datatype {
            Some(datatype) => (start.cast(), 1, datatype.as_raw()),
            None => (start.cast(), self.bytes as Count, byte),
        }
    }

    /// The first `bytes` of the pattern for `seed` are here, and nothing else was written.
    #[track_caller]
    pub fn assert_holds(&self, bytes: usize, seed: u64) {
        if let Some(offset) = self.difference(bytes, seed) {
            panic!(
                "{:?} buffer of {} bytes should hold {bytes} of pattern {seed}; it differs at {offset}",
                self.layout, self.bytes
            );
        }
    }

    /// The first place in memory that is not as [`Self::assert_holds`] would have it.
    pub fn difference(&self, bytes: usize, seed: u64) -> Option<usize> {
        let expected = self.shape.image(&pattern(bytes, seed));
        if self.memory == expected {
            return None;
        }
        (self.memory.iter().zip(&expected)).position(|(has, due)| has != due)
    }
}

/// A shorter pattern is the start of a longer one.
pub fn pattern(bytes: usize, seed: u64) -> Vec<u8> {
    let mut stream = vec![0; bytes.next_multiple_of(8)];
    fastrand::Rng::with_seed(seed).fill(&mut stream);
    stream.truncate(bytes);
    stream
}

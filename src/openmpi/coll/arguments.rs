//! A call's arguments, in one form for every collective and every series.

use std::ffi::{c_int, c_void};

use crate::coll::Kind;
use crate::openmpi::abi::abi;
use crate::openmpi::abi::ffi::{ompi_datatype_t, ompi_op_t};

pub type Datatype = *mut ompi_datatype_t;

/// A count is an `int` before 6.0 and a `size_t` since. Either takes one word when it is passed.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Count(usize);

impl Count {
    #[inline(always)]
    pub fn get(self) -> usize {
        match abi().coll.has_big_counts {
            true => self.0,
            false => self.0 as u32 as usize,
        }
    }
}

/// An array of counts or displacements. Since 6.0, its lowest bit says that they are `int`s.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Array(*const c_void);

/// Numbers are an array whose width is known.
#[derive(Clone, Copy)]
pub enum Numbers {
    Narrow(*const c_int),
    Wide(*const isize),
}

impl Array {
    /// For an argument that was an array of `int` before 6.0.
    #[inline(always)]
    pub fn ints(self) -> Numbers {
        match abi().coll.has_big_counts {
            true => self.addresses(),
            false => Numbers::Narrow(self.0.cast()),
        }
    }

    /// For one that was an array of `MPI_Aint`.
    #[inline(always)]
    pub fn addresses(self) -> Numbers {
        match self.0.addr() & 1 {
            0 => Numbers::Wide(self.0.cast()),
            _ => Numbers::Narrow(self.0.wrapping_byte_sub(1).cast()),
        }
    }
}

impl Numbers {
    /// # Safety
    /// The array must have that entry.
    #[inline(always)]
    pub unsafe fn at(self, index: usize) -> isize {
        // SAFETY: the caller vouches for it.
        unsafe {
            match self {
                Self::Narrow(array) => *array.add(index) as isize,
                Self::Wide(array) => *array.add(index),
            }
        }
    }
}

/// A shape says how a buffer is divided in blocks.
#[derive(Clone, Copy)]
pub enum Shape {
    /// Every block is the same instances.
    Single(usize, Datatype),
    /// Blocks of one count follow each other.
    Even(usize, Datatype),
    /// Blocks of these counts follow each other.
    Adjacent(Numbers, Datatype),
    /// Counts, and displacements in extents.
    Varied(Numbers, Numbers, Datatype),
    /// Counts, displacements in bytes, and datatypes.
    Typed(Numbers, Numbers, *const Datatype),
}

/// A buffer as the program names it. MPI lets it be nonsense where the member does not use it.
#[derive(Clone, Copy)]
pub struct Buffer {
    pub base: *const c_void,
    pub shape: Shape,
}

impl Buffer {
    #[inline(always)]
    pub fn is_in_place(&self) -> bool {
        self.base.addr() == 1
    }
}

/// Arguments are what MPI has checked and passed on. The last two mean nothing to some calls.
#[derive(Clone, Copy)]
pub struct Arguments {
    pub kind: Kind,
    pub sent: Buffer,
    pub received: Buffer,
    pub op: *mut ompi_op_t,
    pub root: c_int,
}

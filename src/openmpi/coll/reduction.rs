//! Reductions, with our own kernels for common sums and Open MPI's for the rest.

use std::ffi::{c_int, c_void};
use std::ptr;

use super::module::Shared;
use crate::coll::{Failure, LINE, Operation, Sum};
use crate::openmpi::abi::ffi::{self, ompi_datatype_t, ompi_op_t};
use crate::openmpi::abi::symbols;
use crate::openmpi::objects::buffer::{Data, Span};
use crate::openmpi::objects::datatype::Cursor;

type ReduceLocal = unsafe extern "C" fn(
    *const c_void,
    *mut c_void,
    c_int,
    *mut ompi_datatype_t,
    *mut ompi_op_t,
    *mut c_void,
) -> c_int;

/// A predefined operation on a predefined datatype.
pub struct Kernel {
    op: *mut ompi_op_t,
    datatype: *mut ompi_datatype_t,
    /// Of the length of an element.
    log2: u32,
    sum: Option<Sum>,
}

/// Who gets the result.
#[derive(Clone, Copy)]
pub enum Target {
    All,
    Us,
    Root(usize),
}

impl Kernel {
    /// `None` for what Open MPI must do: a user's operation, which need not commute and may call
    /// MPI, or a pair with padding. MPI has all members give the same operation and datatype.
    ///
    /// # Safety
    /// Both must be valid, and go together, for as long as the result is used.
    #[inline(always)]
    pub unsafe fn find(op: *mut ompi_op_t, datatype: *mut ompi_datatype_t) -> Option<Self> {
        const WANTED: u32 = ffi::OMPI_OP_FLAGS_INTRINSIC | ffi::OMPI_OP_FLAGS_COMMUTE;
        // SAFETY: both are valid, and these fields do not change.
        let (op_flags, op_type, flags, len, extent) = unsafe {
            let inner = &raw const (*datatype).super_;
            (
                (*op).o_flags,
                (*op).op_type,
                u32::from((*inner).flags),
                (*inner).size,
                (*inner).ub - (*inner).lb,
            )
        };
        let is_ours = op_flags & WANTED == WANTED
            && flags & ffi::OMPI_DATATYPE_FLAG_PREDEFINED != 0
            && len as isize == extent
            && len.is_power_of_two()
            && len <= LINE;
        is_ours.then(|| Self {
            op,
            datatype,
            log2: len.trailing_zeros(),
            sum: sum_of(flags, len).filter(|_| op_type == ffi::OMPI_OP_SUM),
        })
    }

    /// `input` and `output` may be the same. A member that does not get the result gives its
    /// input as both.
    #[inline(always)]
    pub fn reduce(
        &self,
        group: &mut Shared,
        input: Data,
        output: Data,
        target: Target,
    ) -> Result<(), Failure> {
        match (input.span(), output.span()) {
            (Some(input), Some(output)) => self.reduce_spans(group, input, output, target),
            _ => self.reduce_a_copy(group, input, output, target),
        }
    }

    #[inline(always)]
    fn reduce_spans(
        &self,
        group: &mut Shared,
        input: Span,
        output: Span,
        target: Target,
    ) -> Result<(), Failure> {
        if let Target::Root(root) = target {
            return group.reduce_to(root, input.bytes(), self);
        }
        let input = (input.start() != output.start()).then(|| input.bytes());
        let mut result = Ok(());
        output.fill(|output| {
            result = match target {
                Target::All => group.allreduce(input, output, self),
                _ => group.reduce_here(input, output, self),
            };
        });
        result
    }

    /// The kernels read only the host's memory.
    #[inline(never)]
    fn reduce_a_copy(
        &self,
        group: &mut Shared,
        input: Data,
        output: Data,
        target: Target,
    ) -> Result<(), Failure> {
        let mut words = vec![0_u128; input.len().div_ceil(size_of::<u128>())];
        // SAFETY: the words are ours until we return, and have at least that many bytes.
        let copy = unsafe { Span::new(words.as_mut_ptr().cast(), input.len()) };
        copy.fill(|into| Cursor::new(input).pack(0, into));
        self.reduce_spans(group, copy, copy, target)?;
        if !matches!(target, Target::Root(_)) {
            Cursor::new(output).unpack(0, copy.bytes());
        }
        Ok(())
    }
}

/// Given a predefined datatype's flags and length. A complex sum is one of twice as many reals.
#[inline(always)]
fn sum_of(flags: u32, len: usize) -> Option<Sum> {
    match (flags & ffi::OMPI_DATATYPE_FLAG_DATA_TYPE, len) {
        (ffi::OMPI_DATATYPE_FLAG_DATA_FLOAT, 8) => Some(Sum::F64),
        (ffi::OMPI_DATATYPE_FLAG_DATA_FLOAT, 4) => Some(Sum::F32),
        (ffi::OMPI_DATATYPE_FLAG_DATA_COMPLEX, 16) => Some(Sum::F64),
        (ffi::OMPI_DATATYPE_FLAG_DATA_COMPLEX, 8) => Some(Sum::F32),
        (ffi::OMPI_DATATYPE_FLAG_DATA_INT, 8) => Some(Sum::U64),
        (ffi::OMPI_DATATYPE_FLAG_DATA_INT, 4) => Some(Sum::U32),
        _ => None,
    }
}

impl Operation for Kernel {
    #[inline(always)]
    fn combine(&self, from: &[u8], into: &mut [u8]) {
        if let Some(sum) = self.sum {
            return sum.combine(from, into);
        }
        assert!(from.len() == into.len());
        let count = (from.len() >> self.log2) as c_int;
        let (from, into) = (from.as_ptr().cast::<c_void>(), into.as_mut_ptr().cast());
        // SAFETY: each side has `count` elements, and the function does not use its module.
        unsafe {
            std::mem::transmute::<*mut c_void, ReduceLocal>(symbols().mca_coll_base_reduce_local)(
                from,
                into,
                count,
                self.datatype,
                self.op,
                ptr::null_mut(),
            )
        };
    }
}

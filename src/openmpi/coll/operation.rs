//! A reduction's operation: one of our kernels where there is one, and otherwise Open MPI's call of
//! the user's function or of its own.

use std::ffi::{CString, c_int, c_void};
use std::ptr::NonNull;
use std::sync::OnceLock;
use std::{mem, ptr, slice};

use super::arguments::Datatype;
use super::buffers::extent;
use crate::coll::{Element, Kernel, Operation, Operator, Scalar, Span};
use crate::openmpi::abi::ffi::{self, ompi_op_t};
use crate::openmpi::abi::symbols;
use crate::openmpi::objects::buffer::Data;
use crate::openmpi::objects::datatype::Cursor;
use crate::openmpi::objects::object;

const OPERATORS: [(ffi::ompi_op_type, Operator); 12] = [
    (ffi::OMPI_OP_MAX, Operator::Max),
    (ffi::OMPI_OP_MIN, Operator::Min),
    (ffi::OMPI_OP_SUM, Operator::Sum),
    (ffi::OMPI_OP_PROD, Operator::Product),
    (ffi::OMPI_OP_LAND, Operator::And),
    (ffi::OMPI_OP_BAND, Operator::BitAnd),
    (ffi::OMPI_OP_LOR, Operator::Or),
    (ffi::OMPI_OP_BOR, Operator::BitOr),
    (ffi::OMPI_OP_LXOR, Operator::Xor),
    (ffi::OMPI_OP_BXOR, Operator::BitXor),
    (ffi::OMPI_OP_MAXLOC, Operator::MaxLoc),
    (ffi::OMPI_OP_MINLOC, Operator::MinLoc),
];

/// The predefined datatypes, by their symbols. Fortran's sizes depend on how Open MPI was built.
/// Its logicals are left out, as their truth depends on the compiler.
#[allow(clippy::type_complexity, reason = "it is one table")]
const DATATYPES: [(&str, fn(usize) -> Option<Element>); 8] = {
    fn signed(len: usize) -> Option<Scalar> {
        [Scalar::I8, Scalar::I16, Scalar::I32, Scalar::I64]
            .get(log(len)?)
            .copied()
    }
    fn unsigned(len: usize) -> Option<Scalar> {
        [Scalar::U8, Scalar::U16, Scalar::U32, Scalar::U64]
            .get(log(len)?)
            .copied()
    }
    fn real(len: usize) -> Option<Scalar> {
        [Scalar::F32, Scalar::F64]
            .get(log(len)?.checked_sub(2)?)
            .copied()
    }
    fn log(len: usize) -> Option<usize> {
        len.is_power_of_two().then(|| len.ilog2() as usize)
    }
    [
        (
            "signed_char short int long long_long_int int8_t int16_t int32_t int64_t aint offset \
             count integer integer1 integer2 integer4 integer8",
            |len| signed(len).map(Element::Scalar),
        ),
        (
            "unsigned_char unsigned_short unsigned unsigned_long unsigned_long_long uint8_t \
             uint16_t uint32_t uint64_t byte c_bool cxx_bool",
            |len| unsigned(len).map(Element::Scalar),
        ),
        ("float double real dblprec real4 real8", |len| {
            real(len).map(Element::Scalar)
        }),
        (
            "c_complex c_float_complex c_double_complex cxx_cplex cxx_dblcplex cplex dblcplex \
             complex8 complex16",
            |len| real(len / 2).map(Element::Complex),
        ),
        ("short_int 2int long_int", |len| {
            Some(Element::Pair(signed(len.checked_sub(4)?)?, Scalar::I32))
        }),
        ("float_int double_int", |len| {
            Some(Element::Pair(real(len.checked_sub(4)?)?, Scalar::I32))
        }),
        ("2integer", |len| {
            signed(len / 2).map(|it| Element::Pair(it, it))
        }),
        ("2real 2dblprec", |len| {
            real(len / 2).map(|it| Element::Pair(it, it))
        }),
    ]
};

/// The kernels of each predefined datatype, in a hash table by its address.
struct Kernels {
    slots: [(usize, u8); Self::SLOTS],
    /// By the type of the operation.
    rows: Vec<[Option<Kernel>; 16]>,
    /// The address of `MPI_INT`.
    int: usize,
}

static KERNELS: OnceLock<Kernels> = OnceLock::new();

impl Kernels {
    const SLOTS: usize = 256;

    /// The slot that has this datatype, or else an empty one.
    #[inline(always)]
    fn slot(&self, datatype: usize) -> usize {
        let mut slot = datatype.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 56;
        while self.slots[slot].0 != datatype && self.slots[slot].0 != 0 {
            slot = (slot + 1) % Self::SLOTS;
        }
        slot
    }
}

/// Call as the MTL starts. It looks up symbols, which takes the loader's lock.
pub fn find_datatypes() {
    KERNELS.get_or_init(|| {
        let mut kernels = Kernels {
            slots: [(0, 0); Kernels::SLOTS],
            rows: vec![[None; 16]],
            int: symbols::address::<u8>(c"ompi_mpi_int").map_or(0, |it| it.addr().get()),
        };
        for (names, element_of) in DATATYPES {
            for name in names
                .split(' ')
                .flat_map(|it| CString::new(format!("ompi_mpi_{it}")))
            {
                let Some(datatype) = symbols::address::<ffi::opal_datatype_t>(&name) else {
                    continue;
                };
                // SAFETY: the symbol is a datatype, and Open MPI has set them all up by now.
                let element = element_of(unsafe { datatype.as_ref() }.size);
                let mut row = [None; 16];
                for (op_type, operator) in OPERATORS {
                    row[op_type as usize] = element.and_then(|it| Kernel::new(operator, it));
                }
                let address = datatype.addr().get();
                kernels.slots[kernels.slot(address)] = (address, kernels.rows.len() as u8);
                kernels.rows.push(row);
            }
        }
        kernels
    });
}

/// A reducer is an operation with its datatype. Drop it with the lock free.
pub struct Reducer {
    pub operation: Operation,
    /// If the operation has no kernel.
    pub function: Option<Function>,
}

/// A function is Open MPI's or the user's, for one datatype. It is valid while its reducer lasts.
#[derive(Clone, Copy)]
pub struct Function {
    op: NonNull<ompi_op_t>,
    datatype: Datatype,
}

impl Reducer {
    /// For a call that combines nothing.
    #[inline(always)]
    pub fn none() -> Self {
        Self {
            operation: Operation::NONE,
            function: None,
        }
    }

    /// # Safety
    /// Both must be alive, and go together.
    #[inline(always)]
    pub unsafe fn new(op: *mut ompi_op_t, datatype: Datatype) -> Self {
        // SAFETY: both are alive, and these fields do not change.
        let (flags, op_type, element_len) =
            unsafe { ((*op).o_flags, (*op).op_type, (*datatype).super_.size) };
        let kernels = KERNELS
            .get()
            .filter(|_| flags & ffi::OMPI_OP_FLAGS_INTRINSIC != 0);
        let kernel = kernels.and_then(|kernels| {
            let row = kernels.slots[kernels.slot(datatype.addr())].1;
            *kernels.rows[usize::from(row)].get(op_type as usize)?
        });
        if kernel.is_none() {
            // SAFETY: both are alive, and `drop` releases them.
            unsafe {
                object::retain(op.cast());
                object::retain(datatype.cast());
            }
        }
        let operation = Operation {
            kernel,
            element_len,
            commutes: flags & ffi::OMPI_OP_FLAGS_COMMUTE != 0,
        };
        Self {
            operation,
            function: NonNull::new(op)
                .filter(|_| kernel.is_none())
                .map(|op| Function { op, datatype }),
        }
    }
}

/// Whether it is a predefined minimum or maximum of `MPI_INT`.
///
/// # Safety
/// The operation must be alive.
pub unsafe fn is_extreme(op: *mut ompi_op_t, datatype: Datatype) -> bool {
    // SAFETY: these fields do not change.
    let (flags, op_type) = unsafe { ((*op).o_flags, (*op).op_type) };
    KERNELS.get().is_some_and(|it| it.int == datatype.addr())
        && flags & ffi::OMPI_OP_FLAGS_INTRINSIC != 0
        && matches!(op_type, ffi::OMPI_OP_MIN | ffi::OMPI_OP_MAX)
}

impl Function {
    /// Such a function may call MPI, so it runs only on the program's threads, with the lock free.
    pub fn is_users(self) -> bool {
        // SAFETY: a predefined operation lasts, and we hold any other.
        unsafe { (*self.op.as_ptr()).o_flags & ffi::OMPI_OP_FLAGS_INTRINSIC == 0 }
    }

    /// Leaves `from op into` in `into`. Both are packed, and the call that asked is waiting.
    pub fn apply(self, from: Span, into: Span) {
        // SAFETY: we hold the datatype, whose description does not change.
        let (datatype, extent) = unsafe { (&(*self.datatype).super_, extent(self.datatype)) };
        let len = into.len();
        let has_no_gaps = u32::from(datatype.flags) & ffi::OPAL_DATATYPE_FLAG_NO_GAPS != 0;
        if has_no_gaps && extent == datatype.size as isize {
            let [from, into] = [from, into].map(|it| it.start().wrapping_offset(-datatype.true_lb));
            let count = len / datatype.size;
            // SAFETY: packed, those instances lie just as the datatype has them.
            return unsafe { self.call(from, into, count) };
        }
        // A function may copy whole structures, so their padding must be there too.
        const PADDING: isize = 4096;
        let lowest = datatype
            .lb
            .clamp(datatype.true_lb - PADDING, datatype.true_lb)
            & !15;
        let highest = datatype
            .ub
            .clamp(datatype.true_ub, datatype.true_ub + PADDING);
        let batch = (len / datatype.size)
            .min((256 << 10) / extent.unsigned_abs().max(1))
            .max(1);
        // Instances that overlap are done one at a time.
        let batch = if extent >= datatype.true_ub - datatype.true_lb {
            batch
        } else {
            1
        };
        let len = (highest - lowest + (batch as isize - 1) * extent) as usize;
        let mut rooms = [(); 2].map(|()| vec![0_u128; len.div_ceil(size_of::<u128>())]);
        let bases =
            (rooms.each_mut()).map(|it| it.as_mut_ptr().cast::<u8>().wrapping_offset(-lowest));
        // SAFETY: the spans are apart, and ours until the call is resumed.
        let (from, into) = unsafe {
            (
                slice::from_raw_parts(from.start(), from.len()),
                slice::from_raw_parts_mut(into.start(), into.len()),
            )
        };
        let batch_len = batch * datatype.size;
        for (from, into) in from.chunks(batch_len).zip(into.chunks_mut(batch_len)) {
            let count = into.len() / datatype.size;
            // SAFETY: each room has space for a batch, laid out as the datatype says.
            unsafe {
                let [mut left, mut right] =
                    bases.map(|base| Cursor::new(Data::new(base.cast(), count, self.datatype)));
                left.unpack(0, from);
                right.unpack(0, into);
                self.call(bases[0], bases[1], count);
                right.pack(0, into);
            }
        }
    }

    /// # Safety
    /// Each side must have so many instances.
    unsafe fn call(self, from: *mut u8, into: *mut u8, count: usize) {
        type ReduceLocal = unsafe extern "C" fn(
            *mut u8,
            *mut u8,
            usize,
            Datatype,
            *mut ompi_op_t,
            *mut c_void,
        ) -> c_int;
        // SAFETY: that is its type. Before 6.0 it reads the count's low half, and the algorithms
        // combine only a few megabytes at a time. It does not use its module.
        unsafe {
            let reduce =
                mem::transmute::<*mut c_void, ReduceLocal>(symbols().mca_coll_base_reduce_local);
            reduce(
                from,
                into,
                count,
                self.datatype,
                self.op.as_ptr(),
                ptr::null_mut(),
            );
        }
    }
}

impl Drop for Reducer {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(Function { op, datatype }) = self.function {
            // SAFETY: `new` retained both.
            unsafe {
                object::release(op.as_ptr().cast());
                object::release(datatype.cast());
            }
        }
    }
}

//! The predefined reductions, from one loop that is generic over the element and the operator.
//!
//! Open MPI's own kernels saturate sums of bytes, and 4.1 takes `MPI_UNSIGNED_LONG` as signed.
//! Here the result's bits depend only on the operands, even where both are NaNs.

use super::buffers::LINE;
use crate::sys::copy::{copy, prefetch};

/// A scalar is a number as the processor holds it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scalar {
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F32,
    F64,
}

/// An element is what an operator takes two of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    Scalar(Scalar),
    Complex(Scalar),
    /// A value and an index, packed with no padding.
    Pair(Scalar, Scalar),
}

/// An operator is one of MPI's predefined reductions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Sum,
    Product,
    Min,
    Max,
    And,
    Or,
    Xor,
    BitAnd,
    BitOr,
    BitXor,
    MinLoc,
    MaxLoc,
}

type Fold = unsafe fn(&[u8], &mut [u8]);
type Join = unsafe fn(&[u8], &[u8], &mut [u8]);

/// A kernel applies one operator to arrays of one element, at any alignment.
#[derive(Clone, Copy)]
pub struct Kernel {
    fold: Fold,
    /// Only the common kernels have this, which saves a copy.
    join: Option<Join>,
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Pair<V, I>(V, I);

/// Implemented by a type of no size for each kernel.
trait Rule {
    /// Any bytes are a valid one.
    type Element: Copy;
    fn apply(left: Self::Element, right: Self::Element) -> Self::Element;
}

#[inline(always)]
fn fold<R: Rule>(left: &[u8], into: &mut [u8]) {
    let count = left.len().min(into.len()) / size_of::<R::Element>();
    let (left, into) = (
        left.as_ptr().cast::<R::Element>(),
        into.as_mut_ptr().cast::<R::Element>(),
    );
    for at in 0..count {
        // SAFETY: both slices have that many elements, of which any bytes are valid.
        unsafe {
            let (left, into) = (left.add(at).read_unaligned(), into.add(at));
            into.write_unaligned(R::apply(left, into.read_unaligned()));
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn join<R: Rule>(left: &[u8], right: &[u8], into: &mut [u8]) {
    let count = left.len().min(right.len()).min(into.len()) / size_of::<R::Element>();
    let [left, right] = [left, right].map(|side| side.as_ptr().cast::<R::Element>());
    let into = into.as_mut_ptr().cast::<R::Element>();
    for at in 0..count {
        // SAFETY: all three slices have that many elements, of which any bytes are valid.
        unsafe {
            let (left, right) = (
                left.add(at).read_unaligned(),
                right.add(at).read_unaligned(),
            );
            into.add(at).write_unaligned(R::apply(left, right));
        }
    }
}

fn plain<R: Rule>() -> Kernel {
    Kernel {
        fold: fold::<R>,
        join: None,
    }
}

/// AVX-512 would leave a Xeon slower afterwards.
fn wide<R: Rule>() -> Kernel {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") {
        #[target_feature(enable = "avx2")]
        fn wide_fold<R: Rule>(left: &[u8], into: &mut [u8]) {
            fold::<R>(left, into);
        }
        #[target_feature(enable = "avx2")]
        fn wide_join<R: Rule>(left: &[u8], right: &[u8], into: &mut [u8]) {
            join::<R>(left, right, into);
        }
        return Kernel {
            fold: wide_fold::<R>,
            join: Some(wide_join::<R>),
        };
    }
    plain::<R>()
}

macro_rules! kernel {
    ($make:ident, $element:ty, |$left:ident, $right:ident| $result:expr) => {{
        struct This;
        impl Rule for This {
            type Element = $element;
            #[inline(always)]
            fn apply($left: $element, $right: $element) -> $element {
                $result
            }
        }
        $make::<This>()
    }};
}

/// Integers wrap, so that only their order depends on the sign.
macro_rules! integers {
    ($operator:expr, $is_signed:expr, $signed:ty, $type:ty) => {
        match ($operator, $is_signed) {
            (Sum, _) => kernel!(wide, $type, |a, b| a.wrapping_add(b)),
            (Product, _) => kernel!(plain, $type, |a, b| a.wrapping_mul(b)),
            (Min, true) => kernel!(wide, $signed, |a, b| a.min(b)),
            (Max, true) => kernel!(wide, $signed, |a, b| a.max(b)),
            (Min, false) => kernel!(plain, $type, |a, b| a.min(b)),
            (Max, false) => kernel!(plain, $type, |a, b| a.max(b)),
            (And, _) => kernel!(plain, $type, |a, b| ((a != 0) & (b != 0)).into()),
            (Or, _) => kernel!(plain, $type, |a, b| (a | b != 0).into()),
            (Xor, _) => kernel!(plain, $type, |a, b| ((a != 0) ^ (b != 0)).into()),
            (BitAnd, _) => kernel!(plain, u8, |a, b| a & b),
            (BitOr, _) => kernel!(plain, u8, |a, b| a | b),
            (BitXor, _) => kernel!(plain, u8, |a, b| a ^ b),
            (MinLoc | MaxLoc, _) => return None,
        }
    };
}

/// Of two NaNs a processor keeps the first, and the compiler may swap the operands.
macro_rules! reals {
    ($operator:expr, $type:ty) => {
        match $operator {
            Sum => kernel!(wide, $type, |a, b| if a.is_nan() { a } else { a + b }),
            Product => kernel!(plain, $type, |a, b| if a.is_nan() { a } else { a * b }),
            Min => kernel!(wide, $type, |a, b| if a < b { a } else { b }),
            Max => kernel!(wide, $type, |a, b| if a > b { a } else { b }),
            _ => return None,
        }
    };
}

macro_rules! complex_product {
    ($type:ty) => {
        kernel!(plain, [$type; 2], |a, b| {
            let product = [a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]];
            product.map(|part| if part.is_nan() { <$type>::NAN } else { part })
        })
    };
}

macro_rules! pairs {
    ($operator:expr, $value:ty, $index:ty) => {
        match $operator {
            MinLoc => kernel!(plain, Pair<$value, $index>, |a, b| {
                let (Pair(x, i), Pair(y, j)) = (a, b);
                if x < y || x == y && i < j { a } else { b }
            }),
            MaxLoc => kernel!(plain, Pair<$value, $index>, |a, b| {
                let (Pair(x, i), Pair(y, j)) = (a, b);
                if x > y || x == y && i < j { a } else { b }
            }),
            _ => return None,
        }
    };
}

/// Long arrays go in blocks of this length, which every element's length divides.
const BLOCK: usize = 15 * LINE;
/// How far ahead to fetch. Another core has usually just written one side.
const AHEAD: usize = 16 * LINE;

impl Kernel {
    /// `None` if the two do not go together, or the pair is none of MPI's.
    pub fn new(operator: Operator, element: Element) -> Option<Self> {
        use {Operator::*, Scalar::*};
        Some(match element {
            Element::Scalar(it @ (I8 | U8)) => integers!(operator, it == I8, i8, u8),
            Element::Scalar(it @ (I16 | U16)) => integers!(operator, it == I16, i16, u16),
            Element::Scalar(it @ (I32 | U32)) => integers!(operator, it == I32, i32, u32),
            Element::Scalar(it @ (I64 | U64)) => integers!(operator, it == I64, i64, u64),
            Element::Scalar(F32) => reals!(operator, f32),
            Element::Scalar(F64) => reals!(operator, f64),
            Element::Complex(part @ (F32 | F64)) if operator == Sum => {
                return Self::new(Sum, Element::Scalar(part));
            }
            Element::Complex(F32) if operator == Product => complex_product!(f32),
            Element::Complex(F64) if operator == Product => complex_product!(f64),
            Element::Pair(I16, I32) => pairs!(operator, i16, i32),
            Element::Pair(I32, I32) => pairs!(operator, i32, i32),
            Element::Pair(I64, I32) => pairs!(operator, i64, i32),
            Element::Pair(F32, I32) => pairs!(operator, f32, i32),
            Element::Pair(F64, I32) => pairs!(operator, f64, i32),
            Element::Pair(F32, F32) => pairs!(operator, f32, f32),
            Element::Pair(F64, F64) => pairs!(operator, f64, f64),
            _ => return None,
        })
    }

    /// Leaves `left op into` in `into`.
    #[inline(always)]
    pub fn fold(self, left: &[u8], into: &mut [u8]) {
        match into.len() <= AHEAD + BLOCK {
            // SAFETY: it was chosen for this processor.
            true => unsafe { (self.fold)(left, into) },
            false => self.in_blocks(left, None, into),
        }
    }

    /// Leaves `left op right` in `into`.
    #[inline(always)]
    pub fn join(self, left: &[u8], right: &[u8], into: &mut [u8]) {
        match into.len() <= AHEAD + BLOCK {
            true => self.join_block(left, right, into),
            false => self.in_blocks(left, Some(right), into),
        }
    }

    #[inline(always)]
    fn join_block(self, left: &[u8], right: &[u8], into: &mut [u8]) {
        // SAFETY: both were chosen for this processor.
        unsafe {
            match self.join {
                Some(join) => join(left, right, into),
                None => {
                    copy(into, right);
                    (self.fold)(left, into);
                }
            }
        }
    }

    #[inline(never)]
    fn in_blocks(self, left: &[u8], right: Option<&[u8]>, into: &mut [u8]) {
        let len = into.len();
        for (index, into) in into.chunks_mut(BLOCK).enumerate() {
            let block = index * BLOCK..index * BLOCK + into.len();
            let (left, right) = (&left[block.clone()], right.map(|it| &it[block.clone()]));
            if block.end + AHEAD <= len {
                for at in (AHEAD..AHEAD + BLOCK).step_by(LINE) {
                    prefetch::to_read(left.as_ptr().wrapping_add(at));
                    prefetch::to_write(into.as_ptr().wrapping_add(at));
                }
            }
            match right {
                Some(right) => self.join_block(left, right, into),
                // SAFETY: it was chosen for this processor.
                None => unsafe { (self.fold)(left, into) },
            }
        }
    }
}

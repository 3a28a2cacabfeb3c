//! The kernels, against plain arithmetic.

use fastrand::Rng;
use tagmq::internals::coll::{Element, Kernel, Operator, Operator::*, Scalar};

/// At odd addresses, and at lengths on both sides of a vector and of a block.
fn check(operator: Operator, element: Element, make: &dyn Fn(&mut Rng) -> [Vec<u8>; 3]) {
    let (kernel, rng) = (
        Kernel::new(operator, element).unwrap(),
        &mut Rng::with_seed(4),
    );
    for count in [0, 1, 7, 33, 700] {
        let mut arrays = [vec![9], vec![9], vec![9]];
        for _ in 0..count {
            (arrays.iter_mut().zip(make(rng))).for_each(|(array, bytes)| array.extend(bytes));
        }
        let [left, mut right, expected] = arrays;
        let mut joined = vec![9; left.len()];
        kernel.join(&left[1..], &right[1..], &mut joined[1..]);
        kernel.fold(&left[1..], &mut right[1..]);
        assert!(
            joined == expected && right == expected,
            "{operator:?} of {count} {element:?}"
        );
    }
}

macro_rules! check_scalars {
    ($($scalar:ident $type:ty),+: $draw:expr, $rules:tt) => {
        $(check_scalars!(@ $scalar $type, $draw, $rules);)+
    };
    (@ $scalar:ident $type:ty, $draw:expr, [$($operator:ident $rule:expr),+]) => {$(
        check($operator, Element::Scalar(Scalar::$scalar), &|rng| {
            let (a, b) = ($draw(rng) as $type, $draw(rng) as $type);
            let rule: fn($type, $type) -> $type = $rule;
            [a, b, rule(a, b)].map(|it| it.to_ne_bytes().to_vec())
        });
    )+};
}

#[test]
fn integers_wrap_and_keep_their_sign() {
    let draw = |rng: &mut Rng| rng.u64(..) * u64::from(rng.u8(..4) > 0);
    check_scalars!(I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64: draw, [
        Sum |a, b| a.wrapping_add(b),
        Product |a, b| a.wrapping_mul(b),
        Min |a, b| if a < b { a } else { b },
        Max |a, b| if a < b { b } else { a },
        And |a, b| (a != 0 && b != 0).into(),
        Or |a, b| (a != 0 || b != 0).into(),
        Xor |a, b| ((a == 0) != (b == 0)).into(),
        BitAnd |a, b| a & b,
        BitOr |a, b| a | b,
        BitXor |a, b| a ^ b
    ]);
}

#[test]
fn reals_and_complex_numbers_are_right() {
    let draw = |rng: &mut Rng| rng.f64() - 0.5;
    check_scalars!(F32 f32, F64 f64: draw, [
        Sum |a, b| a + b,
        Product |a, b| a * b,
        Min |a, b| a.min(b),
        Max |a, b| a.max(b)
    ]);
    check(Product, Element::Complex(Scalar::F64), &|rng| {
        let [a, b, c, d] = [(); 4].map(|()| draw(rng));
        [[a, b], [c, d], [a * c - b * d, a * d + b * c]].map(|it| it.map(f64::to_ne_bytes).concat())
    });
}

#[test]
fn a_tie_goes_to_the_lower_index() {
    for (operator, sign) in [(MinLoc, 1), (MaxLoc, -1)] {
        check(operator, Element::Pair(Scalar::F64, Scalar::I32), &|rng| {
            let [a, b] = [(); 2].map(|()| (rng.i32(-2..2), rng.i32(..)));
            let best = std::cmp::min_by_key(a, b, |&(value, index)| (sign * value, index));
            let pack = |(value, index): (i32, i32)| {
                [&f64::from(value).to_ne_bytes()[..], &index.to_ne_bytes()].concat()
            };
            [a, b, best].map(pack)
        });
    }
}

//! Sums of the common number types, which are most of all reductions.
//!
//! Open MPI's kernels do not prefetch, and theirs for AVX-512 leave a Xeon slower afterwards.

use super::area::LINE;
use super::reduction::Operation;
use crate::sys::copy::prefetch;

/// How far ahead to fetch. Another core has usually just written one side.
const AHEAD: usize = 1024;

/// Integers wrap, so one kernel serves the signed and the unsigned.
#[derive(Clone, Copy, Debug)]
pub enum Sum {
    F64,
    F32,
    U64,
    U32,
}

impl Operation for Sum {
    #[inline(always)]
    fn combine(&self, from: &[u8], into: &mut [u8]) {
        assert!(from.len() == into.len());
        match from.len() < LINE {
            true => self.add(from, into),
            false => self.add_lines(from, into),
        }
    }
}

impl Sum {
    #[inline(always)]
    fn add(self, from: &[u8], into: &mut [u8]) {
        macro_rules! each {
            ($type:ty, $add:expr) => {
                for (from, into) in from.as_chunks().0.iter().zip(into.as_chunks_mut().0) {
                    let sum = $add(<$type>::from_ne_bytes(*from), <$type>::from_ne_bytes(*into));
                    *into = sum.to_ne_bytes();
                }
            };
        }
        match self {
            Self::F64 => each!(f64, std::ops::Add::add),
            Self::F32 => each!(f32, std::ops::Add::add),
            Self::U64 => each!(u64, u64::wrapping_add),
            Self::U32 => each!(u32, u32::wrapping_add),
        }
    }

    #[inline(never)]
    fn add_lines(self, from: &[u8], into: &mut [u8]) {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has it.
            return unsafe { self.add_ahead_with_avx2(from, into) };
        }
        self.add_ahead(from, into);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    fn add_ahead_with_avx2(self, from: &[u8], into: &mut [u8]) {
        self.add_ahead(from, into);
    }

    /// Only the loop vectoriser runs on the plugin, so each block is long enough for a loop.
    #[inline(always)]
    fn add_ahead(self, from: &[u8], into: &mut [u8]) {
        const BLOCK: usize = 8 * LINE;
        let mut left = from.len();
        for (from, into) in from.chunks(BLOCK).zip(into.chunks_mut(BLOCK)) {
            if left >= AHEAD + BLOCK {
                for at in (AHEAD..AHEAD + BLOCK).step_by(LINE) {
                    prefetch::to_read(from.as_ptr().wrapping_add(at));
                    prefetch::to_write(into.as_ptr().wrapping_add(at));
                }
            }
            left -= from.len();
            self.add(from, into);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    macro_rules! check {
        ($sum:expr, $type:ty, $make:expr, $add:expr) => {
            for count in (0..40).chain([127, 128, 129, 1000, 4099]) {
                let values = |seed: usize| (0..count).map(move |at| $make(at * 7 + seed));
                let bytes = |values: &mut dyn Iterator<Item = $type>| {
                    // The first byte misaligns the rest, and the last must stay.
                    let values = values.flat_map(<$type>::to_ne_bytes);
                    Vec::from_iter([9].into_iter().chain(values).chain([9]))
                };
                let (from, mut into) = (bytes(&mut values(1)), bytes(&mut values(5)));
                let inner = 1..from.len() - 1;
                $sum.combine(&from[inner.clone()], &mut into[inner]);
                let mut sums = values(1)
                    .zip(values(5))
                    .map(|(one, other)| $add(one, other));
                assert!(into == bytes(&mut sums), "{:?} of {count}", $sum);
            }
        };
    }

    #[test]
    fn every_element_is_added_and_integers_wrap() {
        check!(Sum::F64, f64, |n| 1.0 / n as f64, std::ops::Add::add);
        check!(Sum::F32, f32, |n| 1.0 / n as f32, std::ops::Add::add);
        check!(Sum::U64, u64, |n| !(n as u64), u64::wrapping_add);
        check!(Sum::U32, u32, |n| !(n as u32), u32::wrapping_add);
    }
}

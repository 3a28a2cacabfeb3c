//! Copies many blocks of one length, evenly spaced on each side.

use super::prefetch;

/// How far ahead to fetch. The processor's own prefetcher loses its way at each gap.
const AHEAD: usize = 2048;
const LINE: usize = 64;

/// The first block, and the distance from each to the next.
#[derive(Clone, Copy)]
pub struct Spaced(pub *mut u8, pub isize);

/// # Safety
/// Each side must have `count` blocks of `len` bytes, and none of one overlap any of the other.
#[inline(always)]
pub unsafe fn copy_blocks(into: Spaced, from: Spaced, len: usize, count: usize) {
    // SAFETY: the caller vouches for the blocks, and each move is no longer than they are.
    unsafe {
        match len {
            0 => {}
            1 => short::<1>(into, from, 1, count),
            2..4 => short::<2>(into, from, len, count),
            4 => short::<4>(into, from, 4, count),
            5..8 => short::<4>(into, from, len, count),
            8 => short::<8>(into, from, 8, count),
            9..=16 => short::<8>(into, from, len, count),
            17..=32 => short::<16>(into, from, len, count),
            33..LINE => short::<32>(into, from, len, count),
            #[cfg(target_arch = "x86_64")]
            _ if is_x86_feature_detected!("avx2") => long_with_avx2(into, from, len, count),
            _ => long(into, from, len, count),
        }
    }
}

/// Two moves of `N` bytes cover each block.
#[inline(always)]
unsafe fn short<const N: usize>(into: Spaced, from: Spaced, len: usize, count: usize) {
    let (mut target, mut source) = (into.0, from.0);
    for _ in 0..count {
        // SAFETY: our caller vouches for the block, which has `N` bytes or more.
        unsafe {
            move_bytes::<N>(target, source, 0);
            if len > N {
                move_bytes::<N>(target, source, len - N);
            }
        }
        (target, source) = (
            target.wrapping_offset(into.1),
            source.wrapping_offset(from.1),
        );
    }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn long_with_avx2(into: Spaced, from: Spaced, len: usize, count: usize) {
    // SAFETY: our caller's promise is the same.
    unsafe { long(into, from, len, count) }
}

#[inline(always)]
unsafe fn long(into: Spaced, from: Spaced, len: usize, count: usize) {
    let ahead = (AHEAD / len) as isize;
    let (mut target, mut source) = (into.0, from.0);
    for _ in 0..count {
        let mut at = 0;
        while at < len {
            at = at.min(len - LINE);
            prefetch::to_read(source.wrapping_offset(ahead * from.1).wrapping_add(at));
            // SAFETY: our caller vouches for the block, and a line at `at` lies within it.
            unsafe { move_bytes::<LINE>(target, source, at) };
            at += LINE;
        }
        (target, source) = (
            target.wrapping_offset(into.1),
            source.wrapping_offset(from.1),
        );
    }
}

#[inline(always)]
unsafe fn move_bytes<const N: usize>(target: *mut u8, source: *const u8, at: usize) {
    // SAFETY: our callers vouch for `N` bytes at `at` on both sides.
    unsafe { target.add(at).copy_from_nonoverlapping(source.add(at), N) };
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_length_copies_its_blocks_and_leaves_the_gaps() {
        let mut from: Vec<u8> = (0..1000).map(|at| (at % 251) as u8).collect();
        for len in 1..200 {
            let copiers = [copy_blocks, long];
            for copier in &copiers[..if len < LINE { 1 } else { 2 }] {
                let mut into = vec![0xFF; 3 * (len + 3)];
                let backwards = Spaced(
                    into.as_mut_ptr().wrapping_add(2 * len + 7),
                    -3 - len as isize,
                );
                // SAFETY: both vectors have three such blocks.
                unsafe { copier(backwards, Spaced(from.as_mut_ptr(), len as isize), len, 3) };
                let gapped = |block: &[u8]| [&[0xFF], block, &[0xFF; 2]].concat();
                let blocks = from[..3 * len].chunks(len).rev();
                assert_eq!(into, blocks.flat_map(gapped).collect::<Vec<_>>());
            }
        }
    }
}

//! Packs and unpacks blocks that lie in a regular pattern.
//!
//! Choosing how to move a short block costs more than moving it. So each loop here serves blocks
//! of one length, and a pattern that repeats is copied one run at a time, across many repeats.

use std::ptr;

use super::{copy, prefetch};

const LINE: usize = 64;
/// How far ahead to fetch. The processor's own prefetcher loses its way at each gap.
const AHEAD: usize = 2048;
/// From this length on, a block is worth a call to the general copy.
const LONG: usize = 4096;
/// Repeats are copied in tiles that stay in the first-level cache from one run to the next.
const TILE_LEN: usize = 4096;
/// More are allowed only if they lie close together.
const MOST_IN_TILE: usize = 64;

/// Evenly spaced blocks of one length in the user's memory.
#[derive(Clone, Copy, Default)]
pub struct Run {
    /// An address, as a number, since `MPI_BOTTOM` makes it one.
    pub first: usize,
    pub step: isize,
    pub len: usize,
    pub count: usize,
}

/// How a list of runs repeats.
#[derive(Clone, Copy)]
pub struct Repeats {
    pub step: isize,
    /// The packed length of one repeat.
    pub len: usize,
    pub count: usize,
}

/// Copies the run to `packed` if `IS_PACKING`, and otherwise from there.
///
/// # Safety
/// Both sides must be valid for that, and not overlap each other.
#[inline(always)]
pub unsafe fn copy_run<const IS_PACKING: bool>(run: Run, packed: *mut u8) {
    let user = ptr::with_exposed_provenance_mut(run.first);
    let blocks = Axis {
        count: run.count,
        user: run.step,
        packed: run.len as isize,
    };
    // SAFETY: the caller vouches for both sides.
    unsafe {
        match run.count {
            // Irregular types are mostly made of these, and it spares them the call.
            1 => copy_any::<IS_PACKING>(user, packed, run.len, ONCE, ONCE),
            2 => copy_any::<IS_PACKING>(user, packed, run.len, Axis { count: 2, ..blocks }, ONCE),
            _ => copy_grid::<IS_PACKING>(user, packed, run.len, blocks, ONCE),
        }
    }
}

/// The same for every repeat of the runs, whose lengths must add up to `repeats.len`.
///
/// # Safety
/// As for `copy_run`.
#[inline(never)]
pub unsafe fn copy_repeats<const IS_PACKING: bool>(
    runs: &[Run],
    repeats: Repeats,
    packed: *mut u8,
) {
    // A matrix's columns lie closer to each other than their own blocks do.
    let per_line = LINE / repeats.step.unsigned_abs().max(1);
    let tile = match (runs.len(), per_line) {
        (1, 0) => repeats.count.max(1),
        _ => {
            let in_two_tiles = 2 * TILE_LEN / repeats.step.unsigned_abs().max(LINE);
            let most = MOST_IN_TILE.max(in_two_tiles);
            (TILE_LEN / repeats.len.max(1)).clamp(per_line.max(1), most)
        }
    };
    for done in (0..repeats.count).step_by(tile) {
        let across = Axis {
            count: tile.min(repeats.count - done),
            user: repeats.step,
            packed: repeats.len as isize,
        };
        let mut packed = packed.wrapping_add(done * repeats.len);
        for run in runs {
            let first = run.first.wrapping_add_signed(done as isize * repeats.step);
            let along = Axis {
                count: run.count,
                user: run.step,
                packed: run.len as isize,
            };
            let is_across_better = along.count < 4 && across.count > along.count
                || across.count > 1 && across.user.unsigned_abs() < along.user.unsigned_abs();
            let (inner, outer) = match is_across_better {
                true => (across, along),
                false => (along, across),
            };
            let user = ptr::with_exposed_provenance_mut(first);
            // SAFETY: these are some of the blocks that the caller vouches for.
            unsafe { copy_grid::<IS_PACKING>(user, packed, run.len, inner, outer) };
            packed = packed.wrapping_add(run.len * run.count);
        }
    }
}

/// A number of blocks, and the distance from each to the next on both sides.
#[derive(Clone, Copy)]
struct Axis {
    count: usize,
    user: isize,
    packed: isize,
}

const ONCE: Axis = Axis {
    count: 1,
    user: 0,
    packed: 0,
};

#[inline(never)]
unsafe fn copy_grid<const IS_PACKING: bool>(
    user: *mut u8,
    packed: *mut u8,
    len: usize,
    inner: Axis,
    outer: Axis,
) {
    // SAFETY: our caller's promise is the same.
    unsafe { copy_any::<IS_PACKING>(user, packed, len, inner, outer) }
}

#[inline(always)]
unsafe fn copy_any<const IS_PACKING: bool>(
    user: *mut u8,
    packed: *mut u8,
    len: usize,
    inner: Axis,
    outer: Axis,
) {
    let grid = Grid::<IS_PACKING> {
        user,
        packed,
        inner,
        outer,
    };
    // SAFETY: our caller vouches for the blocks, and each move is no longer than they are.
    unsafe {
        match len {
            8 => grid.short::<8>(8),
            4 => grid.short::<4>(4),
            16 => grid.short::<16>(16),
            17..=32 => grid.short::<16>(len),
            9..16 => grid.short::<8>(len),
            33..=LINE => grid.short::<32>(len),
            5..8 => grid.short::<4>(len),
            2..4 => grid.short::<2>(len),
            1 => grid.short::<1>(1),
            0 => {}
            _ => grid.long(len),
        }
    }
}

/// Its methods need blocks of the given length at every point, valid as `copy_run` says.
#[derive(Clone, Copy)]
struct Grid<const IS_PACKING: bool> {
    user: *mut u8,
    packed: *mut u8,
    inner: Axis,
    outer: Axis,
}

impl<const IS_PACKING: bool> Grid<IS_PACKING> {
    /// Gives `copy` each block's target and source.
    #[inline(always)]
    fn for_each(self, copy: impl Fn(*mut u8, *const u8)) {
        for row in 0..self.outer.count as isize {
            let mut user = self.user.wrapping_offset(row * self.outer.user);
            let mut packed = self.packed.wrapping_offset(row * self.outer.packed);
            for _ in 0..self.inner.count {
                match IS_PACKING {
                    true => copy(packed, user),
                    false => copy(user, packed),
                }
                user = user.wrapping_offset(self.inner.user);
                packed = packed.wrapping_offset(self.inner.packed);
            }
        }
    }

    /// Two moves of `N` bytes cover each block.
    #[inline(always)]
    unsafe fn short<const N: usize>(self, len: usize) {
        // SAFETY: our caller vouches for each block, which has `N` bytes or more.
        self.for_each(|target, source| unsafe {
            move_bytes::<N>(target, source, 0);
            if len > N {
                move_bytes::<N>(target, source, len - N);
            }
        });
    }

    #[inline(never)]
    unsafe fn long(self, len: usize) {
        if len >= LONG {
            // SAFETY: our caller vouches for each block.
            return self.for_each(|target, source| unsafe {
                let from = std::slice::from_raw_parts(source, len);
                copy(std::slice::from_raw_parts_mut(target, len), from);
            });
        }
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            // SAFETY: the processor has it, and our caller's promise is the same.
            return unsafe { self.by_lines_with_avx2(len) };
        }
        // SAFETY: our caller's promise is the same.
        unsafe { self.by_lines(len) }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2")]
    unsafe fn by_lines_with_avx2(self, len: usize) {
        // SAFETY: our caller's promise is the same.
        unsafe { self.by_lines(len) }
    }

    /// The blocks must be a line long or more.
    #[inline(always)]
    unsafe fn by_lines(self, len: usize) {
        let blocks_ahead = AHEAD.div_ceil(len) as isize;
        let user_ahead = blocks_ahead.wrapping_mul(self.inner.user);
        let (target_ahead, source_ahead) = match IS_PACKING {
            true => (AHEAD as isize / 2, user_ahead),
            false => (user_ahead, AHEAD as isize),
        };
        // It has been measured to pay only on a Xeon.
        let fetches_target = !super::is_amd();
        self.for_each(
            #[inline(always)]
            |target, source| {
                let mut at = 0;
                while at < len {
                    at = at.min(len - LINE);
                    prefetch::to_read(source.wrapping_offset(source_ahead).wrapping_add(at));
                    if fetches_target {
                        prefetch::to_write(target.wrapping_offset(target_ahead).wrapping_add(at));
                    }
                    // SAFETY: our caller vouches for the block, and a line at `at` lies within it.
                    unsafe { move_bytes::<LINE>(target, source, at) };
                    at += LINE;
                }
            },
        );
    }
}

/// Copies one block of `LEN` bytes.
///
/// # Safety
/// As for `copy_run`.
#[cfg(feature = "mtl")]
#[inline(always)]
pub unsafe fn move_block<const IS_PACKING: bool, const LEN: usize>(user: *mut u8, packed: *mut u8) {
    // SAFETY: the caller vouches for both sides.
    unsafe {
        match IS_PACKING {
            true => move_bytes::<LEN>(packed, user, 0),
            false => move_bytes::<LEN>(user, packed, 0),
        }
    }
}

#[inline(always)]
unsafe fn move_bytes<const N: usize>(target: *mut u8, source: *const u8, at: usize) {
    // SAFETY: our callers vouch for `N` bytes at `at` on both sides.
    unsafe { target.add(at).copy_from_nonoverlapping(source.add(at), N) };
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;

    /// Checks both directions against a copy made byte by byte. `first` counts from the buffer's
    /// start, and no two blocks overlap.
    fn check(runs: &[Run], step: isize, count: usize) {
        let mut places = Vec::new();
        for repeat in 0..count as isize {
            for run in runs {
                for block in 0..run.count as isize {
                    let first = run.first as isize + repeat * step + block * run.step;
                    places.extend(first as usize..first as usize + run.len);
                }
            }
        }
        let span = places.iter().max().unwrap() + 2;
        let mut user = Vec::from_iter((0..span).map(|at| (at % 251) as u8));
        let mut wanted = Vec::from_iter(places.iter().map(|&at| user[at]));
        wanted.push(0xFF);
        let len = places.len() / count;
        let repeats = Repeats { step, len, count };
        let placed = |user: &mut [u8]| {
            let base = user.as_mut_ptr().expose_provenance();
            Vec::from_iter(runs.iter().map(|&run| Run {
                first: base + run.first,
                ..run
            }))
        };

        let mut packed = vec![0xFF; wanted.len()];
        // SAFETY: `user` spans every block, and `packed` has room for them.
        unsafe { copy_repeats::<true>(&placed(&mut user), repeats, packed.as_mut_ptr()) };
        assert!(packed == wanted);
        let (first, mut alone) = (placed(&mut user)[0], vec![0; len]);
        // SAFETY: as above, for a part of them.
        unsafe { copy_run::<true>(first, alone.as_mut_ptr()) };
        assert!(alone[..first.len * first.count] == wanted[..first.len * first.count]);

        let (mut unpacked, mut wanted) = (vec![0xFF; span], vec![0xFF; span]);
        places.iter().for_each(|&at| wanted[at] = user[at]);
        // SAFETY: as above.
        unsafe { copy_repeats::<false>(&placed(&mut unpacked), repeats, packed.as_mut_ptr()) };
        assert!(unpacked == wanted);
    }

    fn run(first: usize, step: isize, len: usize, count: usize) -> Run {
        Run {
            first,
            step,
            len,
            count,
        }
    }

    #[test]
    fn every_length_copies_its_blocks_backwards_and_leaves_the_gaps() {
        for len in (1..200).chain(LONG - 1..=LONG) {
            for count in 1..4 {
                check(&[run(2 * len + 7, -3 - len as isize, len, count)], 0, 1);
            }
        }
    }

    #[test]
    fn columns_are_transposed() {
        for (len, rows, columns) in [(8, 100, 37), (1, 5, 200), (16, 700, 9), (24, 2, 2)] {
            let column = run(1, (len * columns) as isize, len, rows);
            check(&[column], len as isize, columns);
        }
    }

    #[test]
    fn random_structures_repeat_in_either_direction() {
        for seed in 0..200 {
            let (mut random, mut end) = (Rng::with_seed(seed), 1);
            let count = random.usize(1..150);
            let mut runs = Vec::from_iter((0..random.usize(1..5)).map(|_| {
                let (len, count) = (random.usize(1..=8 << (seed % 5)), random.usize(1..6));
                let (first, step) = (end, len + random.usize(..3));
                end += step * count;
                run(first, step as isize, len, count)
            }));
            check(&runs, end as isize, count);
            runs.iter_mut().for_each(|run| run.first += end * count);
            check(&runs, -(end as isize), count);
        }
    }
}

//! Copies payload in the way that suits its length and the processor.

#[cfg(any(feature = "mtl", test))]
pub mod blocks;
pub mod prefetch;

use once_cell::sync::Lazy;

type Copier = unsafe fn(&mut [u8], &[u8]);

/// Up to here, the C library's copy is a few loads and stores with no loop.
const LONGEST_PLAIN: usize = 256;

static LONG: Lazy<Copier> = Lazy::new(choose);
static LONG_AND_WARM: Lazy<Copier> = Lazy::new(choose_for_warm);

/// `copy_from_slice`, without a call for the few bytes that most messages have.
#[inline(always)]
pub fn copy(into: &mut [u8], from: &[u8]) {
    copy_with(&LONG, into, from);
}

/// The same for bytes that this core has just written, as a network's library has.
#[inline(always)]
pub fn copy_warm(into: &mut [u8], from: &[u8]) {
    copy_with(&LONG_AND_WARM, into, from);
}

#[inline(always)]
fn copy_with(long: &Lazy<Copier>, into: &mut [u8], from: &[u8]) {
    assert!(into.len() == from.len());
    match from.len() {
        8..=16 => both_ends::<u64>(into, from),
        4..=7 => both_ends::<u32>(into, from),
        0 => {}
        17..=32 => both_ends::<u128>(into, from),
        33..=64 => both_ends::<[u128; 2]>(into, from),
        1..=3 | 65..=LONGEST_PLAIN => into.copy_from_slice(from),
        // SAFETY: it was chosen for this processor, and the lengths are equal and above a line.
        _ => unsafe { (**long)(into, from) },
    }
}

/// How payload is best written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stores {
    Cached,
    PastCache,
}

impl Stores {
    #[inline(always)]
    pub fn copy(self, into: &mut [u8], from: &[u8]) {
        match self {
            Self::Cached => copy(into, from),
            Self::PastCache => copy_past_cache(into, from),
        }
    }
}

/// The tricks that depend on how caches share lines are known to pay only on these processors.
pub fn is_amd() -> bool {
    #[cfg(target_arch = "x86_64")]
    return x86::AMD_FAMILY.is_some();
    #[cfg(not(target_arch = "x86_64"))]
    return false;
}

/// Whether a copy from another core needs tens of KiB to reach its speed, as on a Zen 5. Between
/// two of its dies, 64 KiB took a fifth less in two fragments than in eight.
pub fn is_slow_to_start() -> bool {
    #[cfg(target_arch = "x86_64")]
    return x86::AMD_FAMILY.is_some_and(|family| family > x86::ZEN_3_AND_4);
    #[cfg(not(target_arch = "x86_64"))]
    return false;
}

/// Copies to memory, leaving the bytes in no cache. Later stores do not overtake it.
#[inline(never)]
pub fn copy_past_cache(into: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if is_amd() && into.len() == from.len() && from.len() >= LONGEST_PLAIN {
        // SAFETY: those are its conditions.
        return unsafe { x86::vectors::<true, 0>(into, from) };
    }
    into.copy_from_slice(from);
}

/// `W` is made of unsigned integers.
#[inline(always)]
fn both_ends<W>(into: &mut [u8], from: &[u8]) {
    // As words: two short `memcpy`s in different arms may be merged into one real call.
    assert!(into.len() == from.len() && from.len() >= size_of::<W>());
    let tail = from.len() - size_of::<W>();
    // SAFETY: each slice has a word's bytes at its start and at `tail`. Any bytes are a valid word.
    unsafe {
        for at in [0, tail] {
            let word = from.as_ptr().add(at).cast::<W>().read_unaligned();
            into.as_mut_ptr().add(at).cast::<W>().write_unaligned(word);
        }
    }
}

fn portable(into: &mut [u8], from: &[u8]) {
    into.copy_from_slice(from);
}

fn choose() -> Copier {
    #[cfg(target_arch = "x86_64")]
    // The C library ends up in `rep movsb`. Between two cores of a Zen 3, a plain loop measured
    // a tenth to a fifth faster. On a Zen 5 it is the slower one.
    if x86::AMD_FAMILY.is_some_and(|family| family <= x86::ZEN_3_AND_4) {
        return x86::vectors::<false, 0>;
    }
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && !x86::has_fast_short_string_move() {
        return x86::vectors_unless_long;
    }
    portable
}

fn choose_for_warm() -> Copier {
    // On a Zen 5, `rep movsb` takes 48 ns for 4 KiB that are in the cache, and a loop 20.
    #[cfg(target_arch = "x86_64")]
    if is_amd() {
        return x86::vectors::<false, 0>;
    }
    choose()
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::{
        __cpuid_count, __m256i, _mm_sfence, _mm256_loadu_si256, _mm256_stream_si256, CpuidResult,
    };

    use once_cell::sync::Lazy;

    const LINE: usize = 64;
    const LONGEST_UNFETCHED: usize = 4 << 10;
    const LONGEST_LOOP: usize = 256 << 10;

    pub const ZEN_3_AND_4: u32 = 0x19;
    /// `None` unless this is an AMD processor with AVX2.
    pub static AMD_FAMILY: Lazy<Option<u32>> = Lazy::new(|| {
        let is_amd = cpuid(0).ebx.to_le_bytes() == *b"Auth";
        let signature = cpuid(1).eax;
        let family = (signature >> 8 & 0xF) + (signature >> 20 & 0xFF);
        (is_amd && is_x86_feature_detected!("avx2")).then_some(family)
    });

    pub fn has_fast_short_string_move() -> bool {
        cpuid(7).edx & 1 << 4 != 0
    }

    #[allow(unused_unsafe, reason = "the intrinsic is safe only from Rust 1.94")]
    fn cpuid(leaf: u32) -> CpuidResult {
        // SAFETY: every x86-64 processor has the instruction.
        unsafe { __cpuid_count(leaf, 0) }
    }

    /// On a Skylake, `rep movsb` wins only on what outgrows the core's cache. The processor's own
    /// prefetcher stops at each page, and keeps too few of another core's lines on their way.
    ///
    /// # Safety
    /// As for [`vectors`].
    #[target_feature(enable = "avx2")]
    pub unsafe fn vectors_unless_long(into: &mut [u8], from: &[u8]) {
        // SAFETY: our caller's promise is the same.
        unsafe {
            match from.len() {
                len if len <= LONGEST_UNFETCHED => vectors::<false, 0>(into, from),
                len if len <= LONGEST_LOOP => vectors::<false, 1024>(into, from),
                _ => into.copy_from_slice(from),
            }
        }
    }

    /// Writes whole lines in order, which is what the prefetcher follows best. It fetches both
    /// sides `AHEAD` bytes early, but never past their ends, where a peer may be at work.
    ///
    /// # Safety
    /// The processor must have AVX2, and both slices the same length of at least a line.
    #[target_feature(enable = "avx2")]
    pub unsafe fn vectors<const PAST_CACHE: bool, const AHEAD: usize>(
        into: &mut [u8],
        from: &[u8],
    ) {
        let (last, head) = (
            from.len() - LINE,
            into.as_ptr().addr().wrapping_neg() % LINE,
        );
        if head != 0 {
            into[..LINE].copy_from_slice(&from[..LINE]);
        }
        let (source, target) = (from.as_ptr(), into.as_ptr());
        let fetch = |at: usize| {
            super::prefetch::to_read(source.wrapping_add(at));
            super::prefetch::to_write(target.wrapping_add(at));
        };
        (0..AHEAD.min(last)).step_by(LINE).for_each(fetch);
        let mut at = head;
        while at <= last {
            if AHEAD > 0 && at + AHEAD <= last {
                fetch(at + AHEAD);
            }
            // SAFETY: a whole line lies at `at` in both, and is aligned in `into`. The stores are
            // volatile so that the compiler does not turn the loop back into a call.
            unsafe {
                let source = from.as_ptr().add(at).cast::<__m256i>();
                let target = into.as_mut_ptr().add(at).cast::<__m256i>();
                let halves = (
                    _mm256_loadu_si256(source),
                    _mm256_loadu_si256(source.add(1)),
                );
                if PAST_CACHE {
                    super::prefetch::to_read(source.wrapping_byte_add(8 * LINE));
                    _mm256_stream_si256(target, halves.0);
                    _mm256_stream_si256(target.add(1), halves.1);
                } else {
                    target.write_volatile(halves.0);
                    target.add(1).write_volatile(halves.1);
                }
            }
            at += LINE;
        }
        if PAST_CACHE {
            #[allow(unused_unsafe, reason = "the intrinsic is unsafe in Rust 1.88")]
            // SAFETY: every x86-64 processor has the instruction.
            unsafe {
                _mm_sfence();
            }
        }
        if at != from.len() {
            into[last..].copy_from_slice(&from[last..]);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(lengths: impl Iterator<Item = usize>, copier: Copier) {
        let from: Vec<u8> = (0..17_000).map(|at| (at % 251) as u8).collect();
        for len in lengths {
            for offset in 1..66 {
                let mut into = vec![0xFF; len + 130];
                let from = &from[offset * 7 % 64..][..len];
                // SAFETY: each caller gives a copier lengths that it takes, on a processor it suits.
                unsafe { copier(&mut into[offset..][..len], from) };
                assert_eq!(&into[offset..][..len], from);
                assert_eq!((into[offset - 1], into[offset + len]), (0xFF, 0xFF));
            }
        }
    }

    #[test]
    fn every_way_copies_exactly_its_bytes_at_any_alignment() {
        check(0..400, copy);
        check(0..400, copy_warm);
        check(0..400, copy_past_cache);
        check(LONGEST_PLAIN..400, portable);
        #[cfg(target_arch = "x86_64")]
        match is_x86_feature_detected!("avx2") {
            true => {
                check(LONGEST_PLAIN..400, x86::vectors::<false, 0>);
                check(LONGEST_PLAIN..400, x86::vectors::<true, 0>);
                check(4095..4099, x86::vectors_unless_long);
                check(16_383..16_386, x86::vectors_unless_long);
            }
            false => eprintln!("skipped the vector copy: this processor has no AVX2"),
        }
    }
}

//! A domain whose allocations fail.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rstest::rstest;

use crate::active::{collect, next};
use crate::pair::{Pair, endpoint, pattern};

/// For an eager message and for a rendezvous. No other test allocates these sizes.
const LENS: [usize; 2] = [10_007, 1_000_003];

/// For each of those sizes: 0 while it can be had, and else one more than the refusals so far.
static REFUSALS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

struct Scarce;

#[global_allocator]
static ALLOCATOR: Scarce = Scarce;

// SAFETY: it returns null, or else what the system's allocator does.
unsafe impl GlobalAlloc for Scarce {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if let Some(case) = LENS.iter().position(|&len| len == layout.size())
            && REFUSALS[case].load(SeqCst) > 0
        {
            REFUSALS[case].fetch_add(1, SeqCst);
            return std::ptr::null_mut();
        }
        // SAFETY: our caller passes a layout whose size is not zero.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: every block of ours came from `System`, with this layout.
        unsafe { System.dealloc(block, layout) }
    }
}

#[rstest]
fn an_active_message_waits_for_memory_and_holds_up_no_other_sender(#[values(0, 1)] case: usize) {
    let pair = Pair::new();
    let other = Pair::of(endpoint(&[]), pair.b.clone());
    let (arrivals, message) = (collect(&pair.b, 1), pattern(LENS[case]));
    REFUSALS[case].store(1, SeqCst);
    pair.a.send_active(pair.to_b, 1, message);
    pair.a.send_active(pair.to_b, 1, vec![1]);
    pair.until(|| REFUSALS[case].load(SeqCst) > 1);
    other.a.send_active(other.to_b, 1, vec![2]);
    assert_eq!(next(&other, &arrivals), [2]);
    REFUSALS[case].store(0, SeqCst);
    assert!(next(&pair, &arrivals) == pattern(LENS[case]));
    assert_eq!(next(&pair, &arrivals), [1]);
}

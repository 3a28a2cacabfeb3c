//! A domain whose allocations fail, or are counted.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use rstest::rstest;

use crate::active::{collect, next};
use crate::pair::{Pair, endpoint, pattern};

/// For an eager message and for a rendezvous. No other test allocates these sizes.
const LENS: [usize; 2] = [10_007, 1_000_003];

/// For each of those sizes: 0 while it can be had, and else one more than the refusals so far.
static REFUSALS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// The size of the gets that one test makes, and how many such blocks there are and have been.
const GET: usize = 400_009;
static BLOCKS: AtomicUsize = AtomicUsize::new(0);
static MOST_BLOCKS: AtomicUsize = AtomicUsize::new(0);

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
        if layout.size() == GET {
            MOST_BLOCKS.fetch_max(BLOCKS.fetch_add(1, SeqCst) + 1, SeqCst);
        }
        // SAFETY: our caller passes a layout whose size is not zero.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        if layout.size() == GET {
            BLOCKS.fetch_sub(1, SeqCst);
        }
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
    _ = pair.a.send_active(pair.to_b, 1, message);
    _ = pair.a.send_active(pair.to_b, 1, vec![1]);
    pair.until(|| REFUSALS[case].load(SeqCst) > 1);
    _ = other.a.send_active(other.to_b, 1, vec![2]);
    assert_eq!(next(&other, &arrivals), [2]);
    REFUSALS[case].store(0, SeqCst);
    assert!(next(&pair, &arrivals) == pattern(LENS[case]));
    assert_eq!(next(&pair, &arrivals), [1]);
}

#[test]
fn answers_to_gets_are_bounded_and_a_stalled_client_holds_up_no_other() {
    const CLIENTS: usize = 8;
    let changes = [("unexpected_limit", "1M"), ("helper", "0")];
    let server = endpoint(&changes);
    let memory = server.register(vec![7; GET + 1]).unwrap();
    let clients = [(); CLIENTS].map(|()| Pair::of(endpoint(&changes), server.clone()));
    // The spare byte keeps a client's own room from being counted.
    let room = || {
        let mut room = vec![0; GET + 1];
        room.pop();
        room
    };
    let get = |pair: &Pair| pair.a.get(pair.to_b, memory.key(), 0, room());
    let gets = clients.each_ref().map(|pair| [(); 6].map(|()| get(pair)));
    while server.domain().progress() {}
    assert_eq!(BLOCKS.load(SeqCst), (1_usize << 20).div_ceil(GET));
    for (pair, gets) in clients.iter().zip(gets).rev() {
        assert!(
            gets.into_iter()
                .all(|get| pair.bytes(get) == [7; GET + 1][1..])
        );
    }
    assert!(MOST_BLOCKS.load(SeqCst) <= CLIENTS);
}
